"""Tightens linear bounds by gradient steps on what is free in them.

The lower line of a ReLU that may take both signs can have any slope from 0 to 1. A neuron that has
been split is known to be on one side, so any multiple of its distance from there can be added. A
*knob* is such a slope or multiplier. A split neuron's *pull* scales its knob, and has the sign of
its side. Every choice of knobs gives a valid bound, so the steps need not be exact.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c.nominal_work import Work
from dl2c.proving.bounding.activations import Activation, Relu
from dl2c.proving.bounding.quantities import Backward, Quantity, dot
from dl2c.proving.bounding.relaxation import LinearBound, Relaxation
from dl2c.proving.bounding.rounding_errors import magnitude

_MOMENTUM, _MEMORY, _DECAY = 0.6, 0.99, 0.93  # Adam's two betas, and the decay of its rate
_GROWTH = 0.5  # a multiplier's steps grow with it, since an empty branch needs a large one


class _Tuned:
    """One activation's linear bound, with a knob for each of the elements in `columns`."""

    def __init__(self, at: Relaxation, quantity: Activation, pulls: Tensor | None) -> None:
        self.quantity, (lower, upper) = quantity, at[quantity.operands[0]]
        self.lines = at.note(quantity, quantity.lines)
        is_free = (lower < 0) & (upper > 0) & isinstance(quantity, Relu)
        pulls = torch.zeros_like(lower) if pulls is None else pulls
        self.columns = (is_free | (pulls != 0)).any(0).nonzero()[:, 0]
        self.is_free = is_free[:, None, self.columns].to(lower.dtype)
        self.pulls = pulls[:, None, self.columns]
        self.knobs = self.slopes = self.rows = lower.new_empty(0)

    def start(self) -> Tensor:
        """Returns the knobs that give the untuned bound."""
        return self.lines.slope[..., self.columns] * self.is_free


class _TunedRelu(_Tuned):
    """A `CustomStep` for a ReLU. `follow` also writes the bound's slope for each knob."""

    def __init__(self, at: Relaxation, quantity: Activation, pulls: Tensor | None) -> None:
        super().__init__(at, quantity, pulls)
        lines, columns = self.lines, self.columns
        assert lines.added_slope is not None
        self._stable = lines.slope * (at[quantity.operands[0]].lower >= 0)[:, None]
        self.chords = (lines.slope + lines.added_slope)[..., columns] * self.is_free
        self.offsets = lines.added_offset[:, columns]
        self._doubt = lines.added_offset.sum(1, keepdim=True) * 0  # NaN, if any bound is
        self.forced: tuple[Tensor, Tensor] | None = None  # see `Tuning.force`

    def back(self, rows: Tensor, at: Relaxation) -> Backward:
        own = self.rows = rows.gather(2, self.columns.expand(*rows.shape[:2], -1))
        rising = own.clamp(min=0)
        self._reach = torch.addcmul(self.pulls, own - rising, self.is_free)
        added = (self._reach * self.knobs).addcmul_(rising, self.chords)
        if self.forced:
            place, side = self.forced
            keeps = 1 - side.abs()
            added.scatter_(
                2,
                place,
                (added.gather(2, place) * keeps).addcmul_(own.gather(2, place), side.relu()),
            )
            rising.scatter_(2, place, rising.gather(2, place) * keeps)
        found = (rows * self._stable).scatter_add_(2, self.columns.expand_as(added), added)
        return [found], dot(rising, self.offsets) + self._doubt

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: Relaxation) -> Tensor:
        places = self.columns.expand_as(self.rows)
        x = values[0].gather(2, places)
        torch.mul(self._reach, x, out=self.slopes)
        above = torch.addcmul(self.offsets[:, None], self.chords, x)
        own = torch.lerp(self.knobs * self.is_free * x, above, self.rows.sign().clamp_(min=0))
        return (values[0] * self._stable).scatter_add_(2, places, own)


class _TunedCurve(_Tuned):
    """A `CustomStep` for a smooth activation, whose only knobs are its splits' multipliers."""

    def __init__(self, at: Relaxation, quantity: Activation, pulls: Tensor | None) -> None:
        super().__init__(at, quantity, pulls)
        box = at[quantity.operands[0]]
        lower, upper = (end[:, None, self.columns] for end in box)
        self._pivots = lower.where(self.pulls > 0, upper)
        error = 4 * at.arithmetic.total_error(quantity.size)
        self._slack = error * magnitude(box)[:, None, self.columns]

    def back(self, rows: Tensor, at: Relaxation) -> Backward:
        (found,), constant = self.quantity.back(rows, at)
        assert found is not None and constant is not None
        added, self.rows = self.pulls * self.knobs, rows
        places = self.columns.expand(*rows.shape[:2], -1)
        added = added.expand_as(places)
        error = (added.abs() + found.gather(2, places).abs()) * self._slack
        return [found.scatter_add_(2, places, added)], constant + (
            error - added * self._pivots
        ).sum(2)

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: Relaxation) -> Tensor:
        self.slopes.copy_(self.pulls * (values[0][..., self.columns] - self._pivots))
        return self.quantity.follow(values, rows, at)


