"""Ops on one element at a time, with broadcasting.

A derivative may return any shape that the operand broadcasts to; the caller sums it down.
Each product with a local slope goes through `finite`. So a zero cotangent stays zero
whatever the slope, and a NaN in a branch that does not matter reaches no gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dl2c.ir.node import Node, Op
from dl2c.ir.ops.leaves import constant, value_of
from dl2c.ir.ops.movement import to_rank, view
from dl2c.ir.types import BOOL, INT, REAL, WIDE, DType, Type, broadcast

# Sums of 1e11 such values stay finite in float32, and means of 1e10 stay normal.
HUGE, TINY = 1e27, 1e-27

TORCH_DTYPES = {BOOL: "torch.bool", INT: "torch.int64", REAL: "{dtype}", WIDE: "torch.float64"}
TRITON_DTYPES = {BOOL: "tl.int1", INT: "tl.int64", REAL: "REAL", WIDE: "tl.float64"}


def align(*operands: Node | float) -> list[Node]:
    """Makes numbers constants, and gives batched operands one rank so that batches line up."""
    nodes = [operand for operand in operands if isinstance(operand, Node)]
    rank = max((node.rank for node in nodes), default=0)
    dtype = nodes[0].dtype if nodes else REAL
    aligned = [x if isinstance(x, Node) else constant(x, dtype) for x in operands]
    if any(x.batched for x in aligned):
        return [to_rank(x, rank) if x.batched else _trimmed(x) for x in aligned]
    widest = max(aligned, key=lambda x: (x.rank, _trimmed(x).rank))
    return [x if x is widest else _trimmed(x) for x in aligned]


def _trimmed(x: Node) -> Node:
    """Drops the leading axes of size 1, which broadcasting adds by itself."""
    first = next((axis for axis, size in enumerate(x.shape) if size != 1), x.rank)
    return view(x, axes=tuple(range(first, x.rank))) if first else x


def joint_type(dtype: DType, args: Sequence[Node]) -> Type:
    """Returns the type that these operands broadcast to, with this dtype."""
    return Type(dtype, broadcast(*(x.shape for x in args)), any(x.batched for x in args))


def _elementwise(
    name: str,
    torch: str | Callable[[Node], str],
    triton: str | Callable[[Node], str] | None,
    fold: Callable[..., Any] | None,
    derivative: Callable[..., Sequence[Node | None]] | None = None,
    *,
    result: DType | None = None,
    inline: tuple[int, ...] = (),
) -> Op:
    def infer(*args: Node) -> Type:
        assert len({x.dtype for x in args}) == 1, f"{name} of {[x.dtype for x in args]}"
        return joint_type(result or args[0].dtype, args)

    def simplify(*args: Node) -> Node | None:
        # How two reals compare depends on the precision of the call.
        if fold is None or (result is BOOL and args[0].dtype.is_float):
            return None
        return _fold(fold, args, result or args[0].dtype)

    return Op(
        name,
        infer,
        torch=torch,
        triton=triton,
        derivative=derivative,
        prepare=align,
        simplify=simplify,
        numpy=fold,
        inline=inline,
    )


def _fold(function: Callable[..., Any], args: Sequence[Node], dtype: DType) -> Node | None:
    values = [value_of(x) for x in args]
    if any(value is None for value in values):
        return None
    if np.broadcast(*values).size > max(np.size(value) for value in values):  # type: ignore[arg-type]
        return None  # an outer product would bloat the module
    with np.errstate(all="ignore"):
        return constant(function(*values), dtype)


def scale(g: Node, slope: Node) -> Node:
    """Returns the cotangent `g` times a local slope, kept finite."""
    known = value_of(slope)
    harmless = known is not None and bool((np.abs(known) <= 1).all())
    return mul(g, slope) if harmless else finite(mul(g, slope))


def _share(g: Node, wins: Node, ties: Node) -> Node:
    """Returns an operand's cotangent in a maximum or a minimum, which a tie splits in half."""
    return where(wins, g, where(ties, mul(g, 0.5), 0))


