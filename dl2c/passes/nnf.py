"""Negation normal form: pushes every `not` into the comparisons, and removes `->`.

Each rewrite is exact in Kleene's logic, so a comparison with NaN stays unknown. An implication
stays if the logic has its own, or if it heads a searched `forall`, whose domain it gives.
"""

from collections.abc import Container

from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.types import TRUTH
from dl2c.logics import Logic

_OPPOSITE = {"<": "<=", "<=": "<", "=": "!=", "!=": "="}
_PAIRS = {
    ops.and_: ops.or_,
    ops.all_: ops.any_,
    ops.forall: ops.exists,
    ops.known: ops.known,
    ops.shortlisted: ops.shortlisted,
}
_DUAL = _PAIRS | {dual: op for op, dual in _PAIRS.items()}


def nnf(roots: list[Node], logic: Logic) -> list[Node]:
    searching = graph.dependents(roots, lambda node: node.op in (ops.forall, ops.exists))
    own = [node for node in graph.walk(roots) if node.op is ops.implies] if logic.negation else []
    kept = _heads(searching) | {node for node in own if node.args[0] not in searching}
    positive, _ = _both_signs(roots, kept, negatable=set(own) - searching)
    return [positive[root] for root in roots]


def negations(formulas: list[Node]) -> list[Node]:
    _, negative = _both_signs(formulas, (), ())
    return [negative[formula] for formula in formulas]


def _heads(searching: set[Node]) -> set[Node]:
    pending = [node.args[0] for node in searching if node.op is ops.forall]
    heads = set()
    while pending:
        node = pending.pop()
        if node.op is ops.implies and node.args[0] not in searching:
            heads.add(node)
            pending.append(node.args[1])
    return heads


def _both_signs(
    roots: list[Node], kept: Container[Node], negatable: Container[Node]
) -> tuple[dict[Node, Node], dict[Node, Node]]:
    positive: dict[Node, Node] = {}
    negative: dict[Node, Node] = {}
    for node in graph.walk(roots):
        same = [positive[arg] for arg in node.args]
        flipped = [negative.get(arg, positive[arg]) for arg in node.args]
        with located(node.span):
            if node.op is ops.not_:
                positive[node], negative[node] = flipped[0], same[0]
            elif node.op is ops.implies:
                positive[node] = (
                    ops.implies(*same) if node in kept else ops.or_(flipped[0], same[1])
                )
                negative[node] = (
                    ops.not_(positive[node]) if node in negatable else ops.and_(same[0], flipped[1])
                )
            else:
                positive[node] = node.with_args(same)
                if node.dtype is TRUTH:
                    negative[node] = _negation(positive[node], flipped)
    return positive, negative


def _negation(node: Node, flipped: list[Node]) -> Node:
    if node.op is ops.compare:
        sides = node.args[::-1] if "<" in node["relation"] else node.args
        return ops.compare(*sides, relation=_OPPOSITE[node["relation"]])
    if node.op is ops.holds:
        flag = node.args[0]
        return ops.holds(flag.args[0] if flag.op is ops.invert else ops.invert(flag))
    if node.op in (ops.is_class, ops.likely):
        return ops.not_(node)
    if node.op in ops.REARRANGEMENTS:
        return node.op(*flipped, **node.attrs)
    return _DUAL[node.op](*flipped, **node.attrs)
