"""Groups of elements with a fixed or bounded sum. `sum(z[3:]) = 1` on 0 and 1 is a category."""

import math

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.ir.types import REAL
from dl2c.regions.comparisons import (
    Match,
    flat,
    limited,
    only_comparison,
    places_of,
    without_new_axes,
)

# Two stages may add up a computed total in another order, so it is met only to this share.
_ROUNDING = 1e-6


def match(variable: SearchedVariable, assumption: Node) -> Match | None:
    comparison = only_comparison(variable, assumption)
    places = comparison and groups_of(comparison.term, ops.sum_, variable)
    if not (comparison and places):
        return None
    term, total, shape = comparison.term, comparison.low, comparison.shape
    if ops.to_rank(term, len(shape)).shape != shape:
        return None
    if not (total and comparison.is_equality):
        ends = comparison.interval()
        least, most = (
            flat(end or ops.constant(far, REAL), shape)
            for end, far in ((ends.low, -math.inf), (ends.high, math.inf))
        )
        # On reals, how far inside the bound a point lies is part of the loss, so it stays.
        return Match(
            limited(variable, "total", places=places, least=least, most=most), is_exact=False
        )
    totals = flat(total, shape)
    narrower = limited(variable, "total", places=places, least=totals, most=totals)
    if not any(node.op is ops.sum_ for node in graph.walk([total])):
        return Match(narrower)
    size = ops.mul(ops.add(ops.abs_(total), ops.abs_(term)), _ROUNDING)
    near = ops.compare(ops.abs_(ops.sub(term, total)), size, relation="<=")
    return Match(narrower, check=ops.all_(near, over=shape) if shape else near)


def groups_of(term: Node, reduction: object, variable: SearchedVariable) -> Node | None:
    """Returns the places of the elements that each result of the reduction takes, as rows."""
    term = without_new_axes(term)
    places = places_of(term.args[0], variable) if term.op is reduction else None
    if not places:
        return None
    inner = term["axes"]
    outer = [axis for axis in range(places.rank) if axis not in inner]
    counts = [sizes.count(places.shape[axis] for axis in axes) for axes in (outer, inner)]
    return ops.reshape(ops.view(places, axes=(*outer, *inner)), shape=tuple(counts))
