"""Elementwise operators and reductions."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# By their numbers in onnx.TensorProto.
DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    11: torch.float64,
    12: torch.uint32,
    13: torch.uint64,
}
_HALVES = (torch.float16, torch.bfloat16)


def widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes an operator work in float32 on halves, whose squares and sums overflow early."""

    @wraps(function)
    def operator(x: Tensor, *rest: Any, **attributes: Any) -> Tensor:
        if x.dtype not in _HALVES:
            return function(x, *rest, **attributes)
        wide = [y.float() if getattr(y, "dtype", None) in _HALVES else y for y in (x, *rest)]
        return function(*wide, **attributes).to(x.dtype)

    return operator


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor) -> Tensor:
        return function(x)

    return operator


def _folding(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def operator(*operands: Tensor) -> Tensor:
        return reduce(function, operands)

    return operator


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, axes: list[int] | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        over = tuple(np.ravel([] if axes is None else axes).tolist())
        if not x.ndim or (not over and noop_with_empty_axes):
            return function(x[None], (0,), False).to(x.dtype)
        return function(x, over or tuple(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return widened(operator)


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _product(x: Tensor, axes: tuple[int, ...], keep: bool) -> Tensor:
    x = reduce(lambda x, axis: x.prod(axis, keepdim=True), axes, x)
    return x if keep else x.squeeze(axes)


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return operator


def _normalising(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return operator


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _sign(x: Tensor) -> Tensor:
    """Returns the sign with the gradient of tanh, so that a binarised network can be searched."""
    if not x.is_floating_point():
        return x.sign()
    return x.detach().sign() + slope_of(x.tanh())


def slope_of(x: Tensor) -> Tensor:
    """Returns zeros that have the gradient of `x`."""
    return x - x.detach()


@widened
def _mean(*operands: Tensor) -> Tensor:
    return reduce(torch.add, operands) / len(operands)


def _mod(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return a.fmod(b) if fmod else a.remainder(b)


def _clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


def _cast(x: Tensor, to: int, saturate: int = 1, *, precision: torch.dtype | None) -> Tensor:
    if to not in DTYPES:
        raise NotImplementedError(f"the element type {to}")
    return x.to((precision or DTYPES[to]) if DTYPES[to].is_floating_point else DTYPES[to])


def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def _shrink(x: Tensor, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x.abs() <= lambd, 0, x - bias * x.sign()).to(x.dtype)


def _thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


def _swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * (alpha * x).sigmoid()


def _dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode and ratio:
        raise NotImplementedError("training mode")
    return x, torch.ones_like(x, dtype=torch.bool)


def _leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


def _elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


def _celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


def _selu(
    x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return gamma * F.elu(x, alpha)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


def _cumulative_sum(x: Tensor, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = np.asarray(axis).item()
    terms = x.flip(axis) if reverse else x
    if exclusive:
        first = torch.zeros_like(terms.narrow(axis, 0, 1))
        terms = torch.cat([first, terms.narrow(axis, 0, x.shape[axis] - 1)], axis)
    sums = terms.cumsum(axis).to(x.dtype)
    return sums.flip(axis) if reverse else sums


def _top_k(x: Tensor, k: list[int], axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    ordered = x.sort(stable=True, dim=axis, descending=bool(largest))
    return [part.narrow(axis, 0, np.asarray(k).item()) for part in ordered]


_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg "
    "Reciprocal Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh"
)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "Add": _folding(torch.add),
    "And": _folding(torch.logical_and),
    "ArgMax": _position(torch.argmax),
    "ArgMin": _position(torch.argmin),
    "BitwiseAnd": _folding(torch.bitwise_and),
    "BitwiseNot": _unary(torch.bitwise_not),
    "BitwiseOr": _folding(torch.bitwise_or),
    "BitwiseXor": _folding(torch.bitwise_xor),
    "Cast": _cast,
    "CastLike": _folding(lambda x, like: x.to(like.dtype)),
    "Celu": _celu,
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Div": _folding(_divide),
    "Dropout": _dropout,
    "Elu": _elu,
    "Equal": _folding(torch.eq),
    "Gelu": _gelu,
    "Greater": _folding(torch.gt),
    "GreaterOrEqual": _folding(torch.ge),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _unary(F.hardswish),
    "Identity": _unary(lambda x: x),
    "IsInf": _is_infinite,
    "LeakyRelu": _leaky_relu,
    "Less": _folding(torch.lt),
    "LessOrEqual": _folding(torch.le),
    "LogSoftmax": _normalising(torch.log_softmax),
    "MatMul": _folding(torch.matmul),
    "Max": _folding(torch.maximum),
    "Mean": _mean,
    "Min": _folding(torch.minimum),
    "Mish": _unary(F.mish),
    "Mod": _mod,
    "Mul": _folding(torch.mul),
    "Not": _unary(torch.logical_not),
    "Or": _folding(torch.logical_or),
    "PRelu": _folding(lambda x, slope: torch.where(x < 0, x * slope, x)),
    "Pow": _folding(lambda x, exponent: x.pow(exponent).to(x.dtype)),
    "ReduceL1": _reduction(lambda x, *over: x.abs().sum(*over)),
    "ReduceL2": _reduction(lambda x, *over: torch.linalg.vector_norm(_real(x), 2, *over)),
    "ReduceLogSum": _reduction(lambda x, *over: x.sum(*over).log()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(lambda x, *over: _real(x).mean(*over)),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, *over: x.square().sum(*over)),
    "Selu": _selu,
    "Shrink": _shrink,
    "Sign": _sign,
    "Softmax": _normalising(torch.softmax),
    "Softplus": _unary(F.softplus),
    "Softsign": _unary(F.softsign),
    "Sub": _folding(torch.sub),
    "Sum": _folding(torch.add),
    "Swish": _swish,
    "ThresholdedRelu": _thresholded_relu,
    "TopK": _top_k,
    "Where": _where,
    "Xor": _folding(torch.logical_xor),
}
