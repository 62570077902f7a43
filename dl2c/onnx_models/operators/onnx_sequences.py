"""Operators on lists of tensors. Each one that gives a list wraps it, as its only output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


def _empty(dtype: int = 1) -> list[Tensors]:
    return [()]


def _construct(*items: Tensor) -> list[Tensors]:
    return [items]


def _insert(items: Tensors, item: Tensor, position: int | None = None) -> list[Tensors]:
    position = len(items) if position is None else position
    return [(*items[:position], item, *items[position:])]


def _at(items: Tensors, position: int) -> Tensor:
    return items[position]


def _split(
    x: Tensor, split: list[int] | int | None = None, axis: int = 0, keepdims: int = 1
) -> list[Tensors]:
    return [x.unbind(axis) if split is None and not keepdims else x.split(split or 1, axis)]


def _concat(items: Tensors, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)


OPERATORS: dict[str, Callable[..., Any]] = {
    "ConcatFromSequence": _concat,
    "SequenceAt": _at,
    "SequenceConstruct": _construct,
    "SequenceEmpty": _empty,
    "SequenceInsert": _insert,
    "SplitToSequence": _split,
}
