"""Intervals through dense and convolutional layers, in two products and few passes.

`Affine.bounds` serves any sum of linear maps. These are the same bounds, with its allowance for
rounding, for the usual case of one map and a bias whose weights are given as they are.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from dl2c.proving.bounding.activations import Relu
from dl2c.proving.bounding.exact_values import Exact, Level, mapped
from dl2c.proving.bounding.linear_maps import Convolution, Dense
from dl2c.proving.bounding.quantities import Affine, Given, Quantity, Selection
from dl2c.proving.bounding.relaxation import Relaxation
from dl2c.proving.bounding.rounding_errors import Arithmetic, magnitude, unit
from dl2c.proving.bounding.tensors import Bounded
from dl2c_runtime.regions.box import Box
from dl2c_runtime.torch_internals import direct_apply

_MOST_FOLDED = 2**20  # the most coefficients that `OutputDifferences` may hold

_unless_zero = torch.ops.aten.threshold_backward.default
Supplied = Mapping[Exact, Tensor]


class Reach(NamedTuple):
    """A ball around a point that lies in the box `centre`."""

    centre: Box
    radius: Tensor
    norm: int


class IntervalLayer:
    """Bounds one layer. Its boxes may have any shape that holds the lanes' elements in order."""

    def __init__(self, affine: Affine, weight: Exact, bias: Exact | None, at: Relaxation) -> None:
        self.operand, linear, _ = affine.addends[0]
        assert isinstance(linear, Dense | Convolution)
        self.linear = linear
        self.size, self._weight, self._bias = affine.size, weight, bias
        self.error = affine.error(at, 0)
        # The least weight covers one that underflows when it is halved. The floor is far above
        # what underflow needs, since gradients are multiplied by it and must not become denormal.
        least, dtype = at.arithmetic.floor, at.arithmetic.dtype
        numbers = torch.tensor([0.5, least, least**0.4], dtype=dtype, device=at.arithmetic.device)
        self.half, self.least_weight, self.floor = numbers
        self.follows_relu = isinstance(self.operand, Relu)
        self.is_dense = isinstance(self.linear, Dense)

    @classmethod
    def of(cls, quantity: Quantity, at: Relaxation) -> "IntervalLayer | None":
        """Returns the layer that a quantity is, or None if it needs `Affine.bounds`."""
        if not (isinstance(quantity, Affine) and quantity.level and len(quantity.addends) <= 2):
            return None
        (_, linear, is_negated), *others = quantity.addends
        dtype = at.arithmetic.dtype
        if is_negated or not isinstance(linear, Dense | Convolution):
            return None
        channels, weight = linear.channels(quantity.size), _given(linear.weight, dtype)
        if channels is None or not weight:
            return None
        if not others:
            return cls(quantity, weight, None, at)
        (bias, linear, is_negated), places = others[0], torch.arange(quantity.size, device="cpu")
        if isinstance(bias, Selection) and bias.exact.function and not bias.exact.arguments:
            places, bias = bias.exact.function().flatten(), bias.operands[0]
        is_bias = not (is_negated or linear.weight) and torch.equal(places, channels)
        own = _given(bias, dtype) if is_bias and bias.size == channels[-1] + 1 else None
        return cls(quantity, weight, own, at) if own else None

    def weights(self, supplied: Supplied) -> tuple[Tensor, Tensor | None]:
        bias = _value(self._bias, supplied) if self._bias else None
        weight = self.linear.shaped(_value(self._weight, supplied))
        return weight, bias if bias is None or bias.ndim == 1 else bias.flatten()

    def bounds(
        self, box: Box, supplied: Supplied, rectifies: bool, ball: Reach | None
    ) -> tuple[Box, Tensor]:
        """Returns the outputs' box, and sums of their negated radii for `unless_overflowing`.

        If `rectifies` is set, the box is that of the ReLU after the layer. A `ball` around the
        inputs tightens it.
        """
        weight, bias = self.weights(supplied)
        *ends, radii = _apply_layer(self, rectifies and not ball, *box, weight, bias)
        if not ball:
            return Box(*ends), radii
        lower, upper, _ = _apply_layer(self, False, *ball.centre, weight, bias)
        if ball.norm == 1 and self.is_dense:
            steepest = weight.abs().amax(0).repeat(self.size // weight.shape[1])
        else:
            ones = weight.new_ones(1, self.operand.size)
            steepest = (self.linear.with_bias(ones, weight.square(), None) + self.floor**2).sqrt()
        reach = ball.radius * steepest.reshape(1, -1) * (1 + 3 * self.error)
        reach = reach.expand(len(ball.centre.lower), -1).reshape(lower.shape)
        found = Box(*ends) & Box(lower - reach, upper + reach)
        return Box(*(end.relu() for end in found)) if rectifies else found, radii


def _with_no_graph(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Works as `once_differentiable` does, but adds no cost to an ordinary backward pass."""
    guarded = once_differentiable(backward)
    return lambda *operands: (guarded if torch.is_grad_enabled() else backward)(*operands)


def _sum_and_difference(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `a + b` and `a - b` in the operands' memory, since allocating costs more."""
    return a.add_(b), torch.sub(a, b, alpha=2, out=b)


class _LayerStep(torch.autograd.Function):
    """Sends a box through a layer. For speed, its gradient ignores the allowance for rounding."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: IntervalLayer,
        rectifies: bool,
        lower: Tensor,
        upper: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Twice the centre and twice the negated radius meet halved weights.
        sums, half, floor = lower + upper, weight * layer.half, layer.floor
        if layer.follows_relu:
            widths = torch.sub(lower, upper, alpha=1 + 2 * layer.error)
        else:
            widths = (lower - upper).sub_(magnitude(Box(lower, upper)), alpha=2 * layer.error)
        sizes = half.abs().add_(layer.least_weight)
        slack = None if bias is None else torch.sub(-floor, bias.abs(), alpha=layer.error)
        centre = layer.linear.with_bias(sums, half, bias)
        negated = layer.linear.with_bias(widths.sub_(floor), sizes, slack)
        negated = negated.sub_(floor) if bias is None else negated
        radii = negated.sum(tuple(range(1, negated.ndim)))
        ends = _sum_and_difference(centre, negated)
        ctx.save_for_backward(sums, widths, half, sizes, *(x.relu_() for x in ends if rectifies))
        ctx.linear = layer.linear
        ctx.mark_non_differentiable(radii)
        return *ends, radii

    @staticmethod
    @_with_no_graph
    def backward(ctx: Any, of_lower: Tensor, of_upper: Tensor, _: Any) -> tuple[Any, ...]:
        sums, widths, half, sizes, *ends = ctx.saved_tensors
        if ends:
            of_lower, of_upper = (
                _unless_zero(of_lower, ends[0], 0),
                _unless_zero(of_upper, ends[1], 0),
            )
        else:
            of_lower, of_upper = of_lower.clone(), of_upper.clone()
        of_centre, of_negated = _sum_and_difference(of_lower, of_upper)
        *_, wants_lower, wants_upper, wants_weight, wants_bias = ctx.needs_input_grad
        wanted, slopes = [wants_lower or wants_upper, wants_weight], ctx.linear.gradients
        of_sums, of_weight, of_bias = slopes(of_centre, sums, half, [*wanted, wants_bias])
        of_widths, of_sizes, _ = slopes(of_negated, widths, sizes, [*wanted, False])
        if wants_weight:
            of_weight = of_weight.addcmul_(of_sizes, half.sign()).mul_(0.5)
        of_ends = _sum_and_difference(of_sums, of_widths) if wanted[0] else (None, None)
        return None, None, *of_ends, of_weight, of_bias


class OutputDifferences:
    """Upper bounds on differences of a dense layer's outputs, from differences of its weights."""

    def __init__(
        self, layer: IntervalLayer, a: Bounded, b: Bounded, arithmetic: Arithmetic
    ) -> None:
        self.layer, self.error = layer, layer.error + 2 * arithmetic.error(1)
        first, second = (functional.one_hot(x.all_places.flatten(), layer.size) for x in (a, b))
        self.signs = (first - second).T.to(arithmetic.device, arithmetic.dtype).contiguous()
        self.halves, self.terms = self.signs / 2, -self.signs.abs()

    @staticmethod
    def suits(layer: IntervalLayer | None, a: Bounded, b: Bounded) -> bool:
        """Returns whether `a - b` is a small set of differences of this dense layer's outputs."""
        if not (layer and layer.is_dense and a.base is b.base):
            return False
        is_small = a.size * max(layer.size, layer.operand.size) <= _MOST_FOLDED
        return is_small and layer.size == layer.linear.fan_out

    def upper(self, box: Box, supplied: Supplied) -> tuple[Tensor, Tensor]:
        """Returns the bounds, and the sum of the negated allowances for `unless_overflowing`."""
        return _apply_differences(self, *box, *self.layer.weights(supplied))


class _DifferenceStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, own: OutputDifferences, lower: Tensor, upper: Tensor, weight: Tensor, bias: Any
    ) -> tuple[Tensor, Tensor]:
        layer, sums, widths = own.layer, lower + upper, upper - lower
        half, folded = weight * layer.half, weight @ own.halves
        size = (upper if layer.follows_relu else magnitude(Box(lower, upper))) + layer.floor
        sizes = weight.abs().add_(layer.least_weight)
        slack = layer.linear.with_bias(size, sizes, None if bias is None else bias.abs())
        slack = torch.sub(-layer.floor, slack, alpha=own.error)
        gaps, spans = slack @ own.terms, folded.abs()
        gaps.addmm_(layer.linear.with_bias(sums, half, bias), own.signs).addmm_(widths, spans)
        ctx.save_for_backward(sums, widths, half, folded, spans)
        ctx.own, radii = own, slack.sum(1)
        ctx.mark_non_differentiable(radii)
        return gaps, radii

    @staticmethod
    @_with_no_graph
    def backward(ctx: Any, of_gaps: Tensor, _: Any) -> tuple[Any, ...]:
        (sums, widths, half, folded, spans), own = ctx.saved_tensors, ctx.own
        wanted = [True, True, ctx.needs_input_grad[4]]
        of_sums, of_half, of_bias = own.layer.linear.gradients(
            of_gaps @ own.signs.T, sums, half, wanted
        )
        of_widths, of_folded = of_gaps @ spans.T, (widths.T @ of_gaps).mul_(folded.sign())
        of_weight = of_half.addmm_(of_folded, own.halves.T, beta=0.5)
        of_upper, of_lower = _sum_and_difference(of_sums, of_widths)
        return None, of_lower, of_upper, of_weight, of_bias


_apply_layer, _apply_differences = map(direct_apply, (_LayerStep, _DifferenceStep))


def unless_overflowing(radii: list[Tensor], lanes: int) -> Tensor:
    """Returns a column of zeros, with NaN for each lane in which a layer might have overflowed.

    A radius includes the rounding error of its sum. So the radius over one rounding is at least the
    sum of the terms' sizes, and overflows if that does.
    """
    first, *others = (x if len(x) == lanes else x.view(lanes, -1).sum(1) for x in radii)
    scaled = torch.add(first, sum(others, first), alpha=1 / unit(first.dtype))
    return (scaled - scaled)[:, None]


def _given(quantity: Quantity | None, dtype: torch.dtype) -> Exact | None:
    """Returns the recipe of a quantity that is one of the model's own tensors, or else None."""
    is_given = isinstance(quantity, Given) and quantity.level is Level.CONSTANT
    exact = quantity.exact if quantity and is_given else None
    return exact if exact and exact.dtype is dtype and _is_supplied(exact) else None


def _is_supplied(exact: Exact) -> bool:
    """Returns whether it is a tensor that the model reads, or comes from such tensors."""
    return not exact.function or (bool(exact.operands) and all(map(_is_supplied, exact.operands)))


def _value(exact: Exact, supplied: Supplied) -> Tensor:
    if not exact.function:
        return supplied[exact]

    def value(item: object) -> object:
        return _value(item, supplied) if isinstance(item, Exact) else item

    keywords = {name: mapped(value, x) for name, x in exact.keywords.items()}
    return exact.function(*mapped(value, exact.arguments), **keywords)
