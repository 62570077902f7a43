"""A stage: all the arithmetic between two model calls, as one differentiable operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import tiers
from dl2c_runtime.constants import Tables, scalar
from dl2c_runtime.env import (
    BACKEND,
    BATCH,
    CPU,
    DEVICE,
    DTYPE,
    FIXED_DTYPES,
    Env,
    batch_size,
    per_sample,
    widened,
)
from dl2c_runtime.kernel import Kernel, has_triton, is_interpreted

# Torch code takes a batch in slices whose largest value has about this many elements.
_CPU_SLICE, _DEVICE_SLICE = 2**21, 2**26
Gradients = list[Tensor | None]


class Stage:
    """Its operands are its inputs, then its params. `differentiable` and `shared` index them.

    A shared operand has no batch axis. `footprint` gives the sizes of a sample's largest values.
    """

    def __init__(
        self,
        function: Callable[..., tuple[Tensor, ...]],
        *,
        outputs: Sequence[str],
        gradient: Callable[..., tuple[Tensor | None, ...]] | None = None,
        kernel: Kernel | None = None,
        inputs: Sequence[str] = (),
        params: Sequence[tuple[str, str]] = (),
        sizes: Sequence[str] = (),
        tables: Sequence[Tensor] = (),
        differentiable: Sequence[int] = (),
        shared: Sequence[int] = (),
        footprint: Callable[..., list[int]] | None = None,
        is_loss: bool = False,
    ) -> None:
        self.function = tiers.TorchFunction(function)
        self.gradient = gradient and tiers.TorchFunction(gradient)
        self.kernel, self.outputs, self.is_loss = kernel, outputs, is_loss
        self.inputs, self.params, self.sizes, self.tables = inputs, params, sizes, Tables(tables)
        self.differentiable, self.shared, self.footprint = differentiable, shared, footprint
        self.shared_slots = [slot for slot, index in enumerate(differentiable) if index in shared]

    def __call__(self, env: Env) -> None:
        run = _Run(self, env)
        wanted = run.wanted() if torch.is_grad_enabled() else ()
        results = _Fused.apply(run, wanted, *run.operands) if any(wanted) else run.values()
        env.update(zip(self.outputs, results, strict=True))

    def value_and_grad(self, env: Env) -> list[tuple[Tensor, Tensor]]:
        """Runs a loss with no graph. Returns each operand that requires a gradient, with it."""
        run = _Run(self, env)
        wanted = run.wanted()
        with torch.no_grad():
            results, gradients = run.with_gradients(wanted) if any(wanted) else (run.values(), [])
        env.update(zip(self.outputs, results, strict=True))
        pairs = zip(self.differentiable, gradients, strict=False)
        return [
            (run.operands[index], gradient) for index, gradient in pairs if gradient is not None
        ]

    @property
    def eager_seconds(self) -> float:
        return self.function.spent + (self.gradient.spent if self.gradient else 0)


class _Run:
    """A stage with the values of one call."""

    __slots__ = ("backend", "batch", "device", "dtype", "is_uniform", "operands", "sizes", "stage")

    def __init__(self, stage: Stage, env: Env) -> None:
        self.stage, self.backend, self.batch = stage, env[BACKEND], batch_size(env)
        self.operands: list[Tensor] = [env[key] for key in stage.inputs]
        self.device = self.operands[0].device if self.operands else env.get(DEVICE, CPU)
        dtypes = {x.dtype for x in self.operands if x.dtype.is_floating_point}
        is_double = torch.float64 in (dtypes or _fallback_dtypes(stage, env))
        self.dtype = torch.float64 if is_double else torch.float32
        self.is_uniform = not is_double or len(dtypes) <= 1
        for key, kind in stage.params:
            value, dtype = env[key], FIXED_DTYPES.get(kind, self.dtype)
            if isinstance(value, Tensor):
                self.operands.append(value.to(self.device, dtype, non_blocking=value.is_cpu))
            else:
                self.operands.append(scalar(value, dtype, self.device))
        try:
            self.sizes = [self.batch if name == BATCH else env[name] for name in stage.sizes]
        except KeyError as name:
            raise ValueError(
                f"size {name} is needed before any binding or model gives it"
            ) from None

    def wanted(self) -> list[bool]:
        return [self.operands[index].requires_grad for index in self.stage.differentiable]

    def wants_shared(self, wanted: Sequence[bool]) -> bool:
        return any(wanted[slot] for slot in self.stage.shared_slots)

    def values(self) -> Sequence[Tensor]:
        stage = self.stage
        if self._uses_kernel():
            return self._launch([False] * len(stage.differentiable), None)[0]
        # A stage that only moves elements leaves its gradient to autograd.
        needs_graph = not stage.gradient and any(x.requires_grad for x in self.operands)
        return self._torch(stage.function, [], [], eager=needs_graph)

    def with_gradients(
        self, wanted: Sequence[bool], seeds: Sequence[Tensor] | None = None, eager: bool = False
    ) -> tuple[Sequence[Tensor], Gradients]:
        """Without `seeds`, the gradients are those of the sum of the first output."""
        stage = self.stage
        assert stage.gradient
        fusable = not eager and stage.is_loss == (seeds is None) and not self.wants_shared(wanted)
        if fusable and self._uses_kernel():
            return self._launch(wanted, seeds)
        if seeds is None:
            seeds = [torch.ones(self.batch, dtype=self.dtype, device=self.device)]
        results = self._torch(stage.gradient, seeds, wanted, eager)
        return results[: len(stage.outputs)], list(results[len(stage.outputs) :])

    def _torch(
        self,
        function: tiers.TorchFunction,
        seeds: Sequence[Tensor],
        wanted: Sequence[bool],
        eager: bool,
    ) -> Any:
        stage, backend, kind = self.stage, "torch" if eager else self.backend, self.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self._torch(function, seeds, wanted, eager)
        fixed = [*self.sizes, *stage.tables.on(self.dtype, self.device)]
        most = self.batch
        if stage.footprint:
            budget = _CPU_SLICE if kind == "cpu" else _DEVICE_SLICE
            most = max(1, budget // max(stage.footprint(*self.sizes)))
        if self.batch <= most:
            return function(
                backend, kind == "cpu", [*map(widened, self.operands), *fixed, *seeds, *wanted]
            )

        shared = [False] * len(stage.outputs) + [
            index in stage.shared for index in stage.differentiable
        ]
        totals: list[Any] = [None] * len(shared)
        for start in range(0, self.batch, most):
            rows = slice(start, start + most)
            operands = [
                widened(x if i in stage.shared else x[rows]) for i, x in enumerate(self.operands)
            ]
            parts = function(
                backend, kind == "cpu", [*operands, *fixed, *(x[rows] for x in seeds), *wanted]
            )
            for index, part in enumerate(parts):
                if part is not None and shared[index]:
                    totals[index] = part + totals[index] if start else part
                elif part is not None:
                    if not start:
                        totals[index] = part.new_empty((self.batch, *part.shape[1:]))
                    totals[index][rows] = part
        return totals[: len(parts)]

    def _uses_kernel(self) -> bool:
        stage = self.stage
        if self.backend == "auto":
            if self.device.type != "cuda" or stage.eager_seconds < tiers.KERNEL_SECONDS:
                return False
        elif self.backend != "triton":
            return False
        elif not has_triton():
            raise ImportError("the triton backend needs Triton: pip install triton")
        elif self.device.type != "cuda" and not is_interpreted():
            raise ValueError(
                f"the triton backend needs tensors on a CUDA device, not on {self.device}; "
                "use the backend auto, or set TRITON_INTERPRET=1 to emulate the kernels"
            )
        filled = self.batch and self.operands and all(x.numel() for x in self.operands)
        return bool(stage.kernel and self.is_uniform and filled and has_triton())

    def _launch(
        self, wanted: Sequence[bool], seeds: Sequence[Tensor] | None
    ) -> tuple[list[Tensor], Gradients]:
        stage = self.stage
        assert stage.kernel
        own = [slot for slot, index in enumerate(stage.differentiable) if index not in stage.shared]
        sources = [self.operands[stage.differentiable[i]] if wanted[i] else None for i in own]
        if seeds is None:  # the kernel still takes a pointer for each seed, which it never reads
            reals = stage.kernel.dtypes[: len(stage.outputs)].count("real")
            seeds = self.operands[:1] * (reals if own and not stage.is_loss else 0)
        sizes = [size for name, size in zip(stage.sizes, self.sizes, strict=True) if name != BATCH]
        results, found = stage.kernel(
            self.operands, sizes, seeds, sources, len(stage.outputs), self.batch, self.dtype
        )
        by_slot = dict(zip(own, found, strict=True))
        return results, [by_slot.get(slot) for slot in range(len(wanted))]


def _fallback_dtypes(stage: Stage, env: Env) -> list[Any]:
    """With no real input, the precision is that of the search, or of a param given as a tensor."""
    return (
        [env[DTYPE]]
        if DTYPE in env
        else [getattr(env[key], "dtype", None) for key, _ in stage.params]
    )


class _Fused(torch.autograd.Function):
    """A loss gets its gradients in the forward pass, so its backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, run: _Run, wanted: list[bool], *operands: Tensor) -> tuple[Tensor, ...]:
        gradients: Gradients = []
        if run.stage.is_loss and not run.wants_shared(wanted):
            results, gradients = run.with_gradients(wanted)
        else:
            results = run.values()
        ctx.save_for_backward(*operands, *gradients)
        run.operands = []  # autograd owns them now, and frees them after backward
        ctx.run, ctx.wanted, ctx.count = run, wanted, len(operands)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        run, saved = ctx.run, ctx.saved_tensors
        again = torch.is_grad_enabled()  # the caller wants to differentiate this gradient too
        if len(saved) > ctx.count and not again:
            found = [x if x is None else x * per_sample(seeds[0], x) for x in saved[ctx.count :]]
        else:
            run.operands = list(saved[: ctx.count])
            reals = [seed for seed in seeds if seed.is_floating_point()]
            found = run.with_gradients(ctx.wanted, reals, eager=again)[1]
            run.operands = []
        gradients: Gradients = [None] * ctx.count
        for index, gradient in zip(run.stage.differentiable, found, strict=True):
            gradients[index] = gradient
        return None, None, *gradients
