"""Ops along axes. A reduction takes `axes`, in rising order, and removes them."""

import math
from collections.abc import Callable
from typing import Any

from dl2c.ir import sizes
from dl2c.ir.lanes import Combine
from dl2c.ir.node import Node, Op
from dl2c.ir.ops.elementwise import (
    abs_,
    add,
    cast,
    div,
    eq,
    exp,
    finite,
    log,
    mul,
    scale,
    sqrt,
    sub,
    where,
)
from dl2c.ir.ops.leaves import iota, size, value_of
from dl2c.ir.ops.movement import flatten, put, reshape, restore_axes, slice_, take, view
from dl2c.ir.types import BOOL, INT, REAL, WIDE, Type, broadcast

Axes = tuple[int, ...]
INT_LIMIT = 2**63 - 1


def reduced_type(x: Node, axes: Axes) -> Type:
    assert list(axes) == sorted(set(axes)) and all(0 <= axis < x.rank for axis in axes)
    return x.type._replace(shape=tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def never_empty(x: Node, axes: Axes) -> bool:
    """Whether each of these axes has an element, for every value of the named sizes."""
    return all(sizes.at_most(1, x.shape[axis]) for axis in axes)


def _dims(node: Node) -> str:
    dims = [axis - node.args[0].rank for axis in node["axes"]]
    return str(dims[0] if len(dims) == 1 else dims)


def _reduction(
    name: str, torch: str | Callable[[Node], str], *, of_one_is_itself: bool = True, **rules: Any
) -> Op:
    def simplify(x: Node, axes: Axes) -> Node | None:
        if any(x.shape[axis] != 1 for axis in axes):
            return None
        alone = view(x, axes=tuple(axis for axis in range(x.rank) if axis not in axes))
        return alone if of_one_is_itself else abs_(alone)

    text = torch if callable(torch) else lambda node: torch % _dims(node)
    return Op(name, reduced_type, torch=text, simplify=simplify, **rules)


def _back(x: Node, node: Node) -> Node:
    return restore_axes(x, node["axes"])


def _extremum(name: str, neutral: float, pair: str) -> Op:
    def text(node: Node) -> str:
        x = node.args[0]
        maybe_empty = [a for a in node["axes"] if not never_empty(x, (a,))]
        if not maybe_empty:
            return f"{{0}}.a{name}({_dims(node)})"
        # torch refuses an empty axis, so each one that may be empty gains a neutral element.
        widths = [w for a in reversed(range(x.rank)) for w in (0, int(a in maybe_empty))]
        fill = ("-" if neutral < 0 else "") + ("torch.inf" if x.dtype.is_float else str(INT_LIMIT))
        return f"torch.constant_pad_nd({{0}}, {widths}, {fill}).a{name}({_dims(node)})"

    def derivative(g: Node, node: Node, x: Node) -> list[Node]:
        chosen = cast(eq(x, _back(node, node)), dtype=x.dtype)
        return [mul(chosen, _back(finite(div(g, sum_(chosen, axes=node["axes"]))), node))]

    combine = Combine(neutral, f"tm.{pair}({{0}}, {{1}})", f"tm.a{name}({{0}}, {{1}})")
    return _reduction(name, text, combine=combine, derivative=derivative)


sum_ = _reduction(
    "sum",
    "{0}.sum(%s)",
    combine=Combine(0, "{0} + {1}", "tl.sum({0}, {1}, keep_dims=True)"),
    derivative=lambda g, node, x: [_back(g, node)],
)
nansum = Op(
    "nansum",
    reduced_type,
    torch=lambda node: f"{{0}}.nansum({_dims(node)})",
    expand=lambda x, axes: sum_(where(eq(x, x), x, 0), axes=axes),
    derivative=lambda g, node, x: [where(eq(x, x), _back(g, node), 0)],
)
max_ = _extremum("max", -math.inf, "maximum")
min_ = _extremum("min", math.inf, "minimum")
every = _reduction(
    "every",
    "{0}.all(%s)",
    combine=Combine(True, "{0} & {1}", "tl.min({0}.to(tl.int32), {1}, keep_dims=True) != 0"),
)
some = _reduction(
    "some",
    "{0}.any(%s)",
    combine=Combine(False, "{0} | {1}", "tl.max({0}.to(tl.int32), {1}, keep_dims=True) != 0"),
)


def _expand_norm2(x: Node, axes: Axes) -> Node:
    wide = cast(x, dtype=WIDE)
    return cast(sqrt(sum_(mul(wide, wide), axes=axes)), dtype=REAL)


# Squares of float32 values neither overflow nor vanish in float64.
norm2 = _reduction(
    "norm2",
    "torch.linalg.vector_norm({0}, 2, %s, dtype=torch.float64).to({0}.dtype)",
    of_one_is_itself=False,
    expand=_expand_norm2,
    derivative=lambda g, node, x: [scale(_back(g, node), div(x, _back(node, node)))],
)


def _composite(name: str, expand: Callable[[Node, Axes], Node]) -> Op:
    """Returns a reduction that passes recognise by name, and that backends expand."""
    return Op(name, reduced_type, expand=expand)


def _expand_norm_inf(x: Node, axes: Axes) -> Node:
    largest = max_(abs_(x), axes=axes)
    if never_empty(x, axes):
        return largest
    return where(eq(largest, -math.inf), 0, largest)


norm1 = _composite("norm1", lambda x, axes: sum_(abs_(x), axes=axes))
norm_inf = _composite("norm_inf", _expand_norm_inf)


def _expand_logsumexp(x: Node, axes: Axes) -> Node:
    peak = finite(max_(x, axes=axes))
    return add(log(sum_(exp(sub(x, restore_axes(peak, axes))), axes=axes)), peak)


logsumexp = _reduction(
    "logsumexp",
    "{0}.logsumexp(%s)",
    expand=_expand_logsumexp,
    derivative=lambda g, node, x: [scale(_back(g, node), exp(sub(x, _back(node, node))))],
)


def along(reduction: Op, x: Node, axis: int) -> Node:
    """Reduces one axis, and keeps it with size 1."""
    return restore_axes(reduction(x, axes=(axis,)), (axis,))


def positions(rank: int, axis: int, length: sizes.Size) -> Node:
    """Returns 0, 1, 2, ... along `axis` of a tensor of that rank."""
    return view(iota(size=length), axes=put([None] * rank, axis, 0)[axis:])


def _expand_argmax(x: Node, axis: int, **_: Any) -> Node:
    index = positions(x.rank, axis, x.shape[axis])
    last = size(size=sizes.normal(x.shape[axis] - 1))
    return min_(where(eq(x, along(max_, x, axis)), index, last), axes=(axis,))


# As `class`, it has the `kind` of its scores.
argmax = Op(
    "argmax",
    lambda x, axis, **_: reduced_type(x, (axis,))._replace(dtype=INT),
    torch=lambda node: f"{{0}}.argmax({node['axis'] - node.args[0].rank})",
    expand=_expand_argmax,
)


def _expand_softmax(x: Node, axis: int) -> Node:
    raised = exp(sub(x, along(max_, x, axis)))
    return div(raised, along(sum_, raised, axis))


def _softmax_derivative(g: Node, node: Node, x: Node) -> list[Node]:
    p = finite(node)
    return [mul(p, sub(g, along(sum_, mul(g, p), node["axis"])))]


def _expand_log_softmax(x: Node, axis: int) -> Node:
    shifted = sub(x, along(max_, x, axis))
    return sub(shifted, log(along(sum_, exp(shifted), axis)))


softmax = Op(
    "softmax",
    lambda x, axis: x.type,
    torch=lambda node: f"{{0}}.softmax({node['axis'] - node.rank})",
    expand=_expand_softmax,
    derivative=_softmax_derivative,
)
log_softmax = Op(
    "log_softmax",
    lambda x, axis: x.type,
    torch=lambda node: f"{{0}}.log_softmax({node['axis'] - node.rank})",
    expand=_expand_log_softmax,
    derivative=lambda g, node, x: [sub(g, scale(along(sum_, g, node["axis"]), exp(node)))],
)


def _matmul_type(a: Node, b: Node) -> Type:
    assert a.rank == b.rank >= 2 and a.shape[-1] == b.shape[-2] and a.dtype is b.dtype is not BOOL
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Type(a.dtype, shape, a.batched or b.batched)


def _transposed(x: Node) -> Node:
    return view(finite(x), axes=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


matmul: Op = Op(
    "matmul",
    _matmul_type,
    torch="{0} @ {1}.to({0}.dtype)",
    expand=lambda a, b: sum_(
        mul(restore_axes(a, (a.rank,)), restore_axes(b, (b.rank - 2,))), axes=(a.rank - 1,)
    ),
    derivative=lambda g, node, a, b: [matmul(g, _transposed(b)), matmul(_transposed(a), g)],
)
# For gradients of values that all samples share. It has no kernel.
batch_sum = Op("batch_sum", lambda x: x.type._replace(batched=False), torch="{0}.sum(0)")


def pick(scores: Node, label: Node) -> Node:
    """Returns the score at `label` along the last axis, which stays with size 1.

    The other axes of `scores` and `label` broadcast.
    """
    shape = (*broadcast(scores.shape[:-1], label.shape[:-1]), 1)
    known = value_of(label)
    if known is not None and known.size == 1:
        return slice_(scores, axis=scores.rank - 1, start=known.item(), count=1, step=1)
    # Leading axes that the label does not vary along need no index of their own.
    lead = next((axis for axis, n in enumerate(label.shape[:-1]) if n != 1), scores.rank - 1)
    rest = scores.shape[lead:]
    index = view(label, axes=tuple(range(lead, label.rank)))
    if sizes.count(rest[:-1]) != 1:
        rows = reshape(iota(size=sizes.count(rest[:-1])), shape=(*rest[:-1], 1))
        index = add(mul(rows, size(size=rest[-1])), index)
    source = reshape(scores, shape=(*scores.shape[:lead], sizes.count(rest)))
    return reshape(take(source, flatten(index), axis=lead), shape=shape)
