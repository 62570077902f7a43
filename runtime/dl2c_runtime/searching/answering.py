"""How a query spends its time: it restarts until an answer passes its check.

Every choice here follows from the seed and the values seen, never from the clock, so a seed
repeats a run.
"""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.env import Env, is_free_to_read, rows, widened
from dl2c_runtime.searching.leaders import Leaders
from dl2c_runtime.searching.problem import MARGIN, Problem
from dl2c_runtime.searching.refuting import FEW_DIMENSIONS
from dl2c_runtime.searching.search import SLACK
from dl2c_runtime.searching.space import joined
from dl2c_runtime.strategies import descents, enumeration, sampling
from dl2c_runtime.strategies.descents import (
    curved_steps,
    lbfgsb_steps,
    sign_steps,
    until_stalled,
)
from dl2c_runtime.strategies.differences import Differences

# How far inside each inequality a round aims. A narrow window needs little, and many rivals more.
_SLACKS = (0.05, 0.5, 1e-3, 0.05, 0.0)
# A batch of restarts has about this many elements at most.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**14, 2**20
_MOST_RESTARTS, _MOST_SAMPLES, _FEWEST_SAMPLES = 256, 4096, 64
_MOST_POINTS = 2**20  # of a region that is enumerated
_DIVERSIFYING_STEPS = 6
_HEAD_START = 32  # evaluations before a proof begins, since most answers take fewer


class _Finished(Exception):
    """An answer has passed its check, it is proved that there is none, or the time is up."""


