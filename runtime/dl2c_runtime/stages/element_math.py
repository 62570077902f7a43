"""Functions of one element that both kinds of kernel use, in terms of each one's primitives."""

# mypy: disable-error-code="no-untyped-def, name-defined"
# Triton reads annotations as kernel types, and `bound` supplies tl, INF, divide, fmod and sqrt.
# ruff: noqa: F821

from collections.abc import Callable
from types import FunctionType
from typing import Any


def finite(x, huge):
    top = tl.full((1, 1, 1), huge, x.dtype)
    return tl.where(tl.abs(x) < INF, x, tl.where(x > 0, top, tl.where(x < 0, -top, 0)))


def sign(x):
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def remainder(a, b):
    """Returns the remainder with the sign of the divisor, as Python does."""
    rest = fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def sigmoid(x):
    return divide(tl.full((1, 1, 1), 1, x.dtype), 1 + tl.exp(-x))


def log1p(x):
    # The quotient undoes the rounding of 1 + x.
    rounded = 1 + x
    corrected = tl.log(rounded) * tl.where(rounded == INF, 1, x / (rounded - 1))
    return tl.where(rounded == 1, x, corrected)


def expm1(x):
    grown = tl.exp(x)
    corrected = tl.where(grown == 1, x, (grown - 1) * (x / tl.log(grown)))
    return tl.where(tl.abs(x) < 1, corrected, grown - 1)


def log1m_exp(x):
    return tl.where(x > -0.6931471805599453, tl.log(-expm1(x)), log1p(-tl.exp(x)))


def log_sigmoid(x):
    return tl.where(x < 0, x, 0) - log1p(tl.exp(-tl.abs(x)))


def tanh(x):
    less = expm1(-2 * tl.abs(x))
    size = divide(less, -2 - less)
    return tl.where(x < 0, -size, size)


def tan(x):
    return divide(tl.sin(x), tl.cos(x))


def halved(tangent):
    """Returns the tangent of half the angle."""
    return divide(tangent, 1 + sqrt(1 + tangent * tangent))


def atan2(y, x):
    one, pi = tl.full((1, 1, 1), 1, x.dtype), tl.full((1, 1, 1), 3.141592653589793, x.dtype)
    rise, run = tl.abs(y), tl.abs(x)
    is_steep = rise > run
    ratio = divide(tl.where(is_steep, run, rise), tl.where(is_steep, rise, run))
    ratio = tl.where(rise == run, tl.where(rise == 0, 0, one), ratio)
    # The angle is now below pi / 4. A sixteenth of it is small enough for six terms of the series.
    small = halved(halved(halved(halved(ratio))))
    square = small * small
    series = 1 / 5 - square * (1 / 7 - square * (1 / 9 - square * (1 / 11)))
    angle = 16 * small * (1 - square * (1 / 3 - square * series))
    angle = tl.where(is_steep, pi * 0.5 - angle, angle)
    # A reciprocal shows the sign of a zero.
    angle = tl.where((x < 0) | (divide(one, x) < 0), pi - angle, angle)
    return tl.where((y < 0) | (divide(one, y) < 0), -angle, angle)


def nearest(x):
    """Returns the nearest whole number, and the even one at a tie."""
    low = tl.floor(x)
    is_odd = tl.floor(low * 0.5) * 2 != low
    return tl.where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1, low)


def bound(scope: dict[str, Any], wrap: Callable[[Any], Any] = lambda f: f) -> dict[str, Any]:
    """Adds to `scope` each function that it lacks, with `scope` as that function's globals."""
    logistic = sigmoid, log1p, expm1, log1m_exp, log_sigmoid, tanh
    for function in (finite, sign, remainder, nearest, tan, halved, atan2, *logistic):
        if function.__name__ not in scope:
            scope[function.__name__] = wrap(FunctionType(function.__code__, scope))
    return scope
