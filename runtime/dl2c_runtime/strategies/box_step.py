"""A search's step within a bounded box, as one loop kernel. It spares a CPU some forty calls."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.stages.constants import scalar
from dl2c_runtime.stages.loops import launch
from dl2c_runtime.strategies import steering


def step(
    point: Tensor,
    read: Sequence[Tensor],
    updated: Sequence[Tensor],
    after_gain: float,
    step_size: float | None,
) -> Tensor:
    """The next point. The kernel's tensors are those it only reads, then those it updates."""
    moved, count = torch.empty_like(point, memory_format=torch.contiguous_format), point[0].numel()
    settings = [scalar(x, point.dtype, point.device) for x in (after_gain, step_size or 0.0)]
    tensors = [*settings, moved, *(x.contiguous() for x in (point, *read)), *updated]
    launch(_program(point.dtype), tensors, [count], len(point), count)
    return moved


@cache
def _program(dtype: torch.dtype) -> Any:
    from dl2c_runtime.stages.simd import machine

    return machine.Program(_kernel, dtype, [machine.Pointer] * 15 + [int])


def _kernel(tl: Any, tm: Any, *arguments: Any) -> None:
    *tensors, count, real = arguments
    after_gain, step_size = (tl.shared(x, real, 1)[0] for x in tensors[:2])
    moved = tl.output(tensors[2], real, count)
    point, gradient, lower, upper = (tl.input(x, real, count) for x in tensors[3:7])
    margins = tl.input(tensors[7], real, 1)
    best, noise = (tl.updated(x, real, count) for x in tensors[8:10])
    held = [tl.updated(x, real, 1) for x in tensors[10:]]
    for _ in tl.blocks():
        margin, state = margins[0], steering.State(*(x[0] for x in held))
        slope = tl.total(tl.constant(0, real), True)
        for i in tl.range(count):
            slope[0] += tl.abs(gradient[i])
        flat = (slope[0] > 0) == 0
        again = flat | steering.is_slow(tl, state, margin)
        for i in tl.range(count):
            here, low, high = point[i], lower[i], upper[i]
            best[i] = tl.where(margin >= state.score, here, best[i])
            size = tl.where(step_size > 0, step_size, (high * 0.5 - low * 0.5) * state.rate)
            drawn = noise[i] = _fraction(
                tl, noise[i] + tl.sqrt((2 * i + 1).to(real)) * steering.GOLDEN
            )
            is_drawn = flat | (_fraction(tl, drawn * 64) < steering.SCATTERED_SHARE)
            elsewhere = tl.where(is_drawn, high * drawn + low * (1 - drawn), low + (high - here))
            there = tl.where(again, elsewhere, here + tm.sign(gradient[i]) * size)
            moved[i] = tl.minimum(tl.maximum(there, low), high)
        for buffer, value in zip(
            held, steering.advanced(tl, state, margin, again, after_gain), strict=True
        ):
            buffer[0] = value


def _fraction(tl: Any, x: Any) -> Any:
    return x - tl.floor(x)
