"""The margin that a search raises: positive where the formula is false, negative where it is true.

Unlike a loss, it has a slope on both sides of the boundary. Unknown is 0, so a point at which
a term is NaN ranks below every counterexample and above every point that satisfies the formula.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from dl2c.ir import logarithms, ops
from dl2c.ir.node import Node
from dl2c.ir.ops import HUGE, TINY
from dl2c.ir.rule import SLACK, SOFTNESS
from dl2c.ir.types import BOOL, REAL, Type
from dl2c.logics.record import Axes, Logic, fold, guarded

_UNMET = -10 * HUGE  # the runtime knows such a margin by its size


def _compare(relation: str, a: Node, b: Node) -> Node:
    gap = ops.sub(a, b)
    if relation in ("=", "!="):
        gap = ops.where(ops.lt(gap, 0), ops.neg(gap), gap)  # `abs` has no slope at a tie
    if relation == "!=":
        gap = ops.neg(gap)
    return ops.finite(ops.add(gap, TINY if relation in ("<", "!=") else -TINY))


def _compare_probabilities(relation: str, a: Node, b: Node) -> Node:
    """Returns the margin of a comparison, in logits while it holds between probabilities.

    A probability is flat near 0 and 1, so it would give a search no gradient.
    """
    gap, odds = _compare(relation, a, b), [logarithms.logit(a), logarithms.logit(b)]
    if "<" not in relation or not any(odds):
        return gap
    low, high = (
        own or ops.sub(ops.log(p), ops.log1p(ops.neg(p)))
        for own, p in zip(odds, (a, b), strict=True)
    )
    apart = ops.sub(low, high)
    is_usable = ops.both(ops.lt(gap, 0), ops.lt(ops.abs_(apart), math.inf))
    return ops.where(is_usable, ops.limit(apart, -HUGE, -TINY), gap)


def after_condition(margin: Node, met: Node) -> Node:
    """Joins a margin with that of its antecedent.

    A point where `met` is negative ranks below every other, and climbs toward meeting it.
    """
    far_below = ops.mul(ops.add(ops.log(ops.neg(met)), 100), _UNMET)
    return ops.where(ops.lt(met, 0), ops.slopes(far_below, met, ops.constant(True, BOOL)), margin)


def _disjunction(parts: Sequence[Node]) -> Node:
    """Gives each true part a gradient, since a counterexample must make all of them false."""
    to_break = reduce(ops.add, [ops.at_most(part, 0) for part in parts])
    return ops.where(ops.lt(to_break, 0), to_break, reduce(ops.minimum, parts))


def _exists(body: Node, guard: Node | None, axes: Axes) -> Node:
    body = guarded(body, guard, HUGE)
    to_break = ops.sum_(ops.at_most(body, 0), axes=axes)
    return ops.where(ops.lt(to_break, 0), to_break, _bounded(ops.min_(body, axes=axes), body, axes))


def _conjunction(parts: Sequence[Node]) -> Node:
    """Returns the greatest margin, with the gradient of a soft maximum."""
    worst = reduce(ops.maximum, parts)
    pulls = [_pull(part, worst) for part in parts]
    total = reduce(ops.add, pulls)
    pairs = [
        x for part, pull in zip(parts, pulls, strict=True) for x in (part, ops.div(pull, total))
    ]
    return ops.slopes(worst, *pairs)


def _forall(body: Node, guard: Node | None, axes: Axes) -> Node:
    body = guarded(body, guard, -HUGE)
    if not axes:
        return body
    worst = ops.restore_axes(_hard_forall(body, None, axes), axes)
    pull = _pull(body, worst)
    share = ops.div(pull, ops.restore_axes(ops.sum_(pull, axes=axes), axes))
    return ops.view(ops.slopes(worst, body, share), axes=tuple(range(axes[0])))


def _pull(part: Node, worst: Node) -> Node:
    """Returns a conjunct's weight in the gradient of `and`, which is 1 for the worst.

    The nearest boundary is often not the one that can be reached, so near rivals pull too.
    """
    softness = ops.local(key=SOFTNESS, type=Type(REAL, (), True))
    return ops.exp(ops.div(ops.sub(part, worst), ops.add(ops.mul(ops.abs_(worst), softness), TINY)))


def _bounded(extremum: Node, body: Node, axes: Axes) -> Node:
    return extremum if ops.never_empty(body, axes) else ops.finite(extremum)


MARGIN = Logic(
    compare=_compare_probabilities,
    flag=lambda flag: ops.where(flag, ops.constant(-HUGE, REAL), HUGE),
    conjunction=_conjunction,
    disjunction=_disjunction,
    forall=_forall,
    exists=_exists,
    unknown=0,
)


def _compare_with_slack(relation: str, a: Node, b: Node) -> Node:
    """Returns the gap of an inequality, shifted by the slack that the runtime sets."""
    if "<" not in relation:
        return _compare(relation, a, b)
    slack = ops.local(key=SLACK, type=Type(REAL, (), True))
    return ops.sub(ops.finite(ops.sub(*logarithms.as_logits(a, b))), slack)


def _hard_forall(body: Node, guard: Node | None, axes: Axes) -> Node:
    return _bounded(ops.max_(guarded(body, guard, -HUGE), axes=axes), body, axes)


# The margin of a query. Its `and` is a plain maximum, since a line search needs the true slope.
# It aims inside each inequality, so as not to creep along a boundary, and its sign is no verdict.
AIM = replace(
    MARGIN, compare=_compare_with_slack, conjunction=fold(ops.maximum), forall=_hard_forall
)
