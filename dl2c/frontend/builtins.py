"""The built-in functions. Each one's Python signature is its signature in a spec."""

import math
from collections.abc import Callable
from dataclasses import replace

from dl2c.diagnostics import Fault
from dl2c.frontend import arithmetic, gradient, image_functions
from dl2c.frontend.context import as_axis, as_integer, as_size
from dl2c.frontend.values import (
    Value,
    apply,
    as_number,
    as_real,
    describe,
    everywhere,
    fill_masked,
    joint_axes,
    joint_defined,
    literal,
    of_size,
    promote,
    reduction,
    unmasked,
)
from dl2c.ir import logarithms, ops, sizes
from dl2c.ir.node import Node, Op
from dl2c.ir.types import BOOL, INT, REAL

Builtin = Callable[..., Value]


def _unary(function: Callable[[Node], Node], kind: str = "real") -> Builtin:
    return lambda x: replace(apply(function, as_real(x)), kind=kind)


def chosen_axes(x: Value, axis: Value | None) -> list[int] | None:
    """Returns the axes that an `axis` argument names, or None for all of them."""
    if axis is None:
        return None
    unmasked(x, "reduced along one axis")
    listed = ops.value_of(axis.node) if axis.rank == 1 and axis.dtype is INT else None
    chosen = [axis] if listed is None else [of_size(int(item)) for item in listed]
    return sorted({as_axis(item, x.rank) for item in chosen})


def _reduce(op: Op, x: Value, axis: Value | None, neutral: float = 0) -> Value:
    if x.dtype is INT and math.isinf(neutral):
        neutral = ops.INT_LIMIT if neutral > 0 else -ops.INT_LIMIT
    return reduction(op, fill_masked(x, neutral), chosen_axes(x, axis))


def _norm(op: Op) -> Builtin:
    return lambda x, axis=None: _reduce(op, as_real(x), axis)


def _sum(x: Value, axis: Value | None = None) -> Value:
    total = _reduce(ops.sum_, as_number(x), axis)
    return replace(total, kind="prob") if x.kind == "prob" else total


def _mean(x: Value, axis: Value | None = None) -> Value:
    if x.mask:
        count = _sum(x.mask.moved(x.mask.filled(x.mask.axes, x.shape)))
    else:
        axes = chosen_axes(x, axis)
        count = of_size(sizes.count(x.shape if axes is None else [x.shape[a] for a in axes]))
    mean = arithmetic.divide(_sum(as_real(x), axis), count)
    return replace(mean, kind="prob") if x.kind == "prob" else mean


def _extremum(along: Op, pairwise: Op, neutral: float) -> Builtin:
    def extremum(x: Value, *others: Value, axis: Value | None = None) -> Value:
        if not others:
            return replace(_reduce(along, as_number(x), axis, neutral), kind=x.kind)
        if axis:
            raise Fault("give either several terms or an axis, not both")
        for other in others:
            a, b = promote(x, other)
            x = apply(pairwise, a, b)
            if a.bounds and b.bounds:
                pick = sizes.larger if neutral < 0 else sizes.smaller
                x = replace(
                    x, bounds=(pick(a.bounds[0], b.bounds[0]), pick(a.bounds[1], b.bounds[1]))
                )
        return x

    return extremum


def _clamp(x: Value, low: Value, high: Value) -> Value:
    return apply(
        lambda x, low, high: ops.at_most(ops.at_least(x, low), high), *promote(x, low, high)
    )


def _normalise(op: Op, kind: str) -> Builtin:
    def normalise(x: Value, axis: Value | None = None) -> Value:
        chosen = chosen_axes(x, axis)[0] if axis else as_axis(of_size(-1), x.rank)  # type: ignore[index]
        if x.mask and x.rank > 1:
            unmasked(x, "normalised along one axis")
        whole = fill_masked(as_real(x), -math.inf)
        return whole.computed(op(whole.node, axis=len(whole.axes) + chosen), kind=kind, mask=x.mask)

    return normalise


_softmax, _log_softmax = _normalise(ops.softmax, "prob"), _normalise(ops.log_softmax, "logprob")
_exp, _log = _unary(ops.exp), _unary(logarithms.log)


