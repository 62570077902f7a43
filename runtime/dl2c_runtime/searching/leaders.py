"""The best point that a search has seen for each sample."""

import torch
from torch import Tensor

from dl2c_runtime.env import taken
from dl2c_runtime.searching.problem import Problem

# A margin above this survives the rounding of the final evaluation.
SETTLED = 1e-4


class Leaders:
    """Holds the best point so far of each sample, and its margin."""

    def __init__(self, points: Tensor) -> None:
        """Starts with these points as the best, until any other is offered."""
        self.points = points
        wide = torch.promote_types(points.dtype, torch.float32)
        self.margins = points.new_full([len(points)], -torch.inf, dtype=wide)
        self._is_new = True

    def of(self, problem: Problem) -> Tensor:
        """Returns the best point so far of each lane's sample."""
        return self.points if problem.owners is None else taken(self.points, problem.owners)

    def margins_of(self, problem: Problem) -> Tensor:
        """Returns the best margin so far of each lane's sample."""
        return self.margins if problem.owners is None else self.margins[problem.owners]

    def offer(self, problem: Problem, points: Tensor, margins: Tensor) -> None:
        """Keeps each better point. A tie goes to the new one, so a search can cross a plateau."""
        if problem.owners is not None:
            owners, offered = problem.owners, margins
            margins = offered.new_full(self.margins.shape, -torch.inf)
            margins.scatter_reduce_(0, owners, offered, "amax")
            winning = problem.arange(problem.lanes).where(offered == margins[owners], -1)
            winners = owners.new_full(margins.shape, -1).scatter_reduce_(0, owners, winning, "amax")
            points = points[winners].where(winners[:, None] >= 0, self.points)
        self._is_new = False
        self.points = points.where((margins >= self.margins)[:, None], self.points)
        self.margins = torch.maximum(margins, self.margins)

    def adopt(self, problem: Problem, points: Tensor, margins: Tensor) -> None:
        """Does what `offer` does without a copy, so the tensors must not be changed later."""
        if self._is_new and problem.owners is None:
            self.points, self.margins, self._is_new = points, margins, False
        else:
            self.offer(problem, points, margins)

    def unsettled(self, problem: Problem) -> Tensor:
        """Returns the lanes whose samples have no counterexample yet, the nearest to one first."""
        return nearest_first(self.margins_of(problem))


def nearest_first(margins: Tensor) -> Tensor:
    """Returns the places of the margins that show no counterexample, from the largest down."""
    return margins.argsort(descending=True, stable=True)[int((margins > SETTLED).sum()) :]
