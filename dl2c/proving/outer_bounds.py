"""Works out the domain of a claim from the regions of its variables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dl2c.ir.rule import SearchedVariable
from dl2c.proving.bounding.exact_values import Exact, Level
from dl2c.proving.bounding.quantities import SearchedElements
from dl2c.proving.bounding.relaxation import Computation, Relaxation
from dl2c.proving.bounding.rounding_errors import (
    Arithmetic,
    Unbounded,
    halves,
    magnitude,
    next_outward,
    unit,
    without_nan,
)
from dl2c.proving.bounding.tensors import Bounded, bounded, exact_sum
from dl2c.proving.bounding.translation import Operand
from dl2c.proving.claims import OuterRegion
from dl2c.proving.domain import Domain, Member
from dl2c.proving.outward import ROOM
from dl2c.proving.tracing import Tracer, computed
from dl2c_runtime.regions.ball import Ball
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region, Restriction
from dl2c_runtime.searching.variable import Within

_ROUNDINGS_OF_ROOM = 4  # the value of `outward.ROOM`, in rounding errors
_ROUNDINGS_OF_AN_END = 3  # added to that where an end is computed in torch instead of bounded
_LOWER_ENDS, _UPPER_ENDS = ("lower", "lowers", "least"), ("upper", "uppers", "most", "radius")
_DOUBT_OF_UNITS = 4e-6  # how inexact an ellipsoid's units may be, which its spare room covers
Parts = Mapping[str, tuple[Box, Bounded]]  # each part of a region by name, with its bounds
_LEAST_NORMAL = 2.0**-126
_LONGEST_TOTAL = 128  # elements, beyond which the room that `Total.bounds` leaves is too little


class DomainBuilder:
    """Gives the tracer a bounded tensor for each variable, and the env a flag for its region."""

    def __init__(self, tracer: Tracer, likes: Mapping[str, Tensor]) -> None:
        """`likes` has a point of each variable by its key, for its shape and precision."""
        self._tracer, self._likes = tracer, likes
        self.source = SearchedElements(sum(x.shape[1:].numel() for x in likes.values()))
        self._members: list[Member] = []
        self._boxes: list[Box] = []

    def domain(self) -> Domain:
        ends = zip(*self._boxes, strict=True)
        return Domain(self._members, Box(*(torch.cat(end, 1) for end in ends)))

    def add(self, outer: OuterRegion, guards_claim: bool) -> None:
        """Adds the next variable. `guards_claim` says that the claim holds if its region is empty.

        Otherwise only the region's box is used, since restrictions could leave no point to check.
        """
        tracer, env, variable = self._tracer, self._tracer.env, outer.variable
        key, like = variable.node["key"], self._likes[variable.node["key"]]
        first, size = sum(x.lower.shape[1] for x in self._boxes), like.shape[1:].numel()
        member = Member(key, slice(first, first + size), tuple(like.shape[1:]), like.dtype)
        whole = Bounded(self.source, (self.source.size,), like.dtype)
        own = whole.at(torch.arange(first, first + size, device="cpu").view(1, *member.shape))
        env.dtype = like.dtype
        parts = dict(zip(outer.parts, map(bounded, self._parts(outer, like)), strict=True))
        is_inhabited = torch.ones(env.batch, dtype=torch.bool, device=env.device)
        if any(parts[name].level is Level.SEARCHED for name in ("lower", "upper") if name in parts):
            own, member = _between(own, parts), replace(member, follows=True)
            box = Box(*(like.new_full((env.batch, size), end).double() for end in (0, 1)))
        else:
            fixed = self._bounds({name: x for name, x in parts.items() if x.level < Level.SEARCHED})
            box, member = self.region(outer, member, fixed, guards_claim)
            is_inhabited = Region.of(box, member.restrictions, None).inhabited()
            if not (guards_claim or is_inhabited.all()):
                box = Box(*(end.where(is_inhabited[:, None], 0) for end in box))
        tracer.arguments[key], env[variable.inhabited_key] = own, is_inhabited
        self._members.append(member)
        self._boxes.append(box)

    def _parts(self, outer: OuterRegion, like: Tensor) -> Sequence[Operand]:
        """Returns the region's parts. A plain box is computed, which costs less than bounds."""
        tracer, env = self._tracer, self._tracer.env
        dtypes = {env[key].dtype for key in outer.results.reads} if outer.only_shifts else None
        is_computed = dtypes == {like.dtype} and like.dtype in (torch.float32, torch.float64)
        roundings = _ROUNDINGS_OF_ROOM + is_computed * _ROUNDINGS_OF_AN_END
        env[ROOM] = like.new_full((), roundings * unit(like.dtype))
        if not is_computed:
            return tracer.results(outer.results)
        tracer.coarsest = min(tracer.coarsest, like.dtype, key=lambda x: x.itemsize)
        found = zip(outer.parts, computed(outer.results, env.updated({})), strict=True)
        return [
            tracer.of_samples(x) if outer.variable.domain[name].batched else Exact.holding(x)
            for name, x in found
        ]

    def _bounds(self, parts: Mapping[str, Bounded]) -> Parts:
        tracer, computation = self._tracer, Computation([x.quantity for x in parts.values()])
        arithmetic = Arithmetic(torch.float64, tracer.env.device, tracer.coarsest)
        exacts = computation.recipes(tracer.supplied, tracer.env.device)
        at = Relaxation(computation, arithmetic, exacts).with_intervals().child().with_intervals()
        return {name: (at[x.quantity], x) for name, x in parts.items()}

    def region(
        self, outer: OuterRegion, member: Member, parts: Parts, is_restricted: bool
    ) -> tuple[Box, Member]:
        """Returns a box around the region, and the member with the restrictions that it can use."""
        env, variable = self._tracer.env, outer.variable
        ends = []
        for name, far in (("lower", -math.inf), ("upper", math.inf)):
            end = self._part(variable, parts, name)
            end = torch.full((), far, device=env.device) if end is None else end
            ends.append(end.expand(env.batch, *member.shape).reshape(env.batch, -1))
        box = on_floats(Box(*ends), member.dtype)
        places = range(len(variable.limits) if is_restricted else 0)
        found = (self._restriction(outer, place, parts, box, member.dtype) for place in places)
        restrictions = tuple(filter(None, found))
        grain, wider = (
            Region(box, restrictions).grain,
            _with_next(box, member.dtype, outer.strict_ends, outer.is_decimal),
        )
        if grain is not None:  # no value lies between whole numbers
            wider = Box(*(a.where(grain > 0, b) for a, b in zip(box, wider, strict=True)))
        return Region.of(wider, restrictions, None).box, replace(member, restrictions=restrictions)

    def _restriction(
        self, outer: OuterRegion, place: int, parts: Parts, box: Box, dtype: torch.dtype
    ) -> Restriction | None:
        """Builds one restriction, or returns None if its parts are not known well enough.

        Leaving one out is sound, since the domain only grows.
        """
        variable, limit = outer.variable, outer.variable.limits[place]
        names, settings = (
            {x: variable.part_name(place, x) for x in limit.names},
            dict(limit.settings),
        )
        if limit.kind == "ball" and parts.keys() >= {*names.values()}:
            centre, radius = parts[names["centre"]][0], parts[names["radius"]][0]
            return _ball(box, centre, radius, settings["norm"], dtype)
        values: dict[str, Any] = {x: self._part(variable, parts, own) for x, own in names.items()}
        if any(x is None for x in values.values()):
            return None
        if limit.kind == "total" and values["places"].shape[1] > _LONGEST_TOTAL:
            return None
        if "lowers" in values:
            table = on_floats(Box(values["lowers"], values["uppers"]), dtype)
            values["lowers"], values["uppers"] = _with_next(
                table, dtype, [outer.has_strict_tables] * 2, outer.is_decimal
            )
        within = Within(limit.kind, {name: name for name in values}, settings)
        return within.build(box, self._tracer.env.holding(values))

    def _part(self, variable: SearchedVariable, parts: Parts, name: str) -> Tensor | None:
        """Returns one part of a region as the runtime takes it, or None if it is not known.

        An end is rounded outward. Any other part must be exact.
        """
        if name not in parts:
            return None
        (box, own), role, lanes = parts[name], name.rpartition(".")[2], self._tracer.env.batch
        if role in _LOWER_ENDS + _UPPER_ENDS:
            value = without_nan(box)[role in _UPPER_ENDS]
        elif (box.upper - box.lower <= (role == "units") * _DOUBT_OF_UNITS * magnitude(box)).all():
            value = box.upper if own.dtype.is_floating_point else box.upper.to(own.dtype)
        else:
            return None
        if variable.domain[name].batched:
            return value.expand(lanes, -1).reshape(lanes, *own.shape[1:])
        return value.reshape(own.shape)


