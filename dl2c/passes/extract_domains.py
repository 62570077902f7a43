"""Moves searched variables into the rule's header, with the domains that their bodies give.

In `forall z: A and B -> C`, a counterexample must satisfy A and B. Each such assumption that
is an equality, a box or a ball leaves the formula and restricts the search instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

from dl2c.diagnostics import Fault
from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.rule import CheckedRule, Definition, Part, QueryRule, Search, Variable
from dl2c.ir.types import BOOL, Type
from dl2c.logics import Logic
from dl2c.passes import convex
from dl2c.passes.nnf import negations, nnf


@dataclass
class _Clause:
    """`forall variables: all of given -> any of concluded`."""

    variables: list[Node]
    given: list[Node]
    concluded: list[Node]


def extract_domains(rule: CheckedRule, logic: Logic) -> CheckedRule:
    _check_universal(rule.body)
    rule = replace(rule, parts=tuple(_without_search_in_antecedent(part) for part in rule.parts))
    searches, replacements = [], {}
    for quantifier in _outermost_searches(rule.body):
        variables: list[Variable] = []
        definitions: list[Definition] = []
        with located(quantifier.span):
            goal = replacements[quantifier] = _extract(
                quantifier, variables, definitions, isinstance(rule, QueryRule)
            )
        if isinstance(rule, QueryRule):
            variables = [_started(variable, rule.starts) for variable in variables]
        searches.append(Search(tuple(variables), tuple(definitions), goal))
    # Antecedents, which the parts keep whole, still name the variables that equalities fixed.
    fixed = {f"{d.name}*": d.value for search in searches for d in search.definitions}
    variables_left = [node for node in graph.walk(rule.roots) if node.op is ops.variable]
    replacements |= {node: fixed[node["key"]] for node in variables_left if node["key"] in fixed}
    rule = replace(rule, starts=()) if isinstance(rule, QueryRule) else rule
    rule = rule.transform(lambda roots: graph.substitute(roots, replacements))
    return replace(rule, searches=tuple(searches)).transform(lambda roots: nnf(roots, logic))


def _without_search_in_antecedent(part: Part) -> Part:
    """No witness can show that `exists z` holds in general, so such a rule always counts."""
    if any(node.op in (ops.forall, ops.exists) for node in graph.walk([part.fires])):
        return replace(part, fires=ops.holds(ops.constant(True, BOOL)))
    return part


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
        if node.op is ops.forall and any(x.op is ops.top for x in graph.walk([node])):
            hint = "use a plain `forall` there"
            raise Fault("`forall top` cannot stand under a searched variable", hint, node.span)
        if node.op is ops.crisp and (inside := _outermost_searches(node)):
            raise Fault(
                "a searched `forall` cannot be used as a number, a mask or a guard",
                "join it to the rest of the rule with `and`, `or` or `->`",
                inside[0].span,
            )


def _outermost_searches(root: Node) -> list[Node]:
    return [n for n in graph.walk([root], lambda n: n.op is ops.forall) if n.op is ops.forall]


def _extract(
    quantifier: Node,
    variables: list[Variable],
    definitions: list[Definition],
    is_query: bool = False,
) -> Node:
    """The formula that remains. Appends the header's entries to the two lists."""
    clause = _clause(quantifier)
    is_implication = bool(clause.given)
    _substitute_equalities(clause, definitions)
    found = {node: Variable(_name(node), node) for node in clause.variables}
    clause.given = [rest for part in clause.given for rest in _assume(part, found)]
    for part, assumption in zip(list(clause.concluded), negations(clause.concluded), strict=True):
        others = (other for other in clause.given + clause.concluded if other is not part)
        is_last = not is_query and not graph.dependents(others, found.__contains__)
        # The last word on the variables is what the loss measures, even if it is only a bound.
        if is_last and _is_worth_a_loss(assumption, is_implication):
            continue
        if not _assume(assumption, trial := dict(found), is_query):
            found = trial
            clause.concluded.remove(part)
    variables += found.values()

    false = ops.holds(ops.constant(False, BOOL))
    rest = ops.or_(*clause.concluded or [false])
    rest = ops.implies(ops.and_(*clause.given), rest) if clause.given else rest
    nested = {inner: _extract(inner, variables, definitions) for inner in _outermost_searches(rest)}
    (rest,) = graph.substitute([rest], nested)
    flags = [
        ops.local(key=variable.inhabited_key, type=Type(BOOL, (), True))
        for variable in found.values()
        if variable.lower or variable.upper or variable.ball
    ]
    return ops.all_(rest, reduce(ops.both, flags), over=()) if flags else rest


