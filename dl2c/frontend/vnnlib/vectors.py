"""Stacks alike formulas about single elements, with a table for their numbers and indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dl2c.diagnostics import Fault
from dl2c.frontend.vnnlib.decimals import constants
from dl2c.frontend.vnnlib.declared_tensors import Index, Tensor, element, places_of
from dl2c.frontend.vnnlib.scalar_formulas import exact
from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.patterns import Grid, Patterns
from dl2c.ir.types import BOOL, INT
from dl2c.recursion import recursive

MAX_PARTS = 5_000  # of a property, after those that are alike are gathered

# The direction in which a number is rounded, on the left of a relation and on its right.
_SIDES = {"<=": (1, -1), "<": (-1, 1), "=": (0, 0)}


@dataclass
class Writer:
    """Writes formulas about one point or, with `lead`, about a vector of points."""

    alike: Patterns
    values: Mapping[Tensor, Node]  # each of shape (*lead, size)
    lead: Index
    parts: int = 0

    def each(self, nodes: Sequence[Node]) -> Node:
        """Returns the nodes side by side on a last axis, if there are several."""
        grid = (1,) * len(self.lead) + (len(nodes),) * (len(nodes) > 1)
        return self._stacked(nodes, grid, None)

    def chosen(self, nodes: Sequence[Node], rows: Node) -> Node:
        """Returns, for each entry of `rows`, the node at that position."""
        return self._stacked(nodes, (len(nodes),), rows)

    @recursive
    def _stacked(self, nodes: Sequence[Node], grid: Grid, rows: Node | None) -> Node:
        self.parts += 1
        if self.parts > MAX_PARTS:
            hint = "parts that differ only in numbers and indices count once"
            raise Fault(f"the property has more than {MAX_PARTS:,} parts", hint)
        first = nodes[0]
        if first.op is element:
            places = ops.constant(np.reshape(places_of(nodes), grid), INT, "places")
            return self._elements(first["tensor"], _at(places, rows))
        if first.op is exact:
            return _at(constants([x.attrs["value"] for x in nodes], grid, 0).node(), rows)
        if not first.args:  # `true` or `false`
            return ops.holds(ops.constant(np.full((1,) * len(grid), first.op is ops.and_), BOOL))
        if first.attrs.get("relation") in _SIDES and any(x.op is exact for x in first.args):
            return self._bound(nodes, grid, rows)
        return self.alike.applied(nodes, grid, partial(self._stacked, rows=rows))

    def _bound(self, nodes: Sequence[Node], grid: Grid, rows: Node | None) -> Node:
        """Compares terms with numbers, each rounded so that the verdict on a float is exact."""
        relation, side = nodes[0]["relation"], int(nodes[0].args[1].op is exact)
        numbers = [x.args[side].attrs["value"] for x in nodes]
        terms = [x.args[1 - side] for x in nodes]
        term = self._stacked(terms, grid, rows)
        is_output = terms[0].op is element and terms[0]["tensor"].role != "input"

        def compared(relation: str, side: int) -> Node:
            floats = constants(numbers, grid, _SIDES[relation][side])
            number = _at(floats.node(term if is_output else None), rows)
            return ops.compare(*((term, number) if side else (number, term)), relation=relation)

        if relation == "=" and is_output:
            return ops.and_(compared("<=", 0), compared("<=", 1))
        return compared(relation, side)

    def _elements(self, tensor: Tensor, places: Node) -> Node:
        if self.lead:  # each point reads its own row
            starts = ops.mul(ops.iota(size=self.lead[0]), tensor.size)
            places = ops.add(places, ops.restore_axes(starts, range(1, places.rank)))
        taken = ops.take(ops.flatten(self.values[tensor]), ops.flatten(places), axis=0)
        return ops.reshape(taken, shape=places.shape)


def _at(table: Node, rows: Node | None) -> Node:
    return ops.take(table, rows, axis=0) if rows else table
