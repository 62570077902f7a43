"""Rewrites the bounds of a region so that they keep every point that passes its antecedent.

A search's bounds round inward. But in floating point, `z - x <= eps` also passes for a z that is
just outside. So each step that solves for z leaves room for that.
"""

import math
from collections.abc import Iterable, Sequence

from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.types import REAL, Type

# The local that holds a few times the rounding error of a searched variable's precision.
ROOM = "#room"
_FAR = 1e15  # an end beyond this counts as open, so that no step overflows
_LEAST_ROOM = 1e-30  # for what underflows


def outward(ends: Sequence[Node]) -> list[Node]:
    """Returns the ends with each step that rounds down replaced by one that adds room."""
    room = ops.local(key=ROOM, type=Type(REAL))

    def rewritten(node: Node) -> Node | None:
        if node.op not in (ops.add_down, ops.mul_down, ops.div_down):
            return None
        is_open = ops.either(*(ops.le(_FAR, ops.abs_(x)) for x in node.args))
        if node.op is ops.div_down:
            is_open = ops.either(is_open, ops.le(ops.abs_(node.args[1]), 1 / _FAR))
        a, b = (ops.where(is_open, ops.constant(1, REAL), x) for x in node.args)
        if node.op is ops.add_down:
            end, size = ops.add(a, b), ops.add(ops.abs_(a), ops.abs_(b))
        else:  # what underflows before it is scaled counts too
            scaled = ops.mul if node.op is ops.mul_down else ops.div
            end, size = scaled(a, b), scaled(ops.add(ops.abs_(a), _LEAST_ROOM), ops.abs_(b))
        wider = ops.add(end, ops.add(ops.mul(size, room), _LEAST_ROOM))
        return ops.where(is_open, math.inf, wider)

    return graph.rewrite(ends, rewritten)


def only_shifts(ends: Sequence[Node]) -> bool:
    """Returns whether nothing in these ends rounds, except sums that `outward` adds room to."""
    exact: tuple[object, ...] = (
        ops.input_,
        ops.param,
        ops.const,
        ops.rounded,
        ops.neg,
        ops.maximum,
        ops.minimum,
    )
    exact += (ops.add_down, ops.expand, ops.min_, ops.scatter_min, ops.iota, *ops.MOVES)
    return all(node.op in exact for node in graph.walk(ends))


def is_strict(ends: Iterable[Node]) -> bool:
    """Returns whether some end steps to the next float, which skips the reals between."""
    return any(node.op is ops.below for node in graph.walk(ends))
