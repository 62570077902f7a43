"""A stage: all the arithmetic between two model calls, as one differentiable operation."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import CPU, Env
from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.run import Run
from dl2c_runtime.stages.stage_parts import StageParts
from dl2c_runtime.stages.transformed import Transformed

Form = tuple[Any, ...]
Repeat = tuple[Run, Sequence[bool], tiers.Tier]  # a run, the gradients it wanted, and its tier
_MOST_FORMS = 64  # that a stage remembers


class Stage(StageParts):
    """Runs its parts on the values of an `Env`, and remembers how it ran each form of call."""

    @cached_property
    def _repeats(self) -> dict[Form, Repeat]:
        """The last run of each form that has run as a CPU kernel."""
        return {}

    @cached_property
    def _keys(self) -> list[str]:
        return [*self.inputs, *(key for key, _ in self.params)]

    def __call__(self, env: Env) -> None:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(env)
        form = self._form(env, torch.is_grad_enabled())
        if repeat := self._repeat(env, form):
            run, wanted, operands = repeat
            assert run.launch
            results = apply_fused(run, wanted, *operands) if wanted else run.launch(operands)[0]
        elif (run := Run(self, env)).is_transformed and self.gradient:
            results = Transformed.apply(run, *run.operands)
        else:
            wanted = run.wanted() if torch.is_grad_enabled() else ()
            results = _Fused.apply(run, wanted, *run.operands) if any(wanted) else run.values()
            self._remember(form, run, wanted)
        env.update(zip(self.outputs, results, strict=True))

    def value_and_grad(self, env: Env) -> list[tuple[Tensor, Tensor]]:
        """Runs a loss with no graph. Returns a pair of operand and gradient for each wanted one."""
        form = self._form(env, "value_and_grad")
        if repeat := self._repeat(env, form):
            run, _, operands = repeat
            assert run.launch
            results, gradients = run.launch(operands)
            gradients = self.with_shared_slots(gradients)
        else:
            run = Run(self, env)
            operands, wanted = run.operands, run.wanted()
            with torch.no_grad():
                results, gradients = (
                    run.with_gradients(wanted) if any(wanted) else (run.values(), [])
                )
            self._remember(form, run, wanted)
        env.update(zip(self.outputs, results, strict=True))
        pairs = zip(self.differentiable, gradients, strict=False)
        return [(operands[index], gradient) for index, gradient in pairs if gradient is not None]

    def repeat_of(self, env: Env) -> Repeat | None:
        """Returns how a call of this form has been launched as a CPU kernel, if one has."""
        return (
            self._repeats.get(self._form(env, torch.is_grad_enabled())) if self._repeats else None
        )

    def _form(self, env: Env, purpose: object) -> Form:
        """Returns all that decides how a CPU kernel is launched, or () if none can run."""
        if not self.loops or torch_internals.is_observed():
            return ()
        is_strict = torch.are_deterministic_algorithms_enabled()
        form = [purpose, env.backend, env.dtype, env.device, env.batch, is_strict]
        for key in self._keys:
            x = env[key]
            if type(x) in torch_internals.ORDINARY_TYPES:
                form += x.shape, x.dtype, x.requires_grad
            else:
                form.append(type(x))
        if self.sizes:
            form += map(env.get, self.sizes)
        return tuple(form)

    def _remember(self, form: Form, run: Run, wanted: Sequence[bool]) -> None:
        if form and run.launch:
            if len(self._repeats) >= _MOST_FORMS:
                self._repeats = {}
            run.operands = []
            self._repeats[form] = run, wanted if any(wanted) else (), self.tier

    def _repeat(self, env: Env, form: Form) -> tuple[Run, Sequence[bool], list[Tensor]] | None:
        """Returns an earlier run that suits this call, what it wanted, and the operands."""
        if not (known := self._repeats.get(form)):
            return None
        run, wanted, tier = known
        if not (run.launch and run.launch.variant in run.launch.trusted):
            return None
        operands = [*map(env.__getitem__, self.inputs)]
        if self.params:
            operands += run.params(env, False)
        if not torch_internals.are_plain(operands, CPU):
            return None
        self.tier = tier
        return run, wanted, operands


class _Fused(torch.autograd.Function):
    """A stage as one node of autograd.

    A loss computes its gradients in the forward pass, so its backward pass only scales them.
    """

    @staticmethod
    def forward(ctx: Any, run: Run, wanted: list[bool], *operands: Tensor) -> tuple[Tensor, ...]:
        stage = run.stage
        has_gradients = stage.is_loss and not (stage.shared_slots and run.wants_shared(wanted))
        if run.launch:
            results, gradients = run.launch(operands)
            if stage.shared_slots:
                gradients = stage.with_shared_slots(gradients)
            ctx.gradients = gradients if has_gradients else None
        elif has_gradients:
            results, ctx.gradients = run.with_gradients(wanted)
        else:
            results, ctx.gradients = run.values(), None
        if stage.is_loss:
            ctx.set_materialize_grads(False)  # its only other output is the verdict
        ctx.save_for_backward(*operands)
        run.operands = []  # autograd owns them now, and frees them after backward
        ctx.run, ctx.wanted = run, wanted
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        run = ctx.run
        # The gradients are given away, so a second pass computes them again.
        found, ctx.gradients = ctx.gradients, None
        if seeds[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        again = torch.is_grad_enabled()  # the caller wants to differentiate this gradient too
        if found and not again:
            found = run.scaled(found, seeds[0])
        else:
            run = copy.copy(run)  # later calls may be repeating it
            run.operands = list(ctx.saved_tensors)
            reals = [seed for seed in seeds if seed is not None and seed.is_floating_point()]
            found = run.with_gradients(ctx.wanted, reals, eager=again)[1]
        return None, None, *run.for_each_operand(found)


apply_fused = torch_internals.direct_apply(_Fused)
