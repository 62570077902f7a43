"""What every strategy works on: a margin for each point, which is positive at a counterexample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from dl2c_runtime.env import Env, widened
from dl2c_runtime.models.calls import Call
from dl2c_runtime.network.runners import Networks
from dl2c_runtime.plan import Plan
from dl2c_runtime.searching.history import TIERS, History
from dl2c_runtime.searching.space import Space, joined

MARGIN = "#margin"
# A margin beyond FIXED comes from an atom that has no degree of truth. One below UNMET says
# that the point does not meet the antecedent.
FIXED, UNMET = 1e26, -1e28
_UNSEEN_WEIGHTS = 2**20  # assumed for a plain function, whose weights cannot be counted
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**21, 2**24  # in one evaluation, beyond the caller's batch


class Estimator(Protocol):
    """Gives the slopes of models that have none."""

    def plan(self, problem: "Problem", points: Tensor) -> Plan: ...

    def take(self, lanes: Tensor) -> "Estimator": ...

    def renewed(self) -> "Estimator": ...


class Replayer(Protocol):
    """Runs a search's steps as CUDA graphs. `Replays` documents each method."""

    def padded(self, problem: "Problem") -> "Problem": ...

    def run(
        self, step: Any, problem: "Problem", points: Tensor, state: Any, fixed: Any, times: int = 1
    ) -> tuple[Any, Sequence[Tensor]] | None: ...

    def evaluated(self, problem: "Problem", points: Tensor, has_slopes: bool) -> Any: ...

    def confirms(
        self, problem: "Problem", points: Tensor, replayed: Tensor, own: Tensor | None = None
    ) -> bool: ...


@dataclass
class SearchState:
    """What all the lanes of one search share."""

    margin: Plan
    condition: Plan | None  # a margin that is positive where the antecedent holds
    networks: Networks
    generator: torch.Generator | None
    samples: int
    is_divisible: bool  # whether lanes can be left out and repeated
    history: History
    replays: Replayer | None  # on a GPU
    # Where slopes come from: the models, their smoothed graphs, or nowhere.
    slopes: Literal["untested", "own", "smoothed", "none"] = "untested"
    # Called after each evaluation, with the problem, its points and the values.
    watch: Callable[["Problem", Tensor, Env], None] | None = None
    cost: float = field(default=0.0, init=False)


