"""Lowers formulas: as one truth, or element by element inside `all`, `any` and `count`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

from lark import Tree

from dl2c.diagnostics import Fault
from dl2c.frontend import arguments, atoms, binders, counting, expressions
from dl2c.frontend.builtins import BUILTINS, chosen_axes
from dl2c.frontend.context import Context
from dl2c.frontend.inlining import called_builtin, inline
from dl2c.frontend.readings import is_bound
from dl2c.frontend.tensor_formulas import (
    Layout,
    TensorFormula,
    as_term,
    atom,
    closed,
    joined,
    reduced,
    self_contained,
    stand_in,
)
from dl2c.frontend.values import Axis, Value, apply, joint_defined
from dl2c.frontend.visiting import each, visiting
from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.types import broadcast
from dl2c.recursion import recursive

_QUANTIFIERS = {"all": ops.all_, "any": ops.any_}


def _xor(a: Node, b: Node) -> Node:
    # `not (a <-> b)` would have no gradient under a t-norm where both are equally likely.
    return ops.and_(ops.or_(a, b), ops.or_(ops.not_(a), ops.not_(b)))


_CONNECTIVES: dict[str, Callable[..., Node]] = {
    "formula": ops.and_,
    "conjunction": ops.and_,
    "disjunction": ops.or_,
    "implication": lambda *parts: reduce(lambda then, given: ops.implies(given, then), parts[::-1]),
    "iff": lambda *parts: reduce(ops.iff, parts),
    "xor": lambda *parts: reduce(_xor, parts),
    "not_": ops.not_,
}
_WORDS = {"disjunction": "or", "implication": "->", "iff": "<->", "xor": "xor"}


@recursive
def formula(context: Context, tree: Tree) -> Node:
    """Lowers `tree` as a formula, with one axis for each quantifier around it."""
    with visiting(context, tree):
        if inlined := inline(context, tree, formula, is_formula=True):
            return inlined
        tree, reader = with_infix_xor(context, tree), context.statement.reader
        if tree.data in _CONNECTIVES:
            return _connected(context, tree)
        if tree.data == "comparison":
            links = chain(context, tree.children)
            parts = [_comparison(context, tree, *link) for link in links]
            return reader.note_connective(ops.and_(*parts), parts)
        if tree.data in ("interval", "not_in"):
            return _membership(context, tree)
        if tree.data == "quantifier":
            return binders.quantified(context, formula, *tree.children)
        if called_builtin(context, tree) == "class" and len(tree.children) == 3:
            # The original DL2 writes `class(v, c)`.
            scores, label = each(context, expressions.term, tree.children[1:])
            return _comparison(context, tree, "=", BUILTINS["class"](scores), label)
        elements = _whole_call(context, tree)
        return reader.note_atom(closed(context, elements), elements.shape, are_labels=True)


@recursive
def elementwise(context: Context, tree: Tree) -> TensorFormula:
    """Lowers `tree` as one formula for each element."""
    with visiting(context, tree):
        if inlined := inline(context, tree, elementwise, is_formula=True):
            return inlined
        tree = with_infix_xor(context, tree)
        if tree.data in _CONNECTIVES:
            inner = context if tree.data == "formula" else replace(context, conditional=True)
            parts = [self_contained(context, x) for x in each(inner, elementwise, tree.children)]
            return joined(_CONNECTIVES[tree.data], parts)
        if tree.data == "comparison":
            links = chain(context, tree.children)
            return joined(ops.and_, [atoms.compare_each(context, *link) for link in links])
        if tree.data in ("interval", "not_in"):
            value = expressions.term(context, tree.children[0])
            inside = binders.collection(context, value, tree.children[1]).elements(context, value)
            return inside if tree.data == "interval" else joined(ops.not_, [inside])
        if tree.data == "quantifier" or (
            called_builtin(context, tree) == "class" and len(tree.children) == 3
        ):
            return _same_for_each(context, tree)
        return _whole_call(context, tree)


def logic_term(context: Context, tree: Tree) -> Value:
    """Lowers a call of `all`, `any` or `count`, where a number or a mask is wanted."""
    if called_builtin(context, tree) == "count":
        return counting.count(context, *_reduction_arguments(context, tree))
    elements = _whole_call(context, tree)
    flags = as_term(context, ops.crisp(elements.node), elements.shape)
    defined = joint_defined(elements.sides)
    return apply(lambda flag, _: flag, flags, stand_in((), defined)) if defined else flags


def with_infix_xor(context: Context, tree: Tree) -> Tree:
    """Returns `xor(a, b)` as `a xor b`, and any other tree as it is."""
    if called_builtin(context, tree) != "xor":
        return tree
    if len(tree.children) != 3:
        raise Fault("`xor` takes two formulas", "for one of several, write `count([a, b, c]) = 1`")
    return Tree("xor", tree.children[1:], tree.meta)


def chain(context: Context, children: Sequence[Any]) -> list[tuple[str, Value, Value]]:
    """Returns the relation and the two sides of each link of `a < b <= c`."""
    values = expressions.compared(context, children[::2])
    if any(value.is_set and value.rank for value in values):
        raise Fault("a set cannot be compared", "write `t in {a, b}` or `t not in {a, b}`")
    sides = pairwise(values)
    return [(str(relation), *pair) for relation, pair in zip(children[1::2], sides, strict=True)]


def _connected(context: Context, tree: Tree) -> Node:
    reader, is_comma = context.statement.reader, tree.data == "formula"
    parts = each(
        context if is_comma else replace(context, conditional=True), formula, tree.children
    )
    if tree.data == "not_":
        reader.check_negation(parts[0], tree)
    elif tree.data in _WORDS:
        reader.check_connective(_WORDS[tree.data], parts, tree)
    node = _CONNECTIVES[tree.data](*parts)
    if is_comma:
        context.statement.listed[node] = list(tree.children)
    return reader.note_connective(node, parts)


def _comparison(context: Context, tree: Tree, relation: str, a: Value, b: Value) -> Node:
    node, shape = atoms.compare(context, relation, a, b), broadcast(a.shape, b.shape)
    if relation in ("!=", "≠"):
        context.statement.reader.check_inequality(a, b, shape, tree)
    if not shape or is_bound(a, b):
        return node
    return context.statement.reader.note_atom(node, shape, bool(a.scores or b.scores))


def _membership(context: Context, tree: Tree) -> Node:
    value, reader = expressions.term(context, tree.children[0]), context.statement.reader
    collection = binders.collection(context, value, tree.children[1])
    node = collection.formula(context, value)
    if tree.data == "not_in":
        reader.check_negation(reader.note_atom(node, value.shape, are_labels=True), tree)
        return ops.not_(node)
    sides = [value, *collection.ends]
    if not is_bound(*sides):
        reader.note_atom(node, broadcast(*(side.shape for side in sides)), bool(value.scores))
    return node


def _whole_call(context: Context, tree: Tree) -> TensorFormula:
    """Lowers a call of `all` or `any`, or else a term that is used as a formula."""
    name = called_builtin(context, tree)
    if name not in _QUANTIFIERS:
        return atoms.as_formula(context, expressions.term(context, tree))
    elements, axes = _reduction_arguments(context, tree)
    return reduced(context, elements, _QUANTIFIERS[name], axes)


def _reduction_arguments(context: Context, call: Tree) -> tuple[TensorFormula, list[int] | None]:
    """Returns the formula and the axes in a call of `all`, `any` or `count`."""
    name, (given, axis) = called_builtin(context, call), arguments.without_axis(call.children[1:])
    if len(given) == 2 and not axis and given[1].data in ("number", "negative"):
        axis = given.pop()
    if len(given) != 1:
        raise Fault(
            f"`{name}` takes one formula, and may take an axis",
            f"write `{name}(x > 0, axis=0)`, or list several, as in `{name}([a > 0, b > 0])`",
        )
    (tree,) = given
    elements = _listed(context, tree) if tree.data == "list" else elementwise(context, tree)
    whole = replace(stand_in(elements.shape, None), mask=elements.mask)
    return elements, chosen_axes(whole, expressions.term(context, axis) if axis else None)


def _listed(context: Context, tree: Tree) -> TensorFormula:
    """Lowers `[A, B, ...]`, as a formula with one more axis at the front."""
    inner = replace(context, conditional=True)
    with visiting(context, tree):
        parts = [self_contained(context, x) for x in each(inner, elementwise, tree.children)]
        return counting.stacked(context, parts)


def _same_for_each(context: Context, tree: Tree) -> TensorFormula:
    """Lowers a formula that has one truth value, whatever the elements around it."""

    def build(layout: Layout) -> Node:
        spare = (Axis(1, len(context.axes) + place) for place in range(len(layout)))
        return formula(replace(context, axes=(*context.axes, *spare)), tree)

    return atom((), build)
