"""Functions of one element that both kinds of kernel use, in terms of each one's primitives."""

# mypy: disable-error-code="no-untyped-def, name-defined"
# Triton reads annotations as kernel types, and `bound` supplies tl, INF, divide and fmod.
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
    """With the sign of the divisor, as in Python."""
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


def log_sigmoid(x):
    return tl.where(x < 0, x, 0) - log1p(tl.exp(-tl.abs(x)))


def tanh(x):
    less = expm1(-2 * tl.abs(x))
    size = divide(less, -2 - less)
    return tl.where(x < 0, -size, size)


def bound(scope: dict[str, Any], wrap: Callable[[Any], Any] = lambda f: f) -> dict[str, Any]:
    """Adds each function to `scope`, where it finds the names that it uses."""
    for function in (finite, sign, remainder, sigmoid, log1p, expm1, log_sigmoid, tanh):
        scope[function.__name__] = wrap(FunctionType(function.__code__, scope))
    return scope
