"""Runs scipy's L-BFGS-B on one lane, as the reference for dl2c's own."""

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.strategies.descents import UnitProblem


def scipy_lbfgsb(problem: Problem, start: Tensor) -> None:
    unit = UnitProblem(problem, start)

    def evaluate(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = unit.evaluate(torch.tensor(offsets[None]).to(unit.lower))
        return value.item(), _as_array(gradient)

    bounds = optimize.Bounds(_as_array(unit.lower), _as_array(unit.upper))
    optimize.minimize(
        evaluate, np.zeros_like(bounds.lb), jac=True, method="L-BFGS-B", bounds=bounds
    )


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor[0].cpu().double().numpy()
