"""Takes samples out of batches, and makes batches of them again."""

from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def length(value: Any) -> int:
    """Returns the number of samples in a batch, which may be a mapping of batches."""
    return length(next(iter(value.values()))) if isinstance(value, Mapping) else len(value)


def sample_at(value: Any, row: int, count: int) -> Any:
    """Returns one of `count` samples, or None for a value that has no entry for each."""
    if isinstance(value, Mapping):
        return _like(value, {key: sample_at(part, row, count) for key, part in value.items()})
    is_sequence = value.ndim if isinstance(value, Tensor) else isinstance(value, Sequence)
    return value[row] if is_sequence and len(value) == count else None


def stacked(samples: Sequence[Any]) -> Any:
    """Joins samples into a batch. It undoes `sample_at`."""
    first = samples[0]
    if isinstance(first, Mapping):
        return _like(first, {key: stacked([own[key] for own in samples]) for key in first})
    return torch.stack(list(samples)) if isinstance(first, Tensor) else list(samples)


def form(sample: Any) -> Any:
    """Returns a key that is equal for samples that can be stacked, or None if a part is missing."""
    if isinstance(sample, Mapping):
        parts = tuple((key, form(part)) for key, part in sample.items())
        return None if any(own is None for _, own in parts) else parts
    return None if sample is None else sample.shape if isinstance(sample, Tensor) else "object"


def each_tensor(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `change` to each tensor in nested mappings, lists and tuples."""
    if isinstance(value, Mapping):
        return _like(value, {key: each_tensor(change, part) for key, part in value.items()})
    if type(value) in (list, tuple):
        return type(value)(each_tensor(change, part) for part in value)
    return change(value) if isinstance(value, Tensor) else value


def _like(original: Mapping[Any, Any], parts: dict[Any, Any]) -> Any:
    """Returns the parts in a mapping that can stand in for the original.

    A tokenizer's output keeps its class, since a model may read its keys as attributes.
    """
    return type(original)(parts) if isinstance(original, UserDict) else parts
