"""Every use of torch's private names, so that a new release of torch can break only this file.

`test_internals.py` checks that each still means what it is taken to mean.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _NormBase as NormLayer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["NormLayer", "TorchDispatchMode", "tree_leaves", "tree_map"]

CPU = torch.device("cpu")
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
is_functorch_active = torch._C._are_functorch_transforms_active
_is_jit_tracing, _dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
forward_mode = forward_ad._set_fwd_grad_enabled
# The attributes in which a module keeps its submodules, parameters and buffers.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
COMPILED_CALL = "_compiled_call_impl"  # set by `module.compile()`
COMPILED_CHILD = "_orig_mod"  # the name under which `torch.compile(module)` holds the module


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
    """Returns the arguments of an ATen operation in order, each with its default."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def schema_of(target: object) -> Any:
    """Returns the schema of an ATen operation, or None for any other function."""
    return getattr(target, "_schema", None)


def is_dispatched(op: Any) -> bool:
    """Whether this is an operator on tensors, and not one of TorchScript's builtins."""
    return isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())


def writes_to(x: Tensor) -> int:
    """Returns how often the tensor has been changed in place."""
    return x._version


def backward_of(node: Any) -> Callable[..., Any]:
    """Returns `backward` of the `autograd.Function` that made this node of a backward graph."""
    return node._forward_cls.backward


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_global_hooks() -> bool:
    """Whether a hook runs before or after the forward pass of every module."""
    hooks = nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """Tells CUDA's allocator that a capture into this pool is over, after the capture failed."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def archive_enums() -> dict[str, Mapping[Any, Any]]:
    """Returns the dtypes, layouts and memory formats for the numbers in a .pt2 archive."""
    from torch._export.serde import serialize  # slow to import, and training never needs it

    return {
        "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
        "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
        "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
    }


def has_bfloat16_products() -> bool:
    """Whether the processor has AVX-512's instructions for bfloat16."""
    return torch.cpu._is_avx512_bf16_supported()


def onednn_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Returns `rows @ matrix` as oneDNN computes it."""
    return torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")


def onednn_weight(weight: Tensor, settings: Sequence[Any], size: list[int] | None) -> Tensor:
    """Reorders a convolution's weight for `onednn_convolution` on inputs of that size.

    `settings` are the padding, the stride, the dilation and the number of groups.
    """
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *settings, size)


def onednn_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any], has_relu: bool
) -> Tensor:
    after = "relu" if has_relu else "none"
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *settings, after, [], "")
