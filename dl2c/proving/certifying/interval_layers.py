"""Intervals through dense and convolutional layers, in two products and few passes.

`Affine.bounds` serves any sum of linear maps. These are the same bounds, with its allowance for
rounding, for the usual case of one map and a bias whose weights are given as they are.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dl2c.proving.bounding.exact_values import Exact, Level, mapped
from dl2c.proving.bounding.linear_maps import Convolution, Dense
from dl2c.proving.bounding.quantities import Affine, Given, Quantity, Selection
from dl2c.proving.bounding.relaxation import Relaxation
from dl2c.proving.bounding.rounding_errors import Arithmetic, magnitude, unit
from dl2c.proving.bounding.tensors import Bounded
from dl2c_runtime.regions.box import Box

_MOST_FOLDED = 2**20  # coefficients of the differences of one layer's outputs

Supplied = Mapping[Exact, Tensor]


class Reach(NamedTuple):
    """A ball around a point that lies in the box `centre`."""

    centre: Box
    radius: Tensor
    norm: int


class IntervalLayer:
    """Its boxes have any shape that holds the lanes' elements in order."""

    def __init__(self, affine: Affine, weight: Exact, bias: Exact | None, at: Relaxation) -> None:
        self.operand, linear, _ = affine.addends[0]
        assert isinstance(linear, Dense | Convolution)
        self.linear = linear
        self.size, self._weight, self._bias = affine.size, weight, bias
        self.error = affine.error(at, 0)
        # Far above the floor, since gradients are multiplied by it and must not become denormal.
        self.floor = at.arithmetic.floor**0.4
        self.least_weight = at.arithmetic.floor  # covers one that underflows when it is halved
        self.is_dense = isinstance(self.linear, Dense)

    @classmethod
    def of(cls, quantity: Quantity, at: Relaxation) -> "IntervalLayer | None":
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
        self, box: Box, supplied: Supplied, is_rectified: bool, ball: Reach | None
    ) -> tuple[Box, Tensor]:
        """Also returns the negated radius. `is_rectified` says that the box is nowhere below 0."""
        weight, bias = self.weights(supplied)
        half, apply = weight * 0.5, self.linear.with_bias
        sizes, slack = half.abs().add_(self.least_weight), None
        if bias is not None:
            slack = bias.detach().abs().add_(self.floor).mul_(-self.error)

        def halves(own: Box, is_rectified: bool) -> tuple[Tensor, Tensor]:
            lower, upper = own
            if is_rectified:
                width = torch.sub(lower, upper, alpha=1 + 2 * self.error)
            else:
                width = torch.sub(lower - upper, magnitude(own), alpha=2 * self.error)
            radius = apply(width.sub_(self.floor), sizes, slack)
            return apply(lower + upper, half, bias), radius - self.floor if bias is None else radius

        centre, negated = halves(box, is_rectified)
        found = Box(centre + negated, centre - negated)
        if ball:
            centre, radius = halves(ball.centre, False)
            if ball.norm == 1 and self.is_dense:
                steepest = weight.abs().amax(0).repeat(self.size // weight.shape[1])
            else:
                squares = apply(weight.new_ones(1, self.operand.size), weight.square(), None)
                steepest = (squares + self.floor**2).sqrt()
            reach = ball.radius * steepest.reshape(1, -1) * (1 + 3 * self.error)
            radius = radius - reach.expand(len(ball.centre.lower), -1).reshape(radius.shape)
            found = found & Box(centre + radius, centre - radius)
        return found, negated


class OutputDifferences:
    """Upper bounds on differences of a dense layer's outputs, from differences of its weights."""

    def __init__(
        self, layer: IntervalLayer, a: Bounded, b: Bounded, arithmetic: Arithmetic
    ) -> None:
        self.layer, self._error = layer, layer.error + 2 * arithmetic.error(1)
        first, second = (functional.one_hot(x.all_places.flatten(), layer.size) for x in (a, b))
        self._signs = (first - second).T.to(arithmetic.device, arithmetic.dtype).contiguous()
        self._halves, self._terms = self._signs / 2, -self._signs.abs()

    @staticmethod
    def suits(layer: IntervalLayer | None, a: Bounded, b: Bounded) -> bool:
        if not (layer and layer.is_dense and a.base is b.base):
            return False
        is_small = a.size * max(layer.size, layer.operand.size) <= _MOST_FOLDED
        return is_small and layer.size == layer.linear.fan_out

    def upper(self, box: Box, supplied: Supplied, is_rectified: bool) -> tuple[Tensor, Tensor]:
        """Also returns the negated allowance for the rounding of each output."""
        (weight, bias), (lower, upper) = self.layer.weights(supplied), box
        sums, apply = lower + upper, self.layer.linear.with_bias
        centre = apply(sums, weight * 0.5, bias)
        with torch.no_grad():
            size = (upper if is_rectified else magnitude(box)) + self.layer.floor
            sizes = weight.abs().add_(self.layer.least_weight)
            slack = apply(size, sizes, None if bias is None else bias.abs())
            slack = slack.add_(self.layer.floor).mul_(-self._error)
            allowance = slack @ self._terms
        gaps = torch.addmm(allowance, centre, self._signs)
        return gaps.addmm_(upper - lower, (weight @ self._halves).abs()), slack


def unless_overflowing(radii: list[Tensor], lanes: int) -> Tensor:
    """A column of zeros, with NaN for each lane in which a layer's sum might have overflowed.

    Each negated radius is at most minus a few roundings of the sum of its terms' sizes.
    """
    totals = [x.detach().sum((1, 2, 3)) if x.ndim == 4 else x.detach() for x in radii]
    first, *others = (x.reshape(lanes, -1).sum(1, True) for x in totals)
    return sum(others, first).mul_(1 / unit(first.dtype)).mul_(0)


def _given(quantity: Quantity | None, dtype: torch.dtype) -> Exact | None:
    is_given = isinstance(quantity, Given) and quantity.level is Level.CONSTANT
    exact = quantity.exact if quantity and is_given else None
    return exact if exact and exact.dtype is dtype and _is_supplied(exact) else None


def _is_supplied(exact: Exact) -> bool:
    """Whether it is a tensor that the model reads, or comes from such tensors."""
    return not exact.function or (bool(exact.operands) and all(map(_is_supplied, exact.operands)))


def _value(exact: Exact, supplied: Supplied) -> Tensor:
    if not exact.function:
        return supplied[exact]

    def value(item: object) -> object:
        return _value(item, supplied) if isinstance(item, Exact) else item

    keywords = {name: mapped(value, x) for name, x in exact.keywords.items()}
    return exact.function(*mapped(value, exact.arguments), **keywords)
