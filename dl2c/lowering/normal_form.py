"""Brings formulas to the form that a logic can evaluate.

The passes `desugar` and `nnf` do this once, for a rule's own logic. Lowering does it again for
each other logic that it evaluates a formula in, as it does for a verdict or a margin.
"""

from dl2c.ir import graph, ops
from dl2c.ir.negation import pushed_inward
from dl2c.ir.node import Node
from dl2c.logics import Logic


def spelled_out(roots: list[Node], logic: Logic) -> list[Node]:
    """Rewrites `<->` in simpler ops, and `class` and probabilities if the logic lacks them."""
    return graph.rewrite(roots, lambda node: _spell_out(node, logic))


def negation_normal_form(roots: list[Node], logic: Logic) -> list[Node]:
    """Pushes every `not` into the atoms, and rewrites `a -> b` as `not a or b`.

    An implication stays if the logic has its own, or if it heads a searched `forall`, whose domain
    it gives.
    """
    searching = graph.dependents(roots, lambda node: node.op in (ops.forall, ops.exists))
    own = [node for node in graph.walk(roots) if node.op is ops.implies] if logic.negation else []
    kept = _heads(searching) | {node for node in own if node.args[0] not in searching}
    return pushed_inward(roots, kept, negatable=set(own) - searching)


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


def _heads(searching: set[Node]) -> set[Node]:
    """Returns the implications that stand directly under a searched `forall`."""
    pending = [node.args[0] for node in searching if node.op is ops.forall]
    heads = set()
    while pending:
        node = pending.pop()
        if node.op is ops.implies and node.args[0] not in searching:
            heads.add(node)
            pending.append(node.args[1])
    return heads
