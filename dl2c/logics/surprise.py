"""What the t-norm logics share. A degree here is a surprise, -log(truth).

It is 0 for truth 1 and infinite for truth 0, and it keeps its precision near both.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from dl2c.ir import logarithms, ops
from dl2c.ir.node import Node
from dl2c.ir.types import REAL
from dl2c.logics.dl2 import hinge
from dl2c.logics.record import Axes, Join, Logic, Quantify, guarded, holds, sum_over

# With truths all below exp(-this), their products are lost in rounding.
_RARE = 20.0


def t_norm(
    *,
    conjunction: Join,
    disjunction: Join,
    forall: Quantify,
    exists: Quantify,
    loss: Callable[[Node], Node],
    implies: Callable[[Node, Node], Node],
) -> Logic:
    return Logic(
        compare=compare,
        compare_integers=compare,
        flag=lambda flag: ops.where(flag, ops.constant(0, REAL), math.inf),
        is_class=is_class,
        likely=likely,
        negation=complement,
        conjunction=conjunction,
        disjunction=disjunction,
        forall=forall,
        forall_whole=sum_over,
        exists=exists,
        implies=implies,
        loss=loss,
        unknown=math.nan,
    )


def compare(relation: str, a: Node, b: Node) -> Node:
    """The DL2 loss of the comparison."""
    if a.dtype is REAL:
        return hinge(relation, a, b)
    return ops.cast(ops.invert(holds(relation, a, b)), dtype=REAL)


def likely(p: Node, negated: bool) -> Node:
    return ops.neg((logarithms.log_complement if negated else logarithms.log)(p))


def is_class(scores: Node, label: Node, kind: str, negated: bool) -> Node:
    if kind == "prob":
        return likely(ops.pick(scores, label), negated)
    if kind != "logprob":
        scores = logarithms.by_rows(lambda row: ops.log_softmax(row, axis=row.rank - 1), scores)
    logp = ops.pick(scores, label)
    return ops.neg(logarithms.log_of_others(logp, scores) if negated else logp)


def complement(surprise: Node) -> Node:
    """Of 1 - truth."""
    near_true = ops.log(falsity(surprise))
    near_false = ops.log1p(ops.neg(ops.exp(ops.neg(surprise))))
    value = ops.neg(ops.where(ops.lt(surprise, math.log(2)), near_true, near_false))
    return ops.slopes(value, surprise, ops.div(-1, ops.expm1(surprise)))


def falsity(surprise: Node) -> Node:
    """1 - truth."""
    return ops.neg(ops.expm1(ops.neg(surprise)))


def capped(surprise: Node) -> Node:
    return ops.limit(surprise, 0, ops.HUGE)


def quotient(given: Node, then: Node) -> Node:
    """min(1, b / a), where 0 -> 0 is true."""
    gap = ops.sub(then, given)
    value = ops.where(ops.le(then, given), 0, gap)
    return ops.slopes(value, gap, ops.sign(value))


def probabilistic_sum(parts: Sequence[Node]) -> Node:
    least = reduce(ops.minimum, parts)
    shift = ops.detach(ops.finite(least))
    share = reduce(ops.add, [ops.exp(ops.sub(shift, part)) for part in parts])
    none = reduce(ops.add, [complement(part) for part in parts])
    return ops.where(ops.lt(_RARE, least), ops.sub(shift, ops.log(share)), complement(none))


def probabilistic_sum_over(body: Node, guard: Node | None, axes: Axes) -> Node:
    body = guarded(body, guard, math.inf)
    as_sum = ops.neg(ops.logsumexp(ops.neg(body), axes=axes))
    return ops.where(
        ops.lt(_RARE, as_sum), as_sum, complement(ops.sum_(complement(body), axes=axes))
    )
