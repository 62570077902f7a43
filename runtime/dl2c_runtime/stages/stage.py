"""A stage: all the arithmetic between two model calls, as one differentiable operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.env import BATCH, Env, per_sample
from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.constants import Tables
from dl2c_runtime.stages.kernel import Kernel
from dl2c_runtime.stages.loops import Loops
from dl2c_runtime.stages.run import Run
from dl2c_runtime.stages.torch_code import TorchFunction
from dl2c_runtime.stages.transformed import Transformed


class Stage:
    """Its operands are its inputs, then its params. `differentiable` and `shared` index them.

    A shared operand has no batch axis. `footprint` gives the sizes of a sample's largest values.
    `tier` says what ran the last call, and why.
    """

    def __init__(
        self,
        function: Callable[..., tuple[Tensor, ...]],
        *,
        outputs: Sequence[str],
        gradient: Callable[..., tuple[Tensor | None, ...]] | None = None,
        kernel: Kernel | None = None,
        loops: Loops | None = None,
        inputs: Sequence[str] = (),
        params: Sequence[tuple[str, str]] = (),
        sizes: Sequence[str] = (),
        tables: Sequence[Tensor] = (),
        differentiable: Sequence[int] = (),
        shared: Sequence[int] = (),
        footprint: Callable[..., list[int]] | None = None,
        is_loss: bool = False,
    ) -> None:
        self.function = TorchFunction(function)
        self.gradient = gradient and TorchFunction(gradient)
        self.kernel, self.loops, self.outputs, self.is_loss = kernel, loops, outputs, is_loss
        self.inputs, self.params, self.sizes, self.tables = inputs, params, sizes, Tables(tables)
        self.differentiable, self.shared, self.footprint = differentiable, shared, footprint
        self.shared_slots = [slot for slot, index in enumerate(differentiable) if index in shared]
        self.own_slots = [slot for slot, index in enumerate(differentiable) if index not in shared]
        self.kernel_sizes = len([size for size in sizes if size != BATCH])
        fused = kernel or loops
        reals = fused.dtypes[: len(outputs)].count("real") if fused else 0
        self.no_seeds = [None] * (reals if self.own_slots and not is_loss else 0)
        self.fixed_footprint = max(footprint()) if footprint and not sizes else 0
        self.tier = tiers.NOT_RUN
        self.work = 0.0  # that torch code has done while `auto` waits to build a kernel

    def __call__(self, env: Env) -> None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(env)
        run = Run(self, env)
        if run.is_transformed and self.gradient:
            results = Transformed.apply(run, *run.operands)
        else:
            wanted = run.wanted() if torch.is_grad_enabled() else ()
            results = _Fused.apply(run, wanted, *run.operands) if any(wanted) else run.values()
        env.update(zip(self.outputs, results, strict=True))

    def value_and_grad(self, env: Env) -> list[tuple[Tensor, Tensor]]:
        """Runs a loss with no graph. Returns each operand that requires a gradient, with it."""
        run = Run(self, env)
        wanted = run.wanted()
        with torch.no_grad():
            results, gradients = run.with_gradients(wanted) if any(wanted) else (run.values(), [])
        env.update(zip(self.outputs, results, strict=True))
        pairs = zip(self.differentiable, gradients, strict=False)
        return [
            (run.operands[index], gradient) for index, gradient in pairs if gradient is not None
        ]


class _Fused(torch.autograd.Function):
    """A loss gets its gradients in the forward pass, so its backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, run: Run, wanted: list[bool], *operands: Tensor) -> tuple[Tensor, ...]:
        if run.stage.is_loss and not (run.stage.shared_slots and run.wants_shared(wanted)):
            results, ctx.gradients = run.with_gradients(wanted)
        else:
            results, ctx.gradients = run.values(), None
        ctx.set_materialize_grads(not run.stage.is_loss)  # whose only other output is the verdict
        ctx.save_for_backward(*operands)
        run.operands = []  # autograd owns them now, and frees them after backward
        ctx.run, ctx.wanted = run, wanted
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        run, operands = ctx.run, ctx.saved_tensors
        # The gradients are given away, so a second pass computes them again.
        found, ctx.gradients = ctx.gradients, None
        if seeds[0] is None:
            return (None,) * (2 + len(operands))
        again = torch.is_grad_enabled()  # the caller wants to differentiate this gradient too
        if found and not again:
            found = [x if x is None else run.scaled(x, per_sample(seeds[0], x)) for x in found]
        else:
            run.operands = list(operands)
            reals = [seed for seed in seeds if seed is not None and seed.is_floating_point()]
            found = run.with_gradients(ctx.wanted, reals, eager=again)[1]
            run.operands = []
        return None, None, *run.for_each_operand(found)
