"""Moves searched variables into the rule's header, with the domains that their bodies give.

In `forall z: A and B -> C`, a counterexample must satisfy A and B. Each such assumption that
is an equality, a box or a ball leaves the formula and restricts the search instead.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from dl2c.diagnostics import Fault
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node, located
from dl2c.ir.rule import Ball, Definition, Rule, Search, Variable
from dl2c.ir.sizes import Shape
from dl2c.ir.types import BOOL, REAL, Type
from dl2c.passes import bounds
from dl2c.passes.bounds import Interval
from dl2c.passes.nnf import negations


def extract_domains(rule: Rule) -> Rule:
    _check_universal(rule.body)
    searches, replacements = [], {}
    for quantifier in _outermost_searches(rule.body):
        variables: list[Variable] = []
        definitions: list[Definition] = []
        with located(quantifier.span):
            goal = replacements[quantifier] = _extract(quantifier, variables, definitions)
        searches.append(Search(tuple(variables), tuple(definitions), goal))
    (body,) = graph.substitute([rule.body], replacements)
    return replace(rule, body=body, searches=tuple(searches))


def _check_universal(body: Node) -> None:
    for node in graph.walk([body]):
        if node.op is ops.exists:
            raise Fault(
                "once negations are pushed inward, this asks that a point exists; "
                "a search can only look for a counterexample to `forall`",
                "keep a searched `forall` out of `not`, `<->` and the left side of `->`; "
                "for a witness, state the opposite and read `witness` where it is violated",
                node.span,
            )
        if node.op is ops.crisp and (inside := _outermost_searches(node)):
            raise Fault(
                "a searched `forall` cannot be used as a number, a mask or a guard",
                "join it to the rest of the rule with `and`, `or` or `->`",
                inside[0].span,
            )


def _outermost_searches(root: Node) -> list[Node]:
    return [n for n in graph.walk([root], lambda n: n.op is ops.forall) if n.op is ops.forall]


def _extract(quantifier: Node, variables: list[Variable], definitions: list[Definition]) -> Node:
    """The formula that remains. Appends the header's entries to the two lists."""
    own, parts = _alternatives(quantifier)
    own, parts = _substitute_equalities(own, parts, definitions)
    found = {node: Variable(node["key"].removesuffix("*"), node) for node in own}
    remaining = list(parts)
    for members, bound in _paired(list(_bounds(parts, own))):
        if narrower := _restricted(found[bound.variable], bound):
            found[bound.variable] = narrower
            remaining = [part for part in remaining if part not in members]
    variables += found.values()

    rest = ops.or_(*remaining) if remaining else ops.holds(ops.constant(False, BOOL))
    nested = {inner: _extract(inner, variables, definitions) for inner in _outermost_searches(rest)}
    (rest,) = graph.substitute([rest], nested)
    flags = [
        ops.local(key=variable.inhabited_key, type=Type(BOOL, (), True))
        for variable in found.values()
        if variable.domain
    ]
    return ops.all_(rest, reduce(ops.both, flags), over=()) if flags else rest


def _alternatives(quantifier: Node) -> tuple[list[Node], list[Node]]:
    """The variables and the disjuncts of a body, with directly nested searches merged in."""
    nodes = graph.walk([quantifier], lambda node: node.op not in (ops.or_, ops.forall))
    quantifiers = [node for node in reversed(nodes) if node.op is ops.forall]
    variables = [variable for node in quantifiers for variable in node.args[1:]]
    return variables, [n for n in nodes if n.op not in (ops.or_, ops.forall, ops.variable)]


def _substitute_equalities(
    variables: list[Node], parts: list[Node], definitions: list[Definition]
) -> tuple[list[Node], list[Node]]:
    for variable in reversed(variables):
        for part in parts:
            if value := _defining_term(part, variable):
                others = [other for other in parts if other is not part]
                known = [definition.value for definition in definitions]
                new = graph.substitute([*others, *known], {variable: value})
                parts, known = new[: len(others)], new[len(others) :]
                definitions[:] = [
                    Definition(d.name, v) for d, v in zip(definitions, known, strict=True)
                ]
                definitions.append(Definition(variable["key"].removesuffix("*"), value))
                variables = [other for other in variables if other is not variable]
                break
    return variables, parts


def _defining_term(part: Node, variable: Node) -> Node | None:
    """The term t, if `part` is the disjunct `variable != t`."""
    atom = part.args[0] if part.op is ops.any_ and len(part.args) == 1 else part
    if atom.op is not ops.compare or atom["relation"] != "!=" or atom.shape != variable.shape:
        return None
    for side, term in (atom.args, atom.args[::-1]):
        if side is variable and variable not in graph.walk([term]):
            return ops.broadcast_to(term, variable.shape, batched=True)
    return None


@dataclass(frozen=True)
class _Comparison:
    """`low <= term <= high` at every index of `shape` that the guards admit."""

    term: Node
    low: Node | None
    high: Node | None
    strict: bool
    shape: Shape = ()
    admitted: tuple[Node, ...] = ()
    defined: tuple[Node, ...] = ()


@dataclass(frozen=True)
class _Bound:
    variable: Node
    moving: set[Node]
    comparisons: list[_Comparison]


