"""Projected gradient ascent for a fixed number of steps, in every lane at once.

On a device, a step never waits for a value, unless an ordering is part of the region.
"""

import copy
from dataclasses import dataclass, fields
from functools import reduce

import torch
from torch import Tensor

from dl2c_runtime.env import is_free_to_read
from dl2c_runtime.regions.region import unit_rms
from dl2c_runtime.searching.problem import UNMET, Problem
from dl2c_runtime.searching.search import SOFTNESS
from dl2c_runtime.stages.loops import has_llvm
from dl2c_runtime.strategies import box_step, steering
from dl2c_runtime.strategies.conditions import meet

_FIRST_STRIDE = 0.25  # the step where a side is open, as a share of the point's size
# Conjuncts within about this share of the worst one's margin pull too, until the last step.
_SOFTNESS = 0.3


@dataclass
class Climbers:
    """All that changes from step to step. Each tensor has a row for each lane."""

    points: Tensor
    best: Tensor
    noise: Tensor
    stride: Tensor
    is_pressed: Tensor  # against a condition, which has had to push the point back
    steering: steering.State

    def take(self, lanes: Tensor) -> "Climbers":
        *tensors, state = (getattr(self, own.name) for own in fields(self))
        return Climbers(*(x[lanes] for x in tensors), steering.State(*(x[lanes] for x in state)))  # type: ignore[call-arg]


class Ascent:
    def __init__(
        self,
        problem: Problem,
        points: Tensor,
        steps: int,
        step_size: float | None = None,
        first_rate: float = steering.FIRST_RATE,
    ) -> None:
        self.problem, self._step_size = problem.around(points), step_size
        self._after_gain = max(steering.AFTER_GAIN, 0.01 ** (1 / max(1, steps)))
        noise, space = problem.noise(), self.problem.space
        points, is_pressed = meet(self.problem, points, thorough=True)

        def each(value: float) -> Tensor:
            return noise.new_full((len(noise),), value)

        softness = each(_SOFTNESS if steps > 1 else 0)
        state = steering.State(
            each(-torch.inf), each(-torch.inf), each(first_rate), each(steps), softness
        )
        best = points.clone(memory_format=torch.contiguous_format)
        self.climbers = Climbers(points, best, noise, each(_FIRST_STRIDE), is_pressed, state)
        # This is known only where asking is free.
        self._all_bounded = is_free_to_read(noise) and bool(space.reach.sum() != torch.inf)
        self._open_scale = None if self._all_bounded else space.scale(points)
        is_native = space.env.backend in ("auto", "simd") and points.dtype is noise.dtype
        is_plain = space.is_box and self._all_bounded and not problem.state.condition
        self._is_fused = is_plain and is_native and len(points) >= 4 and has_llvm()

    @property
    def margins(self) -> Tensor:
        """Those of the best points."""
        return self.climbers.steering.score

    def take(self, lanes: Tensor) -> "Ascent":
        part = copy.copy(self)
        part.problem, part.climbers = self.problem.take(lanes), self.climbers.take(lanes)
        part._open_scale = None if self._open_scale is None else self._open_scale[lanes]
        return part

    def step(self) -> None:
        own, space = self.climbers, self.problem.space
        space.env[SOFTNESS] = own.steering.softness
        margins, gradient = self.problem.slopes(own.points)
        if self._is_fused and margins.dtype is gradient.dtype:
            read, updated = (gradient, *space.box, margins), (own.best, own.noise, *own.steering)
            own.points = box_step.step(own.points, read, updated, self._after_gain, self._step_size)
        else:
            self._move(margins, gradient)

    def finish(self) -> None:
        """Judges the points that the last step reached."""
        own = self.climbers
        margins = self.problem.margins(own.points)
        self._keep_best(margins)
        own.steering = own.steering._replace(score=torch.maximum(margins, self.margins))

    def _move(self, margins: Tensor, gradient: Tensor) -> None:
        own, space = self.climbers, self.problem.space
        self._keep_best(margins)
        # A variable that acts only through another's region has no slope, and must be sampled.
        parts = space.split(gradient) if space.is_chained else [gradient]
        flat = ~(reduce(torch.minimum, [part.abs().sum(1) for part in parts]) > 0)
        again = flat | self._is_slow(margins)
        jumps = not is_free_to_read(again) or bool(again.any())
        if jumps or space.grain is not None:
            own.noise = _next_noise(own.noise)
        moved = torch.addcmul(own.points, self._direction(gradient), self._sizes(margins, gradient))
        if jumps:
            moved = self._far_points(flat).where(again[:, None], moved)
        own.points, is_pressed = meet(self.problem, space.project(moved), thorough=False)
        own.is_pressed = own.is_pressed | is_pressed
        own.steering = steering.advanced(torch, own.steering, margins, again, self._after_gain)

    def _keep_best(self, margins: Tensor) -> None:
        better = margins >= self.margins  # a large constant in a margin can hide a gain
        self.climbers.best = self.climbers.points.where(better[:, None], self.climbers.best)

    def _is_slow(self, margins: Tensor) -> Tensor:
        state = self.climbers.steering
        slow = steering.is_slow(torch, state, margins)
        if self.problem.state.condition:  # any gain on the way to meeting it is worth following
            slow &= (margins > UNMET) | (margins <= state.last)
        return slow if self._all_bounded else slow & (self.problem.space.reach.sum(1) != torch.inf)

    def _direction(self, gradient: Tensor) -> Tensor:
        own, space = self.climbers, self.problem.space
        direction = space.direction(own.points, gradient)
        if not self.problem.state.condition or not space.is_box:
            return direction
        # A condition would undo a step by signs, but it turns the gradient along its boundary.
        along = unit_rms(space.box.unblocked(own.points, gradient) * space.scale(own.points))
        return along.where(own.is_pressed[:, None], direction)

    def _sizes(self, margins: Tensor, gradient: Tensor) -> Tensor:
        own, space = self.climbers, self.problem.space
        sizes = space.reach * own.steering.rate[:, None]
        if self._step_size is not None:
            sizes = torch.full_like(sizes, self._step_size)
        elif self._open_scale is not None:
            # The margin that a stride of 1 would gain, were it linear.
            pace = (space.box.unblocked(own.points, gradient).abs() * self._open_scale).sum(1)
            own.stride = _next_stride(own.stride, margins, margins - own.steering.last, pace)
            sizes = sizes.where(space.reach != torch.inf, own.stride[:, None] * self._open_scale)
        return sizes if space.grain is None else whole_steps(sizes, space.grain, own.noise)

    def _far_points(self, anywhere: Tensor) -> Tensor:
        """Mostly the mirror images of the points, where other conjuncts tend to be the worst."""
        own, space = self.climbers, self.problem.space
        mirrored = space.box.lower + (space.box.upper - own.points)
        is_drawn = anywhere[:, None] | ((own.noise * 64).frac_() < steering.SCATTERED_SHARE)
        return space.scattered(own.noise).where(is_drawn | ~mirrored.isfinite(), mirrored)


