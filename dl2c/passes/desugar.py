"""Spells out `class`, `<->` and probabilities, unless the logic has its own rule for them."""

from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.logics import Logic


def desugar(roots: list[Node], logic: Logic) -> list[Node]:
    return graph.rewrite(roots, lambda node: _spell_out(node, logic))


def _spell_out(node: Node, logic: Logic) -> Node | None:
    if node.op is ops.iff:
        a, b = node.args
        return ops.and_(ops.implies(a, b), ops.implies(b, a))
    if node.op is ops.likely and not logic.likely:
        return ops.compare(0.5, node.args[0], relation="<")
    if node.op is ops.is_class and not logic.is_class:
        scores, label = node.args
        classes = scores.shape[-1]
        others = ops.to_rank(ops.ne(ops.iota(size=classes), label), scores.rank)
        beaten = ops.compare(scores, ops.pick(scores, label), relation="<")
        return ops.all_(beaten, others, over=(classes,))
    return None