add: Op = _elementwise(
    "add", "{0} + {1}", "{0} + {1}", np.add, lambda g, y, a, b: [g, g], inline=(0, 1)
)
sub: Op = _elementwise(
    "sub", "{0} - {1}", "{0} - {1}", np.subtract, lambda g, y, a, b: [g, neg(g)], inline=(0, 1)
)
mul: Op = _elementwise(
    "mul",
    "{0} * {1}",
    "{0} * {1}",
    np.multiply,
    lambda g, y, a, b: [scale(g, b), scale(g, a)],
    inline=(0, 1),
)
# No operand is inlined: torch would multiply by a rounded reciprocal.
div: Op = _elementwise(
    "div",
    "{0} / {1}",
    "tm.divide({0}, {1})",
    np.divide,
    lambda g, y, a, b: [finite(div(g, b)), scale(neg(g), div(y, b))],
)
mod: Op = _elementwise(
    "mod",
    "torch.remainder({0}, {1})",
    "tm.remainder({0}, {1})",
    np.mod,
    lambda g, y, a, b: [g, scale(g, div(sub(y, a), b))],
    inline=(1,),
)
# Floor division, for integers that are not negative.
quotient = _elementwise("quotient", "{0} // {1}", "{0} // {1}", np.floor_divide, inline=(1,))
power: Op = _elementwise(
    "power",
    "{0}.pow({1})",
    "tm.power({0}, {1})",
    np.power,
    lambda g, y, a, b: [scale(g, mul(b, power(a, sub(b, 1)))), scale(g, mul(y, log(a)))],
    inline=(1,),
)
neg: Op = _elementwise("neg", "-{0}", "-{0}", np.negative, lambda g, y, x: [neg(g)])
abs_: Op = _elementwise(
    "abs", "{0}.abs()", "tl.abs({0})", np.abs, lambda g, y, x: [mul(g, sign(x))]
)
sign: Op = _elementwise(  # 0 at NaN
    "sign", "{0}.sign()", "tm.sign({0})", None
)
exp: Op = _elementwise("exp", "{0}.exp()", "tl.exp({0})", np.exp, lambda g, y, x: [scale(g, y)])
log: Op = _elementwise(
    "log", "{0}.log()", "tl.log({0})", np.log, lambda g, y, x: [finite(div(g, x))]
)
log1p = _elementwise(
    "log1p", "{0}.log1p()", "tm.log1p({0})", np.log1p, lambda g, y, x: [finite(div(g, add(x, 1)))]
)
expm1 = _elementwise(
    "expm1", "{0}.expm1()", "tm.expm1({0})", np.expm1, lambda g, y, x: [scale(g, exp(x))]
)
# log(1 - exp(x)), for x <= 0. Each of its two forms keeps its precision on one side of -log 2.
log1m_exp = _elementwise(
    "log1m_exp",
    f"torch.where({{0}} > {-math.log(2)}, (-{{0}}.expm1()).log(), (-{{0}}.exp()).log1p())",
    "tm.log1m_exp({0})",
    lambda x: np.where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x))),
    lambda g, y, x: [scale(g, div(-1, expm1(neg(x))))],
)
sqrt = _elementwise(
    "sqrt", "{0}.sqrt()", "tm.sqrt({0})", np.sqrt, lambda g, y, x: [finite(div(g, add(y, y)))]
)
sigmoid = _elementwise(
    "sigmoid",
    "{0}.sigmoid()",
    "tm.sigmoid({0})",
    lambda x: 1 / (1 + np.exp(-x)),
    lambda g, y, x: [scale(g, mul(y, sub(1, y)))],
)
log_sigmoid = _elementwise(
    "log_sigmoid",
    "torch.nn.functional.logsigmoid({0})",
    "tm.log_sigmoid({0})",
    lambda x: -np.logaddexp(0, -x),
    lambda g, y, x: [scale(g, sigmoid(neg(x)))],
)
tanh = _elementwise(
    "tanh", "{0}.tanh()", "tm.tanh({0})", np.tanh, lambda g, y, x: [scale(g, sub(1, mul(y, y)))]
)
sin: Op = _elementwise(
    "sin", "{0}.sin()", "tl.sin({0})", np.sin, lambda g, y, x: [scale(g, cos(x))]
)
cos: Op = _elementwise(
    "cos", "{0}.cos()", "tl.cos({0})", np.cos, lambda g, y, x: [scale(neg(g), sin(x))]
)
tan = _elementwise(
    "tan", "{0}.tan()", "tm.tan({0})", np.tan, lambda g, y, x: [scale(g, add(mul(y, y), 1))]
)


