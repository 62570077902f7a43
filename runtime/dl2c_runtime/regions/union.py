"""A union of boxes."""

from dataclasses import dataclass

from torch import Tensor

from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.levels import Levels, tables
from dl2c_runtime.regions.region import Region


@dataclass(frozen=True)
class Union(Levels):
    """A union of boxes, held as `Levels` in which every element picks the same level."""

    def grain(self, box: Box) -> None:  # type: ignore[override]
        return None

    def choices(self, region: Region) -> Tensor:
        return self._within(region.box)[1].sum(1).float()

    def around(self, points: Tensor, box: Box) -> Box:
        boxes, fits = self._within(box)
        gaps = self._gaps(points[:, None].clamp(*boxes), points, fits)
        # Where boxes overlap, the largest leaves the most room.
        sizes = boxes.half_widths().nan_to_num_().sum(2, keepdim=True)
        nearest = sizes.where(gaps == gaps.amin(1, keepdim=True), -1).argmax(1, keepdim=True)
        return Box(*(ends.take_along_dim(nearest, 1)[:, 0] for ends in boxes))

    def _fits(self, levels: Box) -> Tensor:
        return super()._fits(levels).all(2, keepdim=True)

    def _gaps(self, nearest: Tensor, points: Tensor, fits: Tensor) -> Tensor:
        return super()._gaps(nearest, points, fits).sum(2, keepdim=True)


def build(box: Box, lowers: Tensor, uppers: Tensor) -> Union:
    return Union(*tables(box, lowers, uppers))
