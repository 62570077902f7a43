"""The DL2 loss: a hinge for a comparison, a sum for and, a product for or.

Every degree is 0 if the formula is true, NaN if it is unknown, and at least TINY if it is false.
Each rule below keeps that invariant, which is Theorem 1 in floating point.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.ops import HUGE, TINY
from dl2c.ir.types import BOOL, REAL, WIDE
from dl2c.logics.record import Axes, Logic, choice_option, guarded, holds, positive_option, sum_over

# A long product is exact between 1e-8 and 1e8. Beyond, it follows its logarithm.
_TAIL = math.log(1e8)
# So few factors from [1e-6, 1e6] cannot reach TINY or HUGE, in any order.
_SHORT_PRODUCT = 4


def dl2(xi: float = 1.0, or_: str = "product") -> Logic:
    """Returns the DL2 logic. `xi` is the loss of a false flag, or of a tie under `<` or `!=`."""
    xi = positive_option("xi", xi)
    is_min = choice_option("or", or_, "product", "min") == "min"
    return Logic(
        compare=partial(hinge, xi=xi),
        flag=lambda flag: ops.where(flag, ops.constant(0, REAL), xi),
        conjunction=_conjunction,
        disjunction=_least if is_min else _disjunction,
        forall=_forall,
        forall_whole=sum_over,
        exists=partial(_least_over if is_min else _exists, xi=xi),
        unknown=math.nan,
        exact=True,
        false_is_neutral=xi == 1 and not is_min,
    )


def hinge(relation: str, a: Node, b: Node, xi: float = 1.0) -> Node:
    """Returns 0 where the comparison holds, and elsewhere by how much it fails."""
    gap = ops.abs_(ops.sub(a, b)) if relation == "=" else ops.sub(a, b)
    size = ops.constant(math.nan, REAL) if relation == "!=" else ops.limit(gap, TINY, HUGE)
    if relation in ("<", "!="):
        size = ops.where(ops.eq(a, b), xi, size)
    loss = ops.where(holds(relation, a, b), 0, size)
    return ops.slopes(loss, gap, ops.sign(loss))


def _is_true(loss: Node) -> Node:
    value = loss.args[0] if loss.op is ops.slopes else None
    if value and value.op is ops.where and value.args[1].op is ops.const:
        return value.args[0]  # a hinge or a product: reuse the comparison that made it 0
    return ops.eq(loss, 0)


def _false_beats_unknown(total: Node, of_known: Node) -> Node:
    """Returns the sum of the known parts if one is false, and else `total`, which may be NaN."""
    value = ops.where(ops.lt(0, of_known), of_known, total)
    return ops.slopes(value, total, ops.constant(True, BOOL))


def _conjunction(parts: Sequence[Node]) -> Node:
    of_known = reduce(ops.add, [ops.finite(part) for part in parts])
    return _false_beats_unknown(reduce(ops.add, parts), of_known)


def _forall(body: Node, guard: Node | None, axes: Axes) -> Node:
    body = guarded(body, guard, 0)
    if not axes:
        return body
    return _false_beats_unknown(ops.sum_(body, axes=axes), ops.nansum(body, axes=axes))


def _either(a: Node, b: Node) -> Node:
    product = ops.limit(ops.mul(a, b), TINY, HUGE)
    return ops.slopes(ops.where(ops.either(_is_true(a), _is_true(b)), 0, product), a, b, b, a)


def _disjunction(parts: Sequence[Node]) -> Node:
    if len(parts) <= _SHORT_PRODUCT:
        return reduce(_either, parts)
    log_product = reduce(ops.add, [_log(part) for part in parts])
    product, rate = _with_tails(log_product, parts[0])
    loss = ops.where(reduce(ops.either, [_is_true(part) for part in parts]), 0, product)
    return ops.slopes(loss, *(x for part in parts for x in (part, ops.div(rate, part))))


def _exists(body: Node, guard: Node | None, axes: Axes, xi: float) -> Node:
    factors = guarded(body, guard, 1)
    logs = _log(factors)
    product, rate = _with_tails(ops.sum_(logs, axes=axes), body)
    if xi != 1 and (guard or not ops.never_empty(body, axes)):
        admitted = ops.broadcast_to(guard or ops.constant(True, BOOL), factors.shape)
        product = ops.where(ops.some(admitted, axes=axes), product, xi)
    loss = ops.where(ops.eq(ops.nansum(logs, axes=axes), -math.inf), 0, product)
    slope = ops.div(ops.restore_axes(rate, axes), factors)
    sloped = ops.slopes(ops.restore_axes(loss, axes), factors, slope)
    return ops.view(sloped, axes=tuple(range(loss.rank)))


def _least(parts: Sequence[Node]) -> Node:
    return ops.where(reduce(ops.either, map(_is_true, parts)), 0, reduce(ops.minimum, parts))


def _least_over(body: Node, guard: Node | None, axes: Axes, xi: float) -> Node:
    body = guarded(body, guard, math.inf)
    least = ops.min_(body, axes=axes)
    least = ops.where(ops.eq(least, math.inf), xi, least)
    return ops.where(ops.some(ops.eq(body, 0), axes=axes), 0, least)


def _log(loss: Node) -> Node:
    return ops.log(ops.cast(loss, dtype=WIDE))  # float32 logs would drift past 1e-5


def _with_tails(log_product: Node, like: Node) -> tuple[Node, Node]:
    """Returns a product from its logarithm, and its derivative by that logarithm.

    Beyond 1e8 and below 1e-8 it follows the logarithm, so it neither overflows nor vanishes.
    """
    inner = ops.limit(log_product, -_TAIL, _TAIL)
    beyond = ops.add(ops.abs_(ops.sub(log_product, inner)), 1)
    shrink = ops.where(ops.lt(log_product, 0), ops.mul(beyond, beyond), 1)
    rate = ops.div(ops.exp(inner), shrink)
    return ops.like(ops.mul(rate, beyond), like), ops.like(rate, like)
