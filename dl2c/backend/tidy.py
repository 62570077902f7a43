"""Removes views and negations that cancel. In eager code, each would cost a call.

Every rewrite gives the same floats, but for the sign of a zero.
"""

from dl2c.ir import graph, ops
from dl2c.ir.node import Node


def tidy(roots: list[Node]) -> list[Node]:
    return graph.rewrite(roots, _tidied)


def _tidied(node: Node) -> Node:
    result = _without_unit_axes(node) or _merged_views(node) or _cancelled_negations(node)
    result = result or _without_unit_factor(node)
    return node if result is None else result.named(node.name) if node.name else result


def _without_unit_axes(node: Node) -> Node | None:
    """Drops an elementwise op's axes of size 1, so that the views around it can merge."""
    units = [axis for axis, size in enumerate(node.shape) if size == 1]
    if not (node.op.triton and units):
        return None

    def squeezed(x: Node) -> Node:
        kept = [axis for axis in range(x.rank) if axis + node.rank - x.rank not in units]
        return _tidied(ops.view(x, axes=tuple(kept)))

    inner = _tidied(node.op(*map(squeezed, node.args), **node.attrs))
    return _tidied(ops.restore_axes(inner, units))


def _without_unit_factor(node: Node) -> Node | None:
    """Drops a factor of 1, such as the seed of a loss's gradient."""
    if node.op is not ops.mul:
        return None
    factor, other = node.args
    return other if ops.is_ones(factor) and other.type == node.type else None


def _merged_views(node: Node) -> Node | None:
    if node.op not in (ops.view, ops.reshape):
        return None
    (x,) = node.args
    if not (_keeps_order(node) and _keeps_order(x)):
        return None
    return ops.reshape(x.args[0], shape=node.shape)


def _keeps_order(node: Node) -> bool:
    kept = [axis for axis in node.attrs.get("axes", ()) if axis is not None]
    return node.op is ops.reshape or (node.op is ops.view and kept == sorted(kept))


def _cancelled_negations(node: Node) -> Node | None:
    plain = [arg.args[0] if arg.op is ops.neg else None for arg in node.args]
    match node.op, plain:
        case ops.neg, [Node() as x]:
            return x
        case ((ops.view | ops.reshape | ops.sum_), [Node() as x]):
            return ops.neg(_tidied(node.op(x, **node.attrs)))
        case ops.add, [Node() as a, Node() as b]:
            return ops.neg(ops.add(a, b))
        case ((ops.sub | ops.lt | ops.le), [Node() as a, Node() as b]):
            return node.op(b, a)
        case ((ops.add | ops.sub), [None, Node() as b]):
            return (ops.sub if node.op is ops.add else ops.add)(node.args[0], b)
        case ops.add, [Node() as a, None]:
            return ops.sub(node.args[1], a)
    return None
