"""Slopes for models that give none, from how their outputs change as each element moves."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dl2c_runtime.env import Env, widened
from dl2c_runtime.plan import Plan
from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.searching.space import joined

_LIFETIME = 5  # steps for which one estimate serves
_MOST_HELD = 2**26  # elements of an estimate


@dataclass
class Differences:
    """A linear model of the outputs, so that the rule's own gradient can weigh them at each step.

    An element moves across the whole region, since a short move may change nothing.
    """

    groups: int  # of neighbouring elements that move together, if there are more elements
    _age: int = 0
    _group_of: Tensor | None = None  # for each element
    _weights: Tensor | None = None  # how much of its group's move a unit change of an element is
    _changes: Tensor | None = None  # with the axes lane, group and output

    def take(self, lanes: Tensor) -> "Differences":
        if self._weights is None or self._changes is None:
            return replace(self)
        return replace(self, _weights=self._weights[lanes], _changes=self._changes[lanes])

    def renewed(self) -> "Differences":
        """Returns an estimator that has estimated nothing yet."""
        return Differences(self.groups)

    def plan(self, problem: Problem, points: Tensor) -> Plan:
        """Returns the margin's plan, with the estimated slopes on the models' outputs."""
        if self._age % _LIFETIME == 0:
            self._estimate(replace(problem, estimator=Differences(0)), points)
        self._age += 1
        *steps, last = problem.state.margin.steps
        return Plan(*steps, lambda env: self._add_slopes(problem, env), last)

    def _estimate(self, problem: Problem, points: Tensor) -> None:
        space, outputs = problem.space, problem.outputs(points)
        free = space.free
        count = max(1, min(self.groups, len(free), _MOST_HELD // max(1, outputs.numel())))
        group_of = self._group_of = free.new_zeros(space.size)
        group_of[free] = problem.arange(len(free)) * count // len(free)

        def by_group(values: Tensor) -> Tensor:
            return values.new_zeros(len(values), count).index_add_(1, group_of, values)[:, group_of]

        widths = 2 * space.scale(points)
        up, down = (widened((points + x).clamp(*space.box) - points) for x in (widths, -widths))
        moves = up.where(by_group(up + down) >= 0, down)
        self._weights = (moves / by_group(moves.square())).nan_to_num_(0.0, 0.0, 0.0)
        changes = []
        for groups, part in problem.repeated(count):
            is_moved = group_of == groups.start + problem.arange(len(groups))[:, None, None]
            moved = part.outputs(torch.addcmul(points, moves, is_moved).flatten(0, 1))
            changes.append(moved.unflatten(0, (len(groups), -1)) - outputs)
        self._changes = torch.cat(changes).nan_to_num_(0.0, 0.0, 0.0).transpose(0, 1).contiguous()

    def _add_slopes(self, problem: Problem, env: Env) -> None:
        assert self._group_of is not None and self._weights is not None
        assert self._changes is not None
        points = joined([env[variable.key] for variable in problem.space.variables])
        moved = ((points - points.detach()) * self._weights).to(self._changes.dtype)
        moved = moved.new_zeros(self._changes.shape[:2]).index_add(1, self._group_of, moved)
        keys = [output.key for call in problem.calls for output in call.outputs]
        zeros = (moved[:, None] @ self._changes)[:, 0].split(
            [env[key][0].numel() for key in keys], 1
        )
        for key, zero in zip(keys, zeros, strict=True):
            env[key] = env[key] + zero.reshape(env[key].shape).to(env[key].dtype)
