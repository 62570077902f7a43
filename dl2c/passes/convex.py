"""Recognises the assumptions that restrict one variable to a box, a ball or an order."""

import math
from dataclasses import dataclass, replace
from functools import reduce

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import Ball, Order, Variable
from dl2c.ir.sizes import Shape
from dl2c.ir.types import BOOL, REAL
from dl2c.passes import bounds
from dl2c.passes.bounds import Interval


@dataclass(frozen=True)
class _Comparison:
    """`low <= term <= high` at every index of `shape` that the guards admit."""

    term: Node
    low: Node | None
    high: Node | None
    strict: bool
    shape: Shape = ()
    admitted: tuple[Node, ...] = ()
    defined: tuple[Node, ...] = ()


def restricted(variable: Variable, assumption: Node) -> Variable | None:
    """The variable with `assumption` added to its domain, if a domain can express all of it."""
    moving = graph.dependents([assumption], lambda node: node is variable.node)
    comparisons = _comparisons(assumption, moving)
    if not comparisons:
        return None
    for comparison in _rejoined(comparisons):
        if not (variable.ball or variable.order) and (
            ball := _ball(comparison, variable.node, moving)
        ):
            variable = replace(variable, ball=ball)
            continue
        box = bounds.solve(comparison.term, _interval(comparison), moving)
        if box is None:
            return None
        lows = [low for low in (variable.lower, box.low) if low]
        highs = [high for high in (variable.upper, box.high) if high]
        variable = replace(
            variable,
            lower=reduce(ops.maximum, lows) if lows else None,
            upper=reduce(ops.minimum, highs) if highs else None,
        )
    return variable


def ordered(variable: Variable, assumption: Node) -> Variable | None:
    """The variable with `assumption` added to its order, if that relates its own elements."""
    atom, shape = assumption, tuple[sizes.Size, ...]()
    while atom.op is ops.all_ and len(atom.args) == 1:
        atom, shape = atom.args[0], shape + atom["over"]
    if atom.op is not ops.compare or "<" not in atom["relation"] or variable.ball:
        return None
    for side in atom.args:
        while side.op in ops.MOVES and not any(x.batched for x in side.args[1:]):
            side = side.args[0]
        if side is not variable.node:
            return None
    own = variable.node.shape
    places = ops.reshape(ops.iota(size=sizes.count(own)), shape=own)
    sides = graph.substitute(atom.args, {variable.node: places})
    if any(side.batched for side in sides):
        return None
    strict = ops.constant(atom["relation"] == "<", BOOL)
    new = [ops.flatten(ops.broadcast_to(x, shape)) for x in (*sides, strict)]
    if old := variable.order:
        new = [
            ops.concat(*pair, axis=0)
            for pair in zip((old.before, old.after, old.strict), new, strict=True)
        ]
    return replace(variable, order=Order(*new))


def _comparisons(assumption: Node, moving: set[Node]) -> list[_Comparison] | None:
    found: list[_Comparison] = []
    pending = [(assumption, _Comparison(assumption, None, None, False))]
    while pending:
        node, around = pending.pop()
        if len(found) > 1000:
            return None
        if node.op is ops.and_:
            pending += [(arg, around) for arg in reversed(node.args)]
        elif node.op in (ops.all_, ops.known) and moving.isdisjoint(node.args[1:]):
            if node.op is ops.known:
                around = replace(around, defined=around.defined + node.args[1:])
            else:
                shape, admitted = around.shape + node["over"], around.admitted + node.args[1:]
                around = replace(around, shape=shape, admitted=admitted)
            pending.append((node.args[0], around))
        elif node.op is ops.compare and node["relation"] != "!=" and node.args[0].dtype is REAL:
            a, b = node.args
            if (a in moving) == (b in moving):
                return None
            term, low, high = (a, None, b) if a in moving else (b, a, None)
            if node["relation"] == "=":
                low = high = low or high
            strict = node["relation"] == "<"
            found.append(replace(around, term=term, low=low, high=high, strict=strict))
        else:
            return None
    return found


def _rejoined(comparisons: list[_Comparison]) -> list[_Comparison]:
    """Rejoins the halves of `t in [low, high]`, since only a whole interval can lack a float."""
    result = comparisons[:1]
    for second in comparisons[1:]:
        first = result[-1]
        whole = replace(first, high=second.high)
        if not (first.high or first.strict or second.low) and replace(whole, low=None) == second:
            result[-1] = whole
        else:
            result.append(second)
    return result


def _interval(comparison: _Comparison) -> Interval:
    shape = comparison.shape

    def spread(flag: Node) -> Node:
        return ops.restore_axes(flag, range(flag.rank, len(shape)))

    def guard(high: Node) -> Node:
        for flag in comparison.defined:
            high = ops.where(spread(flag), high, math.nan)
        for flag in comparison.admitted:
            high = ops.where(spread(flag), high, math.inf)
        repeated = ops.to_rank(comparison.term, len(shape)).shape != shape
        maybe_empty = not sizes.at_most(1, sizes.count(shape))
        return ops.broadcast_to(high, shape) if repeated and maybe_empty else high

    return bounds.stated(comparison.low, comparison.high, comparison.strict).map(guard)


def _ball(comparison: _Comparison, variable: Node, moving: set[Node]) -> Ball | None:
    norm, radius = comparison.term, comparison.high
    if comparison.low or not radius or comparison.shape or comparison.defined:
        return None
    order = {ops.norm1: 1, ops.norm2: 2}.get(norm.op)
    offset = norm.args[0] if norm.args else norm
    if norm.op is ops.sum_ and offset.op is ops.abs_:
        order, offset = 1, offset.args[0]
    while offset.op in (ops.view, ops.reshape):
        offset = offset.args[0]
    if order is None or offset.shape != variable.shape:
        return None
    centre = ops.constant(0, REAL)
    if offset is not variable:
        fixed = [arg for arg in offset.args if arg not in moving]
        if offset.op not in (ops.add, ops.sub) or variable not in offset.args or not fixed:
            return None
        centre = fixed[0] if offset.op is ops.sub else ops.neg(fixed[0])
    inside = bounds.stated(None, radius, comparison.strict).high
    assert inside
    return Ball(order, centre, inside)