@dataclass
class Problem:
    """A space, and the margin to raise in it. Each lane holds one point."""

    space: Space
    state: SearchState
    owners: Tensor | None = None  # the sample of each lane, unless the lanes are the samples
    estimator: Estimator | None = None
    is_smoothed: bool = False  # use the smoothed graphs, even if the models have slopes
    is_rough: bool = False  # its networks may run in bfloat16

    @property
    def lanes(self) -> int:
        return self.space.lanes

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.state.margin.steps if isinstance(step, Call)]

    @property
    def models(self) -> dict[str, Any]:
        """The models that the margin or the condition runs, by name."""
        steps = *self.state.margin.steps, *getattr(self.state.condition, "steps", ())
        bound = {x.model: self.space.env[x.model] for x in steps if isinstance(x, Call)}
        return {name: x for name, x in bound.items() if not isinstance(x, Tensor)}

    @property
    def cost(self) -> float:
        """The work for one point, in elements: its largest tensor, plus a share of the weights."""
        if not self.state.cost:
            env = self.space.env
            own = [
                x
                for key, x in env.items()
                if isinstance(x, Tensor) and key not in self.space.shared
            ]
            own += [
                x
                for region in self.space.regions
                for kind in region.restrictions
                for x in kind.by_lane().values()
            ]
            models = [env[call.model] for call in self.calls]
            weights = sum(
                sum(x.numel() for x in model.parameters())
                if isinstance(model, nn.Module)
                else _UNSEEN_WEIGHTS
                for model in models
            )
            self.state.cost = (
                max(1, self.space.size, *(x.shape[1:].numel() for x in own)) + weights / 256
            )
        return self.state.cost

    @property
    def most_lanes(self) -> int:
        """How many points one evaluation may take."""
        elements = _CPU_ELEMENTS if self.space.env.device.type == "cpu" else _DEVICE_ELEMENTS
        return max(self.state.samples, int(elements / self.cost))

    def take(self, lanes: Tensor) -> "Problem":
        """Returns the problem for these lanes, which may repeat."""
        assert self.state.is_divisible
        owners = lanes if self.owners is None else self.owners[lanes]
        estimator = self.estimator and self.estimator.take(lanes)
        return replace(self, space=self.space.take(lanes), owners=owners, estimator=estimator)

    def repeated(self, times: int) -> Iterator[tuple[range, "Problem"]]:
        """Yields problems that together hold each lane `times` times.

        Each comes with the range of the copies that it holds, and fits in one evaluation.
        """
        most = max(1, self.most_lanes // self.lanes) if self.state.is_divisible else 1
        part = self
        for first in range(0, times, most):
            copies = range(first, min(times, first + most))
            if part.lanes != len(copies) * self.lanes:
                part = self.take(self.arange(self.lanes).repeat(len(copies)))
            yield copies, part

    def around(self, points: Tensor) -> "Problem":
        """Returns the problem in the part of the space that steps from these points stay in."""
        return replace(self, space=self.space.around(points))

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.space.env.device)

    def noise(self, *shape: int) -> Tensor:
        """Returns uniform draws from [0, 1), by default in the shape of the points."""
        like = self.space.box.lower
        dtype = torch.promote_types(like.dtype, torch.float32)
        return torch.rand(
            shape or like.shape, generator=self.state.generator, dtype=dtype, device=like.device
        )

    def margins(self, points: Tensor) -> Tensor:
        if self.state.replays and (replayed := self._replayed(points, has_slopes=False)):
            return replayed[0]
        return self._watched(points, self.evaluated(points))

    def own_margins(self, points: Tensor) -> Tensor:
        """Returns the margins as the caller's own models give them, with no rewrite."""
        env = self.space.placed(points)
        env.runner = self.state.networks.without_gradients
        self.state.margin(env)
        return env[MARGIN]

    def evaluated(self, points: Tensor) -> Env:
        """Runs the margin's plan at these points, and returns its env."""
        env = self._placed(points)
        self.state.margin(env)
        return env

    def outputs(self, points: Tensor, is_watched: bool = False) -> Tensor:
        """Returns all that the formula reads from its models, as one row for each point."""
        env = self._placed(points)
        for step in self.state.margin.steps[:-1]:
            step(env)
        if is_watched:
            with torch.no_grad():
                self.state.margin.steps[-1](env)
            self._watched(points, env)
        return joined([widened(env[x.key]) for call in self.calls for x in call.outputs])

    def slopes(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the margins and their gradients. The first call finds where slopes come from."""
        if self.state.slopes == "untested" and not points.is_meta:
            return self._tested_slopes(points)
        if self.state.replays and (replayed := self._replayed(points, has_slopes=True)):
            return replayed[0], replayed[2]
        plan = self.estimator.plan(self, points) if self.estimator else self.state.margin
        env, gradient = self.differentiated(plan, points)
        return self._watched(points, env), gradient

    def condition(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a margin that is negative where the antecedent fails, and its gradient."""
        assert self.state.condition
        env, gradient = self.differentiated(self.state.condition, points)
        return env[MARGIN], gradient

    def is_flat(self, margins: Tensor, gradient: Tensor) -> Tensor:
        """Returns, for each lane, whether its slope is 0 or NaN though its margin could change."""
        lower, upper = self.space.box
        has_slope = (gradient * (lower < upper)).abs().sum(1) > 0
        return ~has_slope & ((margins.abs() < FIXED) | (margins < UNMET))

    def _tested_slopes(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Tries the models' own slopes and then smoothed ones, and keeps the first that work."""
        state = self.state
        for source in ("own", "smoothed") if self.calls else ("own",):
            state.slopes = source
            try:
                margins, gradient = self.slopes(points)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # a model may refuse gradients; any other fault recurs below
                continue
            is_steered = margins.abs() < FIXED
            if not 2 * self.is_flat(margins, gradient).sum() > is_steered.sum():
                return margins, gradient
        state.slopes = "none"
        return self.slopes(points)

    def differentiated(self, plan: Plan, points: Tensor) -> tuple[Env, Tensor]:
        """Runs the plan at these points. Returns its env, and the gradient of its margin."""
        env = self._placed(points)
        gradient = joined(plan.value_and_grad(env, [x.key for x in self.space.variables]))
        if self.space.is_chained:
            gradient = self.space.with_pull_of_followers(points, gradient)
        return env, gradient

    def _replayed(self, points: Tensor, has_slopes: bool) -> Any:
        assert self.state.replays
        if results := self.state.replays.evaluated(self, points, has_slopes):
            values = {MARGIN: results[0], "#satisfied": results[1]}
            self._watched(points, self.space.env.updated(values), "replayed")
        return results

    def _placed(self, points: Tensor) -> Env:
        env, networks = self.space.placed(points), self.state.networks
        if self.estimator or self.state.slopes == "none":
            env.runner, env.wants_slopes = networks.without_gradients, False
        elif self.is_smoothed or self.state.slopes == "smoothed":
            env.runner = networks.smoothed
        else:
            env.runner = networks.roughest if self.is_rough else networks.fastest
        return env

    def _watched(self, points: Tensor, env: Env, tier: str = "torch") -> Tensor:
        if self.state.watch:
            TIERS[tier] += 1
            self.state.watch(self, points, env)
        return env[MARGIN]
