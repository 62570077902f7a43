"""Writes formulas as linear inequalities over 0 and 1, with a column for each value of a label."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from dl2c.decoding.algebra import Algebra
from dl2c.decoding.terms import (
    Among,
    Expression,
    Junction,
    LabelComparison,
    LabelVariable,
    Term,
    TooMuchWork,
    ValueTable,
    addends,
    is_whole,
    step_of,
)
from dl2c.recursion import recursive

ONE = -1  # the column of a constant
Row = dict[int, float]  # a weight for each column; as an inequality, their sum is at least 0

_WIDEST_RANGE = 1e5  # beyond this, the solver's tolerances could confuse two values of a sum
_MOST_HELPERS = 100_000


class LinearForm:
    """Turns formulas into rows. `starts` has the first column of each label.

    The columns after the labels' are *helpers*, each of which can be 1 only if some term holds.
    """

    def __init__(self, algebra: Algebra, starts: Mapping[LabelVariable, int]) -> None:
        self._algebra, self._starts = algebra, starts
        self.first_helper = self.columns = sum(variable.size for variable in starts)
        self._helpers: dict[Term, int] = {}
        self.definitions: list[Row] = []  # of the helpers

    def rows(self, formula: Expression) -> Iterator[Row]:
        """Yields inequalities that the helpers can meet exactly where the formula holds."""
        return self._implied({ONE: 1}, formula)

    def _implied(self, condition: Row, x: Expression) -> Iterator[Row]:
        """Yields the rows that make the formula hold wherever the condition is 1."""
        if isinstance(x, Junction) and x.is_and:
            for part in x.parts:
                yield from self._implied(condition, part)
        elif not isinstance(x, LabelComparison):
            yield _combined((self._evidence(x), 1), (condition, -1))
        elif _is_linear(x):
            yield from self._inequalities(condition, x)
        else:
            yield from self._implied(condition, self._by_cases(x))

    @recursive
    def _evidence(self, x: Expression) -> Row:
        """Returns a sum that is never negative, and can reach 1 exactly where the formula holds."""
        if not isinstance(x, Term):
            return {ONE: float(x)}
        if isinstance(x, Among):
            return self._looked_up(x)
        if isinstance(x, Junction) and not x.is_and:
            return _combined(*((self._evidence(part), 1) for part in x.parts))
        if x not in self._helpers:
            if len(self._helpers) > _MOST_HELPERS:
                raise TooMuchWork
            self._helpers[x] = self.columns
            self.columns += 1
            self.definitions += list(self._implied({self._helpers[x]: 1}, x))
        return {self._helpers[x]: 1}

    def _looked_up(self, x: Among | ValueTable) -> Row:
        usual = 1 if isinstance(x, Among) and 2 * x.mask.bit_count() > x.variable.size else 0
        start = self._starts[x.variable]
        return {ONE: usual} | {start + k: v - usual for k, v in enumerate(x.values) if v != usual}

    @recursive
    def _number(self, x: Term) -> Row:
        """Returns a sum that equals the term, which counts as 0 or 1 if it is a formula."""
        if isinstance(x, Among | ValueTable):
            return self._looked_up(x)
        column = {self.columns: 1.0}
        self.columns += 1
        opposite = _combined(({ONE: 1}, 1), (column, -1))
        self.definitions += [
            *self._implied(column, x),
            *self._implied(opposite, self._algebra.negation(x)),
        ]
        return column

    def _inequalities(self, condition: Row, x: LabelComparison) -> Iterator[Row]:
        parts, _ = addends(x.body)
        excess = _combined(*((self._number(p), w) for p, w in parts), ({ONE: 1}, -x.limit))
        # With reals, a tie passes here and is ruled out once it is seen to fail.
        gap = float(x.relation in ("<", ">") and is_whole(x.body) and is_whole(x.limit))
        for sign in {"<": [-1], ">": [1], "=": [-1, 1]}[x.relation[0]]:
            slack = gap + max(0, x.limit - x.body.low if sign > 0 else x.body.high - x.limit)
            yield _combined((excess, sign), ({ONE: 1}, slack - gap), (condition, -slack))

    def _by_cases(self, x: LabelComparison) -> Expression:
        """Rewrites a comparison that is not linear as cases on one of its variables."""
        algebra = self._algebra
        if x.relation == "!=" and len(x.support) > 2 and _is_linear(x, any_relation=True):
            return algebra.either(*(algebra.compare(side, x.body, x.limit) for side in "<>"))
        steps = {p.variable: step_of(p) for p in x.body.parts if isinstance(p, ValueTable)}
        variable = min(x.support, key=lambda v: (-steps.get(v, 1), v.serial))
        masks = defaultdict[Expression, int](int)
        for value, rest in enumerate(algebra.branches(x, variable)):
            masks[rest] |= 1 << value
        cases = [
            (algebra.negation(algebra.among(variable, mask)), rest) for rest, mask in masks.items()
        ]
        return algebra.junction(True, [algebra.either(*case) for case in cases])


def _is_linear(x: LabelComparison, any_relation: bool = False) -> bool:
    parts, _ = addends(x.body)
    is_plain = all(part.is_formula or isinstance(part, ValueTable) for part, _ in parts)
    is_narrow = x.body.high - x.body.low <= _WIDEST_RANGE
    return is_plain and is_narrow and (any_relation or x.relation != "!=")


def _combined(*scaled: tuple[Row, float]) -> Row:
    total: Row = {}
    for row, factor in scaled:
        for column, weight in row.items():
            total[column] = total.get(column, 0) + factor * weight
    return total
