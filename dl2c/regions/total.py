"""Groups of elements with a fixed sum: `sum(z[3:]) = 1`. With whole numbers, that is a category."""

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import Variable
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


def match(variable: Variable, assumption: Node) -> Match | None:
    comparison = only_comparison(variable, assumption)
    if not (comparison and comparison.is_equality and comparison.low):
        return None
    term, total, shape = comparison.term, comparison.low, comparison.shape
    places = groups_of(term, ops.sum_, variable)
    if not places or ops.to_rank(term, len(shape)).shape != shape:
        return None
    narrower = limited(variable, "total", places=places, totals=flat(total, shape))
    if not any(node.op is ops.sum_ for node in graph.walk([total])):
        return Match(narrower)
    size = ops.mul(ops.add(ops.abs_(total), ops.abs_(term)), _ROUNDING)
    near = ops.compare(ops.abs_(ops.sub(term, total)), size, relation="<=")
    return Match(narrower, check=ops.all_(near, over=shape) if shape else near)


def groups_of(term: Node, reduction: object, variable: Variable) -> Node | None:
    """The places of the elements that each result of the reduction takes, as rows."""
    term = without_new_axes(term)
    places = places_of(term.args[0], variable) if term.op is reduction else None
    if not places:
        return None
    inner = term["axes"]
    outer = [axis for axis in range(places.rank) if axis not in inner]
    counts = [sizes.count(places.shape[axis] for axis in axes) for axes in (outer, inner)]
    return ops.reshape(ops.view(places, axes=(*outer, *inner)), shape=tuple(counts))
