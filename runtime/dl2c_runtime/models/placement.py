"""Finds the device and the precision that the models work in, also behind a function."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dl2c_runtime.env import HALVES
from dl2c_runtime.models.calls import first_weight

_DEPTH, _WIDTH = 5, 64  # limits on the search through the objects that a function holds


def placement(models: Iterable[Any]) -> tuple[torch.device | None, torch.dtype | None]:
    """Returns the device and dtype of the models' first weight. Either is None if it is unknown."""
    level: list[Any] = list(models)
    seen, loose = set[int](), list[Tensor]()
    for depth in range(_DEPTH):
        for item in level:
            if (weight := first_weight(item)) is not None:
                # A function around a half-precision model tends to cast for itself.
                return weight.device, None if depth and weight.dtype in HALVES else weight.dtype
        loose += [x for x in level if isinstance(x, Tensor) and x.is_floating_point() and x.ndim]
        seen.update(map(id, level))
        level = [part for item in level for part in held_by(item) if id(part) not in seen]
    if not loose:
        return None, None
    return loose[0].device, torch.float32 if loose[0].dtype is torch.float32 else None


def moved(binding: Any, device: torch.device) -> Any:
    """Returns the binding on `device`. A module is copied, so the caller's stays where it is."""
    if isinstance(binding, nn.Module):
        is_there = all(x.device == device for x in (*binding.parameters(), *binding.buffers()))
        return binding if is_there else copy.deepcopy(binding).to(device)
    return binding.to(device) if isinstance(binding, Tensor) else binding


def held_by(item: Any) -> Iterator[Any]:
    """Yields what a function or an object refers to directly."""
    if isinstance(item, MethodType):
        yield from (item.__self__, item.__func__)
    elif isinstance(item, partial):
        yield from (item.func, *item.args, *item.keywords.values())
    elif isinstance(item, FunctionType):
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents
        yield from item.__defaults__ or ()
        yield from (item.__globals__.get(name) for name in item.__code__.co_names)
    elif isinstance(item, list | tuple | dict):
        if len(item) <= _WIDTH:
            yield from item.values() if isinstance(item, Mapping) else item
    elif not isinstance(item, ModuleType | type | Tensor):
        yield from getattr(item, "__dict__", {}).values()