def _atan2_derivative(g: Node, angle: Node, y: Node, x: Node) -> list[Node]:
    square = add(mul(x, x), mul(y, y))
    return [scale(g, div(x, square)), scale(neg(g), div(y, square))]


atan2 = _elementwise(
    "atan2", "torch.atan2({0}, {1})", "tm.atan2({0}, {1})", np.arctan2, _atan2_derivative
)
floor = _elementwise("floor", "{0}.floor()", "tl.floor({0})", np.floor)
round_ = _elementwise("round", "{0}.round()", "tm.nearest({0})", np.rint)  # a tie goes to even
STEPWISE = (sign, floor, round_)  # whose slope is 0

_MAXIMUM, _MINIMUM = "tm.maximum({0}, {1})", "tm.minimum({0}, {1})"
maximum = _elementwise(
    "maximum",
    "torch.maximum({0}, {1})",
    _MAXIMUM,
    np.maximum,
    lambda g, y, a, b: [_share(g, lt(b, a), eq(a, b)), _share(g, lt(a, b), eq(a, b))],
)
minimum = _elementwise(
    "minimum",
    "torch.minimum({0}, {1})",
    _MINIMUM,
    np.minimum,
    lambda g, y, a, b: [_share(g, lt(a, b), eq(a, b)), _share(g, lt(b, a), eq(a, b))],
)
# On its bound, a clamped value still has slope 1, so a search can move it back inside.
at_least = _elementwise(
    "at_least",
    "{0}.clamp(min={1})",
    _MAXIMUM,
    np.maximum,
    lambda g, y, x, low: [where(le(low, x), g, 0), where(lt(x, low), g, 0)],
    inline=(1,),
)
at_most = _elementwise(
    "at_most",
    "{0}.clamp(max={1})",
    _MINIMUM,
    np.minimum,
    lambda g, y, x, high: [where(le(x, high), g, 0), where(lt(high, x), g, 0)],
    inline=(1,),
)
relu = _elementwise(
    "relu",
    "{0}.relu()",
    "tm.maximum({0}, tl.zeros_like({0}))",
    lambda x: np.maximum(x, 0),
    lambda g, y, x: [where(lt(0, x), g, 0)],
)
# Both bounds are numbers, and the slope is 1 everywhere: it keeps a value in range, no more.
limit = _elementwise(
    "limit",
    "{0}.clamp({1}, {2})",
    "tm.minimum(tm.maximum({0}, {1}), {2})",
    np.clip,
    lambda g, y, x, low, high: [g, None, None],
    inline=(1, 2),
)
# NaN becomes 0, and an infinity ±HUGE. The slope is 1 everywhere.
finite: Op = _elementwise(
    "finite",
    f"{{0}}.nan_to_num(0.0, {HUGE}, {-HUGE})",
    f"tm.finite({{0}}, {HUGE})",
    lambda x: np.nan_to_num(x, posinf=HUGE, neginf=-HUGE),
    lambda g, y, x: [g],
)
detach = _elementwise("detach", "{0}.detach()", "{0}", lambda x: x)


