"""The regions of all the variables of a search, side by side."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dl2c_runtime.env import BATCH, Env, rows, taken
from dl2c_runtime.regions.box import Box, Spread
from dl2c_runtime.regions.region import Region
from dl2c_runtime.searching.variable import Variable


@dataclass
class Space:
    """A point is one row, with the elements of each variable in turn.

    Each row belongs to a *lane*: one sample, one restart, or one case of a discrete region. The
    region of a variable that follows others is that of the points last projected or placed.
    """

    variables: Sequence[Variable]
    regions: list[Region]
    env: Env  # what an evaluation reads, with a row for each lane
    shared: Collection[str]  # the keys of the tensors that all lanes share instead

    def __post_init__(self) -> None:
        self.shapes = [variable.sample_shape(self.env) for variable in self.variables]
        self.counts = [math.prod(shape) for shape in self.shapes]
        self.lanes, self.size = self.env[BATCH], sum(self.counts)
        self.is_chained = any(variable.update for variable in self.variables)
        self.is_box = not (self.is_chained or any(x.restrictions for x in self.regions))

    @classmethod
    def of(
        cls,
        variables: Sequence[Variable],
        dtypes: Sequence[torch.dtype],
        env: Env,
        shared: Collection[str],
        setup: Env,
    ) -> "Space":
        """Builds the space of these variables. `setup` holds the regions' fixed parts."""
        regions = []
        for variable, dtype in zip(variables, dtypes, strict=True):
            if variable.update and variable.anchor:
                env[variable.anchor] = setup[variable.anchor]
            regions.append(variable.region(source := env if variable.update else setup, dtype))
            env[variable.inhabited_key] = source[variable.inhabited_key]
            if any(later.update for later in variables):  # a later region is built from this point
                point = regions[-1].project(torch.zeros_like(regions[-1].box.lower))
                env[variable.key] = point.view(len(point), *variable.sample_shape(env))
        return cls(variables, regions, env, shared)

    @cached_property
    def box(self) -> Box:
        return Box(*(joined(ends) for ends in zip(*(x.box for x in self.regions), strict=True)))

    @cached_property
    def reach(self) -> Tensor:
        return joined([region.reach for region in self.regions])

    @cached_property
    def grain(self) -> Tensor | None:
        if all(region.grain is None for region in self.regions):
            return None
        return joined(
            [torch.zeros_like(x.reach) if x.grain is None else x.grain for x in self.regions]
        )

    @cached_property
    def free(self) -> Tensor:
        """The places of the elements that can move in some lane. This waits for the device."""
        return ((self.box.lower < self.box.upper).any(0) | self.follows).nonzero()[:, 0]

    @cached_property
    def is_open(self) -> bool:
        """Whether some side has no bound. This waits for the device."""
        if not self.box.lower.numel() or all(math.isfinite(end.sum().item()) for end in self.box):
            return False
        return bool((self.reach == math.inf).any())

    @property
    def follows(self) -> Tensor:
        """For each element, whether its region depends on other variables."""
        flags = [bool(variable.update) for variable in self.variables]
        parts = zip(self.counts, flags, strict=True)
        return torch.cat([torch.full([n], flag, device=self.env.device) for n, flag in parts])

    @property
    def fixed_box(self) -> Box:
        """Bounds that hold wherever the other variables go."""
        if not self.is_chained:
            return self.box
        lower, upper = self.box
        return Box(
            lower.masked_fill(self.follows, -math.inf), upper.masked_fill(self.follows, math.inf)
        )

    def scale(self, points: Tensor) -> Tensor:
        """Returns a length for each element: its reach, or the point's size if a side is open."""
        return self.reach.where(self.reach != math.inf, points.abs().clamp(min=1))

    def beside_bounds(self, points: Tensor) -> Tensor:
        """Returns the points with their bounds, which give a check of rounding its scale near 0."""
        return torch.cat([points, *self.box], 1)

    def values(self, points: Tensor) -> dict[str, Tensor]:
        """Returns each variable by its key, in its own shape and precision."""
        parts = zip(self.variables, self.regions, self.split(points), self.shapes, strict=True)
        return {
            variable.key: part.to(region.box.lower.dtype).reshape(len(part), *shape)
            for variable, region, part, shape in parts
        }

    def placed(self, points: Tensor) -> Env:
        """Returns a new env with the variables at these points."""
        if self.is_chained:
            self._each(lambda region, part: part.to(region.box.lower.dtype), points)
        return self.env.updated(self.values(points))

    def project(self, points: Tensor) -> Tensor:
        return self._each(Region.project, points)

    def stepped(self, points: Tensor) -> Tensor:
        """Projects the result of a step. A variable that follows others is carried along first."""
        return self._each(Region.project, points, carries=True)

    def with_pull_of_followers(self, points: Tensor, gradient: Tensor) -> Tensor:
        """Adds to each variable's slope that of the variables which it carries along."""
        slopes, parts = list(self.split(gradient)), self.split(points)
        for index in reversed(range(len(slopes))):
            variable, region = self.variables[index], self.regions[index]
            if not variable.update:
                continue
            values = list(self.values(points).items())[:index]
            env = self.env.updated({key: x.detach().requires_grad_() for key, x in values})
            env.backend, leaves = "torch", [env[key] for key, _ in values]  # for plain autograd
            with torch.enable_grad():
                box = variable.region(env, region.box.lower.dtype).box
                pull = (_shift(parts[index], region.box, box) * slopes[index]).sum()
            if pull.requires_grad:
                pulls = torch.autograd.grad(pull, leaves, materialize_grads=True)
                slopes[:index] = [
                    a + rows(b).nan_to_num(0.0) for a, b in zip(slopes, pulls, strict=False)
                ]
        return joined(slopes)

    def sample(self, noise: Tensor, spread: Spread | None = None) -> Tensor:
        """Returns points of the space, given noise that is uniform in [0, 1]."""
        return self._each(lambda region, own: region.project(region.scattered(own, spread)), noise)

    def scattered(self, noise: Tensor) -> Tensor:
        """Returns random points as `sample` does, but leaves their projection to the caller."""
        parts = zip(self.regions, self.split(noise), strict=True)
        return joined([region.scattered(own) for region, own in parts])

    def toward_anchors(self, points: Tensor, kept: Tensor | float) -> Tensor:
        """Moves each variable toward the input that it surrounds, keeping a share of the offset."""
        if all(region.anchor is None for region in self.regions):
            return points

        def nearer(region: Region, part: Tensor) -> Tensor:
            if region.anchor is not None:
                moved = region.anchor + (part - region.anchor) * kept
                part = moved.where(moved.isfinite(), part)
            return region.project(part)

        return self._each(nearer, points)

    def direction(self, points: Tensor, gradient: Tensor) -> Tensor:
        parts = zip(self.regions, self.split(points), self.split(gradient), strict=True)
        return joined([region.direction(part, slope) for region, part, slope in parts])

    def around(self, points: Tensor) -> "Space":
        """Returns the part that steps from these points should stay in, such as a union's box."""
        if self.is_box:
            return self
        parts = zip(self.regions, self.split(points), strict=True)
        regions = [region.around(part) for region, part in parts]
        is_same = not self.is_chained and all(map(operator.is_, regions, self.regions))
        return self if is_same else replace(self, regions=regions)

    def take(self, lanes: Tensor) -> "Space":
        """Returns a space with these lanes, which may repeat."""
        values = {
            key: taken(x, lanes) if isinstance(x, Tensor) and key not in self.shared else x
            for key, x in self.env.items()
        }
        env = self.env.holding(values | {BATCH: len(lanes)})
        return replace(self, regions=[region.take(lanes) for region in self.regions], env=env)

    def discrete(self) -> Iterator[tuple[int, int]]:
        """Yields the place of each restriction that offers choices: its region's, then its own."""
        for index, (variable, region) in enumerate(zip(self.variables, self.regions, strict=True)):
            for place, restriction in enumerate(() if variable.update else region.restrictions):
                if restriction.is_discrete:
                    yield index, place

    def narrowed(self, index: int, box: Box) -> "Space":
        """Returns a space in which the variable at `index` has this box."""
        regions = list(self.regions)
        regions[index] = replace(regions[index], box=box)
        return replace(self, regions=regions, env=self.env.updated({}))

    def split(self, points: Tensor) -> Sequence[Tensor]:
        return points.split(self.counts, 1) if len(self.counts) > 1 else [points]

    def _each(
        self, move: Callable[[Region, Tensor], Tensor], points: Tensor, carries: bool = False
    ) -> Tensor:
        """Moves each variable in turn, so that a later one's region can follow it."""
        parts = []
        for index, (variable, part) in enumerate(
            zip(self.variables, self.split(points), strict=True)
        ):
            if variable.update:
                old = self.regions[index].box
                self.regions[index] = variable.region(self.env, old.lower.dtype)
                part = part.nan_to_num(0.0, 0.0, 0.0)  # its last region may have been empty
                part = part + _shift(part, old, self.regions[index].box) if carries else part
                for name in ("box", "reach", "grain", "is_open"):
                    vars(self).pop(name, None)
            parts.append(move(self.regions[index], part))
            if self.is_chained:
                self.env[variable.key] = parts[-1].reshape(len(part), *self.shapes[index])
        return joined(parts)


def _shift(points: Tensor, old: Box, new: Box) -> Tensor:
    """Returns how far the points must move to keep their relative place when their box moves."""
    share = ((points - old.lower) / (old.upper - old.lower)).clamp(0, 1).nan_to_num(0.5)
    share = share.masked_fill(old.lower.isinf(), 1).masked_fill(old.upper.isinf(), 0)
    lower, upper = ((a - b).nan_to_num(0.0, 0.0, 0.0) for a, b in zip(new, old, strict=True))
    return lower + share * (upper - lower)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Joins the tensors into one, with a row for each lane."""
    return rows(parts[0]) if len(parts) == 1 else torch.cat([rows(part) for part in parts], 1)
