"""Elements that are whole numbers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.env import widened
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction

_LARGEST = 2.0**62  # so that a value fits an int64


@dataclass(frozen=True)
class Integers(Restriction):
    whole: Tensor  # for each element
    is_discrete = True

    def bounds(self, box: Box) -> Box:
        lower, upper = box
        return Box(lower.ceil().where(self.whole, lower), upper.floor().where(self.whole, upper))

    def grain(self, box: Box) -> Tensor:
        return self.whole.to(box.lower.dtype)

    def project(self, points: Tensor, region: Region) -> Tensor:
        largest = min(_LARGEST, torch.finfo(points.dtype).max)
        return points.round().clamp_(-largest, largest).where(self.whole, points)

    def choices(self, region: Region) -> Tensor:
        lower, upper = region.box
        return (widened(upper) - widened(lower) + 1).float().where(self.whole, 1)

    def chosen(self, picks: Tensor, region: Region) -> Box:
        lower, upper = region.box
        value = (lower + picks).to(lower.dtype)
        return Box(value.where(self.whole, lower), value.where(self.whole, upper))


def build(box: Box, whole: Tensor) -> Integers:
    return Integers(whole.expand_as(box.lower))
