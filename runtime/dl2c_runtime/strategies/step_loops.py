"""Builds and launches the fused step, and its random starts, as loop kernels on the CPU."""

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


def launch_starts(tensors: Sequence[Tensor | None], norm: int, at_anchors: bool) -> None:
    moved, anchor = tensors[0], tensors[4]
    assert moved is not None
    lanes, count = moved.shape
    program = _start_program(moved.dtype, norm, anchor is not None)
    loops.launch(program, tensors, [count, at_anchors], lanes, count)


@cache
def _start_program(dtype: torch.dtype, norm: int, has_anchor: bool) -> Any:
    from dl2c_runtime.stages.simd.machine import MachineCode, Pointer, widest

    given = [*[True] * 4, has_anchor, True, norm, norm]
    roles = [*(Pointer if x else None for x in given), int, int]
    return MachineCode(partial(_start_kernel, norm), dtype, roles, widest(dtype))


def _start_kernel(norm: int, tl: Any, tm: Any, moved: Any, *arguments: Any) -> None:
    *tensors, settings, centre, ball, count, at_anchors, real = arguments
    rows = tl.output(moved, real, count), *(tl.input(x, real, count) for x in tensors)
    step = LoopStep(tl, tm, norm, count, real, settings, centre, ball)
    for _ in tl.blocks():
        step.start(rows, at_anchors == 0)


@cache
def _program(dtype: torch.dtype, norm: int) -> Any:
    from dl2c_runtime.stages.simd.machine import MachineCode, Pointer

    roles = [*[Pointer] * 14, *[Pointer if norm else None] * 2, int, int]
    return MachineCode(partial(_kernel, norm), dtype, roles)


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
    step = LoopStep(tl, tm, norm, count, real, *given)
    for _ in tl.blocks():
        step(rows, margins[0], held, renews_noise)


class LoopStep:
    """Writes `step_kernel` into a loop kernel. It declares its buffers at once."""

    def __init__(self, tl: Any, tm: Any, norm: int, count: Any, real: str, *tensors: Any) -> None:
        """The tensors are the `settings`, the `centre` and the `ball` of a `FusedStep`."""
        settings, centre, ball = tensors
        self._norm, self._sizes, self._settings = norm, (count, real), tl.shared(settings, real, 4)
        self._centre, self._ball = tl.input(centre, real, count), tl.input(ball, real, 2)
        slots = [tl.buffer(x, count, True) for x in (real, *[tl.float64] * 3) if norm]
        self._source = step_kernel.bound(_words(tl, tm, slots))

    def __call__(self, rows: Sequence[Any], margin: Any, held: Sequence[Any], renews: Any) -> None:
        """Writes one step. `rows` are its buffers, and `held` those of its `steering.State`."""
        settings, ball, state = self._settings, self._ball, steering.State(*(x[0] for x in held))
        common = *rows, margin, state, settings[1], *self._sizes
        if self._norm:
            own = self._centre, ball[0], ball[1], settings[2], settings[3], renews, self._norm
            again = self._source["step_in_ball"](*common, *own)
        else:
            again = self._source["step_in_box"](*common)
        values = self._source["advanced"](state, margin, again, settings[0])
        for buffer, value in zip(held, values, strict=True):
            buffer[0] = value

    def start(self, rows: Sequence[Any], reaches: Any) -> None:
        ball = self._centre, self._ball, self._settings[3], self._norm
        self._source["start"](*rows, reaches, *self._sizes, *ball)


def any_lane(flag: Any) -> Any:
    """Whether some sample of the block has the flag."""
    reduce = f"@llvm.vector.reduce.or.v{flag.code.lanes}i1"
    return flag.code.call(reduce, [flag.spread()], flag.dtype)


def _words(tl: Any, tm: Any, slots: Sequence[Any]) -> dict[str, Any]:
    """Returns the CPU's meaning of each word that `step_kernel` uses.

    A value holds one element of several samples, so a loop takes one element at a time.
    """

    def changed(cell: Any, value: Any) -> Any:
        cell[0] = value
        return cell

    def kept(x: Any, slot: int, i: Any, is_known: bool) -> Any:
        if is_known:
            return slots[slot][i]  # and LLVM drops the code that computes `x`
        slots[slot][i] = x
        return x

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
        "kept": kept,
        "wanted": lambda flag, count: tl.where(any_lane(flag), count, 0),
    }
