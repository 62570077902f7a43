"""Negation normal form: pushes every `not` into the comparisons, and removes `->`.

An implication stays if the logic has its own, or if it heads a searched `forall`, whose domain it
gives.
"""

from dl2c.ir import graph, ops
from dl2c.ir.negation import pushed_inward
from dl2c.ir.node import Node
from dl2c.logics import Logic


def nnf(roots: list[Node], logic: Logic) -> list[Node]:
    searching = graph.dependents(roots, lambda node: node.op in (ops.forall, ops.exists))
    own = [node for node in graph.walk(roots) if node.op is ops.implies] if logic.negation else []
    kept = _heads(searching) | {node for node in own if node.args[0] not in searching}
    return pushed_inward(roots, kept, negatable=set(own) - searching)


def _heads(searching: set[Node]) -> set[Node]:
    pending = [node.args[0] for node in searching if node.op is ops.forall]
    heads = set()
    while pending:
        node = pending.pop()
        if node.op is ops.implies and node.args[0] not in searching:
            heads.add(node)
            pending.append(node.args[1])
    return heads
