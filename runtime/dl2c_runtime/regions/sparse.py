"""Points that differ from a centre in only a few elements."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction


@dataclass(frozen=True)
class Sparse(Restriction):
    centre: Tensor
    most: Tensor  # elements that may differ, as one column

    def is_empty(self, box: Box) -> Tensor:
        return (self.centre.clamp(*box) != self.centre).sum(1) > self.most[:, 0]

    def project(self, points: Tensor, region: Region) -> Tensor:
        """Keeps the changes that save the most distance. Those that the box forces come first."""
        inside = points.clamp(*region.box)
        savings = (points - self.centre).square() - (points - inside).square()
        savings = savings.masked_fill_(self.centre.clamp(*region.box) != self.centre, torch.inf)
        ranks = savings.argsort(dim=1, descending=True, stable=True).argsort(1)
        return inside.where(ranks + 1 <= self.most, self.centre)

    def direction(
        self, steepest: Tensor, gradient: Tensor, points: Tensor, region: Region
    ) -> Tensor:
        # The size of a slope must survive the step, since the projection ranks by it.
        return (2 * gradient / gradient.abs().amax(1, keepdim=True)).nan_to_num_(0.0)


def build(box: Box, centre: Tensor, most: Tensor) -> Sparse:
    lanes = len(box.lower)
    return Sparse(centre.to(box.lower.dtype).expand_as(box.lower), most.expand(lanes)[:, None])
