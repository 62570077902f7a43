"""One call of a stage: its operands, and the choice between its kernels and its torch code."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dl2c_runtime.env import BATCH, CPU, FIXED_DTYPES, Env, widened
from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.constants import scalar
from dl2c_runtime.stages.kernel import Kernel, check_triton_runs, has_triton
from dl2c_runtime.stages.loops import Loops

if TYPE_CHECKING:
    from dl2c_runtime.stages.stage import Stage

# Torch code takes a batch in slices whose largest value has about this many elements.
_CPU_SLICE, _DEVICE_SLICE = 2**21, 2**26
_PLAIN = (Tensor, torch.nn.Parameter)
Gradients = list[Tensor | None]


class Run:
    __slots__ = (
        "backend",
        "batch",
        "device",
        "dtype",
        "footprint",
        "kernel",
        "operands",
        "sizes",
        "stage",
    )

    def __init__(self, stage: "Stage", env: Env) -> None:
        self.stage, self.backend, self.batch = stage, env.backend, env.batch
        operands = self.operands = [env[key] for key in stage.inputs]
        self.device = operands[0].device if operands else env.device
        dtypes = {x.dtype for x in operands if x.is_floating_point()}
        is_double = torch.float64 in (dtypes or _fallback_dtypes(stage, env))
        self.dtype = torch.float64 if is_double else torch.float32
        for key, kind in stage.params:
            value, dtype = env[key], FIXED_DTYPES.get(kind, self.dtype)
            if isinstance(value, Tensor):
                operands.append(value.to(self.device, dtype, non_blocking=value.is_cpu))
            else:
                operands.append(scalar(value, dtype, self.device))
        try:
            self.sizes = [self.batch if name == BATCH else env[name] for name in stage.sizes]
        except KeyError as name:
            raise ValueError(
                f"size {name} is needed before any binding or model gives it"
            ) from None
        self.footprint = max(stage.footprint(*self.sizes)) if stage.footprint else 0
        self.kernel = self._choose_kernel(is_uniform=not is_double or len(dtypes) <= 1)

    def wanted(self) -> list[bool]:
        return [self.operands[index].requires_grad for index in self.stage.differentiable]

    def wants_shared(self, wanted: Sequence[bool]) -> bool:
        slots = self.stage.shared_slots
        return bool(slots) and True in [wanted[slot] for slot in slots]

    def values(self) -> Sequence[Tensor]:
        stage = self.stage
        if self.kernel:
            return self.kernel(self, stage.no_seeds, [None] * len(stage.own_slots))[0]
        # A stage that only moves elements leaves its gradient to autograd.
        needs_graph = not stage.gradient and any(x.requires_grad for x in self.operands)
        return self._torch(stage.function, [], [], eager=needs_graph)

    def with_gradients(
        self, wanted: Sequence[bool], seeds: Sequence[Tensor] | None = None, eager: bool = False
    ) -> tuple[Sequence[Tensor], Gradients]:
        """Without `seeds`, the gradients are those of the sum of the first output."""
        stage = self.stage
        assert stage.gradient
        if eager or stage.is_loss != (seeds is None) or self.wants_shared(wanted):
            self.kernel = None
        if self.kernel:
            sources = [
                self.operands[stage.differentiable[slot]] if wanted[slot] else None
                for slot in stage.own_slots
            ]
            results, gradients = self.kernel(self, seeds or stage.no_seeds, sources)
            for slot in stage.shared_slots:
                gradients.insert(slot, None)
            return results, gradients
        if seeds is None:
            seeds = [torch.ones(self.batch, dtype=self.dtype, device=self.device)]
        results = self._torch(stage.gradient, seeds, wanted, eager)
        return results[: len(stage.outputs)], list(results[len(stage.outputs) :])

    def scaled(self, gradient: Tensor, factor: Tensor) -> Tensor:
        """In place if a kernel wrote the gradient, which then shares memory with nothing."""
        is_batched = torch._C._functorch.is_legacy_batchedtensor(factor)  # by is_grads_batched
        in_place = (
            self.kernel and not is_batched and not torch._C._are_functorch_transforms_active()
        )
        return gradient.mul_(factor) if in_place else gradient * factor

    def _choose_kernel(self, is_uniform: bool) -> Kernel | Loops | None:
        stage, backend = self.stage, self.backend
        kernel: Kernel | Loops | None = None
        if backend == "triton":
            check_triton_runs(self.device)
            kernel = stage.kernel
        elif backend == "simd":
            kernel = stage.loops if self.device == CPU else None
        elif backend == "auto" and self.device == CPU:
            kernel = stage.loops if stage.loops and tiers.loops_pay(stage.loops, self) else None
        elif backend == "auto" and self.device.type == "cuda":
            kernel = (
                stage.kernel if tiers.triton_pays(stage.eager_seconds) and has_triton() else None
            )
        if not (kernel and is_uniform and self.batch and self.operands) or _is_traced():
            return None
        for operand in self.operands:
            if type(operand) not in _PLAIN or not operand.numel() or operand.device != self.device:
                return None
        return kernel

    def _torch(
        self,
        function: tiers.TorchFunction,
        seeds: Sequence[Tensor],
        wanted: Sequence[bool],
        eager: bool,
    ) -> Any:
        stage, kind = self.stage, self.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self._torch(function, seeds, wanted, eager)
        run = function.compiled if self.backend == "compile" and not eager else function.timed
        fixed = [*self.sizes, *stage.tables.on(self.dtype, self.device)]
        budget = _CPU_SLICE if kind == "cpu" else _DEVICE_SLICE
        most = max(1, budget // self.footprint) if self.footprint else self.batch
        if self.batch <= most:
            return run(*map(widened, self.operands), *fixed, *seeds, *wanted)

        shared = [False] * len(stage.outputs) + [
            index in stage.shared for index in stage.differentiable
        ]
        totals: list[Any] = [None] * len(shared)
        for start in range(0, self.batch, most):
            rows = slice(start, start + most)
            operands = [
                widened(x if i in stage.shared else x[rows]) for i, x in enumerate(self.operands)
            ]
            parts = run(*operands, *fixed, *(x[rows] for x in seeds), *wanted)
            for index, part in enumerate(parts):
                if part is not None and shared[index]:
                    totals[index] = part + totals[index] if start else part
                elif part is not None:
                    if not start:
                        totals[index] = part.new_empty((self.batch, *part.shape[1:]))
                    totals[index][rows] = part
        return totals[: len(parts)]


def _is_traced() -> bool:
    """A tracer or a transform cannot see into a kernel."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _fallback_dtypes(stage: "Stage", env: Env) -> list[Any]:
    """With no real input, the precision is that of the search, or of a param given as a tensor."""
    return (
        [env.dtype] if env.dtype else [getattr(env[key], "dtype", None) for key, _ in stage.params]
    )
