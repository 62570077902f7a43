"""Tables and numbers as tensors, made once for each device and precision."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_copies: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def table(constant: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`constant` on `device`, and in `dtype` if it is real. It must never be written to."""
    copies = _copies.setdefault(constant, {})
    if (dtype, device) not in copies:
        with torch.inference_mode(False):  # a later call may save it for backward
            own = dtype if constant.is_floating_point() else constant.dtype
            copies[dtype, device] = constant.to(device, own, copy=True)
    return copies[dtype, device]


@lru_cache(maxsize=256)
def scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        # A fill needs no copy from the host, but it refuses a value that overflows float32.
        exact = torch.float64 if dtype.is_floating_point else dtype
        return torch.full((), value, dtype=exact, device=device).to(dtype)
