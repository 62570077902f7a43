"""Strategies that need no slope: drawing points from all over a space, and near the best so far."""

from collections.abc import Callable

import torch
from torch import Tensor

from dl2c_runtime.env import taken
from dl2c_runtime.searching.leaders import Leaders
from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.strategies import conditions
from dl2c_runtime.strategies.steering import GOLDEN

_DECADES = 9  # an open side is searched this many powers of ten above and below its bound's size
_FINEST = 3  # decades below a region's width that a local change may be


def every_scale(shares: Tensor, origins: Tensor) -> Tensor:
    """Turns shares from 0 to 1 into distances of every size, mostly near the origins' size."""
    signed = 2 * shares - 1
    return origins.abs().clamp(min=1) * 10 ** (_DECADES * signed * signed.abs().sqrt())


def scattered(problem: Problem, noise: Tensor, faces: float = 0.9) -> Tensor:
    """Returns points from all over the space, of which the share `faces` lean toward its faces."""
    space, (style, amount) = problem.space, problem.noise(2, problem.lanes, 1)
    # A network's extremes are often on faces, of which a line has only two.
    stretched = (0.5 + (noise - 0.5) * (1 + amount.square())).clamp_(0, 1)
    noise = stretched.where(style < (faces if len(space.free) > 1 else 0.05), noise)

    def spread(shares: Tensor, origins: Tensor) -> Tensor:
        alone = every_scale(shares, origins)
        is_together = ((style * 16).frac() < 0.5) & (len(space.free) > 1)
        return alone.where(~is_together, shares * every_scale(amount, origins))

    points = space.sample(noise, spread)
    # A wide region may hide a small scale around its anchor.
    return space.toward_anchors(points, (10 ** (-_FINEST * amount)).where(style > 0.9, 1))


def cover(problem: Problem, leaders: Leaders, first: int, count: int, shifts: Tensor) -> None:
    """Tries points `first` to `first + count` of a sequence that fills each lane's space evenly."""
    free = problem.space.free
    # These irrational steps keep the points apart in every projection (Roberts' sequence).
    root = 2.0
    for _ in range(30):
        root = (1 + root) ** (1 / (len(free) + 1))
    steps = shifts.new_full(shifts.shape[1:], GOLDEN)
    steps[free] = root ** -(1 + problem.arange(len(free))).to(steps.dtype)
    for copies, part in problem.repeated(count):
        numbers = first + copies.start + problem.arange(len(copies))
        noise = (shifts + numbers[:, None, None] * steps).frac_().flatten(0, 1)
        _try(part, leaders, scattered(part, noise if len(free) <= 8 else part.noise(), faces=0.5))


def mutate(problem: Problem, leaders: Leaders, count: int) -> None:
    """Tries `count` changes to each lane's leading point: of few elements or many, far or near."""
    for _, part in problem.repeated(count):
        space, points = part.space, leaders.of(part)
        style, share, amount = part.noise(3, part.lanes, 1)
        draws = part.noise().masked_fill_(space.box.lower == space.box.upper, 2)
        is_changed = draws <= draws.amin(1, keepdim=True).maximum(len(space.free) ** -(share * 1.3))
        sizes = space.scale(points) * 10 ** (-_FINEST * amount)
        if space.grain is not None:
            sizes = sizes.maximum(1.5 * space.grain)
        near = points + sizes * (2 * part.noise() - 1)
        others = scattered(part, part.noise()).where(style < 0.4, near)
        _try(part, leaders, space.project(others.where(is_changed, points)))


def nearest_violations(problem: Problem, starts: Tensor, count: int) -> Tensor:
    """Looks along open sides at `count` scales, and moves each start to the nearest violation.

    A start stays where it is if none is found. The worst violation is often infinitely far away,
    where its loss would be of no use.
    """
    nearest = Leaders(starts)
    own = Problem(problem.space, problem.state)  # so that each lane has a leader of its own
    for copies, part in own.repeated(count):
        numbers = (copies.start + own.arange(len(copies))).repeat_interleave(own.lanes)
        shares = (numbers[:, None] + part.noise(part.lanes, 1)) / count
        points = _met(part, part.space.sample(part.noise(), _at_scale(shares)))
        origins = starts if part.owners is None else taken(starts, part.owners)
        nearness = -(points - origins).abs().amax(1).to(nearest.margins.dtype)
        is_found = part.margins(points) > 0
        nearest.offer(
            part, points.where(is_found[:, None], origins), nearness.where(is_found, -torch.inf)
        )
    return nearest.points


def _at_scale(scales: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    def spread(shares: Tensor, origins: Tensor) -> Tensor:
        return shares.sqrt() * every_scale(scales, origins)

    return spread


def _try(problem: Problem, leaders: Leaders, points: Tensor) -> None:
    points = _met(problem, points)
    margins = problem.margins(points)
    # Far along an open side, a NaN (whose margin is 0) is an overflow and no finding.
    is_overflow = (margins == 0) & (problem.space.reach == torch.inf).any(1)
    leaders.offer(
        problem, points, margins.masked_fill(is_overflow, -torch.finfo(margins.dtype).max)
    )


def _met(problem: Problem, points: Tensor) -> Tensor:
    """Moves the points to where the antecedent holds, unless that takes steps through a model."""
    return points if conditions.has_models(problem) else conditions.meet(problem, points, False)[0]
