"""Rewrites scatters as gathers where it can. They need no atomics, and sum in a fixed order."""

import numpy as np

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL, INT


def as_gathers(roots: list[Node], few: int) -> list[Node]:
    """Turns scatters into gathers, where a gather reads at most `few` times as many elements."""
    return graph.rewrite(roots, lambda node: _as_gather(node, few))


def _as_gather(node: Node, few: int) -> Node | None:
    if node.op is not ops.scatter_add:
        return None
    (values, index), axis, length = node.args, node["axis"], node["size"]
    trailing = values.rank - axis - 1

    def along(table: Node) -> Node:
        return ops.restore_axes(table, range(2, 2 + trailing))

    known = ops.value_of(index)
    if known is not None and known.size and sizes.at_most(length, few * known.size):
        counts = np.bincount(known, minlength=length)
        width = int(counts.max())
        if width <= few and length * width <= few * known.size:
            used = np.arange(width) < counts[:, None]
            sources = np.zeros((length, width), np.int64)
            sources[used] = np.argsort(known, kind="stable")
            taken = ops.take(values, ops.constant(sources.ravel(), INT, "SOURCES"), axis=axis)
            taken = ops.reshape(
                taken, shape=(*node.shape[: axis + 1], width, *node.shape[axis + 1 :])
            )
            if not used.all():
                taken = ops.where(along(ops.constant(used, BOOL, "USED")), taken, 0)
            return ops.sum_(taken, axes=(axis + 1,))
    if sizes.at_most(index.shape[0], few):
        hits = ops.eq(ops.view(ops.iota(size=length), axes=(0, None)), index)
        spread = ops.where(along(hits), ops.restore_axes(values, (axis,)), 0)
        return ops.sum_(spread, axes=(axis + 1,))
    return None
