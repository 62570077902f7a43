"""Searches a few numbers that transform a large input, such as an angle, on a grid that it refines.

A network's margin is rough along such a number, so slopes mislead, and each of them costs several
evaluations. A coarse grid shows how rough it is, and so which points deserve a closer look.
"""

import itertools

import torch
from torch import Tensor

from dl2c_runtime.searching.leaders import SETTLED, Leaders
from dl2c_runtime.searching.problem import Problem

# By the number of dimensions: the first intervals along each axis, and how often they are halved.
_GRIDS = {1: (12, 4), 2: (6, 3), 3: (4, 3), 4: (3, 3)}
_REFINED, _REFINED_FOR_WORST = 6, 2  # points of a sample, at each halving
_LARGE_INPUT, _COSTLY = 2**10, 2**13  # elements, and the cost of a point


def suits(problem: Problem) -> bool:
    """Whether the problem is a box of at most four numbers, each of whose points is costly."""
    space, state = problem.space, problem.state
    if space.size not in _GRIDS or not space.is_box or state.condition or not state.is_divisible:
        return False
    own = (x for key, x in space.env.items() if isinstance(x, Tensor) and key not in space.shared)
    is_large = any(x.shape[1:].numel() >= _LARGE_INPUT for x in own)
    return is_large and problem.cost >= _COSTLY and not space.is_open


def refine(problem: Problem, leaders: Leaders, until_violated: bool) -> None:
    """Searches the grid, and offers each point to `leaders`. Each round waits for the device."""
    size, lanes = problem.space.size, problem.lanes
    intervals, halvings = _GRIDS[size]
    grid, spacing = _Grid(problem, leaders, intervals << halvings, until_violated), 1 << halvings
    coarse = torch.tensor(list(itertools.product(range(intervals + 1), repeat=size)), device="cpu")
    # The corners and the middle come first, since most broken samples show there.
    is_first = (2 * coarse % intervals == 0).all(1)
    for places in (coarse[is_first], coarse[~is_first]):
        grid.evaluate([(lane, (*x,)) for lane in range(lanes) for x in (places * spacing).tolist()])

    moves = [x for x in itertools.product((-1, 0, 1), repeat=size) if any(x)]
    moves = [x for x in moves if size <= 2 or sum(map(abs, x)) == 1]
    slack = [grid.largest_change(lane, spacing) for lane in range(lanes)]
    for _ in range(halvings):
        spacing //= 2
        wanted = []
        for lane, margins in enumerate(grid.margins):
            best = sorted(margins, key=margins.__getitem__, reverse=True)
            for place in best[: _REFINED if until_violated else _REFINED_FOR_WORST]:
                if not until_violated or margins[place] + slack[lane] > 0:
                    wanted += [(lane, _moved(place, move, spacing)) for move in moves]
        grid.evaluate(wanted)
        slack = [0.75 * x for x in slack]


Place = tuple[int, ...]  # along each axis, in the finest steps from the lower bound


def _moved(place: Place, move: Place, spacing: int) -> Place:
    return tuple(at + step * spacing for at, step in zip(place, move, strict=True))


class _Grid:
    def __init__(self, problem: Problem, leaders: Leaders, end: int, until_violated: bool) -> None:
        self._problem, self._leaders, self._end = problem, leaders, end
        self._until_violated = until_violated
        self.margins: list[dict[Place, float]] = [{} for _ in range(problem.lanes)]

    def evaluate(self, wanted: list[tuple[int, Place]]) -> None:
        """Tries each place that is in the box and new for its lane, unless the lane is settled."""
        problem, device = self._problem, self._problem.space.env.device
        best = self._leaders.margins_of(problem).tolist()
        new = [
            (lane, place)
            for lane, place in dict.fromkeys(wanted)
            if place not in self.margins[lane]
            and 0 <= min(place) <= max(place) <= self._end
            and not (self._until_violated and best[lane] > SETTLED)
        ]
        for first in range(0, len(new), problem.most_lanes):
            chosen = new[first : first + problem.most_lanes]
            lanes, places = (torch.tensor(x, device=device) for x in zip(*chosen, strict=True))
            part = problem.take(lanes)
            points = part.space.sample(places / self._end)
            margins = part.margins(points)
            self._leaders.offer(part, points, margins)
            for (lane, place), margin in zip(chosen, margins.tolist(), strict=True):
                self.margins[lane][place] = margin

    def largest_change(self, lane: int, spacing: int) -> float:
        """Returns the most by which the margins of two neighbours along an axis differ."""
        margins, size = self.margins[lane], self._problem.space.size
        axes = [tuple(int(a == axis) for a in range(size)) for axis in range(size)]
        changes = (
            abs(margins.get(_moved(place, axis, spacing), margin) - margin)
            for place, margin in margins.items()
            for axis in axes
        )
        return max(changes, default=0.0)
