"""The stream, the memory pool and the static memory that all the graphs of one GPU share.

Sharing is safe because graphs take turns, and nothing in the pool has to outlast a replay. That
includes cuBLAS's workspace: only captures use the stream, so the workspace lies in the pool, and
the pool is never released.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.torch_internals import stop_allocating_to

_ALIGNMENT = 512  # bytes, as torch's allocator gives
_MEMORY_SHARE = 1 / 16  # of the GPU; a larger step gains little from a replay
_TURN = threading.RLock()  # one for all devices, since torch allows one capture at a time


class GraphDevice:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Graphs are dropped only during a turn. The collector might drop one during a capture.
        self.replays: OrderedDict[Hashable, Any] = OrderedDict()
        self.loaded: object = None  # says whose tensors the static memory holds
        self.is_spoilt = False  # by a capture that failed
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._limit = _MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._kept: list[torch.cuda.CUDAGraph] = []  # torch releases a pool with its last graph
        self._last_stream: torch.cuda.Stream | None = None
        self._static, self._largest_step = torch.empty(0, dtype=torch.uint8, device=device), 0

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keeps other threads out, and orders this stream's work after the last turn's."""
        with _TURN, torch.cuda.device(self.device):
            stream = torch.cuda.current_stream(self.device)
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            yield

    def static(self, like: Sequence[Tensor], step: int, may_grow: bool) -> list[Tensor] | None:
        """Returns tensors like these in static memory, or None if there is no room.

        `step` is the number of bytes that the step allocates while it runs.
        """
        starts = [0]
        for x in like:
            starts.append(starts[-1] + -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT)
        if may_grow and step + starts[-1] <= self._limit:
            self._largest_step = max(step, self._largest_step)
            # The fused step comes later, and has more operands. Earlier graphs keep their memory.
            if 1.5 * starts[-1] > len(self._static):
                self._static = self._static.new_empty(2 * starts[-1])
        if step > self._largest_step or starts[-1] > len(self._static):
            return None
        storage = self._static.untyped_storage()
        return [
            x.new_empty(0).set_(
                storage, start // x.itemsize, x.shape, torch.empty_like(x, device="meta").stride()
            )
            for x, start in zip(like, starts, strict=False)
        ]

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Captures `run`, which must have run once already, and returns a function to replay it."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # a pool cannot take cached blocks, nor free them in a capture
        with torch.cuda.stream(self._stream):
            # A data loader's threads may go on using CUDA meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            if not self._kept:
                self._kept.append(graph)
            try:
                run()
            finally:
                self._end(graph)
        return graph.replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 leaves its allocator and its generator as if the capture went on.
            self.is_spoilt = True
            self._kept += [graph, blank := torch.cuda.CUDAGraph()]
            with suppress(RuntimeError):
                stop_allocating_to(self._pool, self.device)
            with suppress(RuntimeError):  # a capture that ends well resets the generator
                blank.capture_begin(capture_error_mode="thread_local")
                try:
                    torch.zeros(1, device=self.device)
                finally:
                    blank.capture_end()
            raise


def graph_device(device: torch.device) -> GraphDevice:
    with _TURN:
        return _shared(device)


_shared = cache(GraphDevice)
