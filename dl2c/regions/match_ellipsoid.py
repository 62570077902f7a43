"""Balls on some elements, or in other units: `norm2((z - x)[:3] / std) <= r`."""

from typing import NamedTuple

from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.ir.types import REAL
from dl2c.recursion import recursive
from dl2c.regions.comparisons import Match, flat, has_limit, is_number, limited, moving_with
from dl2c.regions.match_ball import measured


class _Offsets(NamedTuple):
    """A term whose elements are `(z[places] - centres) / units`, or 0 where the unit is 0."""

    places: Node
    centres: Node
    units: Node


def match(variable: SearchedVariable, assumption: Node) -> Match | None:
    found = measured(variable, assumption)
    if not found or has_limit(variable, "ball"):
        return None
    norm, term, radius = found
    offsets = _offsets(term, moving_with(variable, term))
    if not offsets:
        return None
    places, size = flat(offsets.places, term.shape), sizes.count(variable.node.shape)
    centre, units = (
        ops.scatter_add(flat(x, term.shape), places, axis=0, size=size) for x in offsets[1:]
    )
    return Match(
        limited(variable, "ellipsoid", {"norm": norm}, centre=centre, units=units, radius=radius)
    )


@recursive
def _offsets(term: Node, moving: set[Node]) -> _Offsets | None:
    if term.op is ops.variable:
        places = ops.reshape(ops.iota(size=sizes.count(term.shape)), shape=term.shape)
        return _Offsets(places, ops.constant(0, REAL), ops.constant(1, REAL))
    paths = [place for place, arg in enumerate(term.args) if arg in moving]
    inner = _offsets(source := term.args[paths[0]], moving) if len(paths) == 1 else None
    if not inner:
        return None
    (path,), (places, centres, units) = paths, inner
    if term.op in ops.MOVES and not path and not any(x.batched for x in term.args[1:]):
        moved = (
            term.op(ops.broadcast_to(x, source.shape), *term.args[1:], **term.attrs) for x in inner
        )
        return _Offsets(*moved)
    if term.shape != source.shape:
        return None
    if term.op is ops.where and path == 1 and is_number(term.args[2], 0):
        return _Offsets(places, centres, ops.where(term.args[0], units, 0))
    other = term.args[-1 - path]
    if term.op in (ops.add, ops.sub):
        shift = ops.mul(other, units)
        centres = ops.add(centres, shift) if term.op is ops.sub else ops.sub(centres, shift)
        return _Offsets(places, centres, ops.neg(units) if term.op is ops.sub and path else units)
    if term.op is ops.mul:
        return _Offsets(places, centres, ops.where(ops.eq(other, 0), 0, ops.div(units, other)))
    return (
        _Offsets(places, centres, ops.mul(units, other))
        if term.op is ops.div and not path
        else None
    )
