"""The smallest formulas: comparisons, classes, and terms that are used as formulas."""

from dataclasses import replace

from dl2c.diagnostics import Fault
from dl2c.frontend.context import Context, as_integer, prefer_integers
from dl2c.frontend.indexing import in_range
from dl2c.frontend.values import (
    Value,
    apply,
    describe,
    is_searched,
    joint_defined,
    joint_mask,
    promote,
    unmasked,
)
from dl2c.ir import ops
from dl2c.ir.node import Node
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
    relation, a, b = _normal(relation, a, b)
    if relation == "!=":
        return ops.not_(compare(context, "=", a, b))
    if relation == "=" and (a.scores or b.scores):
        return _has_class(context, a, b)
    a, b = promote(a, b)
    shape = broadcast(a.shape, b.shape)
    sides = (_laid_out(context, side, shape) for side in (a, b))
    return _every_element(context, ops.compare(*sides, relation=relation), shape, a, b)


def as_formula(context: Context, value: Value) -> Node:
    if value.dtype is not BOOL and value.kind != "prob":
        raise Fault(
            f"expected a formula, but this is a term of type {describe(value)}",
            "compare it with something, as in `... > 0`",
        )
    op = ops.holds if value.dtype is BOOL else ops.likely
    return _every_element(context, op(_laid_out(context, value, value.shape)), value.shape, value)


def _has_class(context: Context, a: Value, b: Value) -> Node:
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

    def wins(scores: Value) -> Node:
        sides = (_laid_out(context, side, (*shape, 1)) for side in (scores, column))
        atom = ops.is_class(*sides, kind=scores.kind)
        return _every_element(context, atom, shape, scores, label)

    if b.scores and b.scores.shape[-1] != a.scores.shape[-1]:
        raise Fault(f"one side has {a.scores.shape[-1]} classes, the other {b.scores.shape[-1]}")
    return ops.and_(wins(a.scores), wins(b.scores)) if b.scores else wins(a.scores)


def _laid_out(context: Context, value: Value, shape: Shape) -> Node:
    return ops.to_rank(value.at(context.axes, len(shape)), len(context.axes) + len(shape))


def _every_element(context: Context, atom: Node, shape: Shape, *sides: Value) -> Node:
    mask = joint_mask(sides) if shape and all(side.rank <= len(shape) for side in sides) else None
    if shape:
        guard = [_laid_out(context, mask, shape)] if mask else []
        atom = ops.all_(atom, *guard, over=shape)
    defined = joint_defined(sides)
    return ops.known(atom, _laid_out(context, defined, ())) if defined else atom
