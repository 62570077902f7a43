"""Every use that the stages make of torch's private names. `tests/test_internals.py` pins them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

CPU = torch.device("cpu")
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
is_functorch_active = torch._C._are_functorch_transforms_active
_is_jit_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
forward_mode = forward_ad._set_fwd_grad_enabled


def is_transformed() -> bool:
    """Whether the call is inside a transform of `torch.func`, or inside forward-mode autograd."""
    return is_functorch_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a transform, a tracer or a dispatch mode watches each operation."""
    return (
        is_functorch_active()
        or forward_ad._current_level >= 0
        or _dispatch_modes() > 0
        or _is_jit_tracing()
        # `torch.export` and `make_fx(pre_dispatch=True)` keep their modes elsewhere.
        or (_function_modes() and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0)
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns `function.apply` without its Python wrapper, for calls outside any transform."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def are_plain(tensors: Iterable[Tensor], device: torch.device) -> bool:
    """Whether each has elements, which lie in the device's memory just as torch reports them.

    That rules out subclasses, sparse and batched tensors, and zeros or negations that are lazy.
    """
    try:
        for x in tensors:
            if type(x) not in ORDINARY_TYPES or x._is_zerotensor() or x.is_neg():
                return False
            if not x.data_ptr() or (not x.is_cpu if device is CPU else x.device != device):
                return False
    except RuntimeError:  # it has no storage
        return False
    return True


def is_plain(x: Tensor) -> bool:
    return are_plain([x], x.device)


def is_lazy(x: Tensor) -> bool:
    """Whether the tensor stands for zeros or for a negation, which a copy writes out."""
    return x._is_zerotensor() or x.is_neg()


def argument_names(op: "torch._ops.OpOverload") -> dict[str, object]:
    """The arguments of an ATen operation in order, each with its default."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}
