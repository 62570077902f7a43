"""A searched variable, and how its region is read from a call's values."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from dl2c_runtime.env import Env, rows
from dl2c_runtime.plan import Plan
from dl2c_runtime.regions.box import Box, rounded_inward
from dl2c_runtime.regions.region import Region, Restriction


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
    name: str
    shape: Callable[..., list[int]]  # of one sample, from the sizes
    sizes: Sequence[str] = ()
    kind: str = "real"  # or int or bool, which the search holds as whole reals
    lower: str | None = None  # the keys of its bounds
    upper: str | None = None
    within: Sequence[Within] = ()
    anchor: str | None = None  # the input that the region surrounds
    start: str | None = None  # in a query; minus infinity where no start is given
    update: Plan | None = None  # recomputes the parts that depend on other variables

    @property
    def key(self) -> str:
        return f"{self.name}*"

    @property
    def inhabited_key(self) -> str:
        return f"{self.key}.inhabited"

    def sample_shape(self, env: Env) -> list[int]:
        return self.shape(*[env[size] for size in self.sizes])

    def precision(self, usual: torch.dtype) -> torch.dtype:
        """Half precision has too few whole numbers."""
        return usual if self.kind == "real" else torch.promote_types(usual, torch.float32)

    def region(self, env: Env, dtype: torch.dtype) -> Region:
        """Its region for points of that precision. It also notes in `env` if that is inhabited."""
        if self.update:
            self.update(env)
        lower, upper = (
            env[key] if key else torch.full((), end, dtype=dtype, device=env.device)
            for key, end in ((self.lower, -math.inf), (self.upper, math.inf))
        )
        shape = env.batch, *self.sample_shape(env)
        box = Box(*(rows(end.expand(shape)) for end in rounded_inward(lower, upper, dtype)))
        anchor = rows(env[self.anchor]).to(dtype) if self.anchor else None
        region = Region.of(box, tuple(own.build(box, env) for own in self.within), anchor)
        env[self.inhabited_key] = region.inhabited()
        return region
