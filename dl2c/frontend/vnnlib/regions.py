"""Sorts the assertions into boxes of inputs, equalities that fix an input, and the rest."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from dl2c.frontend.vnnlib.decimals import Ends
from dl2c.frontend.vnnlib.declared_tensors import element
from dl2c.frontend.vnnlib.scalar_formulas import conjuncts, exact, joined
from dl2c.ir import graph, ops
from dl2c.ir.equalities import solutions
from dl2c.ir.node import Node

_SPARE_BOUNDS = 2**16  # that the table of a union may hold, whatever the size of its text
_MOST_CROSSINGS = 256  # of the boxes of several unions
_MOST_UNIONS = 8  # that are tried

Assertion = tuple[Node, int, int]  # with the offsets of its command
ANYWHERE = Ends()
_AT_ZERO = Ends((Decimal(0), 0), (Decimal(0), 0))


@dataclass
class InputRegion:
    """Exact bounds on some input elements, and the other conditions that hold beside them."""

    box: dict[Node, Ends] = field(default_factory=dict)  # by element
    conditions: list[Node] = field(default_factory=list)

    def narrow(self, bounded: Node, ends: Ends) -> None:
        self.box[bounded] = self.box[bounded] & ends if bounded in self.box else ends

    @property
    def is_empty(self) -> bool:
        return any(ends.is_empty for ends in self.box.values())


class Regions:
    """A property, sorted into an `outer` box, `conditions` and a `union` of regions.

    A counterexample is in the box, meets all the conditions, and is in one region of the union. The
    boxes of the union all bound the same elements, and the outer box bounds none of those.
    """

    def __init__(self, assertions: Sequence[Assertion]) -> None:
        self.fixed = _fixed_inputs([formula for formula, _, _ in assertions])
        self.outer, self.union = InputRegion(), list[InputRegion]()
        self.conditions: list[Assertion] = []
        self.union_at = (0, 0)
        union, tries = [InputRegion()], itertools.count()
        for formula, start, end in assertions:
            if self._narrows(self.outer, formula):
                continue
            regions = _merged(map(self._region, formula.args)) if formula.op is ops.or_ else []
            if len(regions) == 1:
                self._absorb(regions[0], start, end)
            elif regions and next(tries) < _MOST_UNIONS and _can_cross(union, regions):
                union, self.union_at = _crossed(union, regions), (start, end)
            else:
                self.conditions.append((formula, start, end))
        self._settle(union)
        # A fixed element is never read from the searched tensor, but a proof needs it bounded.
        self.outer.box |= dict.fromkeys(self.fixed, _AT_ZERO)

    def _narrows(self, region: InputRegion, formula: Node) -> bool:
        """Adds the formula to the region's box if it bounds one input, and says whether it did."""
        if formula.op is not ops.compare or (relation := formula.attrs["relation"]) == "!=":
            return False
        is_upper = formula.args[1].op is exact
        term, limit = formula.args if is_upper else formula.args[::-1]
        term = _original(term, self.fixed)
        if limit.op is not exact or not _is_free_input(term, self.fixed):
            return False
        strict, number = relation == "<", limit.attrs["value"]
        low = ANYWHERE.low if is_upper and relation != "=" else (number, +strict)
        high = (number, -strict) if is_upper or relation == "=" else ANYWHERE.high
        region.narrow(term, Ends(low, high))
        return True

    def _region(self, formula: Node) -> InputRegion:
        region = InputRegion()
        region.conditions = [x for x in conjuncts(formula) if not self._narrows(region, x)]
        return region

    def _absorb(self, region: InputRegion, start: int, end: int) -> None:
        for bounded, ends in region.box.items():
            self.outer.narrow(bounded, ends)
        self.conditions += [(formula, start, end) for formula in region.conditions]

    def _settle(self, union: Sequence[InputRegion]) -> None:
        """Stores the union's regions that are not empty, each narrowed by the outer bounds."""
        outer = {x: self.outer.box.pop(x, ANYWHERE) for x in _bounded(union)}
        for region in union:
            region.box = {x: ends & region.box.get(x, ANYWHERE) for x, ends in outer.items()}
        inhabited = [region for region in union if not region.is_empty] or list(union[:1])
        if len(inhabited) > 1:
            self.union = inhabited
        else:
            self._absorb(inhabited[0], *self.union_at)


