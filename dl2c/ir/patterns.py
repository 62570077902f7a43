"""Finds the nodes that differ only in their leaves, and computes them as one node.

The roll-up passes and the VNN-LIB frontend both build on this. Each says which leaves are alike,
and how those become a table.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import reduce

from dl2c.ir import graph, ops
from dl2c.ir.node import Node, Op
from dl2c.ir.types import REAL

# The sizes of new first axes, which a list of nodes fills in row-major order.
Grid = tuple[int, ...]

QUANTIFIERS = {ops.and_: ops.all_, ops.or_: ops.any_}
# A sum of any number of terms. Stacking turns it into ordinary ops.
addends = Op("addends", lambda *terms: ops.joint_type(REAL, terms))


class Patterns:
    """Gives each of `nodes` a number, which it shares with the nodes that are like it.

    Operands come first in `nodes`. Those of an `unordered` op may stand in any order, and when it
    is stacked, the ones that are alike become one reduction.
    """

    def __init__(self, nodes: Iterable[Node], unordered: Container[Op] = ()) -> None:
        self.patterns: dict[Node, int] = {}
        self._unordered = unordered
        known: dict[Hashable, int] = {}
        for node in nodes:
            self.patterns[node] = known.setdefault(self._key(node), len(known))

    def runs(self, nodes: Sequence[Node]) -> list[list[int]]:
        """Returns the positions of the nodes, with one list for each pattern."""
        return positions_by_key([self.patterns[node] for node in nodes])

    def applied(
        self, nodes: Sequence[Node], grid: Grid, stacked: Callable[[Sequence[Node], Grid], Node]
    ) -> Node:
        """Applies the op of these alike nodes once, to what `stacked` makes of their operands."""
        first, added = nodes[0], len(grid)
        rank, attrs = max(arg.rank for arg in first.args), dict(first.attrs)
        rows = [self._operands(node) for node in nodes]
        runs = self.runs(rows[0]) if first.op in self._unordered else None
        args = []
        for run in runs or [[position] for position in range(len(first.args))]:
            members = [row[position] for row in rows for position in run]
            if len(run) == 1:
                arg = stacked(members, grid)
            else:
                arg = reduced(first.op, stacked(members, (*grid, len(run))), added, len(run))
            args.append(ops.restore_axes(arg, range(added, added + rank - members[0].rank)))
        if first.op is addends:
            return reduce(ops.add, args)
        if first.op in (ops.concat, ops.all_, ops.any_):
            args[0] = ops.broadcast_to(args[0], (*grid, *args[0].shape[added:]))
        if first.op is ops.concat:
            args = [ops.broadcast_to(x, (*grid, *x.shape[added:])) for x in args]
        if "axis" in attrs:
            attrs["axis"] += added
        if "axes" in attrs:
            shifted = tuple(None if axis is None else axis + added for axis in attrs["axes"])
            attrs["axes"] = (*range(added), *shifted) if first.op is ops.view else shifted
        if "shape" in attrs:
            attrs["shape"] = (*args[0].shape[:added], *attrs["shape"])
        return first.op(*args, **attrs)

    def _key(self, node: Node) -> Hashable:
        """Returns what alike nodes have in common. A subclass adds the keys of its leaves."""
        return graph.label(node), *map(self.patterns.__getitem__, self._operands(node))

    def _operands(self, node: Node) -> Sequence[Node]:
        if node.op in self._unordered:
            return sorted(node.args, key=self.patterns.__getitem__)
        return node.args


def positions_by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    """Returns the positions of each distinct key, in the order in which the keys first occur."""
    runs: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        runs.setdefault(key, []).append(position)
    return list(runs.values())


def reduced(op: Op, table: Node, axis: int, count: int) -> Node:
    """Joins the `count` operands that lie along an axis, as `and`, `or` or `addends` would."""
    if op is addends:
        return ops.sum_(ops.broadcast_to(table, ops.put(table.shape, axis, count)), axes=(axis,))
    order = (*range(axis), *range(axis + 1, table.rank), axis)
    return QUANTIFIERS[op](ops.view(table, axes=order), over=(count,))
