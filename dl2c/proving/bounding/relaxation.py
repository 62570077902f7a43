"""Bounds on every quantity of a computation, for a batch of boxes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from dl2c.ir.graph import operands_first
from dl2c.nominal_work import SECONDS_A_PRODUCT, SECONDS_A_STEP
from dl2c.proving.bounding.activations import Activation, Relu
from dl2c.proving.bounding.exact_values import Exact, Level, Recipes
from dl2c.proving.bounding.quantities import (
    Affine,
    Backward,
    Quantity,
    SearchedElements,
    WeightRange,
    dot,
)
from dl2c.proving.bounding.rounding_errors import Arithmetic, halves, magnitude
from dl2c_runtime.env import taken
from dl2c_runtime.regions.box import Box

_Noted = TypeVar("_Noted")
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**20, 2**25  # in the largest set of rows


def needed_by(quantity: Quantity) -> list[Quantity]:
    """Returns the quantities that must be bounded first: its operands and its weights."""
    return [*quantity.operands, *(quantity.weights if isinstance(quantity, Affine) else ())]


class Computation:
    """The quantities that some results need, in an order in which they can be bounded."""

    def __init__(self, results: Sequence[Quantity], source: SearchedElements | None = None) -> None:
        self.results, self.source = results, source
        self.order: list[Quantity] = operands_first([*filter(None, [source]), *results], needed_by)
        self.levels = {level: [x for x in self.order if x.level is level] for level in Level}
        self.recipes = Recipes(x.exact for x in self.order if x.exact)
        self.readers: dict[Quantity, list[Quantity]] = {x: [] for x in self.order}
        for quantity in self.order:
            for operand in quantity.operands:
                self.readers[operand].append(quantity)
        # Those whose bounds are worth narrowing, and whether only their signs matter.
        self.narrowed: dict[Quantity, bool] = {}
        for quantity in self.order:
            fixed = [x for x in quantity.operands if Level.CONSTANT < x.level < quantity.level]
            for operand in (*quantity.nonlinear_operands, *fixed):
                is_sign = isinstance(quantity, Relu) and self.narrowed.get(operand, True)
                self.narrowed[operand] = is_sign
        self._paths: dict[Quantity, list[Quantity]] = {}

    def path(self, target: Quantity) -> list[Quantity]:
        """Returns the quantities that a linear bound passes through, starting from the target."""
        if target not in self._paths:

            def moving(quantity: Quantity) -> list[Quantity]:
                operands = () if quantity.is_opaque else quantity.operands
                return [x for x in operands if x.level is target.level]

            self._paths[target] = operands_first([target], moving)[::-1]
        return self._paths[target]

    def seconds(self, target: Quantity, rows: int) -> float:
        """Returns the work of a linear bound on the target with that many rows in all."""
        path = self.path(target)
        return len(path) * SECONDS_A_STEP + rows * sum(x.cost for x in path) * SECONDS_A_PRODUCT

    def most_rows(self, target: Quantity, device: torch.device) -> int:
        """Returns how many rows over the target to bound at once, which limits the memory."""
        elements = _CPU_ELEMENTS if device.type == "cpu" else _DEVICE_ELEMENTS
        return max(1, elements // max(1, *(x.size for x in self.path(target))))


class LinearBound(NamedTuple):
    """The result of bounding some rows. Its tensors start with the axes lane and row."""

    value: Tensor  # the most that each row can reach
    slopes: Tensor | None  # over the searched elements, unless the rows never reach them
    in_box: Tensor  # the same as `value`, but over the whole box, with the balls ignored
    rows: Mapping[Quantity, Tensor]  # the rows that arrived at each quantity, if `keeps_rows`


class CustomStep(Protocol):
    """Takes the place of one quantity's own linear bound."""

    def back(self, rows: Tensor, at: "Relaxation") -> Backward: ...

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: "Relaxation") -> Tensor: ...


