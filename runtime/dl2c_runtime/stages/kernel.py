"""Launches a generated Triton kernel."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dl2c_runtime.env import FIXED_DTYPES
from dl2c_runtime.fast_path import FastPath
from dl2c_runtime.stages.constants import Tables

if TYPE_CHECKING:
    from dl2c_runtime.stages.run import Run

# Fused multiply-adds would round a term differently at each of its uses.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
_TILE = 2048  # elements that a program holds at once
_PROGRAMS = 1024  # enough to fill a large GPU; fewer samples than this get a program each


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def check_triton_runs(device: torch.device) -> None:
    if not has_triton():
        raise ImportError("the triton backend needs Triton: pip install triton")
    if device.type != "cuda" and not is_interpreted():
        raise ValueError(
            f"the triton backend needs tensors on a CUDA device, not on {device}; "
            "use the backend auto, or set TRITON_INTERPRET=1 to emulate the kernels"
        )


@dataclass
class Kernel:
    source: Callable[..., None]
    dtypes: Sequence[str]  # of the outputs, then of the scratch buffers
    shapes: Callable[..., list[list[int]]]  # of the same, for one sample, from the sizes
    width: int  # elements of one sample in the largest tile
    tables: Sequence[Tensor] = ()

    def __post_init__(self) -> None:
        self._tables = Tables(self.tables)
        self.path = FastPath(f"dl2c's Triton kernel {self.source.__name__}")

    def variant(self, run: "Run", flags: Sequence[bool]) -> tuple[Any, ...]:
        return run.dtype, run.device, *flags, *[x.dtype for x in run.operands]

    @cached_property
    def function(self) -> Any:
        import triton

        from dl2c_runtime.stages import triton_math

        self.source.__globals__.update(tl=triton.language, tm=triton_math)
        names = list(inspect.signature(self.source).parameters)
        end = names.index("batch") + 1
        sizes = names[end - 1 - self.shapes.__code__.co_argcount : end]
        return triton.jit(self.source, do_not_specialize=sizes)  # a new size must not recompile

    def __call__(
        self,
        run: "Run",
        variant: Any,
        seeds: Sequence[Tensor | None],
        wanted: Sequence[Tensor | None],
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """The outputs, and a gradient for each operand in `wanted` that is not None."""
        batch, dtype, sizes = run.batch, run.dtype, run.sizes[: run.stage.kernel_sizes]
        device, outputs = run.device, len(run.stage.outputs)
        buffers = [
            torch.empty((batch, *shape), dtype=FIXED_DTYPES.get(kind, dtype), device=device)
            for kind, shape in zip(self.dtypes, self.shapes(*sizes), strict=True)
        ]
        gradients = [
            None if x is None else torch.empty(x.shape, dtype=dtype, device=device) for x in wanted
        ]
        most = max(1, _TILE // self.width)
        rows = most if batch >= most * _PROGRAMS or device.type == "cpu" else 1
        arguments = (
            *[operand.contiguous() for operand in run.operands],
            # The kernel takes a pointer even for what it never reads or writes.
            *[buffers[0] if seed is None else seed.contiguous() for seed in seeds],
            *self._tables.on(dtype, device),
            *buffers[:outputs],
            *[buffers[0] if gradient is None else gradient for gradient in gradients],
            *buffers[outputs:],
            *sizes,
            batch,
            *[gradient is not None for gradient in gradients],
            _real(dtype),
            rows,
        )
        self.launch(-(-batch // rows), arguments, device)
        return buffers[:outputs], gradients

    def launch(self, programs: int, arguments: Sequence[Any], device: torch.device) -> None:
        # The interpreter computes with NumPy, which would warn of each NaN in a padding lane.
        with np.errstate(all="ignore") if is_interpreted() else torch.cuda.device(device):
            self.function[(programs,)](*arguments, **OPTIONS)


@cache
def _real(dtype: torch.dtype) -> Any:
    import triton.language as tl

    return tl.float64 if dtype is torch.float64 else tl.float32
