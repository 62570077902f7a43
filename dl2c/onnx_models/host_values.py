"""Values that neither data nor weights enter. They stay on the host, and reach a device once."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dl2c_runtime.extras import require

Result = TypeVar("Result")


def untraced(compute: Callable[[], Result]) -> Result:
    """Returns `compute()`, whose tensors are plain and so can be kept for later calls.

    Tracers, `torch.func`, autocast and inference mode belong to a thread, so it gets a new one.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compute).result()


class Constant:
    """A tensor on the host, or a tuple of them for an ONNX sequence."""

    def __init__(self, host: Any) -> None:
        self.host = host
        self._copies: dict[tuple[torch.device, torch.dtype | None], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.host,)

    @cached_property
    def numbers(self) -> Any:
        return untraced(self.host.tolist)

    def on(self, device: torch.device, precision: torch.dtype | None) -> Any:
        """Returns the value on `device`, with its floats in `precision` if that is given."""
        if precision is None and device.type == "cpu":
            return self.host

        def moved(x: Any) -> Any:
            if isinstance(x, tuple):
                return tuple(map(moved, x))
            return x.to(device, precision if x.is_floating_point() else None)

        if (device, precision) not in self._copies:
            self._copies[device, precision] = untraced(lambda: moved(self.host))
        return self._copies[device, precision]


def table(array: np.ndarray, like: Tensor) -> Tensor:
    """Returns a small array on the device of `like`, and in its precision if it holds floats."""
    constant = _table(array.tobytes(), array.dtype.str, array.shape)
    return constant.on(like.device, like.dtype if array.dtype.kind == "f" else None)


@cache  # without a limit, because a captured CUDA graph may still read any of them
def _table(content: bytes, dtype: str, shape: tuple[int, ...]) -> Constant:
    return Constant(untraced(lambda: torch.tensor(np.frombuffer(content, dtype).reshape(shape))))


def as_tensor(proto: Any) -> Tensor:
    array = require("onnx", "onnx").numpy_helper.to_array(proto)
    try:
        return torch.tensor(array)
    except TypeError:
        raise ValueError(
            f"the ONNX tensor {proto.name} has the unsupported type {array.dtype}"
        ) from None
