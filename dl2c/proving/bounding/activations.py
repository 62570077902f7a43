"""Functions of one element, and the lines that lie below and above them on an interval."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dl2c.proving.bounding.quantities import Backward, KnownBounds, Quantity, dot
from dl2c.proving.bounding.rounding_errors import magnitude
from dl2c_runtime.regions.box import Box

ULPS = 16  # the error that a library's elementary function is taken to stay within
_PIECES = 6  # an interval is cut into this many, and also at the curve's knots
_DOUBLE_ERROR = 2.0**-46  # of a curve or its slope, as the prover computes it in float64


class Lines(NamedTuple):
    """The lower line, and what the upper line adds to it. Slopes have an axis for rows."""

    slope: Tensor
    added_slope: Tensor | None
    offset: Tensor | None
    added_offset: Tensor


class Activation(Quantity):
    """A function of each element. Its linear bound uses a line above it and a line below it."""

    def __init__(self, operand: Quantity) -> None:
        super().__init__(operand.size, operand)

    @property
    def nonlinear_operands(self) -> Sequence[Quantity]:
        return self.operands

    def lines(self, at: KnownBounds) -> Lines:
        """Returns lines that enclose the function over its operand's interval."""
        raise NotImplementedError

    def back(self, rows: Tensor, at: KnownBounds) -> Backward:
        lines, rising = at.note(self, self.lines), rows.clamp(min=0)
        constant, found = dot(rising, lines.added_offset), rows * lines.slope
        if lines.added_slope is not None:
            found = found.addcmul_(rising, lines.added_slope)
        return [found], constant if lines.offset is None else constant + dot(rows, lines.offset)

    def follow(self, values: Sequence[Tensor], rows: Tensor, at: KnownBounds) -> Tensor:
        lines, (x,) = at.note(self, self.lines), values
        gap = lines.added_offset[:, None]
        gap = gap if lines.added_slope is None else torch.addcmul(gap, x, lines.added_slope)
        own = torch.addcmul(x * lines.slope, rows.sign().clamp_(min=0), gap)
        return own if lines.offset is None else own + lines.offset[:, None]


class Relu(Activation):
    """The ReLU, with which every function with a kink is written. It is exact in floating point."""

    def bounds(self, at: KnownBounds) -> Box:
        return Box(*(end.relu() for end in at[self.operands[0]]))

    def lines(self, at: KnownBounds) -> Lines:
        lower, upper = at[self.operands[0]]
        below, above = (-lower).clamp(min=0), upper.clamp(min=0)
        width = below + above
        chord = above / width.clamp(min=torch.finfo(width.dtype).tiny)
        # A neuron that keeps its sign gets two equal lines, with no rounding to allow for.
        is_unstable = torch.minimum(below, above).sign()
        slope = (above >= below).to(chord.dtype)
        error = width * at.arithmetic.total_error(self.size) + at.arithmetic.floor
        offset = torch.addcmul(error, below, chord) * is_unstable
        return Lines(slope[:, None], ((chord - slope) * is_unstable)[:, None], None, offset)


@dataclass(frozen=True)
class Curve:
    """A smooth function of one element, with what is needed to bound it.

    Its *knots* include all its turning and inflection points. So between two knots it only rises or
    only falls, and it is either convex or concave.
    """

    function: Callable[[Tensor], Tensor]
    knots: Sequence[float] = ()
    least: float = -math.inf  # no implementation gives a value below `least` or above `most`
    most: float = math.inf
    # Its rounding error is `ULPS` units of |value| + error_scale(|x|, |value|).
    error_scale: Callable[[Tensor, Tensor], Tensor | float] = lambda x, y: 0.0
    has_pole: bool = False  # whether it is undefined at 0
    rises: bool = False  # whether it never falls, so that an interval's ends give its extremes
    period: float | None = None  # if given, the knots are the multiples of a quarter of it


