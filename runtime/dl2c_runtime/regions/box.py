"""Bounds on each element of a variable, and how they are rounded to its precision."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dl2c_runtime.env import is_free_to_read

# Turns shares from 0 to 1 into distances along an open side, given the points they start from.
Spread = Callable[[Tensor, Tensor], Tensor]


class Box(NamedTuple):
    """The bounds of a variable. Each tensor has a row of elements for each lane of a search."""

    lower: Tensor
    upper: Tensor

    def __and__(self, other: "Box") -> "Box":
        return Box(torch.maximum(self.lower, other.lower), torch.minimum(self.upper, other.upper))

    def lacks_values(self) -> Tensor:
        """Returns, for each element, whether no finite value lies between its bounds.

        A NaN bound does not count as empty, so that it reaches the loss and breaks the rule.
        """
        largest = torch.finfo(self.lower.dtype).max
        return self.lower.clamp(min=-largest) > self.upper.clamp(max=largest)

    def is_empty(self) -> Tensor:
        """Returns, for each lane, whether some element has no value within its bounds."""
        lower, upper = self
        if lower.numel() and is_free_to_read(lower) and (upper - lower).min().item() >= 0:
            return lower.new_zeros(len(lower), dtype=torch.bool)  # the usual case, which is quick
        return self.lacks_values().any(1)

    def half_widths(self) -> Tensor:
        return (self.upper / 2 - self.lower / 2).clamp_(min=0)

    def sample(self, noise: Tensor, origin: Tensor | None, spread: Spread | None) -> Tensor:
        """Turns uniform noise into points. An open side leads away from its bound or `origin`."""
        lower, upper = self
        inside = torch.addcmul(upper * noise, lower, 1 - noise)
        if is_free_to_read(inside) and inside.sum().isfinite():
            return inside
        origin = (torch.zeros_like(lower) if origin is None else origin).clamp(lower, upper)
        away = torch.where(origin == lower, noise, 2 * noise - 1)
        away = torch.where(origin == upper, -noise, away)
        if spread:
            away = spread(away.abs(), origin).copysign(away)
        largest = torch.finfo(lower.dtype).max
        return torch.where(inside.isfinite(), inside, (origin + away).clamp_(-largest, largest))

    def unblocked(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Returns the gradient, with 0 for each element that is NaN or points out of the box."""
        blocked = torch.where(gradient > 0, points >= self.upper, points <= self.lower)
        return gradient.nan_to_num(0.0).masked_fill_(blocked, 0)


def rounded_inward(lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Box:
    """Returns the box of the `dtype` floats that lie between the bounds.

    If the bounds hold a real number but no such float, both ends become the nearest float.
    """
    if lower.dtype is upper.dtype is dtype:
        return Box(lower, upper)
    low, high = -_rounded_down(-lower, dtype), _rounded_down(upper, dtype)
    lost = (low > high) & (lower <= upper)
    return Box(*(torch.where(lost, lower.to(dtype), end) for end in (low, high)))


def _rounded_down(bound: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = bound.to(dtype)
    below = torch.nextafter(rounded, rounded.new_full((), -torch.inf))
    return torch.where(rounded.to(bound.dtype) > bound, below, rounded)
