"""Decides where a search's step runs as one kernel, and gives that kernel its operands."""

from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import taken
from dl2c_runtime.fast_path import FastPath
from dl2c_runtime.regions.ball import Ball
from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.kernel import has_triton
from dl2c_runtime.stages.loops import has_llvm
from dl2c_runtime.strategies import steering

# By the file in this folder that launches the kernel.
PATHS = {
    "step_loops": FastPath("dl2c's CPU kernel for a search's step"),
    "step_triton": FastPath("dl2c's Triton kernel for a search's step"),
}
TRITON_DEVICE = "cuda"  # the interpreter is too slow for whole searches
_FEWEST_LANES = 4  # on a CPU, whose vectors hold eight
_LARGEST_SAMPLE = 2**16  # on a GPU, where one program takes a whole sample


class FusedStep(NamedTuple):
    """The kernel for one step in a box or a ball, with the operands that stay fixed."""

    launcher: str
    norm: int  # of the ball, or 0 for a box
    settings: Tensor
    lower: Tensor
    upper: Tensor
    centre: Tensor | None = None
    ball: Tensor | None = None  # a column for the radius, and one for the reach

    @classmethod
    def of(cls, problem: Problem, after_gain: float, step_size: float | None) -> "FusedStep | None":
        """Returns the kernel for this problem's steps, or None if torch code must take them."""
        space, launcher = problem.space, _launcher(problem)
        if (
            not launcher
            or space.is_chained
            or problem.state.condition
            or torch_internals.is_observed()
        ):
            return None
        if PATHS[launcher].failure and space.env.backend == "auto":
            return None
        lower, upper = space.box
        if lower.dtype not in (torch.float32, torch.float64) or space.is_open:
            return None
        make = _shared_settings if lower.is_cpu else _settings
        settings = make(after_gain, step_size or 0.0, lower.dtype, lower.device)
        common = settings, lower.contiguous(), upper.contiguous()
        if space.is_box:
            return cls(launcher, 0, *common)
        ball, *others = [own for region in space.regions for own in region.restrictions]
        is_alone = not others and len(space.regions) == 1
        # A subclass of `Ball` has a projection of its own, which the kernel lacks.
        if not (type(ball) is Ball and is_alone and ball.centre.dtype is lower.dtype):
            return None
        sizes = torch.cat([ball.inner_radius, space.reach[:, :1]], 1)
        return cls(launcher, ball.norm, *common, ball.centre.contiguous(), sizes)

    def take(self, lanes: Tensor) -> "FusedStep":
        rows = {name: getattr(self, name) for name in ("lower", "upper", "centre", "ball")}
        own: Any = {name: taken(x, lanes).contiguous() for name, x in rows.items() if x is not None}
        return self._replace(**own)

    def __call__(
        self,
        points: Tensor,
        margins: Tensor,
        gradient: Tensor,
        updated: Sequence[Tensor],
        state: steering.State,
        renews_noise: bool,
    ) -> Tensor:
        """Returns the next points. It updates the best points, the noise and the state in place."""
        moved = torch.empty_like(self.lower)
        rows = moved, points.contiguous(), gradient.contiguous(), self.lower, self.upper, *updated
        tensors = *rows, margins.contiguous(), *state, self.settings, self.centre, self.ball
        _module(self.launcher).launch(tensors, self.norm, renews_noise)
        return moved

    def starts(self, noise: Tensor, anchor: Tensor | None, at_anchors: bool) -> Tensor:
        """Returns the starts that `ascent.random_starts` would. Only a CPU has this kernel."""
        moved, anchor = torch.empty_like(noise), anchor if anchor is None else anchor.contiguous()
        tensors = (
            moved,
            noise,
            self.lower,
            self.upper,
            anchor,
            self.settings,
            self.centre,
            self.ball,
        )
        _module(self.launcher).launch_starts(tensors, self.norm, at_anchors)
        return moved


def _settings(gain: float, step_size: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    limits = torch.finfo(dtype)
    numbers = gain, step_size, limits.max, limits.eps / 2 * (1 + limits.eps)
    return torch.tensor(numbers, dtype=dtype, device=device)


_shared_settings = lru_cache(64)(_settings)


@cache
def _module(launcher: str) -> Any:
    return import_module(f"dl2c_runtime.strategies.{launcher}")


def _launcher(problem: Problem) -> str | None:
    backend, kind = problem.space.env.backend, problem.space.env.device.type
    if kind == "cpu" and backend in ("auto", "simd"):
        return "step_loops" if problem.lanes >= _FEWEST_LANES and has_llvm() else None
    if kind != TRITON_DEVICE:
        return None
    if backend == "auto":
        is_paid = problem.state.history.steps >= tiers.TRITON_PRICE
        is_wanted = is_paid and has_triton() and not torch.are_deterministic_algorithms_enabled()
    else:
        is_wanted = backend == "triton"
    return "step_triton" if is_wanted and problem.space.size <= _LARGEST_SAMPLE else None
