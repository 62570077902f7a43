"""`find` and `eval`. To find a point is to refute "no point satisfies the formula"."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lark import Tree

from dl2c.diagnostics import Fault
from dl2c.frontend.binders import searched
from dl2c.frontend.connectives import formula
from dl2c.frontend.context import Context
from dl2c.frontend.expressions import term
from dl2c.frontend.parser import number, span_of
from dl2c.frontend.values import as_number, unmasked
from dl2c.frontend.visiting import visiting
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.types import ANY, BOOL


class Question(NamedTuple):
    """The parts of a query besides its formula."""

    names: tuple[str, ...]
    unknowns: tuple[Node, ...]
    starts: tuple[Node, ...]
    returned: tuple[Node, ...]


def lower_query(context: Context, statement: Any) -> tuple[Node, Question]:
    """The formula to satisfy, and the rest of the statement."""
    if statement.data == "eval":
        always = ops.holds(ops.constant(True, BOOL))
        return always, Question((), (), (), _returned(context, statement.children))
    unknowns, condition, starts, returns = statement.children
    variables, bounds, written = [], [], []
    for binder in unknowns.children:
        name, variable = searched(context, binder)
        if name in context.statement.unknowns:
            raise Fault(f"`{name}` is declared twice", span=span_of(binder))
        context.statement.unknowns[name] = variable.value
        variables.append(variable.node)
        if variable.assumed:
            bounds.append(ops.and_(*variable.assumed))
            written.append(binder)
    body = ops.and_(*bounds, formula(context, condition))
    if bounds:
        context.statement.listed[body] = [*written, condition]
    for node in graph.walk([body]):
        if node.op in (ops.forall, ops.exists, ops.top):
            hint = "list every searched variable after `find`"
            raise Fault("a query takes only plain, finite quantifiers", hint, node.span)
    given = tuple(_start(context, tree) for tree in starts.children) if starts else ()
    values = tuple(value.node for value in context.statement.unknowns.values())
    returned = _returned(context, returns.children) if returns else values
    return body, Question(tuple(context.statement.unknowns), tuple(variables), given, returned)


def _start(context: Context, tree: Tree) -> Node:
    if tree.data != "comparison" or tree.children[1:-1] != ["="]:
        raise Fault("a start has the form `variable = term`", span=span_of(tree))
    return formula(context, tree)


def _returned(context: Context, trees: list[Tree]) -> tuple[Node, ...]:
    nodes = []
    for tree in trees:
        with visiting(context, tree):
            value = unmasked(term(context, tree), "returned")
            nodes.append((as_number(value) if value.dtype is ANY else value).node)
    return tuple(nodes)


class Outline(NamedTuple):
    """What can be read off a query before anything is bound."""

    shapes: dict[str, tuple[int, ...]]  # of each variable and declaration, where all are numbers
    in_bytes: frozenset[str]  # the unknowns with two axes or more that have 255 as an upper bound


def outline(statements: list[Any]) -> Outline:
    unknowns = {
        str(tree.children[1])
        for statement in statements
        if statement.data == "find"
        for tree in statement.children[0].find_data("searched")
        if len(tree.children[2].children) > 1
    }
    in_bytes = {
        str(name)
        for statement in statements
        for tree in statement.iter_subtrees()
        for name, end in _upper_bounds(tree)
        if name in unknowns and end.data == "number" and number(end.children[0]) == 255
    }
    shapes = {
        str(name): tuple(int(size.children[0]) for size in sizes.children)
        for name, sizes in _shaped_names(statements)
        if sizes and all(x.data == "number" and x.children[0].isdigit() for x in sizes.children)
    }
    return Outline(shapes, frozenset(in_bytes))


def _upper_bounds(tree: Any) -> Iterator[tuple[str | None, Any]]:
    """Each name that this interval or comparison bounds from above, with the bound."""
    if tree.data in ("interval", "searched") and (bound := tree.children[-1]):
        name = tree.children[1] if tree.data == "searched" else _picked_from(tree.children[0])
        if bound.data == "list":
            yield from ((name, end) for end in bound.children[1:])
    elif tree.data == "comparison":
        items = tree.children
        for left, relation, right in zip(items[::2], items[1::2], items[2::2], strict=False):
            if relation in ("<", "<=", "≤"):
                yield _picked_from(left), right
            elif relation in (">", ">=", "≥"):
                yield _picked_from(right), left


def _picked_from(term: Any) -> str | None:
    while term.data == "index":
        term = term.children[0]
    return term.children[0] if term.data == "name" else None


def _shaped_names(statements: list[Any]) -> Iterator[tuple[str, Any]]:
    for statement in statements:
        head, *rest = statement.children
        if statement.data == "find":
            yield from (x.children[1:3] for x in head.children if x.data == "searched")
        elif statement.data in ("input", "param") and rest[0]:
            names = head.children if statement.data == "input" else [head]
            yield from ((name, rest[0].children[1]) for name in names)
