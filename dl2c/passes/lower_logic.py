"""Replaces every formula with numbers: the loss, the verdicts, and each search's margin."""

from dataclasses import replace
from functools import reduce

from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.rule import ConstraintRule, Part, QueryRule, SearchHeader
from dl2c.ir.types import BOOL, TRUTH, broadcast
from dl2c.logics import AIM, MARGIN, Logic
from dl2c.logics.margin import after_condition
from dl2c.logics.record import guarded
from dl2c.lowering.degrees import Degrees, lower_nested, verdict
from dl2c.lowering.lower_labels import counted
from dl2c.regions.whole_numbers import with_slopes


def lower_logic(rule: ConstraintRule, logic: Logic) -> ConstraintRule:
    searches = tuple(_prepared(search, rule.body) for search in rule.searches)
    rule = replace(rule, searches=searches)
    if logic.counts:
        rule = rule.transform(graph.merged)  # equal scores are one draw
        with located(rule.body.span):
            loss = counted(rule.body, rule.kinds, rule.decodes)
            rule = replace(rule, body=loss, satisfied=ops.crisp(rule.body))
    rule = rule.transform(lambda roots: lower_nested(roots, logic))
    with located(rule.body.span):
        loss = rule.body if logic.counts else _loss(rule.body, logic)
        satisfied = rule.satisfied or (ops.eq(loss, 0) if logic.exact else verdict(rule.body))
        return replace(
            rule,
            body=_per_sample(loss),
            satisfied=_per_sample(satisfied),
            searches=tuple(map(_with_margins, rule.searches)),
            parts=tuple(
                Part(part.texts, _per_sample(verdict(part.holds)), _per_sample(verdict(part.fires)))
                for part in rule.parts
            ),
        )


def lower_query(rule: QueryRule, logic: Logic) -> QueryRule:
    """Replaces a query's formulas with numbers.

    Its body becomes the margin that the search raises. `satisfied` becomes the flag that says that
    a point may be an answer.
    """
    (search,) = (_prepared(search, rule.body) for search in rule.searches)
    rule = replace(rule, searches=(replace(search, open=None),)).transform(
        lambda roots: lower_nested(roots, logic)
    )
    goal, amounts = rule.searches[0].goal, Degrees(logic)
    with located(rule.body.span):
        aim = _per_sample(Degrees(AIM).of_any(_past_rounding(with_slopes(goal))))
        parts = [
            Part(part.texts, _per_sample(verdict(part.holds)), _per_sample(amounts.of(part.holds)))
            for part in rule.parts
        ]
        return replace(
            rule,
            body=aim,
            satisfied=_per_sample(verdict(ops.not_(goal))),
            searches=(replace(rule.searches[0], goal=aim),),
            parts=tuple(parts),
        )


def _with_margins(search: SearchHeader) -> SearchHeader:
    """Returns the search with its goal and its condition lowered to margins."""
    goal = _past_rounding(_past_clamps(with_slopes(search.goal)))
    search, margin = replace(search, ranked=_ranked(goal)), Degrees(MARGIN).of_any(goal)
    if not search.condition:
        return replace(search, goal=_per_sample(margin))
    met = Degrees(MARGIN).of_any(with_slopes(ops.not_(search.condition)))
    margin = after_condition(margin, met)
    return replace(search, goal=_per_sample(margin), condition=_per_sample(met))


def _past_clamps(goal: Node) -> Node:
    """Keeps a gradient for clamped elements, as in `N(clamp(x + d, 0, 1))`, so they can return."""
    arguments = [x for node in graph.walk([goal]) if node.op is ops.call for x in node.args]
    moving = graph.dependents(arguments, lambda node: node.op is ops.variable)
    clamps = {
        node: ops.slopes(node, node.args[0].args[0], ops.constant(True, BOOL))
        for node in moving
        if node.op is ops.at_most
        and node.args[0].op is ops.at_least
        and moving.isdisjoint([node.args[1], node.args[0].args[1]])
        and node.args[0].args[0].shape == node.shape
    }
    return graph.substitute([goal], clamps)[0]


