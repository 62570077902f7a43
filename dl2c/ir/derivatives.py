"""Reverse mode, from IR to IR. Each op's own rule is in the op table."""

from collections.abc import Mapping, Sequence
from functools import reduce

from dl2c.ir import graph, ops
from dl2c.ir.node import Node, located
from dl2c.ir.types import REAL


def gradients(seeds: Mapping[Node, Node], inputs: Sequence[Node]) -> list[Node | None]:
    """The cotangent of each input, given that of each output. None means that it is zero."""
    sources = set(inputs)
    nodes = graph.walk(seeds, sources.__contains__)
    active = set(sources)
    for node in nodes:
        if node.op.derivative and node.dtype.is_float and not active.isdisjoint(node.args):
            active.add(node)

    received = {output: [seed] for output, seed in seeds.items() if output in active}
    totals: dict[Node, Node] = {}
    for node in reversed(nodes):
        if node not in received:
            continue
        with located(node.span):
            total = reduce(ops.add, received.pop(node))
            total = totals[node] = ops.broadcast_to(total, node.shape, node.batched)
            if node in sources:
                continue
            assert node.op.derivative
            parts = node.op.derivative(total, node, *node.args)
            for arg, part in zip(node.args, parts, strict=True):
                if part and arg in active:
                    received.setdefault(arg, []).append(summed_to(part, arg))
    return [totals.get(node) for node in inputs]


def summed_to(cotangent: Node, operand: Node) -> Node:
    """Undoes broadcasting."""
    cotangent = ops.to_rank(cotangent, max(cotangent.rank, operand.rank))
    extra = cotangent.rank - operand.rank
    spread = tuple(
        axis
        for axis, size in enumerate(cotangent.shape)
        if size != 1 and (axis < extra or operand.shape[axis - extra] == 1)
    )
    summed = ops.restore_axes(ops.sum_(cotangent, axes=spread), spread)
    summed = ops.view(summed, axes=tuple(range(extra, cotangent.rank)))
    return ops.batch_sum(summed) if summed.batched and not operand.batched else summed


def seed_of_ones(output: Node) -> Node:
    return ops.broadcast_to(ops.constant(1, REAL), output.shape, output.batched)
