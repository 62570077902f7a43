"""Moves elementwise work before a gather that repeats elements, so that it is done once for each.

In a table of a thousand literals over forty labels, `exp(p[table])` becomes `exp(p)[table]`. The
values stay the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape


class _Gathered(NamedTuple):
    """A value that is `source` with one axis gathered, and then reshaped to `group`."""

    source: Node
    places: Node
    axis: int
    group: Shape

    def value(self) -> Node:
        head, tail = self.source.shape[: self.axis], self.source.shape[self.axis + 1 :]
        taken = ops.take(self.source, self.places, axis=self.axis)
        return ops.reshape(taken, shape=(*head, *self.group, *tail))

    def own_axis(self, axis: int) -> int | None:
        """Returns the source's axis for an axis of the value, or None for a gathered one."""
        if axis < self.axis:
            return axis
        return axis - len(self.group) + 1 if axis >= self.axis + len(self.group) else None


def before_gathers(roots: Sequence[Node]) -> list[Node]:
    """Moves elementwise work in front of the gathers that repeat its elements.

    Equal indices must be one node, as they are after `graph.merged`.
    """
    if not any(map(_repeats, graph.walk(roots, ops.is_given))):
        return list(roots)
    gathered: dict[Node, _Gathered] = {}

    def rewritten(node: Node) -> Node | None:
        if found := _moved(node, gathered) or _computed(node, gathered) or _masked(node, gathered):
            node = found.value().named(node.name) if node.name else found.value()
            gathered[node] = found
        elif _repeats(node):
            gathered[node] = _Gathered(node.args[0], node.args[1], node["axis"], node.args[1].shape)
        return node

    return graph.rewrite(roots, rewritten)


def _repeats(node: Node) -> bool:
    """Whether the node is a gather that gives more elements than its source has."""
    if node.op is not ops.take:
        return False
    source, index = node.args
    is_longer = sizes.estimate(index.shape[0]) > sizes.estimate(source.shape[node["axis"]])
    return is_longer and source.op is not ops.iota


def _moved(node: Node, gathered: dict[Node, _Gathered]) -> _Gathered | None:
    """Returns the same move on the source, if it leaves the gathered axes together."""
    known = gathered.get(node.args[0]) if node.op in ops.MOVES else None
    if not known or node.op is ops.expand:
        return None
    source, first = known.source, known.axis
    if node.op in (ops.take, ops.slice_):
        axis = known.own_axis(node["axis"])
        if axis is None or _repeats(node):
            return None
        return known._replace(
            source=node.op(source, *node.args[1:], **{**node.attrs, "axis": axis})
        )
    if node.op is ops.reshape:
        before, inside = sizes.count(source.shape[:first]), sizes.count(known.group)
        for start in range(node.rank):
            for stop in range(start + 1, node.rank + 1):
                head, group, tail = node.shape[:start], node.shape[start:stop], node.shape[stop:]
                if group[0] != 1 and (sizes.count(head), sizes.count(group)) == (before, inside):
                    source = ops.reshape(source, shape=(*head, source.shape[first], *tail))
                    return _Gathered(source, known.places, start, group)
        return None
    axes = node["axes"]
    places = [i for i, axis in enumerate(axes) if axis is not None and known.own_axis(axis) is None]
    if not places:
        return None
    start, stop = places[0], places[-1] + 1
    order = [axis for axis in axes[start:stop] if axis is not None]
    if len(order) != len(places) or order != sorted(order):
        return None
    outside = [None if axis is None else known.own_axis(axis) for axis in axes]
    source = ops.view(source, axes=(*outside[:start], first, *outside[stop:]))
    return _Gathered(source, known.places, start, node.shape[start:stop])


def _computed(node: Node, gathered: dict[Node, _Gathered]) -> _Gathered | None:
    """Returns the same op on the sources, if no other operand varies along the gathered axes."""
    if not (node.op.triton or node.op is ops.slopes):
        return None
    known = next((gathered[x] for x in node.args if x in gathered and x.rank == node.rank), None)
    if not known:
        return None
    start, stop = known.axis, known.axis + len(known.group)
    sources = []
    for arg in node.args:
        own = gathered.get(arg)
        length = own and own.source.shape[own.axis]
        if own and own[1:] == known[1:] and arg.rank == node.rank:
            if length != known.source.shape[start]:
                return None
            sources.append(own.source)
        elif not arg.rank and not arg.batched:
            sources.append(arg)
        elif set((full := ops.to_rank(arg, node.rank)).shape[start:stop]) == {1}:
            sources.append(ops.view(full, axes=(*range(start + 1), *range(stop, node.rank))))
        else:
            return None
    return known._replace(source=node.op(*sources, **node.attrs))


def _masked(node: Node, gathered: dict[Node, _Gathered]) -> _Gathered | None:
    """Turns `where(flag, gathered, number)` into a gather from the source and that number."""
    known = gathered.get(node.args[1]) if node.op is ops.where else None
    if not known or node.args[1].type != node.type:
        return None
    flag, other = ops.to_rank(node.args[0], node.rank), node.args[2]
    (source, places, axis, group), stop = known, known.axis + len(known.group)
    if flag.batched or other.op is not ops.const or other.rank:
        return None
    if sizes.count((*flag.shape[:axis], *flag.shape[stop:])) != 1:
        return None
    flag = ops.broadcast_to(ops.view(flag, axes=tuple(range(axis, stop))), group)
    places = ops.where(ops.flatten(flag), places, ops.size(size=source.shape[axis]))
    extra = ops.broadcast_to(other, ops.put(source.shape, axis, 1))
    return _Gathered(ops.concat(source, extra, axis=axis), places, axis, group)
