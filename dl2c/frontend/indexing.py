"""Lowers NumPy's indexing, for terms that also vary along quantifier axes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from types import EllipsisType
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from dl2c.diagnostics import Fault
from dl2c.frontend.context import Context, as_integer, as_size
from dl2c.frontend.values import (
    Axis,
    Value,
    apply,
    everywhere,
    joint_axes,
    joint_defined,
    literal,
    of_size,
    unmasked,
)
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import IndexUse
from dl2c.ir.sizes import Size
from dl2c.ir.types import BOOL, INT, broadcast


@dataclass(frozen=True)
class Slice:
    start: Value | None = None
    stop: Value | None = None
    step: Value | None = None


Item: TypeAlias = Value | Slice | EllipsisType | None


@dataclass
class _Layout:
    """A node whose axes have labels: a quantifier's `Axis`, or a number for an axis of the term."""

    node: Node
    labels: list[Any]

    def size(self, label: Any) -> Size:
        return self.node.shape[self.labels.index(label)]

    def cut(self, label: Any, start: Size, count: Size, step: int = 1) -> None:
        axis = self.labels.index(label)
        self.node = ops.slice_(self.node, axis=axis, start=start, count=count, step=step)

    def arrange(self, labels: Sequence[Any]) -> None:
        axes = tuple(self.labels.index(x) if x in self.labels else None for x in labels)
        self.node, self.labels = ops.view(self.node, axes=axes), list(labels)


def consumed_axes(items: Sequence[Item]) -> int:
    """Returns how many axes of a term these subscripts name."""
    return sum(x.rank if _is_mask(x) else int(isinstance(x, Value | Slice)) for x in items)


def index(context: Context, x: Value, items: Sequence[Item]) -> Value:
    """Lowers `x[items]`. An index out of range makes the result undefined."""
    x = unmasked(x, "indexed again")
    layout = _Layout(x.node, [*x.axes, *range(x.rank)])
    kept: list[Any] = []  # labels of the result's own axes
    picked: dict[int, Value] = {}  # axes indexed by data
    masks: list[tuple[Value, list[int]]] = []
    slots: list[int] = []  # where in `kept` each integer index stood

    axis = 0
    for item in _spelled_out(x, items):
        if item is None:
            kept.append(object())
            continue
        if _is_mask(item):
            masks.append((item, list(range(axis, axis + item.rank))))
            kept += masks[-1][1]
            axis += item.rank
            continue
        if isinstance(item, Slice):
            kept.append(axis)
            if window := _slice(layout, axis, item):
                masks.append((window, [axis]))
        else:
            assert isinstance(item, Value)
            slots.append(len(kept))
            item = as_integer(unmasked(item, "an index"), "an index")
            if not _select(context, layout, axis, item):
                picked[axis] = in_range(context, item, layout.size(axis), from_end=True)
        axis += 1

    if picked:
        position = slots[0] if len(set(slots)) == 1 else 0
        kept[position:position] = _take(layout, picked)
    mask = _joint_mask(masks, kept)
    axes = {label for label in layout.labels if isinstance(label, Axis)}
    outer = tuple(sorted(axes | set(mask.axes if mask else ()), key=lambda axis: axis.depth))
    layout.arrange([*outer, *kept])
    shape = (*(axis.size for axis in outer), *layout.node.shape[len(outer) :])
    defined = joint_defined([x, *picked.values(), *(mask for mask, _ in masks)])
    result = x.moved(ops.broadcast_to(layout.node, shape), axes=outer, mask=mask, defined=defined)
    if x.scores:
        rows = index(context, x.scores, [*items, Slice()] if Ellipsis in items else items)
        result = replace(result, scores=replace(rows, mask=None))
    known = ops.value_of(result.node)
    if known is not None and known.size and x.dtype is INT:
        result = replace(result, bounds=(int(known.min()), int(known.max())))
    return result


def in_range(context: Context, item: Value, length: Size, *, from_end: bool) -> Value:
    """Returns `item` as an index that is safe to use, and undefined if it was out of range."""
    safe, unchanged = clipped(context, item, length, from_end=from_end)
    return (
        replace(safe, defined=joint_defined([safe], everywhere(unchanged))) if unchanged else safe
    )


