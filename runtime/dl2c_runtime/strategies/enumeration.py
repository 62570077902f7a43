"""Lists the cases of a small discrete region: its points, or the boxes that its choices leave."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.searching.space import Space

_MOST_HELD = 2**24  # elements in the bounds of the cases that are listed at once


class TooManyCases(Exception):
    """Raised when some choice leaves far more cases than the first one did."""


def count_cases(space: Space) -> tuple[float, bool]:
    """Estimates the most cases that a lane has, and says whether they seem to be single points."""
    first, counts = space, torch.ones(space.lanes, device=space.env.device)
    for index, place in space.discrete():
        restriction, region = space.regions[index].restrictions[place], space.regions[index]
        is_pinned = first.regions[index].box.lower == first.regions[index].box.upper
        choices = restriction.choices(region)
        if choices.shape == is_pinned.shape:  # an earlier choice has fixed these already
            choices = choices.masked_fill(is_pinned, 1)
        counts = counts * choices.clamp(min=0).prod(1)
        box = restriction.chosen(torch.zeros_like(choices), first.regions[index])
        first = first.narrowed(index, box)
    return float(counts.nan_to_num(0.0, torch.inf).max()), are_points(first)


def are_points(space: Space) -> bool:
    """Whether each lane's region is a single point."""
    return not (space.is_chained or (space.box.lower < space.box.upper).any())


def cases(problem: Problem, count: float) -> Iterator[Problem]:
    """Yields problems that together have a lane for each case of each lane.

    `count` comes from `count_cases`. It raises `TooManyCases` if that was far too low.
    """
    if not problem.state.is_divisible:
        yield from (_case(problem, number) for number in range(int(count)))
        return
    held = max(1, _MOST_HELD // problem.space.size)
    for lanes in problem.arange(problem.lanes).split(max(1, int(held / max(1, count)))):
        yield from _expanded(problem.take(lanes), list(problem.space.discrete()), held, 4 * count)


def _expanded(
    problem: Problem, places: list[tuple[int, int]], held: int, most: float
) -> Iterator[Problem]:
    if not places:
        yield from map(problem.take, problem.arange(problem.lanes).split(problem.most_lanes))
        return
    (index, place), *rest = places
    region = problem.space.regions[index]
    counts = region.restrictions[place].choices(region).nan_to_num(0.0).clamp(min=0).prod(1)
    if counts.max() > most:
        raise TooManyCases
    ends = counts.long().cumsum(0)
    for first in range(0, int(ends[-1]), held):
        numbers = first + problem.arange(min(held, int(ends[-1]) - first))
        lanes = torch.searchsorted(ends, numbers, right=True)
        part = _chosen(problem.take(lanes), index, place, ends[lanes] - 1 - numbers)[0]
        yield from _expanded(part, rest, held, most)


def _case(problem: Problem, number: int) -> Problem:
    numbers = torch.full([problem.lanes], number, device=problem.space.env.device)
    for index, place in problem.space.discrete():
        problem, numbers = _chosen(problem, index, place, numbers)
    return problem


def _chosen(problem: Problem, index: int, place: int, numbers: Tensor) -> tuple[Problem, Tensor]:
    """Reads one restriction's picks as the low digits of `numbers`, and returns the high ones."""
    region = problem.space.regions[index]
    restriction = region.restrictions[place]
    bases = restriction.choices(region).nan_to_num(1.0).clamp(min=1).long()
    products = bases.cumprod(1)
    box = restriction.chosen(numbers[:, None] // (products // bases) % bases, region)
    space = problem.space.narrowed(index, box)
    return replace(problem, space=space), numbers // products[:, -1]
