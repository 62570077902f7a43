"""Turns an upper bound on `normInf` into a bound on each element, so that each gets a gradient.

A lower bound stays as it is: it would become an `or` of thousands.
"""

from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.logics import Logic


def expand_linf(roots: list[Node], logic: Logic) -> list[Node]:
    return graph.rewrite(roots, lambda node: _expand(node, logic)) if logic.expands_linf else roots


def _expand(node: Node, logic: Logic) -> Node | None:
    if node.op is not ops.compare or "<" not in node["relation"]:
        return None
    side, bound = node.args
    norm = side.args[0] if side.op is ops.view else side
    if norm.op is not ops.norm_inf:
        return None
    (x,), reduced = norm.args, norm["axes"]
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    layout = side["axes"] if side.op is ops.view else range(norm.rank)
    axes = (*(None if axis is None else kept[axis] for axis in layout), *reduced)
    rank = node.rank + len(reduced)
    elements = ops.to_rank(ops.abs_(ops.view(x, axes=axes)), rank)
    bound = ops.restore_axes(ops.to_rank(bound, node.rank), range(node.rank, rank))
    each = ops.compare(elements, bound, relation=node["relation"])
    # One NaN makes the norm NaN, whatever the other elements are.
    expanded = ops.all_(each, over=tuple(x.shape[axis] for axis in reduced), whole=True)
    # Left of an implication that stays, it will still be negated, which `whole` does not survive.
    return ops.known(expanded, ops.eq(side, side)) if logic.negation else expanded
