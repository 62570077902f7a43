"""Launches a generated Triton kernel."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib.util import find_spec
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dl2c_runtime.env import CPU, FIXED_DTYPES
from dl2c_runtime.fast_path import FastPath
from dl2c_runtime.stages.constants import Tables
from dl2c_runtime.stages.run_facts import RunFacts
from dl2c_runtime.stages.threads import BUILDING

# Fused multiply-adds would round a term differently at each of its uses.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
_TILE = 2048  # elements that a program holds at once
_PROGRAMS = 1024  # enough to fill a large GPU; fewer samples than this get a program each
_EMULATED_PROGRAMS = 3  # for each sample, since the interpreter runs them one at a time
FEW_TRIPS = 128  # this many trips take about as long as the launches of a spread kernel
_MOST_ELEMENTS = 2**30  # so that an index stays within 32 bits, even a step past the end of a loop
MOST_SCRATCH = 2**26  # elements, above which a batch is taken in slices


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def check_triton_runs(device: torch.device) -> None:
    """Raises unless Triton is installed and can run on the device."""
    if not has_triton():
        raise ImportError("the triton backend needs Triton: pip install triton")
    if device.type != "cuda" and not is_interpreted():
        raise ValueError(
            f"the triton backend needs tensors on a CUDA device, not on {device}; "
            "use the backend auto, or set TRITON_INTERPRET=1 to emulate the kernels"
        )


class Layout(NamedTuple):
    """How a batch is shared among a GPU's programs."""

    kernel: "Kernel"
    rows: int  # samples for each program
    programs: int  # for each sample
    samples: int  # for each launch
    trips: int  # that the busiest program makes through its loops, one after another
    fits: bool  # every index fits 32 bits, and the scratch of one sample is bounded
    wins: bool  # it is expected to be faster than torch code