class Answering:
    """Runs the strategies on copies of a problem's one lane, and watches each evaluation."""

    def __init__(
        self,
        problem: Problem,
        accepts: Callable[[dict[str, Tensor]], bool],
        deadline: float,
        progress: Callable[[int], None] | None,
        prover: Callable[[], Any],
    ) -> None:
        """`accepts` checks a candidate. `prover` loads the code that proves there is no answer."""
        self._prover, self._may_prove = prover, False
        self._turns: Any = None
        self.is_proved = False
        self._root, self._accepts, self._deadline, self._progress = (
            problem,
            accepts,
            deadline,
            progress,
        )
        self._problems = {1: problem}
        self._budget = _CPU_ELEMENTS if problem.space.env.device.type == "cpu" else _DEVICE_ELEMENTS
        self.evaluations = 0
        self.first: Tensor | None = None  # the first point tried; `closest` is the best so far
        self.closest: Tensor | None = None
        self._largest = -math.inf
        problem.state.watch = self._watch

    def run(self, solver: str) -> None:
        self._may_prove = solver == "auto"
        with suppress(_Finished):
            {"auto": self._mix, "lbfgsb": self._lbfgsb, "scipy": self._scipy}[solver]()

    def _mix(self) -> None:
        """Tries quick steps first, and then more restarts, more steps and other kinds of start."""
        space = self._root.space
        if any(variable.start for variable in space.variables) and any(space.discrete()):
            self._root.margins(self._starts(self._root, 0))
        if self._enumerated():
            while self._give_turn(self._root.most_lanes):
                pass
            return
        samples = self._samples()
        if samples >= 256 and not any(variable.start for variable in space.variables):
            self._explore(samples // 4, 4)
        for round_ in itertools.count():
            problem = self._restarts(
                min(self._most_restarts, 4 ** min(round_, 4)), _SLACKS[round_ % len(_SLACKS)]
            )
            # A slope may be there and still mislead, as that of a saturated softmax does.
            problem = replace(problem, is_smoothed=round_ % 4 == 3)
            self._descend(problem, round_)
            if self._root.state.slopes == "none" or self._root.state.networks.leaves_torch:
                self._without_slopes(round_)
            elif not space.is_box:
                self._mutate(min(round_, 8))
            # Sampling is repeated as the rounds get longer, so that it keeps its share of the time.
            for _ in range(min(round_ + 1, 12) if samples >= 256 else bool(samples)):
                self._explore(samples, 5)

    def _descend(self, problem: Problem, round_: int) -> None:
        points, patience = self._starts(problem, round_), 4 + 4 * min(round_, 12)
        if problem.state.slopes == "none" and not problem.estimator:
            return
        if round_ % 3 == 1 and problem.calls and not problem.estimator:
            points = _diversified(problem, points)
        elif round_ % 3 == 2 and self.closest is not None:
            points = _near(problem, self.closest.expand_as(points), points, 1.0)
        for steps in (sign_steps, curved_steps) if round_ % 2 else (curved_steps, sign_steps):
            points = until_stalled(steps(problem, points), patience)

    def _without_slopes(self, round_: int) -> None:
        if self._root.calls and len(self._root.space.free) > 4:
            problem = self._restarts(1, _SLACKS[round_ % len(_SLACKS)])
            self._descend(replace(problem, estimator=Differences(1024)), round_ % 3)
        self._mutate(8)

    def _mutate(self, times: int) -> None:
        assert self.closest is not None
        problem, leaders = self._restarts(1, 0.0), Leaders(self.closest)
        for _ in range(times):
            sampling.mutate(problem, leaders, min(64, problem.most_lanes))

    def _enumerated(self) -> bool:
        """Tries each point of a discrete region that is small enough, and says whether it could."""
        if not any(self._root.space.discrete()):
            return False
        count, are_points = enumeration.count_cases(self._root.space)
        if not are_points or count > min(_MOST_POINTS, 64 * self._root.most_lanes):
            return False
        try:
            for part in enumeration.cases(self._restarts(1, 0.0), count):
                are_points &= enumeration.are_points(part.space)
                part.margins(part.space.sample(part.noise()))
        except enumeration.TooManyCases:
            return False
        return are_points and bool(self.evaluations)

    @property
    def _most_restarts(self) -> int:
        fitting = min(self._budget // max(1, self._root.space.size), self._root.most_lanes)
        return max(1, min(_MOST_RESTARTS, fitting))

    def _samples(self) -> int:
        """Returns how many points to draw at once, or 0 where they would cover nothing."""
        if len(self._root.space.free) > FEW_DIMENSIONS:
            return 0
        self._root.margins(self._starts(self._root, 0))
        return max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, int(16 * self._budget / self._root.cost)))

    def _explore(self, count: int, patience: int) -> None:
        """Samples widely, descends from some of the points, and refines the best results."""
        problem, kept = self._restarts(min(count, self._root.most_lanes), 0.0), max(1, count // 32)
        points = sampling.scattered(problem, problem.noise())
        largest, best = problem.margins(points).topk(min(kept, len(points)))
        if problem.state.slopes == "none":
            return
        # The best samples often share one plateau, so as many others join them.
        points = torch.cat([points[best], points[:kept]])
        # The models' outputs may have any scale, so the slack follows the least distance.
        problem = self._restarts(
            len(points), float(largest[0].abs()) * problem.noise(len(points)) ** 3
        )
        points = until_stalled(curved_steps(problem, points), patience)
        largest, best = problem.margins(points).topk(max(1, len(points) // 8))
        problem = self._restarts(len(points), float(largest[0].abs()))
        centres = points[best[problem.arange(len(points)) % len(best)]]
        points = _near(problem, centres, problem.space.sample(problem.noise()), 0.3)
        until_stalled(sign_steps(problem, points, descents.FIRST_RATE / 8), patience)

    def _lbfgsb(self) -> None:
        for round_ in itertools.count():
            problem = self._restarts(
                min(self._most_restarts, 4 ** min(round_, 4)), _SLACKS[round_ % len(_SLACKS)]
            )
            points = self._starts(problem, round_)
            until_stalled(lbfgsb_steps(problem, points), 8 + 8 * min(round_, 12))

    def _scipy(self) -> None:
        from dl2c_runtime.strategies.scipy_reference import scipy_lbfgsb  # scipy is slow to import

        for round_ in itertools.count():
            problem = self._restarts(1, _SLACKS[round_ % len(_SLACKS)])
            scipy_lbfgsb(problem, self._starts(problem, round_))

    def _restarts(self, count: int, slack: float | Tensor) -> Problem:
        """Returns `count` copies of the problem, which aim `slack` inside each inequality."""
        if count not in self._problems:
            self._problems[count] = self._root.take(self._root.arange(1).expand(count))
        env = self._problems[count].space.env
        env[SLACK] = torch.zeros_like(env[SLACK]) + slack
        return self._problems[count]

    def _starts(self, problem: Problem, round_: int) -> Tensor:
        """Returns random points.

        In the first round, the elements that `init` sets keep their values.
        """
        space = problem.space
        if round_ % 5 >= 3:  # on faces too, and at every scale along an open side
            return sampling.scattered(problem, problem.noise())
        points = space.sample(problem.noise())
        if round_ or not any(variable.start for variable in space.variables):
            return points
        parts = space.values(points)
        for variable in space.variables:
            if variable.start:
                given = space.env[variable.start].expand_as(parts[variable.key])
                parts[variable.key] = parts[variable.key].where(given == -torch.inf, given)
        return space.project(joined([rows(part) for part in parts.values()]))

    def _watch(self, problem: Problem, points: Tensor, env: Env) -> None:
        """Notes an evaluation's closest point, and raises `_Finished` once the search is over."""
        margins, points = env[MARGIN].detach(), points.detach()
        self.evaluations += 1
        self.first = points[:1] if self.first is None else self.first
        largest, place = (margins + env[SLACK]).max(0)  # so that rounds compare fairly
        is_met = env["#satisfied"].any()
        if not is_free_to_read(largest):  # one copy waits for the device only once
            largest, place, is_met = torch.stack([widened(largest), place, is_met]).cpu()
        if self.closest is None or float(largest) > self._largest:
            self._largest, self.closest = float(largest), points[int(place), None]
        if is_met:  # the deepest first, which rounding is the least likely to undo
            candidates = env["#satisfied"].nonzero()[:, 0]
            for row in candidates[
                margins[candidates].argsort(descending=True, stable=True)[:4]
            ].tolist():
                if self._accepts(problem.space.values(points[row : row + 1])):
                    raise _Finished
        if self._progress:
            self._progress(self.evaluations)
        if time.perf_counter() > self._deadline:
            raise _Finished
        has_few = self._root.space.size <= FEW_DIMENSIONS
        if self.evaluations >= (_HEAD_START if has_few else 4 * _HEAD_START):
            self._give_turn(len(points))

    def _give_turn(self, points: int) -> bool:
        """Lets the proof work, and climbs from where it suggests. Returns whether it goes on."""
        if not self._may_prove:
            return False
        space, self._may_prove = self._root.space, False  # or the climb below would start a turn
        if not self._turns:
            likes = space.values(space.box.lower)
            self._turns = self._prover()(likes, space.size <= FEW_DIMENSIONS)
        starts = self._turns.take(points, self._deadline)
        self.is_proved = self._turns.is_proved
        if self.is_proved or time.perf_counter() > self._deadline:
            raise _Finished
        if starts and len(starts) == len(space.variables):
            tried = joined([rows(starts[x.key]) for x in space.variables])[: self._root.most_lanes]
            problem = self._root.take(self._root.arange(1).expand(len(tried)))
            steps = sign_steps(problem, problem.space.project(tried), descents.FIRST_RATE / 16)
            list(itertools.islice(steps, 3))
        self._may_prove = not self._turns.has_ended
        return self._may_prove


def _near(problem: Problem, centres: Tensor, others: Tensor, farthest: float) -> Tensor:
    share = farthest * problem.noise(len(others), 1) ** 3
    return problem.space.project(
        torch.lerp(centres.to(others.dtype), others, share.to(others.dtype))
    )


def _diversified(problem: Problem, points: Tensor) -> Tensor:
    """Pushes each point along its own random direction in the models' outputs.

    That leads off a plateau of the margin, and toward disjuncts other than the nearest.
    """
    pull, strides = None, 2 * descents.strides(problem, points)
    for _ in range(_DIVERSIFYING_STEPS):
        with torch.enable_grad():
            outputs = problem.outputs(leaf := points.detach().requires_grad_(), is_watched=True)
        if not outputs.requires_grad:
            break
        if pull is None:  # from all outputs alike to nearly one alone
            signed = 2 * problem.noise(*outputs.shape) - 1
            pull = signed.sign() * signed.abs() ** (
                outputs.shape[1] ** problem.noise(len(points), 1)
            )
        (slope,) = torch.autograd.grad(
            outputs, leaf, pull.to(outputs.dtype), materialize_grads=True
        )
        points = problem.space.project(points + slope.sign() * strides)
    return points
