"""Computes exp, log, sin and cos to about one ulp. The C library's take one lane at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dl2c_runtime.stages.simd.symbolic_numbers import DOUBLE, FLOAT, LANES, Operand, SymbolicNumber


class _Format(NamedTuple):
    integer: str  # of the same width
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int


_FORMATS = {FLOAT: _Format("i32", 23, 127, 8, 4), DOUBLE: _Format("i64", 52, 1023, 14, 10)}
# log 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LOG2_HEAD, _LOG2_TAIL = 355 / 512, -2.1219444005469058277e-4
# pi in two parts, in float64. The product is exact for angles up to LARGEST_ANGLE.
_PI_HEAD, _PI_TAIL, LARGEST_ANGLE = 3.141592651605606, 1.9841871593610809e-09, 1e6


def exp(x: SymbolicNumber) -> SymbolicNumber:
    return _exponentials(x)[0]


def expm1(x: SymbolicNumber) -> SymbolicNumber:
    return _exponentials(x)[1]


def log1m_exp(x: SymbolicNumber) -> SymbolicNumber:
    """Returns log(1 - exp(x)) with one logarithm."""
    code, (grown, less) = x.code, _exponentials(x)
    is_near, rest = x > -math.log(2), 1 - grown
    lost = (grown - (1 - rest)) / rest  # in rounding `rest`
    return log(code.where(is_near, -less, rest)) - code.where(is_near, 0, lost)


def _exponentials(x: SymbolicNumber) -> tuple[SymbolicNumber, SymbolicNumber]:
    """Returns exp(x) and exp(x) - 1, as 2^k exp(r), where x = k log 2 + r."""
    code, form = x.code, _FORMATS[x.dtype]
    # Arithmetic that underflows is slow, and masked scores are often minus infinity.
    vanishes = x < -(form.bias + form.fraction_bits) * math.log(2)
    highest = (form.bias + 2) * math.log(2)
    x = code.where(vanishes, 0, code.where(x > highest, highest, x))
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    shifter = code.constant(1.5 * 2**form.fraction_bits, x.dtype)
    shifted = _fused(x, 1 / math.log(2), shifter)
    k = shifted - shifter
    rest = _fused(k, -_LOG2_TAIL, _fused(k, -_LOG2_HEAD, x))
    slope = _polynomial(rest, [1 / math.factorial(n) for n in range(1, form.exp_terms)])
    value = _fused(slope, rest, 1)
    if code.lanes > LANES and x.dtype == FLOAT:  # 512-bit vectors have one instruction for it
        options = [code.constant(-1, "i16"), code.constant(4, "i32")]  # all lanes, usual rounding
        scale = "@llvm.x86.avx512.mask.scalef.ps.512"
        value = code.call(scale, [value.spread(), k.spread(), k.spread(), *options], FLOAT, True)
        value = value if x.varies else code.let(f"extractelement {value}, i32 0", FLOAT)
    else:
        whole = shifted.cast("bitcast", form.integer) - shifter.cast("bitcast", form.integer)
        half = whole >> 1  # each half of 2^k is a normal number
        for part in (half, whole - half):
            value = value * ((part + form.bias) << form.fraction_bits).cast("bitcast", x.dtype)
    less = code.where(k == 0, slope * rest, value - 1)
    return code.where(vanishes, 0, value), code.where(vanishes, -1, less)


def log(x: SymbolicNumber) -> SymbolicNumber:
    """Computes log x as k log 2 + 2 atanh(s), where x = 2^k (1 + s) / (1 - s)."""
    code, form = x.code, _FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = code.where(is_subnormal, x * 2.0**form.fraction_bits, x).cast("bitcast", form.integer)
    whole = (
        bits - code.constant(0.5**0.5, x.dtype).cast("bitcast", form.integer)
    ) >> form.fraction_bits
    excess = (bits - (whole << form.fraction_bits)).cast("bitcast", x.dtype) - 1
    k = (whole if x.dtype == FLOAT else whole.cast("trunc", "i32")).to(x.dtype)
    k = code.where(is_subnormal, k - form.fraction_bits, k)
    s = excess / (excess + 2)
    square = s * s
    series = _polynomial(square, [2 / (2 * n + 3) for n in range(form.log_terms)])
    near_one = _fused(s, _fused(square, series, -excess), excess)  # since 2 s = excess - s excess
    value = _fused(k, _LOG2_HEAD, _fused(k, _LOG2_TAIL, near_one))
    at_an_end = code.where(x == 0, -math.inf, code.where(x < 0, math.nan, x))
    return code.where((x > 0) & (x < math.inf), value, at_an_end)


def wave(x: SymbolicNumber, is_cosine: bool) -> SymbolicNumber:
    """Returns the sine or the cosine of a float32 as ±sin(r), where r is within pi / 2 of 0."""
    code, wide, phase = x.code, x.to(DOUBLE), 0.5 * is_cosine
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    shifter = 1.5 * 2**52
    shifted = _fused(wide, 1 / math.pi, phase) + shifter
    turns = shifted - shifter - phase
    rest = _fused(turns, -_PI_TAIL, _fused(turns, -_PI_HEAD, wide)).to(FLOAT)
    square = rest * rest
    series = _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 7)])
    value = _fused(rest, square * series, rest)
    value = code.where(value > 1, 1, code.where(value < -1, -1, value))
    return code.where(shifted.cast("bitcast", "i64") & 1 != 0, -value, value)


def _fused(a: SymbolicNumber, b: Operand, c: Operand) -> SymbolicNumber:
    return a.code.intrinsic("fmuladd", a, b, c)


def _polynomial(x: SymbolicNumber, coefficients: Sequence[float]) -> SymbolicNumber:
    value = x.code.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = _fused(value, x, coefficient)
    return value
