"""Solves any cone program by the method of multipliers, with semismooth Newton steps.

It needs neither an interior point nor independent rows. On an infeasible program it ends at the
point of least violation.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dl2c.projection.cone_program import (
    ACCURACY,
    ConeProgram,
    factored,
    largest,
    norm,
    solved,
    times,
)

_FIRST_PENALTY, _LAST_PENALTY = 10.0, 1e8
_INERTIA = 1e-5  # holds an extra variable near its last value, since no distance does
_MOST_STEPS = 300
_TRIALS = 16  # step lengths in each round of the line search
_REFINEMENTS = 4


def solve(program: ConeProgram) -> tuple[Tensor, Tensor]:
    """Returns the points and their multipliers. Each sample stops when it alone is done."""
    weights, outputs = _weights(program), program.start.shape[1]
    points = centre = F.pad(program.start, (0, len(weights) - outputs))
    multipliers = torch.zeros_like(program.offset)
    all_points, all_multipliers = points.clone(), multipliers.clone()
    penalty = points.new_full((len(points), 1), _FIRST_PENALTY)
    last_error = torch.full_like(penalty, torch.inf)
    pending = torch.arange(len(points), device=points.device)
    for _ in range(_MOST_STEPS):
        pushed = multipliers + penalty * program.rows_at(points)
        pull = weights * (points - centre)
        gradient = pull + times(program.matrix.mT, program.in_dual_cone(pushed))
        step = -solved(_hessian(program, pushed, penalty), gradient)
        change = times(program.matrix, step)
        along = [(step * x).sum(1, keepdim=True) for x in (pull, weights * step)]
        length = _step_length(program, pushed, penalty, change, *along)
        points = points + length * step
        updated = program.in_dual_cone(pushed + length * penalty * change)
        all_points[pending], all_multipliers[pending] = points, updated

        drift = _INERTIA * largest((points - centre)[:, outputs:])
        error = torch.maximum(largest(updated - multipliers) / penalty, drift)
        is_least = largest(step) <= 0.01 * error + ACCURACY
        is_stuck = (penalty >= _LAST_PENALTY) & (error > 0.97 * last_error)
        is_done = is_least & ((error <= ACCURACY / 10) | is_stuck) | ~error.isfinite()
        multipliers = updated.where(is_least, multipliers)
        centre = points.where(is_least & (weights < 1), centre)
        last_error = error.where(is_least, last_error)
        penalty = (penalty * 10).clamp_(max=_LAST_PENALTY).where(is_least, penalty)
        (left,) = (~is_done[:, 0]).nonzero(as_tuple=True)
        if not len(left):
            break
        if len(left) < len(pending):
            state = (pending, points, centre, multipliers, penalty, last_error)
            pending, points, centre, multipliers, penalty, last_error = (x[left] for x in state)
            program = program.of_samples(left)
    return all_points, all_multipliers


def adjoint(
    program: ConeProgram, points: Tensor, multipliers: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    """Works as `Elimination.adjoint` does, on the program linearised at its solution."""
    weights, penalty = _weights(program), points.new_full((1, 1), 1e6)
    pushed = multipliers + penalty * program.rows_at(points)
    factors = _hessian(program, pushed, penalty)
    along, forces = torch.zeros_like(points), torch.zeros_like(multipliers)

    def through(rows: Tensor) -> Tensor:
        return _derivative(program, pushed, rows[..., None])[..., 0]

    for _ in range(_REFINEMENTS):
        tried = through(forces + penalty * times(program.matrix, along))
        left = gradient - along * (weights == 1) - times(program.matrix.mT, tried)
        along = along + solved(factors, left)
        forces = through(forces + penalty * times(program.matrix, along))
    return along, forces


def _weights(program: ConeProgram) -> Tensor:
    weights = program.start.new_ones(program.matrix.shape[2])
    weights[program.start.shape[1] :] = _INERTIA
    return weights


def _hessian(program: ConeProgram, pushed: Tensor, penalty: Tensor) -> Tensor:
    """Returns the Cholesky factors of the augmented Lagrangian's Hessian."""
    matrix = program.matrix.expand(len(pushed), -1, -1)
    hessian = (matrix.mT @ _derivative(program, pushed, matrix)).mul_(penalty[..., None])
    hessian.diagonal(dim1=1, dim2=2).add_(_weights(program))
    return factored(hessian)


def _derivative(program: ConeProgram, at: Tensor, columns: Tensor) -> Tensor:
    """Applies the derivative of `in_dual_cone` to each column."""
    (_, signs, *cones), (equal, unequal, *blocks) = program.split(at), program.split(columns)
    parts = [equal, unequal * (signs > 0)[..., None]]
    for cone, block in zip(cones, blocks, strict=True):
        head, tail = cone[:, :, :1, None], cone[:, :, 1:, None]
        length = norm(tail, 2)
        direction, ratio = tail / length, head / length
        radial = (direction * block[:, :, 1:]).sum(2, keepdim=True)
        height = (block[:, :, :1] + radial) / 2
        turned = (1 + ratio) / 2 * (block[:, :, 1:] - direction * radial)
        on_edge = torch.cat([height, height * direction + turned], 2)
        parts.append(on_edge.where(head.abs() < length, block * (head > 0)).flatten(1, 2))
    return torch.cat(parts, 1)


def _step_length(
    program: ConeProgram, pushed: Tensor, penalty: Tensor, change: Tensor, *distance: Tensor
) -> Tensor:
    """Returns where the slope along the step changes sign, or 1 if it does not before."""
    first, growth = distance

    def slopes(lengths: Tensor) -> Tensor:
        tried = pushed[..., None] + (penalty * change)[..., None] * lengths[:, None]
        return first + growth * lengths + (change[:, None] @ program.in_dual_cone(tried))[:, 0]

    low, high = torch.zeros_like(penalty), torch.ones_like(penalty)
    at_start, at_end = slopes(torch.cat([low, high], 1)).split(1, 1)
    is_whole = (at_end <= -1e-3 * at_start) | (at_start >= 0)
    if is_whole.all():
        return high
    shares = torch.linspace(0, 1, _TRIALS + 1, dtype=low.dtype, device=low.device)
    for _ in range(5):
        lengths = low.lerp(high, shares)
        found = slopes(lengths)
        last = (found[:, 1:-1] < 0).sum(1, keepdim=True)
        low, high = lengths.gather(1, last), lengths.gather(1, last + 1)
    # The far end lies past any kink that stopped the step, so the next step sees that row bind.
    return high.masked_fill(is_whole, 1)
