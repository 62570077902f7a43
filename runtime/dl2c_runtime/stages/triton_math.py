"""Gives generated kernels exact arithmetic, where Triton's own rounds loosely or drops NaN."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads annotations as kernel types, so these functions carry only those that it needs.

import triton
import triton.language as tl
from triton.language.extra import libdevice

from dl2c_runtime.stages import element_math

# NaN is written INF - INF: Triton rejects a global that does not equal itself.
INF = tl.constexpr(float("inf"))
IS_EMULATED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def widen(pointers, mask):
    return tl.broadcast(pointers, mask)[0]


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _or_nan(result, x, axis: tl.constexpr):
    if x.dtype.is_floating():
        result += tl.sum(tl.where(x == x, 0, x), axis, keep_dims=True)
    return result


@triton.jit
def amax(x, axis: tl.constexpr):
    return _or_nan(tl.max(x, axis, keep_dims=True), x, axis)


@triton.jit
def amin(x, axis: tl.constexpr):
    return _or_nan(tl.min(x, axis, keep_dims=True), x, axis)


@triton.jit
def divide(a, b):
    if a.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def fmod(a, b):
    # On a GPU, `%` of reals is a - trunc(a / b) * b, which is far off for a large quotient.
    # The interpreter has no libdevice, and its `%` is exact.
    if a.dtype.is_floating() and not IS_EMULATED:  # noqa: SIM108
        rest = libdevice.fmod(a, b)
    else:
        rest = a % b
    return rest


@triton.jit
def sqrt(x):
    if x.dtype == tl.float32:  # noqa: SIM108
        root = tl.sqrt_rn(x)
    else:
        root = tl.sqrt(x)
    return root


@triton.jit
def power(a, b):
    base, exponent = a.to(tl.float64), b.to(tl.float64)
    size = tl.exp(exponent * tl.log(tl.abs(base)))
    size = tl.where((exponent == 0) | ((tl.abs(base) == 1) & (exponent == exponent)), 1, size)
    whole, odd = tl.floor(exponent) == exponent, tl.floor(exponent / 2) * 2 != exponent
    negative = tl.where(whole, tl.where(odd, -size, size), tl.where(base == -INF, size, INF - INF))
    return tl.where(base == 1, 1, tl.where(base < 0, negative, size)).to(a.dtype)


element_math.bound(globals(), triton.jit)