def clipped(
    context: Context, item: Value, length: Size, *, from_end: bool
) -> tuple[Value, Value | None]:
    """Returns `item` moved into range, and which elements were in it, unless all surely are."""
    low, high = item.bounds or (0, 0)
    forward = item.bounds and sizes.at_most(0, low)
    if forward and sizes.at_most(high, length - 1):
        return item, None
    if length == 0 and item.size is not None:
        raise Fault("an empty term has no element to index")
    exact = item.offset is not None or item.node.op is ops.const or item.size is not None
    if exact and item.bounds and not context.conditional:
        least = -length if from_end else 0
        for end, past in (
            (high, sizes.at_most(length, high)),
            (low, sizes.at_most(low + 1, least)),
        ):
            if past and sizes.at_most(low, high if sizes.is_static(high) else low):
                raise Fault(
                    f"{'index' if from_end else 'class'} {end} is out of range for size {length}",
                    "exclude it with a guard, as in `forall i in range(T) if i + 1 < T: ...`"
                    if item.axes
                    else "counting starts at 0",
                )
    source, whole = item.node, True
    while source.op in ops.VIEWS:
        whole &= source.op is not ops.slice_
        source = source.args[0]
    if source.op in (ops.input_, ops.param):
        context.statement.index_inputs[
            IndexUse(source["key"], length, from_end, always=not context.conditional and whole)
        ] = None

    plain, size = replace(item, defined=None), of_size(length)
    if from_end and not forward:
        plain = apply(lambda i, n: ops.where(ops.lt(i, 0), ops.add(i, n), i), plain, size)
    last = of_size(sizes.normal(length - 1))
    safe = apply(lambda i, last: ops.at_least(ops.at_most(i, last), 0), plain, last)
    unchanged = apply(ops.eq, plain, safe)
    always = ops.value_of(unchanged.node)
    is_sure = always is not None and always.all()
    return replace(safe, defined=item.defined), None if is_sure else unchanged


def _is_mask(item: Item) -> TypeGuard[Value]:
    return isinstance(item, Value) and item.dtype is BOOL


def _spelled_out(x: Value, items: Sequence[Item]) -> list[Item]:
    """Returns the items with every axis named, and constant masks turned into indices."""
    spare = x.rank - consumed_axes(items)
    if spare < 0:
        raise Fault(
            f"too many indices for a term of shape {sizes.show(x.shape)}",
            "a shape describes one sample, so leave out the batch axis",
        )
    if items.count(Ellipsis) > 1:
        raise Fault("an index can have only one `...`")
    result: list[Item] = []
    for item in items if Ellipsis in items else [*items, Ellipsis]:
        if item is Ellipsis:
            result += [Slice()] * spare
            continue
        if _is_mask(item):
            axis = consumed_axes(result)
            if not item.rank or item.shape != x.shape[axis : axis + item.rank]:
                raise Fault(
                    f"a mask of shape {sizes.show(item.shape)} does not fit "
                    f"a term of shape {sizes.show(x.shape)}",
                    "a mask has the sizes of the axes that it indexes",
                )
            known = ops.value_of(item.node)
            if item.nonzero:
                result += item.nonzero
                continue
            if known is not None and not item.axes:
                result += [literal(part, INT) for part in np.nonzero(known)]
                continue
        result.append(item)
    return result


def _slice(layout: _Layout, axis: int, item: Slice) -> Value | None:
    """Cuts the axis. Ends that depend on data or on a quantifier give a mask instead."""
    length = layout.size(axis)
    step = as_size(item.step, "a slice's step") if item.step else 1
    if not sizes.is_static(step) or step == 0:
        raise Fault("a slice's step must be a constant other than 0")
    ends = [end and as_integer(end, "the end of a slice") for end in (item.start, item.stop)]
    if any(end and end.size is None for end in ends):
        if step != 1 or any(end and end.rank for end in ends):
            raise Fault("a slice whose ends vary must have scalar ends and step 1")
        return _window(length, *ends)

    low, high = (0, length) if step > 0 else (-1, length - 1)
    # Only the outer side of each end needs clipping; past the other, the slice is empty anyway.
    near, far = ends if step > 0 else ends[::-1]
    low = sizes.larger(low, _from_start(near.size, length)) if near else low
    high = sizes.smaller(high, _from_start(far.size, length)) if far else high
    start, stop = (low, high) if step > 0 else (high, low)
    count = sizes.steps_between(start, stop, step)
    if step > 0:
        layout.cut(axis, start, count, step)
    else:
        backward = ops.add(ops.mul(ops.iota(size=count), step), ops.size(size=sizes.normal(start)))
        layout.node = ops.take(layout.node, backward, axis=layout.labels.index(axis))
    return None


