"""The outer bounds of a claim's variables for each sample, side by side in one row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dl2c.proving.bounding.rounding_errors import (
    Arithmetic,
    halves,
    magnitude,
)
from dl2c_runtime.regions.ball import Ball
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction


@dataclass(frozen=True)
class Member:
    """One searched variable, whose elements are the columns `places` of the domain's box.

    A variable `follows` others if its ends depend on them. Its columns then run from 0 to 1, and
    say how far each element lies between its ends.
    """

    key: str
    places: slice
    shape: tuple[int, ...]
    dtype: torch.dtype
    restrictions: tuple[Restriction, ...] = ()
    follows: bool = False


@dataclass(frozen=True)
class Domain:
    """Where all of a claim's variables may lie. Each tensor has a row for each lane."""

    members: Sequence[Member]
    box: Box

    def take(self, lanes: Tensor, box: Box | None = None) -> "Domain":
        """Returns the domain of these lanes. `box`, if given, replaces their boxes."""
        members = [
            replace(x, restrictions=tuple(own.take(lanes) for own in x.restrictions))
            for x in self.members
        ]
        return Domain(members, box or Box(*(end[lanes] for end in self.box)))

    @property
    def is_restricted(self) -> bool:
        return any(x.restrictions for x in self.members)

    def narrowed(self) -> tuple[Box, Tensor]:
        """Returns the box shrunk to the restrictions, and flags the lanes with no point left."""
        regions = [self._region(member) for member in self.members]
        is_inhabited = torch.stack([region.inhabited() for region in regions]).all(0)
        ends = zip(*(region.box for region in regions), strict=True)
        return Box(*(torch.cat(end, 1) for end in ends)) & self.box, ~is_inhabited

    @cached_property
    def is_discrete(self) -> Tensor:
        """For each element, whether some lane allows only separate values, such as integers."""
        regions = [self._region(member) for member in self.members]
        grains = [torch.zeros_like(x.box.lower) if x.grain is None else x.grain for x in regions]
        return (torch.cat(grains, 1) > 0).any(0)

    def points(self, rows: Tensor) -> dict[str, Tensor]:
        """Splits flat points into the variables, by key. Those that follow others are left out."""
        own = (x for x in self.members if not x.follows)
        return {x.key: rows[:, x.places].to(x.dtype).reshape(len(rows), *x.shape) for x in own}

    @property
    def balls(self) -> list[tuple[slice, Ball]]:
        return [
            (x.places, own) for x in self.members for own in x.restrictions if type(own) is Ball
        ]

    def gain(self, slopes: Tensor, box: Box, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
        """Returns how much lower each row's maximum is within the balls than in the whole box.

        The second result is a point near that maximum.
        """
        centre, radius = halves(box)
        top = torch.addcmul(centre[:, None], slopes.sign(), radius[:, None])
        gains = torch.zeros_like(slopes[..., 0])
        for places, ball in self.balls:
            own, part = slopes[..., places], Box(*(end[:, places] for end in box))
            gain, peak = _gain_in_ball(own, top[..., places], part, ball, arithmetic)
            top[..., places] = peak.where(gain[..., None] > 0, top[..., places])
            gains = gains + gain
        return gains, top

    def _region(self, member: Member) -> Region:
        box = Box(*(end[:, member.places] for end in self.box))
        return Region.of(box, member.restrictions, None)


def _gain_in_ball(
    slopes: Tensor, corner: Tensor, box: Box, ball: Ball, arithmetic: Arithmetic
) -> tuple[Tensor, Tensor]:
    """Computes `Domain.gain` for one ball. `corner` is where each row peaks in the box.

    It is sound to bound any part of the slopes in the ball and the rest in the box, so the choice
    of `part` affects only how tight the result is.
    """
    centre, radius = ball.centre[:, None].to(slopes.dtype), ball.radius[:, None].to(slopes.dtype)
    sizes, room = slopes.abs(), (corner - centre) * slopes.sign()
    if ball.norm == 1:  # the steepest elements go to their ends, until the radius is spent
        ordered, order = sizes.sort(2, descending=True)
        spent = room.clamp(min=0).gather(2, order).cumsum(2)
        level = ordered.where(spent >= radius, 0).amax(2, keepdim=True)
        part = sizes.clamp(max=level)
        moves = room.where(sizes > level, 0)
        length = level
    else:  # all move in step with their slopes, and stop at their ends
        scale = radius / torch.linalg.vector_norm(sizes, 2, 2, True)
        for _ in range(4):
            is_stopped = sizes * scale > room
            left = radius.square() - room.where(is_stopped, 0).square().sum(2, keepdim=True)
            scale = left.clamp(min=0).sqrt() / torch.linalg.vector_norm(
                sizes * ~is_stopped, 2, 2, True
            )
        moves = torch.minimum(sizes * scale, room).nan_to_num(0.0)
        part = torch.minimum(sizes, room.clamp(min=0) / scale).nan_to_num(0.0)
        length = torch.linalg.vector_norm(part, 2, 2, True, dtype=torch.float64).to(part.dtype)
    error = 4 * arithmetic.total_error(slopes.shape[2])
    size = (part * (magnitude(box)[:, None] + centre.abs())).sum(2) + (length * radius)[..., 0]
    gain = (part * room).sum(2) - (length * radius)[..., 0] - error * size
    return gain.nan_to_num(0.0, 0.0, 0.0).clamp(min=0), centre + moves * slopes.sign()
