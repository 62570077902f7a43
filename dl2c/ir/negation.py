"""Pushes negations into the atoms of formulas.

Each rewrite is exact in Kleene's logic, so a comparison with NaN stays unknown.
"""

from collections.abc import Container

from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.types import TRUTH

_OPPOSITE = {"<": "<=", "<=": "<", "=": "!=", "!=": "="}
_PAIRS = {
    ops.and_: ops.or_,
    ops.all_: ops.any_,
    ops.forall: ops.exists,
    ops.known: ops.known,
    ops.shortlisted: ops.shortlisted,
}
_DUAL = _PAIRS | {dual: op for op, dual in _PAIRS.items()}


def pushed_inward(
    roots: list[Node], kept: Container[Node] = (), negatable: Container[Node] = ()
) -> list[Node]:
    """Returns the roots in negation normal form.

    The implications in `kept` stay, and a `not` stays in front of those in `negatable`.
    """
    positive, _ = _both_signs(roots, kept, negatable)
    return [positive[root] for root in roots]


def negations(formulas: list[Node]) -> list[Node]:
    """Returns the negation of each formula, in negation normal form."""
    _, negative = _both_signs(formulas, (), ())
    return [negative[formula] for formula in formulas]


def opposite(comparison: Node) -> Node:
    """Returns the comparison that is true where this one is false."""
    relation = comparison["relation"]
    sides = comparison.args[::-1] if "<" in relation else comparison.args
    return ops.compare(*sides, relation=_OPPOSITE[relation])


def _both_signs(
    roots: list[Node], kept: Container[Node], negatable: Container[Node]
) -> tuple[dict[Node, Node], dict[Node, Node]]:
    """Returns the normal form of every node, and that of every formula's negation."""
    positive: dict[Node, Node] = {}
    negative: dict[Node, Node] = {}
    for node in graph.walk(roots):
        if not node.args and node.type.dtype is not TRUTH:
            positive[node] = node
            continue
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
        return opposite(node)
    if node.op is ops.holds:
        flag = node.args[0]
        return ops.holds(flag.args[0] if flag.op is ops.invert else ops.invert(flag))
    if node.op in (ops.is_class, ops.likely):
        return ops.not_(node)
    if node.op in ops.REARRANGEMENTS:
        return node.op(*flipped, **node.attrs)
    return _DUAL[node.op](*flipped, **node.attrs)
