"""A ball on some of the elements, with a unit of length for each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.env import widened
from dl2c_runtime.regions.ball import Ball
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction

_SPARE = 1e-5  # of the radius, for the rounding of the way there and back


@dataclass(frozen=True)
class Ellipsoid(Restriction):
    """A scaled ball. Its methods shift and scale points so that it is a plain ball around 0."""

    centre: Tensor
    units: Tensor  # 0 for an element that is not part of it
    radius: Tensor  # one column
    norm: int

    def bounds(self, box: Box) -> Box:
        reach = (self.radius * self.units * (1 + _SPARE)).where(self.units != 0, torch.inf)
        return box & Box(*((self.centre + x).to(box.lower.dtype) for x in (-reach, reach)))

    def reach(self, half_widths: Tensor) -> Tensor:
        return (self.radius * self.units).to(half_widths.dtype).where(self.units != 0, half_widths)

    def project(self, points: Tensor, region: Region) -> Tensor:
        return self._restored(self._ball(region).project(self._scaled(points)), points)

    def scattered(self, points: Tensor, noise: Tensor, region: Region) -> Tensor:
        return self._restored(self._ball(region).scattered(noise), points)

    def direction(
        self, steepest: Tensor, gradient: Tensor, points: Tensor, region: Region
    ) -> Tensor:
        own = self._ball(region).direction(self._scaled(points), gradient * self.units)
        return own.to(steepest.dtype).where(self.units != 0, steepest)

    def _ball(self, region: Region) -> Region:
        ball = Ball(torch.zeros_like(self.centre), self.radius * (1 - _SPARE), self.norm)
        return Region(Box(*map(self._scaled, region.box)), (ball,))

    def _scaled(self, points: Tensor) -> Tensor:
        return ((points - self.centre) / self.units).where(self.units != 0, 0)

    def _restored(self, scaled: Tensor, others: Tensor) -> Tensor:
        points = torch.addcmul(self.centre, scaled, self.units)
        return points.to(others.dtype).where(self.units != 0, others)


def build(box: Box, centre: Tensor, units: Tensor, radius: Tensor, norm: int) -> Ellipsoid:
    like = widened(box.lower)
    centre, units, radius = (x.to(like.dtype) for x in (centre, units.abs(), radius))
    return Ellipsoid(
        centre.expand_as(like), units.expand_as(like), radius.expand(len(like))[:, None], norm
    )
