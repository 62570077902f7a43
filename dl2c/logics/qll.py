"""Quantitative Linear Logic: signed differences, joined by a soft maximum and a soft minimum."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from dl2c.ir import logarithms, ops
from dl2c.ir.node import Node
from dl2c.ir.types import REAL
from dl2c.logics.record import Axes, Logic, guarded, positive_option


def qll(p: float = 5.0) -> Logic:
    p = positive_option("p", p)
    return Logic(
        compare=_compare,
        # What is simply true or false drops out of a connective, or decides it.
        flag=lambda flag: ops.where(flag, ops.constant(-math.inf, REAL), math.inf),
        conjunction=partial(_join, p=p),
        disjunction=partial(_join, p=-p),
        forall=partial(_quantify, p=p),
        exists=partial(_quantify, p=-p),
        loss=lambda x: ops.where(ops.eq(ops.abs_(x), math.inf), ops.relu(ops.sign(x)), x),
        expands_linf=False,
        unknown=math.nan,
    )


def _compare(relation: str, a: Node, b: Node) -> Node:
    gap = ops.sub(a, b)
    return gap if "<" in relation else ops.abs_(gap) if relation == "=" else ops.neg(ops.abs_(gap))


def _join(parts: Sequence[Node], p: float) -> Node:
    """Returns the soft maximum of the parts, or their soft minimum if `p` is negative."""
    scaled = [ops.mul(part, p) for part in parts]
    peak = ops.detach(ops.finite(reduce(ops.maximum, scaled)))
    total = reduce(ops.add, [ops.exp(ops.sub(part, peak)) for part in scaled])
    return ops.mul(ops.add(ops.log(total), peak), 1 / p)


def _quantify(body: Node, guard: Node | None, axes: Axes, p: float) -> Node:
    return ops.mul(ops.logsumexp(guarded(ops.mul(body, p), guard, -math.inf), axes=axes), 1 / p)


def _compare_unsaturated(relation: str, a: Node, b: Node) -> Node:
    """Compares logits, which keep a gradient where a probability has rounded to 0 or 1."""
    return _compare(relation, *logarithms.as_logits(a, b))


# How far a formula is from changing, which gives `count` its slope.
SIGNED = replace(qll(), compare=_compare_unsaturated)
