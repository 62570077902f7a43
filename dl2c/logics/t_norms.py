"""What the t-norm logics share. A degree here is -log(truth), which the code calls a surprise.

It is 0 for truth 1 and infinite for truth 0, and it keeps its precision near both.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from dl2c.ir import logarithms, ops
from dl2c.ir.node import Node, Op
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
    """Returns the logic that has these connectives, and the atoms that all t-norms share."""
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
    """Returns the DL2 loss of the comparison."""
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
    """Returns -log(1 - t), given -log t."""
    value = ops.neg(ops.log1m_exp(ops.neg(surprise)))
    return ops.slopes(value, surprise, ops.div(-1, ops.expm1(surprise)))


def falsity(surprise: Node) -> Node:
    """Returns 1 - t, given -log t."""
    return ops.neg(ops.expm1(ops.neg(surprise)))


def capped(surprise: Node) -> Node:
    return ops.limit(surprise, 0, ops.HUGE)


def quotient(given: Node, then: Node) -> Node:
    """Returns the degree of a -> b as min(1, b / a), where 0 -> 0 is true."""
    gap = ops.sub(then, given)
    value = ops.where(ops.le(then, given), 0, gap)
    return ops.slopes(value, gap, ops.sign(value))


def probabilistic_sum(parts: Sequence[Node]) -> Node:
    """Returns the degree of a disjunction whose truth is a + b - ab."""
    none = reduce(ops.add, [complement(part) for part in parts])
    return _either(parts, reduce(ops.minimum, parts), none, lambda own: reduce(ops.add, own))


def probabilistic_sum_over(body: Node, guard: Node | None, axes: Axes) -> Node:
    body = guarded(body, guard, math.inf)

    def over(reduction: Op, x: Node) -> Node:
        return ops.restore_axes(reduction(x, axes=axes), axes)

    least = over(ops.min_, body)
    is_rare = ops.seldom(ops.lt(_RARE, least))
    value = _either(
        [body],
        least,
        over(ops.sum_, complement(body)),
        lambda own: over(ops.sum_, ops.where(is_rare, own[0], 1)),
    )
    return ops.view(value, axes=tuple(a for a in range(body.rank) if a not in axes))


def _either(
    parts: Sequence[Node], least: Node, none: Node, total: Callable[[Sequence[Node]], Node]
) -> Node:
    """Returns the degree of a disjunction, given that of its negation, which is `none`.

    Where every part is nearly false, `none` is lost in rounding, and the truths just add up.
    """
    is_rare, shift = ops.seldom(ops.lt(_RARE, least)), ops.detach(ops.finite(least))
    gaps = [ops.sub(shift, part) for part in parts]
    rest = ops.where(is_rare, ops.log(total([ops.exp(gap) for gap in gaps])), 0)
    common = complement(none)
    shares = [ops.where(is_rare, ops.exp(ops.sub(gap, rest)), 0) for gap in gaps]
    pairs = (x for pair in zip(parts, shares, strict=True) for x in pair)
    value = ops.where(is_rare, ops.sub(shift, rest), common)
    return ops.slopes(value, common, ops.invert(is_rare), *pairs)
