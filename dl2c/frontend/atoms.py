"""The smallest formulas: comparisons, classes, and terms that are used as formulas."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from dl2c.diagnostics import Fault
from dl2c.frontend.context import Context, as_integer, prefer_integers
from dl2c.frontend.indexing import in_range
from dl2c.frontend.truths import Truths, closed, joined, laid_out
from dl2c.frontend.values import (
    Value,
    apply,
    describe,
    is_searched,
    promote,
    unmasked,
)
from dl2c.ir import ops
from dl2c.ir.node import Node, located
from dl2c.ir.sizes import Shape
from dl2c.ir.types import BOOL, INT, broadcast

_SPELLINGS = {"==": "=", "≤": "<=", "≥": ">=", "≠": "!="}


def _normal(relation: str, a: Value, b: Value) -> tuple[str, Value, Value]:
    relation = _SPELLINGS.get(relation, relation)
    for one, other in ((a, b), (b, a)):
        if one.dtype is INT and (one.axes or not one.weak) and other.dtype is not INT:
            prefer_integers(other)
    return (relation.replace(">", "<"), b, a) if ">" in relation else (relation, a, b)


def compare_elements(relation: str, a: Value, b: Value) -> Value:
    """A comparison where a number or a mask is wanted."""
    relation, a, b = _normal(relation, a, b)
    return apply(ops.COMPARISONS[relation], *promote(a, b))


def compare(context: Context, relation: str, a: Value, b: Value) -> Node:
    """A comparison as a formula, which is about every element."""
    relation, a, b = _normal(relation, a, b)
    if relation == "!=":
        return ops.not_(compare(context, "=", a, b))
    return ops.and_(*(closed(context, part) for part in _conjuncts(context, relation, a, b)))


def compare_each(context: Context, relation: str, a: Value, b: Value) -> Truths:
    """A comparison as one formula for each element."""
    relation, a, b = _normal(relation, a, b)
    if relation == "!=":
        return joined(ops.not_, [compare_each(context, "=", a, b)])
    return joined(ops.and_, _conjuncts(context, relation, a, b))


def as_truths(context: Context, value: Value) -> Truths:
    if value.dtype is not BOOL and value.kind != "prob":
        raise Fault(
            f"expected a formula, but this is a term of type {describe(value)}",
            "compare it with something, as in `... > 0`",
        )
    op = ops.holds if value.dtype is BOOL else ops.likely
    return _atom(value.shape, lambda rank: op(laid_out(context, value, rank)), value)


def _conjuncts(context: Context, relation: str, a: Value, b: Value) -> list[Truths]:
    if relation == "=" and (a.scores or b.scores):
        return _has_class(context, a, b)
    a, b = promote(a, b)

    def at_rank(rank: int) -> Node:
        return ops.compare(*(laid_out(context, side, rank) for side in (a, b)), relation=relation)

    return [_atom(broadcast(a.shape, b.shape), at_rank, a, b)]


def _has_class(context: Context, a: Value, b: Value) -> list[Truths]:
    if not a.scores or (b.scores and is_searched(b) and not is_searched(a)):
        a, b = b, a
    assert a.scores
    label = as_integer(unmasked(b, "a class"), "a class")
    if b.scores:
        # The right side names the class, so the loss pulls the left side toward it.
        label = replace(label, scores=None, defined=b.scores.defined)
    label = in_range(context, label, a.scores.shape[-1], from_end=False)
    shape = broadcast(a.shape, label.shape)
    column = label.moved(ops.restore_axes(label.node, [label.node.rank]))

    def wins(scores: Value) -> Truths:
        def at_rank(rank: int) -> Node:
            sides = (laid_out(context, side, rank + 1) for side in (scores, column))
            return ops.is_class(*sides, kind=scores.kind)

        return _atom(shape, at_rank, scores, label)

    if b.scores and b.scores.shape[-1] != a.scores.shape[-1]:
        raise Fault(f"one side has {a.scores.shape[-1]} classes, the other {b.scores.shape[-1]}")
    return [wins(a.scores), wins(b.scores)] if b.scores else [wins(a.scores)]


def _atom(shape: Shape, at_rank: Callable[[int], Node], *sides: Value) -> Truths:
    span = at_rank(len(shape)).span

    def placed(rank: int) -> Node:
        with located(span):
            return at_rank(rank)

    return Truths(shape, cache(placed), sides)
