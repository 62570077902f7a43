"""Replaces every formula with numbers: the loss, the verdict, and each search's margin."""

from dataclasses import replace

from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.rule import Rule, Search
from dl2c.ir.types import REAL, TRUTH, broadcast
from dl2c.logics import BOOLEAN, MARGIN, Logic
from dl2c.logics.record import holds


def lower_logic(rule: Rule, logic: Logic) -> Rule:
    searches = tuple(_prepared(search, rule.body) for search in rule.searches)
    rule = replace(rule, searches=searches).transform(_lower_crisp)
    with located(rule.body.span):
        loss = _degree(rule.body, logic)
        satisfied = ops.eq(loss, 0) if logic.exact else _degree(rule.body, BOOLEAN)
        searches = tuple(
            replace(s, goal=_per_sample(_degree(s.goal, MARGIN))) for s in rule.searches
        )
        return replace(
            rule, body=_per_sample(loss), satisfied=_per_sample(satisfied), searches=searches
        )


def _per_sample(node: Node) -> Node:
    return ops.broadcast_to(node, (), batched=True)


def _lower_crisp(roots: list[Node]) -> list[Node]:
    return graph.rewrite(
        roots, lambda node: _degree(node.args[0], BOOLEAN) if node.op is ops.crisp else None
    )


def _degree(formula: Node, logic: Logic) -> Node:
    degrees: dict[Node, Node] = {}
    for node in graph.walk([formula], lambda node: node.dtype is not TRUTH):
        if node.dtype is TRUTH:
            with located(node.span):
                degree = _combine(node, [degrees.get(arg, arg) for arg in node.args], logic)
                degrees[node] = ops.to_rank(degree, node.rank)
    return degrees[formula]


def _combine(node: Node, args: list[Node], logic: Logic) -> Node:
    match node.op:
        case ops.compare if args[0].dtype is REAL:
            return logic.compare(node["relation"], *args)
        case ops.compare:
            return logic.flag(holds(node["relation"], *args))
        case ops.holds:
            return logic.flag(*args)
        case ops.known:
            return ops.where(args[1], args[0], logic.unknown)
        case ops.and_:
            return logic.conjunction(args)
        case ops.or_:
            return logic.disjunction(args)
    body, guard = args[0], args[1] if args[1:] else None
    # A body that ignores a variable still counts once for each of its values.
    body = ops.broadcast_to(body, broadcast(body.shape, node["over"]))
    whole = logic.forall_whole if node.attrs.get("whole") else None
    quantify = logic.exists if node.op is ops.any_ else whole or logic.forall
    return quantify(body, guard, ops.quantified_axes(node))


def _prepared(search: Search, body: Node) -> Search:
    """A part that no searched variable can change counts in the margin only as true or false."""
    roots = [body, *(node for variable in search.variables for node in variable.domain.values())]
    moving = graph.dependents(
        [*roots, search.goal], lambda node: node.op in (ops.variable, ops.local)
    )
    goal = search.goal
    fixed_domains = all(moving.isdisjoint(v.domain.values()) for v in search.variables)
    if fixed_domains and goal.op is ops.all_ and not goal["over"]:
        goal = goal.args[0]  # no point of an empty domain is used, so its margin is free

    formulas = graph.walk([goal], lambda node: node.dtype is not TRUTH or node not in moving)
    fixed = [node for node in formulas if node.dtype is TRUTH and node not in moving]
    (crisp_goal,) = graph.substitute([goal], {node: ops.holds(ops.crisp(node)) for node in fixed})

    costly = moving | graph.dependents([body], lambda node: node.op is ops.call)
    settled = [part for part in (_settled(goal, moving), _settled(body, costly)) if part]
    open_ = _per_sample(ops.invert(ops.crisp(ops.or_(*settled)))) if settled else None
    return replace(search, goal=crisp_goal, open=open_)


def _settled(formula: Node, moving: set[Node]) -> Node | None:
    """A formula with no moving part that implies `formula`, if its disjuncts give one."""
    nodes = graph.walk([formula], lambda node: node.op is not ops.or_ or node not in moving)
    parts = [node for node in nodes if node not in moving]
    return ops.or_(*parts) if parts else None
