"""A stage: all the arithmetic between two model calls, as one differentiable operation."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import BATCH, CPU, Env
from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.constants import Tables
from dl2c_runtime.stages.kernel import Kernel
from dl2c_runtime.stages.loops import Loops
from dl2c_runtime.stages.run import Gradients, Run
from dl2c_runtime.stages.torch_code import TorchFunction
from dl2c_runtime.stages.transformed import Transformed

Form = tuple[Any, ...]
Repeat = tuple[Run, Sequence[bool], tiers.Tier]  # a run, the gradients it wanted, and its tier
_MOST_FORMS = 64  # that a stage remembers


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
        no_kernel: str = "no kernel was written for this backend and device",
        is_too_long: bool = False,
    ) -> None:
        self.name, self.function = function.__name__, TorchFunction(function)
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
        self.no_kernel = tiers.TOO_LONG if is_too_long else tiers.Tier("torch", no_kernel)
        self.tier = tiers.NOT_RUN if fused else self.no_kernel
        self.owes_warning = is_too_long  # until a call has had to do without the kernel
        self.work = 0.0  # that torch code has done while `auto` waits to build a kernel
        self._repeats: dict[Form, Repeat] = {}  # of each form that has run as a CPU kernel
        self._keys = [*inputs, *(key for key, _ in params)]

    def __call__(self, env: Env) -> None:
        if torch.compiler.is_compiling():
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
        """Runs a loss with no graph. Returns each operand that requires a gradient, with it."""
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

    def with_shared_slots(self, gradients: Gradients) -> Gradients:
        """Adds None for each shared operand to the gradients that a kernel gave."""
        for slot in self.shared_slots:
            gradients.insert(slot, None)
        return gradients

    def _form(self, env: Env, purpose: object) -> Form:
        """All that decides how a CPU kernel is launched. It is empty if there can be none."""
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
    """A loss gets its gradients in the forward pass, so its backward pass only scales them."""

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