def _fixed_inputs(formulas: Sequence[Node]) -> dict[Node, Node]:
    """Returns each input element that an equality fixes, with the term that gives its value.

    `Point` joins these into one equality for each tensor, which the pass `extract-domains` then
    substitutes. The pass cannot also choose the elements. It fixes only whole variables, so such an
    element would stay unbounded and rule out a proof. It also sees only rounded tables of bounds,
    whereas a bound on a copy must reach its original as an exact decimal.
    """
    compared = [x for x in formulas if x.op is ops.compare]
    between = [x for x in compared if x.args[0].op is x.args[1].op is element]
    below = dict.fromkeys(x.args for x in between if x["relation"] == "<=")
    equalities = [x.args for x in compared if x.attrs["relation"] == "="]
    equalities += [sides for sides in below if sides[::-1] in below]
    fixed: dict[Node, Node] = {}
    needed: set[Node] = set()

    def can_be_fixed(side: Node) -> bool:
        # What a term reads stays free, so terms form no chains and stack into a few vectors.
        return _is_free_input(side, fixed) and side not in needed

    for sides in equalities:
        for target, term in solutions([_original(side, fixed) for side in sides], can_be_fixed):
            if target["tensor"].is_whole and not (term.op is element and term["tensor"].is_whole):
                continue
            used = {x for x in graph.walk([term]) if x.op is element}
            if used and all(_is_free_input(x, fixed) for x in used):
                fixed[target] = term
                needed |= used
                break
    return fixed


def _is_free_input(term: Node, fixed: Mapping[Node, Node]) -> bool:
    return term.op is element and term.attrs["tensor"].role == "input" and term not in fixed


def _original(term: Node, fixed: Mapping[Node, Node]) -> Node:
    """Returns the input that `term` is a copy of, or else `term` itself."""
    return fixed[term] if term in fixed and fixed[term].op is element else term


def _can_cross(union: Sequence[InputRegion], regions: Sequence[InputRegion]) -> bool:
    """Whether intersecting two unions gives a table that is not far larger than their text."""
    boxes = len(union) * len(regions)
    if len(union) > 1 and (boxes > _MOST_CROSSINGS or any(x.conditions for x in regions)):
        return False
    both = [*union, *regions]
    earlier = graph.walk(x for region in union for x in region.conditions)
    copied = len(regions) * sum(arg.op is element for node in earlier for arg in node.args)
    written = sum(len(region.box) for region in both)
    return boxes * len(_bounded(both)) + copied <= max(_SPARE_BOUNDS, 4 * written)


def _crossed(union: Sequence[InputRegion], regions: Sequence[InputRegion]) -> list[InputRegion]:
    """Returns the intersection of each region of the union with each of the other regions."""
    crossed = []
    for first, second in itertools.product(union, regions):
        crossed.append(InputRegion(dict(second.box), first.conditions + second.conditions))
        for bounded, ends in first.box.items():
            crossed[-1].narrow(bounded, ends)
    return crossed


def _bounded(regions: Iterable[InputRegion]) -> list[Node]:
    return list({x: None for region in regions for x in region.box})


def _merged(regions: Iterable[InputRegion]) -> list[InputRegion]:
    """Joins the regions that have the same box, as many files repeat one in each disjunct."""
    alike: dict[frozenset[tuple[Node, Ends]], list[Node]] = {}
    for region in regions:
        conditions = joined(ops.and_, region.conditions)
        alike.setdefault(frozenset(region.box.items()), []).append(conditions)
    return [
        InputRegion(dict(box), list(conjuncts(joined(ops.or_, parts))))
        for box, parts in alike.items()
    ]
