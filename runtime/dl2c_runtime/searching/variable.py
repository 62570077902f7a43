"""A searched variable, and how its region is read from a call's values."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dl2c_runtime.env import Env, rows
from dl2c_runtime.models.calls import input_dtypes
from dl2c_runtime.plan import Plan
from dl2c_runtime.records import Record
from dl2c_runtime.regions.ball import Ball
from dl2c_runtime.regions.box import Box, rounded_inward
from dl2c_runtime.regions.integers import Integers
from dl2c_runtime.regions.region import Region, Restriction
from dl2c_runtime.regions.whole_ball import WholeBall
from dl2c_runtime.stages.precision import has_float64


@dataclass(frozen=True)
class Within:
    """Says how to build one restriction. Its `kind` names a file in `regions/`."""

    kind: str
    parts: Mapping[str, str]  # the key of each tensor that it takes
    settings: Mapping[str, int] = field(default_factory=dict)

    def build(self, box: Box, env: Env) -> Restriction:
        module = importlib.import_module(f"dl2c_runtime.regions.{self.kind}")
        parts = {name: env[key] for name, key in self.parts.items()}
        return module.build(box, **parts, **self.settings)


@dataclass(frozen=True)
class Variable:
    """A searched variable, with the keys of the values that its region is built from."""

    name: str
    shape: Callable[..., list[int]]  # of one sample, from the sizes
    sizes: Sequence[str] = ()
    kind: str = "real"  # or int or bool, which the search holds as whole reals
    lower: str | None = None  # the keys of its bounds
    upper: str | None = None
    within: Sequence[Within] = ()
    anchor: str | None = None  # the input that the region surrounds
    start: str | None = None  # the key of a query's `init`, which is -inf where it sets nothing
    update: Plan | None = None  # recomputes the parts that depend on other variables
    # Each call that takes it unchanged: the model, its position, and the number of arguments.
    passed_to: Sequence[tuple[str, int, int]] = ()
    record: Record | None = None  # its fields, if it is a row of a table

    @property
    def key(self) -> str:
        return f"{self.name}*"

    @property
    def inhabited_key(self) -> str:
        return f"{self.key}.inhabited"

    def sample_shape(self, env: Env) -> list[int]:
        return self.shape(*[env[size] for size in self.sizes])

    def precision(self, usual: torch.dtype, env: Env) -> torch.dtype:
        """Returns the narrowest type that its models take if they all say, and otherwise `usual`.

        A variable of whole numbers is held as reals, in float32 at least.
        """
        types = self.input_dtypes(env)
        if types and None not in types:
            usual = min((_holder(x, env) for x in types if x), key=lambda x: x.itemsize)
        is_real = self.kind == "real" and not self._whole_ranges(env)
        return usual if is_real else torch.promote_types(usual, torch.float32)

    def input_dtypes(self, models: Mapping[str, Any]) -> list[torch.dtype | None]:
        """Returns the type that is taken at each place in `passed_to`, or None if unknown."""
        told = ((input_dtypes(models.get(name), n), place) for name, place, n in self.passed_to)
        return [types[place] if types else None for types, place in told]

    def _whole_ranges(self, env: Env) -> list[tuple[int, int]]:
        return [
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            for dtype in self.input_dtypes(env)
            if dtype and not dtype.is_floating_point
        ]

    def region(self, env: Env, dtype: torch.dtype) -> Region:
        """Returns its region for points of that type, and notes in `env` where it is not empty."""
        if self.update:
            self.update(env)
        lower, upper = (
            env[key] if key else torch.full((), end, dtype=dtype, device=env.device)
            for key, end in ((self.lower, -math.inf), (self.upper, math.inf))
        )
        shape = env.batch, *self.sample_shape(env)
        box = Box(*(rows(end.expand(shape)) for end in rounded_inward(lower, upper, dtype)))
        anchor = rows(env[self.anchor]).to(dtype) if self.anchor else None
        ranges = self._whole_ranges(env)
        for ends in ranges:
            least, most = torch.tensor(ends, dtype=torch.float64, device="cpu")
            own = rounded_inward(least, most, dtype)
            box = Box(box.lower.clamp(min=own.lower.item()), box.upper.clamp(max=own.upper.item()))
        restrictions = [own.build(box, env) for own in self.within]
        if ranges and self.kind == "real":
            restrictions = _with_whole_numbers(restrictions, box)
        region = Region.of(box, tuple(restrictions), anchor)
        env[self.inhabited_key] = region.inhabited()
        return region


def _with_whole_numbers(restrictions: list[Restriction], box: Box) -> list[Restriction]:
    every = box.lower.new_ones((), dtype=torch.bool).expand_as(box.lower)
    if len(restrictions) == 1 and isinstance(ball := restrictions[0], Ball):
        return [WholeBall(every, ball.centre, ball.radius, ball.norm)]
    return [*restrictions, Integers(every)]


def _holder(dtype: torch.dtype, env: Env) -> torch.dtype:
    """Returns the float type in which a search holds values of that type."""
    if dtype.is_floating_point:
        return dtype
    return torch.float64 if dtype.itemsize > 2 and has_float64(env.device) else torch.float32
