"""Elements that each take one of a few values or intervals, such as a column that is 0 or 1."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.regions.box import Box, rounded_inward
from dl2c_runtime.regions.region import Region, Restriction


@dataclass(frozen=True)
class Levels(Restriction):
    """Each element lies in one of its intervals, whose ends have the axes lane, level, element."""

    lowers: Tensor
    uppers: Tensor
    is_discrete = True

    def bounds(self, box: Box) -> Box:
        (lowers, uppers), fits = self._within(box)
        return Box(lowers.where(fits, torch.inf).amin(1), uppers.where(fits, -torch.inf).amax(1))

    def grain(self, box: Box) -> Tensor:
        (lowers, uppers), fits = self._within(box)
        values = lowers.where(fits & (lowers == uppers), torch.nan).sort(1).values
        return values.diff(dim=1, prepend=values[:, :1]).nan_to_num_(0.0).amax(1)

    def project(self, points: Tensor, region: Region) -> Tensor:
        levels, fits = self._within(region.box)
        nearest = points[:, None].clamp(*levels)
        gaps = self._gaps(nearest, points, fits)
        return nearest.take_along_dim(gaps.argmin(1, keepdim=True), 1)[:, 0]

    def choices(self, region: Region) -> Tensor:
        fits = self._within(region.box)[1]
        is_free = ((self.lowers == -torch.inf) & (self.uppers == torch.inf)).any(1)
        return fits.sum(1).float().masked_fill_(is_free, 1)

    def chosen(self, picks: Tensor, region: Region) -> Box:
        levels, fits = self._within(region.box)
        places = (fits.cumsum(1) <= picks[:, None]).sum(1, keepdim=True)
        places = places.clamp_(max=fits.shape[1] - 1)
        return Box(*(ends.take_along_dim(places, 1)[:, 0] for ends in levels))

    def _within(self, box: Box) -> tuple[Box, Tensor]:
        """Returns the part of each level that is in the box, and whether there is one."""
        levels = Box(self.lowers, self.uppers) & Box(box.lower[:, None], box.upper[:, None])
        return levels, self._fits(levels)

    def _fits(self, levels: Box) -> Tensor:
        return ~levels.lacks_values()

    def _gaps(self, nearest: Tensor, points: Tensor, fits: Tensor) -> Tensor:
        return (nearest - points[:, None]).abs_().nan_to_num_().where(fits, torch.inf)


def build(box: Box, lowers: Tensor, uppers: Tensor) -> Levels:
    return Levels(*tables(box, lowers, uppers))


def tables(box: Box, lowers: Tensor, uppers: Tensor) -> list[Tensor]:
    """Returns the ends of the intervals in the box's precision, with an axis for the lanes."""
    rounded = rounded_inward(lowers, uppers, box.lower.dtype)
    return [ends.expand(len(box.lower), *ends.shape[-2:]) for ends in rounded]
