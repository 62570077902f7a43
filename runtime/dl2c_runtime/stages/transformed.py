"""A stage inside a transform of `torch.func`, or inside forward-mode autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dl2c_runtime import torch_internals
from dl2c_runtime.stages.run import Run


class Transformed(torch.autograd.Function):
    """Runs torch code, and differentiates it with the stage's own rules, as a plain call does."""

    generate_vmap_rule = True

    @staticmethod
    def forward(run: Run, *operands: Tensor) -> tuple[Tensor, ...]:
        results = run.on(operands).values()
        # Autograd refuses a result that is an operand, or another result.
        return tuple(x.clone() for x in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.run, *operands = inputs
        ctx.results = [(x.shape, x.dtype) if x.is_floating_point() else None for x in output]
        ctx.mark_non_differentiable(*(x for x in output if not x.is_floating_point()))
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.run.on(ctx.saved_tensors)
        wanted = [ctx.needs_input_grad[1 + index] for index in run.stage.differentiable]
        reals = [seed for seed, result in zip(seeds, ctx.results, strict=True) if result]
        return None, *run.for_each_operand(run.with_gradients(wanted, reals, eager=True)[1])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        # Torch turns forward mode off here, which would hide this code from an outer `jvp`.
        with torch_internals.forward_mode(True):
            run = ctx.run.on([forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors])
            ones = [
                torch.ones(shape, dtype=dtype, device=run.device)
                for shape, dtype in filter(None, ctx.results)
            ]
            changes = iter(_pushed(run, ones, [tangents[i] for i in run.stage.differentiable]))
        return tuple(next(changes) if result else None for result in ctx.results)


def _pushed(run: Run, ones: list[Tensor], tangents: list[Tensor]) -> list[Tensor]:
    """Returns the tangents of the real results, by transposing the gradient's map of its seeds."""
    stage = run.stage

    def gradients(slots: list[int], seeds: list[Tensor]) -> list[Any]:
        wanted = [slot in slots for slot in range(len(tangents))]
        found = run.with_gradients(wanted, seeds, eager=True)[1]
        return [found[slot] for slot in slots]

    # The gradient of a loss already gives each sample's slopes, even where one is infinite.
    direct = stage.own_slots if stage.is_loss else []
    others = [slot for slot in range(len(tangents)) if slot not in direct]
    changes = [torch.zeros_like(x) for x in ones]
    if others:
        found, transpose, *_ = torch.func.vjp(lambda seeds: gradients(others, seeds), ones)
        (changes,) = transpose(
            [tangents[i].to(x.dtype) for i, x in zip(others, found, strict=True)]
        )
    for slot, slopes in zip(direct, gradients(direct, ones) if direct else [], strict=True):
        terms = (slopes * tangents[slot]).reshape(run.batch, slopes.shape[1:].numel())
        changes[0] = changes[0] + terms.sum(1)
    return changes
