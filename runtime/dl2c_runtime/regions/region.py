"""A region: a box, and the restrictions that leave only some of its points."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from dl2c_runtime.env import taken
from dl2c_runtime.regions.box import Box, Spread

_MOST_DRAWN_CHOICES = 2**16  # beyond which the noise of one element is too coarse to choose


@dataclass(frozen=True)
class Restriction:
    """One kind of limit within a box. A kind overrides only the methods that it affects.

    Its file also has a function `build`, which takes the box, then the parts that the compiler's
    file of the same name gives. Projections need not be exact, except that of a lone ball: the
    compiler keeps a check of each restriction in the formula.
    """

    shared: ClassVar[tuple[str, ...]] = ()  # the tensors that have no row for each lane
    is_discrete: ClassVar[bool] = False  # it implements `choices` and `chosen`

    def bounds(self, box: Box) -> Box:
        """Returns a smaller box that still holds every point."""
        return box

    def is_empty(self, box: Box) -> Tensor | bool:
        """Returns, for each lane, whether it is certain that no point of the box is allowed."""
        return False

    def grain(self, box: Box) -> Tensor | None:
        """Returns each element's least step that is sure to reach another value, or 0."""
        return None

    def reach(self, half_widths: Tensor) -> Tensor:
        """Returns half of each element's range, given half the box's widths."""
        return half_widths

    def project(self, points: Tensor, region: "Region") -> Tensor:
        """Returns allowed points near these. `Region.project` then clamps them to the box."""
        raise NotImplementedError

    def scattered(self, points: Tensor, noise: Tensor, region: "Region") -> Tensor:
        """Turns points that are spread over the box into ones that spread well once projected."""
        return points

    def direction(
        self, steepest: Tensor, gradient: Tensor, points: Tensor, region: "Region"
    ) -> Tensor:
        """Returns the direction of a step. Override it where `steepest` suits `project` badly."""
        return steepest

    def choices(self, region: "Region") -> Tensor:
        """Returns the number of alternatives of each independent choice, one choice a column."""
        raise NotImplementedError

    def chosen(self, picks: Tensor, region: "Region") -> Box:
        """Returns the box that is left once each choice takes its pick, counted from 0."""
        raise NotImplementedError

    def around(self, points: Tensor, box: Box) -> Box | None:
        """Returns a box to search in place of this restriction, if a step should not leave it."""
        return None

    def by_lane(self) -> dict[str, Tensor]:
        """Returns its tensors that have a row for each lane."""
        own = {x.name: getattr(self, x.name) for x in fields(self) if x.name not in self.shared}
        return {name: value for name, value in own.items() if isinstance(value, Tensor)}

    def take(self, lanes: Tensor) -> Self:
        """Returns the restriction for these lanes, which may repeat."""
        return replace(self, **{name: taken(x, lanes) for name, x in self.by_lane().items()})


@dataclass(frozen=True)
class Region:
    """Where one variable may lie. Its points have a row of elements for each lane of a search."""

    box: Box  # the outer bounds
    restrictions: tuple[Restriction, ...] = ()
    anchor: Tensor | None = None  # the input that it surrounds

    @classmethod
    def of(cls, box: Box, restrictions: tuple[Restriction, ...], anchor: Tensor | None) -> "Region":
        """Returns the region, with its box narrowed to the bounds of each restriction."""
        # Twice, since one restriction may shrink the box to ends that another rules out.
        for restriction in restrictions * min(2, len(restrictions)):
            box = restriction.bounds(box)
        return cls(box, restrictions, anchor)

    def inhabited(self) -> Tensor:
        """Returns, for each lane, False if the region is known to hold no point."""
        empty = self.box.is_empty()
        for restriction in self.restrictions:
            empty |= restriction.is_empty(self.box)
        return ~empty

    @cached_property
    def reach(self) -> Tensor:
        """Returns half the region's width in each element. It is infinite where a side is open."""
        reach = self.box.half_widths()
        for restriction in self.restrictions:
            reach = restriction.reach(reach)
        return reach

    @cached_property
    def grain(self) -> Tensor | None:
        """Returns each element's least step that is sure to reach another value, or 0."""
        grains = [own for x in self.restrictions if (own := x.grain(self.box)) is not None]
        return torch.stack(grains).amax(0) if grains else None

    def project(self, points: Tensor) -> Tensor:
        """Returns the nearest points of the region that it finds, in the variable's precision."""
        points = points.to(self.box.lower.dtype)
        for restriction in self.restrictions if points.numel() else ():
            points = restriction.project(points, self)
        return points.clamp(*self.box)

    def scattered(self, noise: Tensor, spread: Spread | None = None) -> Tensor:
        """Returns points to project, from noise that is uniform in [0, 1]."""
        case = self
        for place, restriction in enumerate(self.restrictions):
            if restriction.is_discrete:
                counts = restriction.choices(case)
                # The low bits of the noise choose, so that a choice does not set a position too.
                shares = (noise[:, : counts.shape[1]] * (61 + 2 * place)).frac_()
                can_draw = (counts <= _MOST_DRAWN_CHOICES).all(1, keepdim=True)
                box = restriction.chosen((shares * counts).nan_to_num_(0.0, 0.0).floor_(), case)
                ends = (new.where(can_draw, old) for new, old in zip(box, case.box, strict=True))
                case = replace(case, box=Box(*ends))
        points = case.box.sample(noise, self.anchor, spread)
        for restriction in self.restrictions:
            points = restriction.scattered(points, noise, self)
        return points

    def direction(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Returns the direction of steepest ascent in the region's norm, in units of its reach."""
        steepest = gradient.sign()
        for restriction in self.restrictions:
            steepest = restriction.direction(steepest, gradient, points, self)
        return steepest

    def around(self, points: Tensor) -> "Region":
        """Returns the part that steps from these points should stay in, such as a union's box."""
        boxes = [x.around(points, self.box) for x in self.restrictions]
        if not any(boxes):
            return self
        box = self.box
        for own in filter(None, boxes):
            box &= own
        others = (x for x, own in zip(self.restrictions, boxes, strict=True) if not own)
        return Region.of(box, tuple(others), self.anchor)

    def take(self, lanes: Tensor) -> "Region":
        return Region(
            Box(*(taken(end, lanes) for end in self.box)),
            tuple(restriction.take(lanes) for restriction in self.restrictions),
            None if self.anchor is None else taken(self.anchor, lanes),
        )


def unit_rms(vectors: Tensor) -> Tensor:
    """Scales each row so that its elements that are not 0 have a root mean square of 1."""
    vectors = (vectors / vectors.abs().amax(1, keepdim=True)).nan_to_num_(0.0)
    mean = vectors.square().sum(1, keepdim=True) / (vectors != 0).sum(1, keepdim=True)
    return (vectors * mean.rsqrt()).nan_to_num_(0.0)
