"""Tensors that no searched variable and no rounding enters, such as weights, labels and masks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from dl2c.ir.graph import operands_first


class Level(IntEnum):
    """What a value changes with: nothing, the sample, or the searched variables as well."""

    CONSTANT = 0
    SAMPLE = 1
    SEARCHED = 2


@dataclass(eq=False)
class Exact:
    """A recipe for a tensor that is known exactly. The caller supplies one with no function."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    level: Level
    function: Callable[..., Tensor] | None = None
    arguments: Sequence[Any] = ()  # with other recipes among them, in lists too
    keywords: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        function: Callable[..., Tensor],
        arguments: Sequence[Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        keywords: dict[str, Any] | None = None,
    ) -> "Exact":
        """Returns the recipe for `function(*arguments, **keywords)`, at its operands' level."""
        parts = leaves([arguments, list((keywords or {}).values())])
        level = max((x.level for x in parts if isinstance(x, Exact)), default=Level.CONSTANT)
        return cls(tuple(shape), dtype, level, function, arguments, keywords or {})

    @classmethod
    def holding(cls, tensor: Tensor) -> "Exact":
        return cls.of(lambda: tensor, (), tensor.shape, tensor.dtype)

    @property
    def operands(self) -> list["Exact"]:
        parts = leaves([self.arguments, list(self.keywords.values())])
        return [x for x in parts if isinstance(x, Exact)]


def leaves(nested: Any) -> Iterator[Any]:
    """Yields the items of nested lists and tuples."""
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    """Applies the function to each item of nested lists and tuples, and keeps the nesting."""
    if isinstance(nested, list | tuple):
        return [mapped(function, item) for item in nested]
    return function(nested)


class Recipes:
    """Computes the wanted exact tensors, each flattened to one row or to a row for each sample."""

    def __init__(self, wanted: Iterable[Exact]) -> None:
        self._wanted = list(dict.fromkeys(wanted))
        steps = [x for x in operands_first(self._wanted, lambda x: x.operands) if x.function]
        self._shared = [x for x in steps if x.level is Level.CONSTANT]
        self._own = [x for x in steps if x.level is Level.SAMPLE]

    def __call__(self, supplied: dict[Exact, Tensor], device: torch.device) -> dict[Exact, Tensor]:
        """Runs the recipes. A supplied tensor of level `SAMPLE` has an extra axis of samples."""
        values = _computed(self._shared, {x: own.to(device) for x, own in supplied.items()}, device)
        if self._own:
            given = [x for x in supplied if x.level is Level.SAMPLE]
            results = [x for x in self._wanted if x.function and x.level is Level.SAMPLE]

            def for_one_sample(*rows: Tensor) -> list[Tensor]:
                own = _computed(self._own, values | dict(zip(given, rows, strict=True)), device)
                return [own[x] for x in results]

            found = torch.vmap(for_one_sample)(*[supplied[x] for x in given])
            values |= dict(zip(results, found, strict=True))
        return {
            x: values[x].reshape(len(values[x]) if x.level else 1, torch.Size(x.shape).numel())
            for x in self._wanted
        }


def _computed(
    steps: Sequence[Exact], values: dict[Exact, Tensor], device: torch.device
) -> dict[Exact, Tensor]:
    def value(item: Any) -> Any:
        return values[item] if isinstance(item, Exact) else item

    for step in steps:
        assert step.function
        keywords = {name: mapped(value, x) for name, x in step.keywords.items()}
        values[step] = step.function(*mapped(value, step.arguments), **keywords).to(device)
    return values
