"""Products with weights, convolutions, pooling and normalisation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dl2c.onnx_models.operators.onnx_arithmetic import widened
from dl2c.onnx_models.operators.onnx_movement import padded

Sizes = list[int] | None


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (a.mT if transA else a) @ (b.mT if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else product + (c if beta == 1 else beta * c)


def _einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


class _Window:
    """Where a kernel slides. `pads` has what comes before each axis, then what comes after."""

    def __init__(
        self, kernel: Sequence[int], strides: Sizes, dilations: Sizes, pads: Sizes
    ) -> None:
        self.rank = len(kernel)
        self.strides, self.dilations = strides or [1] * self.rank, dilations or [1] * self.rank
        self.spans = [(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)]
        self.pads = pads or [0] * 2 * self.rank

    def function(self, name: str) -> Callable[..., Tensor]:
        if self.rank > 3:
            raise NotImplementedError("more than three spatial axes")
        return getattr(F, f"{name}{self.rank}d")

    def share(self, totals: Sequence[int], auto_pad: str) -> None:
        """Sets the pads by splitting each axis's total between its two ends."""
        before = [(total + (auto_pad != "SAME_UPPER")) // 2 for total in totals]
        self.pads = before + [total - part for total, part in zip(totals, before, strict=True)]

    def pad_for(self, x: Tensor, auto_pad: str) -> None:
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], self.strides, self.spans, strict=True)
            self.share([max(0, (n - 1) // s * s + span - n) for n, s, span in axes], auto_pad)

    def overhang(self, x: Tensor, ceil_mode: int) -> list[int]:
        """Returns the extra padding for a last window that starts before the input ends."""
        after = []
        for axis, (size, stride) in enumerate(zip(x.shape[2:], self.strides, strict=True)):
            room = size + self.pads[axis] + self.pads[axis + self.rank] - self.spans[axis]
            extra = -room % stride
            after.append(extra if ceil_mode and room + extra < size + self.pads[axis] else 0)
        return [0] * self.rank + after


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _Window(weight.shape[2:], strides, dilations, pads)
    window.pad_for(x, auto_pad)
    even = window.pads[: window.rank]
    if even != window.pads[window.rank :]:
        x, even = padded(x, window.pads), [0] * window.rank
    return window.function("conv")(x, weight, bias, window.strides, even, window.dilations, group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _Window(weight.shape[2:], strides, dilations, pads)
    rank, convolve = window.rank, window.function("conv_transpose")
    full = convolve(x, weight, None, window.strides, 0, 0, group, window.dilations)
    full = padded(full, [0] * rank + (output_padding or [0] * rank))
    if output_shape:
        totals = [
            n - wanted for n, wanted in zip(full.shape[2:], output_shape[-rank:], strict=True)
        ]
        window.share([max(0, total) for total in totals], auto_pad)
        full = padded(full, [0] * rank + [max(0, -total) for total in totals])
    elif auto_pad.startswith("SAME"):
        axes = zip(full.shape[2:], x.shape[2:], window.strides, strict=True)
        window.share([max(0, n - size * stride) for n, size, stride in axes], auto_pad)
    cropped = padded(full, [-pad for pad in window.pads])
    return cropped if bias is None else cropped + _per_channel(bias, x)


def _max_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
    *,
    outputs: int,
) -> Any:
    window = _Window(kernel_shape, strides, dilations, pads)
    window.pad_for(x, auto_pad)
    overhang = window.overhang(x, ceil_mode)
    real = x if x.is_floating_point() else x.float()  # bytes, which have no -inf to pad with
    real = padded(padded(real, window.pads, -torch.inf), overhang, -torch.inf)
    arguments = real, kernel_shape, window.strides, 0, window.dilations
    if outputs == 1 or storage_order:
        return window.function("max_pool")(*arguments).to(x.dtype)
    largest, places = window.function("max_pool")(*arguments, return_indices=True)
    # torch counts within one padded channel, and ONNX within the whole input.
    numbers = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    numbers = padded(padded(numbers, window.pads), overhang).flatten(2)
    return largest.to(x.dtype), numbers.gather(2, places.flatten(2)).reshape(places.shape)


@widened
def _average_pool(
    x: Tensor,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    window = _Window(kernel_shape, strides, dilations, pads)
    if set(window.dilations) != {1}:
        raise NotImplementedError("dilations")
    window.pad_for(x, auto_pad)
    overhang = window.overhang(x, ceil_mode)

    def pooled(x: Tensor, fill: float) -> Tensor:
        x = padded(padded(x, window.pads, fill), overhang)
        return window.function("avg_pool")(x, kernel_shape, window.strides)

    if not any(window.pads + overhang):
        return pooled(x, 0)
    ones = torch.ones(1, 1, *x.shape[2:], dtype=x.dtype, device=x.device)
    return pooled(x, 0) / pooled(ones, count_include_pad)


def _global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)


def _global_max_pool(x: Tensor) -> Tensor:
    return x.amax(tuple(range(2, x.ndim)), keepdim=True)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (x.ndim - 1 - values.ndim))


@widened
def _batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise NotImplementedError("training mode")
    gain = scale * (variance + epsilon).rsqrt()
    return x * _per_channel(gain, x) + _per_channel(bias - mean * gain, x)


def _instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5
) -> Tensor:
    normal = F.layer_norm(x, x.shape[2:], eps=epsilon)
    return normal * _per_channel(scale, x) + _per_channel(bias, x)


def _group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    groups = x.reshape(len(x), num_groups, -1)
    normal = F.layer_norm(groups, groups.shape[2:], eps=epsilon)
    # Before opset 21 the scale and the bias have an element for each group, not each channel.
    normal = normal.reshape(len(x), len(scale), -1)
    return (normal * scale[:, None] + bias[:, None]).reshape(x.shape)


@widened
def _rms_normalization(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    mean_square = x.square().mean(tuple(range(axis % x.ndim, x.ndim)), keepdim=True)
    return x * (mean_square + epsilon).rsqrt() * scale


@widened
def _lp_normalization(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return divided_unless_zero(x, torch.linalg.vector_norm(x, p, axis, keepdim=True))


def divided_unless_zero(x: Tensor, norm: Tensor) -> Tensor:
    return x / torch.where(norm == 0, 1, norm)


def _layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    scaled = F.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


@widened
def _local_response_normalization(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = padded(x.square().movedim(1, -1), [(size - 1) // 2, size // 2])
    return x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_normalization,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GlobalAveragePool": _global_average_pool,
    "GlobalMaxPool": _global_max_pool,
    "GroupNormalization": _group_normalization,
    "InstanceNormalization": _instance_normalization,
    "LRN": _local_response_normalization,
    "LayerNormalization": _layer_normalization,
    "LpNormalization": _lp_normalization,
    "MaxPool": _max_pool,
    "RMSNormalization": _rms_normalization,
}
