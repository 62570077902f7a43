"""Gödel logics: and is min, or is max, and the loss is 1 - truth."""

import math
from dataclasses import replace

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.logics import t_norms
from dl2c.logics.record import Axes, Logic, choice_option, fold, guarded


def godel(implies: str = "godel") -> Logic:
    """Returns Gödel logic, in which a -> b is 1 if a <= b, and else b.

    With `implies = product`, it is min(1, b / a).
    """
    logic = t_norms.t_norm(
        conjunction=fold(ops.maximum),
        disjunction=fold(ops.minimum),
        forall=_forall,
        exists=lambda body, guard, axes: ops.min_(guarded(body, guard, math.inf), axes=axes),
        implies=lambda given, then: ops.where(ops.le(then, given), 0, then),
        loss=t_norms.falsity,
    )
    if choice_option("implies", implies, "godel", "product") == "product":
        return replace(logic, implies=t_norms.quotient, loss=t_norms.capped, sums_outermost=True)
    return logic


def s_godel() -> Logic:
    """Returns Gödel logic in which a -> b is max(1 - a, b)."""
    return replace(godel(), implies=None)


def _forall(body: Node, guard: Node | None, axes: Axes) -> Node:
    worst = ops.max_(guarded(body, guard, 0), axes=axes)
    return worst if ops.never_empty(body, axes) else ops.at_least(worst, 0)
