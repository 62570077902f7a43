"""What the kinds of region share: an assumption taken apart into comparisons of one variable."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import Limit, SearchedVariable
from dl2c.ir.sizes import Shape
from dl2c.ir.types import REAL
from dl2c.regions import bounds
from dl2c.regions.bounds import Interval

_MOST_COMPARISONS = 1000


class Match(NamedTuple):
    """What a kind of region makes of one assumption."""

    variable: SearchedVariable  # with its narrower region
    # Whether the region says all that the assumption does. If not, the assumption stays as it is.
    is_exact: bool = True
    check: Node | None = None  # what a point must pass, if that is not the assumption itself


def limited(
    variable: SearchedVariable, kind: str, settings: dict[str, int] | None = None, **parts: Node
) -> SearchedVariable:
    """Returns the variable with one more restriction, of this kind and with these parts."""
    limit = Limit(kind, tuple(parts), tuple(parts.values()), tuple((settings or {}).items()))
    return replace(variable, limits=(*variable.limits, limit))


def has_limit(variable: SearchedVariable, *kinds: str) -> bool:
    return any(limit.kind in kinds for limit in variable.limits)


@dataclass(frozen=True)
class Comparison:
    """The claim that `low <= term <= high` at every index of `shape` that the guards admit."""

    term: Node
    low: Node | None
    high: Node | None
    strict: bool
    shape: Shape = ()
    admitted: tuple[Node, ...] = ()
    defined: tuple[Node, ...] = ()

    @property
    def is_plain(self) -> bool:
        return not (self.admitted or self.defined)

    @property
    def is_equality(self) -> bool:
        return self.low is self.high

    def interval(self) -> Interval:
        """Returns the bounds on the term, which are infinite where a guard excludes an index."""
        shape = self.shape

        def guard(high: Node) -> Node:
            for flag in self.defined:
                high = ops.where(spread(flag, shape), high, math.nan)
            for flag in self.admitted:
                high = ops.where(spread(flag, shape), high, math.inf)
            repeated = ops.to_rank(self.term, len(shape)).shape != shape
            maybe_empty = not sizes.at_most(1, sizes.count(shape))
            return ops.broadcast_to(high, shape) if repeated and maybe_empty else high

        return bounds.stated(self.low, self.high, self.strict).map(guard)


def spread(flag: Node, shape: Shape) -> Node:
    """Lays out a quantifier's guard along the axes of the quantifiers inside it too."""
    return ops.restore_axes(flag, range(flag.rank, len(shape)))


def moving_with(variable: SearchedVariable, assumption: Node) -> set[Node]:
    """Returns the nodes of the assumption that depend on the variable."""
    return graph.dependents([assumption], lambda node: node is variable.node)


def comparisons_of(
    assumption: Node, moving: set[Node], outer: Shape = ()
) -> list[Comparison] | None:
    """Returns the comparisons that the assumption is the `and` of, or None if it is not that.

    Each must have one side that is in `moving`, and one that is not.
    """
    found: list[Comparison] = []
    pending = [(assumption, Comparison(assumption, None, None, False, outer))]
    while pending:
        node, around = pending.pop()
        if len(found) > _MOST_COMPARISONS:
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
    return _rejoined(found)


def only_comparison(variable: SearchedVariable, assumption: Node) -> Comparison | None:
    """Returns the assumption as one comparison with no guard, if it is that."""
    found = comparisons_of(assumption, moving_with(variable, assumption)) or []
    return found[0] if len(found) == 1 and found[0].is_plain else None


def _rejoined(comparisons: list[Comparison]) -> list[Comparison]:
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


def under_all(assumption: Node) -> tuple[Node, Shape, list[Node]]:
    """Returns what stands under the outermost finite `forall`s, their axes and their guards."""
    shape, guards = tuple[sizes.Size, ...](), list[Node]()
    while assumption.op is ops.all_:
        shape, guards = shape + assumption["over"], guards + list(assumption.args[1:])
        assumption = assumption.args[0]
    return assumption, shape, guards


def places_of(term: Node, variable: SearchedVariable) -> Node | None:
    """Returns the flat place in the variable of each element that the term picks from it.

    Returns None if the term does more than pick elements.
    """
    source = term
    while source.op in ops.MOVES and not any(x.batched for x in source.args[1:]):
        source = source.args[0]
    if source is not variable.node:
        return None
    places = ops.reshape(ops.iota(size=sizes.count(source.shape)), shape=source.shape)
    (picked,) = graph.substitute([term], {source: places})
    return None if picked.batched else picked


def without_views(term: Node) -> Node:
    while term.op in (ops.view, ops.reshape):
        term = term.args[0]
    return term


def without_new_axes(term: Node) -> Node:
    """Returns the term without the axes of size 1 that a quantifier adds."""
    kept = [axis for axis in term["axes"] if axis is not None] if term.op is ops.view else None
    return term.args[0] if kept is not None and kept == sorted(kept) else term


def is_number(node: Node, number: float) -> bool:
    value = ops.value_of(node)
    return value is not None and bool((value == number).all())


def flat(node: Node, shape: Shape) -> Node:
    """Returns the node, broadcast to the shape and then flattened."""
    return ops.flatten(ops.broadcast_to(node, shape))
