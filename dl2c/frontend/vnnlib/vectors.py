"""Turns trees into SSA. Operands that differ only in numbers and indices become one tensor."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from dl2c.diagnostics import Fault
from dl2c.frontend.vnnlib.decimals import NUMBERS, constants
from dl2c.frontend.vnnlib.declared_tensors import DeclaredTensors, Index, Tensor
from dl2c.frontend.vnnlib.tuple_trees import Tree
from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL, INT
from dl2c.recursion import recursive

MAX_PARTS = 5_000  # of a property, after those that are alike are gathered

_ARITHMETIC = {"neg": ops.neg, "-": ops.sub, "*": ops.mul, "/": ops.div}
# The direction in which a number is rounded, on the left of a relation and on its right.
_SIDES = {"<=": (1, -1), "<": (-1, 1), "=": (0, 0)}
_UNORDERED = ("and", "or", "+")


class Patterned(NamedTuple):
    """A tree, with a number that it shares with the trees that are like it."""

    pattern: int
    head: str | Tensor | None  # an operator, the tensor of an element, or None for a number
    body: Any  # a place, a number, or runs of operands that are alike


class Patterns:
    def __init__(self, names: DeclaredTensors) -> None:
        self._elements = names.elements
        self._known: dict[Hashable, int] = {}

    @recursive
    def of(self, tree: Tree) -> Patterned:
        if type(tree) in NUMBERS:
            return Patterned(self._number(None), None, tree)
        if type(tree) is int:
            tensor, index = self._elements[tree]
            return Patterned(self._number(tensor), tensor, tensor.place(index))
        head, parts = tree[0], [self.of(part) for part in tree[1:]]
        if head in _UNORDERED:
            runs = [[parts[i] for i in run] for run in runs_of(parts)]
        else:
            runs = [[part] for part in parts]
        key = head, *((run[0].pattern, len(run)) for run in runs)
        return Patterned(self._number(key), head, runs)

    def _number(self, key: Hashable) -> int:
        return self._known.setdefault(key, len(self._known))


def runs_of(parts: Sequence[Patterned]) -> list[list[int]]:
    """The positions of the parts, by pattern."""
    runs: dict[int, list[int]] = {}
    for position, part in enumerate(parts):
        runs.setdefault(part.pattern, []).append(position)
    return [runs[pattern] for pattern in sorted(runs)]


@dataclass
class Writer:
    """Writes formulas about one point or, with `lead`, about a vector of points."""

    values: Mapping[Tensor, Node]  # each of shape (*lead, size)
    lead: Index
    parts: int = 0

    def each(self, trees: Sequence[Patterned]) -> Node:
        """The trees side by side on a last axis, if there are several."""
        shape = (1,) * len(self.lead) + (len(trees),) * (len(trees) > 1)
        return self._node(trees, shape, None)

    def chosen(self, trees: Sequence[Patterned], rows: Node) -> Node:
        """For each entry of `rows`, the tree at that position."""
        return self._node(trees, (len(trees),), rows)

    @recursive
    def _node(self, trees: Sequence[Patterned], shape: Index, rows: Node | None) -> Node:
        """The trees fill `shape`."""
        self.parts += 1
        if self.parts > MAX_PARTS:
            hint = "parts that differ only in numbers and indices count once"
            raise Fault(f"the property has more than {MAX_PARTS:,} parts", hint)
        head, runs = trees[0].head, trees[0].body
        if not isinstance(runs, list):
            leaves = [tree.body for tree in trees]
            if isinstance(head, Tensor):
                places = ops.constant(np.reshape(leaves, shape), INT, "places")
                return self._elements(head, _at(places, rows))
            return _at(constants(leaves, shape, 0).node(), rows)
        if head in _SIDES and any(run[0].head is None for run in runs):
            return self._bound(trees, shape, rows)

        operands = []
        for position, run in enumerate(runs):
            members = [part for tree in trees for part in tree.body[position]]
            over = (len(run),) * (len(run) > 1)
            operand = self._node(members, shape + over, rows)
            operands.append(_reduced(head, operand, over) if over else operand)
        if head == "+":
            return reduce(ops.add, operands)
        if head in _ARITHMETIC:
            return _ARITHMETIC[str(head)](*operands)
        if head not in _UNORDERED:
            return ops.compare(*operands, relation=head)
        if not operands:
            return ops.holds(ops.constant(np.full((1,) * len(shape), head == "and"), BOOL))
        return (ops.and_ if head == "and" else ops.or_)(*operands)

    @recursive
    def _bound(self, trees: Sequence[Patterned], shape: Index, rows: Node | None) -> Node:
        """Compares terms with numbers, each rounded so that the verdict on a float is exact."""
        relation, side = str(trees[0].head), int(trees[0].body[1][0].head is None)
        numbers, terms = ([tree.body[i][0] for tree in trees] for i in (side, 1 - side))
        term, source = self._node(terms, shape, rows), terms[0].head
        is_output = isinstance(source, Tensor) and source.role != "input"

        def compared(relation: str, side: int) -> Node:
            floats = constants([x.body for x in numbers], shape, _SIDES[relation][side])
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


def _reduced(head: object, operand: Node, over: Index) -> Node:
    if head == "+":
        return ops.sum_(operand, axes=(operand.rank - 1,))
    return (ops.all_ if head == "and" else ops.any_)(operand, over=over)
