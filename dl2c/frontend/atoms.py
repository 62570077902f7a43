"""Lowers the smallest formulas: comparisons, classes, and terms that are used as formulas."""

from dataclasses import replace

from dl2c.diagnostics import Fault
from dl2c.frontend.builtins import probabilities
from dl2c.frontend.context import Context, as_integer, prefer_integers
from dl2c.frontend.indexing import clipped, in_range, index
from dl2c.frontend.tensor_formulas import (
    Layout,
    TensorFormula,
    atom,
    closed,
    joined,
    laid_out,
    stand_in,
)
from dl2c.frontend.values import (
    Value,
    apply,
    as_number,
    describe,
    fill_masked,
    is_searched,
    joint_defined,
    joint_mask,
    literal,
    promote,
)
from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL, INT, REAL, broadcast

_SPELLINGS = {"==": "=", "≤": "<=", "≥": ">=", "≠": "!="}


def _normal(relation: str, a: Value, b: Value) -> tuple[str, Value, Value]:
    """Returns the comparison in its plain spelling, with `>` and `>=` turned round."""
    relation = _SPELLINGS.get(relation, relation)
    if a.categories and b.categories and a.categories != b.categories:
        listed = " and ".join(f"{{{', '.join(x.categories[:8])}}}" for x in (a, b))
        raise Fault(f"these have different categories: {listed}", "list both in one order")
    for one, other in ((a, b), (b, a)):
        if one.dtype is INT and (one.axes or not one.weak) and other.dtype is not INT:
            prefer_integers(other)
    return (relation.replace(">", "<"), b, a) if ">" in relation else (relation, a, b)


def compare_elements(relation: str, a: Value, b: Value) -> Value:
    """Lowers a comparison where a number or a mask is wanted."""
    relation, a, b = _normal(relation, a, b)
    return apply(ops.COMPARISONS[relation], *promote(a, b))


def compare(context: Context, relation: str, a: Value, b: Value) -> Node:
    """Lowers a comparison as a formula, which is about every element."""
    relation, a, b = _normal(relation, a, b)
    if bound := _on_searched_category(context, relation, a, b):
        return closed(context, bound)
    if relation == "!=":
        return ops.not_(compare(context, "=", a, b))
    return ops.and_(
        *(closed(context, part) for part in _conjuncts(context, relation, a, b, each=False))
    )


def compare_each(context: Context, relation: str, a: Value, b: Value) -> TensorFormula:
    """Lowers a comparison as one formula for each element."""
    relation, a, b = _normal(relation, a, b)
    if bound := _on_searched_category(context, relation, a, b):
        return bound
    if relation == "!=":
        return joined(ops.not_, [compare_each(context, "=", a, b)])
    return joined(ops.and_, _conjuncts(context, relation, a, b, each=True))


def as_formula(context: Context, value: Value) -> TensorFormula:
    """Reads a `bool` or a probability as one formula for each element."""
    op, value = (ops.holds, value) if value.dtype is BOOL else (ops.likely, as_probability(value))
    return atom(value.shape, lambda layout: op(laid_out(context, value, layout)), value)


def as_probability(value: Value) -> Value:
    """Reads a term as a probability, where a formula is wanted and the term is no `bool`."""
    if value.kind in ("prob", "multilabel"):
        return probabilities(value)
    raise Fault(
        f"expected a formula, but this is a term of type {describe(as_number(value))}",
        "compare it with something, as in `... > 0`",
    )


def _on_searched_category(
    context: Context, relation: str, a: Value, b: Value
) -> TensorFormula | None:
    """Lowers `=` or `!=` between a searched field and a category, in a form that is a region."""
    field, other = (a, b) if a.integer else (b, a)
    is_category = field.categories and (
        other.categories or other.size in range(len(field.categories))
    )
    if relation not in ("=", "!=") or not (field.integer and is_category):
        return None
    if other.rank or is_searched(other):
        return None
    if field.flags:
        flag = index(context, field.flags, [other])
        return compare_each(context, ">" if relation == "=" else "<", flag, literal(0.5, REAL))
    if relation == "=":
        return None
    below, above = (apply(op, *promote(other, literal(1, REAL))) for op in (ops.sub, ops.add))
    sides = [(field, below), (above, field)]
    return joined(ops.or_, [compare_each(context, "<=", *pair) for pair in sides])


def _conjuncts(
    context: Context, relation: str, a: Value, b: Value, each: bool
) -> list[TensorFormula]:
    if relation == "=" and (a.scores or b.scores):
        return _has_class(context, a, b, each)
    a, b = promote(a, b)

    def build(layout: Layout) -> Node:
        return ops.compare(*(laid_out(context, side, layout) for side in (a, b)), relation=relation)

    return [atom(broadcast(a.shape, b.shape), build, a, b)]


def _has_class(context: Context, a: Value, b: Value, each: bool) -> list[TensorFormula]:
    """Lowers a comparison of a class with a label.

    With `each`, a label that is out of range, as padding often is, spoils only its own place.
    """
    if not a.scores or (b.scores and is_searched(b) and not is_searched(a)):
        a, b = b, a
    assert a.scores
    mask, label = joint_mask([a, b]), as_integer(b, "a class")
    if b.scores:
        # The right side names the class, so the loss pulls the left side toward it.
        label = replace(label, scores=None, mask=None, defined=b.scores.defined)
    label, classes, is_valid = fill_masked(label, 0), a.scores.shape[-1], None
    if each:
        label, is_valid = clipped(context, label, classes, from_end=False)
    else:
        label = in_range(context, label, classes, from_end=False)
    shape = broadcast(a.shape, label.shape)
    column = label.moved(ops.restore_axes(label.node, [label.node.rank]))

    def wins(scores: Value) -> TensorFormula:
        def build(layout: Layout) -> Node:
            with_classes = (*(axis and axis - 1 for axis in layout), -1)
            sides = (laid_out(context, side, with_classes) for side in (scores, column))
            node = ops.is_class(*sides, kind=scores.kind)
            return ops.known(node, laid_out(context, is_valid, layout)) if is_valid else node

        side = stand_in(shape, joint_defined([scores, label]))
        return atom(shape, build, replace(side, mask=mask))

    if b.scores and b.scores.shape[-1] != a.scores.shape[-1]:
        raise Fault(f"one side has {a.scores.shape[-1]} classes, the other {b.scores.shape[-1]}")
    return [wins(a.scores), wins(b.scores)] if b.scores else [wins(a.scores)]
