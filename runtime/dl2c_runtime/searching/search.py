"""Finds, for each sample, the point that violates a searched `forall` the most."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.env import BATCH, CPU, Env, is_free_to_read
from dl2c_runtime.models.calls import first_weight
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.plan import Plan
from dl2c_runtime.searching import graphs, rounds
from dl2c_runtime.searching.pgd import Ascent, Options
from dl2c_runtime.searching.variable import Variable
from dl2c_runtime.signature import Signature

_REPLAY_SECONDS = 5e-4  # a replayed step is not timed, since that would wait for the device


class Search:
    def __init__(
        self,
        variables: Sequence[Variable],
        setup: Plan,
        margin: Plan,
        reads: Sequence[str],
        shared: Sequence[str] = (),
        open: str | None = None,
        is_divisible: bool = True,
    ) -> None:
        """`reads` are the values that each step needs, and `shared` those with no batch axis.

        `open` is false for the samples on which the formula holds at every point. A search that
        reads an opaque input cannot be divided among its samples.
        """
        self.variables, self.setup, self.margin = variables, setup, margin
        self.reads, self.shared, self.open, self.is_divisible = reads, shared, open, is_divisible
        self._replays = graphs.Replays()
        self._spent = 0.0

    def __call__(
        self, outer: Env, signature: Signature, options: Options, generator: torch.Generator | None
    ) -> None:
        """Adds each variable's worst point to `outer`, and whether its domain is inhabited."""
        options = options if self.is_divisible else rounds.for_whole_batch(options)

        def work(models: Any) -> None:
            full = outer.holding({key: detached(value) for key, value in outer.items()} | models)
            dtypes = [_precision(variable, full, signature) for variable in self.variables]
            full.dtype = dtypes[0]
            self.setup(full)
            env = self._for_steps(full, models, dtypes)
            ascent = Ascent(self.variables, self.margin, options)
            ascent.start(env, generator)

            if all(env[variable.key].numel() for variable in self.variables):
                self._ascend_where(full[self.open] if self.open else None, env, ascent, generator)
            for variable in self.variables:
                point = outer[variable.key] = env[variable.key] = env[variable.best_key]
                if variable.update:
                    env[variable.inhabited_key] = variable.domain(env, point).inhabited()
                outer[variable.inhabited_key] = env[variable.inhabited_key]

        isolated({name: outer[name] for name in signature.models}, outer.device, work)

    def _for_steps(self, full: Env, models: Any, dtypes: Sequence[torch.dtype]) -> Env:
        """Only what a step reads, with the domains that stay fixed worked out."""
        env = full.holding({key: value for key, value in full.items() if type(value) is int})
        env |= {key: full[key] for key in self.reads} | models
        env[BATCH] = full.batch
        for variable, dtype in zip(self.variables, dtypes, strict=True):
            shape = (env[BATCH], *variable.sample_shape(full))
            like = env[variable.key] = torch.empty(shape, dtype=dtype, device=env.device)
            if variable.anchor:
                env[variable.anchor] = full[variable.anchor]
            if not variable.update:
                variable.store_domain(env, variable.domain(full, like))
        return env

    def _ascend_where(
        self, wanted: Tensor | None, env: Env, ascent: Ascent, generator: torch.Generator | None
    ) -> None:
        """On a CPU the model is the cost, so samples that cannot be violated keep their start."""
        part, chosen = env.holding(env), None
        if wanted is not None and is_free_to_read(wanted) and not wanted.all():
            if not len(chosen := wanted.nonzero()[:, 0]):
                return
            part = rounds.subset(env, chosen, self.shared)
        options = ascent.options
        if (options.until_violated or options.adaptive) and self.is_divisible:
            self._settle(part, options, generator)
        else:
            for restart in range(options.restarts):
                if restart:
                    ascent.start(part, generator)
                self._climb(part, ascent)
        if chosen is None:
            env.update({key: part[key] for key in ascent.kept})
        else:
            rounds.merge(env, part, chosen, ascent.kept)

    def _settle(self, env: Env, options: Options, generator: torch.Generator | None) -> None:
        for index, (chosen, steps) in enumerate(rounds.rounds(env, options)):
            ascent = Ascent(self.variables, self.margin, replace(options, steps=steps))
            part = rounds.subset(env, chosen, self.shared)
            ascent.start(part, generator, at_anchors=not index)
            if not is_free_to_read(chosen):
                self._climb(part, ascent)
                rounds.merge(env, part, chosen, ascent.kept)
                continue
            for _ in range(steps):
                ascent.step(part)
                if len(left := rounds.unsettled(part)) < 0.9 * len(chosen):
                    rounds.merge(env, part, chosen, ascent.kept)
                    part, chosen = rounds.subset(part, left, self.shared), chosen[left]
                    if not len(left):
                        break
            else:
                ascent.finish(part)
                rounds.merge(env, part, chosen, ascent.kept)

    def _climb(self, env: Env, ascent: Ascent) -> None:
        began, steps = time.perf_counter(), ascent.options.steps
        own = env.holding(env)  # so that every restart has the same keys, and the same graph
        if replay := self._replay(own, ascent):
            replay(own, steps)
        else:
            for _ in range(steps):
                ascent.step(own)
        ascent.finish(own)
        env.update({key: own[key] for key in ascent.kept})
        self._spent += steps * _REPLAY_SECONDS if replay else time.perf_counter() - began

    def _replay(self, env: Env, ascent: Ascent) -> graphs.Replay | None:
        device, options = env.device, ascent.options
        if not (graphs.can_capture(device) and options.steps):
            return None
        return self._replays.find(ascent.step, env, (options.steps, options.step_size), device)


def search_device(env: Env, signature: Signature) -> torch.device:
    """Where the search runs if no typed input says."""
    weights = [first_weight(env[name]) for name in signature.models]
    return next((x.device for x in [*env.opaque, *weights] if isinstance(x, Tensor)), CPU)


def detached(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.clone() if value.is_inference() else value.detach()


def _precision(variable: Variable, env: Env, signature: Signature) -> torch.dtype:
    """That of an input of the same shape, or else of the models, or else of any input."""
    reals = [
        x
        for name in signature.inputs
        if isinstance(x := env[name], Tensor) and x.is_floating_point()
    ]
    alike = [x for x in reals if list(x.shape[1:]) == variable.sample_shape(env)]
    if alike:
        return alike[0].dtype
    weights = [first_weight(env[name]) for name in signature.models]
    return next((x.dtype for x in [*weights, *reals] if x is not None), torch.float32)
