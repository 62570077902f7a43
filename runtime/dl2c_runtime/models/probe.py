"""Tells the compiler the types of a query's bindings."""

import numbers
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dl2c_runtime.env import CPU, FIXED_DTYPES
from dl2c_runtime.models.calls import called, scalar_hint
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.models.layers import (
    Site,
    describe,
    field,
    missing,
    named_weight,
    tensor_in,
    watching,
)
from dl2c_runtime.models.placement import placement

_shapes: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def as_binding(value: Any, dialect: str | None) -> Any:
    """Returns an array or a list as a tensor, and any other value as it is.

    In the original DL2's dialect, a tensor of bytes that are all 0 or 1 becomes a mask.
    """
    if isinstance(value, np.ndarray | np.generic | list | tuple):
        with suppress(TypeError, ValueError):  # it may be bound and never used
            value = torch.tensor(np.array(value))
    is_bytes = dialect and isinstance(value, Tensor) and value.dtype is torch.uint8
    return value.bool() if is_bytes and value.le(1).all() else value


class Probe:
    """Answers the compiler's questions about the bindings of a query.

    It remembers its answers, so that a compiled query can be reused while they stay the same.
    """

    def __init__(self, bindings: Mapping[str, Any]) -> None:
        self._bindings = bindings
        self.answers: dict[tuple[Any, ...], Any] = {}

    def agrees_with(self, answers: Mapping[tuple[Any, ...], Any]) -> bool:
        """Whether these bindings give the same answers as earlier ones did."""
        try:
            return all(
                getattr(self, name)(*args) == told for (name, *args), told in answers.items()
            )
        except (KeyError, ValueError):
            return False

    def names(self) -> Collection[str]:
        return self._bindings.keys()

    def kind(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Returns whether the binding is a bool, an int, a real or a model, and its shape."""
        value = self._bindings[name]
        if isinstance(value, Tensor):
            is_real = value.dtype.is_floating_point or value.dtype.is_complex
            kind = "bool" if value.dtype is torch.bool else "real" if is_real else "int"
            return self._told("kind", name, (kind, tuple(value.shape)))
        kinds = {bool: "bool", numbers.Integral: "int", numbers.Real: "real"}
        kind = next((own for type, own in kinds.items() if isinstance(value, type)), "model")
        if kind == "model" and not callable(value):
            raise ValueError(
                f"`{name}` must be a model, a tensor or a number, not {type(value).__name__}"
            )
        return self._told("kind", name, (kind, ()))

    def integer(self, name: str) -> int:
        return self._told("integer", name, int(self._bindings[name]))

    def count(self, name: str) -> int:
        """Returns how many elements of a mask are true."""
        return self._told("count", name, int(self._bindings[name].sum()))

    def shape(
        self, name: str, what: str, part: str | None, arguments: Any, keywords: tuple[str, ...] = ()
    ) -> tuple[int, ...]:
        """Returns the shape of a model's weight, or of one sample of its result or its layer."""
        if name not in self._bindings:
            raise ValueError(f"model {name} is not bound")
        model, known = self._bindings[name], dict[Any, Any]()
        if isinstance(model, nn.Module):
            known = _shapes.setdefault(model, known)
        question = what, part, arguments, keywords
        if question not in known:
            value = (
                named_weight(name, model, part)
                if what == "weight"
                else _run(name, model, Site(part, what == "attention"), arguments, keywords)
            )
            known[question] = tuple(value.shape)
        return self._told("shape", name, *question, known[question])

    def _told(self, *question_and_answer: Any) -> Any:
        self.answers[question_and_answer[:-1]] = question_and_answer[-1]
        return question_and_answer[-1]


def _run(name: str, model: Any, site: Site, arguments: Any, keywords: tuple[str, ...]) -> Tensor:
    """Returns one sample's value at `site`, for arguments that are all zero."""
    (place, precision), seen = placement([model]), list[Tensor]()
    device, real = place or CPU, precision or torch.float32
    zeros = [
        torch.zeros(1, *shape, dtype=FIXED_DTYPES.get(kind, real), device=device)
        for kind, shape in arguments
    ]
    sites = [site] if site.layer is not None else []

    def forward(models: Mapping[str, Any]) -> Any:
        with watching(models[name], sites, lambda _, value: seen.append(value)):
            return called(models[name], zeros, keywords)

    try:
        result = isolated({name: model}, device, forward)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        shapes = " and ".join(str(list(shape)) for _, shape in arguments)
        message = f"model {name} fails on a batch of shape {shapes}: {error}"
        raise ValueError(message + scalar_hint(name, zeros, error)) from error
    value = result if site.layer is None else seen[0] if seen else field(result, site.layer)
    if value is None:
        raise missing(name, model, site)
    try:
        tensor = tensor_in(value, f"{describe(site)} of model {name}")
    except TypeError as error:
        raise ValueError(str(error)) from None
    if tensor.shape[:1] != (1,):
        raise ValueError(
            f"model {name} must keep the batch axis first, but one sample gave {list(tensor.shape)}"
        )
    return tensor[0]
