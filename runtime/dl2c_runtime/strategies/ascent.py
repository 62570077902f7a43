"""Projected gradient ascent for a fixed number of steps, in every lane at once.

On a device, a step never waits for a value, unless an ordering is part of the region.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import is_free_to_read
from dl2c_runtime.regions.region import unit_rms
from dl2c_runtime.searching.history import TIERS
from dl2c_runtime.searching.problem import UNMET, Problem
from dl2c_runtime.searching.search import SOFTNESS
from dl2c_runtime.stages.agreement import disagreement
from dl2c_runtime.strategies import steering
from dl2c_runtime.strategies.conditions import meet, slid
from dl2c_runtime.strategies.fused_step import PATHS, FusedStep
from dl2c_runtime.strategies.whole_climb import Climbed, WholeClimb

_FIRST_STRIDE = 0.25  # the step where a side is open, as a share of the point's size
# Conjuncts within about this share of the worst one's margin pull too, until the last step.
_SOFTNESS = 0.3
_LONG_ROW = 64
_FEWEST_REPLAYED = 4  # steps, since fewer would not win back the recording of the model


@dataclass
class Climbers:
    """The state that changes from step to step. Each tensor has a row for each lane."""

    points: Tensor
    best: Tensor
    noise: Tensor
    stride: Tensor
    is_pressed: Tensor  # against a condition, which has had to push the point back
    steering: steering.State

    def take(self, lanes: Tensor) -> "Climbers":
        *tensors, state = (getattr(self, own.name) for own in fields(self))
        return Climbers(*(x[lanes] for x in tensors), steering.State(*(x[lanes] for x in state)))  # type: ignore[call-arg]


class _Settings(NamedTuple):
    """The values that stay the same from step to step, besides the problem."""

    after_gain: float
    step_size: float | None
    open_scale: Tensor | None  # None if every side is known to have a bound
    fused: FusedStep | None


class Ascent:
    """Climbs from `points`. `climbers.best` and `margins` then hold each lane's best point."""

    def __init__(
        self,
        problem: Problem,
        points: Tensor,
        steps: int,
        step_size: float | None = None,
        first_rate: float = steering.FIRST_RATE,
    ) -> None:
        self.problem = problem.around(points)
        after_gain = max(steering.AFTER_GAIN, 0.01 ** (1 / max(1, steps)))
        noise, space = _row_noise(problem), self.problem.space
        points, is_pressed = meet(self.problem, points, thorough=True)
        softness = _SOFTNESS if steps > 1 else 0
        first = steering.State(-torch.inf, -torch.inf, first_rate, steps, softness)
        self._start = points, noise, first, is_pressed
        if not noise.is_meta and not space.is_open:
            fused = FusedStep.of(self.problem, after_gain, step_size)
            self._settings = _Settings(after_gain, step_size, None, fused)
        else:
            self._settings = _Settings(after_gain, step_size, space.scale(points), None)

    @cached_property
    def climbers(self) -> Climbers:
        """The lanes' state, made on first use since a kernel that takes all steps needs none."""
        points, noise, first, is_pressed = self._start
        *state, stride = (noise.new_full(noise.shape[:1], x) for x in (*first, _FIRST_STRIDE))
        best = points.clone(memory_format=torch.contiguous_format)
        return Climbers(points, best, noise, stride, is_pressed, steering.State(*state))

    @property
    def margins(self) -> Tensor:
        """The margin of each lane's best point."""
        return self.climbers.steering.score

    def take(self, lanes: Tensor) -> "Ascent":
        *_, scale, fused = self._settings
        settings = self._settings._replace(
            open_scale=None if scale is None else scale[lanes], fused=fused and fused.take(lanes)
        )
        return _resumed(self.problem.take(lanes), self.climbers.take(lanes), settings)

    def slopes(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Returns the margins and gradients that the next step would get from that problem."""
        problem.space.env[SOFTNESS] = self.climbers.steering.softness
        return problem.slopes(self.climbers.points)

    def climb(self, steps: int, slopes: tuple[Tensor, Tensor] | None = None) -> None:
        """Takes that many steps, and finishes. The first step's `slopes` may be given."""
        if slopes:
            self.step(slopes)
            steps -= 1
        if self.problem.state.replays and steps >= _FEWEST_REPLAYED:
            if self.problem.state.slopes == "untested":
                self.step()
                steps -= 1
            if self._replayed(steps):
                return
        for _ in range(steps):
            self.step()
        self.finish()

    def climbed_at_once(self, steps: int, enough: float, may_be_rough: bool) -> Climbed | None:
        """Takes all the steps in one kernel and returns what they found, or None if it cannot.

        The ascent itself stays at its start. Lanes may stop early once their margins are above
        `enough`. `may_be_rough` allows products in bfloat16.
        """
        given, state, fused = self._start[:3], self.problem.state, self._settings.fused
        whole = fused and steps and WholeClimb.of(self.problem, fused, given[0], may_be_rough)
        if not (whole and whole.is_trusted(given, self._moved)):
            return None
        found = whole(*given, steps, enough)
        if state.slopes == "untested" and found.votes.sum() > 0:
            return None
        state.slopes = "own"
        self._count("whole", steps)
        return found

    def _moved(self, margins: Tensor, gradient: Tensor) -> Tensor:
        """Returns the points that one step in torch code would reach, without taking it."""
        twin = _resumed(self.problem, replace(self.climbers), self._settings)
        twin.move(margins, gradient)
        return twin.climbers.points

    def step(self, slopes: tuple[Tensor, Tensor] | None = None) -> None:
        self._step(slopes)
        self._count("fused" if self._settings.fused else "torch", 1)

    def finish(self) -> Tensor:
        """Judges the points that the last step reached, and returns their margins."""
        own = self.climbers
        margins = self.problem.margins(own.points)
        self._keep_best(margins)
        own.steering = own.steering._replace(score=torch.maximum(margins, self.margins))
        return margins

    def move(self, margins: Tensor, gradient: Tensor, noise: Tensor | None = None) -> None:
        """Takes one step in torch code, and changes no tensor in place.

        If `noise` is given, it replaces the noise that this step would compute.
        """
        own, space = self.climbers, self.problem.space
        self._keep_best(margins)
        flat, again = self._restarts(margins, gradient)
        jumps = not is_free_to_read(again) or bool(again.any())
        if noise is not None or jumps or space.grain is not None:
            own.noise = _next_noise(own.noise) if noise is None else noise
        moved = torch.addcmul(own.points, self._direction(gradient), self._sizes(margins, gradient))
        if jumps:
            moved = self._far_points(flat).where(again[:, None], moved)
        own.points, is_pressed = meet(self.problem, space.stepped(moved), thorough=False)
        own.is_pressed = own.is_pressed | is_pressed
        own.steering = steering.advanced(own.steering, margins, again, self._settings.after_gain)

    def _count(self, tier: str, steps: int) -> None:
        TIERS[tier] += steps
        self.problem.state.history.steps += steps

    def _replayed(self, steps: int) -> bool:
        """Takes all the steps as a CUDA graph and returns True, or changes nothing."""
        problem, before, replays = self.problem, self.climbers, self.problem.state.replays
        assert replays
        problem.space.env[SOFTNESS] = before.steering.softness
        done = replays.run(_one_step, problem, before.points, before, self._settings, steps)
        if not done:
            return False
        self.climbers, (replayed, _) = done
        problem.space.env[SOFTNESS] = self.climbers.steering.softness
        if not replays.confirms(problem, self.climbers.points, replayed, self.finish()):
            self.climbers = before
            return False
        self._count("replayed and fused" if self._settings.fused else "replayed", steps)
        return True

    def _step(self, slopes: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        own, fused = self.climbers, self._settings.fused
        margins, gradient = slopes or self.slopes(self.problem)
        if not (fused and margins.dtype is gradient.dtype) or torch_internals.is_observed():
            self.move(margins, gradient)
            return margins, gradient
        # As in `move`, a ball on a CPU keeps its noise until some sample starts over.
        renews = not (fused.norm and is_free_to_read(margins))
        renews = renews or bool(self._restarts(margins, gradient)[1].any())
        variant = fused.norm, gradient.dtype, gradient.device
        if variant in PATHS[fused.launcher].trusted:
            updated = own.best, own.noise
            own.points = fused(own.points, margins, gradient, updated, own.steering, renews)
        else:
            self._first_launch(fused, variant, margins, gradient, renews)
        return margins, gradient

    def _first_launch(
        self, fused: FusedStep, variant: Hashable, margins: Tensor, gradient: Tensor, renews: bool
    ) -> None:
        """Builds the kernel, and compares its step with that of the torch code."""
        before, path = self.climbers, PATHS[fused.launcher]

        def in_kernel() -> Climbers:
            own = before.take(self.problem.arange(self.problem.lanes))
            updated = own.best, own.noise
            own.points = fused(own.points, margins, gradient, updated, own.steering, renews)
            return own

        def in_torch(slopes: Tensor = gradient, noise: Tensor | None = None) -> Climbers:
            twin = _resumed(self.problem, replace(before), self._settings)
            twin.move(margins, slopes.to(gradient.dtype), noise)
            return twin.climbers

        def results(own: Climbers) -> list[Tensor]:
            return [self.problem.space.beside_bounds(own.points), own.best, *own.steering]

        def compare(found: Climbers, _: Climbers) -> str | None:
            gaps = (found.noise - (_next_noise(before.noise) if renews else before.noise)).abs()
            if not torch.minimum(gaps, 1 - gaps).max() < 1e-3:
                return "the noise differs"
            # The last bits of the noise choose what is drawn, so both get the kernel's.
            return disagreement(
                ["the next point", "the best point", *steering.State._fields],
                results(found),
                results(in_torch(gradient, found.noise)),
                [gradient],
                lambda nudged, _: results(in_torch(nudged[0], found.noise)),
            )

        required = self.problem.space.env.backend != "auto"
        self.climbers = path.attempt(
            variant, in_kernel, in_torch, required=required, compare=compare
        )
        if path.failure:
            self._settings = self._settings._replace(fused=None)

    def _restarts(self, margins: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Returns, for each lane, whether it has no gradient, and whether it starts over."""
        space = self.problem.space
        # A variable that acts only through another's region may have no slope. It is then sampled.
        parts = space.split(gradient) if space.is_chained else [gradient]
        flat = ~(reduce(torch.minimum, [part.abs().sum(1) for part in parts]) > 0)
        return flat, flat | self._is_slow(margins, gradient)

    def _keep_best(self, margins: Tensor) -> None:
        better = margins >= self.margins  # a large constant in a margin can hide a gain
        self.climbers.best = self.climbers.points.where(better[:, None], self.climbers.best)

    def _is_slow(self, margins: Tensor, gradient: Tensor) -> Tensor:
        state = self.climbers.steering
        slow = steering.is_slow(state, margins)
        if self.problem.state.condition:  # any gain on the way to meeting it is worth following
            slow &= (margins > UNMET) | (margins <= state.last)
        elif self.problem.space.is_box:
            # A deep network's margin jumps about. A lane stays while its slope promises enough.
            lower, upper = self.problem.space.box
            headroom = (gradient * (upper.where(gradient > 0, lower) - self.climbers.points)).sum(1)
            slow &= ~(margins + headroom > 0)
        if self._settings.open_scale is None:
            return slow
        return slow & (self.problem.space.reach.sum(1) != torch.inf)

    def _direction(self, gradient: Tensor) -> Tensor:
        own, space = self.climbers, self.problem.space
        direction = space.direction(own.points, gradient)
        if not self.problem.state.condition or not space.is_box:
            return direction
        # A condition would undo a step by signs, but it turns the gradient along its boundary.
        # Steps that slide travel far, and the others settle into corners, so they take turns.
        along = unit_rms(slid(self.problem, own.points, gradient, own.steering.left % 2 == 0))
        return along.where(own.is_pressed[:, None], direction)

    def _sizes(self, margins: Tensor, gradient: Tensor) -> Tensor:
        own, space = self.climbers, self.problem.space
        sizes = space.reach * own.steering.rate[:, None]
        _, step_size, open_scale, _ = self._settings
        if step_size is not None:
            sizes = torch.full_like(sizes, step_size)
        elif open_scale is not None:
            # The margin that a stride of 1 would gain, were it linear.
            pace = (space.box.unblocked(own.points, gradient).abs() * open_scale).sum(1)
            own.stride = _next_stride(own.stride, margins, margins - own.steering.last, pace)
            sizes = sizes.where(space.reach != torch.inf, own.stride[:, None] * open_scale)
        return sizes if space.grain is None else whole_steps(sizes, space.grain, own.noise)

    def _far_points(self, anywhere: Tensor) -> Tensor:
        """Returns new starts for the lanes that start over.

        They are mostly mirror images of the points, where other conjuncts tend to be the worst. The
        lanes in `anywhere` get random points instead.
        """
        own, space = self.climbers, self.problem.space
        mirrored = space.box.lower + (space.box.upper - own.points)
        is_drawn = anywhere[:, None] | ((own.noise * 64).frac_() < steering.SCATTERED_SHARE)
        return space.scattered(own.noise).where(is_drawn | ~mirrored.isfinite(), mirrored)


def _resumed(problem: Problem, climbers: Climbers, settings: _Settings) -> Ascent:
    ascent = object.__new__(Ascent)
    ascent.problem, ascent.climbers, ascent._settings = problem, climbers, settings
    return ascent


def _one_step(
    problem: Problem, climbers: Climbers, settings: _Settings
) -> tuple[Climbers, Sequence[Tensor]]:
    """Takes one step. A CUDA graph records it, so it must read nothing but its arguments."""
    ascent = _resumed(problem, climbers, settings)
    results = ascent._step()
    return ascent.climbers, results


def random_starts(problem: Problem, at_anchors: bool = False) -> Tensor:
    """Returns random points, each at a random distance from the input that its region surrounds.

    Uniform points are all about as noisy, and a model can learn to go flat on them.
    """
    noise, space = _row_noise(problem), problem.space

    def in_torch(noise: Tensor = noise) -> Tensor:
        share = 0.0 if at_anchors or not noise.numel() else (noise[:, :1] * 64).frac_()
        return space.toward_anchors(space.sample(noise), share)

    is_simple = noise.is_cpu and noise.numel() and len(space.regions) == 1
    fused = FusedStep.of(problem, 0.0, None) if is_simple else None
    if not (fused and fused.launcher == "step_loops"):
        return in_torch()
    anchor, path = space.regions[0].anchor, PATHS[fused.launcher]
    in_kernel = partial(fused.starts, noise, anchor, at_anchors)
    if (variant := (fused.norm, noise.dtype, anchor is None)) in path.trusted:
        return in_kernel()
    return path.attempt(
        variant,
        in_kernel,
        in_torch,
        required=space.env.backend != "auto",
        compare=lambda found, expected: disagreement(
            ["the start"],
            [space.beside_bounds(found)],
            [space.beside_bounds(expected)],
            [noise],
            lambda nudged, _: [space.beside_bounds(in_torch(nudged[0].to(noise.dtype)))],
        ),
    )


def _row_noise(problem: Problem) -> Tensor:
    """Returns uniform noise. Long rows are shifts of one row, which saves most of the draws."""
    lanes, size = problem.lanes, problem.space.size
    if size < _LONG_ROW:
        return problem.noise()
    drawn = problem.noise(lanes + size)
    return (drawn[:lanes, None] + drawn[lanes:]).frac_()


def whole_steps(sizes: Tensor, grain: Tensor, noise: Tensor) -> Tensor:
    """Lengthens, at random, some of the steps that are too short to reach another value."""
    return torch.where(sizes < grain, grain * (noise * grain < sizes), sizes)


def _next_stride(stride: Tensor, margin: Tensor, gain: Tensor, pace: Tensor) -> Tensor:
    """Returns the length of the next step along an open side.

    While steps help, it aims just past the boundary, and it doubles once it is there.
    """
    aimed = (-1.05 * margin / pace).nan_to_num_(1.0).clamp_(stride / 1000, stride * 1000)
    helped = torch.where((margin < 0) & (margin > UNMET) & (gain > 0), aimed, 2 * stride)
    return torch.where(gain >= 0, helped, 0.4 * stride).clamp_(1e-30, 1e20)


def _next_noise(noise: Tensor) -> Tensor:
    """Returns new noise without calling a generator. Each element sweeps [0, 1) evenly."""
    strides = torch.arange(1, 2 * noise.shape[1], 2, device=noise.device).sqrt()
    return torch.add(noise, strides, alpha=steering.GOLDEN).frac_()