def _comparison(name: str, sign: str, fold: Callable[..., Any]) -> Op:
    text = f"{{0}} {sign} {{1}}"
    return _elementwise(name, text, text, fold, result=BOOL, inline=(0, 1))


lt: Op = _comparison("lt", "<", np.less)
le: Op = _comparison("le", "<=", np.less_equal)
eq: Op = _comparison("eq", "==", np.equal)
ne = _comparison("ne", "!=", np.not_equal)  # true at NaN
COMPARISONS = {"<": lt, "<=": le, "=": eq, "!=": ne}
both = _elementwise("both", "{0} & {1}", "{0} & {1}", np.logical_and)
either = _elementwise("either", "{0} | {1}", "{0} | {1}", np.logical_or)
invert = _elementwise("invert", "~{0}", "{0} == 0", np.logical_not)
# The flag itself. A CPU kernel skips the first branch of `where(seldom(flag), ...)` if it can.
seldom = _elementwise("seldom", "{0}", "{0}", lambda flag: flag)


def _where_type(condition: Node, a: Node, b: Node) -> Type:
    assert condition.dtype is BOOL and a.dtype is b.dtype
    return joint_type(a.dtype, (condition, a, b))


def _simplify_where(condition: Node, a: Node, b: Node) -> Node | None:
    known = value_of(condition)
    if known is not None and known.ndim == 0:
        chosen = a if known else b
        if chosen.type == _where_type(condition, a, b):
            return chosen
    if a.dtype is BOOL and value_of(b) is not None and b.rank == 0:
        return either(invert(condition), a) if value_of(b) else both(condition, a)
    return _fold(np.where, (condition, a, b), a.dtype)


where: Op = Op(
    "where",
    _where_type,
    torch="torch.where({0}, {1}, {2})",
    triton="tl.where({0}, {1}, {2})",
    derivative=lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)],
    prepare=lambda condition, a, b: align(condition, *align(a, b)),
    simplify=_simplify_where,
    numpy=np.where,
    inline=(1, 2),
)


def _simplify_cast(x: Node, dtype: DType) -> Node | None:
    if x.dtype is dtype:
        return x
    return None if x.dtype.is_float else _fold(lambda value: value, [x], dtype)


cast: Op = Op(
    "cast",
    lambda x, dtype: x.type._replace(dtype=dtype),
    torch=lambda node: f"{{0}}.to({TORCH_DTYPES[node.dtype]})",
    triton=lambda node: f"{{0}}.to({TRITON_DTYPES[node.dtype]})",
    derivative=lambda g, y, x: [cast(g, dtype=x.dtype)],
    simplify=_simplify_cast,
)
# Rounds to the precision of the second operand, which matters when a call mixes precisions.
like = Op(
    "like",
    lambda x, model: x.type._replace(dtype=model.dtype),
    torch="{0}.to({1}.dtype)",
    derivative=lambda g, y, x, model: [cast(g, dtype=x.dtype), None],
    expand=lambda x, model: cast(x, dtype=model.dtype),
)


def _along_slope(g: Node, slope: Node) -> Node:
    if slope.dtype is BOOL:
        return where(slope, g, 0)
    return mul(g, slope) if slope.op is sign else limit(finite(mul(g, slope)), -HUGE, HUGE)


def _slopes_derivative(g: Node, node: Node, value: Node, *pairs: Node) -> list[Node | None]:
    return [None, *(part for slope in pairs[1::2] for part in (_along_slope(g, slope), None))]


# slopes(value, x1, s1, x2, s2, ...) is `value`, with slope s1 with respect to x1, and so on.
# A bool slope is 1 or 0. Logics use it to define their own subgradients.
slopes = Op(
    "slopes",
    lambda value, *pairs: value.type,
    derivative=_slopes_derivative,
    expand=lambda value, *pairs: value,
)
