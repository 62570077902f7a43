"""One call of a stage: its operands, and its results from a kernel or from torch code."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import BATCH, CPU, FIXED_DTYPES, Env, per_sample
from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.agreement import disagreement
from dl2c_runtime.stages.constants import is_capturing, scalar, shared_scalar
from dl2c_runtime.stages.loops import Launch, is_all_ones
from dl2c_runtime.stages.stage_parts import Gradients, StageParts


class Run:
    """Gathers a stage's operands for one call, and chooses the code that runs it."""

    __slots__ = (
        "backend",
        "batch",
        "device",
        "dtype",
        "footprint",
        "is_transformed",
        "kernel",
        "launch",
        "operands",
        "sizes",
        "stage",
    )

    def __init__(self, stage: StageParts, env: Env) -> None:
        self.stage, self.backend, self.batch = stage, env.backend, env.batch
        operands = self.operands = [env[key] for key in stage.inputs]
        device = operands[0].device if operands else env.device
        self.device = CPU if device == CPU else device  # `are_plain` is quicker with this object
        dtypes = {x.dtype for x in operands if x.is_floating_point()}
        is_double = torch.float64 in (dtypes or _fallback_dtypes(stage, env))
        self.dtype = torch.float64 if is_double else torch.float32
        is_observed = torch_internals.is_observed()
        self.is_transformed = is_observed and torch_internals.is_transformed()
        self.launch: Launch | None = None  # of the CPU kernel, once that has run
        if stage.params:
            operands += self.params(env, is_observed)
        self.sizes: list[int] = []
        self.footprint = stage.fixed_footprint
        if stage.sizes:
            self._measure(env)
        self.kernel, stage.tier = tiers.choose(
            stage, self, is_observed, is_double and len(dtypes) > 1
        )

    def params(self, env: Env, is_observed: bool) -> list[Tensor]:
        """Returns the stage's params as tensors, on the device and in the precision of the run."""
        tensors, device = [], self.device
        make = scalar if is_observed or device != CPU else shared_scalar
        for key, kind in self.stage.params:
            value, dtype = env[key], FIXED_DTYPES.get(kind, self.dtype)
            if not isinstance(value, Tensor):
                value = make(value, dtype, device)
            elif value.dtype is not dtype or value.device != device:
                value = value.to(device, dtype, non_blocking=value.is_cpu)
            tensors.append(value)
        return tensors

    def _measure(self, env: Env) -> None:
        try:
            self.sizes = [self.batch if name == BATCH else env[name] for name in self.stage.sizes]
        except KeyError as name:
            raise ValueError(
                f"size {name} is needed before any binding or model gives it"
            ) from None
        if self.stage.footprint:
            self.footprint = max(self.stage.footprint(*self.sizes))

    def on(self, operands: Sequence[Tensor]) -> "Run":
        """Returns the same call as torch code, with other operands."""
        twin = copy.copy(self)
        twin.operands, twin.kernel = list(operands), None
        twin.launch = None
        return twin

    def wanted(self) -> list[bool]:
        """Returns, for each differentiable operand, whether it requires a gradient."""
        return [self.operands[index].requires_grad for index in self.stage.differentiable]

    def wants_shared(self, wanted: Sequence[bool]) -> bool:
        """Whether a gradient is wanted for an operand with no batch axis, which no kernel gives."""
        return any(wanted[slot] for slot in self.stage.shared_slots)

    def values(self) -> Sequence[Tensor]:
        """Returns the stage's outputs, without their gradients."""
        stage = self.stage
        if self.kernel:
            return self._launch([False] * len(stage.differentiable), None)[0]
        # A stage that only moves elements leaves its gradient to autograd.
        uses_autograd = not stage.gradient and torch.is_grad_enabled()
        needs_graph = uses_autograd and any(x.requires_grad for x in self.operands)
        return stage.function(self, [], [], needs_graph or self.is_transformed)

    def with_gradients(
        self, wanted: Sequence[bool], seeds: Sequence[Tensor] | None = None, eager: bool = False
    ) -> tuple[Sequence[Tensor], Gradients]:
        """Returns the outputs and the wanted gradients.

        Without `seeds`, the gradients are those of the sum of the first output.
        """
        stage = self.stage
        assert stage.gradient
        if self.kernel:
            is_shared = stage.shared_slots and self.wants_shared(wanted)
            if eager or stage.is_loss != (seeds is None) or is_shared:
                self.kernel, stage.tier = None, tiers.NOT_IN_KERNEL
            elif seeds and (
                torch_internals.is_observed() or not torch_internals.are_plain(seeds, self.device)
            ):
                self.kernel, stage.tier = None, tiers.NOT_PLAIN
            else:
                return self._launch(wanted, seeds)
        if seeds is None:
            seeds = [torch.ones(self.batch, dtype=self.dtype, device=self.device)]
        results = stage.gradient(self, seeds, wanted, eager or self.is_transformed)
        return results[: len(stage.outputs)], list(results[len(stage.outputs) :])

    def for_each_operand(self, found: Gradients) -> Gradients:
        """Returns a gradient for each operand, with None for those that are not differentiable."""
        stage = self.stage
        if len(found) == (count := len(stage.inputs) + len(stage.params)):
            return found
        gradients: Gradients = [None] * count
        for slot, index in enumerate(stage.differentiable):
            gradients[index] = found[slot]
        return gradients

    def scaled(self, gradients: Gradients, seed: Tensor) -> Gradients:
        """Multiplies each sample's gradients by its seed.

        That is done in place if a kernel wrote them, since they then share memory with nothing.
        """
        if not (self.kernel and torch_internals.are_plain((seed,), self.device)):
            return [x if x is None else x * per_sample(seed, x) for x in gradients]
        if self.launch and is_all_ones(seed):
            return gradients
        return [x if x is None else x.mul_(per_sample(seed, x)) for x in gradients]

    def _launch(
        self, wanted: Sequence[bool], seeds: Sequence[Tensor] | None, is_on_trial: bool = False
    ) -> tuple[Sequence[Tensor], Gradients]:
        stage, kernel = self.stage, self.kernel
        assert kernel
        variant = kernel.variant(self, wanted)
        if variant not in kernel.path.trusted and not is_on_trial:
            return self._first_launch(variant, wanted, seeds)
        sources = [
            self.operands[stage.differentiable[slot]] if wanted[slot] else None
            for slot in stage.own_slots
        ]
        results, gradients = kernel(self, variant, seeds or stage.no_seeds, sources)
        return results, stage.with_shared_slots(gradients)

    def _first_launch(
        self, variant: Any, wanted: Sequence[bool], seeds: Sequence[Tensor] | None
    ) -> tuple[Sequence[Tensor], Gradients]:
        """Builds this variant of the kernel, and compares it with the torch code."""
        stage, kernel, count = self.stage, self.kernel, len(self.stage.outputs)
        assert kernel

        def in_kernel() -> list[Any]:
            results, gradients = self._launch(wanted, seeds, is_on_trial=True)
            return [*results, *gradients]

        def in_torch(tensors: Sequence[Tensor], is_double: bool = False) -> list[Any]:
            twin = self.on(tensors[: len(self.operands)])
            twin.dtype = torch.float64 if is_double else self.dtype
            if not any(wanted):
                return [*twin.values(), *[None] * len(wanted)]
            results, gradients = twin.with_gradients(wanted, tensors[len(self.operands) :] or None)
            return [*results, *gradients]

        given = [x.detach() for x in (*self.operands, *(seeds or ()))]
        keys = [*stage.inputs, *(key for key, _ in stage.params)]
        names = [*stage.outputs, *(f"the gradient of {keys[i]}" for i in stage.differentiable)]
        if is_capturing(self.device):
            found, self.kernel, stage.tier = in_torch(given), None, tiers.UNCHECKED
            return found[:count], found[count:]
        found = kernel.path.attempt(
            variant,
            in_kernel,
            lambda: in_torch(given),
            required=self.backend != "auto",
            compare=lambda fast, plain: disagreement(names, fast, plain, given, in_torch),
        )
        if variant not in kernel.path.trusted:
            reason = kernel.path.failure or "there was no memory to check the kernel"
            self.kernel, self.launch, stage.tier = None, None, tiers.Tier("torch", reason)
        return found[:count], found[count:]


def _fallback_dtypes(stage: StageParts, env: Env) -> list[Any]:
    """Returns the types that set the precision of a stage with no real input.

    They are that of the search, or else those of the params that were given as tensors.
    """
    return (
        [env.dtype] if env.dtype else [getattr(env[key], "dtype", None) for key, _ in stage.params]
    )
