"""Puts large tensors on huge pages, where the first write causes far fewer page faults."""

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import CPU

LARGE = 2**22  # bytes, from which NumPy also asks for huge pages
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux has it


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Returns the CPU tensor, after asking for huge pages if it is large. The system may refuse."""
    if _ADVICE is not None and fresh.nbytes >= LARGE:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        _madvise()(fresh.data_ptr() + skipped, fresh.nbytes - skipped - mmap.PAGESIZE, _ADVICE)
    return fresh


def cloned(tensor: Tensor) -> Tensor:
    """Returns a clone of the tensor, on huge pages if it is large."""
    if (
        torch_internals.is_observed()
        or tensor.numel() < LARGE // 4
        or not torch_internals.are_plain([tensor], CPU)
    ):
        return tensor.clone()
    return on_huge_pages(torch.empty_like(tensor)).copy_(tensor)
