"""The set that one variable is searched over: a box, a ball, or a ball within a box."""

from typing import NamedTuple

import torch
from torch import Tensor

from dl2c_runtime import balls
from dl2c_runtime.env import is_free_to_read, per_sample, rows


class Domain(NamedTuple):
    """Every tensor has the variable's shape, batch axis included, but for the radius."""

    lower: Tensor
    upper: Tensor
    centre: Tensor | None = None
    radius: Tensor | None = None  # [batch, 1]
    norm: int = 2

    def inhabited(self) -> Tensor:
        """NaN counts as inhabited, so that it reaches the loss."""
        largest = torch.finfo(self.lower.dtype).max
        empty = rows(self.lower.clamp(min=-largest) > self.upper.clamp(max=largest)).any(1)
        if self.centre is not None and self.radius is not None:
            gap = rows(self.centre.clamp(self.lower, self.upper) - self.centre)
            empty |= (balls.distance(gap, self.norm) > self.radius)[:, 0]
        return ~empty

    def reach(self) -> Tensor:
        """For each element, half the domain's width. It is infinite where a side is open."""
        half = (self.upper / 2 - self.lower / 2).clamp_(min=0)
        if self.radius is None:
            return half
        diagonal = balls.distance(rows(half), self.norm).to(half.dtype)
        return per_sample(
            torch.minimum(self.radius.to(half.dtype), diagonal)[:, 0], half
        ).expand_as(half)

    def project(self, point: Tensor) -> Tensor:
        """The nearest point of the domain."""
        if self.centre is None:
            return point.clamp(self.lower, self.upper)
        assert self.radius is not None
        centre = self.centre
        offset, below, above = point - centre, self.lower - centre, self.upper - centre
        near = torch.zeros_like(offset).clamp_(below, above)
        # Going against `near` leaves the box at once, so such an element stays at `near`.
        offset = torch.where(offset * near.sign() < 0, near, offset)
        far = torch.where((offset < 0) | (near < 0), below, above)
        radius = balls.safe_radius(self.radius, rows(point).shape[1])
        offset = balls.shrink(rows(offset), rows(near), rows(far), radius, self.norm).view_as(
            offset
        )

        moved = (centre + offset).to(point.dtype)
        overshot = (moved - centre).abs() > offset.abs()
        inward = torch.nextafter(moved, centre.to(point.dtype))
        return torch.where(overshot, inward, moved).clamp_(self.lower, self.upper)

    def sample(self, noise: Tensor) -> Tensor:
        """A point of the domain, from noise that is uniform in [0, 1)."""
        lower, upper, signed = self.lower, self.upper, 2 * noise - 1
        if self.centre is not None:
            length = balls.distance(rows(signed), self.norm).to(noise.dtype).clamp_(min=1)
            scale = self.reach().nan_to_num(posinf=1) / per_sample(length[:, 0], noise)
            return self.project((self.centre + signed * scale).to(lower.dtype))
        inside = lower * (1 - noise) + upper * noise
        if is_free_to_read(inside) and inside.sum().isfinite():
            return self.project(inside.to(lower.dtype))
        anchor = torch.zeros_like(lower).clamp_(lower, upper)
        away = torch.where(anchor == upper, -noise, torch.where(anchor == lower, noise, signed))
        outside = anchor + away
        return self.project(torch.where(inside.isfinite(), inside, outside).to(lower.dtype))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Steepest ascent of unit length, in the norm that suits the domain."""
        if self.centre is None:
            return gradient.sign()
        blocked = torch.where(gradient > 0, point >= self.upper, point <= self.lower)
        gradient = rows(gradient.nan_to_num(0.0).masked_fill(blocked, 0))
        # For L1, a long step and the projection together move the few best elements.
        length = torch.linalg.vector_norm(
            gradient, 2 if self.norm == 2 else torch.inf, 1, keepdim=True, dtype=torch.float64
        )
        return (gradient / length).nan_to_num_(0.0).to(point.dtype).view(point.shape)
