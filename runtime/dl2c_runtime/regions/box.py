"""Bounds on each element of a variable, and how they are rounded to its precision."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dl2c_runtime.env import is_free_to_read

# Turns shares from 0 to 1 into distances along an open side, given the points they start from.
Spread = Callable[[Tensor, Tensor], Tensor]


class Box(NamedTuple):
    """Both tensors have a row for each lane of a search, and the variable's elements in a row."""

    lower: Tensor
    upper: Tensor

    def __and__(self, other: "Box") -> "Box":
        return Box(torch.maximum(self.lower, other.lower), torch.minimum(self.upper, other.upper))

    def lacks_values(self) -> Tensor:
        """Returns, for each element, whether no finite value fits.

        NaN fits, so that it reaches the loss.
        """
        largest = torch.finfo(self.lower.dtype).max
        return self.lower.clamp(min=-largest) > self.upper.clamp(max=largest)

    def is_empty(self) -> Tensor:
        """Returns, for each lane, whether some element has no value within its bounds."""
        lower, upper = self
        if lower.numel() and is_free_to_read(lower) and (upper - lower).min().item() >= 0:
            return lower.new_zeros(len(lower), dtype=torch.bool)  # as is usual, and quicker to tell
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
        """Returns the gradient without the elements that point out of the box."""
        blocked = torch.where(gradient > 0, points >= self.upper, points <= self.lower)
        return gradient.nan_to_num(0.0).masked_fill_(blocked, 0)


def rounded_inward(lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Box:
    """Returns the floats of `dtype` between the bounds, or the nearest one if only other
    reals are.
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
