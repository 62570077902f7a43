"""Finds the comma-separated rules of a constraint, and when each one's antecedent holds."""

from collections.abc import Mapping

from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.rule import Part
from dl2c.ir.types import BOOL, TRUTH


def split(body: Node, text: str, listed: Mapping[Node, list[str]]) -> tuple[Part, ...]:
    """Splits a constraint into the rules that reports list.

    `listed` has the text of each operand of each comma.
    """
    fires = _antecedents(body)
    always = ops.holds(ops.constant(True, BOOL))
    found: dict[Node, str] = {}
    pending, seen = [(body, text)], set()
    while pending:
        node, text = pending.pop()
        if node in listed and node not in seen:
            pending += reversed(list(zip(node.args, listed[node], strict=True)))
        elif node not in listed:
            found.setdefault(node, text)
        seen.add(node)
    return tuple(Part((text,), node, fires.get(node, always)) for node, text in found.items())


def _antecedents(body: Node) -> dict[Node, Node]:
    """Maps each formula that has antecedents to the formula "one of them holds"."""
    fires: dict[Node, Node] = {}
    for node in graph.walk([body], lambda node: node.dtype is not TRUTH):
        if node.op is ops.implies:
            given, then = node.args
            fires[node] = ops.and_(given, fires[then]) if then.op is ops.implies else given
        elif node.op is ops.iff:
            fires[node] = ops.or_(*node.args)
        elif node.op is ops.and_ and all(arg in fires for arg in node.args):
            fires[node] = ops.or_(*(fires[arg] for arg in node.args))
        elif node.op is ops.all_ and node.args[0] in fires:
            fires[node] = ops.any_(fires[node.args[0]], *node.args[1:], over=node["over"])
        elif node.op in (ops.forall, ops.shortlisted):
            inner = node.args[node.op is ops.shortlisted]  # a search is judged at its witness
            if inner in fires:
                fires[node] = fires[inner]
    return fires
