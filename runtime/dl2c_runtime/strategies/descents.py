"""Strategies that go on until they stall. Each yields its best points and their margins."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dl2c_runtime.env import HALVES, widened
from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.strategies.ascent import whole_steps
from dl2c_runtime.strategies.conditions import newton_step
from dl2c_runtime.strategies.lbfgsb import lbfgsb

Steps = Iterator[tuple[Tensor, Tensor]]
FIRST_RATE = 0.25  # of a sign step, as a share of half the region's width


def until_stalled(steps: Steps, patience: int) -> Tensor:
    """Returns the best points once no lane has come 10% closer for `patience` steps."""
    (points, marks), waited = next(steps), 0
    while waited < patience:
        points, margins = next(steps)
        closer = margins > marks + 0.1 * marks.abs()
        marks, waited = margins.where(closer, marks), 0 if closer.any() else waited + 1
    return points


def finite_slopes(problem: Problem, points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the margins and their gradients, with no NaN or infinity in the gradients."""
    margins, gradient = problem.slopes(points)
    return margins, gradient.to(margins.dtype).nan_to_num(0.0, 1e30, -1e30)


def strides(problem: Problem, points: Tensor) -> Tensor:
    """Returns half the region's width, or the point's mean size where a side is open."""
    reach = problem.space.reach
    return reach.where(reach != torch.inf, points.abs().mean(1, keepdim=True).clamp(min=0.1))


def sign_steps(problem: Problem, points: Tensor, first_rate: float = FIRST_RATE) -> Steps:
    """Takes steps along the gradient's sign, which cross the kinks at which L-BFGS-B stops."""
    problem = problem.around(points)
    space, (margins, gradient) = problem.space, finite_slopes(problem, points)
    best, most, drift = points, margins, torch.zeros_like(gradient)
    reach, rate = strides(problem, points), torch.full_like(margins, first_rate)[:, None]
    while True:
        yield best, most
        size = gradient.abs().mean(1, keepdim=True).clamp_(min=1e-30)
        drift, sizes = torch.addcdiv(0.5 * drift, gradient, size), reach * rate
        if space.grain is not None:
            sizes = whole_steps(sizes, space.grain, problem.noise())
        points = space.stepped(points + space.direction(points, drift) * sizes)
        last, (margins, gradient) = margins, finite_slopes(problem, points)
        # A margin that has not changed at all is saturated, so shorter steps would not help.
        rate = torch.where((margins >= last)[:, None], (rate * 1.1).clamp(max=1), rate * 0.6)
        best, most = points.where((margins > most)[:, None], best), torch.maximum(margins, most)


def aimed_steps(problem: Problem, points: Tensor) -> Steps:
    """Takes steps whose length would bring the margin to 0 if it were linear."""
    problem = problem.around(points)
    margins, gradient = finite_slopes(problem, points)
    trust = torch.ones_like(margins)
    while True:
        yield points, margins
        trial = newton_step(problem.space, points, trust * margins.abs().clamp(min=1e-12), gradient)
        new_margins, new_gradient = finite_slopes(problem, trial)
        better = new_margins >= margins  # a step too short to change the margin grows too
        trust = torch.where(better, (trust * 2).clamp(max=16), (trust * 0.3).clamp(max=1))
        points, gradient = (
            trial.where(better[:, None], points),
            new_gradient.where(better[:, None], gradient),
        )
        margins = torch.maximum(new_margins, margins)


class UnitProblem:
    """A problem in the form that a minimiser takes: a box, with variables and slopes of size 1.

    The textbook first step and tolerances are absolute, so they would stall in a narrow box.
    """

    def __init__(self, problem: Problem, starts: Tensor) -> None:
        self._problem = problem = problem.around(starts)
        _, gradient = finite_slopes(problem, starts)
        self._origins, lower, upper = map(widened, (starts, *problem.space.fixed_box))
        self._units = (upper - lower).clamp(max=1).where(upper > lower, 1)
        sizes = (gradient * self._units).abs().amax(1)
        self._sizes = sizes.where(sizes > 0, 1).clamp(max=1)
        self.lower, self.upper = ((end - self._origins) / self._units for end in (lower, upper))

    def points(self, offsets: Tensor) -> Tensor:
        return self._problem.space.project(self._origins + offsets * self._units)

    def evaluate(self, offsets: Tensor) -> tuple[Tensor, Tensor]:
        margins, gradient = finite_slopes(self._problem, self.points(offsets))
        slopes = -gradient * self._units / self._sizes[:, None]
        return (-margins / self._sizes).to(offsets.dtype), slopes.to(offsets.dtype)


def lbfgsb_steps(problem: Problem, starts: Tensor) -> Steps:
    """Takes the steps of L-BFGS-B. In a region that is no box, it projects each trial point."""
    unit = UnitProblem(problem, starts)
    zeros = torch.zeros_like(unit.lower)
    for offsets, values in lbfgsb(unit.evaluate, zeros, unit.lower, unit.upper):
        yield unit.points(offsets), -values


def curved_steps(problem: Problem, points: Tensor) -> Steps:
    """Takes steps as `aimed_steps` does, but in a box their direction is that of L-BFGS-B."""
    problem = problem.around(points)
    if not problem.space.is_box or points.dtype in HALVES:
        yield from aimed_steps(problem, points)

    def evaluate(trial: Tensor) -> tuple[Tensor, Tensor]:
        margins, gradient = finite_slopes(problem, trial)
        return -margins.to(trial.dtype), -gradient.to(trial.dtype)

    for iterate, values in lbfgsb(evaluate, points, *problem.space.box, memory=6, aimed=True):
        yield iterate, -values
