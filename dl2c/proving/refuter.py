"""The search's side of a proof: it keeps a witness for each sample, and looks for better ones."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from dl2c.sample_picking import env_of_samples
from dl2c_runtime import Constraint
from dl2c_runtime.env import Env, seeded
from dl2c_runtime.searching.refuting import add_witnesses
from dl2c_runtime.searching.space import joined
from dl2c_runtime.strategies.ascent import Ascent

# A climb fills up to this many starts, and takes this many steps, beginning at this rate.
_CLIMBS, _CLIMB_STEPS, _CLIMB_RATE = 64, 4, 0.02


class Refuter:
    """Keeps the witnesses in `env`, and flags the `refuted` samples. The constraint judges each."""

    def __init__(self, constraint: Constraint, env: Env) -> None:
        self._constraint, self._budget, self.env = constraint, constraint.budget, env
        self._keys = [key for x in constraint.variables for key in (x.key, x.inhabited_key)]
        self._runs = 0
        no_steps = replace(self._budget, steps=0, adaptive=False)
        add_witnesses(env, constraint.searches, constraint.signature, no_steps)
        first = env.updated({})
        constraint.plan(first)
        constraint.signature.check_indices(first, first["#loss"])
        env.update({key: x for key, x in first.items() if type(x) is int})
        self.refuted: Tensor = ~first["#satisfied"]

    def search(self, samples: Tensor, **changes: object) -> None:
        """Searches these samples with a new seed, and with these changes to the budget."""
        self._runs += 1
        seed = None if self._budget.seed is None else self._budget.seed + self._runs
        budget = replace(self._budget, seed=seed, until_violated=True, **changes)  # type: ignore[arg-type]
        env, constraint = self._rows(samples), self._constraint
        add_witnesses(env, constraint.searches, constraint.signature, budget)
        self._judge(samples, env)

    def climb(self, samples: Tensor, starts: Mapping[str, Tensor], bounds: Tensor) -> None:
        """Takes a few steps from the starts with the highest bounds, one of each sample first."""
        order = bounds.argsort(descending=True, stable=True)
        order = order[~self.refuted[samples[order]]]
        owners, places = samples[order], torch.arange(len(order), device=order.device)
        first = places.new_full([len(self.refuted)], len(order)).scatter_reduce(
            0, owners, places, "amin"
        )
        is_first = first[owners] == places
        order = order[is_first | ((~is_first).cumsum(0) <= _CLIMBS - is_first.sum())]
        if not len(order):
            return
        env, signature = self._rows(samples[order]), self._constraint.signature
        env.update({key: x[order] for key, x in starts.items()})
        models = {name: env[name] for name in signature.models}
        for search in self._constraint.searches:
            if any(variable.key in starts for variable in search.variables):
                generator = seeded(self._budget.seed, env.device)
                problem, _ = search.problem(
                    env, models, search.precisions(env, signature), generator, True
                )
                points = problem.space.project(joined([env[x.key] for x in search.variables]))
                ascent = Ascent(problem, points, _CLIMB_STEPS, first_rate=_CLIMB_RATE)
                ascent.climb(_CLIMB_STEPS)
                found = problem.space.placed(ascent.climbers.best)
                env.update(
                    {key: found[key] for x in search.variables for key in (x.key, x.inhabited_key)}
                )
        self._judge(samples[order], env, keeps_all=False)

    def _rows(self, samples: Tensor) -> Env:
        return env_of_samples(self.env, [*self._constraint.signature.inputs, *self._keys], samples)

    def _judge(self, samples: Tensor, env: Env, keeps_all: bool = True) -> None:
        """Evaluates the rule at the env's points, and stores those that break it as witnesses.

        With `keeps_all` it stores the other points too. A refuted sample keeps its witness.
        """
        self._constraint.plan(env)
        fails = ~env["#satisfied"]
        lanes = (~self.refuted[samples] & (fails | keeps_all)).nonzero()[:, 0]
        chosen = torch.full_like(self.refuted, -1, dtype=torch.int64)
        chosen = chosen.scatter_reduce(0, samples[lanes], lanes, "amax")
        lanes = chosen[chosen >= 0]
        witnesses = {
            key: self.env[key].index_copy(0, samples[lanes], env[key][lanes]) for key in self._keys
        }
        refuted = self.refuted.index_copy(0, samples[lanes], fails[lanes])
        self.env.update(witnesses)
        self.refuted = refuted