def probabilities(x: Value) -> Value:
    """Lowers `x.p`, which is a softmax, a sigmoid or an exponential, as the kind of `x` says."""
    if x.kind in ("logits", "multilabel"):
        is_choice = x.kind == "logits" and x.shape[-1:] not in ((), (1,))
        return _softmax(x) if is_choice else _unary(ops.sigmoid, "prob")(x)
    if x.kind == "real":
        raise Fault(
            f"`.p` and `.logp` need logits, logprob or prob, but this is {describe(x)}",
            "declare the model or input as `logits`, or write `softmax(...)`",
        )
    return x if x.kind == "prob" else replace(_exp(x), kind="prob")


def log_probabilities(x: Value) -> Value:
    return replace(_log(probabilities(x)), kind="logprob")


def _expectation(p: Value, terms: Value, axis: Value | None) -> Value:
    """Returns the sum of p times terms, where 0 times an infinity is 0."""

    def weighted(p: Node, term: Node) -> Node:
        vanishes = ops.both(ops.eq(p, 0), ops.ne(ops.finite(term), term))
        return ops.mul(p, ops.where(vanishes, 0, term))

    return _sum(apply(weighted, *promote(as_real(p), terms)), axis)


def _check_probabilities(function: str, *values: Value) -> None:
    for value in values:
        if value.kind in ("logits", "logprob", "multilabel"):
            raise Fault(f"`{function}` takes probabilities, not {value.kind}", "add `.p`")


def _kl(p: Value, q: Value, axis: Value | None = None) -> Value:
    _check_probabilities("kl", p, q)
    return _expectation(p, arithmetic.subtract(_log(p), _log(q)), axis)


def _cross_entropy(p: Value, q: Value, axis: Value | None = None) -> Value:
    _check_probabilities("cross_entropy", p, q)
    return arithmetic.negate(_expectation(p, _log(q), axis))


def _argmax(x: Value, axis: Value | None = None) -> Value:
    x = as_number(unmasked(x, "given to `argmax`"))
    if axis is None:
        x, axis = _reshape(x, of_size(-1)), of_size(0)
    chosen = as_axis(axis, x.rank)
    if x.shape[chosen] == 0:
        raise Fault("an empty term has no largest element")
    return x.computed(
        ops.argmax(x.node, axis=len(x.axes) + chosen),
        bounds=(0, sizes.normal(x.shape[chosen] - 1)),
        defined=_defined_without_nan(x),
    )


def _defined_without_nan(x: Value) -> Value | None:
    """Marks a result that depends on the order of `x` as unknown where `x` holds a NaN."""
    if x.dtype is not REAL:
        return x.defined
    return joint_defined([x], everywhere(apply(lambda v: ops.eq(v, v), replace(x, defined=None))))


def _class(x: Value) -> Value:
    # One element out of a vector is more often a slip than a binary classifier.
    if not x.rank and (x.kind == "real" or x.node.op not in (ops.output, ops.input_)):
        raise Fault(f"`class` needs a vector of scores, but this is a scalar {x.dtype}")
    if x.kind != "real" and x.shape[-1:] in ((), (1,)):
        x = _two_classes(unmasked(x, "given to `class`") if x.rank else _reshape(x, of_size(1)))
    label = _argmax(x, of_size(-1))
    if x.dtype is REAL:
        label = replace(label, node=ops.argmax(x.node, **label.node.attrs, kind=x.kind))
    return replace(label, scores=as_real(x))


def _two_classes(x: Value) -> Value:
    """Returns the scores of classes 0 and 1, from that of class 1. A tie goes to class 0."""
    if x.kind in ("logits", "multilabel"):
        kind, other = "logits", ops.broadcast_to(ops.constant(ops.TINY, REAL), x.node.shape)
    else:
        kind, x = "prob", probabilities(x)
        other = ops.add(
            ops.sub(1, x.node), ops.where(ops.eq(x.node, 0.5), ops.constant(1e-7, REAL), 0)
        )
    return x.computed(ops.concat(other, x.node, axis=x.node.rank - 1), kind=kind)


