"""Projected gradient ascent on a margin, for every sample at once.

A step reads and returns nothing but tensors, and never waits for the device, so it can be
replayed as a CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.domain import Domain
from dl2c_runtime.env import Env, is_free_to_read, per_sample, rows
from dl2c_runtime.plan import Plan
from dl2c_runtime.variable import Variable

FIRST_STEP, LAST_STEP = 2.0, 0.05  # as shares of half the domain's width
MOMENTUM = 0.5
_GOLDEN = 0.6180339887

SCORE, RATE, STRIDE = "#score", "#rate", "#stride"


@dataclass(frozen=True)
class Options:
    steps: int = 10
    restarts: int = 1
    seed: int | None = None
    step_size: float | None = None


class Ascent:
    """The state of the ascent lives in the env, under keys that start with a variable's own."""

    def __init__(self, variables: Sequence[Variable], margin: Plan, options: Options) -> None:
        self.variables, self.margin, self.options = variables, margin, options
        self._decay = (LAST_STEP / FIRST_STEP) ** (1 / max(1, options.steps - 1))

    def start(self, env: Env, generator: torch.Generator | None) -> None:
        """Moves each variable to a random point, and keeps the best points so far."""
        for variable in self.variables:
            key, like = variable.key, env[variable.key]
            wide = torch.promote_types(like.dtype, torch.float32)
            noise = torch.rand(like.shape, generator=generator, dtype=wide, device=like.device)
            env[f"{key}.noise"] = noise
            env[key] = self._domain(env, variable).sample(noise)
            env[f"{key}.drift"] = torch.zeros_like(like)
            env.setdefault(f"{key}.best", env[key])
        ones = noise.new_ones(len(noise), dtype=torch.float32)
        env.setdefault(SCORE, ones * -torch.inf)
        env["#last"] = ones * -torch.inf
        env[RATE], env[STRIDE] = ones * FIRST_STEP, ones / 4

    def step(self, env: Env) -> None:
        gradients = self.margin.value_and_grad(env, [variable.key for variable in self.variables])
        self._keep_best(env)
        margin = env["#margin"]
        env[STRIDE] = env[STRIDE] * torch.where(margin > env["#last"], 2.0, 0.4)
        env["#last"] = margin
        # With no slope to follow, a sample tries another point.
        stuck = torch.stack([~(rows(x).abs().amax(1) > 0) for x in gradients]).all(0)
        jump = not is_free_to_read(stuck) or bool(stuck.any())
        for variable, gradient in zip(self.variables, gradients, strict=True):
            key, domain = variable.key, self._domain(env, variable)
            point = env[key]
            drift = torch.add(
                domain.direction(point, gradient), env[f"{key}.drift"], alpha=MOMENTUM
            )
            env[f"{key}.drift"] = drift
            moved = domain.project(
                torch.addcmul(point, drift, self._step_size(env, variable, domain))
            )
            if jump:
                noise = env[f"{key}.noise"] = _next_noise(env[f"{key}.noise"])
                moved = torch.where(per_sample(stuck, moved), domain.sample(noise), moved)
            env[key] = moved
        env[RATE] = env[RATE] * self._decay

    def finish(self, env: Env) -> None:
        self.margin(env)
        self._keep_best(env)

    def _keep_best(self, env: Env) -> None:
        margin = env["#margin"]
        better = margin > env[SCORE]
        env[SCORE] = torch.where(better, margin, env[SCORE])
        for variable in self.variables:
            point, best = env[variable.key], f"{variable.key}.best"
            env[best] = torch.where(per_sample(better, point), point, env[best])

    def _domain(self, env: Env, variable: Variable) -> Domain:
        key = variable.key
        if variable.update:
            domain = variable.domain(env, env[key])
            env[variable.inhabited_key] = domain.inhabited()
            return domain
        lower, upper, centre, radius = (env.get(f"{key}.{part}") for part in Domain._fields[:4])
        return Domain(lower, upper, centre, radius, variable.norm)  # type: ignore[arg-type]

    def _step_size(self, env: Env, variable: Variable, domain: Domain) -> Tensor:
        point = env[variable.key]
        if self.options.step_size is not None:
            return point.new_full((), self.options.step_size)
        reach = domain.reach() if variable.update else env[f"{variable.key}.reach"]
        size = reach * per_sample(env[RATE], point)
        if not env.get(f"{variable.key}.bounded"):
            # An open side has no scale, so the step grows while it helps and shrinks when not.
            size = torch.where(reach.isinf(), per_sample(env[STRIDE].clamp(max=1e30), point), size)
        return size.to(point.dtype)


def _next_noise(noise: Tensor) -> Tensor:
    """Fresh-looking noise with no call to a generator. A scalar sweeps [0, 1) evenly."""
    flat = rows(noise)
    strides = torch.arange(1, flat.shape[1] + 1, device=noise.device).mul(2).sub(1).sqrt()
    return (flat + strides * _GOLDEN).frac_().view_as(noise)
