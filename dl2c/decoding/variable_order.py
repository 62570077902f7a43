"""Chooses the order in which a diagram looks at its variables, which decides the diagram's size."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

from dl2c.decoding.algebra import Algebra
from dl2c.decoding.terms import Among, Expression, LabelVariable, Sum, Term, ValueTable, step_of
from dl2c.recursion import recursive

_WIDEST_GROUP = 64  # a term with more labels says little about which belong together


def labels_in(term: Term) -> list[LabelVariable]:
    return [variable for variable in term.support if not variable.reading]


def subterms(roots: Iterable[Term]) -> list[Term]:
    """Lists the roots and all the terms inside them, each once."""
    found = list(roots)
    seen = set(found)
    for term in found:
        fresh = [part for part in term.parts if isinstance(part, Term) and part not in seen]
        seen.update(fresh)
        found += fresh
    return found


class Anchors:
    """Gives each use of a reading its own copy, which is looked at right after a label beside it.

    A reading is known, so looking at it twice changes no probability. With copies, no state of the
    diagram has to remember a mask.
    """

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._done: dict[tuple[Term, LabelVariable | None], Expression] = {}

    def anchored(self, x: Term, anchor: LabelVariable | None = None) -> Expression:
        if (x, anchor) not in self._done:
            self._done[x, anchor] = self._anchored(x, anchor)
        return self._done[x, anchor]

    @recursive
    def _anchored(self, x: Term, anchor: LabelVariable | None) -> Expression:
        algebra = self._algebra
        if all(variable.anchor or not variable.reading for variable in x.support):
            return x
        if isinstance(x, Among | ValueTable):
            assert x.variable.reading
            copy = algebra.read(x.variable.reading, x.variable.position, anchor)
            return algebra.moved(x, copy)
        labels = {part: labels_in(part) for part in x.parts if isinstance(part, Term)}
        fewest = min(filter(None, map(len, labels.values())), default=0)
        near = [variable for own in labels.values() if len(own) == fewest for variable in own]
        changes = {}
        for part, own in labels.items():
            chosen = None
            if not own:
                position = min(part.support, key=lambda v: v.reading or ()).position[-1:]
                chosen = max(
                    near, key=lambda v: (v.position[-1:] == position, v.serial), default=anchor
                )
            changes[part] = self.anchored(part, chosen)
        return algebra.rebuilt(x, changes)


def orders(formula: Term) -> Iterator[list[LabelVariable]]:
    """Yields different orders of its variables, the most promising first."""
    terms = subterms(formula.conjuncts)
    # Long addition goes from the highest place, where the bounds of the rest prune all but a carry.
    steps = {
        part.variable: step_of(part)
        for term in terms
        if isinstance(term, Sum)
        for part in term.parts
        if isinstance(part, ValueTable)
    }
    natural = sorted(labels_in(formula), key=lambda v: (-steps.get(v, 1), v.serial))
    groups = {frozenset(labels_in(term)) for term in terms if len(term.support) > 1}
    groups = {group for group in groups if 1 < len(group) <= _WIDEST_GROUP}
    followers = defaultdict(list)
    for variable in sorted(formula.support, key=lambda v: v.serial):
        if variable.reading:
            followers[variable.anchor if variable.anchor in formula.support else None].append(
                variable
            )

    def candidates() -> Iterator[list[LabelVariable]]:
        yield natural
        yield _by_neighbours(natural, groups)
        yield sorted(natural, key=lambda v: v.position)
        yield sorted(natural, key=lambda v: v.position[::-1])
        yield _by_neighbours(natural[::-1], groups)[::-1]

    tried = []
    for order in candidates():
        if order not in tried:
            tried.append(order)
            yield [*followers[None], *(x for label in order for x in (label, *followers[label]))]


def _by_neighbours(
    natural: list[LabelVariable], groups: set[frozenset[LabelVariable]]
) -> list[LabelVariable]:
    """Orders the labels so that each shares most with those before it, which suits trees."""
    rank = {variable: place for place, variable in enumerate(natural)}
    around = defaultdict(list)
    for group in sorted(groups, key=lambda group: sorted(map(rank.__getitem__, group))):
        for variable in group:
            around[variable].append(group)
    pull, placed, clock = dict.fromkeys(natural, 0.0), dict[LabelVariable, None](), count(1)
    heap = [(0.0, 0, place) for place in range(len(natural))]
    while heap:
        variable = natural[heapq.heappop(heap)[2]]
        if variable not in placed:
            placed[variable], now = None, next(clock)
            for group in around[variable]:
                for other in group - {variable}:
                    if other not in placed:
                        pull[other] += 1 / (len(group) - 1) ** 2
                        heapq.heappush(heap, (-pull[other], -now, rank[other]))
    return list(placed)
