"""How a constraint or an audit spends its budget: on the worst point, or the first that refutes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.env import Env, is_free_to_read, seeded
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.options import Budget
from dl2c_runtime.searching.leaders import SETTLED, Leaders, nearest_first
from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.searching.rounds import rounds
from dl2c_runtime.searching.search import Search
from dl2c_runtime.signature import Signature
from dl2c_runtime.strategies import enumeration, refinement, sampling, steering
from dl2c_runtime.strategies.ascent import Ascent, random_starts
from dl2c_runtime.strategies.cuts import close_in
from dl2c_runtime.strategies.differences import Differences
from dl2c_runtime.strategies.rough_climb import FEWEST_ROUGH_STEPS, climbed_roughly

FEW_DIMENSIONS = 32  # with more elements than this, random points cover too little to help
_SCALES = 32  # distances at which a search looks along an open side before it climbs
_CHEAP = 5000  # the cost of a point below which twice as many are drawn
_GRID_EFFORT = 3  # about what a refined grid costs, in default calls
_TRIED_SAMPLES, _TRIAL_STEPS, _CLOSING_STEPS = 8, 6, 40
_FINE_STEPS, _FINE_RATE = 2, 0.1  # of steps that start at the best point so far


def add_witnesses(
    env: Env, searches: Sequence[Search], signature: Signature, budget: Budget
) -> None:
    """Adds each variable's worst point to `env`, and whether its region is inhabited."""
    generator = seeded(budget.seed, env.device)

    def run(models: Mapping[str, Any]) -> None:
        for search in searches:
            dtypes = search.precisions(env, signature)
            problem, can_fail = search.problem(env, models, dtypes, generator, folds=True)
            found = problem.space.placed(_Refutation(problem, budget).run(can_fail))
            for variable in search.variables:
                env.update({key: found[key] for key in (variable.key, variable.inhabited_key)})

    isolated({name: env[name] for name in signature.models}, env.device, run)


