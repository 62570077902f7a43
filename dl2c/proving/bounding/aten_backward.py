"""Bounds for the operations of a backward pass, which `grad` runs through a model."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c.proving.bounding.activations import ULPS, Curve
from dl2c.proving.bounding.aten_arithmetic import (
    EXP,
    FLATTENING,
    SIGMOID,
    absolute_error,
    with_mirror,
)
from dl2c.proving.bounding.aten_choices import clamp, truth, where
from dl2c.proving.bounding.aten_layers import averaging, by_channel, norm_scale, shortening_of
from dl2c.proving.bounding.aten_table import Use, along_last, back_to, bounds, cast, elementwise
from dl2c.proving.bounding.exact_values import Level
from dl2c.proving.bounding.linear_maps import Convolution, Transposed
from dl2c.proving.bounding.rounding_errors import Unbounded, unit
from dl2c.proving.bounding.tensors import Bounded, aligned, bounded, difference, over_one_base


@elementwise("tanh_backward", 2)
def tanh_backward(seed: Bounded, result: Bounded) -> Bounded:
    return seed * (bounded(1, seed.dtype) - result * result)


@elementwise("sigmoid_backward", 2)
def sigmoid_backward(seed: Bounded, result: Bounded) -> Bounded:
    return seed * result.curved(Curve(lambda y: y * (1 - y), [0.5], error_scale=absolute_error))


@elementwise("softplus_backward", 2)
def softplus_backward(seed: Bounded, x: Bounded, beta: float, threshold: float) -> Bounded:
    scale = 1 + math.exp(-threshold) / (ULPS * unit(x.dtype))
    return seed * (x * beta).curved(Curve(torch.sigmoid, FLATTENING, 0, 1, lambda x, y: scale))


@elementwise("silu_backward", 2)
def silu_backward(seed: Bounded, x: Bounded) -> Bounded:
    gate = x.curved(SIGMOID)
    return seed * (gate + sigmoid_backward(x, gate))


@elementwise("gelu_backward", 2)
def gelu_backward(seed: Bounded, x: Bounded, approximate: str = "none") -> Bounded:
    if approximate != "none":
        raise Unbounded("there are no bounds for the slope of GELU's approximation by tanh")

    def slope(own: Tensor) -> Tensor:
        return torch.special.ndtr(own) + own * (-own * own / 2).exp() / math.sqrt(2 * math.pi)

    knots = [0, *with_mirror(math.sqrt(2), 2, 3, 6)]
    return seed * x.curved(Curve(slope, knots, error_scale=lambda x, y: 1 + x))


def _is_above(a: Bounded, b: Bounded) -> Bounded:
    return truth([difference(a, b)], lambda own: own.lower > 0, lambda own: own.upper <= 0)


@bounds("threshold_backward leaky_relu_backward")
def kink_backward(use: Use, seed: Any, x: Any, setting: float, is_result: bool = False) -> Bounded:
    is_leaky, seed = use.name.startswith("leaky"), cast(seed, use.dtype)
    is_above = _is_above(*aligned(bounded(x), 0 if is_leaky else setting))
    return where(use, is_above, seed, seed * setting if is_leaky else 0)


@bounds("hardtanh_backward")
def hardtanh_backward(use: Use, seed: Any, x: Any, least: float, most: float) -> Bounded:
    x, lower, upper = aligned(bounded(x), least, most)
    return where(use, _is_above(x, lower), where(use, _is_above(upper, x), seed, 0), 0)


@bounds("elu_backward")
def elu_backward(
    use: Use, seed: Any, alpha: float, scale: float, input_scale: float, is_result: bool, x: Any
) -> Bounded:
    seed, x = cast(seed, use.dtype), cast(x, use.dtype)
    negative = clamp(x, None, 0)
    if is_result:
        slope = (negative + alpha * scale) * input_scale
    else:
        slope = (negative * input_scale).curved(EXP) * (alpha * scale * input_scale)
    if alpha * input_scale != 1:  # so the slope jumps at 0
        slope = where(use, _is_above(*aligned(x, 0)), scale, slope)
    return seed * slope


@bounds("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(use: Use, seed: Any, result: Any, dim: int, _: torch.dtype) -> Bounded:
    seeds, rows = (along_last(cast(x, use.dtype), dim) for x in (seed, result))
    if use.name.startswith("_log"):
        return back_to(seeds - rows.curved(EXP) * seeds.summed(), dim)
    return back_to(rows * (seeds - (seeds * rows).summed()), dim)


@bounds("native_batch_norm_backward")
def batch_norm_backward(
    use: Use, seed: Any, x: Any, weight: Any, mean: Any, variance: Any, *rest: Any
) -> list[Bounded | None]:
    seed, (is_training, eps, _) = cast(seed, x.dtype), rest[-3:]
    if is_training:
        raise Unbounded("there are no bounds for the slope of a norm that takes its own statistics")
    return [seed * by_channel(norm_scale(weight, variance, eps, seed.dtype), seed), None, None]


@bounds("convolution_backward")
def convolution_backward(
    use: Use, seed: Any, x: Any, weight: Any, _: Sequence[int] | None, *settings: Any
) -> list[Bounded | None]:
    seed, weight = bounded(seed), bounded(weight)
    if weight.level is not Level.CONSTANT:
        raise Unbounded("the weight of a convolution changes with the input")
    forward = Convolution(weight.quantity, [x.shape, weight.shape, seed.shape], settings[:-1])
    return [seed.linear(Transposed(forward), x.shape, shortening_of(use, "conv", seed)), None, None]


@bounds("avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward")
def average_backward(use: Use, seed: Any, x: Any, *settings: Any) -> Bounded:
    seed, name = bounded(seed), use.name.removesuffix("_backward")
    forward = averaging(name, x.shape, seed.shape, settings or [seed.shape[-2:]])
    return seed.linear(Transposed(forward), x.shape)


@bounds("slice_backward select_backward", is_exact=True)
def placed_among_zeros(use: Use, x: Bounded, *settings: Any) -> Bounded:
    whole, (_, places) = over_one_base([bounded(0, x.dtype), x])
    return whole.at(use.operator(places, *settings))