class BallLimits(Protocol):
    """The balls that the searched elements lie in, besides their box. `Domain` implements it."""

    def take(self, lanes: Tensor) -> "BallLimits": ...

    def gain(self, slopes: Tensor, box: Box, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
        """Returns how much the balls lower each row's maximum, and a point near that maximum."""


class Relaxation:
    """The bounds of the quantities of one `Level`. Index it by a quantity for its interval.

    The quantities of lower levels are read from `parent`. Code usually calls a relaxation `at`.
    """

    def __init__(
        self,
        computation: Computation,
        arithmetic: Arithmetic,
        exacts: Mapping[Exact, Tensor],
        parent: "Relaxation | None" = None,
        owners: Tensor | None = None,  # the parent's lane for each of these, if they differ
    ) -> None:
        self.computation, self.arithmetic, self._exacts = computation, arithmetic, exacts
        self.level: Level = Level(parent.level + 1) if parent else Level.CONSTANT
        self._parent, self._owners = parent, owners
        self.balls: BallLimits | None = None
        self.bounds: dict[Quantity, Box] = {}
        self._notes: dict[Any, Any] = {}
        self._weights: dict[Quantity | None, WeightRange] = parent._weights if parent else {}

    def child(self, owners: Tensor | None = None) -> "Relaxation":
        """Returns an empty relaxation of the next level. `owners` maps its lanes to these."""
        return Relaxation(self.computation, self.arithmetic, self._exacts, self, owners)

    def take(self, lanes: Tensor) -> "Relaxation":
        owners = lanes if self._owners is None else self._owners[lanes]
        part = Relaxation(self.computation, self.arithmetic, self._exacts, self._parent, owners)
        part.balls = self.balls and self.balls.take(lanes)
        part.bounds = {x: _of_lanes(box, lanes) for x, box in self.bounds.items()}
        return part

    def __getitem__(self, quantity: Quantity) -> Box:
        if quantity not in self.bounds:
            assert self._parent
            self.bounds[quantity] = _of_lanes(self._parent[quantity], self._owners)
        return self.bounds[quantity]

    def exact(self, recipe: Exact) -> Tensor:
        """Returns an exact tensor's values, with one row or a row for each lane."""
        values = self._exacts[recipe]
        return values if self._owners is None or len(values) == 1 else taken(values, self._owners)

    def weight(self, quantity: Quantity | None) -> WeightRange:
        """Returns a weight's bounds, which all levels share. For None, each field is None."""
        if quantity not in self._weights:
            box = self[quantity] if quantity else None
            if not box:
                self._weights[quantity] = WeightRange()
            elif box.lower is box.upper:
                self._weights[quantity] = WeightRange(box.lower, box.lower.abs())
            else:
                self._weights[quantity] = WeightRange(
                    halves(box)[0], magnitude(box), halves(box)[1]
                )
        return self._weights[quantity]

    def note(self, key: Any, compute: Callable[["Relaxation"], _Noted]) -> _Noted:
        """Caches `compute(self)` under the key. Call it only once the bounds it reads are final."""
        if key not in self._notes:
            self._notes[key] = compute(self)
        return self._notes[key]

    @property
    def own(self) -> list[Quantity]:
        """The quantities of this level that are computed, in order."""
        return [
            x for x in self.computation.levels[self.level] if not isinstance(x, SearchedElements)
        ]

    @cached_property
    def lanes(self) -> int:
        if self._owners is not None:
            return len(self._owners)
        return max((len(x) for x in self._exacts.values()), default=1)

    def with_intervals(self) -> "Relaxation":
        """Gives each quantity of this level its plain interval, and returns itself."""
        for quantity in self.own:
            self.bounds[quantity] = quantity.bounds(self)
        return self

    def largest(self, quantity: Quantity, rows: Tensor) -> Tensor:
        """Returns the most that each row reaches over the quantity's interval."""

        def padded(at: Relaxation) -> tuple[Tensor, Tensor]:
            (centre, radius), error = halves(at[quantity]), at.arithmetic.total_error(quantity.size)
            return centre, torch.add(radius, magnitude(at[quantity]), alpha=error)

        centre, radius = self.note((quantity, "padded"), padded)
        if isinstance(quantity, SearchedElements) or self.note(
            (quantity, "finite"), lambda _: bool(radius.isfinite().all())
        ):
            return dot(rows, centre) + dot(rows.abs(), radius)
        # An element that is not finite, such as a mask's filler, counts only if a row reads it.
        most = rows * centre[:, None] + rows.abs() * radius[:, None]
        return most.where(rows != 0, 0).sum(2)

    def merging_error(self, quantity: Quantity, rows: Tensor, count: int) -> Any:
        """Returns the rounding error of adding each coefficient to up to `count - 1` others.

        It is None if nothing is added.
        """
        if count < 2:
            return None
        size = self.note((quantity, "size"), lambda at: magnitude(at[quantity]))
        return dot(rows.abs(), size) * self.arithmetic.error(count) * 2

    def linear_bound(
        self,
        target: Quantity,
        rows: Tensor,
        steps: Mapping[Any, CustomStep] | None = None,
        *,
        keeps_rows: bool = False,
        is_shallow: bool = False,
    ) -> LinearBound:
        """Bounds each row's product with the target, by passing the rows back through its path.

        `steps` replace the `back` of some quantities. A shallow bound stops at the last
        activations.
        """
        pending: dict[Quantity, list[Tensor]] = {target: [rows]}
        constants, kept, slopes = [rows.new_zeros(rows.shape[:2])], {}, None
        for quantity in self.computation.path(target):
            if not (parts := pending.pop(quantity, None)):
                continue
            rows = sum(parts[1:], parts[0])
            if len(parts) > 1:
                constants += [self.merging_error(quantity, x, len(parts)) for x in parts]
            if keeps_rows:
                kept[quantity] = rows
            if quantity.is_opaque or (is_shallow and isinstance(quantity, Activation)):
                constants.append(self.largest(quantity, rows))
                slopes = rows if isinstance(quantity, SearchedElements) else slopes
                continue
            step = steps.get(quantity, quantity) if steps else quantity
            found, constant = step.back(rows, self)
            constants += [] if constant is None else [constant]
            for operand, own in zip(quantity.operands, found, strict=True):
                if own is not None and operand.level < self.level:
                    constants.append(self.largest(operand, own))
                elif own is not None:
                    pending.setdefault(operand, []).append(own)
        value = in_box = torch.stack(constants).sum(0)
        if self.balls and slopes is not None:
            assert self.computation.source
            value = (
                value - self.balls.gain(slopes, self[self.computation.source], self.arithmetic)[0]
            )
        return LinearBound(value, slopes, in_box, kept)

    def top(self, bound: LinearBound) -> Tensor:
        """Returns, for each row, the point of the region at which its linear bound is largest."""
        assert self.computation.source and bound.slopes is not None
        box = self[self.computation.source]
        if self.balls:
            return self.balls.gain(bound.slopes, box, self.arithmetic)[1]
        centre, radius = halves(box)
        return torch.addcmul(centre[:, None], bound.slopes.sign(), radius[:, None])

    def relaxed_values(
        self, bound: LinearBound, steps: Mapping[Any, CustomStep]
    ) -> dict[Quantity, Tensor]:
        """Returns each quantity's value where the bound is reached, if every line were exact."""
        values: dict[Quantity, Tensor] = {}

        def centre(quantity: Quantity) -> Tensor:
            return self.note((quantity, "centre"), lambda at: halves(at[quantity])[0][:, None])

        for quantity, rows in reversed(bound.rows.items()):  # type: ignore[call-overload]
            if isinstance(quantity, SearchedElements):
                values[quantity] = self.top(bound)
            elif quantity.is_opaque:
                lower, upper = self[quantity]
                values[quantity] = torch.where(rows > 0, upper[:, None], lower[:, None])
            else:
                operands = [values[x] if x in values else centre(x) for x in quantity.operands]
                values[quantity] = steps.get(quantity, quantity).follow(operands, rows, self)
        return values


def _of_lanes(box: Box, lanes: Tensor | None) -> Box:
    if lanes is None or len(box.lower) == len(box.upper) == 1:
        return box
    lower = taken(box.lower, lanes)
    return Box(lower, lower if box.lower is box.upper else taken(box.upper, lanes))
