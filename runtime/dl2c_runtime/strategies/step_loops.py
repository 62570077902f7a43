"""Builds and launches the fused step as a loop kernel on the CPU."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.stages import loops
from dl2c_runtime.strategies import steering, step_kernel


def launch(tensors: Sequence[Tensor | None], norm: int, renews_noise: bool) -> None:
    moved = tensors[0]
    assert moved is not None
    lanes, count = moved.shape
    loops.launch(_program(moved.dtype, norm), tensors, [count, renews_noise], lanes, count)


@cache
def _program(dtype: torch.dtype, norm: int) -> Any:
    from dl2c_runtime.stages.simd.machine import Pointer, Program

    roles = [*[Pointer] * 14, *[Pointer if norm else None] * 2, int, int]
    return Program(partial(_kernel, norm), dtype, roles)


def _kernel(norm: int, tl: Any, tm: Any, *arguments: Any) -> None:
    *tensors, count, renews_noise, real = arguments
    given = iter(tensors)
    rows = [
        declare(next(given), real, count)
        for declare in (tl.output, *[tl.input] * 4, tl.updated, tl.updated)
    ]
    margins, held = tl.input(next(given), real, 1), []
    for _ in steering.State._fields:
        held.append(tl.updated(next(given), real, 1))
    settings = tl.shared(next(given), real, 4)
    centre, ball = tl.input(next(given), real, count), tl.input(next(given), real, 2)
    source = step_kernel.bound(_words(tl, tm))
    for _ in tl.blocks():
        margin, state = margins[0], steering.State(*(x[0] for x in held))
        common = *rows, margin, state, settings[1], count, real
        if norm:
            own = centre, ball[0], ball[1], settings[2], settings[3], renews_noise, norm
            again = source["step_in_ball"](*common, *own)
        else:
            again = source["step_in_box"](*common)
        values = source["advanced"](state, margin, again, settings[0])
        for buffer, value in zip(held, values, strict=True):
            buffer[0] = value


def _words(tl: Any, tm: Any) -> dict[str, Any]:
    """A value holds one element of eight samples, so a loop takes one element at a time."""

    def changed(cell: Any, value: Any) -> Any:
        cell[0] = value
        return cell

    def wanted(flag: Any, count: Any) -> Any:
        reduce = f"@llvm.vector.reduce.or.v{LANES}i1"
        return tl.where(flag.code.call(reduce, [flag.spread()], flag.dtype), count, 0)

    from dl2c_runtime.stages.simd.values import LANES

    return {
        "tl": tl,
        "tm": tm,
        "BLOCK": 1,
        "range": lambda start, stop, step: tl.range(stop),
        "places": lambda i: i,
        "load": lambda row, i, count: row[i],
        "store": lambda row, i, count, value: row.__setitem__(i, value),
        "first": lambda row: row[0],
        "barrier": lambda: None,
        "held": lambda value: tl.total(value, True),
        "now": lambda cell: cell[0],
        "changed": changed,
        "summed": lambda cell, x, i, count: changed(cell, cell[0] + x),
        "largest": lambda cell, x, i, count: changed(cell, tl.maximum(cell[0], x)),
        "wanted": wanted,
    }
