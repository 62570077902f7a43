"""Draws the batch of a rule that reads no input, such as a boundary condition, from its domain.

A loss at the worst points alone trains badly, and a search for them costs many evaluations. So the
points are spread evenly, and in training some of them are searched only when few break the rule.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from dl2c_runtime.env import BATCH, Env, seeded
from dl2c_runtime.models.calls import Call
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.options import Budget
from dl2c_runtime.searching.refuting import FEW_DIMENSIONS, add_witnesses
from dl2c_runtime.searching.search import Search
from dl2c_runtime.searching.space import Space
from dl2c_runtime.signature import Signature
from dl2c_runtime.stages.stage import Stage
from dl2c_runtime.strategies.conditions import meet

_SPREAD_POINTS, _SEARCHED_POINTS = 1024, 32
# By default, a batch has fewer points if its points or its models would take more than these.
_MOST_ELEMENTS, _MOST_WEIGHT_USES = 2**15, 2**28
_RARE_FAILURE = 7 / 8  # with this share satisfied, too few points give a loss, so some are searched
_IS_SPREAD = "#spread"


def add_points(env: Env, searches: Sequence[Search], signature: Signature, budget: Budget) -> None:
    """Sets the size of the batch, and adds a point of each variable for each of its entries."""
    size = max(sum(math.prod(x.sample_shape(env)) for x in own.variables) for own in searches)
    models = [env[name] for name in signature.models]
    count = env[BATCH] = budget.points or _default_count(size, models)
    if count == 1 or size > FEW_DIMENSIONS:
        add_witnesses(env, searches, signature, budget)
        return

    generator = seeded(budget.seed, env.device)
    for search in searches:
        env.update(_spread(env, search, signature, generator))
    if not (budget.steps or budget.adaptive):
        return
    if torch.is_grad_enabled() and budget.steps * budget.restarts <= Budget.steps:
        env[_IS_SPREAD] = True
    else:
        _search_some(env, searches, signature, budget)


def search_further(
    env: Env, searches: Sequence[Search], signature: Signature, budget: Budget
) -> bool:
    """Moves some spread points to worse places if few break the rule. Returns whether it did."""
    if _IS_SPREAD not in env or env["#loss"].is_meta:
        return False
    if env["#loss"].requires_grad and int(env["#satisfied"].sum()) < _RARE_FAILURE * env.batch:
        return False
    _search_some(env, searches, signature, budget)
    return True


def _spread(
    env: Env, search: Search, signature: Signature, generator: torch.Generator | None
) -> dict[str, Tensor]:
    """Returns evenly spread points of each variable, and whether its region is inhabited."""
    dtypes = search.precisions(env, signature)
    form = env.batch, env.device, dtypes, [x.input_dtypes(env) for x in search.variables]
    if search.constant_box and search.constant_box[0] == form:
        return search.constant_box[1](generator)

    def drawn(models: Mapping[str, Any]) -> dict[str, Tensor]:
        problem, _ = search.problem(env, models, dtypes, generator, folds=True)
        space = problem.space
        if _is_constant_box(search, space):
            search.constant_box = form, (draw := _box_sampler(space))
            return draw(generator)
        noise = _shifted(_even(space), generator)
        found = space.placed(meet(problem, space.sample(noise), thorough=True)[0])
        return {key: found[key] for x in search.variables for key in (x.key, x.inhabited_key)}

    names = signature.models if _calls_models_to_start(search) else ()
    return isolated({name: env[name] for name in names}, env.device, drawn)


def _box_sampler(space: Space) -> Callable[[torch.Generator | None], dict[str, Tensor]]:
    """Returns a function that draws evenly spread points from a box that never changes."""
    (lower, upper), even = space.box, _even(space)
    width, counts, keys = upper - lower, space.counts, [x.key for x in space.variables]
    shapes = [(space.lanes, *shape) for shape in space.shapes]
    flags = {x.inhabited_key: space.env[x.inhabited_key] for x in space.variables}

    def draw(generator: torch.Generator | None) -> dict[str, Tensor]:
        points = torch.addcmul(lower, _shifted(even, generator), width).clamp_(max=upper)
        parts = zip(keys, points.split_with_sizes(counts, 1), shapes, strict=True)
        return flags | {key: part.view(shape).contiguous() for key, part, shape in parts}

    return draw


def _search_some(
    env: Env, searches: Sequence[Search], signature: Signature, budget: Budget
) -> None:
    """Replaces the first points of the batch with the worst ones that a search finds."""
    few = env.updated({BATCH: min(env.batch, _SEARCHED_POINTS)})
    # In few dimensions the worst point is often inside, where only the last, short steps lead.
    add_witnesses(few, searches, signature, replace(budget, steps=2 * budget.steps))
    for variable in (variable for search in searches for variable in search.variables):
        for key in (variable.key, variable.inhabited_key):
            env[key] = torch.cat([few[key], env[key][few.batch :]])


def _default_count(size: int, models: Sequence[Any]) -> int:
    modules = (model for model in models if isinstance(model, nn.Module))
    weights = sum(
        x.numel() for own in modules for x in own.parameters() if not nn.parameter.is_lazy(x)
    )
    most = _SPREAD_POINTS if size <= FEW_DIMENSIONS else _SEARCHED_POINTS
    count = min(most, _MOST_ELEMENTS // max(1, size), _MOST_WEIGHT_USES // max(1, weights))
    return 1 << max(0, count.bit_length() - 1)


def _is_constant_box(search: Search, space: Space) -> bool:
    if search.condition or not space.is_box or any(x.sizes for x in search.variables):
        return False
    lower, upper = space.box
    is_constant = all(
        isinstance(step, Stage) and not (step.inputs or step.params or set(step.sizes) - {BATCH})
        for step in search.setup.steps
    )
    is_plain = {x.box.lower.dtype for x in space.regions} in ({torch.float32}, {torch.float64})
    return is_constant and is_plain and not lower.is_meta and bool((upper - lower).isfinite().all())


def _calls_models_to_start(search: Search) -> bool:
    plans = search.setup, search.condition, *(variable.update for variable in search.variables)
    return any(isinstance(step, Call) for plan in plans if plan for step in plan.steps)


def _even(space: Space) -> Tensor:
    """Returns points that fill the unit cube evenly, and still do after any shift around it."""
    dtype = torch.promote_types(space.box.lower.dtype, torch.float32)
    return _sobol(space.lanes, space.size).to(space.env.device, dtype)


@lru_cache(maxsize=16)
def _sobol(count: int, size: int) -> Tensor:
    with torch.device("cpu"):
        return torch.quasirandom.SobolEngine(max(1, size)).draw(count)[:, :size]


def _shifted(points: Tensor, generator: torch.Generator | None) -> Tensor:
    shift = points.new_empty(points.shape[1]).uniform_(generator=generator)
    return (points + shift).frac_()
