"""Launches the fused step as a Triton kernel, with one program for each sample."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, name-defined"
# Triton reads annotations as kernel types, and `step_kernel.bound` supplies the other names.
# ruff: noqa: F821

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dl2c_runtime.stages import triton_math as tm
from dl2c_runtime.stages.kernel import OPTIONS
from dl2c_runtime.strategies import step_kernel

# No fewer elements than threads, so that no thread reads an element that another one updates.
BLOCK = tl.constexpr(512)
step_kernel.bound(globals(), triton.jit, tl.constexpr)


def launch(tensors: Sequence[Tensor | None], norm: int, renews_noise: bool) -> None:
    moved = tensors[0]
    assert moved is not None
    lanes, count = moved.shape
    pointers = [moved if x is None else x for x in tensors]
    with torch.cuda.device(moved.get_device()):  # the interpreter's is -1, which selects none
        kernel[(lanes,)](*pointers, count, int(renews_noise), norm, **OPTIONS)


@triton.jit(do_not_specialize=["count", "renews_noise"])
def kernel(
    moved, point, gradient, lower, upper, best, noise, margins, score, last, rate, left, softness,
    settings, centre, ball, count, renews_noise, norm: tl.constexpr,
):  # fmt: skip
    lane = tl.program_id(0).to(tl.int64)
    row, margin, step_size = lane * count, tl.load(margins + lane), tl.load(settings + 1)
    state = State(
        tl.load(score + lane),
        tl.load(last + lane),
        tl.load(rate + lane),
        tl.load(left + lane),
        tl.load(softness + lane),
    )
    if norm == 0:
        again = step_in_box(
            moved + row, point + row, gradient + row, lower + row, upper + row, best + row,
            noise + row, margin, state, step_size, count, margin.dtype,
        )  # fmt: skip
    else:
        again = step_in_ball(
            moved + row, point + row, gradient + row, lower + row, upper + row, best + row,
            noise + row, margin, state, step_size, count, margin.dtype,
            centre + row, tl.load(ball + 2 * lane), tl.load(ball + 2 * lane + 1),
            tl.load(settings + 2), tl.load(settings + 3), renews_noise, norm,
        )  # fmt: skip
    after = advanced(state, margin, again, tl.load(settings))
    barrier()  # every thread has read the state
    tl.store(score + lane, after.score)
    tl.store(last + lane, after.last)
    tl.store(rate + lane, after.rate)
    tl.store(left + lane, after.left)
    tl.store(softness + lane, after.softness)


@triton.jit
def places(i):
    return i + tl.arange(0, BLOCK)


@triton.jit
def load(row, i, count):
    at = i + tl.arange(0, BLOCK)
    return tl.load(row + at, at < count, other=0)


@triton.jit
def store(row, i, count, value):
    at = i + tl.arange(0, BLOCK)
    tl.store(row + at, value, at < count)


@triton.jit
def first(row):
    return tl.load(row)


@triton.jit
def barrier():
    tl.debug_barrier()


@triton.jit
def held(value):
    return value


now = held


@triton.jit
def changed(cell, value):
    return value


@triton.jit
def summed(cell, x, i, count):
    return cell + tl.sum(tl.where(places(i) < count, x, 0))


@triton.jit
def largest(cell, x, i, count):
    return tm.maximum(cell, tl.max(tl.where(places(i) < count, x, 0)))


@triton.jit
def kept(x, slot, i, is_known):
    return x


@triton.jit
def wanted(flag, count):
    return tl.where(flag, count, 0)
