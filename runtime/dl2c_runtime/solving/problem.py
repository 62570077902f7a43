"""A query as its solvers see it: a function of one flat vector for each restart."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dl2c_runtime.env import BATCH, Env, per_sample, rows
from dl2c_runtime.models.calls import Call
from dl2c_runtime.searching.domain import Domain
from dl2c_runtime.searching.search import Search
from dl2c_runtime.searching.variable import Variable
from dl2c_runtime.solving.orders import Order

SLACK = "#slack"
_UNSEEN = 2**20  # the weights that a plain function is taken to have


class Finished(Exception):
    """An answer has passed its check, or the time is up."""


class Problem:
    def __init__(
        self,
        search: Search,
        env: Env,
        accepts: Callable[[dict[str, Any]], bool],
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
        self._is_chained = any(variable.update for variable in search.variables)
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
        self._keys = [variable.key for variable in search.variables]
        self._calls = [step for step in search.margin.steps if isinstance(step, Call)]
        self.has_models = bool(self._calls)
        self.has_start = any(variable.start for variable in search.variables)

    def resize(self, batch: int, slack: float | Tensor) -> None:
        """Sets the number of restarts that run at once."""
        if batch not in self._envs:
            env = self._envs[batch] = self._given.updated({BATCH: batch})
            self._search.setup(env)
            for variable in self._search.variables:
                shape = (batch, *variable.sample_shape(env))
                env[variable.key] = torch.zeros(shape, dtype=env.dtype, device=env.device)
                if not variable.update:
                    variable.store_domain(env, variable.domain(env, env[variable.key]))
        self.batch, self._env = batch, self._envs[batch]
        self._env[SLACK] = self.noise(batch).zero_().add_(slack)
        self._keep_boxes([self._domain(variable) for variable in self._search.variables])

    @property
    def cost(self) -> float:
        """Of the point just evaluated, in elements: its largest tensor, and its models' weights."""
        models = [self._given[call.model] for call in self._calls]
        weights = sum(
            sum(x.numel() for x in model.parameters()) if isinstance(model, nn.Module) else _UNSEEN
            for model in models
        )
        return max(x.numel() for x in self._env.values() if isinstance(x, Tensor)) + weights / 256

    @property
    def is_fixed(self) -> Tensor:
        """For each element, whether its box is the same at every point."""
        fixed = torch.tensor([not variable.update for variable in self._search.variables])
        return fixed.repeat_interleave(torch.tensor(self._counts)).to(self.lower.device)

    @property
    def is_empty(self) -> bool:
        fixed = [variable for variable in self._search.variables if not variable.update]
        return not all(self._env[variable.inhabited_key].all() for variable in fixed)

    def noise(self, *shape: int) -> Tensor:
        wide = torch.promote_types(self._given.dtype or torch.float32, torch.float32)
        return torch.rand(shape, generator=self._generator, dtype=wide, device=self._given.device)

    def start(self, as_given: bool, on_faces: bool = False) -> Tensor:
        """Random points, but for the elements that `init` sets if `as_given`.

        With `on_faces`, some elements lie on a bound, where a network's extremes often are.
        """
        parts = []
        for variable, shape, order in zip(
            self._search.variables, self._shapes, self._orders, strict=True
        ):
            noise = self.noise(self.batch, *shape)
            if on_faces:
                stretch = per_sample(1 + self.noise(self.batch) ** 2, noise)
                noise = torch.addcmul(torch.full_like(noise, 0.5), noise - 0.5, stretch).clamp(0, 1)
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
        parts, domains = [], []
        for variable, order, point in zip(
            self._search.variables, self._orders, self._split(points), strict=True
        ):
            domain = self._domain(variable)
            if order:
                point = order.apply(rows(point), rows(domain.lower), rows(domain.upper)).view_as(
                    point
                )
            parts.append(domain.project(point))
            domains.append(domain)
            self._env[variable.key] = parts[-1]
        if self._is_chained:
            self._keep_boxes(domains)
        return _joined(parts)

    def evaluate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """How far each point is from its aim, and the gradient. It raises `Finished`."""
        self._env.update(self.values(points))
        gradients = self._search.margin.value_and_grad(self._env, self._keys)
        distance = self._judged(points)
        return distance, _joined(gradients).to(distance.dtype).neg_().nan_to_num_(0.0, 1e30, -1e30)

    def screen(self, points: Tensor) -> Tensor:
        """As `evaluate`, without the gradient."""
        self._env.update(self.values(points))
        self._search.margin(self._env)
        return self._judged(points)

    def outputs(self, points: Tensor) -> Tensor:
        """All that the formula reads from its models, as one row for each point. It has a graph."""
        env = self._env
        with torch.enable_grad():
            env.update(self.values(points))
            for step in self._search.margin.steps[:-1]:
                step(env)
            outputs = _joined([env[x.key] for call in self._calls for x in call.outputs])
        self._search.margin.steps[-1](env)
        self._judged(points.detach())
        return outputs

    def values(self, points: Tensor) -> dict[str, Any]:
        return dict(zip(self._keys, self._split(points), strict=True))

    def _judged(self, points: Tensor) -> Tensor:
        """The distances just computed, after a check of the points that may be answers."""
        distance, satisfied = -self._env["#margin"].detach(), self._env["#satisfied"]
        self.evaluations += 1
        if self.evaluations == 1:
            self.first = points[:1]
        least, place = distance.min(0)
        if self.closest is None or float(least) < self._least:
            self._least, self.closest = float(least), points[int(place), None]
        candidates = satisfied.nonzero()[:, 0]
        if len(candidates):  # the deepest first, which rounding is the least likely to undo
            for row in candidates[distance[candidates].argsort(stable=True)[:4]].tolist():
                if self._accepts(self.values(points[row : row + 1])):
                    raise Finished
        if self._progress:
            self._progress(self.evaluations)
        if time.perf_counter() > self._deadline:
            raise Finished
        return distance.to(torch.promote_types(points.dtype, torch.float32))

    def _split(self, points: Tensor) -> list[Tensor]:
        parts = points.to(self._given.dtype).split(self._counts, 1)
        return [x.reshape(len(x), *shape) for x, shape in zip(parts, self._shapes, strict=True)]

    def _domain(self, variable: Variable) -> Domain:
        if not variable.update:
            return variable.stored_domain(self._env)[0]
        domain = variable.domain(self._env, self._env[variable.key])
        self._env[variable.inhabited_key] = domain.inhabited()
        return domain

    def _keep_boxes(self, domains: list[Domain]) -> None:
        """A domain that follows another variable has the box of the points last projected."""
        boxes = [
            (x.lower, x.upper, x.reach() if own.update else own.stored_domain(self._env)[1])
            for own, x in zip(self._search.variables, domains, strict=True)
        ]
        self.lower, self.upper, self.reach = (
            _joined(list(parts)) for parts in zip(*boxes, strict=True)
        )


def _joined(parts: list[Tensor]) -> Tensor:
    return rows(parts[0]) if len(parts) == 1 else torch.cat([rows(part) for part in parts], 1)
