"""Computes nodes that differ only in indices and numbers as one node, with a new first axis."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node, located
from dl2c.ir.patterns import Patterns
from dl2c.ir.sizes import Size
from dl2c.ir.types import INT
from dl2c.recursion import recursive

_FORMULA_OPS = (
    *(ops.compare, ops.holds, ops.likely, ops.is_class, ops.known, ops.degree, ops.crisp),
    *(ops.not_, ops.and_, ops.or_, ops.implies, ops.all_, ops.any_),
)
_ALONG_AN_AXIS = (ops.softmax, ops.log_softmax, ops.argmax, ops.concat)
_DEEPEST = 500  # stacking recurses, so a deeper node is like no other


class SlicedPart(NamedTuple):
    """What a chain of slices and views takes from a tensor."""

    source: Node
    starts: tuple[int, ...]  # along each axis of the source
    strides: tuple[tuple[Size, int], ...]  # the count and the step along each of them
    axes: tuple[int | None, ...]  # as a view has them


class Stacker(Patterns):
    """Stacks nodes under `roots` that have equal `patterns`."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.numbers = graph.numbering(roots)
        self.selections: dict[Node, SlicedPart] = {}
        self._stacks: dict[tuple[int, ...], Node] = {}
        self._depths: dict[Node, int] = {}
        super().__init__(self.numbers)

    def stacked(self, nodes: Sequence[Node]) -> Node:
        """Returns the nodes side by side. The new axis has size 1 if they are all equal."""
        numbers = tuple(self.numbers[node] for node in nodes)
        if len(set(numbers)) == 1:
            return ops.to_rank(nodes[0], nodes[0].rank + 1)
        if numbers not in self._stacks:
            with located(nodes[0].span):
                self._stacks[numbers] = self._stack(nodes)
        return self._stacks[numbers]

    def _key(self, node: Node) -> Hashable:
        self._depths[node] = 1 + max((self._depths[arg] for arg in node.args), default=0)
        if self._depths[node] > _DEEPEST:
            return self.numbers[node]
        if node.op is ops.const:
            return node.op, node.type
        if selection := self._selection(node):
            self.selections[node] = selection
            return self.numbers[selection.source], selection.strides, selection.axes
        if node.op is ops.take:
            return graph.label(node), self.numbers[node.args[0]], self.patterns[node.args[1]]
        is_reduction = node.op.infer is ops.reduced_type
        if (
            node.op.triton
            or is_reduction
            or node.op in (*_FORMULA_OPS, *_ALONG_AN_AXIS, *ops.VIEWS)
        ):
            return super()._key(node)
        return self.numbers[node]

    def _selection(self, node: Node) -> SlicedPart | None:
        """Returns the part of a tensor that a chain of slices and views takes, if it is one."""
        inner = self.selections.get(node.args[0]) if node.args else None
        if node.op is ops.view and inner:
            axes = tuple(None if axis is None else inner.axes[axis] for axis in node["axes"])
            return inner._replace(axes=axes)
        if node.op is not ops.slice_ or not sizes.is_static(node["start"]):
            return None
        x = node.args[0]
        if not inner or inner.axes[node["axis"]] is None:
            inner = SlicedPart(x, (0,) * x.rank, tuple((n, 1) for n in x.shape), (*range(x.rank),))
        axis = inner.axes[node["axis"]]
        assert axis is not None
        step = inner.strides[axis][1]
        return inner._replace(
            starts=ops.put(inner.starts, axis, inner.starts[axis] + step * node["start"]),
            strides=ops.put(inner.strides, axis, (node["count"], step * node["step"])),
        )

    @recursive
    def _stack(self, nodes: Sequence[Node]) -> Node:
        first = nodes[0]
        if first.op is ops.const:
            values = np.stack([node["value"].array for node in nodes])
            return ops.constant(values, first.dtype, "places" if first.dtype is INT else "bounds")
        if first in self.selections:
            return _selected([self.selections[node] for node in nodes])
        if first.op is ops.take:
            index, axis = self.stacked([node.args[1] for node in nodes]), first["axis"]
            taken = ops.take(first.args[0], ops.flatten(index), axis=axis)
            shape = (*first.shape[:axis], *index.shape, *first.shape[axis + 1 :])
            order = (axis, *range(axis), *range(axis + 1, len(shape)))
            return ops.view(ops.reshape(taken, shape=shape), axes=order)
        return self.applied(nodes, (len(nodes),), lambda column, _: self.stacked(column))


def _selected(selections: Sequence[SlicedPart]) -> Node:
    """Returns one gather, along the axes from the first whose start varies to the last."""
    source, _, strides, axes = selections[0]
    starts = np.array([selection.starts for selection in selections])
    varying = np.flatnonzero((starts != starts[0]).any(0)).tolist()
    is_element = all(n == 1 for n, _ in strides) and all(map(sizes.is_static, source.shape))
    low, high = (0, source.rank) if is_element or not varying else (varying[0], varying[-1] + 1)
    index = ops.constant(0, INT)
    for axis, (count, step) in enumerate(strides):
        if not low <= axis < high:
            source = ops.slice_(
                source, axis=axis, start=int(starts[0, axis]), count=count, step=step
            )
            continue
        steps = ops.constant(range(count), INT) if sizes.is_static(count) else ops.iota(size=count)
        steps = ops.restore_axes(ops.mul(steps, step), range(1, high - axis))
        own = ops.restore_axes(ops.constant(starts[:, axis], INT), range(1, 1 + high - low))
        index = ops.add(ops.mul(index, ops.size(size=source.shape[axis])), ops.add(own, steps))
    if (known := ops.value_of(index)) is not None:
        index = ops.constant(known, INT, "places")
    head, tail = source.shape[:low], source.shape[high:]
    source = ops.reshape(source, shape=(*head, sizes.count(source.shape[low:high]), *tail))
    taken = ops.take(source, ops.flatten(index), axis=low)
    order = (None if axis is None else axis + (axis >= low) for axis in axes)
    return ops.view(ops.reshape(taken, shape=(*head, *index.shape, *tail)), axes=(low, *order))