@dataclass
class Kernel:
    """A stage's Triton kernel. Its callables take the named sizes, and describe one sample."""

    source: Callable[..., None]
    dtypes: Sequence[str]  # of the outputs, then of the scratch buffers
    shapes: Callable[..., list[list[int]]]  # of the same
    width: int  # elements of one sample in the largest tile
    trips: Callable[..., list[tuple[int, int]]]  # of each outermost loop, and of the one inside
    tables: Sequence[Tensor] = ()
    extents: Callable[..., list[int]] | None = None  # the elements of its largest values
    spread: "Kernel | None" = None  # the same stage, with many programs for each sample
    phases: Sequence[int] = ()  # of a spread kernel: launches for the outputs, and each gradient

    def __post_init__(self) -> None:
        self._tables = Tables(self.tables)
        self.path = FastPath(f"dl2c's Triton kernel {self.source.__name__}")
        self._layouts = lru_cache(maxsize=256)(self._layout)

    @cached_property
    def function(self) -> Any:
        import triton

        from dl2c_runtime.stages import triton_math

        self.source.__globals__.update(tl=triton.language, tm=triton_math)
        names = list(inspect.signature(self.source).parameters)
        end = names.index("batch")
        first = end - self.shapes.__code__.co_argcount
        # Neither a new size nor a slice at an odd address may cost a new build.
        return triton.jit(
            self.source,
            do_not_specialize=names[first : end + 1 + bool(self.phases)],
            do_not_specialize_on_alignment=names[:first],
        )

    def layout(self, run: RunFacts) -> Layout:
        """Returns how this run's batch is shared among programs, and whether that pays."""
        stage = run.stage
        sizes = run.sizes[: stage.kernel_sizes]
        return self._layouts(run.device == CPU, len(stage.outputs), run.batch, *sizes)

    def _layout(self, is_emulated: bool, outputs: int, batch: int, *sizes: int) -> Layout:
        is_long = sum(outer * inner for outer, inner in self.trips(*sizes)) > FEW_TRIPS
        kernel = self.spread if self.spread and is_long else self
        counts = [math.prod(shape) for shape in kernel.shapes(*sizes)]
        scratch, nests = sum(counts[outputs:]), kernel.trips(*sizes)
        samples = max(1, min(batch, MOST_SCRATCH // max(1, scratch)))
        rows = programs = 1
        if kernel.phases:
            programs = _EMULATED_PROGRAMS if is_emulated else -(-2 * _PROGRAMS // samples)
        elif is_emulated or samples >= _PROGRAMS * (_TILE // self.width):
            rows = max(1, _TILE // self.width)
        trips = sum(-(-outer // programs) * inner for outer, inner in nests)
        # What each program would do if the work filled the GPU evenly.
        even = samples * sum(outer * inner for outer, inner in nests) / _PROGRAMS
        extents = self.extents(*sizes) if self.extents else []
        fits = max(*extents, batch) <= _MOST_ELEMENTS and scratch <= 4 * MOST_SCRATCH
        return Layout(
            kernel, rows, programs, samples, trips, fits, trips <= 4 * max(even, FEW_TRIPS)
        )

    def variant(self, run: RunFacts, wanted: Sequence[bool]) -> tuple[Any, ...]:
        """Returns the key of the machine code that this call needs."""
        layout, dtypes = self.layout(run), [x.dtype for x in run.operands]
        return layout.kernel is self, layout.rows, run.device, run.dtype, *wanted, *dtypes

    def __call__(
        self,
        run: RunFacts,
        variant: tuple[Any, ...],
        seeds: Sequence[Tensor | None],
        wanted: Sequence[Tensor | None],
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """Returns the outputs, and a gradient for each operand in `wanted` that is not None."""
        batch, dtype, sizes = run.batch, run.dtype, run.sizes[: run.stage.kernel_sizes]
        device, count, layout = run.device, len(run.stage.outputs), self.layout(run)
        kernel, flags = layout.kernel, [x is not None for x in wanted]
        buffers = [
            torch.empty(
                (batch if index < count else layout.samples, *shape),
                dtype=FIXED_DTYPES.get(kernel.dtypes[index], dtype),
                device=device,
            )
            for index, shape in enumerate(kernel.shapes(*sizes))
        ]
        gradients = [
            None if x is None else torch.empty(x.shape, dtype=dtype, device=device) for x in wanted
        ]
        operands = [x.contiguous() for x in run.operands]
        # The kernel takes a pointer even for what it never reads or writes.
        given = [buffers[0] if x is None else x.contiguous() for x in seeds]
        written = [*buffers[:count], *[buffers[0] if x is None else x for x in gradients]]
        phases = max(compress(kernel.phases, [True, *flags]), default=0)
        for start in range(0, batch, layout.samples):
            samples = min(layout.samples, batch - start)
            if start:
                shared, step = run.stage.shared, layout.samples
                operands = [x if i in shared else x[step:] for i, x in enumerate(operands)]
                given, written = [x[step:] for x in given], [x[step:] for x in written]
            tensors = (
                *operands,
                *given,
                *kernel._tables.on(dtype, device),
                *written,
                *buffers[count:],
            )
            grid, constants = (-(-samples // layout.rows), layout.programs), (*flags, _real(dtype))
            for phase in [[n] for n in range(phases)] or [[]]:
                arguments = *tensors, *sizes, samples, *phase, *constants, layout.rows
                kernel.launch(grid, arguments, device)
        return buffers[:count], gradients

    def launch(self, grid: tuple[int, int], arguments: Sequence[Any], device: torch.device) -> None:
        if not is_interpreted():
            with torch.cuda.device(device):
                self.function[grid](*arguments, **OPTIONS)
            return
        # The interpreter keeps its state in globals. It computes with NumPy, which would warn of
        # each NaN in a padding lane.
        with BUILDING, np.errstate(all="ignore"):
            self.function[grid](*arguments, **OPTIONS)


@cache
def _real(dtype: torch.dtype) -> Any:
    import triton.language as tl

    return tl.float64 if dtype is torch.float64 else tl.float32
