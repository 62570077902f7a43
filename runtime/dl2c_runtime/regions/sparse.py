"""Points that differ from a centre in only a few elements."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.env import is_free_to_read
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction


@dataclass(frozen=True)
class Sparse(Restriction):
    centre: Tensor
    most: Tensor  # how many elements may differ, as one column

    def is_empty(self, box: Box) -> Tensor:
        return self._is_forced(box).sum(1) > self.most[:, 0]

    def project(self, points: Tensor, region: Region) -> Tensor:
        """Keeps the changes that save the most distance. Those that the box forces come first."""
        inside = points.clamp(*region.box)
        savings = (points - self.centre).square() - (points - inside).square()
        savings = savings.masked_fill_(self._is_forced(region.box), torch.inf)
        return inside.where(self._is_among_most(savings), self.centre)

    def direction(
        self, steepest: Tensor, gradient: Tensor, points: Tensor, region: Region
    ) -> Tensor:
        """Returns a step outward in the most promising elements, and to the centre in the rest."""
        far = region.box.upper.where(gradient > 0, region.box.lower)
        gains = gradient * (far - self.centre).where(far.isfinite(), steepest)
        back = ((self.centre - points) / (2 * region.reach)).nan_to_num_(0.0, 0.0, 0.0)
        return steepest.where(self._is_among_most(gains.nan_to_num_(0.0)), back.to(steepest.dtype))

    def _is_among_most(self, scores: Tensor) -> Tensor:
        """Returns, for each element, whether its score is among its lane's `most` highest."""
        count = scores.shape[1]
        if is_free_to_read(scores) and len(scores):  # so only the few best need sorting
            count = int(self.most.max().double().nan_to_num(count).clamp(0, count))
        is_kept = torch.arange(1, count + 1, device=scores.device) <= self.most
        return is_kept.new_zeros(scores.shape).scatter_(1, scores.topk(count)[1], is_kept)

    def _is_forced(self, box: Box) -> Tensor:
        return (self.centre < box.lower) | (self.centre > box.upper)


def build(box: Box, centre: Tensor, most: Tensor) -> Sparse:
    lanes = len(box.lower)
    return Sparse(centre.to(box.lower.dtype).expand_as(box.lower), most.expand(lanes)[:, None])