def _from_start(end: Size, length: Size) -> Size:
    return sizes.normal(end + length) if sizes.at_most(end, -1) else end


def _window(length: Size, start: Value | None, stop: Value | None) -> Value:
    """Returns the mask of the places from `start` up to `stop`, along an axis of this length."""

    def wrapped(end: Node, size: Node) -> Node:
        return ops.where(ops.lt(end, 0), ops.add(end, size), end)

    place, size = Value(ops.iota(size=length)), of_size(length)
    sides = [apply(ops.le, apply(wrapped, start, size), place)] if start else []
    sides += [apply(ops.lt, place, apply(wrapped, stop, size))] if stop else []
    return reduce(lambda a, b: apply(ops.both, a, b), sides)


def _select(context: Context, layout: _Layout, axis: int, item: Value) -> bool:
    """Indexes without a gather, and says whether it could.

    It can if the index is a constant or a quantifier's variable, and is in range.
    """
    length, position = layout.size(axis), item.size
    if item.offset is not None and item.axes[0] not in layout.labels:
        assert item.bounds
        if not (sizes.at_most(0, item.bounds[0]) and sizes.at_most(item.bounds[1], length - 1)):
            return False
        layout.cut(axis, item.offset, item.axes[0].size)
        layout.labels[layout.labels.index(axis)] = item.axes[0]
        return True
    if not isinstance(position, int) or item.defined:
        return False
    least = position + 1 if position >= 0 else -position
    if not sizes.at_most(least, length):
        if sizes.is_static(length) or (context.conditional and least > 1):
            return False
        needed = context.statement.least_sizes
        needed[length] = max(least, needed.get(length, 0))
    layout.cut(axis, position if position >= 0 else sizes.normal(length + position), 1)
    return True


def _take(layout: _Layout, picked: dict[int, Value]) -> list[Any]:
    """Gathers along the picked axes, and returns the labels of the axes that replace them."""
    outer = joint_axes(picked.values())
    shape = broadcast(*(item.shape for item in picked.values()))
    # An axis that both the term and the index vary along is indexed by its own position.
    indices: dict[Any, Value] = {
        axis: Value(ops.iota(size=axis.size), (axis,)) for axis in outer if axis in layout.labels
    }
    indices |= {axis: replace(item, defined=None) for axis, item in picked.items()}
    (_, flat), *others = indices.items()
    for label, item in others:
        stride = of_size(layout.size(label))
        flat = apply(lambda a, n, b: ops.add(ops.mul(a, n), b), flat, stride, item)

    first = min(layout.labels.index(label) for label in indices)
    before = layout.labels[:first]
    after = [label for label in layout.labels[first:] if label not in indices]
    head, tail = ([layout.size(label) for label in side] for side in (before, after))
    merged = sizes.count(layout.size(label) for label in indices)
    layout.arrange([*before, *indices, *after])
    source = ops.reshape(layout.node, shape=(*head, merged, *tail))
    taken = ops.take(source, ops.flatten(flat.filled(outer, shape)), axis=first)
    new = [object() for _ in shape]
    layout.node = ops.reshape(taken, shape=(*head, *(a.size for a in outer), *shape, *tail))
    layout.labels = [*before, *outer, *new, *after]
    return new


def _joint_mask(masks: list[tuple[Value, list[int]]], kept: list[Any]) -> Value | None:
    spread = []
    for mask, labels in masks:
        layout = _Layout(mask.node, [*mask.axes, *labels])
        layout.arrange([*mask.axes, *kept])
        spread.append(Value(layout.node, mask.axes))
    return reduce(lambda a, b: apply(ops.both, a, b), spread) if spread else None
