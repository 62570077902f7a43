"""Runs a program on one sample.

A step whose inputs are all constants runs on the host, once, and gives constants. So does
`Shape`, for each shape that it meets. The arithmetic on shapes therefore never touches a device,
and a tracer sees only the operations on data and weights.
"""

from collections import ChainMap
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dl2c.onnx_models.host_values import Constant, untraced
from dl2c.onnx_models.operators import OPERATORS
from dl2c.onnx_models.operators.onnx_control import DataDecides
from dl2c.onnx_models.program import Program, Step

# The input of which an operator reads only the shape or the type.
READS_NO_ELEMENTS = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}
_SHAPED_BY_ELEMENTS = ("Compress", "ConstantOfShape", "NonZero", "Range")
_HOST = torch.device("cpu")


class Memo:
    """What earlier evaluations of a model have worked out. A pickle leaves it behind."""

    def __init__(self) -> None:
        self.can_be_mapped = True
        self._results: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._results:
            self._results.setdefault(key, untraced(compute))
        return self._results[key]


@dataclass(frozen=True)
class Scope:
    """The values of one run of a program, by name."""

    values: MutableMapping[str, Any]  # each is a tensor, a tuple of tensors or a `Constant`
    memo: Memo
    device: torch.device
    precision: torch.dtype | None  # of all floats, after a call such as `.double()`
    is_mapped: bool

    def run(self, program: Program) -> None:
        for step in program.steps:
            self.values.update(zip(step.outputs, self._results(step), strict=False))

    def call(self, body: Program, inputs: Sequence[Any], is_mapped: bool = False) -> list[Any]:
        """Returns the outputs of a branch or of a loop's body, which can read this scope too."""
        own = {**body.constants, **dict(zip(body.inputs, inputs, strict=True))}
        inner = replace(
            self, values=ChainMap(own, self.values), is_mapped=self.is_mapped or is_mapped
        )
        inner.run(body)
        return [inner.values[name] for name in body.outputs]

    def tensor(self, value: Any) -> Any:
        return value.on(self.device, self.precision) if isinstance(value, Constant) else value

    def numbers(self, value: Any) -> Any:
        """Returns a value as Python numbers. Under `vmap`, only a constant can give them."""
        if isinstance(value, Constant):
            return value.numbers
        if self.is_mapped:
            raise DataDecides
        return value.tolist()

    def constant(self, number: int) -> Constant:
        return self.memo.get(repr(number), lambda: Constant(torch.tensor(number)))

    def _results(self, step: Step) -> Sequence[Any]:
        inputs: list[Any] = [self.values[name] if name else None for name in step.inputs]
        if "scope" in step.context:
            return _applied(step, inputs, {**step.attributes, "scope": self})
        if (position := READS_NO_ELEMENTS.get(step.operator)) is not None:
            inputs[position] = self._stand_in(inputs[position])
        if all(x is None or isinstance(x, Constant) for x in inputs):
            return self.memo.get((step, *inputs), lambda: self._folded(step, inputs))
        if self.is_mapped and step.operator in _SHAPED_BY_ELEMENTS:
            raise DataDecides
        return self._computed(step, inputs)

    def _stand_in(self, value: Tensor | Constant) -> Constant:
        """Returns a constant of the value's shape and type, for a step that reads no elements."""
        if isinstance(value, Constant):
            return value
        shape, dtype = tuple(map(int, value.shape)), value.dtype
        return self.memo.get(
            (shape, dtype), lambda: Constant(torch.zeros((), dtype=dtype).expand(shape))
        )

    def _folded(self, step: Step, inputs: Sequence[Any]) -> list[Constant]:
        host = replace(self, device=_HOST, precision=None)
        return [Constant(result) for result in host._computed(step, inputs)]

    def _computed(self, step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
        arguments = [
            self.numbers(x) if as_numbers and x is not None else self.tensor(x)
            for x, as_numbers in zip(inputs, step.as_numbers, strict=True)
        ]
        attributes = {name: self.tensor(value) for name, value in step.attributes.items()}
        if step.context:
            attributes["precision"] = self.precision
        return _applied(step, arguments, attributes)


def _applied(step: Step, arguments: Sequence[Any], attributes: dict[str, Any]) -> Sequence[Any]:
    try:
        result = OPERATORS[step.operator](*arguments, **attributes)
        results = [result] if isinstance(result, Tensor) else result
        if len(results) < len(step.outputs):
            raise NotImplementedError(f"{len(step.outputs)} outputs")
    except NotImplementedError as error:
        message = f"the ONNX operator {step.operator} is not supported with {error}"
        raise ValueError(message) from None
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # the device failed, not the file, and a caller may have a way round it
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        message = f"the ONNX operator {step.operator} fails to give {step.outputs[0]}: {error}"
        raise ValueError(message) from error
    return results
