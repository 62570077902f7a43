"""Lowers a formula where a number or a mask is wanted. It then acts element by element."""

from collections.abc import Callable
from functools import reduce

from lark import Tree

from dl2c.diagnostics import Fault
from dl2c.frontend import atoms, binders, connectives
from dl2c.frontend.context import Context
from dl2c.frontend.expressions import term
from dl2c.frontend.tensor_formulas import as_term
from dl2c.frontend.values import Value, apply
from dl2c.frontend.visiting import each, visiting
from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL


def formula_as_term(context: Context, tree: Tree) -> Value:
    tree = connectives.with_infix_xor(context, tree)
    if tree.data == "call":
        return connectives.logic_term(context, tree)
    return _FORMULAS[tree.data](context, *tree.children)


def _flag(context: Context, tree: Tree) -> Value:
    value = term(context, tree)
    if value.dtype is BOOL:
        return value
    with visiting(context, tree):
        return apply(lambda p: ops.lt(0.5, p), atoms.as_probability(value))


def _commas(context: Context, *trees: Tree) -> Value:
    if all(tree.data == "number" for tree in trees):
        raise Fault("round brackets make no tuple", "write a row as `[0, 1]`, or a set as `{0, 1}`")
    return _connective(ops.both)(context, *trees)


def _connective(join: Callable[[Node, Node], Node], order: int = 1) -> Callable[..., Value]:
    return lambda context, *trees: reduce(
        lambda a, b: apply(join, a, b), each(context, _flag, trees)[::order]
    )


def _masks(chain: list[tuple[str, Value, Value]]) -> Value:
    links = [atoms.compare_elements(*link) for link in chain]
    return reduce(lambda a, b: apply(ops.both, a, b), links)


def _member_mask(context: Context, inside: Tree, collection: Tree) -> Value:
    value = term(context, inside)
    return binders.collection(context, value, collection).mask(context, value)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "formula": _commas,
    "conjunction": _connective(ops.both),
    "disjunction": _connective(ops.either),
    "implication": _connective(lambda then, given: ops.either(ops.invert(given), then), order=-1),
    "iff": _connective(ops.eq),
    "xor": _connective(ops.ne),
    "not_": lambda context, tree: apply(ops.invert, _flag(context, tree)),
    "comparison": lambda context, *children: _masks(connectives.chain(context, children)),
    "interval": _member_mask,
    "not_in": lambda context, *trees: apply(ops.invert, _member_mask(context, *trees)),
    "quantifier": lambda context, *children: as_term(
        context, ops.crisp(binders.quantified(context, connectives.formula, *children))
    ),
}
