"""Resampling. Resize goes axis by axis, since torch knows only some of its coordinate modes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from dl2c.onnx_models.host_values import table
from dl2c.onnx_models.operators.onnx_arithmetic import slope_of
from dl2c.onnx_models.operators.onnx_movement import selected

# Where each new position `at` lies on the old axis, which has `old` elements.
_COORDINATES: dict[str, Callable[[np.ndarray, int, float], np.ndarray]] = {
    "half_pixel": lambda at, old, scale: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, old, scale: ((at + 0.5) / scale - 0.5) * (len(at) > 1),
    "align_corners": lambda at, old, scale: at * (old - 1) / max(1, len(at) - 1),
    "asymmetric": lambda at, old, scale: at / scale,
    "tf_half_pixel_for_nn": lambda at, old, scale: (at + 0.5) / scale,
}
_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    *,
    opset: int,
    has_levels: bool = False,
) -> Tensor:
    if opset < 11:  # the scales come second there
        return _upsample(x, roi or [], mode)
    if coordinate_transformation_mode not in _COORDINATES:
        raise NotImplementedError(coordinate_transformation_mode)
    if keep_aspect_ratio_policy != "stretch":
        raise NotImplementedError("keep_aspect_ratio_policy")
    dtype = x.dtype
    x = x if x.is_floating_point() or mode == "nearest" else x.float()
    for axis, target in zip(axes or range(x.ndim), sizes or scales or [], strict=True):
        old = x.shape[axis]
        new, scale = (
            (int(target), target / old) if sizes else (int(np.float32(old * target)), target)
        )
        if scale != 1:
            at = _COORDINATES[coordinate_transformation_mode](np.arange(new), old, scale)
            if mode == "nearest":
                x = selected(x, axis, _NEAREST[nearest_mode](at.round(9)).clip(0, old - 1))
            else:
                cubic = cubic_coeff_a if mode == "cubic" else None
                width = max(1, 1 / scale) if antialias else 1
                x = _interpolated(x, axis, at, cubic, width, bool(exclude_outside))
    return x.detach().trunc() + slope_of(x) if has_levels else x.to(dtype)


def _interpolated(
    x: Tensor, axis: int, at: np.ndarray, cubic: float | None, width: float, exclude_outside: bool
) -> Tensor:
    """Interpolates linearly, or with the cubic kernel that has that coefficient.

    `width` stretches the kernel, which smooths an image that shrinks.
    """
    reach = int(np.ceil(width * (1 if cubic is None else 2)))
    neighbours = np.floor(at)[:, None] + np.arange(1 - reach, 1 + reach)
    gap = np.abs(neighbours - at[:, None]) / width
    if cubic is None:
        weights = (1 - gap).clip(0)
    else:
        near, far = ((cubic + 2) * gap - cubic - 3) * gap**2 + 1, cubic * (gap - 1) * (gap - 2) ** 2
        weights = np.where(gap <= 1, near, far * (gap < 2))
    sources = neighbours.clip(0, x.shape[axis] - 1)
    if exclude_outside:
        weights = weights * (sources == neighbours)
    weights /= weights.sum(1, keepdims=True)
    taken = selected(x.movedim(axis, -1), -1, sources.ravel()).unflatten(-1, sources.shape)
    return (taken * table(weights, x)).sum(-1).movedim(-1, axis)


def _grid_sample(
    x: Tensor,
    grid: Tensor,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if x.ndim not in (4, 5):
        raise NotImplementedError("other than two or three spatial axes")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _affine_grid(theta: Tensor, size: list[int], align_corners: int = 0) -> Tensor:
    lines = [np.linspace(-1, 1, n) * (1 if align_corners else (n - 1) / n) for n in size[2:]]
    grid: Any = theta[:, :, -1].reshape(len(theta), *[1] * len(lines), -1)
    for column, line in enumerate(reversed(lines)):
        direction = theta[:, :, column].reshape(len(theta), *[1] * len(lines), -1)
        grid = grid + table(line, theta).reshape(-1, *[1] * (column + 1)) * direction
    return grid


def _upsample(x: Tensor, scales: list[float], mode: str = "nearest") -> Tensor:
    how: dict[str, Any] = {
        "coordinate_transformation_mode": "asymmetric",
        "mode": mode,
        "opset": 11,
    }
    for axis, scale in enumerate(scales):
        rounding = "floor" if scale >= 1 else "ceil"
        x = _resize(x, scales=[scale], axes=[axis], nearest_mode=rounding, **how)
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    "AffineGrid": _affine_grid,
    "GridSample": _grid_sample,
    "Resize": _resize,
    "Upsample": _upsample,
}
