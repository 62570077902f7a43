"""Launches a generated loop kernel on the CPU."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import CPU, FIXED_DTYPES, HALVES, widened
from dl2c_runtime.fast_path import FastPath
from dl2c_runtime.pages import on_huge_pages
from dl2c_runtime.stages.constants import Tables
from dl2c_runtime.stages.run_facts import RunFacts
from dl2c_runtime.stages.threads import BUILDING

_PARALLEL = 2**14  # elements in the largest value, from which threads pay
_CHEAPER_ALONG_ROWS = 4  # an element costs this many times less if it need not be transposed
# Wide blocks need twice the memory, and leave threads idle on a small batch of large samples.
_SMALL_MEMORY, _MOST_FOR_WIDE_BLOCKS, _TWO_WIDE_BLOCKS = 2**13, 2**17, 32
_SMALL_RESULT = 2**15  # elements
_ELEMENT_TYPES: dict[torch.dtype, Any] = {
    torch.float32: ctypes.c_float,
    torch.float64: ctypes.c_double,
}


@cache
def has_llvm() -> bool:
    return find_spec("llvmlite") is not None


@dataclass
class Loops:
    """A stage's loop kernel, which is built into machine code for each variant on first use."""

    source: Callable[..., None]
    dtypes: Sequence[str]  # of the outputs
    shapes: Callable[..., list[list[int]]]  # of the same, for one sample, from the sizes
    memory: Callable[..., list[int]]  # the elements in one sample's buffers, from the sizes
    tables: Sequence[Tensor] = ()
    goes_along_rows: bool = False  # if so, the vector width decides the order of its sums

    def __post_init__(self) -> None:
        self.length = len(self.source.__code__.co_code)
        self.path = FastPath(f"dl2c's CPU kernel {self.source.__name__}")
        self.constants = Tables(self.tables)
        self._programs: dict[tuple[Any, ...], Any] = {}

    def variant(self, run: RunFacts, wanted: Sequence[bool]) -> tuple[Any, ...]:
        """Returns the key of the machine code that this call needs."""
        prefers_wide = self.goes_along_rows or run.batch >= _TWO_WIDE_BLOCKS
        most = _MOST_FOR_WIDE_BLOCKS if prefers_wide else _SMALL_MEMORY
        return run.dtype, self.elements(run) <= most, *wanted

    def elements(self, run: RunFacts) -> int:
        """Returns how many elements one sample of this run needs in the kernel's buffers."""
        return self.memory(*run.sizes[: run.stage.kernel_sizes])[0]

    def __call__(
        self,
        run: RunFacts,
        variant: tuple[Any, ...],
        seeds: Sequence[Tensor | None],
        wanted: Sequence[Tensor | None],
    ) -> tuple[Sequence[Tensor], list[Tensor | None]]:
        """Returns the outputs, and a gradient for each operand in `wanted` that is not None."""
        run.launch = Launch(self, run, variant, seeds, wanted)
        return run.launch(run.operands, seeds)

    def program(
        self, variant: tuple[Any, ...], given: list[bool], sizes: int, flags: list[bool]
    ) -> Any:
        """Returns the machine code. `given` says which of the kernel's tensors are not None."""
        if variant in self._programs:
            return self._programs[variant]

        def kernel(language: Any, _: Any, *arguments: Any) -> None:
            self.source(language, *arguments)

        with BUILDING:
            from dl2c_runtime.stages.simd import machine  # llvmlite is slow to import

            if variant not in self._programs:
                dtype, is_wide = variant[:2]
                roles = [*(machine.Pointer if x else None for x in given), *[int] * sizes, *flags]
                lanes = machine.widest(dtype) if is_wide else machine.LANES
                self._programs[variant] = machine.MachineCode(kernel, dtype, roles, lanes)
        return self._programs[variant]


