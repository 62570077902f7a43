"""The operators that onnxruntime's quantiser writes.

Integer levels that depend on the data are held as floats, and rounding has the slope 1. So a
gradient passes through a quantised model, while its values stay those of the integers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dl2c.onnx_models.operators import onnx_arithmetic, onnx_layers, onnx_recurrent
from dl2c.onnx_models.operators.onnx_arithmetic import DTYPES, slope_of

_FLOAT_OPERATORS = {**onnx_arithmetic.OPERATORS, **onnx_layers.OPERATORS}
_BEYOND_LEVELS = 2.0**33


def gives_levels(operator: str, has_levels: bool) -> bool:
    """Whether an operator gives integers as floats, given whether its first input holds them."""
    if operator.startswith("QLinear") or operator.endswith("QuantizeLinear"):
        return True
    return has_levels and operator not in ("Cast", "DequantizeLinear")


def _along(axis: int, x: Tensor, values: Tensor, block_size: int = 0) -> Tensor:
    """Returns a scale or a zero point in the shape that broadcasts to `x`."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if values.ndim > 1:
        return values
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _levels(scaled: Tensor, zero: Tensor | None, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Rounds scaled values to the levels of the zero point's type, with the slope 1."""
    # A zero point that is a float comes from DynamicQuantizeLinear, whose levels are bytes.
    limits = torch.iinfo(dtype if zero is None or zero.is_floating_point() else zero.dtype)
    # A quantised mask has infinities and NaN. onnxruntime gives NaN the lowest level.
    scaled = _exact(scaled).nan_to_num(-_BEYOND_LEVELS, _BEYOND_LEVELS, -_BEYOND_LEVELS)
    rounded = scaled.detach().round() + slope_of(scaled)
    return (rounded if zero is None else rounded + _exact(zero)).clamp(limits.min, limits.max)


def _exact(x: Tensor) -> Tensor:
    """Returns `x` in a float type that holds the levels and their products exactly."""
    return x if x.dtype is torch.float64 else x.float()


def _centred(x: Tensor, zero: Tensor | None, axis: int = 0, block_size: int = 0) -> Tensor:
    return _exact(x) if zero is None else _exact(x) - _exact(_along(axis, x, zero, block_size))


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    if output_dtype and output_dtype not in DTYPES:
        raise NotImplementedError(f"the element type {output_dtype}")
    zero = None if zero is None else _along(axis, x, zero, block_size)
    scaled = x / _along(axis, x, scale, block_size)
    return _levels(scaled, zero, DTYPES.get(output_dtype, torch.uint8))


def _dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, block_size: int = 0
) -> Tensor:
    scaled = _centred(x, zero, axis, block_size) * _along(axis, x, scale, block_size)
    return scaled.to(scale.dtype)


def _dynamic_quantize(x: Tensor) -> list[Tensor]:
    low, high = x.detach().amin().clamp(max=0), x.detach().amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = (-low / scale).clamp(0, 255).round()
    return [_levels(x / scale, zero), scale, zero]


def _alike(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


def _integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return torch.matmul(*_alike(_centred(a, a_zero, -2), _centred(b, b_zero, -1)))


def _integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    operands = _alike(_centred(x, x_zero), _centred(weight, weight_zero))
    return onnx_layers.OPERATORS["Conv"](*operands, **attributes)


def _linear_product(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    factor = _exact(_along(-2, a, a_scale)) * _exact(b_scale) / _exact(scale)
    return _levels(_integer_product(a, b, a_zero, b_zero) * factor, zero)


def _linear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = _integer_conv(x, weight, x_zero, weight_zero, **attributes)
    sums = sums if bias is None else sums + _along(1, sums, bias)
    return _levels(sums * _along(1, sums, x_scale * weight_scale / scale), zero)


def _linear_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = _integer_product(a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    sums, factor = sums if bias is None else sums + bias, alpha * a_scale * b_scale
    return sums * factor if scale is None else _levels(sums * (factor / scale), zero)


def _between_levels(name: str) -> Callable[..., Tensor]:
    """Returns the float operator of that name, for inputs and an output that are levels."""

    def operator(*inputs: Tensor, channels_last: int = 0, **attributes: Any) -> Tensor:
        if channels_last:
            raise NotImplementedError("channels_last")
        # Each operand has a scale and a zero point, and so has the output, whose zero is optional.
        *operands, scale, zero = inputs if len(inputs) % 3 == 2 else (*inputs, None)
        result = _FLOAT_OPERATORS[name](*_dequantized(operands), **attributes)
        return _levels(result / scale, zero)

    return operator


def _dequantized(triples: Any) -> list[Tensor]:
    return [_dequantize(*triples[i : i + 3]) for i in range(0, len(triples), 3)]


def _linear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor,
    **attributes: Any,
) -> Tensor:
    shares = _FLOAT_OPERATORS["Softmax"](_dequantize(x, x_scale, x_zero), **attributes)
    # onnxruntime multiplies by the whole part of the scale's inverse.
    return _levels(shares * scale.reciprocal().floor(), zero)


def _linear_concat(scale: Tensor, zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    return _levels(torch.cat(_dequantized(parts), axis) / scale, zero)


def _linear_where(condition: Tensor, *rest: Tensor) -> Tensor:
    *operands, scale, zero = rest
    a, b = _dequantized(operands)
    return _levels(torch.where(condition, a, b) / scale, zero)


def _dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    first_h: Tensor | None,
    first_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    **attributes: Any,
) -> list[Tensor]:
    def product_with(
        weight: Tensor, weight_scale: Tensor, weight_zero: Tensor
    ) -> onnx_recurrent.Product:
        def product(x: Tensor, direction: int, rows: slice) -> Tensor:
            levels, scale, zero = _dynamic_quantize(x)
            sums = _integer_product(levels, weight[direction], zero, weight_zero[direction])
            return (sums * (scale * weight_scale[direction])).to(x.dtype)[..., rows]

        return product

    products = [product_with(w, w_scale, w_zero), product_with(r, r_scale, r_zero)]
    return onnx_recurrent.lstm_with(
        products, x, bias, lengths, first_h, first_c, peepholes, **attributes
    )


_BETWEEN_LEVELS = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")
OPERATORS: dict[str, Callable[..., Any]] = {
    "ConvInteger": _integer_conv,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _integer_product,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_product,
    "QuantizeLinear": _quantize,
    **{f"com.microsoft.QLinear{name}": _between_levels(name) for name in _BETWEEN_LEVELS},
    "com.microsoft.DequantizeLinear": _dequantize,
    "com.microsoft.DynamicQuantizeLSTM": _dynamic_lstm,
    "com.microsoft.QGemm": _linear_gemm,
    "com.microsoft.QLinearConcat": _linear_concat,
    "com.microsoft.QLinearSoftmax": _linear_softmax,
    "com.microsoft.QLinearWhere": _linear_where,
    "com.microsoft.QuantizeLinear": _quantize,
}
