"""Describes a model that is built from torch's own layers, without running it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dl2c_runtime import torch_internals
from dl2c_runtime.models.copies import SOURCE, UNCHANGING
from dl2c_runtime.torch_internals import BUFFERS, CHILDREN, PARAMETERS

_SKIPPED = {SOURCE, CHILDREN, PARAMETERS, BUFFERS}


def description(model: Any, arguments: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]] | None:
    """Returns the settings that decide what the model computes, and the model's tensors.

    The pair stands in for that of `outline`. It is None if any code but torch's might run, such as
    a `forward` of the user's or a hook.
    """
    if torch_internals.has_global_hooks() or torch_internals.is_observed():
        return None
    facts: list[Any] = [torch.is_autocast_enabled("cpu")]
    tensors: list[Tensor] = []
    pending = [model]
    for module in pending:
        if not type(module).__module__.startswith("torch.nn.modules."):
            return None
        state = vars(module)
        for name, value in state.items():
            kind = type(value)
            if kind in UNCHANGING or (kind is tuple and UNCHANGING.issuperset(map(type, value))):
                facts.append(value)
            elif name not in _SKIPPED and not (isinstance(value, dict | set) and not value):
                return None
        own = state[PARAMETERS] | state[BUFFERS]
        facts += type(module), *state[CHILDREN], *(name for name, x in own.items() if x is not None)
        tensors += [x for x in own.values() if x is not None]
        pending += [x for x in state[CHILDREN].values() if x is not None]
    if not all(type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided for x in tensors):
        return None
    places = {id(x): place for place, x in enumerate(tensors)}  # tied weights share a place
    facts += [(places[id(x)], x.shape, x.stride(), x.dtype, x.device) for x in tensors]
    return [*facts, *((x.shape[1:], x.dtype) for x in arguments)], tensors
