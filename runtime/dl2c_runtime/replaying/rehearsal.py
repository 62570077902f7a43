"""Watches one eager run of a step for anything that a CUDA graph cannot hold.

A dispatch mode belongs to its thread and to the backward passes that the thread starts, so other
threads may wait for the device meanwhile.
"""

from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.network.fx_graphs import aten
from dl2c_runtime.torch_internals import tree_leaves

_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These read a status or a size on the host, and carry no tag that says so.
_WAITING_NAMES = ("linalg_", "_linalg_", "cholesky", "lu_", "histc", "_embedding_bag", "masked_sc")


class Rehearsal(torch_internals.TorchDispatchMode):
    """After a step has run in this mode, `obstacle` says why it cannot be captured, or is None."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.obstacle: str | None = None
        self.bytes = 0  # that the step allocates in all

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first pass imports Dynamo, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, made = (
            [x for x in tree_leaves(own) if isinstance(x, Tensor)]
            for own in ((args, kwargs), result)
        )
        if any(x.layout is not torch.strided for x in given + made):
            self.obstacle = f"{func} takes a sparse tensor"
            return result
        # Attention returns an unused seed on the host, which does no harm.
        if any(x.device != self._device for x in given + made[:1] if not _is_seed(func, x)):
            self.obstacle = f"{func} takes or gives a tensor on another device"
        elif func.namespace != "aten":
            self.obstacle = f"{func} is not one of torch's own operators"
        elif _waits(func, args):
            self.obstacle = f"{func} waits for the device"
        elif _is_random(func, args, kwargs or {}):
            self.obstacle = f"{func} draws random numbers"
        self.bytes += 0 if func.is_view else sum(x.nbytes for x in made)
        return result


def _is_seed(func: Any, x: Tensor) -> bool:
    return "attention" in func.name() and not x.is_floating_point() and x.numel() <= 2


def _waits(func: Any, args: Any) -> bool:
    if func.overloadpacket in _INDEXING:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    is_named = func.name().removeprefix("aten::").startswith(_WAITING_NAMES)
    is_norm = func.overloadpacket is aten.linalg_vector_norm
    return (is_named and not is_norm) or not _WAITING_TAGS.isdisjoint(func.tags)


def _is_random(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    defaults = torch_internals.argument_names(func)
    return (defaults | dict(zip(defaults, args, strict=False)) | kwargs).get("dropout_p") != 0