def _bounds(parts: list[Node], variables: list[Node]) -> Iterator[tuple[Node, _Bound]]:
    """Each disjunct whose negation is a set of comparisons on one variable."""
    assumptions = negations(parts)
    moving = {v: graph.dependents(assumptions, lambda n, v=v: n is v) for v in variables}  # type: ignore[misc]
    for part, assumption in zip(parts, assumptions, strict=True):
        # A bound that relates two variables restricts the later one.
        variable = next((v for v in reversed(variables) if assumption in moving[v]), None)
        if variable and (comparisons := _comparisons(assumption, moving[variable])):
            yield part, _Bound(variable, moving[variable], comparisons)


def _comparisons(assumption: Node, moving: set[Node]) -> list[_Comparison] | None:
    found: list[_Comparison] = []
    pending = [(assumption, _Comparison(assumption, None, None, False))]
    while pending:
        node, around = pending.pop()
        if len(found) > 1000:
            return None
        if node.op is ops.and_:
            pending += [(arg, around) for arg in reversed(node.args)]
        elif node.op in (ops.all_, ops.known) and moving.isdisjoint(node.args[1:]):
            if node.op is ops.known:
                around = replace(around, defined=around.defined + node.args[1:])
            else:
                shape, admitted = around.shape + node["over"], around.admitted + node.args[1:]
                around = replace(around, shape=shape, admitted=admitted)
            pending.append((node.args[0], around))
        elif node.op is ops.compare and node["relation"] != "!=" and node.args[0].dtype is REAL:
            a, b = node.args
            if (a in moving) == (b in moving):
                return None
            term, low, high = (a, None, b) if a in moving else (b, a, None)
            if node["relation"] == "=":
                low = high = low or high
            strict = node["relation"] == "<"
            found.append(replace(around, term=term, low=low, high=high, strict=strict))
        else:
            return None
    return found


def _paired(found: list[tuple[Node, _Bound]]) -> Iterator[tuple[list[Node], _Bound]]:
    """Rejoins the halves of `t in [low, high]`, since only a whole interval can lack a float."""
    while found:
        (part, bound), found = found[0], found[1:]
        if found and len(bound.comparisons) == len(found[0][1].comparisons) == 1:
            (first,), (second,) = bound.comparisons, found[0][1].comparisons
            halves = not (first.high or second.low or first.strict or second.strict)
            plain = not (first.admitted or first.defined or second.admitted or second.defined)
            if halves and plain and first.shape == second.shape and first.term is second.term:
                whole = replace(first, high=second.high)
                yield [part, found[0][0]], replace(bound, comparisons=[whole])
                found = found[1:]
                continue
        yield [part], bound


def _restricted(variable: Variable, bound: _Bound) -> Variable | None:
    for comparison in bound.comparisons:
        if not variable.ball and (ball := _ball(comparison, variable.node, bound.moving)):
            variable = replace(variable, ball=ball)
            continue
        box = bounds.solve(comparison.term, _interval(comparison), bound.moving)
        if box is None:
            return None
        lows = [low for low in (variable.lower, box.low) if low]
        highs = [high for high in (variable.upper, box.high) if high]
        variable = replace(
            variable,
            lower=reduce(ops.maximum, lows) if lows else None,
            upper=reduce(ops.minimum, highs) if highs else None,
        )
    return variable


def _interval(comparison: _Comparison) -> Interval:
    shape = comparison.shape

    def spread(flag: Node) -> Node:
        return ops.restore_axes(flag, range(flag.rank, len(shape)))

    def guard(high: Node) -> Node:
        for flag in comparison.defined:
            high = ops.where(spread(flag), high, math.nan)
        for flag in comparison.admitted:
            high = ops.where(spread(flag), high, math.inf)
        repeated = ops.to_rank(comparison.term, len(shape)).shape != shape
        maybe_empty = not sizes.at_most(1, sizes.count(shape))
        return ops.broadcast_to(high, shape) if repeated and maybe_empty else high

    return bounds.stated(comparison.low, comparison.high, comparison.strict).map(guard)


def _ball(comparison: _Comparison, variable: Node, moving: set[Node]) -> Ball | None:
    norm, radius = comparison.term, comparison.high
    if comparison.low or not radius or comparison.shape or comparison.defined:
        return None
    order = {ops.norm1: 1, ops.norm2: 2}.get(norm.op)
    offset = norm.args[0] if norm.args else norm
    if norm.op is ops.sum_ and offset.op is ops.abs_:
        order, offset = 1, offset.args[0]
    while offset.op in (ops.view, ops.reshape):
        offset = offset.args[0]
    if order is None or offset.shape != variable.shape:
        return None
    centre = ops.constant(0, REAL)
    if offset is not variable:
        fixed = [arg for arg in offset.args if arg not in moving]
        if offset.op not in (ops.add, ops.sub) or variable not in offset.args or not fixed:
            return None
        centre = fixed[0] if offset.op is ops.sub else ops.neg(fixed[0])
    inside = bounds.stated(None, radius, comparison.strict).high
    assert inside
    return Ball(order, centre, inside)
