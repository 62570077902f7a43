"""The table from ATen operators to the functions that bound them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from dl2c.proving.bounding.exact_values import Exact
from dl2c.proving.bounding.rounding_errors import magnitude, unit
from dl2c.proving.bounding.tensors import Bounded, aligned, bounded, enclosed, rising
from dl2c_runtime.regions.box import Box

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}
# The operators that give an exact result from exact operands. One that gives no floats does too,
# and need not be listed.
NEVER_ROUNDING: set[str] = set()


@dataclass(frozen=True)
class Use:
    """One use of an operator. `shape` and `dtype` are its result's, if that is one tensor."""

    operator: Any
    shape: Any
    dtype: Any
    device: torch.device

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__


def bounds(names: str, is_exact: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule for these operators, whose names are separated by spaces.

    The rule gets a `Use` and then the operator's own arguments. `is_exact` says that the operator
    never rounds.
    """

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        NEVER_ROUNDING.update(names.split() if is_exact else ())
        return rule

    return register


def elementwise(names: str, operands: int = 1, is_exact: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule as `bounds` does, for an elementwise operator. It gets no `Use`.

    Its first `operands` arguments arrive as `Bounded`, in the result's dtype and one shape.
    """

    def register(rule: Rule) -> Rule:
        def with_operands(use: Use, *arguments: Any, **keywords: Any) -> Bounded:
            own = aligned(*(cast(x, use.dtype) for x in arguments[:operands]))
            result = rule(*own, *arguments[operands:], **keywords).expanded(use.shape)
            return result if is_exact else kept_whole(result)

        bounds(names, is_exact)(with_operands)
        return rule

    return register


def cast(value: Any, dtype: torch.dtype) -> Bounded:
    """Returns any operand as a bounded tensor of that dtype, with the conversion's error."""
    if isinstance(value, Exact) and value.dtype is not dtype:
        value = Exact.of(Tensor.to, [value, dtype], value.shape, dtype)
    x = bounded(value, dtype)
    if x.dtype is dtype:
        return x
    if dtype is torch.bool:
        return enclosed([x], _is_nonzero, dtype=dtype)
    if not dtype.is_floating_point:
        return kept_whole(enclosed([x], rising(torch.trunc), dtype=dtype))
    if dtype is torch.float64 or x.dtype is torch.bool:
        return replace(x, dtype=dtype)
    error = unit(dtype)

    def enclose(own: Box) -> Box:
        lower, upper = (end.to(dtype).to(end.dtype) for end in own)
        is_finite = magnitude(own) < torch.finfo(dtype).max
        ends = torch.minimum(own.lower, lower), torch.maximum(own.upper, upper)
        return Box(*(end.where(is_finite | (end.abs() == torch.inf), torch.nan) for end in ends))

    return enclosed([x], enclose, x, lambda own: error * magnitude(own), dtype=dtype)


def in_common_dtype(a: Any, b: Any) -> list[Bounded]:
    """Returns both operands in the dtype in which torch would compare them."""
    likes = [
        torch.empty([1][: len(x.shape)], dtype=x.dtype) if isinstance(x, Exact | Bounded) else x
        for x in (a, b)
    ]
    return [cast(x, torch.result_type(*likes)) for x in (a, b)]


def kept_whole(x: Bounded) -> Bounded:
    """Rounds the bounds of an integer inward. They are NaN if it might wrap around."""
    if x.dtype.is_floating_point:
        return x
    least, most = (
        (0, 1) if x.dtype is torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    )

    def enclose(own: Box) -> Box:
        lower, upper = own.lower.ceil(), own.upper.floor()
        fits = (lower > least - 1.0) & (upper < most + 1.0)
        return Box(lower.where(fits, torch.nan), upper.where(fits, torch.nan))

    return enclosed([x], enclose, x)


def _is_nonzero(own: Box) -> Box:
    surely, never = (own.lower > 0) | (own.upper < 0), (own.lower == 0) & (own.upper == 0)
    return Box(surely.to(own.lower.dtype), (~never).to(own.lower.dtype))


def along_last(x: Bounded, axes: Any) -> Bounded:
    """Joins these axes, or all if none is given, into a last one. The others keep their order."""
    rank = len(x.shape)
    chosen = [axes] if isinstance(axes, int) else list(axes or range(rank))
    chosen = sorted(axis % rank for axis in chosen) if rank else []
    others = [axis for axis in range(rank) if axis not in chosen]
    count = torch.Size(x.shape[axis] for axis in chosen).numel()
    shape = [*(x.shape[axis] for axis in others), count]
    if others + chosen == list(range(rank)):
        return x.reshaped(shape)
    return x.moved(lambda places: places.permute(*others, *chosen).reshape(shape))


def back_to(x: Bounded, axis: int) -> Bounded:
    """Undoes `along_last` for one axis."""
    return x.moved(lambda places: places.movedim(-1, axis))
