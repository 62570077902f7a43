"""Runs torch code on a device that has no float64, such as Apple's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


class WithoutFloat64(TorchFunctionMode):
    """Inside this block, code that asks for `torch.float64` gets `torch.float32`."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.linalg.vector_norm and kwargs.get("dtype") is torch.float64:
            function = _scaled_norm
        function = Tensor.float if function is Tensor.double else function
        return function(*map(_narrowed, args), **{k: _narrowed(x) for k, x in kwargs.items()})


def _narrowed(argument: Any) -> Any:
    return torch.float32 if argument is torch.float64 else argument


def _scaled_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype
) -> Tensor:
    """Divides by the largest element first, so that squares neither overflow nor vanish."""
    if not x.numel():
        return torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=dtype)
    largest = x.detach().abs().amax(() if dim is None else dim, keepdim=True).to(dtype)
    unit = torch.where(largest.isfinite() & (largest > 0), largest, 1)
    norm = torch.linalg.vector_norm(x / unit, ord, dim, keepdim)
    return norm * unit.reshape(norm.shape)
