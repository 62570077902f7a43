"""Groups of elements with a fixed or bounded sum: shares, a budget, or a one-hot category."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.env import is_free_to_read, widened
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction, unit_rms
from dl2c_runtime.stages.precision import has_float64

_LONG_GROUP = 2**12  # elements


@dataclass(frozen=True)
class Total(Restriction):
    places: Tensor  # of the elements, with a row for each group
    least: Tensor  # with the axes lane, group, and one of size 1
    most: Tensor
    shared = ("places",)
    is_discrete = True

    def bounds(self, box: Box) -> Box:
        """Narrows each element to what the others leave of the total, allowing for rounding."""
        lower, upper = (widened(end[:, self.places]) for end in box)
        ends = []
        for own, other, total, sign in (
            (lower, upper, self.least, -1),
            (upper, lower, self.most, 1),
        ):
            room = 1e-5 * (total.abs() + other.abs().sum(2, keepdim=True))
            left = total - (other.sum(2, keepdim=True) - other) + sign * room
            ends.append(left.where(sign * left < sign * own, own))
        return Box(*(self._placed(old, new) for old, new in zip(box, ends, strict=True)))

    def project(self, points: Tensor, region: Region) -> Tensor:
        if (found := self._well_inside(points, region)) is not None:
            return found
        values, lower, upper = (widened(x[:, self.places]) for x in (points, *region.box))
        inside, is_whole = values.clamp(lower, upper), self._is_whole(region)
        totals = inside.round().where(is_whole, inside).sum(2, keepdim=True)
        totals = totals.clamp(self.least, self.most)
        far = 2 * (totals.abs() + (values.abs() + inside.abs()).sum(2, keepdim=True))
        lower, upper = lower.maximum(-far), upper.minimum(far)  # in place of open sides
        values = _levelled(values, lower, upper, totals)
        # Multiples of this step add up exactly, in any order.
        _, exponent = torch.frexp(values.abs().sum(2, keepdim=True) * 1.001)
        step = torch.exp2(exponent.to(values.dtype)) * torch.finfo(points.dtype).eps / 2
        step = step.clamp(min=torch.finfo(values.dtype).tiny).maximum(is_whole)
        steps = (
            (totals / step).round().clamp((self.least / step).ceil(), (self.most / step).floor())
        )
        return self._placed(
            points, _apportioned(values / step, lower / step, upper / step, steps) * step
        )

    def scattered(self, points: Tensor, noise: Tensor, region: Region) -> Tensor:
        """Scales exponential draws to the total, which spreads the shares uniformly."""
        lower, values = widened(region.box.lower[:, self.places]), points[:, self.places]
        draws = -noise[:, self.places].clamp(1e-7, 1 - 1e-7).log()
        spare = self.most - lower.sum(2, keepdim=True)
        shares = lower + spare * draws / draws.sum(2, keepdim=True)
        total = values.sum(2, keepdim=True)
        is_needed = (total > self.most) | (self.least == self.most)
        return self._placed(points, shares.where(is_needed & shares.isfinite(), values))

    def direction(
        self, steepest: Tensor, gradient: Tensor, points: Tensor, region: Region
    ) -> Tensor:
        slopes = gradient[:, self.places].nan_to_num(0.0)
        slopes = slopes - slopes.mean(2, keepdim=True) * (self.least == self.most)
        best = slopes.where(self._allowed(region), -torch.inf).argmax(2, keepdim=True)
        to_best = torch.full_like(slopes, -1).scatter_(2, best, 2)
        slopes = unit_rms(slopes.flatten(0, 1)).view_as(slopes)
        return self._placed(steepest, to_best.where(self._is_category(region), slopes))

    def choices(self, region: Region) -> Tensor:
        counts = self._allowed(region).sum(2, keepdim=True)
        return counts.float().where(self._is_category(region), 1)[:, :, 0]

    def chosen(self, picks: Tensor, region: Region) -> Box:
        allowed, is_category = self._allowed(region), self._is_category(region)
        hot = (allowed & (allowed.cumsum(2) == picks[:, :, None] + 1)).to(region.box.lower.dtype)
        return Box(
            *(self._placed(x, hot.where(is_category, x[:, self.places])) for x in region.box)
        )

    def _well_inside(self, points: Tensor, region: Region) -> Tensor | None:
        """Moves long groups of reals a little inside their bounds, with no sorting, if it can."""
        is_long = self.places.shape[1] >= _LONG_GROUP and widened(points) is points
        if not (is_long and region.grain is None and is_free_to_read(points)):
            return None
        values, lower, upper = (x[:, self.places] for x in (points, *region.box))
        inside = values.clamp(lower, upper)
        room = 4 * torch.finfo(points.dtype).eps * inside.abs().sum(2, keepdim=True)
        room = torch.minimum(room, (self.most - self.least) / 2)
        totals = inside.sum(2, keepdim=True).clamp(self.least + room, self.most - room)
        found, is_exact = _shared_out(values, lower, upper, totals)
        is_met = is_exact & ((found.sum(2, keepdim=True) - totals).abs() < room / 2)
        return self._placed(points, found) if is_met.all() else None

    def _is_whole(self, region: Region) -> Tensor:
        if region.grain is None:
            return torch.zeros_like(self.most, dtype=torch.bool)
        lower, upper = region.box
        is_whole = (region.grain >= 1) | (lower == upper) & (lower == lower.round())
        return is_whole[:, self.places].all(2, keepdim=True)

    def _is_category(self, region: Region) -> Tensor:
        is_count = self._is_whole(region) & (region.box.lower[:, self.places] >= 0).all(
            2, keepdim=True
        )
        return is_count & (self.least == 1) & (self.most == 1)

    def _allowed(self, region: Region) -> Tensor:
        return region.box.upper[:, self.places] >= 1

    def _placed(self, points: Tensor, groups: Tensor) -> Tensor:
        return points.index_copy(1, self.places.flatten(), groups.flatten(1).to(points.dtype))


def build(box: Box, places: Tensor, least: Tensor, most: Tensor) -> Total:
    shape, dtype = (len(box.lower), len(places)), widened(box.lower).dtype
    return Total(places, *(end.to(dtype).expand(shape)[:, :, None] for end in (least, most)))


def _levelled(values: Tensor, lower: Tensor, upper: Tensor, totals: Tensor) -> Tensor:
    """Returns the values shifted alike and clamped, so that they have the total."""
    found, is_exact = _shared_out(values, lower, upper, totals)
    if is_free_to_read(found) and is_exact.all():
        return found
    # Sorting finds the elements that meet a bound, but its sums lose much where sides are open.
    is_long = values.shape[2] >= _LONG_GROUP and has_float64(values.device)
    given = (x.double() if is_long else x for x in (values, lower, upper, totals))
    shifted = values + _shift_by_sorting(*given).to(values.dtype)
    return found.where(is_exact, _shared_out(shifted, lower, upper, totals)[0])


def _shared_out(
    values: Tensor, lower: Tensor, upper: Tensor, totals: Tensor
) -> tuple[Tensor, Tensor]:
    """Shares what the total lacks among the elements within their bounds.

    It also says where that gives the total, since no element has met or left a bound.
    """
    inside = values.clamp(lower, upper)
    is_free, lacking = inside == values, totals - inside.sum(2, keepdim=True)
    counts = is_free.sum(2, keepdim=True)
    moved = values + lacking / counts.clamp(min=1)
    found = moved.clamp(lower, upper)
    is_exact = (found == moved.where(is_free, inside)).all(2, keepdim=True)
    return found, is_exact & (counts > 0)


def _shift_by_sorting(values: Tensor, lower: Tensor, upper: Tensor, totals: Tensor) -> Tensor:
    # The sum is piecewise linear in the shift, with a kink where an element meets a bound.
    kinks, order = torch.cat([lower - values, upper - values], 2).sort(dim=2, stable=True)
    slopes = torch.where(order < values.shape[2], 1, -1).cumsum(2)[:, :, :-1]
    widths = kinks.diff(dim=2)
    rises = slopes * widths
    needed = totals - lower.sum(2, keepdim=True) - (rises.cumsum(2) - rises)
    covered = (needed / slopes).nan_to_num_(0.0).clamp_(min=0).minimum(widths)
    return kinks[:, :, :1] + covered.sum(2, keepdim=True)


def _apportioned(values: Tensor, lower: Tensor, upper: Tensor, totals: Tensor) -> Tensor:
    """Rounds the values to integers that keep the total, the largest remainders upward."""
    least, most = (end.clamp(-(2.0**55), 2.0**55).long() for end in (lower.ceil(), upper.floor()))
    most = most.maximum(least)
    units = values.floor().long().clamp(least, most)
    order = (values - units).argsort(dim=2, descending=True, stable=True)
    for limit in (1, None):  # a second pass takes up what rounding errors have left over
        missing = totals.long() - units.sum(2, keepdim=True)
        room = torch.where(missing > 0, most - units, units - least).minimum(missing.abs())
        room = room.gather(2, order).clamp_(0, limit)
        given = (missing.abs() - (room.cumsum(2) - room)).clamp_(min=0).minimum(room)
        units = units.scatter_add(2, order, given * missing.sign())
    return units
