"""Ops that depend on the order of the elements along an axis: running sums, and sorting.

Only a short running sum has a kernel. For the others, torch's own algorithms are faster.
"""

from dl2c.ir import sizes
from dl2c.ir.node import Node, Op
from dl2c.ir.ops.elementwise import le, where
from dl2c.ir.ops.movement import restore_axes
from dl2c.ir.ops.reduction import positions, sum_
from dl2c.ir.types import INT

_SHORT_AXIS = 16


def _dim(node: Node) -> int:
    return node["axis"] - node.rank


def _running_text(node: Node) -> str:
    flip = f".flip({_dim(node)})" if node["reverse"] else ""
    return f"{{0}}{flip}.cumsum({_dim(node)}){flip}"


def masked_sums(x: Node, axis: int, reverse: bool) -> Node:
    """Returns the running sums as one masked sum for each place, which a kernel can compute."""
    result, source = (positions(x.rank + 1, a, x.shape[axis]) for a in (axis, axis + 1))
    counts = le(result, source) if reverse else le(source, result)
    return sum_(where(counts, restore_axes(x, (axis,)), 0), axes=(axis + 1,))


def _running_sum(name: str, is_short: bool) -> Op:
    return Op(
        name,
        lambda x, axis, reverse: x.type,
        torch=_running_text,
        expand=masked_sums if is_short else None,
        derivative=lambda g, node, x: [node.op(g, axis=node["axis"], reverse=not node["reverse"])],
    )


short_cumsum, long_cumsum = _running_sum("short_cumsum", True), _running_sum("long_cumsum", False)


def cumsum(x: Node, axis: int) -> Node:
    op = short_cumsum if sizes.at_most(x.shape[axis], _SHORT_AXIS) else long_cumsum
    return op(x, axis=axis, reverse=False)


argsort = Op(
    "argsort",
    lambda x, axis: x.type._replace(dtype=INT),
    torch=lambda node: f"{{0}}.argsort(dim={_dim(node)}, stable=True)",
)


def _unpermuted(g: Node, order: Node, axis: int) -> Node:
    return permuted(g, argsort(order, axis=axis), axis=axis)


# Each row along the axis, in the order that the same row of the second operand gives.
permuted: Op = Op(
    "permuted",
    lambda x, order, axis: x.type,
    torch=lambda node: f"{{0}}.gather({_dim(node)}, {{1}}.expand_as({{0}}))",
    derivative=lambda g, node, x, order: [_unpermuted(g, order, node["axis"]), None],
)
sort = Op(
    "sort",
    lambda x, axis: x.type,
    torch=lambda node: f"{{0}}.sort({_dim(node)})[0]",
    derivative=lambda g, node, x: [_unpermuted(g, argsort(x, **node.attrs), node["axis"])],
)
