"""Lowers `find` and `eval`. To find a point is to refute "no point satisfies the formula"."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lark import Tree

from dl2c.diagnostics import Fault
from dl2c.frontend.binders import names_of, searched
from dl2c.frontend.connectives import formula
from dl2c.frontend.context import Context
from dl2c.frontend.expressions import term
from dl2c.frontend.parser import number, span_of
from dl2c.frontend.values import as_number, unmasked
from dl2c.frontend.visiting import visiting
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.types import ANY, BOOL, TRUTH


class Question(NamedTuple):
    """The parts of a query besides its formula."""

    names: tuple[str, ...]
    unknowns: tuple[Node, ...]  # in their declared types
    starts: tuple[Node, ...]
    returned: tuple[Node, ...]


def lower_query(context: Context, statement: Any) -> tuple[Node, list[Node], Question]:
    """Returns the formula to satisfy, its searched variables, and the rest of the statement."""
    if statement.data == "eval":
        always = ops.holds(ops.constant(True, BOOL))
        return always, [], Question((), (), (), _returned(context, statement.children))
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
    body, inner = _without_existentials(context, body)
    variables += inner
    if not variables:
        hint = "list it, as in `find z[3] where ...`, or deny a `forall`, as in `where not robust`"
        raise Fault("this query has no variable to find", hint, span_of(statement))
    names = [variable["key"].removesuffix("*") for variable in variables]
    context.statement.unknowns |= {name: context.statement.searched[name] for name in names}
    given = tuple(_start(context, tree) for tree in starts.children) if starts else ()
    values = tuple(value.node for value in context.statement.unknowns.values())
    returned = _returned(context, returns.children) if returns else values
    return body, variables, Question(tuple(context.statement.unknowns), values, given, returned)


def _without_existentials(context: Context, body: Node) -> tuple[Node, list[Node]]:
    """Strips `exists z` and `not forall z`. Returns the rest, and their variables.

    Those variables become unknowns of the query.
    """
    nodes = graph.walk([body])
    signs = defaultdict[Node, set[bool]](set, {body: {True}})  # asserted, denied, or both
    for node in reversed(nodes):
        for place, arg in enumerate(node.args):
            flips = node.op is ops.not_ or (node.op is ops.implies and place == 0)
            is_both = node.op in (ops.iff, ops.crisp) or node.dtype is not TRUTH
            signs[arg] |= {True, False} if is_both else {x != flips for x in signs[node]}
        if node.op is ops.top:
            raise Fault("a query cannot use `forall top`", "use a plain `forall`", node.span)
        if node.op in (ops.forall, ops.exists) and signs[node] != {node.op is ops.exists}:
            raise Fault(
                "a query finds points, so it cannot show that something holds at every point",
                "a searched variable may stand after `find`, `exists` or `not forall`",
                node.span,
            )
    inner = [x for node in nodes if node.op in (ops.forall, ops.exists) for x in node.args[1:]]
    if inner:
        listed = context.statement.listed
        body, *commas = graph.rewrite(
            [body, *listed], lambda x: x.args[0] if x.op in (ops.forall, ops.exists) else None
        )
        context.statement.listed = dict(zip(commas, listed.values(), strict=True))
    return body, inner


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
    """Reads the outline of a query from its parse trees."""
    found = [statement for statement in statements if statement.data == "find"]
    used = {use.children[0] for statement in found for use in statement.find_data("name")}
    found += [x for x in statements if x.data == "constraint" and x.children[0] in used]
    binders = [tree for statement in found for tree in statement.iter_subtrees()]
    copies = {
        str(tree.children[0]): _picked_from(tree.children[1])
        for tree in binders
        if tree.data == "searched_like"
    }
    unknowns = copies.keys() | {
        str(tree.children[1])
        for tree in binders
        if tree.data == "searched" and len(tree.children[2].children) > 1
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
    shapes |= {name: shapes[source] for name, source in copies.items() if source in shapes}
    return Outline(shapes, frozenset(in_bytes))


def _upper_bounds(tree: Any) -> Iterator[tuple[str | None, Any]]:
    """Yields each name that this interval or comparison bounds from above, with the bound."""
    if tree.data in ("interval", "searched", "searched_like") and (bound := tree.children[-1]):
        name = _picked_from(tree.children[0]) if tree.data == "interval" else names_of(tree)[0]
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