@dataclass
class Tuning:
    """Tunes the linear bound of some rows over one target.

    `knobs` has the axes lane, row and column, with a column for each neuron that has a knob.
    """

    at: Relaxation
    target: Quantity
    rows: Tensor
    pulls: Mapping[Quantity, Tensor]  # by activation, with 0 for a neuron that is not split

    def __post_init__(self) -> None:
        at, path = self.at, self.at.computation.path(self.target)
        self.steps: dict[Quantity, _TunedRelu | _TunedCurve] = {
            x: (_TunedRelu if isinstance(x, Relu) else _TunedCurve)(at, x, self.pulls.get(x))
            for x in path
            if isinstance(x, Relu) or (isinstance(x, Activation) and x in self.pulls)
        }
        lanes, rows = self.rows.shape[:2]
        none = self.rows.new_zeros(lanes, 1, 0)
        own = self.steps.values()
        is_free = torch.cat([none, *(x.is_free.expand(lanes, 1, -1) for x in own)], 2)
        self._caps, self._growth = 1 / is_free, _GROWTH * (1 - is_free)
        starts = torch.cat([none, *(x.start().expand(lanes, 1, -1) for x in own)], 2)
        self.use(starts.expand(-1, rows, -1).contiguous())

    def use(self, knobs: Tensor) -> None:
        """Makes these the knobs, and gives each activation a view of its columns."""
        self.knobs, self._slopes = knobs, torch.zeros_like(knobs)
        counts = [len(step.columns) for step in self.steps.values()]
        parts = zip(
            self.steps.values(), knobs.split(counts, 2), self._slopes.split(counts, 2), strict=False
        )
        for step, own, slopes in parts if counts else ():
            step.knobs, step.slopes = own, slopes

    def start_from(self, saved: Mapping[Quantity, Tensor]) -> None:
        """Starts from `saved`, which has a knob for each lane and element of each activation."""
        for quantity, step in self.steps.items():
            step.knobs.copy_(saved[quantity][:, None, step.columns])
        self.knobs.clamp_(min=0).clamp_(max=self._caps)

    def save(self, saved: Mapping[Quantity, Tensor], rows: Tensor) -> None:
        """Writes into `saved` the knobs of one row of each lane. `rows` has that row's index."""
        for quantity, step in self.steps.items():
            own = step.knobs.take_along_dim(rows[:, None, None], 1)[:, 0]
            saved[quantity].index_copy_(1, step.columns, own)

    def force(self, relu: Relu, neurons: Tensor, sides: Tensor) -> None:
        """Makes each row assume that its neuron is on that side of 0, to try out a split.

        A neuron that is none of this ReLU's is ignored. The bounds that follow only rank splits.
        """
        step = self.steps[relu]
        if isinstance(step, _TunedRelu) and len(step.columns):
            places = torch.searchsorted(step.columns, neurons).clamp_(max=len(step.columns) - 1)
            step.forced = places[..., None], (sides * (step.columns[places] == neurons))[..., None]

    def improve(self, steps: int, rate: float, enough: float = -torch.inf) -> Work[LinearBound]:
        """Takes steps of Adam, and returns the last bound with the least value that each row had.

        It stops early once every row is at most `enough`.
        """
        seconds = 2 * self.at.computation.seconds(self.target, self.rows.shape[:2].numel())
        mean, square = torch.zeros_like(self.knobs), torch.zeros_like(self.knobs)
        least = torch.full_like(self.rows[..., 0], torch.inf)
        decay = max(_DECAY, 1 - 1.2 / max(1, steps))  # so that a long run keeps moving
        for step in range(steps + 1):
            yield seconds
            bound = self.at.linear_bound(self.target, self.rows, self.steps, keeps_rows=True)
            least = torch.fmin(least, bound.value)
            if step == steps or not self.knobs.shape[2] or (least <= enough).all():
                break
            self.at.relaxed_values(bound, self.steps)  # which leaves the knobs' slopes
            slopes = self._slopes.nan_to_num_(0.0, 0.0, 0.0)
            mean.lerp_(slopes, 1 - _MOMENTUM)
            square.mul_(_MEMORY).addcmul_(slopes, slopes, value=1 - _MEMORY)
            size = (
                rate
                * decay**step
                * (1 - _MEMORY ** (step + 1)) ** 0.5
                / (1 - _MOMENTUM ** (step + 1))
            )
            moves = mean / square.sqrt().add_(1e-12)
            self.knobs.add_(moves.addcmul_(moves * self._growth, self.knobs), alpha=-size)
            self.knobs.nan_to_num_(0.0).clamp_(min=0).clamp_(max=self._caps)
        return bound._replace(value=least)
