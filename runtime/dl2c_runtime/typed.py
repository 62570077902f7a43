"""The types that a generated module gives to the keywords of its constraints."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

ModelFunction: TypeAlias = Callable[..., Any]
ModelOrOutput: TypeAlias = object
RealScalar: TypeAlias = float | Tensor
IntScalar: TypeAlias = int | Tensor
BoolScalar: TypeAlias = bool | Tensor
TensorLike: TypeAlias = object  # a tensor, an array or nested lists
Unchecked: TypeAlias = object  # an `any` input, or a name that the rule does not use
