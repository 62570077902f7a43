"""The few kinds of value from which every bounded computation is built.

A *quantity* is a flat vector that a computation gives. Many cases are bounded at once, and each is
a *lane*: a sample, or a branch of one. A quantity's interval has the axes lane and element. It
holds in real arithmetic and however the model rounds, and is NaN where a value might not be finite.

A *row* is a vector of coefficients over a quantity, and a *linear bound* is an upper bound on the
product of the two. A tensor of rows has the axes lane, row and element.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from dl2c.proving.bounding.exact_values import Exact, Level
from dl2c.proving.bounding.linear_maps import LinearMap
from dl2c.proving.bounding.rounding_errors import (
    Arithmetic,
    compounded,
    halves,
    magnitude,
    without_nan,
)
from dl2c_runtime.regions.box import Box

_Noted = TypeVar("_Noted")
Backward = tuple[Sequence[Tensor | None], Tensor | None]  # rows for each operand, and a constant
_MOST_CANDIDATES = 32  # for an index, beyond which the extremes of the whole table bound a lookup


class WeightRange(NamedTuple):
    """The bounds of a weight, as its centre, its largest magnitude and its radius."""

    centre: Tensor | None = None
    size: Tensor | None = None
    radius: Tensor | None = None  # None if it is exact


class KnownBounds(Protocol):
    """What a quantity may ask about those before it. `Relaxation` documents each method."""

    arithmetic: Arithmetic
    level: Level

    def __getitem__(self, quantity: "Quantity") -> Box: ...

    def exact(self, recipe: Exact) -> Tensor: ...

    def weight(self, quantity: "Quantity | None") -> WeightRange: ...

    def note(self, key: Any, compute: Callable[["KnownBounds"], _Noted]) -> _Noted: ...

    def largest(self, quantity: "Quantity", rows: Tensor) -> Tensor: ...

    def merging_error(self, quantity: "Quantity", rows: Tensor, count: int) -> Any: ...


class Quantity:
    """One step of a computation. A subclass gives its interval and its part in a linear bound."""

    is_opaque = False  # if true, a linear bound stops here and uses the interval
    exact: Exact | None = None  # a tensor that it reads

    def __init__(self, size: int, *operands: "Quantity", mixing: int = 0) -> None:
        self.size, self.operands = size, operands
        self.level: Level = max((x.level for x in operands), default=Level.CONSTANT)
        self.cost = 24 * size  # of one row, in multiplications or their equivalent
        # How often elements have been combined on the way here. From 2, intervals are loose.
        self.mixing: int = mixing + max((x.mixing for x in operands), default=0)

    @property
    def nonlinear_operands(self) -> Sequence["Quantity"]:
        """The operands that are worth narrowing, since their widths make its own bounds loose."""
        return ()

    def bounds(self, at: KnownBounds) -> Box:
        """Returns its interval, given those of its operands."""
        raise NotImplementedError

    def back(self, rows: Tensor, at: KnownBounds) -> Backward:
        """Returns rows over its operands and a constant, which add up to at least these rows."""
        raise NotImplementedError

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: KnownBounds) -> Tensor:
        """Returns its value on the lines that `back` chose for these rows, given its operands'.

        This only guides tuning, so it needs no allowance for rounding.
        """
        raise NotImplementedError


def dot(rows: Tensor, vectors: Tensor) -> Tensor:
    """Returns the product of each row with its lane's vector."""
    if len(vectors) == 1:
        return rows @ vectors[0]
    return torch.bmm(vectors[:, None], rows.mT)[:, 0]


class SearchedElements(Quantity):
    """The elements of all the searched variables."""

    is_opaque = True

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.level = Level.SEARCHED


class Given(Quantity):
    """A tensor that is known exactly, such as a weight or an input."""

    is_opaque = True
    exact: Exact

    def __init__(self, exact: Exact) -> None:
        super().__init__(torch.Size(exact.shape).numel())
        self.exact, self.level = exact, exact.level

    def bounds(self, at: KnownBounds) -> Box:
        return at.arithmetic.enclosing(at.exact(self.exact))


