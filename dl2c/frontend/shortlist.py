"""`forall top k`: the loss keeps the k bindings whose antecedent is truest."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from dl2c.frontend.context import Context
from dl2c.frontend.indexing import index
from dl2c.frontend.values import Axis, Value
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.sizes import Size
from dl2c.ir.types import INT, REAL

# A context whose last axis runs over chosen bindings, and what a value becomes along that axis.
# Its flag is always true, and makes the formula depend on the choice even if no variable is used.
Choice = tuple[Context, Callable[[Value], Value], Value]


def choices(
    context: Context, inner: Sequence[Axis], antecedent: Node, guard: Node | None, k: int
) -> tuple[Choice, Choice]:
    """The k best bindings, for the loss; and all whose antecedent holds, for the verdict."""
    shape = tuple(axis.size for axis in context.axes)
    count = sizes.count(axis.size for axis in inner)

    def flat(x: Node) -> Node:
        whole = ops.broadcast_to(x, (*shape, *(axis.size for axis in inner)), batched=True)
        return ops.reshape(whole, shape=(*shape, count))

    truth, fires = ops.neg(ops.degree(antecedent)), ops.crisp(antecedent)
    if guard:
        truth, fires = ops.where(guard, truth, -math.inf), ops.both(guard, fires)
    ones = ops.cast(flat(fires), dtype=REAL)
    most = ops.max_(ops.sum_(ones, axes=(len(shape),)), axes=tuple(range(len(shape))))
    # The space keeps this name apart from those in the spec.
    name = f"fired {len(context.statement.measured)}"
    context.statement.measured.append(name)
    every = ops.top(ones, ops.measure(most, name=name), size=sizes.symbol(name))
    best = ops.top(flat(truth), size=sizes.smaller(k, count))
    return _choice(context, inner, ops.stored(best)), _choice(context, inner, ops.stored(every))


def _choice(context: Context, inner: Sequence[Axis], places: Node) -> Choice:
    axes = (*context.axes, Axis(places.shape[-1], len(context.axes)))
    chosen = replace(context, axes=axes)

    def position(axis: Axis) -> Value:
        stride: Size = sizes.count(other.size for other in inner[inner.index(axis) + 1 :])
        node = ops.mod(ops.quotient(places, _divisor(stride)), _divisor(axis.size))
        return Value(node, axes, bounds=(0, sizes.normal(axis.size - 1)))

    def select(value: Value) -> Value:
        own = [axis for axis in value.axes if axis in inner]
        table = replace(value, axes=value.axes[: len(value.axes) - len(own)], defined=None)
        return index(chosen, table, [position(axis) for axis in own])

    return chosen, select, Value(ops.le(0, places), axes)


def _divisor(size: Size) -> Node:
    return ops.size(size=sizes.larger(1, size)) if size != 0 else ops.constant(1, INT)
