"""Bounds for sums, products and smooth functions of one element."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dl2c.proving.bounding.activations import ULPS, Curve
from dl2c.proving.bounding.aten_table import (
    Use,
    along_last,
    back_to,
    bounds,
    cast,
    elementwise,
    kept_whole,
)
from dl2c.proving.bounding.linear_maps import Averaging
from dl2c.proving.bounding.rounding_errors import magnitude, unit
from dl2c.proving.bounding.tensors import SQUARE, Bounded, aligned, bounded, enclosed, rising
from dl2c_runtime.regions.box import Box


def absolute_error(size: Tensor, height: Tensor) -> float:
    """A `Curve.error_scale` for a function whose error does not shrink with its value."""
    return 1.0


def _of_operand(size: Tensor, height: Tensor) -> Tensor:
    return size


def _of_exponent(size: Tensor, height: Tensor) -> Tensor:
    return size.clamp(max=750) * height


def _softplus(x: Tensor) -> Tensor:
    return -functional.logsigmoid(-x)


def with_mirror(*knots: float) -> list[float]:
    return [*knots, *(-x for x in knots)]


# Besides turning and inflection points, knots stand where a curve flattens out.
FLATTENING = [0.0, *with_mirror(1, 2, 3.5, 6, 12)]
RECIPROCAL = Curve(torch.reciprocal, has_pole=True)
EXP = Curve(torch.exp, least=0, error_scale=_of_exponent)
SIGMOID = Curve(torch.sigmoid, FLATTENING, 0, 1, absolute_error, rises=True)
SOFTPLUS = Curve(_softplus, FLATTENING, least=0, error_scale=absolute_error, rises=True)
CURVES = {
    "exp": EXP,
    "expm1": Curve(torch.expm1, least=-1, error_scale=lambda x, y: 1 + _of_exponent(x, y)),
    "log": Curve(torch.log, error_scale=absolute_error),
    "log1p": Curve(torch.log1p, error_scale=absolute_error),
    "log2": Curve(torch.log2, error_scale=absolute_error),
    "log10": Curve(torch.log10, error_scale=absolute_error),
    "sqrt": Curve(torch.sqrt, least=0),
    "rsqrt": Curve(torch.rsqrt, least=0),
    "reciprocal": RECIPROCAL,
    "square": SQUARE,
    "sigmoid": SIGMOID,
    "tanh": Curve(
        torch.tanh, [0.0, *with_mirror(0.5, 1, 2, 3, 6)], -1, 1, absolute_error, rises=True
    ),
    "erf": Curve(torch.erf, [0.0, *with_mirror(0.5, 1, 2, 3)], -1, 1, absolute_error, rises=True),
    "atan": Curve(torch.atan, FLATTENING, error_scale=absolute_error, rises=True),
    "sin": Curve(torch.sin, (), -1, 1, lambda x, y: 1 + x, period=2 * math.pi),
    "cos": Curve(torch.cos, (), -1, 1, lambda x, y: 1 + x, period=2 * math.pi),
    "silu": Curve(
        functional.silu,
        [-1.278464542761074, *with_mirror(2.399357280515468), *FLATTENING],
        error_scale=_of_operand,
    ),
    "mish": Curve(
        functional.mish,
        [-1.1924312145154952, -2.2563763963607935, 1.4905711794854284, *FLATTENING],
        error_scale=_of_operand,
    ),
    "hardswish": Curve(functional.hardswish, [-3, -1.5, 0, 3], error_scale=_of_operand),
}
_GELUS = {
    kind: Curve(
        partial(functional.gelu, approximate=kind),
        [turn, 0, *with_mirror(bend, 3, 6)],
        error_scale=_of_operand,
    )
    for kind, turn, bend in [
        ("none", -0.7517915246935645, math.sqrt(2)),
        ("tanh", -0.7524614220710163, 1.4185040087908283),
    ]
}
for _name, _curve in CURVES.items():
    elementwise(_name)(partial(Bounded.curved, curve=_curve))


@elementwise("gelu")
def gelu(x: Bounded, approximate: str = "none") -> Bounded:
    return x.curved(_GELUS[approximate])


@elementwise("elu")
def elu(x: Bounded, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Bounded:
    def function(own: Tensor) -> Tensor:
        return scale * own.where(own > 0, alpha * torch.expm1(input_scale * own.clamp(max=0)))

    return x.curved(Curve(function, FLATTENING, error_scale=lambda x, y: abs(alpha * scale)))


@elementwise("celu")
def celu(x: Bounded, alpha: float = 1) -> Bounded:
    return elu(x, alpha, 1, 1 / alpha)


@elementwise("softplus")
def softplus(x: Bounded, beta: float = 1, threshold: float = 20) -> Bounded:
    # Past the threshold, torch returns x itself.
    scale = (1 + math.exp(-threshold) / (ULPS * unit(x.dtype))) / abs(beta)
    least = 0 if beta > 0 else -math.inf
    knots = [knot / beta for knot in FLATTENING]
    return x.curved(
        Curve(lambda own: _softplus(own * beta) / beta, knots, least, math.inf, lambda x, y: scale)
    )


@bounds("log_sigmoid_forward")
def log_sigmoid(use: Use, x: Any) -> list[Bounded | None]:
    return [-(-bounded(x)).curved(SOFTPLUS), None]


@elementwise("tan")
def tan(x: Bounded) -> Bounded:
    return x.curved(CURVES["sin"]) * x.curved(CURVES["cos"]).curved(RECIPROCAL)


@elementwise("atan2", 2)
def atan2(y: Bounded, x: Bounded) -> Bounded:
    error = 4 * ULPS * max(unit(x.dtype), 2.0**-24)

    def enclose(y: Box, x: Box) -> Box:
        lower, upper = torch.stack([torch.atan2(a, b) for a in y for b in x]).aminmax(dim=0)
        meets_cut = (x.lower <= 0) & (y.lower <= 0) & (y.upper >= 0)
        lower, upper = lower.masked_fill(meets_cut, -math.pi), upper.masked_fill(meets_cut, math.pi)
        return Box(lower - error, upper + error)

    return enclosed([y, x], enclose)


@elementwise("add", 2)
def add(a: Bounded, b: Bounded, alpha: float = 1) -> Bounded:
    return a + (b if alpha == 1 else b * alpha)


@elementwise("sub", 2)
def sub(a: Bounded, b: Bounded, alpha: float = 1) -> Bounded:
    return a - (b if alpha == 1 else b * alpha)


@elementwise("rsub", 2)
def rsub(a: Bounded, b: Bounded, alpha: float = 1) -> Bounded:
    return sub(b, a, alpha)


elementwise("mul", 2)(Bounded.__mul__)
elementwise("neg", is_exact=True)(Bounded.__neg__)


@elementwise("addcmul", 3)
def addcmul(x: Bounded, a: Bounded, b: Bounded, value: float = 1) -> Bounded:
    return add(x, a * b, value)


@bounds("div floor_divide")
def div(use: Use, a: Any, b: Any, rounding_mode: str | None = None) -> Bounded:
    a, b = aligned(cast(a, use.dtype), cast(b, use.dtype))
    mode = "floor" if use.name == "floor_divide" else rounding_mode
    if use.dtype.is_floating_point:
        quotient = a * b.curved(RECIPROCAL)
        return enclosed([quotient], rising(getattr(torch, mode))) if mode else quotient

    def enclose(a: Box, b: Box) -> Box:
        ends = torch.stack([x.div(y, rounding_mode=mode) for x in a for y in b]).aminmax(dim=0)
        is_exact = (b.lower * b.upper > 0) & (magnitude(a) < 2**22)
        return Box(*(end.where(is_exact, torch.nan) for end in ends))

    return enclosed([a, b], enclose)


@bounds("remainder")
def remainder(use: Use, a: Any, b: Any) -> Bounded:
    times = div(use, a, b, "floor")
    return kept_whole(cast(a, use.dtype) - times * cast(b, use.dtype))


@bounds("pow")
def power(use: Use, base: Any, exponent: Any) -> Bounded:
    x = cast(base, use.dtype)
    if not isinstance(exponent, int | float):
        return (x.curved(CURVES["log"]) * cast(exponent, use.dtype)).curved(EXP)
    curve = Curve(
        lambda own: own.pow(exponent),
        knots=[0],
        least=-math.inf if exponent % 2 == 1 else 0,
        error_scale=lambda x, y: (
            y * abs(exponent) * (1 + (exponent % 0.5 != 0) * (x + 1e-300).log().abs())
        ),
        has_pole=exponent < 0,
    )
    return x if exponent == 1 else kept_whole(x.curved(SQUARE if exponent == 2 else curve))


@bounds("sum nansum")
def total(use: Use, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Bounded:
    rows = along_last(cast(x, use.dtype), dim)
    result = kept_whole(rows.summed())

    def enclose(terms: Box, own: Box) -> Box:
        """Keeps a sum of whole numbers exact, so that a count can be proved to reach its limit."""
        ends = []
        for parts, end in zip(terms, own, strict=True):
            parts = parts.unflatten(1, (result.size, rows.shape[-1]))
            is_exact = (parts == parts.round()).all(2) & (parts.abs().sum(2) < 2**23) & (end == end)
            ends.append(parts.sum(2).where(is_exact, end))
        return Box(*ends)

    return enclosed([rows, result], enclose, result).reshaped(use.shape)


def mean_of_last(x: Bounded) -> Bounded:
    return x.summed() * (1 / x.shape[-1] if x.shape[-1] else math.nan)


@bounds("mean")
def mean(use: Use, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Bounded:
    return mean_of_last(along_last(cast(x, use.dtype), dim)).reshaped(use.shape)


@bounds("cumsum")
def cumsum(use: Use, x: Any, dim: int, dtype: Any = None) -> Bounded:
    rows = along_last(cast(x, use.dtype), dim)
    count = rows.shape[-1]
    by_row = Averaging(lambda own: own.cumsum(1), [rows.size // max(1, count), count], count)
    running = rows.linear(by_row, rows.shape)
    return back_to(kept_whole(running), dim)