class Selection(Quantity):
    """Elements of its operand, in the places that `exact` lists."""

    exact: Exact

    def __init__(self, operand: Quantity, places: Exact, repeats: int) -> None:
        """No element is selected more than `repeats` times."""
        super().__init__(torch.Size(places.shape).numel(), operand)
        self.exact, self._repeats = places, repeats
        self.level = max(self.level, places.level)
        self.is_opaque = operand.level < self.level
        self.cost += 0 if self.is_opaque else 2 * operand.size

    def bounds(self, at: KnownBounds) -> Box:
        (lower, upper), places = at[self.operands[0]], at.exact(self.exact)
        own = picked(lower, places)
        return Box(own, own if lower is upper else picked(upper, places))

    def back(self, rows: Tensor, at: KnownBounds) -> Backward:
        spread = scattered(rows, at.exact(self.exact), self.operands[0].size)
        return [spread], at.merging_error(self, rows, self._repeats)

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: KnownBounds) -> Tensor:
        return picked(values[0], at.exact(self.exact)[:, None])


def picked(values: Tensor, places: Tensor) -> Tensor:
    """Gathers along the last axis. Either tensor may have one lane that serves for all."""
    lanes = len(places) if len(values) == 1 else len(values)
    leading = (lanes, *values.shape[1:-1], -1)
    return values.expand(leading).gather(-1, places.expand(leading))


def scattered(rows: Tensor, places: Tensor, size: int) -> Tensor:
    """Adds each coefficient into its place in rows of that size, as the transpose of `picked`."""
    return rows.new_zeros(*rows.shape[:2], size).scatter_add(
        2, places[:, None].expand_as(rows), rows
    )


class Lookup(Quantity):
    """The element at `first + stride * index`, for an index that is itself only bounded."""

    exact: Exact

    def __init__(self, table: Quantity, index: Quantity, first: Exact, stride: int, count: int):
        super().__init__(index.size, table, index)
        self.exact, self._stride, self._count = first, stride, count
        self.is_opaque = table.level < self.level
        self.cost *= 8

    def _places(self, at: KnownBounds, index: Tensor) -> Tensor:
        whole = index.nan_to_num(0.0).clamp(0, self._count - 1).long()
        return at.exact(self.exact) + self._stride * whole

    def bounds(self, at: KnownBounds) -> Box:
        table, (least, most) = at[self.operands[0]], at[self.operands[1]]
        lower, upper = (picked(end, self._places(at, least)) for end in table)
        is_inside = (least >= 0) & (most < self._count)
        spans = (most - least).where(is_inside, 0)
        if (is_wide := spans > _MOST_CANDIDATES).any():
            lower = table.lower.amin(1, keepdim=True).where(is_wide, lower)
            upper = table.upper.amax(1, keepdim=True).where(is_wide, upper)
        for step in range(1, 1 + int(spans.masked_fill(is_wide, 0).max())):
            places = self._places(at, torch.minimum(least + step, most))
            lower = torch.minimum(lower, picked(table.lower, places))
            upper = torch.maximum(upper, picked(table.upper, places))
        return Box(lower.where(is_inside, torch.nan), upper.where(is_inside, torch.nan))

    def back(self, rows: Tensor, at: KnownBounds) -> Backward:
        least, most = at[self.operands[1]]
        known = rows * (least == most)[:, None]
        spread = scattered(known, self._places(at, least), self.operands[0].size)
        return [spread, None], at.largest(self, rows - known) + at.merging_error(
            self, known, 1 + self.size
        )

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: KnownBounds) -> Tensor:
        return picked(values[0], self._places(at, at[self.operands[1]].lower)[:, None])


class Joined(Quantity):
    """Its operands, one after another."""

    def __init__(self, *operands: Quantity) -> None:
        super().__init__(sum(x.size for x in operands), *operands)

    def bounds(self, at: KnownBounds) -> Box:
        sides = zip(*(at[x] for x in self.operands), strict=True)
        return Box(*(_side_by_side(ends) for ends in sides))

    def back(self, rows: Tensor, at: KnownBounds) -> Backward:
        return rows.split([x.size for x in self.operands], 2), None

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: KnownBounds) -> Tensor:
        return _side_by_side(values)


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    leading = [max(sizes) for sizes in zip(*(x.shape[:-1] for x in parts), strict=True)]
    return torch.cat([x.expand(*leading, -1) for x in parts], -1)


class Addend(NamedTuple):
    operand: Quantity
    linear: LinearMap = LinearMap()
    is_negated: bool = False


