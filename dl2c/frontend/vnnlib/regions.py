"""Sorts the assertions into boxes of inputs, equalities that fix an input, and the rest."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dl2c.frontend.vnnlib import tuple_trees
from dl2c.frontend.vnnlib.decimals import NUMBERS, Ends
from dl2c.frontend.vnnlib.declared_tensors import DeclaredTensors
from dl2c.frontend.vnnlib.tuple_trees import Tree

_SPARE_BOUNDS = 2**16  # that the table of a union may hold, whatever the size of its text
_MOST_CROSSINGS = 256  # of the boxes of several unions
_MOST_UNIONS = 8  # that are tried

Assertion = tuple[Tree, int, int]  # with the offsets of its command
ANYWHERE = Ends()


@dataclass
class InputRegion:
    box: dict[int, Ends] = field(default_factory=dict)  # by element
    conditions: list[Tree] = field(default_factory=list)

    def narrow(self, element: int, ends: Ends) -> None:
        self.box[element] = self.box[element] & ends if element in self.box else ends

    @property
    def is_empty(self) -> bool:
        return any(ends.is_empty for ends in self.box.values())


class Regions:
    """The property is: in the `outer` box, all the `conditions`, and in one region of the `union`.

    The boxes of the union all bound the same elements, and the outer box bounds none of those.
    """

    def __init__(self, names: DeclaredTensors, assertions: Sequence[Assertion]) -> None:
        self._is_input = [tensor.role == "input" for tensor, _ in names.elements]
        self._is_whole = [tensor.is_whole for tensor, _ in names.elements]
        self.fixed = self._fixed_inputs([tree for tree, _, _ in assertions])
        self.outer, self.union = InputRegion(), list[InputRegion]()
        self.conditions: list[Assertion] = []
        self.union_at = (0, 0)
        union, tries = [InputRegion()], itertools.count()
        for tree, start, end in assertions:
            if self._narrows(self.outer, tree):
                continue
            regions = _merged(map(self._region, tree[1:])) if tree[0] == "or" else []
            if len(regions) == 1:
                self._absorb(regions[0], start, end)
            elif regions and next(tries) < _MOST_UNIONS and _can_cross(union, regions):
                union, self.union_at = _crossed(union, regions), (start, end)
            else:
                self.conditions.append((tree, start, end))
        self._settle(union)

    def _fixed_inputs(self, formulas: Sequence[Tree]) -> dict[int, Tree]:
        """A search cannot hit an equality, so an input that one fixes is computed from the rest."""
        between = [x for x in formulas if x[0] == "<=" and type(x[1]) is type(x[2]) is int]
        below = {x[1:] for x in between}
        equalities = [x for x in formulas if x[0] == "="]
        equalities += [x for x in between if (x[2], x[1]) in below]
        fixed: dict[int, Tree] = {}
        needed: set[int] = set()
        for _, *sides in equalities:
            a, b = (_original(side, fixed) for side in sides)
            for element, term in ((b, a), (a, b)):
                used = set(tuple_trees.elements_of(term))
                if type(element) is not int or not used or element in used or element in needed:
                    continue
                if self._is_whole[element] and not (type(term) is int and self._is_whole[term]):
                    continue
                if all(self._is_input[x] and x not in fixed for x in (element, *used)):
                    fixed[element] = term
                    needed |= used
                    break
        return fixed

    def _narrows(self, region: InputRegion, tree: Tree) -> bool:
        """If the formula bounds one input by a number, it goes into the region's box."""
        if tree[0] not in ("<=", "<", "="):
            return False
        relation, a, b = tree
        element, number = (a, b) if type(b) in NUMBERS else (b, a)
        element = _original(element, self.fixed)
        if type(element) is not int or type(number) not in NUMBERS:
            return False
        if element in self.fixed or not self._is_input[element]:
            return False
        strict, is_upper = relation == "<", type(b) in NUMBERS
        low = ANYWHERE.low if is_upper and relation != "=" else (number, +strict)
        high = (number, -strict) if is_upper or relation == "=" else ANYWHERE.high
        region.narrow(element, Ends(low, high))
        return True

    def _region(self, tree: Tree) -> InputRegion:
        region = InputRegion()
        region.conditions = [x for x in tuple_trees.conjuncts(tree) if not self._narrows(region, x)]
        return region

    def _absorb(self, region: InputRegion, start: int, end: int) -> None:
        for element, ends in region.box.items():
            self.outer.narrow(element, ends)
        self.conditions += [(tree, start, end) for tree in region.conditions]

    def _settle(self, union: Sequence[InputRegion]) -> None:
        """A box that leaves an input out gets the outer bounds for it."""
        outer = {x: self.outer.box.pop(x, ANYWHERE) for x in _bounded(union)}
        for region in union:
            region.box = {x: ends & region.box.get(x, ANYWHERE) for x, ends in outer.items()}
        inhabited = [region for region in union if not region.is_empty] or list(union[:1])
        if len(inhabited) > 1:
            self.union = inhabited
        else:
            self._absorb(inhabited[0], *self.union_at)


def _original(term: Tree, fixed: Mapping[int, Tree]) -> Tree:
    """For an input that is a copy of another, that other one."""
    return fixed[term] if type(term) is int and type(fixed.get(term)) is int else term


def _can_cross(union: Sequence[InputRegion], regions: Sequence[InputRegion]) -> bool:
    """An `or` whose boxes would take far more room than its text stays a plain condition."""
    boxes = len(union) * len(regions)
    if len(union) > 1 and (boxes > _MOST_CROSSINGS or any(x.conditions for x in regions)):
        return False
    both = [*union, *regions]
    copied = len(regions) * sum(
        len(list(tuple_trees.elements_of(("and", *x.conditions)))) for x in union
    )
    written = sum(len(region.box) for region in both)
    return boxes * len(_bounded(both)) + copied <= max(_SPARE_BOUNDS, 4 * written)


def _crossed(union: Sequence[InputRegion], regions: Sequence[InputRegion]) -> list[InputRegion]:
    crossed = []
    for first, second in itertools.product(union, regions):
        crossed.append(InputRegion(dict(second.box), first.conditions + second.conditions))
        for element, ends in first.box.items():
            crossed[-1].narrow(element, ends)
    return crossed


def _bounded(regions: Iterable[InputRegion]) -> list[int]:
    return sorted({element for region in regions for element in region.box})


def _merged(regions: Iterable[InputRegion]) -> list[InputRegion]:
    """Many files repeat one box in each disjunct."""
    alike: dict[frozenset[tuple[int, Ends]], list[Tree]] = {}
    for region in regions:
        conditions = tuple_trees.joined("and", region.conditions)
        alike.setdefault(frozenset(region.box.items()), []).append(conditions)
    return [
        InputRegion(dict(box), list(tuple_trees.conjuncts(tuple_trees.joined("or", parts))))
        for box, parts in alike.items()
    ]
