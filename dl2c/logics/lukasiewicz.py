"""Łukasiewicz logic: and is [a + b - 1]+, or is min(1, a + b). A degree is 1 - truth."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.types import REAL
from dl2c.logics import t_norms
from dl2c.logics.record import Axes, Logic, holds, sum_over


def lukasiewicz() -> Logic:
    return Logic(
        compare=_compare,
        compare_integers=_compare,
        flag=_flag,
        is_class=_is_class,
        likely=lambda p, negated: p if negated else _negation(p),
        negation=_negation,
        conjunction=lambda parts: ops.at_most(reduce(ops.add, parts), 1),
        disjunction=_disjunction,
        forall=lambda body, guard, axes: ops.at_most(sum_over(body, guard, axes), 1),
        exists=_exists,
        # One false conjunct would leave the others with no gradient.
        sums_outermost=True,
        unknown=math.nan,
    )


def distance() -> Logic:
    """Returns the logic of an `augment`'s antecedent, in which a false comparison never fires."""
    return replace(
        lukasiewicz(), compare=lambda *comparison: _flag(holds(*comparison)), compare_integers=None
    )


def _negation(falsity: Node) -> Node:
    return ops.sub(1, falsity)


def _flag(flag: Node) -> Node:
    return ops.cast(ops.invert(flag), dtype=REAL)


def _compare(relation: str, a: Node, b: Node) -> Node:
    return t_norms.falsity(t_norms.compare(relation, a, b))


def _is_class(scores: Node, label: Node, kind: str, negated: bool) -> Node:
    degree = t_norms.is_class(scores, label, kind, False)
    return ops.exp(ops.neg(degree)) if negated else t_norms.falsity(degree)


def _disjunction(parts: Sequence[Node]) -> Node:
    # Subtracting truths from the least falsity keeps a small one, which a + b - 1 would lose.
    return reduce(
        lambda a, b: ops.relu(ops.sub(ops.minimum(a, b), _negation(ops.maximum(a, b)))), parts
    )


def _exists(body: Node, guard: Node | None, axes: Axes) -> Node:
    return ops.relu(_negation(sum_over(_negation(body), guard, axes)))
