"""Takes samples out of batches, and makes batches of them again."""

from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def length(value: Any) -> int:
    return length(next(iter(value.values()))) if isinstance(value, Mapping) else len(value)


def sample_at(value: Any, row: int, count: int) -> Any:
    """Returns one of `count` samples, or None for a value that has no entry for each."""
    if isinstance(value, Mapping):
        return _like(value, {key: sample_at(part, row, count) for key, part in value.items()})
    is_sequence = value.ndim if isinstance(value, Tensor) else isinstance(value, Sequence)
    return value[row] if is_sequence and len(value) == count else None


def stacked(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, Mapping):
        return _like(first, {key: stacked([own[key] for own in samples]) for key in first})
    return torch.stack(list(samples)) if isinstance(first, Tensor) else list(samples)


def form(sample: Any) -> Any:
    """Samples of equal form can be stacked. It is None for one that lacks a part."""
    if isinstance(sample, Mapping):
        parts = tuple((key, form(part)) for key, part in sample.items())
        return None if any(own is None for _, own in parts) else parts
    return None if sample is None else sample.shape if isinstance(sample, Tensor) else "object"


def each_tensor(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Mapping):
        return _like(value, {key: each_tensor(change, part) for key, part in value.items()})
    if type(value) in (list, tuple):
        return type(value)(each_tensor(change, part) for part in value)
    return change(value) if isinstance(value, Tensor) else value


def _like(original: Mapping[Any, Any], parts: dict[Any, Any]) -> Any:
    """Rebuilds a container with new contents.

    A tokenizer's output stays of its class, since a model may read its keys as attributes.
    """
    return type(original)(parts) if isinstance(original, UserDict) else parts