def _concat(*parts: Value, axis: Value | None = None) -> Value:
    if len(parts) > 2 and axis is None and parts[0].rank > 1 and parts[-1].size is not None:
        parts, axis = parts[:-1], parts[-1]
    if not parts:
        raise Fault("`concat` needs at least one term")
    vectors = [_reshape(x, of_size(1)) if not x.rank else unmasked(x, "joined") for x in parts]
    if len({x.dtype for x in vectors}) > 1:
        vectors = promote(*vectors)
    chosen = as_axis(axis or of_size(0), vectors[0].rank)
    if len({(x.rank, *x.shape[:chosen], *x.shape[chosen + 1 :]) for x in vectors}) > 1:
        shapes = " and ".join(sizes.show(x.shape) for x in vectors)
        raise Fault(f"cannot join shapes {shapes} along axis {chosen}")
    axes = joint_axes(vectors)
    bounds = None
    if all(x.bounds and all(map(sizes.is_static, x.bounds)) for x in vectors):
        ends = [end for x in vectors for end in x.bounds or ()]
        bounds = min(ends), max(ends)
    return Value(
        ops.concat(*(x.filled(axes) for x in vectors), axis=len(axes) + chosen),
        axes,
        kind=parts[0].kind if len({x.kind for x in parts}) == 1 else "real",
        defined=joint_defined(parts),
        bounds=bounds,
        weak=all(x.weak for x in parts),
        is_set=all(x.is_set and x.rank > 1 for x in parts),
        is_label=all(x.is_label for x in parts),
    )


def stack(items: list[Value]) -> Value:
    """Stacks the items of a list literal along a new first axis."""
    if not items:
        return literal([], INT)
    if len({item.shape for item in items}) > 1:
        shapes = dict.fromkeys(sizes.show(item.shape) for item in items)
        raise Fault(
            f"the items of a list must have one shape, but these have {' and '.join(shapes)}",
            "pad the short rows, and exclude the padding with a guard",
        )
    rows = [unmasked(x, "an item of a list") for x in items]
    return _concat(*(x.moved(ops.restore_axes(x.node, [len(x.axes)])) for x in rows))


def _reshape(x: Value, *shape: Value) -> Value:
    x = unmasked(x, "reshaped")
    wanted = [as_size(size, "a size") for size in shape]
    total = sizes.count(x.shape)
    if wanted.count(-1) == 1 and (rest := sizes.count(n for n in wanted if n != -1)) != 0:
        static = sizes.is_static(total) and sizes.is_static(rest)
        missing = total // rest if static else sizes.normal(total / rest)
        if sizes.is_static(missing) or missing.is_integer:
            wanted[wanted.index(-1)] = missing
    if sizes.count(wanted) != total or any(sizes.at_most(n, -1) for n in wanted):
        raise Fault(f"cannot reshape {sizes.show(x.shape)} to {sizes.show(tuple(wanted))}")
    return x.moved(ops.reshape(x.node, shape=(*(axis.size for axis in x.axes), *wanted)))


def _rounding(op: Op) -> Builtin:
    return lambda x: apply(op, x) if x.dtype is REAL else as_number(x)


def _sign(x: Value) -> Value:
    x = as_number(x)
    if x.dtype is INT:
        return replace(apply(ops.sign, x), bounds=(-1, 1))
    # The op gives 0 at NaN. The floor of this clamp is NaN there, and otherwise 0.
    return apply(
        lambda v: ops.add(ops.sign(v), ops.floor(ops.at_most(ops.at_least(v, 0), 0))),
        x,
    )


def _where(condition: Value, a: Value, b: Value) -> Value:
    if condition.dtype is not BOOL:
        if condition.kind not in ("prob", "multilabel"):
            raise Fault(
                f"`where` takes a condition first, but this is {describe(condition)}",
                "compare it with something, as in `where(x > 0, a, b)`",
            )
        condition = apply(lambda p: ops.lt(0.5, p), probabilities(condition))
    sides = [a, b] if a.dtype is b.dtype is BOOL else promote(a, b)
    chosen = apply(ops.where, condition, *(replace(x, defined=None) for x in sides))
    if a.defined or b.defined:  # an index that is out of range matters only where it is chosen
        flags = [x.defined or literal(True, BOOL) for x in sides]
        is_known = fill_masked(apply(ops.where, replace(condition, defined=None), *flags), True)
        chosen = replace(chosen, defined=joint_defined([chosen], everywhere(is_known)))
    first, second = (x.bounds for x in sides)
    if first and second and chosen.dtype is INT:
        ends = sizes.smaller(first[0], second[0]), sizes.larger(first[1], second[1])
        chosen = replace(chosen, bounds=ends)
    return replace(chosen, kind=a.kind if a.kind == b.kind else "real")


