"""The functions, kernels and operands of a stage, as a generated module lists them."""

from collections.abc import Callable, Sequence

from torch import Tensor

from dl2c_runtime.env import BATCH
from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.constants import Tables
from dl2c_runtime.stages.kernel import Kernel
from dl2c_runtime.stages.loops import Loops
from dl2c_runtime.stages.torch_code import TorchFunction

Gradients = list[Tensor | None]


class StageParts:
    """The code of a stage, and the keys of its operands and outputs.

    Its operands are its inputs, then its params, and `differentiable` and `shared` index them.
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

    def with_shared_slots(self, gradients: Gradients) -> Gradients:
        """Adds None for each shared operand to the gradients that a kernel gave."""
        for slot in self.shared_slots:
            gradients.insert(slot, None)
        return gradients
