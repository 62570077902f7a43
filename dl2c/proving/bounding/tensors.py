"""Shaped views of quantities, with the arithmetic from which operations are put together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dl2c.proving.bounding.activations import Curve, Curved, Relu
from dl2c.proving.bounding.exact_values import Exact, Level
from dl2c.proving.bounding.linear_maps import Dense, LinearMap, Summing
from dl2c.proving.bounding.quantities import (
    Addend,
    Affine,
    Enclosed,
    Given,
    Joined,
    Product,
    Quantity,
    Selection,
)
from dl2c.proving.bounding.rounding_errors import Unbounded, unit
from dl2c_runtime.regions.box import Box

MOST_ELEMENTS = 2**24  # of one tensor, for one sample
# Roundings allowed for one sum or product, which covers a fused or reordered pair of them.
_ROUNDINGS = 4
SQUARE = Curve(torch.square, knots=[0], least=0)


@dataclass(frozen=True, eq=False)
class Bounded:
    """A tensor of one sample. Its elements are those of `base`, at `places` if they have moved."""

    base: Quantity
    shape: tuple[int, ...]
    dtype: torch.dtype
    places: Tensor | None = None

    def __post_init__(self) -> None:
        if self.size > MOST_ELEMENTS:
            raise Unbounded(f"bounds on one sample would need a tensor of shape {list(self.shape)}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def level(self) -> Level:
        return self.base.level

    @cached_property
    def quantity(self) -> Quantity:
        """Its elements as one quantity, in the order of its shape."""
        if self.places is None:
            return self.base
        repeats = int(self.places.flatten().bincount().max()) if self.size else 0
        return Selection(self.base, Exact.holding(self.places), repeats)

    @property
    def all_places(self) -> Tensor:
        """The index in `base` of each of its elements."""
        if self.places is None:
            return torch.arange(self.size, device="cpu").view(self.shape)
        return self.places

    def at(self, places: Tensor) -> "Bounded":
        """Returns the elements of its base at these places."""
        is_plain = places.numel() == self.base.size and torch.equal(
            places.flatten(), torch.arange(places.numel(), device="cpu")
        )
        return Bounded(self.base, tuple(places.shape), self.dtype, None if is_plain else places)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Bounded":
        """Rearranges its elements as `move` rearranges a tensor of their indices."""
        return self.at(move(self.all_places))

    def reshaped(self, shape: Sequence[int]) -> "Bounded":
        places = None if self.places is None else self.places.reshape(shape)
        return replace(self, shape=tuple(shape), places=places)

    def expanded(self, shape: Sequence[int]) -> "Bounded":
        if tuple(shape) == self.shape:
            return self
        return (
            self.reshaped(shape)
            if math.prod(shape) == self.size
            else self.moved(lambda x: x.expand(shape))
        )

    def like(self, quantity: Quantity, dtype: torch.dtype | None = None) -> "Bounded":
        """Returns the quantity as a tensor of this shape."""
        return Bounded(quantity, self.shape, dtype or self.dtype)

    def is_same(self, other: "Bounded") -> bool:
        return self.base is other.base and torch.equal(self.all_places, other.all_places)

    def __add__(self, other: Any) -> "Bounded":
        return added(aligned(self, other))

    def __sub__(self, other: Any) -> "Bounded":
        return added(aligned(self, other), negates=True)

    def __neg__(self) -> "Bounded":
        formula = Affine(self.size, [Addend(self.quantity, is_negated=True)], 0)
        return enclosed([self], lambda x: Box(-x.upper, -x.lower), self.like(formula))

    def __mul__(self, other: Any) -> "Bounded":
        a, b = sorted(aligned(self, other), key=lambda x: -x.level)
        if a.is_same(b):
            return a.curved(SQUARE)
        return a.like(Product(a.quantity, b.quantity, _ROUNDINGS * unit(a.dtype)))

    def relu(self) -> "Bounded":
        return self.like(Relu(self.quantity))

    def curved(self, curve: Curve) -> "Bounded":
        return self.like(Curved(self.quantity, curve, unit(self.dtype)))

    def linear(self, linear: LinearMap, shape: Sequence[int], extra: float = 0.0) -> "Bounded":
        """Applies a linear map. `extra` is each term's relative error before they are added up."""
        rounding = (linear.fan_in + 2) * unit(self.dtype) + extra
        own = unit(self.dtype) if isinstance(linear, Dense) else 0.0
        total = Affine(math.prod(shape), [Addend(self.quantity, linear)], rounding, own)
        return Bounded(total, tuple(shape), self.dtype)

    def summed(self) -> "Bounded":
        """Sums along the last axis, which stays with size 1."""
        shape = *self.shape[:-1], 1
        if not self.shape[-1]:
            return bounded(0, self.dtype).expanded(shape)
        return self.linear(Summing(self.shape[-1]), shape)


