"""Formulas about the elements of tensors, before `all` or `any` makes one truth of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from dl2c.frontend.context import Context
from dl2c.frontend.values import Value, joint_defined, joint_mask, unmasked
from dl2c.ir import ops
from dl2c.ir.node import Node, Op, current_span, located
from dl2c.ir.sizes import Shape
from dl2c.ir.types import broadcast
from dl2c.recursion import recursive

# For each axis of a node after the quantifiers' axes, the axis of the tensor that goes there.
# They count from the end, so that one layout serves all tensors that broadcast together.
Layout = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class TensorFormula:
    """One formula for each element of `shape`.

    No op moves the axes of a formula, so its node is built once the final layout is known.
    """

    shape: Shape
    build: Callable[[Layout], Node]
    sides: tuple[Value, ...] = ()  # the terms whose masks and bad indices apply to it

    @property
    def node(self) -> Node:
        return self.build(tuple(range(-len(self.shape), 0)))

    @property
    def mask(self) -> Value | None:
        """Which elements exist, if a term was indexed by a mask."""
        return joint_mask(self.sides)


def atom(shape: Shape, build: Callable[[Layout], Node], *sides: Value) -> TensorFormula:
    """Returns a formula whose nodes, though built later, point at the current place in the spec."""
    span = current_span()

    @recursive
    def placed(layout: Layout) -> Node:
        with located(span):
            return build(layout)

    return TensorFormula(shape, cache(placed), sides)


def laid_out(context: Context, value: Value, layout: Layout | None = None) -> Node:
    """Returns the node of `value` with an axis for each quantifier, and then those of `layout`."""
    outer, rank = len(context.axes), len(context.axes) + value.rank
    node = ops.to_rank(value.at(context.axes), rank)
    own = [None if axis is None or -axis > value.rank else rank + axis for axis in layout or ()]
    return node if layout is None else ops.view(node, axes=(*range(outer), *own))


def joined(connective: Callable[..., Node], parts: Sequence[TensorFormula]) -> TensorFormula:
    """Applies a connective element by element. The parts broadcast as in NumPy."""
    return atom(
        broadcast(*(part.shape for part in parts)),
        lambda layout: connective(*(part.build(layout) for part in parts)),
        *dict.fromkeys(side for part in parts for side in part.sides),
    )


def self_contained(context: Context, formula: TensorFormula) -> TensorFormula:
    """Makes the formula unknown where an index is out of range.

    A connective around it, such as a guard, can then excuse the index.
    """
    defined = joint_defined(formula.sides)
    if not defined:
        return formula
    return atom(
        formula.shape,
        lambda layout: ops.known(formula.build(layout), laid_out(context, defined, layout)),
        *(replace(side, defined=None) for side in formula.sides),
    )


def reduced(
    context: Context, formula: TensorFormula, quantifier: Op, axes: Sequence[int] | None = None
) -> TensorFormula:
    """Applies `ops.all_` or `ops.any_` along some axes, or by default along all of them."""
    rank, mask = len(formula.shape), formula.mask
    for side in formula.sides if axes is not None and len(axes) < rank else ():
        unmasked(side, "reduced along one axis")
    gone = tuple(axis - rank for axis in (range(rank) if axes is None else axes))
    kept = [axis for axis in range(-rank, 0) if axis not in gone]

    def build(layout: Layout) -> Node:
        inner = (*(None if x is None or -x > len(kept) else kept[x] for x in layout), *gone)
        guard = [laid_out(context, mask, inner)] if mask else []
        over = tuple(formula.shape[axis] for axis in gone)
        return quantifier(formula.build(inner), *guard, over=over) if gone else formula.build(inner)

    shape = tuple(formula.shape[axis] for axis in kept)
    return atom(shape, build, stand_in(shape, joint_defined(formula.sides)))


def closed(context: Context, formula: TensorFormula) -> Node:
    """Returns the formula that says that every element holds."""
    return self_contained(context, reduced(context, formula, ops.all_)).node


def stand_in(shape: Shape, defined: Value | None) -> Value:
    """Returns a placeholder among a formula's `sides`, which carries a shape and `defined`."""
    return Value(ops.broadcast_to(ops.size(size=0), shape), defined=defined)


def as_term(context: Context, node: Node, shape: Shape = ()) -> Value:
    """Returns a node that is laid out like a formula as a term of this shape."""
    outer = len(context.axes)
    varying = [axis for axis in range(outer) if node.shape[axis] != 1]
    node = ops.view(node, axes=(*varying, *range(outer, node.rank)))
    node = ops.broadcast_to(node, (*node.shape[: len(varying)], *shape))
    return Value(node, tuple(context.axes[axis] for axis in varying))
