"""Spells out `class`, `<->` and probabilities in comparisons and simpler connectives."""

from dl2c.ir import graph, ops
from dl2c.ir.node import Node


def desugar(roots: list[Node]) -> list[Node]:
    return graph.rewrite(roots, _spell_out)


def _spell_out(node: Node) -> Node | None:
    if node.op is ops.iff:
        a, b = node.args
        return ops.and_(ops.implies(a, b), ops.implies(b, a))
    if node.op is ops.likely:
        return ops.compare(0.5, node.args[0], relation="<")
    if node.op is ops.is_class:
        scores, label = node.args
        classes = scores.shape[-1]
        others = ops.to_rank(ops.ne(ops.iota(size=classes), label), scores.rank)
        beaten = ops.compare(scores, ops.pick(scores, label), relation="<")
        return ops.all_(beaten, others, over=(classes,))
    return None
