"""Records the ATen operations of one forward pass.

`make_fx` and `torch.export` patch `nn.Module` for the whole process while they trace, and take
too long to repeat for each search. A dispatch mode belongs to its thread and costs one pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dl2c_runtime.torch_internals import TorchDispatchMode

_TO_ARRAY = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


class Slot(NamedTuple):
    """A tensor of the pass: an argument, a constant, or the result of a step."""

    source: str
    number: int
    item: int | None = None  # of a step with several results


class Operation(NamedTuple):
    function: Any  # an overload of an ATen operator
    arguments: tuple[Any, ...]  # with slots for tensors, and tuples for lists
    keywords: tuple[tuple[str, Any], ...]
    shape: tuple[int, ...] | None  # of its result, if that is one tensor
    dtype: torch.dtype | None


class Recording(NamedTuple):
    """The operations of one pass through a model.

    Two passes that do the same, whatever their tensors hold, have equal recordings.
    """

    inputs: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the shape of a sample, and the dtype
    operations: tuple[Operation, ...]
    results: tuple[Slot, ...]


class Untraceable(Exception):
    """What the model does depends on its data in a way that a graph cannot show."""

    def __init__(self, reason: str, leaves_torch: bool = False) -> None:
        super().__init__(reason)
        self.leaves_torch = leaves_torch  # so autograd misses part of what it computes


def record(
    forward: Callable[[Sequence[Tensor]], Sequence[Tensor]], arguments: Sequence[Tensor]
) -> tuple[Recording, list[Tensor]]:
    """Runs `forward`. Returns what it did, and every other tensor that it read."""
    recorder = _Recorder(arguments)
    with _ExitWatcher(recorder), recorder:
        results = forward(arguments)
    if recorder.obstacle:
        raise recorder.obstacle
    inputs = tuple((tuple(x.shape[1:]), x.dtype) for x in arguments)
    slots = tuple(recorder.encoded(x) for x in results)
    return Recording(inputs, tuple(recorder.operations), slots), recorder.constants


def outline(
    forward: Callable[[Sequence[Tensor]], Sequence[Tensor]], arguments: Sequence[Tensor]
) -> tuple[list[Any], list[Tensor]]:
    """Lists the torch functions that the model calls, which costs far less than `record`.

    It also returns the tensors that they read besides the arguments. Two passes with equal outlines
    have equal recordings, provided that those tensors include all the constants.
    """
    with _Outliner(arguments) as seen:
        results = forward(arguments)
    forms = [(x.shape, x.stride(), x.dtype, x.device) for x in (*arguments, *seen.constants)]
    return [seen.steps, seen.encoded(results), forms], seen.constants


class _Outliner(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.constants: list[Tensor] = []
        self._places = {id(x): [place] for place, x in enumerate(arguments)}
        self._kept: list[Any] = []  # so that no id is used twice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs and (*kwargs, self.encoded(kwargs.values()))
        self.steps.append((func, self.encoded(args), keywords, torch.is_autocast_enabled("cpu")))
        self._kept.append(result := func(*args, **(kwargs or {})))
        for item, x in enumerate([result] if isinstance(result, Tensor) else _tensors(result)):
            self._places[id(x)] = [len(self.steps), item]
        return result

    def encoded(self, values: Any) -> tuple[Any, ...]:
        """Encodes a function's arguments. Only a tensor becomes a list, which names its source."""
        items = []
        for x in values:
            if isinstance(x, Tensor):
                if id(x) not in self._places:
                    self.constants.append(x)
                    self._places[id(x)] = [-len(self.constants)]
                x = self._places[id(x)]
            elif isinstance(x, (list, tuple)):
                x = self.encoded(x)
            items.append(x)
        return tuple(items)


class _Recorder(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.constants: list[Tensor] = []
        self.obstacle: Untraceable | None = None  # noted, since the model might catch an error
        self._slots = {id(x): Slot("argument", place) for place, x in enumerate(arguments)}
        self._varying = set(self._slots)  # the tensors that depend on the arguments
        self._kept: list[Any] = []  # so that no id is used twice
        self._is_varying = False  # whether any of the operands last encoded is one of those

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first pass imports Dynamo, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._is_varying = False
        arguments, keywords = self.encoded(args), self.encoded(tuple((kwargs or {}).items()))
        if torch.Tag.data_dependent_output in func.tags:
            if self._is_varying:
                self.obstacle = self.obstacle or Untraceable(f"it reads a value with {func}")
            return result  # what a constant holds shows in the steps that follow
        number, is_one = len(self.operations), isinstance(result, Tensor)
        for item, tensor in [(None, result)] if is_one else enumerate(_tensors(result)):
            self._slots[id(tensor)] = Slot("step", number, item)
            self._varying.update([id(tensor)] * self._is_varying)
        self._kept.append(result)
        shape, dtype = (tuple(result.shape), result.dtype) if is_one else (None, None)
        self.operations.append(Operation(func, arguments, keywords, shape, dtype))
        return result

    def is_varying(self, tensor: Tensor) -> bool:
        return id(tensor) in self._varying

    def encoded(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple([self.encoded(item) for item in value])
        if not isinstance(value, Tensor):
            return value
        self._is_varying = self._is_varying or id(value) in self._varying
        if id(value) not in self._slots:
            self._slots[id(value)] = Slot("constant", len(self.constants))
            self.constants.append(value)
        return self._slots[id(value)]


def _tensors(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else ()


class _ExitWatcher(TorchFunctionMode):
    """Notices data that leaves torch, which no operator shows."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func in _TO_ARRAY or func is Tensor.tolist) and self._recorder.is_varying(args[0]):
            reason = f"it takes data out of torch with {func.__name__}"
            self._recorder.obstacle = Untraceable(reason, leaves_torch=True)
        return func(*args, **(kwargs or {}))
