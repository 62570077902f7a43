"""Builds terms in their simplest form, and splits them on the values of a variable.

Splitting is all that a decision diagram needs of a term, so any formula can become one. What is
left of a term after a split is its *remainder*. The simplifications only decide how soon two
remainders are seen to be equal.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from dl2c.decoding.terms import (
    Among,
    Applied,
    Bundle,
    Choice,
    Datum,
    Expression,
    Junction,
    LabelComparison,
    LabelVariable,
    NeedsData,
    Reading,
    Sum,
    Term,
    ValueTable,
    addends,
    bounds,
    step_of,
)
from dl2c.recursion import recursive

RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "!=": operator.ne,
}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "=": "!=", "!=": "="}
_LARGEST_DIGIT = 4096


class Algebra:
    """Holds every term that it has built, and what it has worked out about each."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self._negations: dict[Term, Expression] = {}
        self._branches: dict[tuple[Term, LabelVariable], tuple[Expression, ...]] = {}
        self._bodies: dict[Term, Term] = {}
        self.work = 0  # roughly, the parts of terms that it has handled

    def made(self, kind: Callable[..., Any], *fields: Any) -> Any:
        """Returns the one object of that kind with these fields."""
        key = (kind, *fields)
        if (found := self._made.get(key)) is None:
            found = self._made[key] = kind(*fields)
        return found

    # Formulas

    def among(self, variable: LabelVariable, mask: int) -> Expression:
        """Returns the formula that the variable has one of the values whose bits `mask` sets."""
        if mask in (0, (1 << variable.size) - 1):
            return bool(mask)
        return self.made(Among, variable, mask)

    def junction(self, is_and: bool, parts: Iterable[Expression]) -> Expression:
        """Returns the conjunction or disjunction of the parts, with one test for each variable."""
        kept: set[Term] = set()
        for part in parts:
            if type(part) is Junction and part.is_and is is_and:
                kept.update(part.parts)
            elif isinstance(part, Term):
                kept.add(part)
            elif part != is_and:
                return not is_and
        self.work += len(kept) + 4
        tests: dict[LabelVariable, Any] = {}
        for part in [x for x in kept if type(x) is Among]:
            if other := tests.get(part.variable):
                kept -= {part, other}
                mask = part.mask & other.mask if is_and else part.mask | other.mask
                merged = self.among(part.variable, mask)
                if not isinstance(merged, Term):
                    return merged
                kept.add(part := merged)
            tests[part.variable] = part
        if len(kept) < 2:
            return kept.pop() if kept else is_and
        if len(kept) == 2 and self._negations.get(next(iter(kept))) in kept:
            return not is_and
        return self.made(Junction, is_and, frozenset(kept))

    def both(self, *parts: Expression) -> Expression:
        return self.junction(True, parts)

    def either(self, *parts: Expression) -> Expression:
        return self.junction(False, parts)

    @recursive
    def negation(self, x: Expression) -> Expression:
        if not isinstance(x, Term):
            return not x
        if x not in self._negations:
            if isinstance(x, Among):
                opposite = self.among(x.variable, x.mask ^ ((1 << x.variable.size) - 1))
            elif isinstance(x, LabelComparison):
                opposite = self.made(LabelComparison, _OPPOSITES[x.relation], x.body, x.limit)
            else:
                assert isinstance(x, Junction)
                opposite = self.junction(not x.is_and, map(self.negation, x.parts))
            self._negations[x] = opposite
            if isinstance(opposite, Term):
                self._negations.setdefault(opposite, x)
        return self._negations[x]

    def compare(self, relation: str, a: Expression, b: Expression) -> Expression:
        if isinstance(b, Term) or not isinstance(a, ValueTable):
            a, b = self._without_data(self.total([(a, 1), (b, -1)])), 0
        return self._compared(relation, a, b)

    @recursive
    def _compared(self, relation: str, x: Expression, limit: float) -> Expression:
        holds = RELATIONS[relation]
        if not isinstance(x, Term):
            return holds(x, limit)
        if isinstance(x, ValueTable | Among):
            bits = "".join(["1" if holds(value, limit) else "0" for value in x.values[::-1]])
            self.work += len(bits) // 4
            return self.among(x.variable, int(bits, 2))
        if "<" in relation or ">" in relation:
            if holds(x.low, limit) == holds(x.high, limit):
                return holds(x.low, limit)
        elif not x.low <= limit <= x.high:
            return relation == "!="
        if isinstance(x, Sum) and x.constant:
            if x not in self._bodies:
                self._bodies[x] = self.total([(x, 1), (x.constant, -1)])
            return self._compared(relation, self._bodies[x], limit - x.constant)
        return self.made(LabelComparison, relation, x, limit)

    # Numbers

    def lookup(self, variable: LabelVariable, values: Iterable[float]) -> Expression:
        """Returns the term that has `values[k]` where the variable has the value k."""
        table = tuple(values)
        self.work += len(table) // 4
        return table[0] if len(set(table)) == 1 else self.made(ValueTable, variable, table)

    def total(self, weighted: Iterable[tuple[Expression, float]]) -> Expression:
        """Returns the weighted sum, with the tables of each variable merged into one."""
        constant: float = 0
        tables: dict[LabelVariable, Any] = {}
        others: dict[Term, float] = {}
        for x, factor in weighted:
            parts, own = addends(x)
            constant += factor * own if own else 0
            self.work += 4 * len(parts)
            for part, weight in parts:
                weight *= factor
                if not isinstance(part, ValueTable | Among):
                    others[part] = others.get(part, 0) + weight
                elif weight == 1 and type(part) is ValueTable and part.variable not in tables:
                    tables[part.variable] = part
                else:
                    before = tables.get(part.variable, 0)
                    old = (
                        before.values
                        if isinstance(before, ValueTable)
                        else [before] * len(part.values)
                    )
                    values = [a + weight * b for a, b in zip(old, part.values, strict=True)]
                    tables[part.variable] = self.lookup(part.variable, values)
        constant += sum([x for x in tables.values() if not isinstance(x, Term)])
        kept: dict[Term, float] = {x: 1 for x in tables.values() if isinstance(x, Term)}
        kept |= {x: weight for x, weight in others.items() if weight}
        if not kept or not math.isfinite(constant):
            return constant
        (first, weight), *rest = kept.items()
        if not rest and weight == 1 and not constant:
            return first
        if not rest and isinstance(first, ValueTable):
            return self.lookup(first.variable, [value + constant for value in first.values])
        return self.made(Sum, tuple(kept), tuple(kept.values()), constant)

    def product(self, a: Expression, b: Expression) -> Expression:
        if not isinstance(a, Term) or not isinstance(b, Term):
            return self.total([(a, b) if isinstance(a, Term) else (b, a)])
        for flag, other in ((a, b), (b, a)):
            if flag.is_formula and not flag.support <= other.support:
                return self.choice(flag, [0, other])
        return self.applied(np.multiply, a, b)

    def applied(self, function: Callable[..., Any], *parts: Expression) -> Expression:
        """Returns the term for `function` of these parts. The function must also take arrays."""
        terms = [x for x in parts if isinstance(x, Term)]
        if not terms:
            return np.asarray(function(*parts)).item()
        _refuse_data(terms)
        if variable := _only_variable(terms):
            columns = [
                np.array(x.values) + 0 if isinstance(x, ValueTable | Among) else x for x in parts
            ]
            return self.lookup(variable, function(*columns).tolist())
        term = self.made(Applied, function, parts)
        term.low, term.high = _range_of(function, [bounds(x) for x in parts])
        return term

    @recursive
    def choice(
        self, index: Expression, options: Sequence[Expression], of_flags: bool = False
    ) -> Expression:
        """Returns the option at `index`, which must be in range. `of_flags` means formulas."""
        if not isinstance(index, Term):
            return options[int(index)]
        if isinstance(index, Datum):
            reading = Reading(index.operand, index.element, 0, len(options) - 1, 1, len(options))
            index = self.lookup(self.read(reading, index.position), range(len(options)))
            return self.choice(index, options, of_flags)
        if of_flags:
            cases = (self.both(self.compare("=", index, k), x) for k, x in enumerate(options))
            return self.junction(False, cases)
        terms = [x for x in (index, *options) if isinstance(x, Term)]
        _refuse_data(terms)
        if len(set(options)) == 1:
            return options[0]
        if variable := _only_variable(terms):
            chosen = [options[int(k)] for k in index.values]  # type: ignore[attr-defined]
            return self.lookup(
                variable,
                [getattr(x, "values", [x] * variable.size)[k] for k, x in enumerate(chosen)],
            )
        return self.made(Choice, (index, *options))

    # Data

    def read(
        self, reading: Reading, position: tuple[int, ...], anchor: LabelVariable | None = None
    ) -> LabelVariable:
        """Returns the variable for a reading, which a diagram looks at right after `anchor`."""
        return self.made(LabelVariable, reading.size, position, (), reading, anchor)

    def _without_data(self, x: Expression) -> Expression:
        """Replaces the integer of the data with its digits, in a sum that is compared with 0.

        The digits have the place values of the labels beside them. So long addition needs no more
        than a carry, and one diagram serves every sample.
        """
        parts, constant = addends(x)
        data = [(part, weight) for part, weight in parts if isinstance(part, Datum)]
        if not data:
            return x
        datum, sign = data[0]
        rest = self.total([*(pair for pair in parts if pair[0] is not datum), (constant, 1)])
        low, high = sorted(-sign * end for end in bounds(rest))
        if len(data) > 1 or abs(sign) != 1 or not max(-low, high) < 2**61:
            raise NeedsData(*(part.operand for part, _ in data))
        anchors: dict[int, LabelVariable | None] = {1: None}
        for part in sorted((p for p, _ in parts if isinstance(p, ValueTable)), key=_step_and_age):
            if step_of(part) % max(anchors) == 0 and not part.variable.reading:
                anchors[step_of(part)] = part.variable
        units = sorted(anchors)
        shift = math.floor(low) - units[-1]  # values out of range stay out of range
        limit = math.ceil(high) + 1 - shift
        sizes = [*(b // a for a, b in pairwise(units)), limit // units[-1] + 1]
        if max(sizes) > _LARGEST_DIGIT:
            raise NeedsData(datum.operand)
        digits = []
        for unit, size in zip(units, sizes, strict=True):
            reading = Reading(datum.operand, datum.element, shift, limit, unit, size)
            variable = self.read(reading, datum.position, anchors[unit])
            digits.append((self.lookup(variable, range(0, unit * size, unit)), sign))
        return self.total([(rest, 1), (shift, sign), *digits])

    # Splitting

    @recursive
    def branches(self, x: Expression, variable: LabelVariable) -> tuple[Expression, ...]:
        """Returns what remains of `x` for each value of the variable."""
        if not isinstance(x, Term) or variable not in x.support:
            return (x,) * variable.size
        if isinstance(x, Among | ValueTable):
            return x.values
        if (found := self._branches.get((x, variable))) is None:
            read = [p for p in x.parts if isinstance(p, Term) and variable in p.support]
            columns = list(zip(*[self.branches(part, variable) for part in read], strict=True))
            self.work += len(x.parts) + len(columns) * len(read) // 4
            remainders = {
                column: self.rebuilt(x, dict(zip(read, column, strict=True)))
                for column in dict.fromkeys(columns)
            }
            found = self._branches[x, variable] = tuple([remainders[c] for c in columns])
        return found

    def rebuilt(self, x: Term, changes: dict[Term, Expression]) -> Expression:
        """Returns `x` with some of its parts replaced."""
        parts = list(map(changes.get, x.parts, x.parts))
        self.work += 8
        if isinstance(x, Junction):
            return self.junction(x.is_and, parts)
        if isinstance(x, Bundle):
            return self.made(Bundle, *parts) if isinstance(parts[0], Term) else parts[0]
        if isinstance(x, LabelComparison):
            return self._compared(x.relation, parts[0], x.limit)
        if isinstance(x, Sum):
            return self.total([*zip(parts, x.weights, strict=True), (x.constant, 1)])
        if isinstance(x, Choice):
            return self.choice(parts[0], parts[1:])
        assert isinstance(x, Applied)
        return (
            self.product(*parts) if x.function is np.multiply else self.applied(x.function, *parts)
        )

    def moved(self, x: Among | ValueTable, variable: LabelVariable) -> Expression:
        """Returns the same test or table, about another variable."""
        return self.made(type(x), variable, x.mask if isinstance(x, Among) else x.values)

    def given(self, x: Expression, values: dict[LabelVariable, int]) -> Expression:
        """Returns what remains of `x` once these variables have these values."""
        known = x.support & values.keys() if isinstance(x, Term) else ()
        return reduce(lambda rest, v: self.branches(rest, v)[values[v]], known, x)


def _step_and_age(x: ValueTable) -> tuple[int, int]:
    return step_of(x), x.variable.serial


def _only_variable(terms: Sequence[Term]) -> LabelVariable | None:
    """Returns the variable if all the terms are tests or tables of that one, and else None."""
    if all(isinstance(x, ValueTable | Among) and x.support == terms[0].support for x in terms):
        return next(iter(terms[0].support))
    return None


def _refuse_data(terms: Iterable[Term]) -> None:
    """Raises `NeedsData` if a term adds up an integer of the data, which needs its value here."""
    parts = (part for x in terms for part, _ in addends(x)[0])
    if places := [part.operand for part in parts if isinstance(part, Datum)]:
        raise NeedsData(*places)


def _range_of(function: Callable[..., Any], ends: list[tuple[float, float]]) -> tuple[float, float]:
    """Returns bounds on the function's value, given the least and greatest of each operand."""
    if function is np.remainder and ends[1][0] > 0:
        return 0, ends[1][1]
    if function is np.absolute:
        return 0, max(map(abs, ends[0]))
    if function in (np.maximum, np.minimum):
        pick = max if function is np.maximum else min
        return pick(ends[0][0], ends[1][0]), pick(ends[0][1], ends[1][1])
    if function is np.multiply and all(math.isfinite(end) for pair in ends for end in pair):
        corners = [a * b for a in ends[0] for b in ends[1]]
        return min(corners), max(corners)
    return -math.inf, math.inf