class Affine(Quantity):
    """A sum of linear functions of quantities. The model may round each term by `rounding`."""

    def __init__(
        self, size: int, addends: Sequence[Addend], rounding: float, unit: float = 0.0
    ) -> None:
        """`unit` is the part of `rounding` that one term of the first addend causes.

        A term that is sure to be 0 rounds nothing, so linear bounds take its part off.
        """
        level = max(x.operand.level for x in addends)
        moving = [x for x in addends if x.operand.level == level]
        mixing = 2 if len(moving) > 1 else int(moving[0].linear.fan_in > 1)
        super().__init__(size, *(x.operand for x in addends), mixing=mixing)
        self.addends, self.rounding, self.unit = addends, rounding, unit
        self.weights = [x.linear.weight for x in addends if x.linear.weight]
        self.cost += sum(size * x.linear.fan_in for x in moving)
        self._fan = sum(max(x.linear.fan_in, x.linear.fan_out) for x in addends)
        self._keeps_sign = not (self.weights or any(x.is_negated for x in addends))

    def bounds(self, at: KnownBounds) -> Box:
        centres, radii, negatives = [], [], []
        for (operand, linear, is_negated), weight in self._with_weights(at):
            centre, radius = halves(at[operand])
            size = centre.abs() + radius
            centre = linear.apply(centre, weight.centre)
            centres.append(-centre if is_negated else centre)
            radius = torch.add(radius + at.arithmetic.floor, size, alpha=self.error(at, 0))
            radii.append(self._reach(linear, weight, radius, size, at))
            if self._keeps_sign:
                negatives.append(linear.apply((at[operand].lower < 0).to(size.dtype), None))
        centre, radius = sum(centres[1:], centres[0]), sum(radii[1:], radii[0])
        radius = at.arithmetic.unless_overflowing(radius, centre.abs() + radius)
        lower = centre - radius
        if negatives:  # a sum of squares must not seem to be below 0
            lower = lower.where(sum(negatives[1:], negatives[0]) > 0, lower.clamp(min=0))
        return Box(lower, centre + radius)

    def back(self, rows: Tensor, at: KnownBounds) -> Backward:
        offset, slack = at.note(self, self._offset_and_slack)
        flat, found = rows.flatten(0, 1), list[Tensor | None]()
        for (operand, linear, is_negated), weight in self._with_weights(at):
            if operand.level < at.level and linear.fan_in == 1 and not linear.weight:
                found.append(None)
                continue
            own = linear.transposed(flat, weight.centre).view(*rows.shape[:2], -1)
            found.append(-own if is_negated else own)
        constant = dot(rows.abs(), slack)
        return found, constant if offset is None else constant + dot(rows, offset)

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: KnownBounds) -> Tensor:
        parts = []
        for value, (addend, weight) in zip(values, self._with_weights(at), strict=True):
            own = addend.linear.apply(value.flatten(0, 1), weight.centre)
            parts.append((-own if addend.is_negated else own).view(*value.shape[:2], -1))
        return sum(parts[1:], parts[0])

    def _with_weights(self, at: KnownBounds) -> list[tuple[Addend, Any]]:
        return [(x, at.weight(x.linear.weight)) for x in self.addends]

    def error(self, at: KnownBounds, total: int) -> float:
        """Returns a share of each term's size that covers the model's rounding and the prover's.

        `total` is the number of terms that go into a bound's constant, or 0 for one element's sum.
        """
        own = at.arithmetic.total_error(total) if total else at.arithmetic.error(self._fan)
        return (compounded(self.rounding) + own) * (1 + at.arithmetic.total_error(self.size))

    def _reach(
        self, linear: LinearMap, weight: Any, radius: Tensor, size: Tensor, at: KnownBounds
    ) -> Tensor:
        reach = linear.apply(radius, weight.size)
        if weight.radius is not None:
            reach = reach + linear.apply(size, weight.radius) * (2 + self.error(at, 0))
        return reach + at.arithmetic.floor if linear.weight else reach

    def _offset_and_slack(self, at: KnownBounds) -> tuple[Tensor | None, Tensor]:
        """Returns the sum of the fixed addends, such as a bias, and each element's error."""
        offsets, slacks = [], []
        for (operand, linear, is_negated), weight in self._with_weights(at):
            size, floor = magnitude(at[operand]), at.arithmetic.floor
            if operand.level < at.level and linear.fan_in == 1 and not linear.weight:
                centre, radius = halves(at[operand])
                offsets.append(-centre if is_negated else centre)
                slacks.append(torch.add(radius + floor, size, alpha=self.error(at, self.size)))
            else:
                error = size * self.error(at, 0) + floor
                if self.unit and linear.weight and linear.fan_in == operand.size:
                    zeros = operand.size - size.sign().sum(1, keepdim=True)
                    error = error.addcmul_(size, zeros, value=-self.unit)
                slacks.append(self._reach(linear, weight, error, size, at))
        return sum(offsets[1:], offsets[0]) if offsets else None, sum(slacks[1:], slacks[0])


