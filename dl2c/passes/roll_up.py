"""Turns the operands of a long connective, and a long list of rules, into a few tables.

Formulas that differ only in indices and numbers become one formula about gathered elements. The
pass runs twice. Before domains are extracted it rolls only comparisons of single elements, since
they may be bounds. Afterwards it rolls any formulas, such as clauses of mixed lengths and signs,
and the terms of very long sums.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from dl2c.ir import graph, ops
from dl2c.ir.node import Node, Op, located
from dl2c.ir.patterns import QUANTIFIERS, addends, positions_by_key, reduced
from dl2c.ir.rule import CheckedRule, ConstraintRule, Part, QueryRule, Rule
from dl2c.ir.stacking import Stacker
from dl2c.ir.types import BOOL, INT, REAL, broadcast
from dl2c.logics import Logic
from dl2c.recursion import recursive

_LEAST_COMPARISONS, _LEAST_FORMULAS, _LEAST_TERMS = 6, 12, 64
# Up to this length, a logic may join operands otherwise than a quantifier would.
_SHORT_CONNECTIVE = 4


def roll_up_comparisons(rule: Rule, logic: Logic) -> Rule:
    """Rolls up long runs of comparisons of single elements, which may then be read as bounds."""
    if logic.counts or not _has_long_connective(rule, _LEAST_COMPARISONS):
        return rule
    searched = graph.dependents(rule.roots, lambda node: node.op is ops.variable)

    def roll(node: Node) -> Node | None:
        if len(node.args) < _LEAST_COMPARISONS or node.rank:
            return None
        if node.op is ops.or_ and node not in searched:
            return None  # it may be one clause of many
        tables = _Tables(node.args, logic)
        return _joined(node, tables, tables.runs_of_comparisons(node.args))

    return _with_parts_rolled(
        _with_rolled(rule, roll, QUANTIFIERS), logic, _Tables.runs_of_comparisons
    )


def roll_up_formulas(rule: Rule, logic: Logic) -> Rule:
    """Rolls up long connectives of any formulas, and long sums."""
    if not isinstance(rule, CheckedRule) or logic.counts:
        return rule
    rule = _with_rolled(rule, _rolled_sum(), (ops.add, ops.sub))
    if not _has_long_connective(rule, _LEAST_FORMULAS):
        return rule

    def roll(node: Node) -> Node | None:
        if len(node.args) < _LEAST_FORMULAS:
            return None
        tables = _Tables(node.args, logic)
        runs = tables.runs(node.args)
        if node.op is ops.or_ and logic.exact:  # it compresses a long product as a whole
            runs = [list(range(len(node.args)))] if 2 * len(runs) <= len(node.args) else []
        return _joined(node, tables, runs)

    return _with_parts_rolled(_with_rolled(rule, roll, QUANTIFIERS), logic, _Tables.runs)


class _Tables:
    """Sorts formulas into groups, each of which is computed as one formula with a new first axis.

    Atoms share a group if they can be stacked. Connectives need only the same op, height and
    length, since their operands are gathered from the groups below. So each atom is computed once.
    """

    def __init__(self, formulas: Sequence[Node], logic: Logic) -> None:
        self._stacker, self._logic = Stacker(formulas), logic
        self._members: dict[Hashable, list[Node]] = {}
        self._places: dict[int, tuple[Hashable, int]] = {}  # for each number: its group and row
        self._vectors: dict[Hashable, Node] = {}
        heights: dict[Node, int] = {}
        for node in graph.walk(formulas, lambda node: not _is_connective(node)):
            key: Hashable = self._stacker.patterns[node]
            heights[node] = 0
            if _is_connective(node):
                heights[node] = 1 + max(heights[arg] for arg in node.args)
                key = node.op, heights[node], _width(node), node.shape
            if (number := self._stacker.numbers[node]) not in self._places:
                members = self._members.setdefault(key, [])
                self._places[number] = key, len(members)
                members.append(node)

    def runs(self, formulas: Sequence[Node]) -> list[list[int]]:
        """Returns the positions of the formulas, by group."""
        return positions_by_key(self._place(node)[0] for node in formulas)

    def runs_of_comparisons(self, formulas: Sequence[Node]) -> list[list[int]]:
        """Groups as `runs` does, but keeps only the long runs of comparisons of elements."""
        found: list[list[int]] = []
        for run in self.runs(formulas):
            members = [formulas[position] for position in run]
            is_rolled = len(run) >= _LEAST_COMPARISONS and self._compare_elements(members)
            found += [run] if is_rolled else [[position] for position in run]
        return sorted(found)

    def gathered(self, formulas: Sequence[Node | None], neutral: bool = False) -> Node:
        """Returns the formulas along a new first axis, with `neutral` in place of each None."""
        places = [self._place(node) if node else (None, 0) for node in formulas]
        used = {key for key, _ in places}
        keys = [key for key in (*self._members, None) if key in used]
        filler = ops.holds(ops.constant([neutral], BOOL))
        vectors = [filler if key is None else self._vector(key) for key in keys]
        rank = max(x.rank for x in vectors)
        vectors = [ops.restore_axes(x, range(1, 1 + rank - x.rank)) for x in vectors]
        shape = broadcast(*(x.shape[1:] for x in vectors))
        pool = ops.concat(*(ops.broadcast_to(x, (x.shape[0], *shape)) for x in vectors), axis=0)
        starts = dict(zip(keys, accumulate((x.shape[0] for x in vectors), initial=0), strict=False))
        rows = [starts[key] + row for key, row in places]
        if rows == list(range(pool.shape[0])):
            return pool
        return ops.take(pool, ops.constant(rows, INT, "operands"), axis=0)

    def are_equal(self, formulas: Sequence[Node]) -> bool:
        return len({self._stacker.numbers[node] for node in formulas}) == 1

    def _place(self, node: Node) -> tuple[Hashable, int]:
        return self._places[self._stacker.numbers[node]]

    def _compare_elements(self, alike: Sequence[Node]) -> bool:
        first = alike[0]
        if first.op is not ops.compare or first.rank or first.args[0].dtype is not REAL:
            return False
        return all(
            x.op is ops.const
            or x in self._stacker.selections
            or self.are_equal([node.args[side] for node in alike])
            for side, x in enumerate(first.args)
        )

    def _vector(self, key: Hashable) -> Node:
        if key not in self._vectors:
            members = self._members[key]
            with located(members[0].span):
                is_atom = not _is_connective(members[0])
                vector = self._stacker.stacked(members) if is_atom else self._connective(members)
                self._vectors[key] = ops.broadcast_to(vector, (len(members), *members[0].shape))
        return self._vectors[key]

    @recursive
    def _connective(self, members: Sequence[Node]) -> Node:
        op, rank, width = members[0].op, members[0].rank, max(len(x.args) for x in members)

        def operands(formulas: Sequence[Node | None]) -> Node:
            found = self.gathered(formulas, neutral=op is ops.and_)
            return ops.restore_axes(found, range(1, 2 + rank - found.rank))

        if width <= _SHORT_CONNECTIVE:
            return op(*map(operands, zip(*(node.args for node in members), strict=True)))
        flat = operands([x for node in members for x in (*node.args, *[None] * width)[:width]])
        table = ops.reshape(flat, shape=(len(members), width, *flat.shape[1:]))
        table = ops.view(table, axes=(0, *range(2, table.rank), 1))
        used = np.arange(width) < np.array([[len(node.args)] for node in members])
        guard = ops.restore_axes(ops.constant(used, BOOL, "used"), range(1, 1 + rank))
        needs_guard = op is ops.or_ and not (self._logic.false_is_neutral or used.all())
        return QUANTIFIERS[op](table, *[guard] * needs_guard, over=(width,))


def _is_connective(node: Node) -> bool:
    return node.op in (ops.and_, ops.or_, ops.implies) and bool(node.args)


def _width(connective: Node) -> int:
    """Returns the width of a connective's table.

    A long one is rounded up to a power of two, so that connectives of similar length share one.
    """
    length = len(connective.args)
    return length if length <= _SHORT_CONNECTIVE else 1 << (length - 1).bit_length()


def _has_long_connective(rule: Rule, least: int) -> bool:
    return any(x.op in QUANTIFIERS and len(x.args) >= least for x in graph.walk(rule.roots))


def _with_rolled(rule: Rule, roll: Callable[[Node], Node | None], kinds: Container[Op]) -> Rule:
    """Rolls the outermost nodes of these kinds first, so that inner ones can share tables."""
    rolled: dict[Node, Node | None] = {}

    def is_rolled(node: Node) -> bool:
        if node.op in kinds and node not in rolled:
            with located(node.span):
                rolled[node] = roll(node)
        return bool(rolled.get(node))

    while found := {x: new for x in graph.walk(rule.roots, is_rolled) if (new := rolled.get(x))}:
        rule = rule.transform(lambda roots: graph.substitute(roots, found))
    return rule


def _rolled_sum() -> Callable[[Node], Node | None]:
    """Returns a function that turns `a + b - c + ...` into one sum for each kind of term."""
    seen: set[Node] = set()  # the beginnings of sums that it has looked at

    def roll(node: Node) -> Node | None:
        if node in seen or node.dtype is not REAL:
            return None
        terms, rest = [], node
        while rest.op in (ops.add, ops.sub):
            seen.add(rest)
            terms.append((rest.op, rest.args[1]))
            rest = rest.args[0]
        if len(terms) < _LEAST_TERMS:
            return None
        stacker = Stacker([x for _, x in terms])
        terms.reverse()
        runs = positions_by_key((op, stacker.patterns[term]) for op, term in terms)
        if 2 * len(runs) > len(terms):
            return None
        for run in runs:
            table = stacker.stacked([terms[position][1] for position in run])
            rest = terms[run[0]][0](rest, reduced(addends, table, 0, len(run)))
        return rest

    return roll


def _joined(connective: Node, tables: _Tables, runs: Sequence[Sequence[int]]) -> Node | None:
    """Returns the connective with a quantifier over each run, or None if no run has two."""
    if all(len(run) == 1 for run in runs):
        return None

    def quantified(members: Sequence[Node]) -> Node:
        return reduced(connective.op, tables.gathered(members), 0, len(members))

    groups = ([connective.args[position] for position in run] for run in runs)
    return connective.op(*(quantified(own) if own[1:] else own[0] for own in groups))


def _with_parts_rolled(
    rule: Rule, logic: Logic, runs_of: Callable[[_Tables, Sequence[Node]], list[list[int]]]
) -> Rule:
    """Rolls up the rules that reports list.

    Each rule is reported on its own, so rolled rules stay vectors.
    """
    if not isinstance(rule, CheckedRule) or len(old := rule.parts) < _LEAST_COMPARISONS:
        return rule
    tables = _Tables([node for part in old for node in (part.holds, part.fires)], logic)
    runs: list[list[int]] = []
    for run in runs_of(tables, [part.holds for part in old]):
        runs += [[index] for index in run] if old[run[0]].holds.rank else [run]

    def rolled(members: Sequence[Part]) -> Part:
        holds, fires = tables.gathered([x.holds for x in members]), [x.fires for x in members]
        texts = tuple(text for part in members for text in part.texts)
        if isinstance(rule, QueryRule):
            return Part(texts, holds, holds)
        return Part(texts, holds, fires[0] if tables.are_equal(fires) else tables.gathered(fires))

    parts = [rolled([old[index] for index in run]) if run[1:] else old[run[0]] for run in runs]
    if isinstance(rule, ConstraintRule):
        starts = [0, *accumulate(len(part.texts) for part in old)]
        moved = [row for run in runs for i in run for row in range(starts[i], starts[i + 1])]
        order = np.argsort(moved)[list(rule.part_order) or ...].tolist()
        rule = replace(rule, part_order=tuple(order) if order != sorted(order) else ())
    return replace(rule, parts=tuple(parts))
