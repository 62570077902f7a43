"""Runs torch code whose values would not fit in memory, such as a rule over all pairs of tokens.

The code runs on meta tensors, which have a shape and no elements. A small value is computed as
soon as the code makes it. A large one is only described, and whatever reads it computes it one
window at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.stages.windows import DeferredTensor, Window, described


def in_pieces(function: Callable[..., Any], budget: int, *arguments: Any) -> list[Tensor | None]:
    """Returns `function(*arguments)`, with no graph. Pieces have about `budget` elements."""
    device = next(x.device for x in arguments if isinstance(x, Tensor))
    mode = _Deferring(budget, device)
    stand_ins = [_stand_in(x) if isinstance(x, Tensor) else x for x in arguments]
    with torch.no_grad():
        with mode:
            results = function(*stand_ins)
        return [x if x is None else mode.read(x.value, {}, {}) for x in results]


def _stand_in(x: Tensor) -> Tensor:
    meta: Any = torch.empty_like(x, device="meta")
    meta.value = DeferredTensor(x.shape, tensor=x.detach())
    return meta


class _Deferring(torch_internals.TorchDispatchMode):
    def __init__(self, budget: int, device: torch.device) -> None:
        super().__init__()
        self._budget, self._device = budget, device

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = op.overloadpacket.__name__
        if name in ("_softmax", "_log_softmax") and args[0].numel() > self._budget:
            with self:  # spelled out, so that it can also be cut along its own axis
                shifted = args[0] - args[0].amax(args[1], keepdim=True)
                total = shifted.exp().sum(args[1], keepdim=True)
                return shifted.exp() / total if name == "_softmax" else shifted - total.log()
        result = op(*args, **(kwargs or {}))
        defaults = torch_internals.argument_names(op)
        given = dict(zip(defaults, args, strict=False)) | (kwargs or {})
        given = {name: _values_in(x) for name, x in given.items()}
        given |= {"device": self._device} if given.get("device") else {}
        outputs = result if isinstance(result, tuple | list) else [result]
        for index, output in enumerate(outputs):
            value = described(op, given, defaults, output, index, self._device)
            is_free = op.is_view and not any(x.tensor is None for x, _ in value.sources)
            if is_free or output.numel() <= self._budget or not value.free_axes():
                value = DeferredTensor(output.shape, tensor=self.read(value, {}, {}))
            output.value = value
        return result

    def read(self, value: DeferredTensor, window: Window, known: dict[Any, Tensor]) -> Tensor:
        """Returns the elements of `value` in `window`. `known` caches this piece's values."""
        if value.tensor is not None:
            return value.tensor[tuple(slice(*value.span(window, a)) for a in range(value.rank))]
        key = value, *sorted(window.items())
        if key not in known:
            known[key] = self._computed(value, window, known)
        return known[key]

    def _computed(self, value: DeferredTensor, window: Window, known: dict[Any, Tensor]) -> Tensor:
        label = self._label_to_halve(value, window)
        if label is None:
            return value.compute(window, lambda source, own: self.read(source, own, known))
        start, stop = value.span(window, label)
        spans = (start, (start + stop) // 2), ((start + stop) // 2, stop)
        halves = [self._computed(value, window | {label: span}, {}) for span in spans]
        return torch.cat(halves, label) if label >= 0 else value.join(*halves)

    def _label_to_halve(self, value: DeferredTensor, window: Window) -> int | None:
        """Returns the outermost axis to cut if an operand is too large to compute, or else None."""
        for source, labels in value.sources:
            own = value.window_on(source, labels, window)
            if source.tensor is None and math.prod(source.extents(own)) > self._budget:
                for label in labels:
                    if label in value.cuttable and len(range(*value.span(window, label))) > 1:
                        return label
        return None


def _values_in(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_values_in(x) for x in argument]
    if isinstance(argument, Tensor):
        return getattr(argument, "value", None) or DeferredTensor(argument.shape, tensor=argument)
    return argument
