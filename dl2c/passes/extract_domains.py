"""Moves searched variables into the rule's header, with the regions that their bodies give.

In `forall z: A and B -> C`, a counterexample must satisfy A and B. Each such assumption that is an
equality or a region leaves the formula and restricts the search instead. A region that is more than
a box or a ball leaves a check behind, so that a point outside it can never count.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from dl2c.diagnostics import Fault
from dl2c.ir import graph, ops, sizes
from dl2c.ir.equalities import solutions
from dl2c.ir.negation import negations
from dl2c.ir.node import Node, located
from dl2c.ir.rule import CheckedRule, FixedVariable, Part, QueryRule, SearchedVariable, SearchHeader
from dl2c.ir.types import BOOL, Type
from dl2c.logics import Logic
from dl2c.lowering.normal_form import negation_normal_form
from dl2c.recursion import recursive
from dl2c.regions import KINDS, match_ball, match_box, match_integers, match_levels, match_union
from dl2c.regions.whole_numbers import as_reals


@dataclass
class _Clause:
    """A formula of the form `forall variables: all of given -> any of concluded`."""

    variables: list[Node]
    given: list[Node]
    concluded: list[Node]


@dataclass
class _Extracted:
    """What one search has taken out of the formula so far."""

    is_query: bool
    variables: list[SearchedVariable] = field(default_factory=list)
    definitions: list[FixedVariable] = field(default_factory=list)
    loosened: dict[Node, Node] = field(default_factory=dict)  # assumptions, and their checks


def extract_domains(rule: CheckedRule, logic: Logic) -> CheckedRule:
    """Returns the rule with a `SearchHeader` in place of each outermost searched `forall`."""
    _check_universal(rule.body)
    rule = replace(rule, parts=tuple(_without_search_in_antecedent(part) for part in rule.parts))
    searches, replacements = [], dict[Node, Node]()
    truths = {node.args[0] for node in graph.walk(rule.roots) if node.op is ops.ne}
    for quantifier in _outermost_searches(rule.body):
        header = _Extracted(isinstance(rule, QueryRule))
        with located(quantifier.span):
            goal, conditions = _extract(quantifier, header)
            condition = ops.and_(*conditions) if conditions and not header.is_query else None
        replacements |= {quantifier: goal} | ({} if header.is_query else header.loosened)
        variables = [
            replace(x, kind="bool" if x.node in truths else "int")
            if x.node.attrs.get("whole")
            else x
            for x in header.variables
        ]
        if isinstance(rule, QueryRule):
            variables = [_started(variable, rule.starts) for variable in variables]
        searches.append(
            SearchHeader(tuple(variables), tuple(header.definitions), goal, None, condition)
        )
    # Antecedents, which the parts keep whole, still name the variables that equalities fixed.
    fixed = {f"{d.name}*": d.value for search in searches for d in search.definitions}
    variables_left = [node for node in graph.walk(rule.roots) if node.op is ops.variable]
    replacements |= {node: fixed[node["key"]] for node in variables_left if node["key"] in fixed}
    rule = replace(rule, starts=()) if isinstance(rule, QueryRule) else rule
    rule = rule.transform(lambda roots: graph.substitute(roots, replacements))
    rule = replace(rule, searches=tuple(searches))
    return rule.transform(lambda roots: negation_normal_form(roots, logic))


def _without_search_in_antecedent(part: Part) -> Part:
    """Makes a rule count as fired if its antecedent searches, since no witness can settle that."""
    if any(node.op in (ops.forall, ops.exists) for node in graph.walk([part.fires])):
        return replace(part, fires=ops.holds(ops.constant(True, BOOL)))
    return part


def _check_universal(body: Node) -> None:
    """Raises a fault for each use of a searched variable that a search cannot refute."""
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


@recursive
def _extract(quantifier: Node, header: _Extracted) -> tuple[Node, list[Node]]:
    """Returns the formula that remains, and what a counterexample must meet besides the boxes."""
    clause = _clause(quantifier)
    is_implication = bool(clause.given)
    _substitute_equalities(clause, header.definitions)
    found = {node: SearchedVariable(_name(node), node) for node in clause.variables}
    assumed = clause.given
    clause.given = [rest for part in assumed for rest in _assume_box(part, found)]
    for part in assumed:
        # A witness may be rounded off the value that pins it, so only its box says if it can hold.
        if (
            part not in clause.given
            and _is_equality(part)
            and (node := _last_variable(part, found))
        ):
            header.loosened[part] = ops.holds(_inhabited(found[node]))
    implied: dict[Node, Node] = {}  # the negations of conclusions, which a counterexample meets too
    for part, assumption in zip(list(clause.concluded), negations(clause.concluded), strict=True):
        others = (other for other in clause.given + clause.concluded if other is not part)
        is_last = not header.is_query and not graph.dependents(others, found.__contains__)
        # The last word on the variables is what the loss measures, even if it is only a bound.
        if is_last and _is_worth_a_loss(assumption, is_implication):
            continue
        if not _assume_box(assumption, trial := dict(found)):
            found = trial
            clause.concluded.remove(part)
        else:
            implied[assumption] = part

    expressed = _assume_limits(clause.given, implied, found, is_implication, header)
    clause.given = [part for part in clause.given if part not in expressed]
    left_out = {implied[assumption] for assumption in expressed if assumption in implied}
    clause.concluded = [part for part in clause.concluded if part not in left_out]
    variables = list(map(match_integers.declared, found.values()))
    header.variables += variables
    inexact = {x.node for x in variables if [limit.kind for limit in x.limits] != ["ball"]}
    checks = [header.loosened.get(x, x) for x, node in expressed.items() if node in inexact]
    # A condition on whole numbers adds nothing to the size of a loss, so it is a check too.
    checks += [part for part in clause.given if as_reals(part) is not part]
    clause.given = [part for part in clause.given if part not in checks]

    false = ops.holds(ops.constant(False, BOOL))
    rest = ops.or_(*clause.concluded or [false])
    rest = ops.implies(ops.and_(*clause.given), rest) if clause.given else rest
    nested = {inner: _extract(inner, header)[0] for inner in _outermost_searches(rest)}
    (rest,) = graph.substitute([rest], nested)
    flags = [_inhabited(variable) for variable in variables if variable.domain]
    # A point at which a check is unknown counts, so that a NaN reaches the loss.
    flags += [ops.invert(ops.crisp(failure)) for failure in negations(checks)]
    moving = graph.dependents(clause.given, found.__contains__)
    conditions = checks + [part for part in clause.given if part in moving]
    return ops.all_(rest, reduce(ops.both, flags), over=()) if flags else rest, conditions


def _inhabited(variable: SearchedVariable) -> Node:
    return ops.local(key=variable.inhabited_key, type=Type(BOOL, (), True))


def _is_equality(formula: Node) -> bool:
    atom = formula.args[0] if formula.op is ops.all_ else formula
    return atom.op is ops.compare and atom["relation"] == "="


def _assume_limits(
    given: list[Node],
    implied: Iterable[Node],
    found: dict[Node, SearchedVariable],
    is_implication: bool,
    header: _Extracted,
) -> dict[Node, Node]:
    """Adds the other kinds of region. Returns each assumption that can go, with its variable."""
    expressed: dict[Node, Node] = {}
    pending = {x: (as_reals(x), _last_variable(x, found)) for x in (*given, *implied)}
    for match in KINDS:
        for assumption, (formula, node) in list(pending.items()):
            # A conclusion gives the loss its size, so it stays unless it is a plain ball.
            can_go = assumption in given or header.is_query or match is match_ball.match
            if not node or not (can_go or not is_implication):
                continue
            if own := match(found[node], formula):
                found[node] = own.variable
                del pending[assumption]
                if own.is_exact and can_go:
                    expressed[assumption] = node
                    header.loosened |= {assumption: own.check} if own.check else {}
    for assumption in given:
        _narrow_earlier_variables(assumption, found)
    return expressed


def _narrow_earlier_variables(assumption: Node, found: dict[Node, SearchedVariable]) -> None:
    """Narrows the variables that a later one's region mentions.

    In `a = 0 and b = 1 or a = 1 and b = 0`, which restricts b, a too has only two values.
    """
    present = set(graph.walk([assumption]))
    nodes = [node for node in found if node in present]
    for place, node in enumerate(nodes[:-1]):
        formula = as_reals(assumption)
        own = match_levels.match(found[node], formula) or match_union.match(found[node], formula)
        if own and set(nodes[place:]).isdisjoint(graph.walk(own.variable.domain.values())):
            found[node] = own.variable


def _started(variable: SearchedVariable, starts: Sequence[Node]) -> SearchedVariable:
    """Returns the variable with its start.

    A start is an equality on some elements, so it is solved as a box of width 0.
    """
    pinned = SearchedVariable(variable.name, variable.node)
    for start in starts:
        present = [node for node in graph.walk([start]) if node.op is ops.variable]
        if variable.node in present or not present:
            narrower = match_box.restricted(pinned, as_reals(start)) if len(present) == 1 else None
            if narrower is None:
                hint = "write `z = term` or `z[...] = term`, with no variable in the term"
                raise Fault("this does not give a variable a start", hint, start.span)
            pinned = narrower
    return replace(variable, start=pinned.lower)


def _name(variable: Node) -> str:
    return variable["key"].removesuffix("*")


def _clause(quantifier: Node) -> _Clause:
    """Splits a searched `forall` into its variables, assumptions and conclusions.

    A search that stands directly in the conclusion is merged in.
    """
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
        elif node.op is ops.all_ and node["over"]:
            shared, rest = _shared_assumptions(node)
            clause.given += shared
            clause.concluded.append(rest)
        else:
            clause.concluded.append(node)
    return clause


def _shared_assumptions(forall: Node) -> tuple[list[Node], Node]:
    """Takes out of a finite `forall` what each of its bindings assumes alike of a variable."""
    body, *guard = forall.args
    if body.op is ops.implies:
        options = [*negations(_conjuncts(body.args[0])), body.args[1]]
    else:
        options = _disjuncts(body)
    searched = graph.dependents([body], lambda node: node.op is ops.variable)
    searched -= graph.dependents([body], lambda node: node.op is ops.call)
    shared = [x for x in options[:-1] if x in searched and sizes.count(x.shape) == 1]
    if not shared:
        return [], forall
    *others, last = (option for option in options if option not in shared)
    if others:
        is_implication = body.op is ops.implies
        last = (
            ops.implies(ops.and_(*negations(others)), last)
            if is_implication
            else ops.or_(*others, last)
        )
    assumed = [part for formula in negations(shared) for part in _conjuncts(formula)]
    return [ops.all_(x, over=x.shape) for x in assumed], forall.with_args([last, *guard])


def _disjuncts(formula: Node) -> list[Node]:
    nodes = graph.walk([formula], lambda node: node.op is not ops.or_)
    return [node for node in nodes if node.op is not ops.or_]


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


def _last_variable(assumption: Node, found: dict[Node, SearchedVariable]) -> Node | None:
    """Returns the last searched variable in an assumption, which is the one that it restricts."""
    present = set(graph.walk([assumption]))
    return next((node for node in reversed(found) if node in present), None)


def _assume_box(assumption: Node, found: dict[Node, SearchedVariable]) -> list[Node]:
    """Narrows a box by what it can, and returns the rest."""
    node = _last_variable(assumption, found)
    if node and (narrower := match_box.restricted(found[node], as_reals(assumption))):
        found[node] = narrower
        return []
    if _is_interval(assumption):
        return [rest for half in assumption.args for rest in _assume_box(half, found)]
    return [assumption]


def _is_worth_a_loss(assumption: Node, is_implication: bool) -> bool:
    """Whether a bound that negates the only conclusion should stay, for the loss to measure."""
    nodes = graph.walk([assumption])
    if any(node.op is ops.compare and node["relation"] == "=" for node in nodes):
        return False  # only a domain can make a search hit it
    return is_implication or any(node.op in (ops.input_, ops.weight) for node in nodes)


def _substitute_equalities(clause: _Clause, definitions: list[FixedVariable]) -> None:
    """Replaces each variable that an equality fixes with its term, and adds it to `definitions`."""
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
                definitions.append(FixedVariable(_name(variable), value))
                clause.variables.remove(variable)
                break


def _defining_term(assumption: Node, variable: Node) -> Node | None:
    """Returns the term t, if the assumption is `variable = t`."""
    unguarded = assumption.op is ops.all_ and len(assumption.args) == 1
    atom = assumption.args[0] if unguarded else assumption
    if atom.op is not ops.compare or atom["relation"] != "=" or atom.shape != variable.shape:
        return None
    if 0 in assumption.attrs.get("over", ()):
        return None
    for _, term in solutions(atom.args, lambda side: side is variable):
        return ops.broadcast_to(term, variable.shape, batched=True)
    return None
