"""Solves `low <= f(z) <= high` for a box on z, when f moves, shifts, scales or folds its elements.

Each step rounds inward. So a point of the box passes the comparison in exact arithmetic, and,
since rounding is monotone, in floating point too.
"""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape
from dl2c.ir.types import REAL
from dl2c.recursion import recursive

_LEAST_NORMAL = 2.0**-126
_ROUNDING = (ops.add, ops.sub, ops.mul, ops.div)


@dataclass(frozen=True)
class Interval:
    """Bounds on each element of a term. A missing end is unbounded."""

    low: Node | None = None
    high: Node | None = None
    # Both ends belong to it. If no float lies between them, the nearest one then stands in.
    closed: bool = False

    def map(self, upper: Callable[[Node], Node]) -> "Interval":
        """Applies a rule for upper bounds to both ends, by symmetry."""
        low = self.low and _negative(upper(_negative(self.low)))
        return replace(self, low=low, high=self.high and upper(self.high))

    def mirrored(self) -> "Interval":
        """Returns the interval of the negated term."""
        low, high = (end and _negative(end) for end in (self.high, self.low))
        return replace(self, low=low, high=high)

    def narrowed(self, inner: "Interval", nearest: Callable[[Node], Node]) -> "Interval":
        """Returns `inner`, which is this interval rounded inward.

        Where only the rounding has made it empty, the point that `nearest` gives stands in.
        """
        if not (self.closed and self.low and self.high and inner.low and inner.high):
            return inner
        lost = ops.both(ops.lt(inner.high, inner.low), ops.le(self.low, self.high))
        point = nearest(self.low)
        low, high = (ops.where(lost, point, end) for end in (inner.low, inner.high))
        return Interval(low, high, closed=True)


def stated(low: Node | None, high: Node | None, strict: bool) -> Interval:
    """Returns the interval between two terms of the spec, with its ends rounded inward."""
    given = Interval(low and _opaque(low), high and _opaque(high), closed=not strict)
    inner = Interval(low and _toward(low, up=True), high and _toward(high, up=False), not strict)
    if strict:
        return inner.map(strictly_below)
    inexact = any(end and end.op in (*_ROUNDING, *ops.VIEWS) for end in (low, high))
    return given.narrowed(inner, lambda end: end) if inexact else inner


def strictly_below(x: Node) -> Node:
    # Below 0 comes a denormal, which a machine that flushes them would read as 0.
    return ops.where(ops.eq(x, 0), -_LEAST_NORMAL, ops.below(x))


def solve(term: Node, interval: Interval, moving: Container[Node]) -> Interval | None:
    """Returns the box on the variable under `term`. `moving` holds the nodes that depend on it."""
    while True:
        interval = interval.map(lambda high: _tightest(high, term.shape))  # noqa: B023
        if term.op is ops.variable:
            return interval
        paths = [index for index, arg in enumerate(term.args) if arg in moving]
        step = _undo(term, paths[0], interval) if len(paths) == 1 else None
        if step is None:
            return None
        term, interval = term.args[paths[0]], step


def _undo(node: Node, path: int, interval: Interval) -> Interval | None:
    """Returns the interval for operand `path` that keeps `node` in `interval`."""
    op, x = node.op, node.args[path]
    other = _opaque(node.args[1 - path]) if len(node.args) == 2 and op is not ops.take else None
    if op is ops.neg:
        return interval.mirrored()
    if other and op in (ops.add, ops.sub):
        shift = _negative(other) if op is ops.add else other
        if op is ops.sub and path == 1:
            interval = interval.mirrored()
        low = interval.low and _negative(ops.add_down(_negative(interval.low), _negative(shift)))
        inner = replace(
            interval, low=low, high=interval.high and ops.add_down(interval.high, shift)
        )
        return interval.narrowed(inner, lambda end: ops.add(end, shift))
    if other and (op is ops.mul or (op is ops.div and path == 0)):
        return _unscale(interval, other, divide=op is ops.mul)
    if op in (ops.max_, ops.norm_inf, ops.abs_) and interval.high and not interval.low:
        high = ops.restore_axes(ops.to_rank(interval.high, node.rank), node.attrs.get("axes", ()))
        return Interval(None if op is ops.max_ else _negative(high), high)
    if op is ops.min_ and interval.low and not interval.high:
        return Interval(ops.restore_axes(ops.to_rank(interval.low, node.rank), node["axes"]))
    if op is ops.where and path == 1 and ops.value_of(node.args[2]) is not None:
        return _unmask(interval, node.args[0], _opaque(node.args[2]))
    if op is ops.expand:
        return interval
    if op in ops.MOVES and path == 0:
        return interval.map(lambda high: _unmove(node, x, high))
    return None