def random_starts(problem: Problem, at_anchors: bool = False) -> Tensor:
    """Random points, each at a random distance from the input that its region surrounds.

    Uniform points are all about as noisy, and a model can learn to go flat on them.
    """
    noise = problem.noise()
    kept = 0.0 if at_anchors or not noise.numel() else (noise[:, :1] * 64).frac_()
    return problem.space.toward_anchors(problem.space.sample(noise), kept)


def whole_steps(sizes: Tensor, grain: Tensor, noise: Tensor) -> Tensor:
    """A step that is too short to reach another value is now and then long enough instead."""
    return torch.where(sizes < grain, grain * (noise * grain < sizes), sizes)


def _next_stride(stride: Tensor, margin: Tensor, gain: Tensor, pace: Tensor) -> Tensor:
    """While steps help, it aims just past the boundary, and doubles once it is there."""
    aimed = (-1.05 * margin / pace).nan_to_num_(1.0).clamp_(stride / 1000, stride * 1000)
    helped = torch.where((margin < 0) & (margin > UNMET) & (gain > 0), aimed, 2 * stride)
    return torch.where(gain >= 0, helped, 0.4 * stride).clamp_(1e-30, 1e20)


def _next_noise(noise: Tensor) -> Tensor:
    """New noise with no call to a generator. Each element sweeps [0, 1) evenly."""
    strides = torch.arange(1, 2 * noise.shape[1], 2, device=noise.device).sqrt()
    return torch.add(noise, strides, alpha=steering.GOLDEN).frac_()
