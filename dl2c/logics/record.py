"""The record that describes a logic, and the helpers that logics share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from dl2c.diagnostics import Fault
from dl2c.ir import ops
from dl2c.ir.node import Node, Op

Axes = tuple[int, ...]
Join = Callable[[Sequence[Node]], Node]
Quantify = Callable[[Node, Node | None, Axes], Node]  # (body, guard, axes)


@dataclass(frozen=True)
class Logic:
    """Builds the degree of a formula in negation normal form from the degrees of its parts."""

    compare: Callable[[str, Node, Node], Node]  # of reals
    flag: Callable[[Node], Node]  # of a bool
    conjunction: Join
    disjunction: Join
    forall: Quantify
    exists: Quantify
    unknown: float  # the degree of a formula with an index out of range
    # Where one unknown element makes `forall` unknown. It defaults to `forall`.
    forall_whole: Quantify | None = None
    # True if the loss is 0 exactly where the formula holds, so that it also gives `satisfied`.
    exact: bool = False
    loss: Callable[[Node], Node] = lambda degree: degree
    sums_outermost: bool = False  # the loss is a sum over the outermost conjunction
    false_is_neutral: bool = True  # `a or false` has the degree of `a`
    expands_linf: bool = True
    counts: bool = False  # the loss is -log P(formula), which no degree of a part can give

    # Without these, a comparison of integers is a flag, and the others are spelled out.
    # A comparison of integers that are fixed by the data is a flag under every logic.
    compare_integers: Callable[[str, Node, Node], Node] | None = None
    is_class: Callable[[Node, Node, str, bool], Node] | None = None  # scores, label, kind, negated
    likely: Callable[[Node, bool], Node] | None = None  # probability, negated
    # With a negation, `a -> b` stays in the formula. It is `not a or b` unless `implies` is given.
    negation: Callable[[Node], Node] | None = None
    implies: Callable[[Node, Node], Node] | None = None


def fold(op: Op) -> Join:
    return lambda parts: reduce(op, parts)


def guarded(body: Node, guard: Node | None, neutral: float) -> Node:
    """Returns the body, with `neutral` for the bindings that the guard leaves out."""
    return ops.where(guard, body, neutral) if guard else body


def sum_over(body: Node, guard: Node | None, axes: Axes) -> Node:
    return ops.sum_(guarded(body, guard, 0), axes=axes)


def holds(relation: str, a: Node, b: Node) -> Node:
    """Returns where a comparison is true. A comparison with NaN never is."""
    if relation == "!=" and a.dtype.is_float:
        return ops.either(ops.lt(a, b), ops.lt(b, a))
    return ops.COMPARISONS[relation](a, b)


def choice_option(name: str, value: object, *choices: str) -> str:
    if value not in choices:
        raise Fault(f"`{name}` must be {' or '.join(choices)}")
    return str(value)


def positive_option(name: str, value: object) -> float:
    if not isinstance(value, float) or not 1e-6 <= value <= 1e6:
        raise Fault(f"`{name}` must be a number from 1e-6 to 1e6")
    return value
