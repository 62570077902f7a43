"""Runs a generated torch function: eager or compiled, in bounded memory, and on any device."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.env import widened
from dl2c_runtime.stages.precision import WithoutFloat64, has_float64
from dl2c_runtime.stages.run_facts import RunFacts

# A batch is taken in slices whose largest value has about this many elements.
CPU_SLICE, DEVICE_SLICE = 2**21, 2**26
# One sample is taken in pieces once it is this many times the size of a slice, and of its operands.
OVERSIZE = 4
_PIECES_IN_A_SLICE = 8  # all the values of a piece are held at once


class TorchFunction:
    def __init__(self, eager: Callable[..., Any]) -> None:
        self.eager = eager
        self._uses_float64 = "float64" in eager.__code__.co_names

    def __call__(
        self, run: RunFacts, seeds: Sequence[Tensor], wanted: Sequence[bool], needs_graph: bool
    ) -> Any:
        kind = run.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self(run, seeds, wanted, needs_graph)
        budget = CPU_SLICE if kind == "cpu" else DEVICE_SLICE
        function = self.eager
        if self._uses_float64 and not has_float64(run.device):
            function = self._narrowed
        elif run.backend == "compile" and not needs_graph:
            function = self._detached
        if run.footprint > OVERSIZE * budget and not (needs_graph or kind == "meta"):
            function = self._for_large_samples(run, function, budget)
        fixed = [*run.sizes, *run.stage.tables.on(run.dtype, run.device)]
        most = max(1, budget // run.footprint) if run.footprint else run.batch
        if run.batch <= most:
            return function(*map(widened, run.operands), *fixed, *seeds, *wanted)
        return _in_slices(
            run, most, lambda given, own: function(*given, *fixed, *own, *wanted), seeds
        )

    def _for_large_samples(
        self, run: RunFacts, function: Callable[..., Any], budget: int
    ) -> Callable[..., Any]:
        from dl2c_runtime.stages.pieces import in_pieces

        shared = run.stage.shared
        given = max(x.numel() if i in shared else x[:1].numel() for i, x in enumerate(run.operands))
        if run.footprint <= OVERSIZE * given:
            return function
        function = self.eager if function == self._detached else function
        return partial(in_pieces, function, max(given, budget // _PIECES_IN_A_SLICE))

    def _narrowed(self, *arguments: Any) -> Any:
        with WithoutFloat64():
            return self.eager(*arguments)

    def _detached(self, *arguments: Any) -> Any:
        # Detached and without grad mode, every caller meets the same guards.
        with torch.no_grad():
            return self._compiled(*[x.detach() if isinstance(x, Tensor) else x for x in arguments])

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self.eager, dynamic=True)


def _in_slices(
    run: RunFacts, most: int, function: Callable[..., Any], seeds: Sequence[Tensor]
) -> list[Any]:
    stage = run.stage
    shared = [False] * len(stage.outputs) + [i in stage.shared for i in stage.differentiable]
    totals: list[Any] = [None] * len(shared)
    for start in range(0, run.batch, most):
        rows = slice(start, start + most)
        operands = [
            widened(x if i in stage.shared else x[rows]) for i, x in enumerate(run.operands)
        ]
        parts = function(operands, [x[rows] for x in seeds])
        for index, part in enumerate(parts):
            if part is not None and shared[index]:
                totals[index] = part + totals[index] if start else part
            elif part is not None:
                if not start:
                    totals[index] = part.new_empty((run.batch, *part.shape[1:]))
                totals[index][rows] = part
    return totals[: len(parts)]