def _unmove(node: Node, x: Node, high: Node) -> Node:
    """Carries an upper bound on a view or a gather back to the elements of its operand `x`."""
    if node.op in (ops.view, ops.reshape) and high.rank == 0:
        return high
    high = ops.broadcast_to(high, node.shape)
    if node.op in (ops.view, ops.reshape):
        assert node.op.derivative
        return node.op.derivative(high, node, x)[0]  # type: ignore[return-value]
    axis = node["axis"]
    if node.op is ops.take:
        index = node.args[1]
    else:
        index = ops.slice_(ops.iota(size=x.shape[axis]), **{**node.attrs, "axis": 0})
    return ops.scatter_min(high, index, axis=axis, size=x.shape[axis])


def _unmask(interval: Interval, mask: Node, fill: Node) -> Interval:
    """Carries an interval back through `where(mask, x, fill)`.

    Elements outside the mask are free, if `fill` is in the interval.
    """

    def upper(high: Node, fill: Node) -> Node:
        unused = ops.where(ops.le(fill, high), ops.constant(math.inf, REAL), -math.inf)
        return ops.where(mask, high, unused)

    low = interval.low and _negative(upper(_negative(interval.low), _negative(fill)))
    return replace(interval, low=low, high=interval.high and upper(interval.high, fill))


def _unscale(interval: Interval, factor: Node, divide: bool) -> Interval:
    """Returns the interval divided by `factor`, or else multiplied by it, rounded inward."""
    low, high = (
        end or _opaque(ops.constant(default, REAL))
        for end, default in ((interval.low, -math.inf), (interval.high, math.inf))
    )
    flips, size = ops.lt(factor, 0), ops.abs_(factor)
    ends = ops.where(flips, _negative(high), low), ops.where(flips, _negative(low), high)
    upright = Interval(*ends, closed=interval.closed and bool(interval.low and interval.high))

    def upper(high: Node) -> Node:
        if not divide:
            return ops.mul_down(high, size)
        anything = ops.both(ops.eq(size, 0), ops.eq(high, 0))
        return ops.where(anything, math.inf, ops.div_down(high, size))

    undo = ops.div if divide else ops.mul
    return upright.narrowed(upright.map(upper), lambda end: undo(end, size))


def _tightest(high: Node, shape: Shape) -> Node:
    """Returns the tightest bound on each element, where it is compared with several."""
    extra = high.rank - len(shape)
    spread = tuple(
        axis
        for axis, size in enumerate(high.shape)
        if axis < extra or (shape[axis - extra] == 1 and size != 1)
    )
    if not spread:
        return high
    least = ops.restore_axes(ops.min_(high, axes=spread), spread)
    return ops.view(least, axes=tuple(range(max(0, extra), high.rank)))


def _negative(x: Node) -> Node:
    return x.args[0] if x.op is ops.neg else ops.neg(x)


def _opaque(x: Node) -> Node:
    """Hides a constant from folding, so that arithmetic on it runs in the call's precision."""
    return ops.rounded(x) if x.op is ops.const else x


@recursive
def _toward(term: Node, up: bool, depth: int = 4) -> Node:
    """Returns `term`, with its outermost arithmetic rounded one way."""
    if term.op in ops.VIEWS and depth:
        return _opaque(term.with_args([_toward(term.args[0], up, depth)]))
    if term.op not in _ROUNDING or not depth:
        return _opaque(term)
    a, b = map(_opaque, term.args)
    if term.op in (ops.add, ops.sub):
        a = _toward(term.args[0], up, depth - 1)
        b = _toward(term.args[1], up == (term.op is ops.add), depth - 1)
        b = b if (term.op is ops.add) != up else _negative(b)
    down = {ops.mul: ops.mul_down, ops.div: ops.div_down}.get(term.op, ops.add_down)
    return _negative(down(_negative(a), b)) if up else down(a, b)
