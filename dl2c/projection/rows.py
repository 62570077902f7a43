"""The conditions of one call as numbers, and the box that those on single outputs make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c.projection.affine import Slope, joined


class Proposal(NamedTuple):
    """Points that a method offers, for the rule to judge."""

    smooth: Tensor  # they carry the gradient
    rounded: Tensor  # as they are to be returned
    error: Tensor | None = None  # for each sample, by how much a solver may have missed an output


@dataclass(frozen=True)
class Rows:
    """Says that each `slope · variables + offset` stands in `relation` to 0, where `guard` holds.

    Tensors have a batch axis, of length 1 if they are shared, and then an axis of rows.
    """

    relation: str
    slope: Slope
    offset: Tensor
    guard: Tensor | None
    size: Callable[[], Tensor]  # the offset with nothing cancelled, which scales its rounding

    @property
    def width(self) -> int:
        return self.slope.places.shape[-1]


@dataclass(frozen=True)
class OutputBounds:
    """A lower and an upper bound for each output, in its precision. None is no bound."""

    lower: Tensor | None
    upper: Tensor | None

    def clamp(self, points: Tensor) -> Tensor:
        if self.lower is None and self.upper is None:
            return points
        return points.clamp(*(self._numbers or (self.lower, self.upper)))

    @cached_property
    def _numbers(self) -> list[Any] | None:
        """The bounds as two numbers if all outputs share them, since torch clamps faster so."""
        ends = [x for x in (self.lower, self.upper) if x is not None]
        if any(x.requires_grad or len(x) > 1 or not x.numel() or x.min() != x.max() for x in ends):
            return None
        return [x if x is None else x[0, 0].item() for x in (self.lower, self.upper)]


@dataclass
class Conditions:
    """The conditions of one call. Their variables are the outputs and then the extra variables."""

    linear: Sequence[Rows]
    # In each pair, a row of the first plus the norm of its run of rows of the second is at most 0.
    cones: Sequence[tuple[Rows, Rows]]
    outputs: int
    variables: int
    dtype: torch.dtype
    # Work that depends on the slopes alone. It is None if they may differ in the next call.
    of_slopes: dict[str, Any] | None
    _boxes: dict[float, OutputBounds] = field(default_factory=dict)

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        """Returns `compute()`, which is cached for as long as the slopes stay the same."""
        if self.of_slopes is None:
            return compute()
        if name not in self.of_slopes:
            self.of_slopes[name] = compute()
        return self.of_slopes[name]

    @cached_property
    def is_box(self) -> bool:
        is_plain = not self.cones and (self.outputs == self.variables or not self.linear)
        return is_plain and all(x.width == 1 for x in self.linear)

    def box(self, room: float = 0) -> OutputBounds:
        """Returns the bounds on single outputs, moved inward by `room` roundings of their size."""
        if room not in self._boxes:
            found = [(x, _ends(x, self.dtype, room)) for x in self.linear if x.width == 1]
            lower, upper = (
                self._tightest([(x.slope.places, ends[side]) for x, ends in found], sign)
                for side, sign in enumerate((-1, 1))
            )
            self._boxes[room] = OutputBounds(lower, upper)
        return self._boxes[room]

    def _tightest(self, parts: Sequence[tuple[Tensor, Tensor]], sign: int) -> Tensor | None:
        if not parts:
            return None
        places, ends = torch.broadcast_tensors(
            joined([x[..., 0] for x, _ in parts], 1), joined([x for _, x in parts], 1)
        )
        loosest = ends.new_full((len(ends), self.variables), sign * torch.inf)
        tightest = loosest.scatter_reduce(1, places, ends, "amin" if sign > 0 else "amax")
        return tightest[:, : self.outputs] if tightest.isfinite().any() else None


def _ends(rows: Rows, dtype: torch.dtype, room: float) -> list[Tensor]:
    """Returns the lower and the upper bound that each row sets on its one variable."""
    weight, is_equality = rows.slope.weights[..., 0], rows.relation == "="
    counts = weight.isfinite() & (weight != 0) & rows.offset.isfinite()
    counts = counts if rows.guard is None else counts & rows.guard
    weight, offset = weight.where(counts, 1), rows.offset.where(counts, 0)
    if room and not is_equality:
        offset = offset + room * torch.finfo(dtype).eps * rows.size().where(counts, 0)
    exact = -offset / weight + 0.0
    ends = exact.to(dtype)
    counts = counts & ends.isfinite()
    if is_equality:
        return [ends.where(counts, sign * torch.inf) for sign in (-1, 1)]
    with torch.no_grad():
        outward = weight.sign()
        excess = (ends - exact) * outward
        step = ends.nextafter((-outward * torch.inf).to(dtype)) - ends
        # Some processors flush the floats next to 0.
        step = step.where(ends != 0, (-outward * torch.finfo(dtype).tiny).to(dtype))
        step = step.where(excess >= 0 if rows.relation == "<" else excess > 0, 0)
    return [(ends + step).where(counts & (outward == sign), sign * torch.inf) for sign in (-1, 1)]
