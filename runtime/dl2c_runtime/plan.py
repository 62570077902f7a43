"""Lists the steps of a rule, such as model calls and stages, in the order that they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.env import Env
from dl2c_runtime.exported import Origin
from dl2c_runtime.models.calls import Call
from dl2c_runtime.stages.stage import Stage


@dataclass(frozen=True)
class Measure:
    """The step that sets `size` to the largest element under `key`. It waits for the device."""

    key: str
    size: str

    def __call__(self, env: Env) -> None:
        env[self.size] = int(env[self.key].max().clamp(min=0)) if env[self.key].numel() else 0


class Count:
    """The step that computes the semantic loss. It loads dl2c's counting code on its first call."""

    def __init__(self, rule: str, operands: Sequence[str], key: str, origin: Origin) -> None:
        self._rule, self.operands, self._key, self._origin = rule, operands, key, origin
        self._counter: Callable[[Env, list[Any]], Tensor] | None = None

    def __call__(self, env: Env) -> None:
        if not self._counter:
            self._counter = self._origin()(extension=("decoding.loss", self._rule))[self._rule]
        env[self._key] = self._counter(env, [env[key] for key in self.operands])


def _reads(step: Any) -> Sequence[str]:
    if isinstance(step, Stage):
        return step.inputs
    return step.arguments if isinstance(step, Call) else [step.key]


class Plan:
    """Runs its steps in order. Each one reads values from an `Env`, and adds its results to it."""

    def __init__(self, *steps: Callable[[Env], None]) -> None:
        self.steps = steps
        self.stages = [step for step in steps if isinstance(step, Stage)]
        self._spent: dict[object, list[str]] = {}  # the keys that nothing reads after a step

    def __call__(self, env: Env) -> None:
        for step in self.steps:
            step(env)
            if self._spent:
                for key in self._spent.get(step, ()):
                    del env[key]

    def free_early(self, later: Sequence["Plan"]) -> None:
        """Makes each call drop a stage's temporary results after the last stage that reads them.

        The `later` plans run on the env that this one leaves, so what they read is kept.
        """
        steps = [*self.steps, *(step for plan in later for step in plan.steps)]
        if not all(type(step) in (Stage, Call, Measure) for step in steps):
            return  # `_reads` does not know which keys the other kinds of step read
        last_readers = {key: step for step in steps for key in _reads(step)}
        for key in {key for stage in self.stages for key in stage.outputs if key[0] == "%"}:
            if (reader := last_readers.get(key)) in self.stages[:-1]:
                self._spent.setdefault(reader, []).append(key)

    def value_and_grad(self, env: Env, keys: Sequence[str]) -> list[Tensor]:
        """Runs a plan that ends in a loss. Returns the gradient of its sum for each key.

        Autograd sees only the models, and is asked for no gradient of a weight.
        """
        leaves = [env[key].detach().requires_grad_() for key in keys]
        env.update(zip(keys, leaves, strict=True))
        with torch.enable_grad():
            for step in self.steps[:-1]:
                step(env)
        pairs = self.stages[-1].value_and_grad(env)

        found: list[Tensor | None] = [None] * len(leaves)
        inner = [(operand, gradient) for operand, gradient in pairs if not operand.is_leaf]
        if inner and leaves:
            outputs, seeds = zip(*inner, strict=True)
            found = list(torch.autograd.grad(outputs, leaves, seeds, allow_unused=True))
        gradients = []
        for key, leaf, total in zip(keys, leaves, found, strict=True):
            for operand, gradient in pairs:
                if operand is leaf:
                    total = gradient if total is None else total + gradient
            env[key] = leaf.detach()
            gradients.append(
                torch.zeros_like(leaf) if total is None else total.to(leaf.dtype).contiguous()
            )
        return gradients
