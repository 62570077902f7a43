"""The whole numbers in a ball, for a variable that turns out to feed an integer input."""

from dataclasses import dataclass

from torch import Tensor

from dl2c_runtime.regions.ball import Ball
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.integers import Integers
from dl2c_runtime.regions.region import Region


@dataclass(frozen=True)
class WholeBall(Ball, Integers):
    """The whole numbers in a ball.

    The formula does not check a lone ball, so a rounded point that falls outside is replaced with
    the one nearest to the centre.
    """

    def bounds(self, box: Box) -> Box:
        return Integers.bounds(self, super().bounds(box))

    def is_empty(self, box: Box) -> Tensor:
        return self._is_outside(self._innermost(box))[:, 0]

    def project(self, points: Tensor, region: Region) -> Tensor:
        return self._inside(super().project(points, region).round().clamp(*region.box), region)

    def chosen(self, picks: Tensor, region: Region) -> Box:
        points = self._inside(super().chosen(picks, region).lower, region)
        return Box(points, points)

    def _inside(self, points: Tensor, region: Region) -> Tensor:
        return self._innermost(region.box).where(self._is_outside(points), points)

    def _innermost(self, box: Box) -> Tensor:
        return self.centre.round().to(box.lower.dtype).clamp(*box)

    def _is_outside(self, points: Tensor) -> Tensor:
        return self._length(points - self.centre) > self.radius
