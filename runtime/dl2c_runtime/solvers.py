"""Restarts a query's search until an answer passes its check or the time is up.

Every choice here follows from the seed and the values seen, never from the clock, so a seed
repeats a run.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from dl2c_runtime.lbfgs import lbfgs
from dl2c_runtime.problem import Problem

Stepper = Callable[[Problem, Tensor], Iterator[tuple[Tensor, Tensor]]]

# How far inside each inequality a round aims. A narrow window needs little, and many rivals more.
_SLACKS = (0.05, 0.5, 1e-3, 0.05, 0.0)
# A batch of restarts has about this many elements at most.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**14, 2**20
_MOST_RESTARTS = 256


def solve(problem: Problem) -> None:
    """L-BFGS, then sign steps from wherever it stalls; then more restarts, and more patience."""
    budget = _CPU_ELEMENTS if problem.lower.is_cpu else _DEVICE_ELEMENTS
    most = max(1, min(_MOST_RESTARTS, budget // max(1, problem.size)))
    for round_ in itertools.count():
        problem.resize(min(most, 4 ** min(round_, 4)), _SLACKS[round_ % len(_SLACKS)])
        x, patience = problem.start(as_given=round_ == 0), 4 + 4 * min(round_, 12)
        if round_ % 3 == 2 and problem.closest is not None:  # resample near the best point
            x = problem.project(
                torch.lerp(
                    problem.closest.expand_as(x), x, problem.noise(len(x), 1).to(x.dtype) ** 3
                )
            )
        for stepper in (lbfgs, sign_steps) if round_ % 2 == 0 else (sign_steps, lbfgs):
            x = _until_stalled(stepper(problem, x), patience)


def _until_stalled(steps: Iterator[tuple[Tensor, Tensor]], patience: int) -> Tensor:
    """Stops once no restart has come 10% closer for `patience` steps."""
    (x, marks), waited = next(steps), 0
    while waited < patience:
        x, value = next(steps)
        closer = value < marks - 0.1 * marks.abs()
        marks, waited = torch.where(closer, value, marks), 0 if closer.any() else waited + 1
    return x


def sign_steps(problem: Problem, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """They use the whole of a small box at once, and cross kinks at which L-BFGS stops."""
    value, gradient = problem.evaluate(x)
    best, least, drift = x, value, torch.zeros_like(gradient)
    reach = torch.where(
        problem.reach.isinf(), x.abs().mean(1, keepdim=True).clamp(min=0.1), problem.reach
    )
    rate = torch.full_like(value, 0.25)[:, None]
    while True:
        yield best, least
        size = gradient.abs().mean(1, keepdim=True).clamp_(min=1e-30)
        drift = torch.addcdiv(0.5 * drift, gradient, size)
        x = problem.project(x - drift.sign() * reach * rate)
        last, (value, gradient) = value, problem.evaluate(x)
        rate = torch.where((value < last)[:, None], (rate * 1.1).clamp(max=1), rate * 0.6)
        best, least = torch.where((value < least)[:, None], x, best), torch.minimum(value, least)


def solve_with_scipy(problem: Problem) -> None:
    """scipy's L-BFGS-B, one restart at a time."""
    try:
        from scipy.optimize import Bounds, minimize
    except ImportError:
        raise ImportError('solver="scipy" needs scipy: pip install scipy') from None

    def as_array(tensor: Tensor) -> np.ndarray:
        return tensor[0].double().cpu().numpy()

    def evaluate(array: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = problem.evaluate(
            problem.project(torch.tensor(array[None]).to(problem.lower))
        )
        return value.item(), as_array(gradient)

    for round_ in itertools.count():
        problem.resize(1, _SLACKS[round_ % len(_SLACKS)])
        start, box = (
            as_array(problem.start(round_ == 0)),
            Bounds(as_array(problem.lower), as_array(problem.upper)),
        )
        evaluate(start)  # scipy does not evaluate at all if every element is pinned
        minimize(evaluate, start, jac=True, method="L-BFGS-B", bounds=box)


SOLVERS = {"lbfgsb": solve, "scipy": solve_with_scipy}
