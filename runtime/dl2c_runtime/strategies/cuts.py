"""Finds narrow targets, which steps of a set length jump over or zigzag toward.

Each evaluation gives a *cut*: the half-space where, were the margin linear, the boundary that is in
the way would be passed. A step goes to the nearest point that lies in all the recent cuts.
"""

from collections import deque

import torch
from torch import Tensor

from dl2c_runtime.env import is_free_to_read
from dl2c_runtime.searching.leaders import Leaders
from dl2c_runtime.searching.problem import FIXED, UNMET, Problem

_MEMORY, _OVERSHOOT = 8, 1.2
_UNMET_OFFSET = 100  # a margin is UNMET times this plus the logarithm of the condition's gap
_RIDGE = 1e-3  # keeps the step finite where cuts contradict each other


def close_in(problem: Problem, leaders: Leaders, steps: int) -> None:
    """Takes that many steps from each lane's leading point."""
    points = leaders.of(problem)
    problem = problem.around(points)
    space, origin, scale = problem.space, points, problem.space.scale(points)
    cuts: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MEMORY)
    for _ in range(steps):
        margins, gradient = problem.slopes(points)
        leaders.offer(problem, points, margins)
        gaps = torch.where(margins < UNMET, (margins / UNMET - _UNMET_OFFSET).exp(), -margins)
        is_open = ((gaps > 0) & (gaps < FIXED))[:, None]
        # In units of the region's width, from where the steps began.
        here = ((points - origin) / scale).nan_to_num_(0.0).to(margins.dtype)
        normal = gradient.to(margins.dtype) * scale
        length = normal.norm(dim=1, keepdim=True)
        normal, distance = (
            (x / length).nan_to_num_(0.0, 0.0, 0.0) for x in (normal, gaps[:, None])
        )
        cuts.append((normal, (normal * here).sum(1) + _OVERSHOOT * distance[:, 0]))
        normals, levels = (torch.stack(column, 1) for column in zip(*cuts, strict=True))
        with torch.autocast(points.device.type, enabled=False):  # it is only for the models
            shortfalls = levels - (normals @ here[:, :, None])[:, :, 0]
            step = _shortest_step(normals, shortfalls)
            is_free = space.box.unblocked(points, step) == step
            step = _shortest_step(normals * is_free[:, None], shortfalls)
        points = space.stepped(points + step.clamp_(-2, 2) * scale).where(is_open, points)


def _shortest_step(normals: Tensor, shortfalls: Tensor) -> Tensor:
    """Approximates the shortest step that gains each shortfall along its normal, by active sets."""
    gram, is_active = normals @ normals.mT, shortfalls > 0
    ridge = _RIDGE * torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    for _ in range(4):
        system = gram * (is_active[:, None] & is_active[:, :, None]) + ridge
        weights = torch.linalg.solve_ex(system, shortfalls * is_active).result
        gains = (gram @ weights[:, :, None])[:, :, 0]
        was_active, is_active = is_active, torch.where(is_active, weights > 0, gains < shortfalls)
        if is_free_to_read(gains) and torch.equal(is_active, was_active):
            break
    return (weights.clamp(min=0)[:, None] @ normals)[:, 0].nan_to_num_(0.0, 0.0, 0.0)
