"""Keeps CPU kernels safe among threads, and in a process that forks."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# LLVM has one context and one table of symbols for the whole process.
BUILDING = threading.RLock()
_SOFT_PAUSE = 1


def _openmp(name: str) -> Any:
    """Returns a function of the OpenMP library that torch has loaded, or None."""
    return getattr(ctypes.CDLL(None), name, None) if os.name == "posix" else None


@cache
def team() -> Callable[..., None] | None:
    """Returns the OpenMP function that runs code on torch's threads, or None if there is none.

    Threads of our own would compete with torch's, which spin while they wait.
    """
    start = _openmp("GOMP_parallel") if _openmp("omp_pause_resource_all") else None
    if start:
        start.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    return start


def _before_fork() -> None:
    BUILDING.acquire()  # so that the child inherits no build that is half done
    # A child would wait for ever for OpenMP's threads, which it does not inherit. Once they are
    # stopped, each process starts its own when it next needs them.
    if torch.backends.openmp.is_available() and (pause := _openmp("omp_pause_resource_all")):
        pause(_SOFT_PAUSE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=BUILDING.release, after_in_child=BUILDING.release
    )
