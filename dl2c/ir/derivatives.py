"""Differentiates IR into IR, in reverse mode. Each op's own rule is in the op table."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Protocol, TypeAlias

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node, located
from dl2c.ir.types import INT, REAL

_MANY_PADS = 12


Cotangents: TypeAlias = Iterable[tuple[Node, Node | None]]  # each beside the node that gets it


class ChainRule(Protocol):
    """Says how cotangents pass back through nodes."""

    def passes(self, node: Node) -> bool:
        """Whether a cotangent can flow through `node`."""

    def __call__(self, node: Node, cotangent: Node | None) -> Cotangents:
        """Returns what `node` hands back to the nodes before it."""


class _WithinStage:
    """The chain rule of a stage, which uses each op's own derivative and stops at models."""

    def passes(self, node: Node) -> bool:
        return bool(node.op.derivative) and node.dtype.is_float

    def __call__(self, node: Node, cotangent: Node | None) -> Cotangents:
        if cotangent is None:
            return []
        assert node.op.derivative
        return zip(node.args, node.op.derivative(cotangent, node, *node.args), strict=True)


_WITHIN_STAGE = _WithinStage()


def gradients(
    seeds: Mapping[Node, Node], inputs: Sequence[Node], rule: ChainRule = _WITHIN_STAGE
) -> list[Node | None]:
    """Returns the cotangent of each input, or None if it is zero, given each output's seed."""
    sources = set(inputs)
    nodes = graph.walk(seeds, sources.__contains__)
    active = set(sources)
    for node in nodes:
        if not active.isdisjoint(node.args) and rule.passes(node):
            active.add(node)

    received = {output: [seed] for output, seed in seeds.items() if output in active}
    totals: dict[Node, Node] = {}
    for node in reversed(nodes):
        if node not in active:
            continue
        with located(node.span):
            if node in received:
                total = reduce(ops.add, _with_pads_joined(received.pop(node)))
                totals[node] = ops.broadcast_to(total, node.shape, node.batched)
            for arg, part in () if node in sources else rule(node, totals.get(node)):
                if part and arg in active:
                    received.setdefault(arg, []).append(summed_to(part, arg))
    return [totals.get(node) for node in inputs]


def _with_pads_joined(parts: list[Node]) -> list[Node]:
    """Joins the gradients of many small slices into one scatter, so that none is padded."""
    if len(parts) < _MANY_PADS:
        return parts
    pads: dict[int, list[Node]] = {}
    for part in parts:
        is_element = part.op is ops.pad and part.args[0].shape[part["axis"]] == 1
        if is_element and sizes.is_static(part["start"]):
            pads.setdefault(part["axis"], []).append(part)
    for axis, own in pads.items():
        if len(own) >= _MANY_PADS:
            values = ops.concat(*(part.args[0] for part in own), axis=axis)
            places, joined = ops.constant([part["start"] for part in own], INT, "places"), set(own)
            scattered = ops.scatter_add(values, places, axis=axis, size=own[0]["size"])
            parts = [*(part for part in parts if part not in joined), scattered]
    return parts


def summed_to(cotangent: Node, operand: Node) -> Node:
    """Sums a cotangent over the axes along which its operand was broadcast."""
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
