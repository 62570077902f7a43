"""Reads an `or` or an `exists` as a table of boxes, with a row for each alternative."""

import math
from functools import reduce
from typing import NamedTuple

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.ir.sizes import Shape
from dl2c.ir.types import REAL
from dl2c.regions import match_box
from dl2c.regions.comparisons import (
    Comparison,
    comparisons_of,
    flat,
    is_number,
    moving_with,
    places_of,
    spread,
)

_MOST_WRITTEN = 256  # alternatives that are solved one by one
_MOST_ENDS, _MOST_SPARSE_ENDS = 2**24, 2**14  # in a table; if each row bounds other elements


class BoxTable(NamedTuple):
    """A union of boxes, with a row of bounds for each alternative."""

    lowers: Node  # with the axes alternative and element
    uppers: Node
    is_exact: bool  # no alternative says more than its box does
    comparisons: list[Comparison]


def table_of(variable: SearchedVariable, formula: Node, outer: Shape) -> BoxTable | None:
    """Reads a disjunction as a table of boxes, if it is one.

    `outer` lists the axes of the `forall`s around the formula.
    """
    formula = _respelled(formula, moving_with(variable, formula))
    if formula.op is ops.any_ and len(formula["over"]) == 1:
        return _quantified(variable, formula, outer)
    if formula.op is not ops.or_:
        return None
    options = [
        x for x in graph.walk([formula], lambda x: x.op is not ops.or_) if x.op is not ops.or_
    ]
    if len(options) > _MOST_WRITTEN or _is_larger(len(options), variable, _MOST_ENDS):
        return None
    boxes, is_exact, comparisons = [], True, []
    for option in options:
        own, moving = SearchedVariable(variable.name, variable.node), moving_with(variable, option)
        for part in option.args if option.op is ops.and_ else [option]:
            narrower = match_box.restricted(own, part, outer)
            own, is_exact = narrower or own, is_exact and bool(narrower)
            comparisons += comparisons_of(part, moving, outer) or [] if narrower else []
        if not (own.lower or own.upper):
            return None
        boxes.append(own)

    def column(ends: list[Node | None], missing: float) -> Node:
        rows = (flat(end or ops.constant(missing, REAL), variable.node.shape) for end in ends)
        return ops.concat(*(ops.to_rank(row, 2) for row in rows), axis=0)

    lowers, uppers = (
        column([x.lower for x in boxes], -math.inf),
        column([x.upper for x in boxes], math.inf),
    )
    return BoxTable(lowers, uppers, is_exact, comparisons)


def _quantified(variable: SearchedVariable, formula: Node, outer: Shape) -> BoxTable | None:
    """Returns the table of an `exists`, as one tensor. Its terms may only pick elements."""
    (body, *guard), (count,), axis = formula.args, formula["over"], len(outer)
    moving, size = moving_with(variable, formula), sizes.count(variable.node.shape)
    if not moving.isdisjoint(guard) or not sizes.at_most(1, count):
        return None
    lows, highs, used, is_exact = list[Node](), list[Node](), [], True
    for part in body.args if body.op is ops.and_ else [body]:
        comparisons = comparisons_of(part, moving, (*outer, count)) or []
        places = [places_of(comparison.term, variable) for comparison in comparisons]
        if not places or not all(places):
            is_exact = False
            continue
        for comparison, own in zip(comparisons, filter(None, places), strict=True):
            shape = comparison.shape
            own, rows = ops.to_rank(own, len(shape)), ops.positions(len(shape), axis, count)
            if _is_larger(
                count, variable, _MOST_ENDS if own.shape[axis] == 1 else _MOST_SPARSE_ENDS
            ):
                return None
            index = flat(ops.add(ops.mul(rows, ops.size(size=size)), own), shape)

            def scattered(high: Node, shape: Shape = shape, index: Node = index) -> Node:
                for flag in guard:
                    high = ops.where(spread(flag, shape), high, -math.inf)
                ends = ops.scatter_min(
                    flat(high, shape), index, axis=0, size=sizes.normal(count * size)
                )
                return ops.reshape(ends, shape=(count, size))

            ends = comparison.interval().map(scattered)
            lows += [ends.low] if ends.low else []
            highs += [ends.high] if ends.high else []
            used.append(comparison)
    if not used:
        return None
    lowers, uppers = (
        ops.broadcast_to(reduce(tighter, ends or [ops.constant(missing, REAL)]), (count, size))
        for tighter, ends, missing in (
            (ops.maximum, lows, -math.inf),
            (ops.minimum, highs, math.inf),
        )
    )
    return BoxTable(lowers, uppers, is_exact, used)


def _is_larger(count: sizes.Size, variable: SearchedVariable, most: int) -> bool:
    """Whether a table of `count` boxes on the variable has more than `most` elements."""
    known = [size for size in (count, *variable.node.shape) if sizes.is_static(size)]
    return math.prod(known) > most


def _respelled(atom: Node, moving: set[Node]) -> Node:
    """Rewrites `abs(t) >= c`, `abs(t) = c`, `a * b = 0`, `t * t = t` and `t * t = 1` as an `or`."""
    if atom.op is not ops.compare or atom["relation"] == "!=":
        return atom
    relation = atom["relation"]
    for value, term in (atom.args, atom.args[::-1]) if relation == "=" else (atom.args,):
        if term not in moving:
            continue
        is_square = term.op is ops.mul and relation == "=" and graph.equal(*term.args)
        inner = term.args[0] if term.args else term
        if value not in moving and (term.op is ops.abs_ or (is_square and is_number(value, 1))):
            return ops.or_(
                *(ops.compare(value, x, relation=relation) for x in (ops.neg(inner), inner))
            )
        if is_square and graph.equal(inner, value):
            return ops.or_(*(ops.compare(inner, end, relation="=") for end in (0, 1)))
        if term.op is ops.mul and relation == "=" and is_number(value, 0):
            return ops.or_(*(ops.compare(factor, 0, relation="=") for factor in term.args))
    return atom