def _one_hot(label: Value, classes: Value) -> Value:
    label = as_integer(unmasked(label, "given to `one_hot`"), "the label of `one_hot`")
    count = as_size(classes, "the number of classes")
    if sizes.at_most(count, 0):
        raise Fault("`one_hot` needs at least one class")
    if label.size is not None and (
        sizes.at_most(label.size, -1) or sizes.at_most(count, label.size)
    ):
        raise Fault(f"there is no label {label.size} among {count} classes, which count from 0")
    column = label.moved(ops.restore_axes(label.node, [label.node.rank]))
    hits = apply(ops.eq, column, Value(ops.iota(size=count)))
    low, high = label.bounds or (-1, count)
    if not (sizes.at_most(0, low) and sizes.at_most(high + 1, count)):
        found = reduction(ops.some, replace(hits, defined=None), [label.rank])
        hits = replace(hits, defined=joint_defined([hits], everywhere(found)))
    return as_real(hits)


def _cumsum(x: Value, axis: Value | None = None) -> Value:
    x = as_number(unmasked(x, "given to `cumsum`"))
    return x.computed(ops.cumsum(x.node, len(x.axes) + as_axis(axis or of_size(-1), x.rank)))


def _sort(x: Value, axis: Value | None = None) -> Value:
    x = as_number(unmasked(x, "sorted"))
    node = ops.sort(x.node, axis=len(x.axes) + as_axis(axis or of_size(-1), x.rank))
    return x.moved(node, defined=_defined_without_nan(x))


def _dot(a: Value, b: Value) -> Value:
    if a.rank != 1 or a.shape != b.shape:
        raise Fault(
            f"`dot` takes two vectors of one length, but these are {describe(a)} and {describe(b)}",
            "write `a @ b` for a matrix product, or `sum(a * b)` to add up every product",
        )
    return _sum(arithmetic.multiply(a, b))


def transpose(x: Value, first: Value | None = None, second: Value | None = None) -> Value:
    x, order = unmasked(x, "transposed"), list(range(x.node.rank))
    if first and second:
        a, b = (len(x.axes) + as_axis(axis, x.rank) for axis in (first, second))
        order[a], order[b] = b, a
    elif first or x.rank > 2:
        hint = "name the two axes to swap, as in `transpose(x, 0, 1)`"
        raise Fault(f"it is not clear which axes of {describe(x)} to swap", hint)
    elif x.rank == 2:
        order[-2:] = order[-1], order[-2]
    return x.moved(ops.view(x.node, axes=tuple(order)), is_set=False)


# A query's bindings may have these names, as they could before the language did.
LATER_BUILTINS: dict[str, Builtin] = {
    "grad": gradient.grad,
    "sin": _unary(ops.sin),
    "cos": _unary(ops.cos),
    "tan": _unary(ops.tan),
    "atan2": lambda y, x: apply(ops.atan2, *promote(as_real(y), as_real(x))),
    "floor": _rounding(ops.floor),
    "round": _rounding(ops.round_),
    "sign": _sign,
    "where": _where,
    "one_hot": _one_hot,
    "cumsum": _cumsum,
    "sort": _sort,
    "dot": _dot,
    "transpose": transpose,
    "rotate": image_functions.rotate,
    "translate": image_functions.translate,
    "zoom": image_functions.zoom,
}
BUILTINS: dict[str, Builtin] = {
    **LATER_BUILTINS,
    "abs": lambda x: apply(ops.abs_, as_number(x)),
    "exp": _exp,
    "log": _log,
    "sqrt": _unary(ops.sqrt),
    "relu": _unary(ops.relu),
    "sigmoid": _unary(ops.sigmoid, "prob"),
    "tanh": _unary(ops.tanh),
    "clamp": _clamp,
    "min": _extremum(ops.min_, ops.minimum, math.inf),
    "max": _extremum(ops.max_, ops.maximum, -math.inf),
    "sum": _sum,
    "mean": _mean,
    "norm1": _norm(ops.norm1),
    "norm2": _norm(ops.norm2),
    "normInf": _norm(ops.norm_inf),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "kl": _kl,
    "cross_entropy": _cross_entropy,
    "argmax": _argmax,
    "class": _class,
    "concat": _concat,
    "reshape": _reshape,
    "real": lambda x: replace(as_real(x), kind="real"),
    "detach": lambda x: x.moved(ops.detach(x.node)) if x.dtype is REAL else x,
}
# These take formulas, so `connectives` lowers them.
FUNCTIONS = (*BUILTINS, "all", "any", "count", "xor")
CONSTANTS = {"inf": lambda: literal(math.inf, REAL), "pi": lambda: literal(math.pi, REAL)}
