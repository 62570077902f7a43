"""Exact numbers, and the constants that stand for them in the precision of a call."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.types import REAL

# A literal stays a decimal, which is quick to read. Arithmetic on literals gives a fraction.
Number = Decimal | Fraction
# A number, and the side on which an open end lies: 1 for just above it, -1 for just below, or 0.
End = tuple[Number, int]

_LEAST_NORMAL = 2.0**-126


class Ends(NamedTuple):
    """The exact ends of an interval. `&` intersects two intervals."""

    low: End = Decimal("-inf"), 0
    high: End = Decimal("inf"), 0

    def __and__(self, other: "Ends") -> "Ends":
        return Ends(max(self.low, other.low), min(self.high, other.high))

    @property
    def is_empty(self) -> bool:
        return self.low > self.high


class Floats(NamedTuple):
    """The same numbers, rounded for each of the two precisions that a call can have."""

    singles: np.ndarray
    doubles: np.ndarray
    name: str

    def node(self, like: Node | None = None) -> Node:
        """Returns the numbers for the precision of `like`, or by default for that of the call."""
        singles, doubles = (ops.constant(x, REAL, self.name) for x in (self.singles, self.doubles))
        if np.array_equal(self.singles, self.doubles):
            return doubles
        probe = ops.rounded(ops.constant(1 + 2.0**-40, REAL))
        return ops.where(ops.eq(ops.like(probe, like) if like else probe, 1), singles, doubles)


def bounds(ends: Sequence[Ends], shape: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Returns the lower and the upper ends as floats, rounded inward.

    If a closed interval holds no float, both its ends become the nearest one.
    """
    low = np.array([_double(*own.low, inward=1) for own in ends])
    high = np.array([_double(*own.high, inward=-1) for own in ends])
    is_closed = np.array([not (own.low[1] or own.high[1]) for own in ends])
    for place in np.flatnonzero(is_closed & (low > high)).tolist():
        if not ends[place].is_empty:
            low[place] = high[place] = float(ends[place].low[0])
    singles = np.stack([_single(low, 1), _single(high, -1)])
    is_lost = is_closed & (singles[0] > singles[1]) & (low <= high)
    singles = np.where(is_lost, _single(low, 0), singles)
    return (
        Floats(singles[0].reshape(shape), low.reshape(shape), "lower"),
        Floats(singles[1].reshape(shape), high.reshape(shape), "upper"),
    )


def constants(numbers: Sequence[Number], shape: tuple[int, ...], direction: int) -> Floats:
    """The numbers, rounded up for a `direction` of 1, down for -1, and to the nearest for 0."""
    doubles = np.array([_double(number, 0, direction) for number in numbers]).reshape(shape)
    return Floats(_single(doubles, direction) if direction else doubles, doubles, "numbers")


def _double(number: Number, side: int, inward: int) -> float:
    """Returns an end as a float64, rounded up if `inward` is 1 and down if it is -1."""
    nearest = float(number)
    if side and not nearest:  # next to 0 comes a denormal, which some machines read as 0
        return inward * _LEAST_NORMAL
    exact = Decimal.from_float(nearest)
    is_outside = bool(side) if exact == number else (exact < number) == (inward > 0)
    return math.nextafter(nearest, inward * math.inf) if inward and is_outside else nearest


def _single(doubles: np.ndarray, direction: int) -> np.ndarray:
    """Returns the doubles rounded to float32: up for 1, down for -1, to the nearest for 0."""
    with np.errstate(all="ignore"):
        nearest = doubles.astype(np.float32)
        further = np.nextafter(nearest, np.float32(direction * math.inf))
        return np.where(direction * nearest < direction * doubles, further, nearest).astype(float)