class _Refutation:
    """One search of a constraint or an audit, which chooses strategies to suit its budget."""

    def __init__(self, problem: Problem, budget: Budget) -> None:
        self._whole, self._budget, self._state = problem, budget, problem.state
        self._is_audit = budget.until_violated or budget.adaptive  # it wants only verdicts
        self._stops_early = self._is_audit and problem.state.is_divisible
        self._starts = random_starts(problem, at_anchors=self._stops_early)
        self._leaders = Leaders(self._starts)
        # How many times the work of a default call it may do.
        self._effort = 16 if budget.adaptive else min(16, budget.steps * budget.restarts / 10)

    def run(self, can_fail: Tensor | None) -> Tensor:
        """Returns the worst point found for each sample. `can_fail` marks those worth a search."""
        problem = self._whole
        # On a CPU the model is the cost, so samples that cannot be violated keep their start.
        if can_fail is not None and is_free_to_read(can_fail) and not can_fail.all():
            if not can_fail.any():
                return self._starts
            problem = problem.take(can_fail.nonzero()[:, 0])
        if not self._starts.numel():
            return self._starts
        if self._starts.is_meta or not self._effort:  # no values, or no steps, to choose by
            self._climb_in_rounds(problem)
        elif not (self._enumerated(problem) or self._refined(problem)):
            self._climb_in_rounds(problem)
            if self._is_audit or self._state.slopes == "none":
                self._try_other_ways(problem)
        return self._leaders.points

    def _enumerated(self, problem: Problem) -> bool:
        """Searches each case of a small discrete region. Returns whether that was every point."""
        if not any(problem.space.discrete()):
            return False
        count, are_points = enumeration.count_cases(problem.space)
        most_points = min(4096, max(64, 2**20 / problem.cost))
        if count > (most_points * max(1, self._effort) if are_points else 8 + 4 * self._effort):
            return False
        is_exhaustive = True
        try:
            for part in enumeration.cases(problem, count):
                if enumeration.are_points(part.space):
                    self._state.history.count(1, part.lanes)
                    points = part.space.project(part.space.box.lower)
                    self._leaders.offer(part, points, part.margins(points))
                else:
                    is_exhaustive = False
                    self._climb(part, self._new_starts(part), self._budget.steps)
        except enumeration.TooManyCases:
            return False
        return is_exhaustive

    def _refined(self, problem: Problem) -> bool:
        """Searches on a grid where that suits. Returns whether that has spent the budget."""
        if self._effort <= 1 or not refinement.suits(problem):
            return False
        self._state.history.count(_GRID_EFFORT * Budget.steps, 2 * problem.lanes)
        refinement.refine(problem, self._leaders, self._is_audit)
        return self._budget.adaptive or self._effort <= _GRID_EFFORT

    def _climb_in_rounds(self, problem: Problem, most: int | None = None) -> None:
        for index, (part, steps) in enumerate(self._rounds(problem, most)):
            part = self._state.replays.padded(part) if self._state.replays else part
            is_first = not index and self._state.slopes == "untested"
            starts = self._new_starts(part, self._leaders.of(part) if is_first else None)
            self._climb(part, starts, steps)
            if self._state.slopes == "none" and not part.estimator:
                return

    def _rounds(self, problem: Problem, most: int | None) -> Iterator[tuple[Problem, int]]:
        budget = self._budget
        if budget.adaptive:
            yield from itertools.islice(rounds(problem, self._leaders), most)
            return
        for _ in range(budget.restarts):
            if part := self._unsettled(problem):
                yield part, budget.steps

    def _new_starts(self, problem: Problem, starts: Tensor | None = None) -> Tensor:
        starts = random_starts(problem) if starts is None else starts
        if self._effort and not starts.is_meta and problem.space.is_open:
            return sampling.nearest_violations(problem, starts, _SCALES)
        return starts

    def _climb(
        self,
        problem: Problem,
        starts: Tensor,
        steps: int,
        rate: float = steering.FIRST_RATE,
        is_exact: bool = False,
    ) -> None:
        """Takes gradient steps from `starts`, and offers the best points to the leaders."""
        problem = replace(problem, estimator=problem.estimator and problem.estimator.renewed())
        self._state.history.count(steps, 2 * problem.lanes)
        ascent = Ascent(problem, starts, steps, self._budget.step_size, rate)
        enough = SETTLED if self._stops_early else math.inf
        may_be_rough = not (is_exact or self._is_audit) and steps >= FEWEST_ROUGH_STEPS
        if found := ascent.climbed_at_once(steps, enough, may_be_rough):
            self._leaders.adopt(problem, found.best, found.score)
            return
        if may_be_rough and (doubts := climbed_roughly(ascent, steps)):
            best, margins = ascent.climbers.best, ascent.margins
            self._leaders.offer(problem, best, margins.index_fill(0, torch.cat(doubts), -math.inf))
            for lanes, more, pace in (
                (doubts.faint, steps, rate),
                (doubts.thin, _FINE_STEPS, _FINE_RATE),
            ):
                if len(lanes):
                    self._climb(problem.take(lanes), best[lanes], more, pace, is_exact=True)
            return
        if not (self._stops_early and is_free_to_read(starts)):
            ascent.climb(steps)
        else:
            for _ in range(steps):
                ascent.step()
                if len(left := nearest_first(ascent.margins)) < 0.9 * ascent.problem.lanes:
                    self._leaders.offer(ascent.problem, ascent.climbers.best, ascent.margins)
                    if not len(left):
                        return
                    ascent = ascent.take(left)
            ascent.finish()
        self._leaders.offer(ascent.problem, ascent.climbers.best, ascent.margins)

    def _try_other_ways(self, problem: Problem) -> None:
        """Tries other strategies where slopes are missing, or may have misled an audit."""
        part = self._unsettled(problem)
        if not part:
            return
        has_few = len(part.space.free) <= FEW_DIMENSIONS
        is_flat = self._state.slopes == "none"
        if part.calls and self._state.slopes == "own":
            is_flat = self._climb_smoothed(part)
        if is_flat and part.calls and len(part.space.free) > 4:
            groups = int(64 * max(1, self._effort))
            self._climb_in_rounds(replace(part, estimator=Differences(groups)), most=6)
        covers = has_few or part.space.is_open
        if covers or is_flat or self._state.condition or not part.space.is_box:
            self._explore(part, covers)
        if self._state.slopes != "none":
            self._close_in(part)

    def _close_in(self, problem: Problem) -> None:
        """Tries cuts on the samples nearest to a violation, then on the rest while that helps."""
        tried = lanes = self._leaders.unsettled(problem)
        steps = _CLOSING_STEPS
        if not self._state.condition:
            tried, steps = lanes[:_TRIED_SAMPLES], _TRIAL_STEPS
        for _ in range(4):
            if not len(tried):
                return
            self._state.history.count(steps, 2 * len(tried))
            close_in(
                problem.take(tried) if self._state.is_divisible else problem, self._leaders, steps
            )
            before, lanes = len(lanes), self._leaders.unsettled(problem)
            tried, steps = lanes if len(lanes) < before else lanes[:0], _CLOSING_STEPS

    def _climb_smoothed(self, problem: Problem) -> bool:
        """Climbs the smoothed graphs if their slopes differ, and says if some are still flat."""
        few = problem
        if self._state.is_divisible:  # evenly through the samples, from the nearest to the farthest
            few = problem.take(problem.arange(problem.lanes)[:: -(-problem.lanes // 16)])
        points = random_starts(few)
        (_, own), (margins, smoothed) = (
            replace(few, is_smoothed=x).slopes(points) for x in (False, True)
        )
        if (own.sign() != smoothed.sign()).sum() > 0.02 * (smoothed != 0).sum():
            self._climb_in_rounds(replace(problem, is_smoothed=True))
        return self._state.networks.leaves_torch or bool(few.is_flat(margins, smoothed).any())

    def _explore(self, problem: Problem, covers: bool) -> None:
        """Draws points from all over, changes the best ones at random, and climbs from there."""
        # A search that cannot repeat its samples pays a whole model call for each point.
        effort = max(1, int(self._effort / (1 if self._state.is_divisible else 8)))

        def on_unsettled(strategy: Callable[[Problem], None], points: int = 0) -> None:
            if part := self._unsettled(problem):
                self._state.history.count(1, part.lanes * points)
                strategy(part)

        shifts, count = self._whole.noise(), 8 * effort * (1 + (problem.cost < _CHEAP))

        def cover(part: Problem, first: int) -> None:
            sampling.cover(
                part,
                self._leaders,
                first,
                count,
                shifts if part.owners is None else shifts[part.owners],
            )

        for first in range(0, 4 * count * covers, count):
            on_unsettled(lambda part: cover(part, first), count)  # noqa: B023
        mutants = 16 if covers or self._state.slopes == "none" else 4
        for _ in range(4 + effort):
            on_unsettled(lambda part: sampling.mutate(part, self._leaders, mutants), mutants)
        if self._state.slopes != "none":
            on_unsettled(lambda part: self._climb(part, self._leaders.of(part), 20, _FINE_RATE))

    def _unsettled(self, problem: Problem) -> Problem | None:
        """Returns the problem for the lanes that are worth more work, or None if none is.

        In an audit, those are the lanes with no counterexample yet.
        """
        if not self._is_audit:
            return problem
        lanes = self._leaders.unsettled(problem)
        if not len(lanes):
            return None
        return problem.take(lanes) if self._state.is_divisible else problem
