"""Operators that move elements, or that work with shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dl2c.onnx_models.host_values import table
from dl2c.onnx_models.operators.onnx_arithmetic import DTYPES

_SCATTER_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}


def padded(x: Tensor, pads: Sequence[int], fill: float = 0) -> Tensor:
    """Pads the last axes. `pads` lists what comes before each, and then what comes after each."""
    if not any(pads):
        return x
    count = len(pads) // 2
    return F.pad(x, [n for axis in range(count)[::-1] for n in pads[axis::count]], value=fill)


def selected(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    return x.index_select(axis, table(positions.astype(np.int64), x))


def _pad(
    x: Tensor,
    pads: list[int],
    value: float | None = None,
    axes: list[int] | None = None,
    mode: str = "constant",
) -> Tensor:
    ends = np.zeros((2, x.ndim), int)
    ends[:, axes or slice(None)] = np.reshape(pads, (2, -1))
    added, removed = ends.clip(min=0).ravel().tolist(), ends.clip(max=0).ravel().tolist()
    if mode == "constant":
        return padded(padded(x, added, np.asarray(value or 0).item()), removed)
    x = padded(x, removed)
    for axis in np.flatnonzero((ends > 0).any(0)).tolist():
        sources = np.pad(np.arange(x.shape[axis]), ends[:, axis].clip(0), mode)  # type: ignore[call-overload]
        x = selected(x, axis, sources)
    return x


def _reshape(x: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes in (None, []) else x.squeeze(axes)


def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted(np.ravel(axes) % (x.ndim + np.size(axes))):
        x = x.unsqueeze(int(axis))
    return x


def _transpose(x: Tensor, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(range(x.ndim))[::-1])


def _concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def _split(
    x: Tensor, split: list[int] | None = None, axis: int = 0, num_outputs: int = 0, *, outputs: int
) -> Sequence[Tensor]:
    if not split:  # the last parts take what is left, which may be nothing
        size, part = x.shape[axis], -(-x.shape[axis] // outputs)
        split = [max(0, min(part, size - i * part)) for i in range(outputs)]
    return x.split(split, axis)


def _slice(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    cuts = zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True)
    for axis, start, end, step in cuts:
        size = x.shape[axis]
        kept = range(size)[max(start, -size) : end : step]
        if step < 0:
            x = selected(x, axis, np.array(kept))
        else:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(kept.start, kept.stop, step),)]
    return x


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, _from_start(indices.flatten(), x.shape[axis]))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    leading = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*leading, *indices.long().unbind(-1))]


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction == "add":
        return x.scatter_add(axis, indices, updates)
    if reduction not in _SCATTER_REDUCTIONS:
        raise NotImplementedError(f"the reduction {reduction}")
    return x.scatter_reduce(axis, indices, updates, _SCATTER_REDUCTIONS[reduction])


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    rows = torch.zeros_like(indices[..., 0])
    for size, index in zip(x.shape, indices.unbind(-1), strict=False):
        rows = rows * size + _from_start(index, size)
    flat = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    updates = updates.reshape(rows.numel(), flat.shape[1])
    rows = rows.reshape(-1, 1).expand(updates.shape)
    return _scatter_elements(flat, rows, updates, 0, reduction).reshape(x.shape)


def _one_hot(indices: Tensor, depth: float, values: Tensor, axis: int = -1) -> Tensor:
    size = int(np.asarray(depth).item())
    is_hot = _from_start(indices.long(), size)[..., None] == torch.arange(
        size, device=values.device
    )
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


def _non_zero(x: Tensor) -> Tensor:
    return x.nonzero().mT


def _compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    kept = condition.nonzero()[:, 0]
    return x.flatten()[kept] if axis is None else x.index_select(axis, kept)


def _eye_like(x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    return torch.ones(x.shape, dtype=DTYPES[dtype] if dtype else x.dtype).triu(k).tril(k)


def _expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(np.broadcast_shapes(x.shape, tuple(shape)))


def _tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


def _triangle(x: Tensor, k: int = 0, upper: int = 1) -> Tensor:
    k = np.asarray(k).item()
    return x.triu(k) if upper else x.tril(k)


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    blocks = F.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2))
    return blocks.transpose(1, 2).flatten(1, 2)


def _shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


def _size(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


def _constant_of_shape(
    shape: Tensor, value: Tensor | None = None, *, precision: torch.dtype | None
) -> Tensor:
    value = shape.new_zeros((), dtype=precision or torch.float32) if value is None else value
    return value.reshape(()).expand(shape.tolist())


def _range(start: Tensor, limit: float, delta: float) -> Tensor:
    first, end, step = start.item(), np.asarray(limit).item(), np.asarray(delta).item()
    count = max(0, math.ceil((end - first) / step))
    return first + step * torch.arange(count, dtype=start.dtype, device=start.device)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Compress": _compress,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "NonZero": _non_zero,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
