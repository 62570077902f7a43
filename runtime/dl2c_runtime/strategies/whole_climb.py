"""Runs all the steps of an ascent on a small dense network as one CPU kernel.

A block of samples stays in the cache while it goes through the network, the margin, the network's
backward pass and the step, again and again. No Python and no autograd runs in between.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c_runtime.env import rows
from dl2c_runtime.fast_path import FastPath
from dl2c_runtime.models.calls import Call
from dl2c_runtime.network.bfloat16_rewrite import has_instructions
from dl2c_runtime.network.runners import DenseNetwork, is_close
from dl2c_runtime.searching.problem import MARGIN, Problem
from dl2c_runtime.searching.search import SOFTNESS
from dl2c_runtime.stages import loops
from dl2c_runtime.stages.agreement import disagreement
from dl2c_runtime.stages.run import Run
from dl2c_runtime.stages.stage import Stage
from dl2c_runtime.strategies import steering
from dl2c_runtime.strategies.fused_step import FusedStep

PATH = FastPath("dl2c's CPU kernel for a search on a dense network")
_PRODUCTS_IN_AN_ELEMENT = 32  # that take as long as one element of a stage's kernel
_LARGE_MATRIX = 2**15  # elements, from which bfloat16 wins back the conversion
# The errors that the kernel may have, as shares of the outputs, of the margins and of the slopes.
_EXACT, _ROUGH = (1e-4, 1e-3, 0.01), (0.01, 0.01, 0.03)

Given = tuple[Tensor, Tensor, steering.State]  # the starts, their noise, and the state as numbers


class Climbed(NamedTuple):
    best: Tensor
    score: Tensor  # the margin of each best point
    votes: Tensor  # at the start: 1 where the slope was flat, -1 where not, 0 for a fixed margin
    points: Tensor  # the last ones
    outputs: Tensor  # of the network, at the last points
    gradient: Tensor  # at the points before the last


@lru_cache(64)
def _numbers(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _large_matrices(network: DenseNetwork) -> dict[int, Tensor]:
    """Returns the matrices that gain from bfloat16, by the number of the vector that each gives."""
    layers = dict(enumerate(network.form.layers, 1))
    numbers = [index for index, layer in layers.items() if layer.kind == "weight"]
    weights = dict(zip(numbers, network.weights, strict=True))
    found = {
        index: weights[operands[1]].view(size, -1)
        for index, (kind, size, operands) in layers.items()
        if kind == "product" and layers[operands[1]].size >= _LARGE_MATRIX
    }
    return found if found and has_instructions() else {}


class WholeClimb(NamedTuple):
    """The kernel for all the steps of one problem's ascent, with its operands."""

    problem: Problem
    step: FusedStep
    network: DenseNetwork
    program: Any
    operands: list[Tensor]  # the matrices in bfloat16, then the margin's own
    sizes: list[int]

    @classmethod
    def of(
        cls, problem: Problem, step: FusedStep, points: Tensor, may_be_rough: bool
    ) -> "WholeClimb | None":
        """Returns the kernel, or None unless the one variable goes to one dense network."""
        space, state = problem.space, problem.state
        has_own_slopes = state.slopes in ("untested", "own") and not problem.is_smoothed
        is_plain = step.launcher == "step_loops" and points.dtype is torch.float32
        if not (has_own_slopes and is_plain) or problem.estimator or state.watch:
            return None
        call, stage = state.margin.steps[0], state.margin.steps[-1]
        if len(state.margin.steps) != 2 or not (
            isinstance(call, Call) and isinstance(stage, Stage)
        ):
            return None
        keys = [variable.key for variable in space.variables]
        if len(keys) != 1 or [*call.arguments] != keys or call.lead or len(call.outputs) != 1:
            return None
        if (
            not stage.loops
            or space.env.model_dtypes
            or (PATH.failure and space.env.backend == "auto")
        ):
            return None
        env, output = space.placed(points), call.outputs[0]
        network = state.networks.dense(call, env[call.model], env[keys[0]])
        if not network or output.key not in stage.inputs:
            return None
        # A stand-in for the outputs gives the sizes, and its values must not be checked.
        env.runner, stand_in = state.networks.fastest, points.new_empty(1, *network.form.shape)
        stand_in = stand_in.expand(problem.lanes, *network.form.shape)
        env[output.key] = call.checked(env, replace(output, normalised=False), stand_in)
        run = Run(stage, env)
        if not isinstance(run.kernel, loops.Loops) or run.dtype is not torch.float32:
            return None

        from dl2c_runtime.strategies import climb_loops, product_loops  # llvmlite is slow to import

        inner = {keys[0]: "point", output.key: "outputs", SOFTNESS: "softness"}
        roles = [*map(inner.get, stage.inputs), *[None] * len(stage.params)]
        operands = [x for x, role in zip(run.operands, roles, strict=True) if not role]
        operands += run.kernel.constants.on(run.dtype, run.device)
        if any(x.dtype in (torch.float16, torch.bfloat16) for x in operands):
            return None
        sizes = run.sizes[: stage.kernel_sizes]
        sloped = tuple(roles[stage.differentiable[slot]] for slot in stage.own_slots)
        roles += [None] * len(run.kernel.tables)
        margin = climb_loops.MarginKernel(
            run.kernel.source.__code__, tuple(roles), sloped, len(sizes)
        )
        is_rough = may_be_rough and env.backend == "auto"
        large = _large_matrices(network) if is_rough else {}
        paired = [x for matrix in large.values() for x in product_loops.paired_matrices(matrix)]
        program = climb_loops.Blueprint(
            margin, network.form.layers, tuple(large), space.size, step.norm
        )
        operands = paired + [x.contiguous() for x in operands]
        return cls(problem, step, network, program, operands, sizes)

    def __call__(
        self, points: Tensor, noise: Tensor, state: steering.State, steps: int, enough: float
    ) -> Climbed:
        step, lanes, new = self.step, len(points), points.new_empty
        layers, size = self.network.form.layers, points.shape
        found = Climbed(
            new(size), new(lanes), new(lanes), new(size), new(lanes, layers[-1].size), new(size)
        )
        own = points.contiguous(), noise, step.lower, step.upper, _numbers(*state, enough)
        region = step.settings, step.centre, step.ball
        tensors = *found, *own, *region, *self.network.weights, *self.operands
        work = steps * sum(layer.size for layer in layers) // _PRODUCTS_IN_AN_ELEMENT
        loops.launch(self.program.built(), tensors, [steps, *self.sizes], lanes, work)
        return found

    def is_trusted(self, given: Given, moved: Callable[[Tensor, Tensor], Tensor]) -> bool:
        """Whether the kernel may run.

        The first call compares one of its steps with the model, and with `moved`, which takes the
        same step in torch code.
        """
        key, checks = (self.program, self.network.size_class), self.network.checks
        if key not in checks:
            space, plain = self.problem.space, self.problem.space.env.backend
            space.env[SOFTNESS], space.env.backend = (
                torch.full_like(given[0][:, 0], given[2].softness),
                "torch",
            )
            try:
                found = self(*given, 1, math.inf)
                checks[key] = self._is_the_model(given[0], found)
                fault = checks[key] and self._fault_in_step(found, moved)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                fault = f"{type(error).__name__}: {error}"
            finally:
                space.env.backend = plain
            if fault:
                checks.pop(key, None)
                PATH.give_up(f"failed its check, with {fault}", required=plain != "auto")
        return checks.get(key, False)

    def _is_the_model(self, starts: Tensor, found: Climbed) -> bool:
        """Whether the kernel agrees with the model on the whole batch.

        The recording had few samples, and a model may treat a large batch in another way.
        """
        problem = self.problem
        try:
            first, gradient = problem.differentiated(problem.state.margin, starts)
            last = problem.evaluated(found.points)
        except Exception:  # it may refuse gradients; any other fault recurs
            return False
        score = torch.maximum(first[MARGIN], last[MARGIN])
        outputs = rows(last[problem.calls[0].outputs[0].key])
        # Rounding may put a few samples on the other side of a kink or a tie.
        in_outputs, in_margins, in_slopes = _ROUGH if self.program.narrowed else _EXACT
        slack = in_margins * (score.abs() + outputs.abs().amax(1))
        differs = (found.gradient - gradient).norm(dim=1) > in_slopes * gradient.norm(dim=1)
        differs |= (found.score - score).abs() > slack
        return is_close(found.outputs, outputs, in_outputs) and bool(differs.float().mean() <= 0.25)

    def _fault_in_step(
        self, found: Climbed, moved: Callable[[Tensor, Tensor], Tensor]
    ) -> str | None:
        is_sloped = found.gradient.abs().sum(1, keepdim=True) > 0  # the others start over at random

        def results(points: Tensor) -> list[Tensor]:
            return [self.problem.space.beside_bounds(points.where(is_sloped, 0))]

        def in_torch(slopes: list[Tensor], _: bool = False) -> list[Tensor]:
            return results(moved(found.score, slopes[0].float()))

        slopes = [found.gradient]
        return disagreement(
            ["the next point"], results(found.points), in_torch(slopes), slopes, in_torch
        )
