"""A partial order of a variable's elements, such as rows and columns that rise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.env import widened
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction, unit_rms

_GAP = 1e-5  # across a strict edge, for elements of size up to 1
_DRAWS = 9  # for the slopes of a random start
_MOST_POOLINGS = 32  # after which the envelopes do the rest
_MOST_SWEEPS = 30  # a grid needs two; a strict cycle never ends


class _Envelope:
    """Raises each element to the largest of those before it."""

    def __init__(self, before: Tensor, after: Tensor, strict: Tensor, count: int) -> None:
        self._before, self._after, self._strict = before, after, strict
        # Edges are split into forests, along which pointer doubling takes log(depth) steps.
        by_target = (after * count + before).argsort()
        targets = after[by_target]
        rank = torch.arange(len(after), device=after.device) - torch.searchsorted(targets, targets)
        self._jumps: list[tuple[Tensor, Tensor]] = []
        self.depths: list[Tensor] = []  # in each forest, from 0 to 1
        for forest in range(int(rank.max()) + 1 if len(rank) else 0):
            edges = by_target[rank == forest]
            parent = torch.arange(count, device=after.device).index_put_(
                (after[edges],), before[edges]
            )
            gaps = torch.zeros_like(parent).index_put_((after[edges],), strict[edges].long())
            depth = torch.zeros_like(parent).index_fill_(0, after[edges], 1)
            for _ in range(count.bit_length()):
                self._jumps.append((parent, gaps))
                if torch.equal(parent[parent], parent):
                    break
                parent, gaps, depth = parent[parent], gaps + gaps[parent], depth + depth[parent]
            self.depths.append(depth / depth.max())

    def __call__(self, points: Tensor, gap: Tensor) -> Tensor:
        for _ in range(_MOST_SWEEPS):
            for parent, gaps in self._jumps:
                points = torch.maximum(points, points.index_select(1, parent).addcmul_(gaps, gap))
            low, high = points.index_select(1, self._before), points.index_select(1, self._after)
            if not (low.addcmul_(self._strict, gap / 2) > high).any():
                break
        return points


class _Chains:
    """Isotonic regression, by pooling adjacent violators, where the order is a set of chains."""

    def __init__(self, places: Tensor, is_first: Tensor) -> None:
        self._places, self._is_first = places, is_first  # one chain after the other

    @classmethod
    def of(cls, before: Tensor, after: Tensor, count: int) -> "_Chains | None":
        """Returns the order as chains, or None if it branches."""
        places = torch.arange(count, device=after.device)
        longest = _Envelope(before, after, torch.ones_like(after, dtype=torch.bool), count)
        depth = longest(torch.zeros_like(places).float()[None], places.new_ones(()).float())[0]
        links = torch.stack([before, after])[:, depth[after] - depth[before] == 1].unique(dim=1)
        if any(len(ends.unique()) < len(ends) for ends in links):
            return None
        first = places.index_put((links[1],), links[0])
        for _ in range(count.bit_length()):
            first = first[first]
        places = (first * count + depth.long()).argsort()
        return cls(places, first[places] == places)

    def __call__(self, points: Tensor) -> Tensor:
        means = values = points[:, self._places]
        starts_pool = torch.ones_like(values, dtype=torch.bool)
        for _ in range(_MOST_POOLINGS):
            falls = (means.roll(1, 1) > means) & ~self._is_first
            if not falls.any():
                break
            pools = starts_pool.masked_fill_(falls, False).cumsum(1) - 1
            means = values.scatter_reduce(1, pools, values, "mean", include_self=False).gather(
                1, pools
            )
        return points.index_copy(1, self._places, means)


@dataclass(frozen=True)
class Order(Restriction):
    up: _Envelope
    down: _Envelope
    chains: _Chains | None
    is_ordered: Tensor  # for each element
    shared = ("is_ordered",)

    def bounds(self, box: Box) -> Box:
        no_gap = box.lower.new_zeros(())
        return Box(self.up(box.lower, no_gap), -self.down(-box.upper, no_gap))

    def project(self, points: Tensor, region: Region) -> Tensor:
        """Returns points that keep the order, and are near these.

        They are the mean of the envelopes from above and from below. On chains, isotonic regression
        comes first.
        """
        lower, upper = map(widened, region.box)
        inside = (self.chains(widened(points)) if self.chains else widened(points)).clamp(
            lower, upper
        )
        size = (inside * self.is_ordered).abs().amax(1, keepdim=True).clamp_(min=1e-3)
        gap = max(_GAP, 4 * torch.finfo(points.dtype).eps) * size
        if region.grain is not None:
            is_whole = ((region.grain == 1) | ~self.is_ordered).all(1, keepdim=True)
            inside, gap = (
                inside.round().where(is_whole & self.is_ordered, inside),
                gap.masked_fill(is_whole, 1),
            )
        ordered = (self.up(inside, gap) - self.down(-inside, gap)) / 2
        if region.grain is not None:
            ordered = ordered.floor().where(is_whole & self.is_ordered, ordered)
        # A clamp keeps the order only if the bounds have it too.
        return ordered.clamp(self.up(lower, gap), -self.down(-upper, gap)).to(points.dtype)

    def scattered(self, points: Tensor, noise: Tensor, region: Region) -> Tensor:
        """Returns points with random slopes, since long runs of noise project to flat ones."""
        count = int(self.is_ordered.sum())
        if count < _DRAWS:
            return points
        offset, *draws = noise[:, self.is_ordered][:, :_DRAWS].split(1, 1)
        total = offset - 0.5
        for depth, height, bend in zip(self.up.depths, draws[::2], draws[1::2], strict=False):
            ramp = 2 * height * depth ** (4 ** (2 * bend - 1))
            total = total + ramp - ramp.sum(1, keepdim=True) / count
        ramps = region.box.sample((0.5 + total / 2).clamp(0, 1), region.anchor, None)
        return ramps.where(self.is_ordered, points)

    def direction(
        self, steepest: Tensor, gradient: Tensor, points: Tensor, region: Region
    ) -> Tensor:
        # Signs that alternate along the order would cancel, whichever slope is the larger.
        slopes = unit_rms(region.box.unblocked(points, gradient) * self.is_ordered)
        return slopes.where(self.is_ordered, steepest)


def build(box: Box, before: Tensor, after: Tensor, strict: Tensor, admitted: Tensor) -> Order:
    """Returns the order that puts each element `before` below its `after`, where `admitted`."""
    count, edges = box.lower.shape[1], admitted & (before != after)
    before, after, strict = before[edges], after[edges], strict[edges]
    is_ordered = strict.new_zeros(count).index_fill_(0, torch.cat([before, after]), True)
    up, down = _Envelope(before, after, strict, count), _Envelope(after, before, strict, count)
    return Order(up, down, _Chains.of(before, after, count), is_ordered)
