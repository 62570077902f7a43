"""Bounds for the layers of networks: products, convolutions, pooling, norms and softmax."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dl2c.proving.bounding.activations import ULPS
from dl2c.proving.bounding.aten_arithmetic import CURVES, EXP, SIGMOID, SOFTPLUS, mean_of_last
from dl2c.proving.bounding.aten_choices import maximum, tournament
from dl2c.proving.bounding.aten_table import Use, along_last, back_to, bounds, cast, kept_whole
from dl2c.proving.bounding.exact_values import Level
from dl2c.proving.bounding.linear_maps import Averaging, Convolution, Dense
from dl2c.proving.bounding.rounding_errors import Unbounded, magnitude, shortening, unit
from dl2c.proving.bounding.tensors import Bounded, bounded, enclosed, exact_sum
from dl2c_runtime.regions.box import Box

Sizes = list[int] | tuple[int, ...]
_MOST_CELLS = 2  # a sampled point that may cross more pixels is bounded by the image's extremes


def shortening_of(use: Use, operation: str, x: Bounded) -> float:
    """Returns the extra relative error of each product, if torch runs it in TF32 or bfloat16."""
    return shortening(operation, use.device) if x.dtype is torch.float32 else 0.0


def _transposed(x: Bounded) -> Bounded:
    return x.moved(lambda places: places.mT)


def _matrix_product(use: Use, a: Bounded, b: Bounded) -> Bounded:
    """Bounds `a @ b`, where both have the axes stack, row and column."""
    shape, extra = (*a.shape[:2], b.shape[2]), shortening_of(use, "matmul", a)
    if not a.shape[2]:
        return bounded(0, a.dtype).expanded(shape)
    if b.level is Level.CONSTANT:
        return a.linear(Dense(b.quantity, b.shape), shape, extra)
    if a.level is Level.CONSTANT:
        return _transposed(_matrix_product(use, _transposed(b), _transposed(a)))
    terms = a.moved(lambda x: x[:, :, None]) * b.moved(lambda x: x.mT[:, None])
    return (
        _noisy(terms, [terms], lambda own: extra * 1.01 * magnitude(own)).summed().reshaped(shape)
    )


@bounds("mm bmm mv dot")
def product(use: Use, a: Any, b: Any) -> Bounded:
    a, b = bounded(a), bounded(b)
    a = a.reshaped((1, 1, *a.shape)[-3:])
    b = b.reshaped((1, *b.shape, 1) if len(b.shape) == 1 else (1, *b.shape)[-3:])
    return kept_whole(_matrix_product(use, a, b)).reshaped(use.shape)


@bounds("addmm baddbmm addmv")
def product_and_sum(use: Use, bias: Any, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> Any:
    result = product(use, a, b)
    result = result if alpha == 1 else result * alpha
    if beta != 1 or alpha != 1 or bounded(bias).level >= result.level:
        # The bias may enter the sum first, and so take part in every rounding.
        bias, error = bounded(bias) * beta, (a.shape[-1] + 2) * unit(use.dtype) * 1.01
        bias = _noisy(bias, [bias], lambda own: error * magnitude(own))
    return result + bias


@bounds("convolution")
def convolution(use: Use, x: Any, weight: Any, bias: Any, *settings: Any) -> Bounded:
    x, weight = bounded(x), bounded(weight)
    if weight.level is not Level.CONSTANT:
        raise Unbounded("the weight of a convolution changes with the input")
    linear = Convolution(weight.quantity, [x.shape, weight.shape, use.shape], settings)
    result = x.linear(linear, use.shape, shortening_of(use, "conv", x))
    return result if bias is None else result + by_channel(bias, result)


def by_channel(values: Any, like: Bounded) -> Bounded:
    """Reshapes one value for each channel so that it broadcasts against `like`."""
    return cast(values, like.dtype).reshaped([like.shape[1], *[1] * (len(like.shape) - 2)])


def averaging(name: str, shape: Sizes, result: Sizes, settings: Sequence[Any]) -> Averaging:
    """Returns the map of the pooling or resizing operator of that name."""
    if name.startswith("avg"):
        fan = math.prod(settings[0]) ** (int(name[-2]) // len(settings[0]))
    else:
        fan = max(math.prod(shape[-2:]), math.prod(result[-2:]))
    return Averaging(lambda own: getattr(torch.ops.aten, name)(own, *settings), shape, fan)


@bounds("avg_pool2d avg_pool3d _adaptive_avg_pool2d upsample_bilinear2d upsample_linear1d")
def averaged(use: Use, x: Any, *settings: Any) -> Bounded:
    x = bounded(x)
    result = x.linear(averaging(use.name, x.shape, use.shape, settings), use.shape)
    if not use.name.startswith("upsample"):
        return result
    # Its weights are rounded too, even those that should be 0.
    error = ULPS * max(use.shape[2:] + x.shape[2:]) * max(unit(x.dtype), 2.0**-24)
    return _noisy(
        result, [x], lambda own: (error * magnitude(own).amax(1, True)).expand(-1, result.size)
    )


@bounds("max_pool2d_with_indices", is_exact=True)
def max_pool(
    use: Use,
    x: Bounded,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> list[Bounded | None]:
    stride, places = stride or kernel, x.all_places
    like = torch.empty(x.shape, device="meta")
    counts = torch.max_pool2d(like, kernel, stride, padding, dilation, ceil_mode).shape[-2:]

    def windows(axis: int) -> Tensor:
        """Returns the indices in each window along one axis.

        An index in the padding is replaced by another of its window, which leaves the maximum
        alone.
        """
        starts = torch.arange(counts[axis], device="cpu")[:, None] * stride[axis % len(stride)]
        steps = (
            torch.arange(kernel[axis % len(kernel)], device="cpu") * dilation[axis % len(dilation)]
        )
        own = starts + steps - padding[axis % len(padding)]
        is_inside = (own >= 0) & (own < x.shape[axis - 2])
        return own.where(is_inside, own.where(is_inside, 0).amax(1, keepdim=True))

    cells = places[..., windows(0)[:, None, :, None], windows(1)[None, :, None, :]].flatten(-2)
    return [tournament(x.at(cells), maximum).reshaped(cells.shape[:-1]), None]


@bounds("adaptive_max_pool2d", is_exact=True)
def adaptive_max_pool(use: Use, x: Bounded, counts: Sequence[int]) -> list[Bounded | None]:
    if any(size % count for size, count in zip(x.shape[-2:], counts, strict=True)):
        raise Unbounded("there are no bounds for adaptive max pooling with windows that overlap")
    return max_pool(use, x, [size // n for size, n in zip(x.shape[-2:], counts, strict=True)])


def norm_scale(weight: Any, variance: Any, eps: float, dtype: torch.dtype) -> Bounded:
    """Returns the factor of each channel of a BatchNorm in eval mode."""
    scale = (cast(variance, dtype) + eps).curved(CURVES["rsqrt"])
    return scale if weight is None else scale * cast(weight, dtype)


@bounds("native_batch_norm cudnn_batch_norm _native_batch_norm_legit_no_training")
def batch_norm(
    use: Use, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    x, eps = bounded(x), rest[-1]
    if len(rest) == 3 and rest[0]:  # as instance normalisation calls it
        if x.shape[0] != 1:
            raise Unbounded("a BatchNorm takes its statistics from the batch")
        return group_norm(use, x, weight, bias, 1, x.shape[1], 0, x.shape[1], eps)
    scale = norm_scale(weight, variance, eps, x.dtype)
    shift = -(scale * cast(mean, x.dtype))
    shift = shift if bias is None else shift + cast(bias, x.dtype)
    return [x * by_channel(scale, x) + by_channel(shift, x), None, None, None]


@bounds("_weight_norm_interface")
def weight_norm(use: Use, direction: Any, length: Any, dim: int = 0) -> list[Bounded | None]:
    direction, length = bounded(direction), bounded(length)
    others = [axis for axis in range(len(direction.shape)) if axis != dim]
    squares = along_last(direction * direction, others).summed().reshaped(length.shape)
    return [direction * (length * squares.curved(CURVES["rsqrt"])), None]


def _standardised(rows: Bounded, eps: float) -> Bounded:
    """Standardises the last axis, with allowances that cover a variance computed in one pass."""
    count, error = rows.shape[-1], (2 * rows.shape[-1] + ULPS) * unit(rows.dtype)
    offsets = rows - mean_of_last(rows)

    def noise(own: Box) -> Tensor:
        return error * magnitude(own).unflatten(1, (-1, count)).square().mean(2)

    variance = _noisy(mean_of_last(offsets * offsets), [rows], noise, least=0)
    offsets = _noisy(offsets, [rows], lambda own: ULPS * unit(rows.dtype) * magnitude(own))
    return offsets * (variance + eps).curved(CURVES["rsqrt"])


@bounds("native_layer_norm")
def layer_norm(use: Use, x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    x = bounded(x)
    result = _standardised(along_last(x, range(-len(shape), 0)), eps).reshaped(x.shape)
    result = result if weight is None else result * cast(weight, x.dtype)
    return [result if bias is None else result + cast(bias, x.dtype), None, None]


@bounds("native_group_norm")
def group_norm(use: Use, x: Any, weight: Any, bias: Any, batch: int, *rest: Any) -> Any:
    x, (groups, eps) = bounded(x), rest[-2:]
    rows = x.reshaped([batch * groups, x.size // (batch * groups)])
    result = _standardised(rows, eps).reshaped(x.shape)
    result = result if weight is None else result * by_channel(weight, x)
    return [result if bias is None else result + by_channel(bias, x), None, None]


def _noisy(
    x: Bounded, inputs: list[Bounded], noise: Any, least: float = -math.inf, most: float = math.inf
) -> Bounded:
    """Returns x with an error of up to `noise(bounds of inputs)`, kept from `least` to `most`."""

    def enclose(own: Box, *others: Box) -> Box:
        unknown = own.lower * 0 + own.upper * 0 + noise(*others) * 0  # NaN, or else 0
        return Box(unknown + least, unknown + most)

    return enclosed([x, *inputs], enclose, x, lambda own, *others: noise(*others))


def _log_sum(rows: Bounded) -> Bounded:
    """Returns the log-sum-exp of the last axis, in real arithmetic."""

    def join(a: Bounded, b: Bounded) -> Bounded:
        def enclose(a: Box, b: Box) -> Box:
            lower, upper = (torch.logaddexp(*ends) for ends in zip(a, b, strict=True))
            error = ULPS * torch.finfo(lower.dtype).eps * (1 + magnitude(Box(lower, upper)))
            return Box(lower - error, upper + error)

        return enclosed(
            [a, b], enclose, exact_sum(b, _real(exact_sum(a, b, True)).curved(SOFTPLUS))
        )

    return tournament(rows, join)


def _real(x: Bounded) -> Bounded:
    """Marks x as float64, for a step of a formula that the model itself never computes."""
    return replace(x, dtype=torch.float64)


def _log_shares(rows: Bounded) -> Bounded:
    """Returns the log-softmax of the last axis, in real arithmetic."""
    count = rows.shape[-1]

    def enclose(own: Box) -> Box:
        lower, upper = (end.unflatten(1, (-1, count)).double() for end in own)
        error = (
            ULPS
            * torch.finfo(own.lower.dtype).eps
            * (1 + magnitude(Box(lower, upper)).amax(2, True))
        )
        ends = []
        for mine, others, sign in ((lower, upper, -1), (upper, lower, 1)):
            before, after = others.logcumsumexp(2), others.flip(2).logcumsumexp(2).flip(2)
            before, after = (
                functional.pad(x, widths, value=-math.inf)
                for x, widths in ((before, (1, -1)), (after, (-1, 1)))
            )
            share = functional.logsigmoid(mine - torch.logaddexp(before, after))
            ends.append((share + sign * count * error).clamp(max=0).flatten(1).to(own.lower.dtype))
        return Box(*ends)

    return enclosed([rows], enclose, exact_sum(rows, _log_sum(rows).expanded(rows.shape), True))


@bounds("_softmax _safe_softmax _log_softmax")
def softmax(use: Use, x: Any, dim: int, *_: Any) -> Bounded:
    rows = along_last(cast(x, use.dtype), dim)
    error = (rows.shape[-1] + 2 * ULPS) * unit(use.dtype)
    if use.name == "_log_softmax":
        shares = _log_shares(rows)
        result = _noisy(
            shares,
            [shares, rows],
            lambda own, scores: error * (1 + magnitude(own) + magnitude(scores)),
            most=0,
        )
    else:
        if rows.shape[-1] == 2:
            shares = _real(exact_sum(rows, rows.moved(lambda x: x.flip(-1)), True)).curved(SIGMOID)
        else:
            shares = _real(_log_shares(rows)).curved(EXP)
        result = _noisy(shares, [shares], lambda own: torch.full_like(own.lower, error), 0, 1)
    return back_to(replace(result, dtype=use.dtype), dim)


@bounds("logsumexp")
def logsumexp(use: Use, x: Any, dim: Any, keepdim: bool = False) -> Bounded:
    rows = along_last(bounded(x), dim)
    result, error = _log_sum(rows), (rows.shape[-1] + 2 * ULPS) * unit(use.dtype)
    return _noisy(result, [result], lambda own: error * (ULPS + magnitude(own))).reshaped(use.shape)


@bounds("_scaled_dot_product_flash_attention_for_cpu")
def attention(use: Use, *operands: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    if any(operands[3:]):
        raise Unbounded("there are no bounds for causal attention")
    lead = operands[0].shape[:-2]
    query, key, value = (
        bounded(x).reshaped([math.prod(lead), *x.shape[-2:]]) for x in operands[:3]
    )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _matrix_product(use, query, _transposed(key)) * scale
    scores = scores.reshaped([*lead, *scores.shape[1:]])
    scores = scores if attn_mask is None else scores + attn_mask
    shares = softmax(replace(use, dtype=query.dtype), scores, -1)
    result = _matrix_product(use, shares.reshaped([math.prod(lead), *scores.shape[-2:]]), value)
    return [result.reshaped([*lead, *result.shape[1:]]), None]


@bounds("grid_sampler_2d")
def sampled(use: Use, image: Any, grid: Any, mode: int, padding: int, aligns: bool) -> Bounded:
    """Bounds `grid_sample`.

    Between pixels the image is bilinear. So its extremes in a box lie where the box's sides and the
    lines through the pixels cross.
    """
    if mode or padding:
        raise Unbounded("there are bounds only for bilinear sampling with zeros outside")
    image, grid = bounded(image), bounded(grid)
    sizes, error = image.shape[:1:-1], ULPS * max(unit(use.dtype), 2.0**-24)

    def enclose(pixels: Box, points: Box) -> Box:
        lanes, extent = max(len(pixels.lower), len(points.lower)), pixels.lower.new_tensor(sizes)
        scale = (extent - 1) / 2 if aligns else extent / 2
        first, last = (
            (end.expand(lanes, -1).reshape(-1, *grid.shape[1:]) + side * error * 2) * scale
            + (extent - 1) / 2
            for end, side in zip(points, (-1, 1), strict=True)
        )
        lattice = [
            first,
            *((first.floor() + 1 + n).minimum(last) for n in range(_MOST_CELLS)),
            last,
        ]
        lattice = [(x - (extent - 1) / 2) / scale for x in lattice]
        grids = [torch.stack([x[..., 0], y[..., 1]], -1) for x in lattice for y in lattice]
        is_near = (last.floor() - first.floor() <= _MOST_CELLS).all(-1)[:, None]
        ends = []
        for end, sign in zip(pixels, (-1, 1), strict=True):
            own = sign * end.expand(lanes, -1).reshape(-1, *image.shape[1:])
            anywhere = own.amax((2, 3), keepdim=True).clamp(min=0)
            values = (functional.grid_sample(own, x, align_corners=aligns) for x in grids)
            most = torch.stack(list(values)).amax(0).where(is_near, anywhere)
            noise = error * max(sizes) * own.abs().amax((2, 3), keepdim=True)
            ends.append(
                sign * (most + noise + (first + last).sum(-1)[:, None] * 0).reshape(lanes, -1)
            )
        return Box(*ends)

    return enclosed([image, grid], enclose, shape=use.shape)