def _past_rounding(goal: Node) -> Node:
    """Gives `floor`, `round` and `sign` a rising gradient, so that a search can follow them."""

    def sloped(node: Node) -> Node | None:
        if node.op not in ops.STEPWISE or not node.dtype.is_float:
            return None
        return ops.slopes(node, node.args[0], ops.constant(True, BOOL))

    return graph.rewrite([goal], sloped)[0]


def _per_sample(node: Node) -> Node:
    return ops.broadcast_to(node, node.shape, batched=True)


def _loss(formula: Node, logic: Logic) -> Node:
    """Returns the formula's loss, as a sum over its outermost conjuncts if the logic asks so."""
    degrees = Degrees(logic)
    if not logic.sums_outermost:
        return logic.loss(degrees.of(formula))

    def is_conjunct(node: Node) -> bool:
        joins = (ops.and_, ops.all_, ops.shortlisted, *ops.REARRANGEMENTS)
        return node.op not in joins or "whole" in node.attrs or node.dtype is not TRUTH

    losses: dict[Node, Node] = {}
    for node in graph.walk([formula], is_conjunct):
        if node.dtype is not TRUTH:
            continue
        if is_conjunct(node):
            losses[node] = logic.loss(degrees.of(node))
        elif node.op in ops.REARRANGEMENTS:
            losses[node] = ops.rearranged(node, [losses[x] for x in node.args if x in losses])
        elif node.op is ops.all_:
            body = guarded(losses[node.args[0]], node.args[1] if node.args[1:] else None, 0)
            body = ops.broadcast_to(body, broadcast(body.shape, node["over"]))
            losses[node] = ops.sum_(body, axes=ops.quantified_axes(node))
        else:
            parts = node.args if node.op is ops.and_ else node.args[:1]
            losses[node] = reduce(ops.add, [losses[part] for part in parts])
    return losses[formula]


def _prepared(search: SearchHeader, body: Node) -> SearchHeader:
    """Readies a search for lowering, and finds the samples that need no search.

    A part of the goal that no searched variable can change then counts only as true or false.
    """
    roots = [body, *(node for variable in search.variables for node in variable.domain.values())]
    moving = graph.dependents(
        [*roots, search.goal], lambda node: node.op in (ops.variable, ops.local)
    )
    goal = search.goal
    fixed_domains = all(moving.isdisjoint(v.domain.values()) for v in search.variables)
    if fixed_domains and goal.op is ops.all_ and not goal["over"]:
        # No point of an empty region is used, and the condition ranks those that fail a check.
        is_checked = any(node.op is ops.variable for node in graph.walk(goal.args[1:]))
        goal = goal if is_checked and not search.condition else goal.args[0]

    formulas = graph.walk([goal], lambda node: node.dtype is not TRUTH or node not in moving)
    fixed = [node for node in formulas if node.dtype is TRUTH and node not in moving]
    (crisp_goal,) = graph.substitute([goal], {node: ops.holds(ops.crisp(node)) for node in fixed})

    costly = moving | graph.dependents([body], lambda node: node.op is ops.call)
    settled = [part for part in (_settled(goal, moving), _settled(body, costly)) if part]
    open_ = _per_sample(ops.invert(ops.crisp(ops.or_(*settled)))) if settled else None
    return replace(search, goal=crisp_goal, open=open_, ranked=_ranked(crisp_goal))


def _ranked(goal: Node) -> tuple[Node, ...]:
    """Returns the outputs of which only the order of the elements matters."""
    nodes = graph.walk(graph.merged([goal]))
    sources = {node: node for node in nodes if node.op is ops.output}
    others: set[Node] = set()
    for node in nodes:
        read = [sources.get(arg) for arg in node.args]
        if node.op in ops.MOVES and read[0]:
            sources[node] = read[0]
        elif node.op is not ops.is_class and not (node.op is ops.compare and read[0] is read[1]):
            others.update(filter(None, read))
    return tuple(node for node in nodes if node.op is ops.output and node not in others)


def _settled(formula: Node, moving: set[Node]) -> Node | None:
    """Returns a formula with no moving part that implies `formula`, if its disjuncts give one."""
    nodes = graph.walk([formula], lambda node: node.op is not ops.or_ or node not in moving)
    parts = [node for node in nodes if node not in moving]
    return ops.or_(*parts) if parts else None
