"""Stands in for CUDA's streams and graphs on a CPU, so that dl2c's own capture code runs.

As on a GPU, a replay reruns only the recorded operations, on the memory that they first used.
"""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dl2c_runtime.replaying import device
from dl2c_runtime.searching import search
from dl2c_runtime.stages import tiers
from dl2c_runtime.strategies import fused_step


class Stream:
    def __init__(self, device=None):
        self.device, self.awaited = device, []

    def wait_stream(self, other):
        self.awaited.append(other)


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.operations, self.is_spoilt = cuda, [], False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.stream, self.pool, self.mode = self.cuda.stream, pool, capture_error_mode
        self.cuda.graphs.append(self)
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        if self.is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in func.tags or func in self.cuda.uncapturable:
            self.is_spoilt = True
            raise RuntimeError("operation not permitted when stream is capturing")
        result = func(*args, **(kwargs or {}))
        self.operations.append((func, (args, kwargs or {}), result))
        return result

    def replay(self):
        self.cuda.replays += 1
        made = {}

        def current(x):
            return made.get(id(x), x)

        for func, given, old in self.operations:
            args, kwargs = tree_map_only(torch.Tensor, current, given)
            pairs = zip(tree_leaves(old), tree_leaves(func(*args, **kwargs)), strict=False)
            made |= {id(before): now for before, now in pairs}


def pretend_to_be_a_device(patch):
    """No code may take the short cuts that only a CPU has."""
    for name, module in list(sys.modules.items()):
        if name.startswith("dl2c_runtime") and hasattr(module, "is_free_to_read"):
            patch.setattr(module, "is_free_to_read", lambda tensor: False)
    for module in (tiers, fused_step):
        patch.setattr(module, "has_llvm", lambda: False)


def install(patch):
    """Returns what has been captured and replayed."""
    cuda = SimpleNamespace(graphs=[], replays=0, stream=Stream(), uncapturable=set(), ended=[])

    @contextmanager
    def on_stream(stream):
        before, cuda.stream = cuda.stream, stream
        try:
            yield
        finally:
            cuda.stream = before

    fakes = {
        "Stream": Stream,
        "stream": on_stream,
        "current_stream": lambda device: cuda.stream,
        "device": lambda device: nullcontext(),
        "CUDAGraph": lambda: Graph(cuda),
        "graph_pool_handle": object,
        "empty_cache": lambda: None,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=2**34),
    }
    for name, fake in fakes.items():
        patch.setattr(torch.cuda, name, fake)
    patch.setattr(torch._C, "_cuda_endAllocateToPool", lambda _, x: cuda.ended.append(x), False)
    patch.setattr(device, "_shared", device.cache(device.GraphDevice))
    patch.setattr(search, "has_graphs", lambda device: True)
    pretend_to_be_a_device(patch)
    return cuda
