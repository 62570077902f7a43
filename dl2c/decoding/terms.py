"""Expressions over variables that have finitely many values.

A variable is a *label*, which a model predicts, or a *reading*, which is a flag or a digit of the
data. A *term* is an expression that reads a variable, and a constant is a plain Python number or
bool. `Algebra` builds all terms, so that equal ones are one object.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from dl2c.recursion import recursive

_serials = count()


class TooMuchWork(Exception):
    """The formula needs more work than its limit allows."""


class NeedsData(Exception):
    """The shape of the formula depends on these operands, so samples that differ need their own."""

    def __init__(self, *places: int) -> None:
        self.places = places


class Reading(NamedTuple):
    """A flag or a digit of the data: `clip(element - shift, 0, limit) // unit % size`."""

    operand: int
    element: int
    shift: int = 0
    limit: int = 1
    unit: int = 1
    size: int = 2


@dataclass(eq=False)
class LabelVariable:
    """A label, or else a reading, which is known for each sample."""

    size: int
    position: tuple[int, ...]  # in its tensor
    row: tuple[int, ...] = ()  # of a label: the element that scores each value
    reading: Reading | None = None
    anchor: "LabelVariable | None" = None  # of a reading: the label after which it is looked at
    serial: int = field(default_factory=_serials.__next__)


class Term:
    is_formula = False
    low: float = -math.inf
    high: float = math.inf
    parts: tuple["Expression", ...] = ()

    @cached_property
    def support(self) -> frozenset[LabelVariable]:
        """The variables that it reads. Its parts are settled first, since they may be deep."""
        pending = [self]
        while pending:
            parts = [x for x in pending[-1].parts if isinstance(x, Term)]
            if unsettled := [x for x in parts if "support" not in vars(x)]:
                pending += unsettled
            else:
                pending.pop().support = frozenset().union(*[x.support for x in parts])
        return self.support

    @cached_property
    def conjuncts(self) -> frozenset["Term"]:
        return frozenset([self])


Expression: TypeAlias = Any  # a Term, a number or a bool


class Formula(Term):
    is_formula, low, high = True, 0, 1


class Among(Formula):
    """The variable's value is one of the bits of `mask`."""

    def __init__(self, variable: LabelVariable, mask: int) -> None:
        self.variable, self.mask, self.support = variable, mask, frozenset([variable])

    @cached_property
    def values(self) -> tuple[bool, ...]:
        return tuple([bit == "1" for bit in f"{self.mask:0{self.variable.size}b}"[::-1]])


class Junction(Formula):
    """A conjunction or a disjunction."""

    def __init__(self, is_and: bool, parts: frozenset[Term]) -> None:
        self.is_and, self.parts = is_and, tuple(parts)
        if is_and:
            self.conjuncts = parts


class Bundle(Formula):
    """A conjunction that a diagram's states hold as one term."""

    def __init__(self, whole: Term) -> None:
        self.parts, self.support = (whole,), whole.support


class LabelComparison(Formula):
    """Says that `body` stands in `relation` to the number `limit`."""

    def __init__(self, relation: str, body: Term, limit: float) -> None:
        self.relation, self.body, self.limit, self.parts = relation, body, limit, (body,)
        self.support = body.support


class ValueTable(Term):
    """A number for each value of one variable."""

    def __init__(self, variable: LabelVariable, values: tuple[float, ...]) -> None:
        self.variable, self.values, self.support = variable, values, frozenset([variable])
        self.low, self.high = min(values), max(values)


class Datum(Term):
    """An integer of the data. A comparison replaces it with readings of its digits."""

    def __init__(self, operand: int, element: int, position: tuple[int, ...]) -> None:
        self.operand, self.element, self.position = operand, element, position


class Sum(Term):
    def __init__(
        self, parts: tuple[Term, ...], weights: tuple[float, ...], constant: float
    ) -> None:
        self.parts, self.weights, self.constant = parts, weights, constant
        ends = [(w * x.low, w * x.high) for x, w in zip(parts, weights, strict=True)]
        self.low, self.high = constant + sum(map(min, ends)), constant + sum(map(max, ends))


class Choice(Term):
    """The first part says which of the others it is."""

    def __init__(self, parts: tuple[Expression, ...]) -> None:
        self.parts = parts
        ends = [end for part in parts[1:] for end in bounds(part)]
        self.low, self.high = min(ends), max(ends)


class Applied(Term):
    """Any other function of numbers."""

    def __init__(self, function: Callable[..., Any], parts: tuple[Expression, ...]) -> None:
        self.function, self.parts = function, parts


def bounds(x: Expression) -> tuple[float, float]:
    return (x.low, x.high) if isinstance(x, Term) else (x, x)


def addends(x: Expression) -> tuple[list[tuple[Term, float]], float]:
    """Returns the terms of a sum with their weights, and its constant."""
    if isinstance(x, Sum):
        return list(zip(x.parts, x.weights, strict=True)), x.constant
    return ([(x, 1)], 0) if isinstance(x, Term) else ([], x)


@recursive
def is_whole(x: Expression) -> bool:
    """Returns whether the expression is sure to be an integer."""
    if isinstance(x, ValueTable):
        return all(map(is_whole, x.values))
    if isinstance(x, Sum):
        return all(map(is_whole, (*x.parts, *x.weights, x.constant)))
    if isinstance(x, Applied):
        return x.function.__name__ in (
            "remainder",
            "multiply",
            "maximum",
            "minimum",
            "absolute",
        ) and all(map(is_whole, x.parts))
    if isinstance(x, Term):
        return not isinstance(x, Choice) or all(map(is_whole, x.parts))
    return isinstance(x, int) or x.is_integer()


def step_of(x: Term) -> int:
    """Returns the greatest integer that divides all differences of a table's values, or else 1."""
    if isinstance(x, ValueTable) and is_whole(x):
        return math.gcd(*(int(value - x.low) for value in x.values))
    return 1
