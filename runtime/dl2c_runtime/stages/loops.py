"""Launches a generated loop kernel on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dl2c_runtime.env import CPU, FIXED_DTYPES, widened
from dl2c_runtime.fast_path import FastPath
from dl2c_runtime.stages import internals
from dl2c_runtime.stages.constants import Tables
from dl2c_runtime.stages.threads import BUILDING

if TYPE_CHECKING:
    from dl2c_runtime.stages.run import Run

_PARALLEL = 2**14  # elements in the largest value, from which threads pay


@cache
def has_llvm() -> bool:
    return find_spec("llvmlite") is not None


@dataclass
class Loops:
    source: Callable[..., None]
    dtypes: Sequence[str]  # of the outputs
    shapes: Callable[..., list[list[int]]]  # of the same, for one sample, from the sizes
    tables: Sequence[Tensor] = ()

    def __post_init__(self) -> None:
        self.length = len(self.source.__code__.co_code)
        self.path = FastPath(f"dl2c's CPU kernel {self.source.__name__}")
        self._tables = Tables(self.tables)
        self._programs: dict[tuple[Any, ...], Any] = {}

    def variant(self, run: "Run", wanted: Sequence[bool]) -> tuple[Any, ...]:
        """What the machine code is built for."""
        return run.dtype, *wanted

    def __call__(
        self,
        run: "Run",
        variant: tuple[Any, ...],
        seeds: Sequence[Tensor | None],
        wanted: Sequence[Tensor | None],
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """The outputs, and a gradient for each operand in `wanted` that is not None."""
        batch, dtype, sizes = run.batch, run.dtype, run.sizes[: run.stage.kernel_sizes]
        outputs = [
            torch.empty(batch, *shape, dtype=FIXED_DTYPES.get(kind, dtype), device=CPU)
            for kind, shape in zip(self.dtypes, self.shapes(*sizes), strict=True)
        ]
        gradients = [
            x if x is None else torch.empty(*x.shape, dtype=dtype, device=CPU) for x in wanted
        ]
        given = [x if x is None else widened(x).contiguous() for x in (*run.operands, *seeds)]
        tables = self._tables.on(dtype, CPU) if self.tables else ()
        tensors = [*given, *tables, *outputs, *gradients]
        program = self._programs.get(variant) or self._build(variant, tensors, len(sizes), wanted)
        _launch(program, tensors, sizes, batch, run.footprint)
        return outputs, gradients

    def _build(
        self,
        variant: tuple[Any, ...],
        tensors: Sequence[Tensor | None],
        sizes: int,
        wanted: Sequence[Tensor | None],
    ) -> Any:
        def kernel(tl: Any, tm: Any, *arguments: Any) -> None:
            FunctionType(self.source.__code__, {"tl": tl, "tm": tm})(*arguments)

        with BUILDING:
            from dl2c_runtime.stages.simd import machine  # llvmlite is slow to import

            if variant not in self._programs:
                roles: list[Any] = [None if x is None else machine.Pointer for x in tensors]
                roles += [*[int] * sizes, *[x is not None for x in wanted]]
                self._programs[variant] = machine.Program(kernel, variant[0], roles)
        return self._programs[variant]


def launch(
    program: Any, tensors: Sequence[Tensor | None], sizes: list[int], batch: int, footprint: int
) -> None:
    """Runs a `machine.Program` on contiguous CPU tensors, or raises a `ValueError`."""
    if not _are_in_memory(tensors):
        # A kernel only ever reads a lazy tensor, so a copy can stand in for it.
        tensors = [x.clone() if x is not None and internals.is_lazy(x) else x for x in tensors]
        if not _are_in_memory(tensors):
            raise ValueError("a CPU kernel needs contiguous tensors in the host's plain memory")
    _launch(program, tensors, sizes, batch, footprint)


def _are_in_memory(tensors: Sequence[Tensor | None]) -> bool:
    filled = [x for x in tensors if x is not None and x.numel()]
    return internals.are_plain(filled, CPU) and all(map(Tensor.is_contiguous, filled))


def _launch(
    program: Any, tensors: Sequence[Tensor | None], sizes: list[int], batch: int, footprint: int
) -> None:
    arguments: list[int] = []
    for tensor in tensors:
        if tensor is not None:
            arguments += tensor.data_ptr(), tensor.nbytes
    threads = torch.get_num_threads() if batch * footprint >= _PARALLEL else 1
    program(batch, threads, arguments + sizes)