def _started(variable: Variable, starts: Sequence[Node]) -> Variable:
    """A start is an equality on some elements, so it is solved as a box of width 0."""
    pinned = Variable(variable.name, variable.node)
    for start in starts:
        present = [node for node in graph.walk([start]) if node.op is ops.variable]
        if variable.node in present or not present:
            narrower = convex.restricted(pinned, start) if len(present) == 1 else None
            if narrower is None:
                hint = "write `z = term` or `z[...] = term`, with no variable in the term"
                raise Fault("this does not give a variable a start", hint, start.span)
            pinned = narrower
    return replace(variable, start=pinned.lower)


def _name(variable: Node) -> str:
    return variable["key"].removesuffix("*")


def _clause(quantifier: Node) -> _Clause:
    """Searches that stand directly in the conclusion are merged in."""
    clause, pending, seen = _Clause([], [], []), [quantifier], set()
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op is ops.forall:
            clause.variables += node.args[1:]
            pending.append(node.args[0])
        elif node.op is ops.implies:
            clause.given += _conjuncts(node.args[0])
            pending.append(node.args[1])
        elif node.op is ops.or_ and not _is_interval(negations([node])[0]):
            pending += reversed(node.args)
        else:
            clause.concluded.append(node)
    return clause


def _conjuncts(formula: Node) -> list[Node]:
    def is_part(node: Node) -> bool:
        return node.op is not ops.and_ or _is_interval(node)

    return [node for node in graph.walk([formula], is_part) if is_part(node)]


def _is_interval(node: Node) -> bool:
    """Whether it has the form of `t in [low, high]`, whose halves are best solved together."""
    if node.op is not ops.and_ or len(node.args) != 2:
        return False
    low, high = (part.args[0] if part.op is ops.all_ else part for part in node.args)
    return low.op is high.op is ops.compare and low.args[1] is high.args[0]


def _assume(assumption: Node, found: dict[Node, Variable], is_query: bool = False) -> list[Node]:
    """Narrows a domain by what it can, and returns the rest.

    A bound that relates two variables restricts the later one.
    """
    present = set(graph.walk([assumption]))
    node = next((node for node in reversed(found) if node in present), None)
    if node and (narrower := convex.restricted(found[node], assumption)):
        found[node] = narrower
        return []
    if node and is_query and (narrower := convex.ordered(found[node], assumption)):
        found[node] = narrower
        return []
    if _is_interval(assumption):
        return [rest for half in assumption.args for rest in _assume(half, found)]
    return [assumption]


def _is_worth_a_loss(assumption: Node, is_implication: bool) -> bool:
    nodes = graph.walk([assumption])
    if any(node.op is ops.compare and node["relation"] == "=" for node in nodes):
        return False  # only a domain can make a search hit it
    return is_implication or any(node.op in (ops.input_, ops.weight) for node in nodes)


def _substitute_equalities(clause: _Clause, definitions: list[Definition]) -> None:
    for variable in reversed(list(clause.variables)):
        parts = clause.given + clause.concluded
        for part, assumption in zip(parts, clause.given + negations(clause.concluded), strict=True):
            if value := _defining_term(assumption, variable):
                given, concluded = (
                    [x for x in side if x is not part] for side in (clause.given, clause.concluded)
                )
                earlier = [definition.value for definition in definitions]
                new = iter(graph.substitute([*given, *concluded, *earlier], {variable: value}))
                clause.given, clause.concluded = (
                    [next(new) for _ in side] for side in (given, concluded)
                )
                definitions[:] = [
                    replace(definition, value=next(new)) for definition in definitions
                ]
                definitions.append(Definition(_name(variable), value))
                clause.variables.remove(variable)
                break


def _defining_term(assumption: Node, variable: Node) -> Node | None:
    """The term t, if the assumption is `variable = t`."""
    unguarded = assumption.op is ops.all_ and len(assumption.args) == 1
    atom = assumption.args[0] if unguarded else assumption
    if atom.op is not ops.compare or atom["relation"] != "=" or atom.shape != variable.shape:
        return None
    if 0 in assumption.attrs.get("over", ()):
        return None
    for side, term in (atom.args, atom.args[::-1]):
        if side is variable and variable not in graph.walk([term]):
            return ops.broadcast_to(term, variable.shape, batched=True)
    return None
