"""Balls: `norm2(z - x) <= r`, `sum((z - x) ** 2) <= r`, `norm1(z) <= r` and the like."""

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.ir.types import REAL
from dl2c.recursion import recursive
from dl2c.regions import bounds
from dl2c.regions.comparisons import (
    Match,
    flat,
    limited,
    moving_with,
    only_comparison,
    without_new_axes,
    without_views,
)


def match(variable: SearchedVariable, assumption: Node) -> Match | None:
    found = measured(variable, assumption)
    if not found or any(limit.kind != "total" for limit in variable.limits):
        return None
    norm, offset, radius = found
    centre = _centre_of(without_views(offset), variable)
    if not centre:
        return None
    return Match(limited(variable, "ball", {"norm": norm}, centre=centre, radius=radius))


def measured(variable: SearchedVariable, assumption: Node) -> tuple[int, Node, Node] | None:
    """Reads an upper bound on a norm. Returns the norm's order, its operand and the radius."""
    comparison = only_comparison(variable, assumption)
    if not comparison or comparison.low or sizes.count(comparison.shape) != 1:
        return None
    measure = _measure(without_views(comparison.term))
    radius = bounds.stated(None, comparison.high, comparison.strict).high
    if not (measure and radius):
        return None
    (norm, is_squared, offset), radius = measure, ops.reshape(radius, shape=())
    return (
        norm,
        offset,
        ops.where(ops.lt(radius, 0), radius, ops.sqrt(radius)) if is_squared else radius,
    )


def _centre_of(offset: Node, variable: SearchedVariable) -> Node | None:
    """Returns the flattened x, if the offset is the whole variable minus x, or the reverse."""
    shape = variable.node.shape
    if offset is variable.node:
        return ops.constant(0, REAL)
    if offset.op not in (ops.add, ops.sub) or sizes.count(offset.shape) != sizes.count(shape):
        return None
    fixed = [arg for arg in offset.args if arg not in moving_with(variable, offset)]
    if not fixed or not any(without_new_axes(arg) is variable.node for arg in offset.args):
        return None
    return flat(fixed[0] if offset.op is ops.sub else ops.neg(fixed[0]), offset.shape)


@recursive
def _measure(term: Node) -> tuple[int, bool, Node] | None:
    """Returns the norm, whether the term is its square, and what it is taken of."""
    inner = term.args[0] if term.args else term
    if term.op in (ops.norm1, ops.norm2):
        return 1 + (term.op is ops.norm2), False, inner
    if term.op is ops.sum_ and inner.op is ops.abs_:
        return 1, False, inner.args[0]
    if term.op is ops.sum_ and _is_square(inner):
        return 2, True, inner.args[0]
    if term.op is ops.sqrt and (own := _measure(inner)) and own[1]:
        return 2, False, own[2]
    if _is_square(term) and (own := _measure(inner)) and own[:2] == (2, False):
        return 2, True, own[2]
    return None


def _is_square(term: Node) -> bool:
    return term.op is ops.mul and graph.equal(*term.args)