class Curved(Activation):
    """A `Curve` of each element. `rounding` is the relative error of the model's float type."""

    def __init__(self, operand: Quantity, curve: Curve, rounding: float) -> None:
        super().__init__(operand)
        self._curve, self._rounding = curve, rounding
        self.cost *= 2

    def bounds(self, at: KnownBounds) -> Box:
        curve, box = self._curve, at[self.operands[0]]
        lower, upper = (end.double() for end in box)
        if curve.rises:
            least, most = curve.function(lower), curve.function(upper)
        else:
            values = curve.function(self._knots(lower, upper))
            least, most = values.amin(0), values.amax(0)
        size = magnitude(Box(lower, upper))
        least = least - self._noise(size, least.abs(), at)
        most = most + self._noise(size, most.abs(), at)
        is_defined = magnitude(Box(least, most)) < 1 / at.arithmetic.floor
        if curve.has_pole:
            is_defined &= (lower > 0) | (upper < 0)
        ends = (
            x.clamp(curve.least, curve.most).where(is_defined, torch.nan) for x in (least, most)
        )
        return Box(*(end.to(box.lower.dtype) for end in ends))

    def lines(self, at: KnownBounds) -> Lines:
        """Returns a line below the curve and one above it, both with the slope of the chord.

        Each piece of the curve lies between its own chord and its middle tangent, which gives the
        offsets. Where the plain interval is narrower, the lines are flat.
        """
        function, dtype = self._curve.function, at.arithmetic.dtype
        lower, upper = (end.detach().double() for end in at[self.operands[0]])
        least, most = (end.detach().double() for end in at[self])
        shares = torch.arange(1, _PIECES, device=lower.device)[:, None, None].double() / _PIECES
        cuts = torch.cat([self._knots(lower, upper), torch.lerp(lower, upper, shares)]).sort(0)[0]
        values, reach = function(cuts), cuts.diff(dim=0) / 2
        slope = ((values[-1] - values[0]) / (upper - lower)).nan_to_num(0.0, 0.0, 0.0)
        slope = slope.to(dtype).double()
        with torch.enable_grad():
            middles = (cuts[:-1] + reach).requires_grad_()
            heights = function(middles)
            (tangents,) = torch.autograd.grad(heights.sum(), middles)
        tilt = ((tangents - slope).abs() * reach).where(reach > 0, 0)
        heights, values = heights.detach() - slope * middles.detach(), values - slope * cuts
        below, above = torch.cat([values, heights - tilt, heights + tilt]).aminmax(dim=0)

        size, height = magnitude(Box(lower, upper)), magnitude(Box(least, most))
        noise = self._noise(size, height, at) + at.arithmetic.error(0) * slope.abs() * size
        below, above = below - noise, above + noise
        is_better = (above - below < most - least) & (
            upper - lower < (self._curve.period or math.inf)
        )
        slope, below = slope.where(is_better, 0), below.where(is_better, least)
        above = above.where(is_better, most)
        error = 3 * at.arithmetic.total_error(self.size) * magnitude(Box(below, above))
        gap = above - below + 2 * error
        return Lines(slope.to(dtype)[:, None], None, (below - error).to(dtype), gap.to(dtype))

    def _knots(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Returns the interval's ends and the knots clamped into it, along a new first axis."""
        curve = self._curve
        if curve.period:
            quarter = curve.period / 4
            steps = torch.arange(6, device=lower.device)[:, None, None]
            knots = ((lower / quarter).floor() + steps) * quarter
            knots = knots.where(lower.abs() < 1e6, torch.nan)  # beyond, they would be misplaced
        else:
            knots = lower.new_tensor(curve.knots)[:, None, None]
        return torch.cat([torch.stack([lower, upper]), knots.clamp(lower, upper)])

    def _noise(self, size: Tensor, height: Tensor, at: KnownBounds) -> Tensor:
        """Returns the rounding error for an operand of that size and a value of that height."""
        share = ULPS * self._rounding + _DOUBLE_ERROR + at.arithmetic.error(0)
        return share * (height + self._curve.error_scale(size, height)) + at.arithmetic.floor
