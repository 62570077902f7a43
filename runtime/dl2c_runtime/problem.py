"""A query as its solvers see it: a function of one flat vector for each restart."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from dl2c_runtime.domain import Domain
from dl2c_runtime.env import BATCH, DEVICE, DTYPE, Env, rows
from dl2c_runtime.orders import Order
from dl2c_runtime.search import Search
from dl2c_runtime.variable import Variable

SLACK = "#slack"


class Finished(Exception):
    """An answer has passed its check, or the time is up."""


class Problem:
    def __init__(
        self,
        search: Search,
        env: Env,
        accepts: Callable[[Env], bool],
        deadline: float,
        generator: torch.Generator | None,
        progress: Callable[[int], None] | None,
    ) -> None:
        self._search, self._given, self._accepts = search, env, accepts
        self._deadline, self._generator, self._progress = deadline, generator, progress
        self.evaluations = 0
        self.closest: Tensor | None = None
        self._least = math.inf
        self._envs: dict[int, Env] = {}
        self.resize(1, 0.0)
        self._shapes = [variable.sample_shape(self._env) for variable in search.variables]
        self._counts = [math.prod(shape) for shape in self._shapes]
        self._orders = [
            Order(self._env[v.before], self._env[v.after], self._env[v.strict], count)
            if v.before and v.after and v.strict
            else None
            for v, count in zip(search.variables, self._counts, strict=True)
        ]
        self.size = sum(self._counts)

    def resize(self, batch: int, slack: float) -> None:
        """Sets the number of restarts that run at once."""
        if batch not in self._envs:
            env = self._envs[batch] = self._given | {BATCH: batch}
            self._search.setup(env)
            for variable in self._search.variables:
                shape = (batch, *variable.sample_shape(env))
                env[variable.key] = torch.zeros(shape, dtype=env[DTYPE], device=env[DEVICE])
                if not variable.update:
                    variable.store_domain(env, variable.domain(env, env[variable.key]))
        self.batch, self._env = batch, self._envs[batch]
        self._env[SLACK] = self.noise(batch).fill_(slack)
        # A domain that follows another variable is no fixed box, so only `project` knows it.
        boxes = [self._box(variable) for variable in self._search.variables]
        self.lower, self.upper, self.reach = (
            _joined(list(parts)) for parts in zip(*boxes, strict=True)
        )

    @property
    def is_empty(self) -> bool:
        fixed = [variable for variable in self._search.variables if not variable.update]
        return not all(self._env[variable.inhabited_key].all() for variable in fixed)

    def noise(self, *shape: int) -> Tensor:
        wide = torch.promote_types(self._given[DTYPE], torch.float32)
        return torch.rand(shape, generator=self._generator, dtype=wide, device=self._given[DEVICE])

    def start(self, as_given: bool) -> Tensor:
        """Random points, but for the elements that `init` sets if `as_given`."""
        parts = []
        for variable, shape, order in zip(
            self._search.variables, self._shapes, self._orders, strict=True
        ):
            noise = self.noise(self.batch, *shape)
            if order:
                noise = (
                    (0.5 + order.ramps(self.noise, self.batch) / 2)
                    .clamp(0, 1)
                    .expand_as(rows(noise))
                    .view_as(noise)
                )
            point = self._domain(variable).sample(noise)
            if as_given and variable.start:
                given = self._env[variable.start]
                point = torch.where(given == -torch.inf, point, given).to(point.dtype)
            self._env[variable.key] = point  # a later variable's domain may follow it
            parts.append(point)
        return self.project(_joined(parts))

    def project(self, points: Tensor) -> Tensor:
        parts = []
        for variable, order, point in zip(
            self._search.variables, self._orders, self._split(points), strict=True
        ):
            domain = self._domain(variable)
            if order:
                point = order.apply(rows(point), rows(domain.lower), rows(domain.upper)).view_as(
                    point
                )
            parts.append(domain.project(point))
            self._env[variable.key] = parts[-1]
        return _joined(parts)

    def evaluate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """How far each point is from its aim, and the gradient. It raises `Finished`."""
        env, keys = self._env, [variable.key for variable in self._search.variables]
        env.update(zip(keys, self._split(points), strict=True))
        gradients = self._search.margin.value_and_grad(env, keys)
        distance = -env["#margin"]
        candidates = env["#satisfied"].nonzero()[:, 0].tolist()
        self.evaluations += 1
        if self.evaluations == 1:
            self.first = points[:1]
        for row in candidates[:4]:
            if self._accepts(self.values(points[row : row + 1])):
                raise Finished
        least, place = distance.min(0)
        if self.closest is None or float(least) < self._least:
            self._least, self.closest = float(least), points[int(place), None]
        if self._progress:
            self._progress(self.evaluations)
        if time.perf_counter() > self._deadline:
            raise Finished
        wide = torch.promote_types(points.dtype, torch.float32)
        return distance.to(wide), _joined(gradients).to(wide).neg_().nan_to_num_(0.0, 1e30, -1e30)

    def values(self, points: Tensor) -> Env:
        keys = [variable.key for variable in self._search.variables]
        return dict(zip(keys, self._split(points), strict=True))

    def _split(self, points: Tensor) -> list[Tensor]:
        parts = points.to(self._given[DTYPE]).split(self._counts, 1)
        return [x.reshape(len(x), *shape) for x, shape in zip(parts, self._shapes, strict=True)]

    def _domain(self, variable: Variable) -> Domain:
        if not variable.update:
            return variable.stored_domain(self._env)[0]
        domain = variable.domain(self._env, self._env[variable.key])
        self._env[variable.inhabited_key] = domain.inhabited()
        return domain

    def _box(self, variable: Variable) -> tuple[Tensor, Tensor, Tensor]:
        if variable.update:
            open_side = torch.full_like(self._env[variable.key], torch.inf)
            return -open_side, open_side, open_side
        domain, reach = variable.stored_domain(self._env)
        return domain.lower, domain.upper, reach


def _joined(parts: list[Tensor]) -> Tensor:
    return rows(parts[0]) if len(parts) == 1 else torch.cat([rows(part) for part in parts], 1)
