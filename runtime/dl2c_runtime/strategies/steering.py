"""How each sample's search adapts from step to step.

The eager step and the fused one share these functions: a kernel has its own `tl` and `tm`.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as kernel types.

from typing import Any, NamedTuple

import torch

tl = tm = torch
INF = float("inf")
# A step's size is the rate times half the domain's width. The first can reach any corner.
FIRST_RATE, AFTER_GAIN, _AFTER_LOSS = 2.0, 0.85, 0.5
GOLDEN = 0.6180339887
SCATTERED_SHARE = 0.25  # of the elements that a new start draws; the others are mirrored


class State(NamedTuple):
    """What steers a search. Each field has one number for each sample."""

    score: Any  # the best margin so far
    last: Any  # the margin before this step
    rate: Any  # the next step's size, in half widths of the domain
    left: Any  # the number of steps that remain
    softness: Any  # how much the conjuncts besides the worst one pull


def is_slow(state, margin):
    """Whether the margin rises too slowly for the sample to reach a counterexample."""
    reachable = margin + tl.abs(margin - state.last) * state.left
    return (reachable < 0) & (state.score < 0) & (state.left > 2)


def advanced(state, margin, again, after_gain):
    """Returns the state after a step. `again` is true for the samples that start over."""
    rate = tl.where(margin > state.last, state.rate * after_gain, state.rate * _AFTER_LOSS)
    return State(
        tm.maximum(margin, state.score),
        tl.where(again, -INF, margin),
        tl.where(again, FIRST_RATE, rate),
        state.left - 1,
        tl.where(state.left > 2, state.softness, 0),
    )
