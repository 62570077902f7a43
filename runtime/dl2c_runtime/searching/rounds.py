"""Spends a search's steps on the samples that can still change their verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dl2c_runtime.env import BATCH, Env, is_free_to_read
from dl2c_runtime.searching.pgd import SCORE, Options

# A margin above this survives the rounding of the final evaluation.
_SETTLED = 1e-4
_FIRST_STEPS, _MOST_STEPS = 10, 40
_MOST_ROUNDS, _FRUITLESS_ROUNDS = 24, 3
_FEWEST = 8  # samples in a round, since fewer cost no less
_NARROWING = 3


def unsettled(env: Env) -> Tensor:
    """The samples with no counterexample yet, the nearest to one first."""
    scores = env[SCORE]
    return scores.argsort(descending=True, stable=True)[int((scores > _SETTLED).sum()) :]


def rounds(env: Env, options: Options) -> Iterator[tuple[Tensor, int]]:
    """The samples and the steps of each restart. It reads the scores that the last one left."""
    if not options.adaptive:
        for _ in range(options.restarts):
            if len(left := unsettled(env)):
                yield left, options.steps
        return
    left, width, steps, fruitless = unsettled(env), env[BATCH], _FIRST_STEPS, 0
    for index in range(_MOST_ROUNDS):
        if not len(left) or fruitless == _FRUITLESS_ROUNDS:
            return
        tried, before = left[: max(_FEWEST, width)], len(left)
        yield tried, steps
        left = unsettled(env)
        fruitless = 0 if len(left) < before else fruitless + 1
        # While only the nearest samples give way, the rounds get narrower and longer.
        if (env[SCORE][tried[len(tried) // _NARROWING :]] > _SETTLED).any():
            width = len(tried) * _NARROWING
        elif index:
            width, steps = len(tried) // _NARROWING, min(_MOST_STEPS, 2 * steps)


def for_whole_batch(options: Options) -> Options:
    """A search that cannot leave samples out gives them all the longest rounds."""
    if not options.adaptive:
        return options
    return replace(options, steps=_MOST_STEPS, restarts=_FRUITLESS_ROUNDS)


def subset(env: Env, chosen: Tensor, shared: Sequence[str]) -> Env:
    if not is_free_to_read(chosen):  # each size needs a captured graph, so few sizes are used
        size = min(env[BATCH], 4 ** (((len(chosen) - 1).bit_length() + 1) // 2))
        chosen = chosen[torch.arange(size, device=chosen.device).clamp_(max=len(chosen) - 1)]
    return env.holding(
        {
            key: x.index_select(0, chosen) if isinstance(x, Tensor) and key not in shared else x
            for key, x in env.items()
        }
        | {BATCH: len(chosen)}
    )


def merge(env: Env, part: Env, chosen: Tensor, keys: Sequence[str]) -> None:
    env.update({key: env[key].index_copy(0, chosen, part[key][: len(chosen)]) for key in keys})
