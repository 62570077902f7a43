"""Lowers `forall top k`, whose loss keeps the k bindings with the truest antecedent."""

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

_MANY_BINDINGS = 1000

# A context whose last axis runs over chosen bindings, and what a value becomes along that axis.
# Its flag is always true, and makes the formula depend on the choice even if no variable is used.
Choice = tuple[Context, Callable[[Value], Value], Value]


def choices(
    context: Context, inner: Sequence[Axis], antecedent: Node, guard: Node | None, k: int
) -> tuple[Choice, Choice]:
    """Returns the bindings for the loss, and those for the verdict.

    The loss takes the k truest, and the verdict takes all whose antecedent holds.
    """
    shape = tuple(axis.size for axis in context.axes)
    count = sizes.count(axis.size for axis in inner)

    # Many bindings are ranked by rows, so that only the best rows are ever held in memory.
    is_by_rows = len(inner) > 1 and sizes.estimate(count) > _MANY_BINDINGS
    layout = (inner[0].size, sizes.count(x.size for x in inner[1:])) if is_by_rows else (count,)

    def laid_out(x: Node) -> Node:
        whole = ops.broadcast_to(x, (*shape, *(axis.size for axis in inner)), batched=True)
        return ops.reshape(whole, shape=(*shape, *layout))

    truth, fires = ops.neg(ops.degree(antecedent)), ops.crisp(antecedent)
    if guard:
        truth, fires = ops.where(guard, truth, -math.inf), ops.both(guard, fires)
    truth, ones, rank = laid_out(truth), ops.cast(laid_out(fires), dtype=REAL), len(shape)
    counts = (
        ops.stored(ops.sum_(ones, axes=(rank + 1,))).named("fired_in_rows") if is_by_rows else ones
    )
    most = ops.max_(ops.sum_(counts, axes=(rank,)), axes=tuple(range(rank)))
    # At least one binding is taken, since no kernel takes an empty tensor.
    most = ops.minimum(ops.maximum(most, 1), ops.cast(ops.size(size=count), dtype=REAL))
    # The space keeps this name apart from those in the spec.
    name = f"fired {len(context.statement.measured)}"
    context.statement.measured.append(name)
    measure, fired = ops.measure(most, name=name), sizes.symbol(name)
    if is_by_rows:
        peaks = ops.stored(ops.max_(truth, axes=(rank + 1,))).named("truest_in_rows")
        best = _top_in_rows(
            truth, ops.top(peaks, size=sizes.smaller(k, layout[0])), sizes.smaller(k, count)
        )
        every = _top_in_rows(
            ones, ops.top(counts, measure, size=sizes.smaller(fired, layout[0])), fired
        )
    else:
        best = ops.stored(ops.top(truth, size=sizes.smaller(k, count)))
        every = ops.stored(ops.top(ones, measure, size=fired))
    return _choice(context, inner, best.named("truest")), _choice(
        context, inner, every.named("fired")
    )


def _top_in_rows(scores: Node, rows: Node, size: Size) -> Node:
    """Returns the flat places of the largest scores in the last two axes, which lie in `rows`."""
    *lead, height, width = scores.shape
    rows, length = ops.stored(rows).named("top_rows"), ops.size(size=width)
    matrices = ops.reshape(ops.iota(size=sizes.count(lead)), shape=(*lead, 1))

    def flat(index: Node, stride: Size) -> Node:
        return ops.flatten(ops.add(ops.mul(matrices, ops.size(size=stride)), index))

    table = ops.reshape(scores, shape=(sizes.count((*lead, height)), width))
    candidates = ops.take(table, flat(rows, height), axis=0)
    candidates = ops.reshape(candidates, shape=(*lead, sizes.count((rows.shape[-1], width))))
    chosen = ops.stored(ops.top(ops.stored(candidates).named("candidates"), size=size)).named(
        "top_candidates"
    )
    which = flat(ops.quotient(chosen, _divisor(width)), rows.shape[-1])
    row = ops.reshape(ops.take(ops.flatten(rows), which, axis=0), shape=chosen.shape)
    return ops.stored(ops.add(ops.mul(row, length), ops.mod(chosen, _divisor(width))))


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