def on_floats(box: Box, dtype: torch.dtype) -> Box:
    """Returns the box rounded outward to values of that type, and held in float64."""
    nearest = Box(*(end.to(dtype) for end in box))
    below, above = next_outward(nearest)
    lower = below.where(nearest.lower > box.lower, nearest.lower)
    return Box(lower.double(), above.where(nearest.upper < box.upper, nearest.upper).double())


def _with_next(box: Box, dtype: torch.dtype, sides: Sequence[bool], moves_points: bool) -> Box:
    """Moves these sides out by one float, to cover the reals that a strict bound skipped.

    A strict bound of 0 skipped the denormals too. An element with only one value keeps it, unless
    `moves_points` is set.
    """
    ends = list(box)
    for side, new in enumerate(next_outward(Box(*(end.to(dtype) for end in box)))):
        if sides[side]:
            inward = ends[side] * (-1 if side else 1)
            new = new.double().masked_fill((inward > 0) & (inward <= _LEAST_NORMAL), 0)
            is_moved = inward.isfinite() & ((box.lower != box.upper) | moves_points)
            ends[side] = new.where(is_moved, ends[side])
    return Box(*ends)


def _ball(box: Box, centre: Box, radius: Box, norm: int, dtype: torch.dtype) -> Ball:
    """Returns a ball that is wider by the rounding of its norm and the doubt about its centre."""
    middle, doubt = (x.expand_as(box.lower) for x in halves(centre))
    share = 1 + 2 * (box.lower.shape[1] + 8) * unit(dtype)
    length = torch.linalg.vector_norm(doubt, norm, 1, keepdim=True)
    # Squares that underflow leave a norm at 0.
    return Ball(middle, (without_nan(radius).upper + length) * share + 1e-18, norm)


def _between(shares: Bounded, parts: Mapping[str, Bounded]) -> Bounded:
    """Returns `lower + shares * (upper - lower)`, the value of a variable that follows others."""
    if not ("lower" in parts and "upper" in parts):
        raise Unbounded("a variable's region is open on one side")
    lower, upper = (parts[name].expanded(shares.shape) for name in ("lower", "upper"))
    return replace(exact_sum(lower, shares * exact_sum(upper, lower, True)), dtype=shares.dtype)
