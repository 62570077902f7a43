"""Compiles a formula to a reduced, ordered decision diagram.

It takes one variable at a time. A state is the set of conjuncts that earlier variables have begun
and left open, so a chain has the same few states however long it is. Equal states are one node,
and a last pass from the end merges those that only looked different.
"""

from collections import defaultdict
from typing import NamedTuple

from dl2c.decoding.algebra import Algebra
from dl2c.decoding.components import Components
from dl2c.decoding.terms import Expression, LabelVariable, Term, TooMuchWork
from dl2c.decoding.variable_order import Anchors, orders

FALSE, TRUE = 0, 1
# Work here is counted in parts of terms and never timed, so a rule is too large on every machine or
# on none. A unit takes about a sixth of a microsecond. The allowance grows by its first value with
# each run of this many labels.
_LABELS_THAT_DOUBLE_IT = 10
_FIRST_TRY = 8  # each order is first tried with the allowance divided by this
_MOST_NODES = 2_000_000
_GOOD_ENOUGH = 400  # edges for each label, below which no other order is tried

State = frozenset[Term]
Edges = tuple[tuple[int, int], ...]  # each child, with the values that lead to it as bits


class Diagram(NamedTuple):
    """A decision diagram. Nodes count from 2, after `FALSE` and `TRUE`, and follow their children.

    A value that leads to `FALSE` has no edge.
    """

    nodes: list[tuple[LabelVariable, Edges]]
    root: int

    @property
    def edges(self) -> int:
        return sum(len(edges) for _, edges in self.nodes)


class _GaveUp(TooMuchWork):
    def __init__(self, place: int) -> None:
        self.place = place  # in the order


