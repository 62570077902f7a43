"""An audit's rounds of steps, which go to the samples that can still change their verdict."""

from collections.abc import Iterator

from dl2c_runtime.searching.leaders import SETTLED, Leaders
from dl2c_runtime.searching.problem import Problem

_FIRST_STEPS, _MOST_STEPS = 10, 40
_MOST_ROUNDS, _FRUITLESS_ROUNDS = 24, 3
_FEWEST = 8  # samples in a round, since fewer cost no less
_NARROWING = 3


def rounds(problem: Problem, leaders: Leaders) -> Iterator[tuple[Problem, int]]:
    """Yields the lanes and the steps of each round. It reads the margins that the last one left."""
    left, width, steps, fruitless = leaders.unsettled(problem), problem.lanes, _FIRST_STEPS, 0
    for index in range(_MOST_ROUNDS):
        if not len(left) or fruitless == _FRUITLESS_ROUNDS:
            return
        tried, before = left[: max(_FEWEST, width)], len(left)
        # A search that cannot leave samples out gives them all the longest rounds.
        yield (problem.take(tried), steps) if problem.state.is_divisible else (problem, _MOST_STEPS)
        left = leaders.unsettled(problem)
        fruitless = 0 if len(left) < before and problem.state.is_divisible else fruitless + 1
        # If a sample that seemed safe is broken, the next round includes more samples. Otherwise it
        # gives fewer samples more steps.
        if (leaders.margins_of(problem)[tried[len(tried) // _NARROWING :]] > SETTLED).any():
            width = len(tried) * _NARROWING
        elif index:
            width, steps = len(tried) // _NARROWING, min(_MOST_STEPS, 2 * steps)
