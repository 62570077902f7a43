"""Projected gradient ascent on a margin, for every sample at once.

A step reads and writes nothing but tensors, and on a device it never waits for one, so it can be
replayed as a CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from dl2c_runtime.env import Env, is_free_to_read, per_sample, rows
from dl2c_runtime.plan import Plan
from dl2c_runtime.searching import box_step, steering
from dl2c_runtime.searching.domain import Domain
from dl2c_runtime.searching.variable import Variable
from dl2c_runtime.stages.loops import has_llvm

_FIRST_STRIDE = 0.25  # the step where a side is open, so that there is no width
# Conjuncts within about this share of the worst one's margin pull too, until the last step.
_SOFTNESS = 0.3

MARGIN, SCORE, SOFTNESS = "#margin", "#score", "#softness"
_LAST, _RATE, _STRIDE, _LEFT, _BOUNDED = "#last", "#rate", "#stride", "#left", "#bounded"
_STATE = steering.State(SCORE, _LAST, _RATE, _LEFT, SOFTNESS)


@dataclass(frozen=True)
class Options:
    steps: int = 10
    restarts: int = 1
    seed: int | None = None
    step_size: float | None = None
    until_violated: bool = False  # a sample's search ends at its first counterexample
    adaptive: bool = False  # so too, and what each restart finds sets the next one's size


class Ascent:
    """Its state lives in the env. Every tensor of that state has a batch axis."""

    def __init__(self, variables: Sequence[Variable], margin: Plan, options: Options) -> None:
        self.variables, self.margin, self.options = variables, margin, options
        self._keys = [variable.key for variable in variables]
        self.kept = [SCORE, *(variable.best_key for variable in variables)]  # across restarts
        self._after_gain = max(steering.AFTER_GAIN, 0.01 ** (1 / max(1, options.steps)))
        self._is_chained = any(variable.update for variable in variables)
        self._all_bounded = False  # known only where asking is free
        self._is_fused = False

    def start(self, env: Env, generator: torch.Generator | None, at_anchors: bool = False) -> None:
        """Moves each variable to a random point, and keeps the best points so far."""
        bounded = []
        for variable in self.variables:
            key, like = variable.key, env[variable.key]
            wide = torch.promote_types(like.dtype, torch.float32)
            noise = torch.rand(like.shape, generator=generator, dtype=wide, device=like.device)
            domain, reach = self._domain(env, variable)
            env[key], env[f"{key}.noise"] = domain.sample(noise), noise
            if variable.anchor and like.numel():
                # Uniform points are all about as noisy, and a model can learn to go flat on them.
                spread = 0 if at_anchors else per_sample(_spread(noise), noise).to(like.dtype)
                nearer = torch.lerp(env[variable.anchor].to(like.dtype), env[key], spread)
                env[key] = domain.project(torch.where(nearer.isfinite(), nearer, env[key]))
            if variable.best_key not in env:
                env[variable.best_key] = env[key].clone(memory_format=torch.contiguous_format)
            bounded.append(rows(reach).sum(1) != torch.inf)
        env[_BOUNDED] = torch.stack(bounded).all(0)
        self._all_bounded = is_free_to_read(noise) and bool(env[_BOUNDED].all())
        is_one_box = len(self.variables) == 1 and not (variable.update or variable.centre)
        is_native = env.backend in ("auto", "simd") and like.dtype is noise.dtype and has_llvm()
        self._is_fused = self._all_bounded and is_one_box and is_native and len(like) >= 4

        def each(value: float) -> Tensor:
            return noise.new_full((len(noise),), value)

        env.setdefault(SCORE, each(-torch.inf))
        env[_LAST], env[_LEFT] = each(-torch.inf), each(self.options.steps)
        env[_RATE], env[_STRIDE] = each(steering.FIRST_RATE), each(_FIRST_STRIDE)
        env[SOFTNESS] = each(_SOFTNESS if self.options.steps > 1 else 0)

    def step(self, env: Env) -> None:
        gradients = self.margin.value_and_grad(env, self._keys)
        if self._is_fused and env[MARGIN].dtype is gradients[0].dtype:
            (key,), (domain, _) = self._keys, self.variables[0].stored_domain(env)
            read = gradients[0], domain.lower, domain.upper, env[MARGIN]
            updated = [env[name] for name in (self.kept[1], f"{key}.noise", *_STATE)]
            env[key] = box_step.step(
                env[key], read, updated, self._after_gain, self.options.step_size
            )
        else:
            self._move(env, gradients)

    def _move(self, env: Env, gradients: Sequence[Tensor]) -> None:
        margin, state = env[MARGIN], steering.State(*(env[name] for name in _STATE))
        self._keep_best(env)
        slopes = [rows(gradient).abs().sum(1) for gradient in gradients]
        # A variable that acts only through another's domain has no slope, and must be sampled.
        flat = ~(reduce(torch.minimum if self._is_chained else torch.add, slopes) > 0)
        slow = steering.is_slow(torch, state, margin)
        again = flat | (slow if self._all_bounded else slow & env[_BOUNDED])
        jumps = not is_free_to_read(again) or bool(again.any())
        if not self._all_bounded:
            gain, pace = margin - state.last, self._pace(env, gradients)
            env[_STRIDE] = _next_stride(env[_STRIDE], margin, gain, pace)

        for variable, gradient in zip(self.variables, gradients, strict=True):
            key, (domain, reach) = variable.key, self._domain(env, variable)
            direction, size = domain.direction(env[key], gradient), self._step_size(env, reach)
            moved = torch.addcmul(env[key], direction, size).to(gradient.dtype)
            if jumps:
                noise = env[f"{key}.noise"] = _next_noise(env[f"{key}.noise"])
                elsewhere = domain.far_from(env[key], noise, per_sample(flat, noise))
                moved = torch.where(per_sample(again, moved), elsewhere, moved)
            env[key] = domain.project(moved)
        env.update(
            zip(
                _STATE,
                steering.advanced(torch, state, margin, again, self._after_gain),
                strict=True,
            )
        )

    def finish(self, env: Env) -> None:
        self.margin(env)
        self._keep_best(env)
        env[SCORE] = torch.maximum(env[MARGIN], env[SCORE])

    def _keep_best(self, env: Env) -> None:
        better = env[MARGIN] >= env[SCORE]  # a large constant in a margin can hide a gain
        for key, best in zip(self._keys, self.kept[1:], strict=True):
            env[best] = torch.where(per_sample(better, env[key]), env[key], env[best])

    def _domain(self, env: Env, variable: Variable) -> tuple[Domain, Tensor]:
        if not variable.update:
            return variable.stored_domain(env)
        domain = variable.domain(env, env[variable.key])
        env[variable.inhabited_key] = domain.inhabited()
        return domain, domain.reach()

    def _pace(self, env: Env, gradients: Sequence[Tensor]) -> Tensor:
        """The margin that a step of size 1 would gain, were it linear."""
        slopes = [
            rows(self._domain(env, variable)[0].unblocked(env[variable.key], gradient)).abs().sum(1)
            for variable, gradient in zip(self.variables, gradients, strict=True)
        ]
        return reduce(torch.add, slopes)

    def _step_size(self, env: Env, reach: Tensor) -> Tensor:
        if self.options.step_size is not None:
            return reach.new_full((), self.options.step_size)
        size = reach * per_sample(env[_RATE], reach)
        if self._all_bounded:
            return size
        return torch.where(reach.isinf(), per_sample(env[_STRIDE], reach), size)


def _next_stride(stride: Tensor, margin: Tensor, gain: Tensor, pace: Tensor) -> Tensor:
    """While steps help, it aims just past the boundary, and doubles once it is there."""
    aimed = (-1.05 * margin / pace).nan_to_num_(1.0).clamp_(stride / 1000, stride * 1000)
    helped = torch.where((margin < 0) & (gain > 0), aimed, 2 * stride)
    return torch.where(gain >= 0, helped, 0.4 * stride).clamp_(1e-30, 1e30)


def _spread(noise: Tensor) -> Tensor:
    return (rows(noise)[:, 0] * 64).frac_()


def _next_noise(noise: Tensor) -> Tensor:
    """New noise with no call to a generator. Each element sweeps [0, 1) evenly."""
    flat = rows(noise)
    strides = torch.arange(1, 2 * flat.shape[1], 2, device=noise.device).sqrt()
    return torch.add(flat, strides, alpha=steering.GOLDEN).frac_().view_as(noise)
