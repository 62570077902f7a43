"""Tables and numbers as tensors, made once for each device and precision."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import CPU


class Tables:
    def __init__(self, constants: Sequence[Tensor]) -> None:
        self._constants = constants
        self._copies: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}

    def on(self, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """Returns the tables on `device`, the real ones in `dtype`. Never write to them."""
        if (copies := self._copies.get((dtype, device))) is not None:
            return copies
        with torch.inference_mode(False):  # a later call may save them for backward
            copies = [
                x.to(device, dtype if x.is_floating_point() else x.dtype, copy=True)
                for x in self._constants
            ]
        # What a transform or a tracer makes is of no use after it has ended.
        if torch_internals.is_functorch_active() or any(type(x) is not Tensor for x in copies):
            return copies
        return self._copies.setdefault((dtype, device), copies)


def is_capturing(device: torch.device) -> bool:
    """Whether operations on the device are being recorded for a CUDA graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor with no axes, which must never be written to."""
    # A graph gets its own, since it may be replayed after the cache has dropped a shared one.
    is_recorded = torch_internals.is_observed() or (device != CPU and is_capturing(device))
    return (_filled if is_recorded else shared_scalar)(value, dtype, device)


def _filled(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor that holds the value, or infinity if the value overflows the dtype.

    `torch.full` needs no copy from the host, but it would refuse such a value.
    """
    if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        value = value * torch.inf
    with torch.inference_mode(False):
        return torch.full((), value, dtype=dtype, device=device)


shared_scalar = lru_cache(maxsize=256)(_filled)  # for a call that nothing records
