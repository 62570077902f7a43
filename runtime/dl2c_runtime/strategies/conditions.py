"""Moves points to where the antecedent holds, when no region could express all of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dl2c_runtime.env import is_free_to_read
from dl2c_runtime.models.calls import Call
from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.searching.space import Space

# How far past the boundary each step aims. Some can hit an equality, and others go well inside.
_BEYOND = (1e-3, 0, 0, 1e-2, 0.1, 0.5, 0, 0.5)
_CHEAP_STEPS, _COSTLY_STEPS = len(_BEYOND), 2  # for a condition without a model, and with one
_NEAR = 0.02  # the distance from the boundary, in units of the region, within which a step slides
_TURNED = 0.9  # of a gradient's outward part; the rest keeps the point on a boundary that bends
_FEWEST_SPARED = 256  # once more lanes than this pass, it pays to go on with only the others


def meet(problem: Problem, points: Tensor, thorough: bool) -> tuple[Tensor, Tensor]:
    """Takes Newton's steps toward the condition, in the lanes where it fails.

    It returns the new points, and the lanes that failed at first. `thorough` doubles the steps.
    """
    if not problem.state.condition:
        return points, points.new_zeros(len(points), dtype=torch.bool)
    is_costly = has_models(problem)
    if is_costly and problem.state.slopes == "untested":
        problem.slopes(points)
    steps = (_COSTLY_STEPS if is_costly else _CHEAP_STEPS) * (1 + thorough)
    shares = [0.5 if is_costly else _BEYOND[index % len(_BEYOND)] for index in range(steps)]
    return _corrected(problem, points, shares)


def _corrected(problem: Problem, points: Tensor, shares: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Takes one step for each of the `shares`, aiming that share of the gap past the boundary."""
    can_part = problem.state.is_divisible and not (problem.space.is_chained or problem.estimator)
    for index, beyond in enumerate(shares):
        margins, gradient = problem.condition(points)
        fails = margins < 0
        if not index:
            failed = fails
        count = int(fails.sum()) if is_free_to_read(fails) else len(fails)
        if not count:
            break
        if can_part and len(fails) - count > max(3 * count, _FEWEST_SPARED):
            lanes = fails.nonzero()[:, 0]
            moved, _ = _corrected(problem.take(lanes), points[lanes], shares[index:])
            return points.index_copy(0, lanes, moved), failed
        moved = newton_step(problem.space, points, -margins * (1 + beyond), gradient)
        points = moved.where(fails[:, None], points)
    return points, failed


def slid(problem: Problem, points: Tensor, gradient: Tensor, is_wanted: Tensor) -> Tensor:
    """Returns the gradient in units of the region, turned along the condition's boundary.

    Where the gradient points almost straight out of the boundary, the condition would undo most of
    a step. So in the wanted lanes that lie at the boundary, most of that part is taken away.
    """
    space, scale = problem.space, problem.space.scale(points)
    slopes = space.box.unblocked(points, gradient) * scale
    if has_models(problem) or (is_free_to_read(is_wanted) and not is_wanted.any()):
        return slopes
    margins, inward = problem.condition(points)
    inward = inward.to(slopes.dtype) * scale
    is_near = margins < _NEAR * inward.norm(dim=1)
    inward = inward.where(slopes != 0, 0)
    share = (slopes * inward).sum(1) / inward.square().sum(1)
    turned = space.box.unblocked(points, slopes - _TURNED * share[:, None] * inward)
    is_turned = is_wanted & is_near & (share < 0) & (turned != 0).any(1)
    return turned.where(is_turned[:, None], slopes)


def has_models(problem: Problem) -> bool:
    """Whether the condition calls a model."""
    condition = problem.state.condition
    return bool(condition and any(isinstance(step, Call) for step in condition.steps))


def newton_step(space: Space, points: Tensor, gains: Tensor, gradient: Tensor) -> Tensor:
    """Takes the shortest step by which a linear function would gain that much, and projects it."""
    scale = space.scale(points)
    slopes = space.box.unblocked(points, gradient).to(gains.dtype) * scale
    largest = slopes.abs().amax(1, keepdim=True)
    slopes = slopes / largest
    lengths = gains[:, None] / largest / slopes.square().sum(1, keepdim=True)
    return space.stepped(points + (slopes * scale * lengths).nan_to_num_(0.0, 0.0, 0.0))
