"""Brings the fields of any container to the form that the spec declares."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dl2c.auditing import pixels
from dl2c.auditing.probes import model_inputs
from dl2c_runtime import Constraint, Input


class Converter:
    """Gives each input of a batch the type, shape and scale of pixels that the spec wants."""

    def __init__(
        self,
        constraints: Sequence[Constraint],
        inputs: Mapping[str, Input],
        precision: torch.dtype | None,
        pixel_max: float | None,
    ) -> None:
        self._constraints, self._inputs = constraints, inputs
        self._precision, self._pixel_max = precision, pixel_max
        self._for_models = {name for own in constraints for name in model_inputs(own)}
        self.scales: dict[str, float] | None = None  # the first batch settles them

    def __call__(self, given: Mapping[str, Any], sources: Mapping[str, str]) -> dict[str, Any]:
        """Converts a batch. `sources` maps an input such as `x2` to the one that supplies it."""
        kinds = {name: own.kind for name, own in self._inputs.items()}
        values = {k: x if kinds[k] == "any" else as_tensor(x) for k, x in given.items()}
        tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
        if self.scales is None:
            reals = {
                name: x
                for name, x in tensors.items()
                if kinds[name] not in ("int", "bool", "any")
                or (kinds[name] == "any" and self._pixel_max and x.dtype is torch.uint8)
                if sources.get(name) not in tensors
            }
            self.scales = pixels.scales(reals, self._constraints, self._pixel_max)
            self.scales |= {x: self.scales[y] for x, y in sources.items() if y in self.scales}
        for name, value in tensors.items():
            if white_level := self.scales.get(name):
                value = pixels.scaled(name, value, white_level, self._precision or torch.float32)
            values[name] = _in_shape(self._in_type(name, value), self._inputs[name])
        return values

    def _in_type(self, name: str, value: Tensor) -> Tensor:
        """Converts a value to its input's type.

        A value that no model reads keeps its precision, which a time or an id may need.
        """
        kind, is_float = self._inputs[name].kind, value.is_floating_point()
        if kind in ("int", "bool"):
            return value.long() if is_float and not value.frac().any() else value
        if kind == "any" and not is_float:
            return value
        if self._precision and name in self._for_models:
            return value.to(self._precision)
        return value if is_float else value.to(self._precision or torch.float32)


def as_tensor(value: Any) -> Any:
    """Returns a list of numbers, or of lists of them, as a tensor, and anything else unchanged."""
    if isinstance(value, list | tuple) and value and not isinstance(value[0], Tensor):
        with suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(value))
    return value


def fit(given: Sequence[int], binding: Input) -> int:
    """Returns 2 if a sample has the declared shape, 1 if it can be brought to it, and else 0."""
    pairs = zip(binding.shape, given, strict=False)
    if len(given) == len(binding.shape) and all(isinstance(a, str) or a == b for a, b in pairs):
        return 2
    return int(_is_channels_last(given, binding) or _is_reshaped(given, binding))


def _in_shape(value: Tensor, binding: Input) -> Tensor:
    given = value.shape[1:]
    if binding.kind == "any" or not value.ndim or fit(given, binding) != 1:
        return value
    if _is_channels_last(given, binding):
        return value.permute(0, 3, 1, 2).contiguous()
    return value.reshape(len(value), *map(int, binding.shape))


def _is_channels_last(given: Sequence[int], binding: Input) -> bool:
    return len(given) == 3 and given[2] in (1, 3) and [given[2], *given[:2]] == list(binding.shape)


def _is_reshaped(given: Sequence[int], binding: Input) -> bool:
    """Returns whether it differs only in axes of size 1, or is an image that the spec flattens."""
    own, declared = ([size for size in shape if size != 1] for shape in (given, binding.shape))
    return own == declared or (declared == [math.prod(given)] and len(own) <= 2)
