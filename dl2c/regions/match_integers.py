"""Whole numbers: a variable declared `int` or `bool`, `z % 1 = 0`, or the 1 of a one-hot group."""

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import Limit, SearchedVariable
from dl2c.ir.types import BOOL, INT
from dl2c.regions.comparisons import Match, flat, is_number, limited, only_comparison, places_of
from dl2c.regions.match_total import groups_of


def declared(variable: SearchedVariable) -> SearchedVariable:
    """Returns the variable with the limit that its type sets, if any."""
    is_whole = variable.node.attrs.get("whole")
    return limited(variable, "integers", whole=ops.constant(True, BOOL)) if is_whole else variable


def match(variable: SearchedVariable, assumption: Node) -> Match | None:
    comparison = only_comparison(variable, assumption)
    if not (comparison and comparison.is_equality and comparison.low):
        return None
    term, value = comparison.term, comparison.low
    if term.op is ops.mod and is_number(value, 0) and (places := places_of(term.args[0], variable)):
        divisor = ops.value_of(term.args[1])
        if divisor is not None and (divisor % 1 == 0).all():
            whole = _marked(places, variable)
            return Match(limited(variable, "integers", whole=whole), is_number(term.args[1], 1))
    # Elements from 0 up that add up to 1 have a largest of 1, or a length of 1, only if one is 1.
    groups = [groups_of(term, op, variable) for op in (ops.max_, ops.norm_inf, ops.norm2)]
    for places in filter(None, groups if is_number(value, 1) and variable.lower else ()):
        if any(_sums_to_one(limit, places) for limit in variable.limits):
            assert variable.lower
            lower = ops.take(flat(variable.lower, variable.node.shape), ops.flatten(places), axis=0)
            whole = ops.both(_marked(places, variable), ops.every(ops.le(0, lower), axes=(0,)))
            return Match(limited(variable, "integers", whole=whole))
    return None


def _sums_to_one(limit: Limit, places: Node) -> bool:
    if limit.kind != "total" or not graph.equal(limit["places"], places):
        return False
    total = graph.walk([limit["most"]], lambda x: x.op not in ops.VIEWS)[0]
    return limit["least"] is limit["most"] and is_number(total, 1)


def _marked(places: Node, variable: SearchedVariable) -> Node:
    """Returns a flag for each element of the flattened variable, true at these places."""
    places, count = ops.flatten(places), sizes.count(variable.node.shape)
    ones = ops.broadcast_to(ops.constant(1, INT), places.shape)  # which a proof sums exactly
    return ops.lt(0, ops.scatter_add(ones, places, axis=0, size=count))
