"""Logarithms of probabilities, taken before a softmax or a sigmoid can round to 0 or 1."""

import math
from collections.abc import Callable

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.recursion import recursive

_FAVOURITE = -0.5  # at most one class has a greater log-probability


def log(p: Node) -> Node:
    """Returns log(p), from the operand of p's softmax, sigmoid or exponential if it has one."""
    return _exact_log(p) or ops.log(p)


def log_complement(p: Node) -> Node:
    """Returns log(1 - p)."""
    return _exact_log_complement(p) or ops.log1p(ops.neg(p))


def logit(p: Node) -> Node | None:
    """Returns log(p / (1 - p)), if p comes from a softmax or a sigmoid."""
    complement = _exact_log_complement(p)
    return complement and ops.sub(log(p), complement)


def as_logits(a: Node, b: Node) -> tuple[Node, Node]:
    """Returns the sides of a comparison, as logits if they are a probability and a threshold."""
    for p, threshold in ((a, b), (b, a)):
        known = ops.value_of(threshold)
        if known is not None and ((known > 0) & (known < 1)).all() and (odds := logit(p)):
            limit = ops.log(ops.div(threshold, ops.sub(1, threshold)))
            return (odds, limit) if p is a else (limit, odds)
    return a, b


def log_of_others(logp: Node, table: Node) -> Node:
    """Returns log(1 - p) for some entries `logp` of `table`, whose last axis has the classes."""

    def of_all_but_the_favourite(row: Node) -> Node:
        others = ops.where(ops.lt(_FAVOURITE, row), -math.inf, row)
        return ops.along(ops.logsumexp, others, row.rank - 1)

    rest = by_rows(of_all_but_the_favourite, table)
    return ops.where(ops.lt(_FAVOURITE, logp), rest, ops.log1p(ops.neg(ops.exp(logp))))


def by_rows(function: Callable[[Node], Node], x: Node) -> Node:
    """Applies a function along the last axis of `x`.

    If `x` only moves the rows of another tensor, the function is applied to that tensor, so that
    several uses can share the result.
    """
    source, last = x.args[0] if x.op in ops.MOVES else x, x.rank - 1
    if x.op is ops.view and x["axes"][-1] == source.rank - 1:
        return ops.view(by_rows(function, source), **x.attrs)
    if x.op in (ops.slice_, ops.take) and x["axis"] != last:
        return x.op(by_rows(function, source), *x.args[1:], **x.attrs)
    if x.op in (ops.reshape, ops.expand) and source.shape[-1:] == x.shape[-1:]:
        inner = by_rows(function, source)
        return x.op(inner, **{**x.attrs, "shape": (*x.shape[:-1], inner.shape[-1])})
    return function(x)


@recursive
def _exact_log(p: Node) -> Node | None:
    if p.op is ops.softmax:
        return ops.log_softmax(*p.args, **p.attrs)
    if p.op is ops.exp:
        return p.args[0]
    if p.op is ops.sigmoid:
        return ops.log_sigmoid(p.args[0])
    if p.op not in (*ops.MOVES, ops.sum_, ops.max_, ops.min_, ops.detach):
        return None
    inner = _exact_log(p.args[0])
    op = ops.logsumexp if p.op is ops.sum_ else p.op
    return inner and op(inner, *p.args[1:], **p.attrs)


@recursive
def _exact_log_complement(p: Node) -> Node | None:
    if p.op is ops.softmax and p["axis"] == p.rank - 1:
        return log_of_others(table := log(p), table)
    if p.op is ops.sigmoid:
        return ops.log_sigmoid(ops.neg(p.args[0]))
    inner = _exact_log_complement(p.args[0]) if p.op in (*ops.MOVES, ops.detach) else None
    return inner and p.op(inner, *p.args[1:], **p.attrs)