class Launch:
    """A kernel that is ready for any operands with the shapes and dtypes of those of one run."""

    def __init__(
        self,
        loops: Loops,
        run: RunFacts,
        variant: tuple[Any, ...],
        seeds: Sequence[Tensor | None],
        wanted: Sequence[Tensor | None],
    ) -> None:
        self.variant, self.trusted = variant, loops.path.trusted
        batch, dtype = self._batch, _ = run.batch, run.dtype
        self._sizes = run.sizes[: run.stage.kernel_sizes]
        self._footprint = run.footprint // (_CHEAPER_ALONG_ROWS if loops.goes_along_rows else 1)
        results: list[tuple[tuple[int, ...], torch.dtype] | None] = [
            ((batch, *shape), FIXED_DTYPES.get(kind, dtype))
            for kind, shape in zip(loops.dtypes, loops.shapes(*self._sizes), strict=True)
        ]
        results += [x if x is None else (tuple(x.shape), dtype) for x in wanted]
        self._makers = [x and _maker(*x) for x in results]
        self._outputs = len(loops.dtypes)
        self._has_halves = any(x is not None and x.dtype in HALVES for x in (*run.operands, *seeds))
        self._tables = loops.constants.on(dtype, CPU)
        tensors = *run.operands, *seeds, *self._tables, *results
        given, flags = ([x is not None for x in own] for own in (tensors, wanted))
        self._program = loops.program(variant, given, len(self._sizes), flags)

    def __call__(
        self, operands: Sequence[Tensor], seeds: Sequence[Tensor | None] = ()
    ) -> tuple[Sequence[Tensor], list[Tensor | None]]:
        if seeds:
            operands = [*operands, *(x for x in seeds if x is not None)]
        given = map(widened, operands) if self._has_halves else operands
        results: list[Any] = [make and make() for make in self._makers]
        tensors = [*map(Tensor.contiguous, given), *self._tables, *results]
        _launch(self._program, tensors, self._sizes, self._batch, self._footprint)
        return results[: self._outputs], results[self._outputs :]


def _maker(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Returns a function that makes such a tensor. For a small one, `empty_like` is quickest."""
    if math.prod(shape) <= _SMALL_RESULT:
        return partial(torch.empty_like, torch.empty(shape, dtype=dtype, device=CPU))
    return lambda: on_huge_pages(torch.empty(shape, dtype=dtype, device=CPU))


def is_all_ones(tensor: Tensor) -> bool:
    """Whether a plain CPU vector repeats one element, which is 1, as the gradient of a sum does."""
    kind = _ELEMENT_TYPES.get(tensor.dtype) if tensor.stride() == (0,) else None
    return kind is not None and kind.from_address(tensor.data_ptr()).value == 1


def launch(
    program: Any, tensors: Sequence[Tensor | None], sizes: list[int], batch: int, footprint: int
) -> None:
    """Runs a `machine.MachineCode` on contiguous CPU tensors, or raises a `ValueError`."""
    if not _are_in_memory(tensors):
        # A kernel only ever reads a lazy tensor, so a copy can stand in for it.
        tensors = [
            x.clone() if x is not None and torch_internals.is_lazy(x) else x for x in tensors
        ]
        if not _are_in_memory(tensors):
            raise ValueError("a CPU kernel needs contiguous tensors in the host's plain memory")
    _launch(program, tensors, sizes, batch, footprint)


def _are_in_memory(tensors: Sequence[Tensor | None]) -> bool:
    filled = [x for x in tensors if x is not None and x.numel()]
    return torch_internals.are_plain(filled, CPU) and all(map(Tensor.is_contiguous, filled))


def _launch(
    program: Any, tensors: Sequence[Tensor | None], sizes: list[int], batch: int, footprint: int
) -> None:
    arguments: list[int] = []
    for tensor in tensors:
        if tensor is not None:
            arguments += tensor.data_ptr(), tensor.nbytes
    threads = torch.get_num_threads() if batch * footprint >= _PARALLEL else 1
    program(batch, threads, arguments + sizes)