class Product(Quantity):
    """An elementwise product. Its linear bound is the tangent plane at the centre."""

    def __init__(self, a: Quantity, b: Quantity, rounding: float) -> None:
        super().__init__(a.size, a, b, mixing=int(a.level == b.level))
        self._rounding = rounding

    @property
    def nonlinear_operands(self) -> Sequence[Quantity]:
        return self.operands if self.operands[0].level == self.operands[1].level else ()

    def bounds(self, at: KnownBounds) -> Box:
        a, b = (at[x] for x in self.operands)
        ends = b[:1] if b.lower is b.upper else b
        lower, upper = torch.stack([x * y for x in a for y in ends]).aminmax(dim=0)
        error, floor = self._rounding + at.arithmetic.error(0), at.arithmetic.floor
        lower, upper = lower - lower.abs() * error - floor, upper + upper.abs() * error + floor
        lower = lower.where((a.lower < 0) | (b.lower < 0), lower.clamp(min=0))
        size = magnitude(Box(lower, upper))
        return Box(*(at.arithmetic.unless_overflowing(end, size) for end in (lower, upper)))

    def _plane(self, at: KnownBounds) -> tuple[list[Any], Any, Tensor]:
        """Returns the tangent plane's slopes and offset, and how far the product may be from it."""
        a, b = self.operands
        (centre_a, radius_a), (centre_b, radius_b) = halves(at[a]), halves(at[b])
        size_a, size_b = magnitude(at[a]), magnitude(at[b])
        if b.level < at.level:
            error = self._rounding + at.arithmetic.error(0)
            slack = size_a * (radius_b + error * size_b) * (1 + at.arithmetic.total_error(a.size))
            return [centre_b[:, None], None], None, slack + at.arithmetic.floor
        error = self._rounding + 3 * at.arithmetic.total_error(a.size)
        slack = radius_a * radius_b + error * size_a * size_b + at.arithmetic.floor
        return [centre_b[:, None], centre_a[:, None]], -centre_a * centre_b, slack

    def back(self, rows: Tensor, at: KnownBounds) -> Backward:
        slopes, offset, slack = at.note(self, self._plane)
        constant = dot(rows.abs(), slack)
        found = [None if slope is None else rows * slope for slope in slopes]
        return found, constant if offset is None else constant + dot(rows, offset)

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: KnownBounds) -> Tensor:
        (first, second), offset, _ = at.note(self, self._plane)
        own = values[0] * first
        return own if second is None else own + values[1] * second + offset[:, None]


class Enclosed(Quantity):
    """A function whose interval `enclose` computes from the intervals of its `inputs`.

    If it has a `formula`, it equals that quantity to within `noise`, a function of the same
    intervals. The formula then gives its linear bounds, and may tighten its interval.
    """

    def __init__(
        self,
        size: int,
        inputs: Sequence[Quantity],
        enclose: Callable[..., Box],
        formula: Quantity | None = None,
        noise: Callable[..., Tensor] | None = None,
    ) -> None:
        super().__init__(size, *([formula] if formula else []), *inputs)
        self._inputs, self._enclose, self._noise = inputs, enclose, noise
        self.is_opaque = not formula
        self.mixing = formula.mixing if formula else 0

    @property
    def nonlinear_operands(self) -> Sequence[Quantity]:
        return self._inputs if self.is_opaque else ()

    def bounds(self, at: KnownBounds) -> Box:
        own = self._enclose(*(at[x] for x in self._inputs))
        if self.is_opaque:
            return own
        lower, upper = at[self.operands[0]]
        if self._noise:
            noise = self._slack(at) + at.arithmetic.error(0) * magnitude(Box(lower, upper))
            lower, upper = lower - noise, upper + noise
        return own & without_nan(Box(lower, upper))

    def _slack(self, at: KnownBounds) -> Tensor:
        assert self._noise
        noise = self._noise(*(at[x] for x in self._inputs))
        return noise * (1 + at.arithmetic.total_error(self.size)) + at.arithmetic.floor

    def back(self, rows: Tensor, at: KnownBounds) -> Backward:
        constant = dot(rows.abs(), at.note(self, self._slack)) if self._noise else None
        return [rows, *[None] * len(self._inputs)], constant

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: KnownBounds) -> Tensor:
        return values[0]