def bounded(value: Any, dtype: torch.dtype | None = None) -> Bounded:
    """Returns any operand as a bounded tensor. A number is rounded to `dtype`, as in torch."""
    if isinstance(value, Bounded):
        return value
    if not isinstance(value, Exact):
        value = Exact.holding(torch.tensor(value, dtype=dtype, device="cpu"))
    return Bounded(Given(value), value.shape, value.dtype)


def aligned(first: Bounded, *others: Any) -> list[Bounded]:
    """Returns the operands as bounded tensors, broadcast to one shape."""
    operands = [first, *(bounded(x, first.dtype) for x in others)]
    shapes = {x.shape for x in operands}
    shape = first.shape if len(shapes) == 1 else torch.Size(_broadcast(shapes))
    return [x.expanded(shape) for x in operands]


def _broadcast(shapes: set[tuple[int, ...]]) -> list[int]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return [next((size for size in column if size != 1), 1) for column in columns]


def added(operands: Sequence[Bounded], negates: bool = False) -> Bounded:
    """Returns the sum of two tensors of one shape as the model rounds it, or their difference."""
    a, b = operands
    addend, layer = Addend(b.quantity, is_negated=negates), a.base
    if a.level < b.level and not negates:
        return added([b, a])
    is_layer = isinstance(layer, Affine) and layer.weights and len(layer.addends) == 1
    if is_layer and a.places is None and b.level < a.level:  # a bias joins its layer
        assert isinstance(layer, Affine)
        return a.like(
            Affine(a.size, [*layer.addends, addend], layer.rounding + unit(a.dtype), layer.unit)
        )
    return a.like(Affine(a.size, [Addend(a.quantity), addend], _ROUNDINGS * unit(a.dtype)))


def exact_sum(a: Bounded, b: Bounded, negates: bool = False) -> Bounded:
    """Returns a sum that is only a step of a formula, so that the model does not round it."""
    return a.like(Affine(a.size, [Addend(a.quantity), Addend(b.quantity, is_negated=negates)], 0))


def difference(a: Bounded, b: Bounded) -> Bounded:
    """Returns `a - b` as a comparison sees it. Its interval has the exact sign."""

    def enclose(a: Box, b: Box) -> Box:
        lower, upper = a.lower - b.upper, a.upper - b.lower
        error = 2 * torch.finfo(lower.dtype).eps
        return Box(lower * (1 - error * lower.sign()), upper * (1 + error * upper.sign()))

    return enclosed([a, b], enclose, exact_sum(a, b, negates=True))


def enclosed(
    inputs: Sequence[Bounded],
    enclose: Callable[..., Box],
    formula: Bounded | None = None,
    noise: Callable[..., Tensor] | None = None,
    *,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Bounded:
    """Returns an `Enclosed` quantity as a tensor.

    Its shape and dtype default to those of the formula, or else to those of the first input.
    """
    like = formula or inputs[0]
    shape = like.shape if shape is None else tuple(shape)
    parts = [x.quantity for x in inputs]
    quantity = Enclosed(
        math.prod(shape), parts, enclose, formula.quantity if formula else None, noise
    )
    return Bounded(quantity, tuple(shape), dtype or like.dtype)


def rising(function: Callable[..., Tensor]) -> Callable[..., Box]:
    """Returns an `enclose` for an exact function that never falls when an operand rises."""

    def enclose(*boxes: Box) -> Box:
        return Box(*(function(*ends) for ends in zip(*boxes, strict=True)))

    return enclose


def over_one_base(parts: Sequence[Bounded]) -> tuple[Bounded, list[Tensor]]:
    """Returns a tensor that holds the elements of all the parts, and each part's places in it."""
    starts, size = dict[Quantity, int](), 0
    for part in parts:
        if part.base not in starts:
            starts[part.base], size = size, size + part.base.size
    base = Joined(*starts) if len(starts) > 1 else parts[0].base
    return Bounded(base, (size,), parts[0].dtype), [x.all_places + starts[x.base] for x in parts]


def concatenated(parts: Sequence[Bounded]) -> Bounded:
    whole, places = over_one_base(parts)
    return whole.at(torch.cat([x.flatten() for x in places]))
