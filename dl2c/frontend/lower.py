"""Lowers a whole spec, statement by statement, and collects every fault."""

import keyword
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from lark import Tree

from dl2c.diagnostics import Diagnostic, Fault, SpecError
from dl2c.frontend import arguments, hints
from dl2c.frontend.binders import names_of
from dl2c.frontend.bound_names import Bindings, NeedsBindings
from dl2c.frontend.builtins import CONSTANTS, FUNCTIONS
from dl2c.frontend.connectives import formula
from dl2c.frontend.context import Context, Definition, NeedsIntegers, Reported
from dl2c.frontend.declarations import RULES, Declarations
from dl2c.frontend.expressions import term
from dl2c.frontend.parser import logic_choice, parse, span_of
from dl2c.frontend.parts import split
from dl2c.frontend.queries import lower_query
from dl2c.frontend.query_scope import QueryScope
from dl2c.frontend.readings import Reader
from dl2c.frontend.values import as_real
from dl2c.frontend.vnnlib import is_vnnlib, lower_property
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import AugmentRule, ConstraintRule, QueryRule, Rule, Spec


def lower_spec(
    reader: Reader,
    reserved: Collection[str] = (),
    bindings: Bindings | None = None,
    dialect: str | None = None,
    only: str | None = None,
) -> Spec:
    """Checks a spec and turns its rules into IR.

    A rule cannot have a `reserved` name. With `bindings`, only the query is lowered.
    `only` names the one rule that the caller needs, so others may be left out.
    """
    source = reader.source
    if is_vnnlib(source):
        return lower_property(source, bindings, only)
    statements = parse(source)
    diagnostics: list[Diagnostic] = []
    declarations = Declarations(statements, diagnostics, reader)
    queries = [statement for statement in statements if statement.data in ("find", "eval")]
    for symbol in declarations.resolve_all():
        if isinstance(symbol, Definition) and not queries:
            diagnostics += _unknown_names(symbol, declarations)

    rules: list[Rule] = []
    names = {"query"} if queries else set()
    scope, is_late = QueryScope(declarations, statements, bindings, dialect), False
    for statement in statements:
        try:
            if any(statement is extra for extra in queries[1:]):
                raise Fault("a spec can have only one query", span=span_of(statement))
            if statement.data in ("find", "eval"):
                rule = _rule(declarations, scope.context, statement)
                assert isinstance(rule, QueryRule)
                rules.append(replace(rule, declared=tuple(scope.declared.values())))
            elif statement.data in RULES and bindings is None:
                _check_name(statement.children[0], names, reserved)
                rules.append(_rule(declarations, declarations.context, statement))
        except Fault as fault:
            diagnostics.append(fault.diagnostic)
        except NeedsBindings:
            is_late = True
        except Reported:
            pass
    if not (queries if bindings else names) and not diagnostics:
        what, example = (
            ("query", "find z[3] where z > 0")
            if bindings
            else ("constraint", "constraint c: x > 0")
        )
        diagnostics.append(
            Diagnostic(f"the spec has no {what}", None, f"add one, as in `{example}`")
        )
    if diagnostics:
        raise SpecError(source, {(d.span, d.message): d for d in diagnostics}.values())
    return Spec(source, declarations.bindings, tuple(rules), is_late)


def _check_name(name: Any, seen: set[str], reserved: Collection[str]) -> None:
    python_name = unicodedata.normalize("NFKC", str(name))
    if python_name in seen:
        raise Fault(f"there are two constraints named `{name}`", span=span_of(name))
    seen.add(python_name)
    usable = name.isidentifier() and not keyword.iskeyword(python_name) and name[:2] != "__"
    if not usable or python_name in reserved:
        raise Fault(
            f"a Python module cannot export a constraint named `{name}`",
            "choose another name, such as `rule`",
            span_of(name),
        )


def _rule(
    declarations: Declarations,
    new_context: Callable[[frozenset[str]], Context],
    statement: Any,
) -> Rule:
    """Lowers one statement, and starts again whenever a param turns out to be an integer."""
    body = statement.children[{"find": 1, "eval": 0}.get(statement.data, 2)]
    is_query = statement.data in ("find", "eval")
    integers: frozenset[str] = frozenset()
    while True:
        context = new_context(integers)
        try:
            root, variables, query = (
                lower_query(context, statement) if is_query else (formula(context, body), [], None)
            )
            break
        except NeedsIntegers as needed:
            integers |= needed.names
    _check_searched_sizes(root, declarations)

    text = declarations.reader.text
    listed = {node: list(map(text, trees)) for node, trees in context.statement.listed.items()}
    parts = split(root, text(body), listed)
    common: dict[str, Any] = {
        "integer_params": integers,
        "least_sizes": tuple(context.statement.least_sizes.items()),
        "index_inputs": tuple(context.statement.index_inputs),
    }
    if query:
        return QueryRule(
            name="query",
            span=span_of(statement),
            body=ops.forall(ops.not_(root), *variables),
            parts=tuple(replace(part, fires=part.holds) for part in parts),
            **query._asdict(),
            **common,
        )
    name, setting, _ = statement.children
    common |= {"name": unicodedata.normalize("NFKC", str(name)), "span": span_of(name)}
    if statement.data == "augment":
        return AugmentRule(body=root, strength=_strength(context, setting, root), **common)
    common["kinds"] = {name: own.kind for name, own in declarations.bindings.items()}
    return ConstraintRule(body=root, parts=parts, logic=setting and logic_choice(setting), **common)


def _strength(context: Context, tree: Tree, root: Node) -> Node:
    for node in graph.walk([root]):
        if node.op in (ops.variable, ops.top):
            raise Fault("an `augment` takes only plain, finite quantifiers", span=node.span)
        if node.op is ops.pullback:
            raise Fault("an `augment` cannot take `grad` through a model", span=node.span)
    value = term(context, tree)
    if value.rank or value.node.batched:
        raise Fault("a strength must be a number or a scalar param", span=span_of(tree))
    return as_real(value).node


def _check_searched_sizes(root: Node, declarations: Declarations) -> None:
    given = sizes.names(
        size
        for declaration in declarations.bindings.values()
        if declaration.role != "model"
        for size in declaration.type.shape
    )
    for node in graph.walk([root]):
        if node.op is ops.variable and (unknown := sizes.names(node.shape) - given):
            raise Fault(
                f"size `{min(unknown)}` is known only after a model has run",
                "a searched variable takes its sizes from inputs and params",
                node.span,
            )


def _unknown_names(definition: Definition, declarations: Declarations) -> list[Diagnostic]:
    """Reports the unknown names in a definition, even one that is never used."""
    body: Tree = definition.body
    bound = {
        name
        for binders in body.find_data("binders")
        for binder in binders.children
        for name in names_of(binder)
    }
    known = {
        *definition.parameters,
        *bound,
        *declarations.names(),
        *declarations.choices,
        *declarations.constraints,
    }
    given = (argument for call in body.find_data("call") for argument in call.children[1:])
    keywords = {found[0] for found in map(arguments.keyword, given) if found}
    return [
        Diagnostic(
            f"unknown name `{name}`",
            span_of(tree),
            hints.for_name(name, known, FUNCTIONS) or "declare it as a `model`, `input` or `param`",
        )
        for tree in body.find_data("name")
        if (name := str(tree.children[0]))
        not in {*known, *keywords, *FUNCTIONS, *CONSTANTS, "range", "None"}
    ]