class Compiler:
    """Builds diagrams. It keeps the layer of each variable, which longer sequences can share."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra, self._anchors = algebra, Anchors(algebra)
        self._components, self._diagrams = Components(algebra), dict[Expression, Diagram]()
        self._layers: dict[object, tuple[tuple[State, ...], list[Edges]]] = {}

    def compiled(self, formula: Expression, work: int) -> Diagram:
        """Returns the formula's diagram. Raises `TooMuchWork` if a part needs more than `work`."""
        if isinstance(formula, Term):
            parts = [self._anchors.anchored(part) for part in formula.conjuncts]
            formula = self._algebra.junction(True, parts)
        if not isinstance(formula, Term):
            return Diagram([], int(formula))
        nodes: list[tuple[LabelVariable, Edges]] = []
        root = TRUE
        for component, variables in self._components.of(formula):
            if component not in self._diagrams:
                self._diagrams[component] = self._smallest(component, work)
            own = self._diagrams[component]
            if own.root == FALSE:
                return own
            # Where this part holds, the walk goes on to the parts before it.
            numbers = [FALSE, root, *range(len(nodes) + 2, len(nodes) + len(own.nodes) + 2)]
            nodes += [
                (variables[variable], tuple([(numbers[child], mask) for child, mask in edges]))
                for variable, edges in own.nodes
            ]
            root = numbers[own.root]
            if len(nodes) > _MOST_NODES:
                raise TooMuchWork
        return Diagram(nodes, root)

    def _smallest(self, formula: Expression, work: int) -> Diagram:
        """Builds a diagram in each of a few variable orders, and returns the smallest."""
        if not isinstance(formula, Term):
            return Diagram([], int(formula))
        labels = sum(not variable.reading for variable in formula.support)
        best: Diagram | None = None
        reached: list[tuple[int, list[LabelVariable]]] = []
        for order in orders(formula):
            try:
                found = self._in_order(formula, order, work // _FIRST_TRY)
            except _GaveUp as stop:
                reached.append((stop.place, order))
                continue
            best = found if best is None or found.edges < best.edges else best
            if best.edges <= _GOOD_ENOUGH * labels:
                break
        # Only the order that got furthest is given the whole allowance.
        return best or self._in_order(formula, max(reached, key=lambda pair: pair[0])[1], work)

    def _in_order(self, formula: Term, order: list[LabelVariable], allowance: int) -> Diagram:
        """Builds the diagram in one order. Raises `_GaveUp` once the allowance is spent."""
        algebra = self._algebra
        rank = {variable: place for place, variable in enumerate(order)}
        entering = defaultdict(list)
        for conjunct in formula.conjuncts:
            entering[min(map(rank.__getitem__, conjunct.support))].append(conjunct)
        states: tuple[State, ...] = (frozenset(),)
        layers, limit = [], algebra.work + allowance
        for place, variable in enumerate(order):
            # The allowance grows along the way, so a long chain fits where a wide formula does not.
            limit += 0 if variable.reading else allowance // _LABELS_THAT_DOUBLE_IT
            limit += 100 * len(entering[place])
            key = states, variable, algebra.junction(True, entering[place])
            if key not in self._layers:
                try:
                    self._layers[key] = self._layer(*key, limit)
                except TooMuchWork:
                    raise _GaveUp(place) from None
            states, rows = self._layers[key]
            layers.append(rows)
        return _reduced(order, layers, len(states))

    def _layer(
        self, states: tuple[State, ...], variable: LabelVariable, entering: Expression, limit: int
    ) -> tuple[tuple[State, ...], list[Edges]]:
        """Returns the states after the variable, and the edges from each state before it."""
        algebra = self._algebra
        if entering is False:
            return (), [()] * len(states)
        touched = {x for x in frozenset().union(*states) if variable in x.support}
        new = [entering] if isinstance(entering, Term) else []
        branches = {}
        for term in (*touched, *new):
            branches[term] = algebra.branches(term, variable)
            if algebra.work > limit:
                raise TooMuchWork
        outcomes: dict[State, list[tuple[State, int]]] = {}
        following: dict[State, int] = {}
        rows = []
        for state in states:
            read = state & touched
            if read not in outcomes:
                outcomes[read] = self._outcomes([branches[x] for x in (*read, *new)], variable.size)
            rest, row = state - read, defaultdict[int, int](int)
            for remainder, mask in outcomes[read]:
                row[following.setdefault(rest | remainder, len(following))] |= mask
            rows.append(tuple(row.items()))
            algebra.work += 8 + len(row) * (6 + len(state) // 3)
            if algebra.work > limit:
                raise TooMuchWork
        return tuple(following), rows

    def _outcomes(
        self, branches: list[tuple[Expression, ...]], size: int
    ) -> list[tuple[State, int]]:
        """Returns what can remain of some conjuncts, each with the values that leave it."""
        masks = defaultdict[tuple[Expression, ...], int](int)
        for value, column in enumerate(zip(*branches, strict=True) if branches else [()] * size):
            if False not in column:
                masks[column] |= 1 << value
        self._algebra.work += size * (2 + len(branches)) // 4
        remainders = (
            (self._algebra.junction(True, column), mask) for column, mask in masks.items()
        )
        return [(frozenset() if x is True else x.conjuncts, mask) for x, mask in remainders if x]


def _reduced(order: list[LabelVariable], layers: list[list[Edges]], ends: int) -> Diagram:
    """Builds the nodes from the last layer up. It merges equal ones and skips needless tests."""
    numbers: dict[tuple[LabelVariable, Edges], int] = {}
    below = [TRUE] * ends
    for variable, rows in zip(order[::-1], layers[::-1], strict=True):
        everything, here = (1 << variable.size) - 1, []
        for row in rows:
            merged: dict[int, int] = {}
            for state, mask in row:
                if child := below[state]:
                    merged[child] = merged.get(child, 0) | mask
            edges = tuple(sorted(merged.items()))
            if not edges or edges[0][1] == everything:
                here.append(edges[0][0] if edges else FALSE)
            else:
                here.append(numbers.setdefault((variable, edges), len(numbers) + 2))
        below = here
    return Diagram(list(numbers), below[0])
