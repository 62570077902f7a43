"""The batch of a rule that reads no input, such as a boundary condition: points of its domain.

A loss at the worst points alone trains badly, and a search for them costs many evaluations. So the
points are spread evenly, and in training some of them are searched only when none breaks the rule.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from dl2c_runtime.env import BATCH, Env, seeded
from dl2c_runtime.models.calls import Call
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.searching.refuting import FEW_DIMENSIONS, Budget, add_witnesses
from dl2c_runtime.searching.search import Search
from dl2c_runtime.signature import Signature
from dl2c_runtime.strategies.conditions import meet

_SPREAD_POINTS, _SEARCHED_POINTS = 1024, 32
# By default, a batch has fewer points if its points or its models would take more than these.
_MOST_ELEMENTS, _MOST_WEIGHT_USES = 2**15, 2**28
_IS_SPREAD = "#spread"


def add_points(env: Env, searches: Sequence[Search], signature: Signature, budget: Budget) -> None:
    """Sets the size of the batch, and adds a point of each variable for each of its entries."""
    size = max(
        sum(torch.Size(x.sample_shape(env)).numel() for x in search.variables)
        for search in searches
    )
    models = {name: env[name] for name in signature.models}
    count = env[BATCH] = budget.points or _default_count(size, models)
    if count == 1 or size > FEW_DIMENSIONS:
        add_witnesses(env, searches, signature, budget)
        return

    def spread(models: Mapping[str, Any]) -> None:
        generator = seeded(budget.seed, env.device)
        for search in searches:
            dtypes = search.precisions(env, signature)
            problem, _ = search.problem(env, models, dtypes, generator, folds=True)
            space = problem.space
            shifted = problem.noise(1, space.size) + _even(count, space.size, env.device)
            points, _ = meet(problem, space.sample(shifted.frac_()), thorough=True)
            found = space.placed(points)
            for variable in search.variables:
                env.update({key: found[key] for key in (variable.key, variable.inhabited_key)})

    isolated(models if any(map(_calls_models_to_start, searches)) else {}, env.device, spread)
    if not (budget.steps or budget.adaptive):
        return
    if torch.is_grad_enabled() and budget.steps * budget.restarts <= Budget.steps:
        env[_IS_SPREAD] = True
    else:
        _search_some(env, searches, signature, budget)


def search_further(
    env: Env, searches: Sequence[Search], signature: Signature, budget: Budget
) -> bool:
    """Searches, unless the spread points gave a loss to train on. Returns whether it did."""
    if _IS_SPREAD not in env or env["#loss"].is_meta:
        return False
    if env["#loss"].requires_grad and not env["#satisfied"].all():
        return False
    _search_some(env, searches, signature, budget)
    return True


def _search_some(
    env: Env, searches: Sequence[Search], signature: Signature, budget: Budget
) -> None:
    few = env.updated({BATCH: min(env.batch, _SEARCHED_POINTS)})
    # In few dimensions the worst point is often inside, where only the last, short steps lead.
    add_witnesses(few, searches, signature, replace(budget, steps=2 * budget.steps))
    for variable in (variable for search in searches for variable in search.variables):
        for key in (variable.key, variable.inhabited_key):
            env[key] = torch.cat([few[key], env[key][few.batch :]])


def _default_count(size: int, models: Mapping[str, Any]) -> int:
    modules = (model for model in models.values() if isinstance(model, nn.Module))
    weights = sum(
        x.numel() for own in modules for x in own.parameters() if not nn.parameter.is_lazy(x)
    )
    most = _SPREAD_POINTS if size <= FEW_DIMENSIONS else _SEARCHED_POINTS
    count = min(most, _MOST_ELEMENTS // max(1, size), _MOST_WEIGHT_USES // max(1, weights))
    return 1 << max(0, count.bit_length() - 1)


def _calls_models_to_start(search: Search) -> bool:
    plans = search.setup, search.condition, *(variable.update for variable in search.variables)
    return any(isinstance(step, Call) for plan in plans if plan for step in plan.steps)


@lru_cache(maxsize=16)
def _even(count: int, size: int, device: torch.device) -> Tensor:
    """Returns points that fill the unit cube evenly, and still do after any shift around it."""
    with torch.device("cpu"):
        points = torch.quasirandom.SobolEngine(max(1, size)).draw(count, dtype=torch.float32)
    return points[:, :size].to(device)
