"""An L1 or L2 ball, and the exact projection on its part within a box."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.env import is_free_to_read, widened
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction
from dl2c_runtime.stages.precision import WithoutFloat64, has_float64

# Newton's method ends within a few rounds, since each one lands on the root of a linear piece.
# Asking a GPU whether it has ended would wait, so there the number of rounds is fixed.
_MOST_ROUNDS, _DEVICE_ROUNDS = 200, 16


@dataclass(frozen=True)
class Ball(Restriction):
    centre: Tensor
    radius: Tensor  # one column
    norm: int

    @property
    def inner_radius(self) -> Tensor:
        """A little less than the radius, so that a point passes a check of its rounded norm."""
        spare = (4 + math.sqrt(self.centre.shape[1])) * torch.finfo(self.radius.dtype).eps
        return self.radius * (1 - spare)

    def bounds(self, box: Box) -> Box:
        dtype = box.lower.dtype
        limits = torch.finfo(dtype)
        # The ends move out by more than their rounding error, so the box holds the whole ball.
        farthest = self.radius * (1 + 2 * limits.eps) + limits.tiny * limits.eps
        farthest = torch.add(farthest, self.centre.abs(), alpha=2 * limits.eps)
        return box & Box((self.centre - farthest).to(dtype), (self.centre + farthest).to(dtype))

    def is_empty(self, box: Box) -> Tensor:
        nearest = self.centre.clamp(*box)
        if is_free_to_read(nearest) and nearest.equal(self.centre):  # the usual case needs no norm
            return self.radius[:, 0] < 0
        return (self._length(nearest - self.centre) > self.radius)[:, 0]

    def reach(self, half_widths: Tensor) -> Tensor:
        reach = torch.minimum(self.radius, self._length(half_widths)).to(half_widths.dtype)
        return reach.expand_as(half_widths)

    def project(self, points: Tensor, region: Region) -> Tensor:
        centre = self.centre
        offset, below, above = (x - centre for x in (points, *region.box))
        near = torch.zeros_like(offset).clamp_(below, above)
        # Going against `near` leaves the box at once, so such an element stays at `near`.
        offset = torch.where(offset * near.sign() < 0, near, offset)
        far = torch.where((offset < 0) | (near < 0), below, above)
        far = far.masked_fill_(far.abs() >= self.radius, torch.inf)  # fewer kinks to solve over
        if region.grain is None:
            offset = _shrink(offset, near, far, self.inner_radius, self.norm)
        else:  # rounding to the nearest value would leave the ball again
            offset = _shrink(offset, near, far, self.radius, self.norm)
            whole = offset.round()
            whole = whole.where(self._length(whole) <= self.radius, offset.trunc())
            offset = whole.where(region.grain == 1, offset)

        moved = (centre + offset).to(points.dtype)
        overshot = (moved - centre).abs() > offset.abs()
        return torch.where(overshot, torch.nextafter(moved, centre.to(points.dtype)), moved)

    def scattered(self, points: Tensor, noise: Tensor, region: Region) -> Tensor:
        signed = (2 * noise - 1) * (region.box.lower < region.box.upper)
        if self.norm == 1:  # its extremes lie along the axes, so some points go near those
            size = signed.abs().amax(1, keepdim=True)
            focus = ((noise[:, :1] * 37).frac() * 4).floor().exp2()
            signed = signed.sign() * (signed.abs() / size).nan_to_num_(0.0) ** focus * 2 * size
        length = self._length(signed).to(noise.dtype).clamp_(min=1)
        return torch.addcmul(self.centre, signed, region.reach.nan_to_num(posinf=1) / length)

    def direction(
        self, steepest: Tensor, gradient: Tensor, points: Tensor, region: Region
    ) -> Tensor:
        gradient = widened(region.box.unblocked(points, gradient))
        # For L1, a long step and the projection together move the few best elements.
        gradient = gradient.div_(gradient.abs().amax(1, keepdim=True))
        if self.norm == 2:
            gradient = gradient.div_(torch.linalg.vector_norm(gradient, 2, 1, keepdim=True))
        return gradient.nan_to_num_(0.0).to(points.dtype)

    def _length(self, offset: Tensor) -> Tensor:
        with nullcontext() if has_float64(offset.device) else WithoutFloat64():
            if self.norm == 1:  # torch's own L1 norm is not vectorised
                return offset.abs().sum(1, keepdim=True, dtype=torch.float64)
            return torch.linalg.vector_norm(offset, 2, 1, keepdim=True, dtype=torch.float64)


def build(box: Box, centre: Tensor, radius: Tensor, norm: int) -> Ball:
    centre = widened(centre).expand_as(box.lower)
    return Ball(centre, radius.to(centre.dtype).expand(len(centre))[:, None], norm)


def _shrink(offset: Tensor, near: Tensor, far: Tensor, radius: Tensor, norm: int) -> Tensor:
    """Projects `offset` on the ball around 0, keeping each size between `near` and `far`.

    The answer is clamp(s * size) for L2 and clamp(size - s) for L1, for one s in each row. That
    point's norm, squared for L2, is piecewise linear in one parameter, which Newton's method solves
    for.
    """
    # In units of the radius and in float64, squares neither overflow nor lose small terms.
    if has_float64(offset.device):
        unit, tolerance = radius.double().clamp(1e-150, 1e150), 1e-12
        size, least, most = (x.abs().double().div_(unit).pow_(norm) for x in (offset, near, far))
    else:
        unit, tolerance = radius.clamp(1e-37, 1e37), 1e-6
        size, least, most = (
            x.abs().div_(unit).clamp_(max=1e15).pow_(norm) for x in (offset, near, far)
        )
    budget = (radius / unit).pow_(norm)
    slope = size if norm == 2 else 1.0
    if norm == 2:
        low = ((budget - least.sum(1, keepdim=True)) / size.sum(1, keepdim=True)).clamp_(0, 1)
    else:
        low = -size.amax(1, keepdim=True)
    high = t = torch.full_like(budget, norm - 1.0)

    free_to_stop = is_free_to_read(offset)
    for round_ in range(_MOST_ROUNDS if free_to_stop else _DEVICE_ROUNDS):
        line = size * t if norm == 2 else size + t
        parts = line.clamp(least, most)
        excess = parts.sum(1, keepdim=True) - budget
        low, high = torch.where(excess <= 0, t, low), torch.where(excess >= 0, t, high)
        settled = ~(excess.abs() > tolerance) | (low >= high)
        if free_to_stop and settled.all():
            break
        rate = ((parts == line) * slope).sum(1, keepdim=True)
        newton = t - excess / rate
        middle = (low + high) / 2 if norm == 1 else (low * high).sqrt() if round_ else low
        guess = torch.where((low < newton) & (newton < high), newton, middle)
        t = torch.where(settled, t, guess)

    # Whatever is left over comes off the part above `least`, so the point is always inside.
    spare = parts - least
    if spare.dtype is torch.float64:
        scale = 1 - excess / spare.sum(1, keepdim=True)
    else:  # a large excess would swallow the budget
        scale = (budget - least.sum(1, keepdim=True)) / spare.sum(1, keepdim=True)
    scale = scale.nan_to_num_(1.0).clamp_(0, 1)
    sizes = torch.addcmul(least, spare, scale).pow_(1 / norm).mul_(unit)
    return sizes.to(offset.dtype).copysign_(torch.where(near == 0, offset, near))
