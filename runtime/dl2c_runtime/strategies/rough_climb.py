"""Takes an ascent's steps on bfloat16 networks, and says which lanes their errors may have misled.

Only the choice of points is rough: the verdict always comes from the caller's own models.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dl2c_runtime.network.runners import may_gain_from_bfloat16
from dl2c_runtime.searching.problem import FIXED, Problem
from dl2c_runtime.strategies.ascent import Ascent

FEWEST_ROUGH_STEPS, _FEWEST_LANES = 3, 8  # fewer would not win back the rewrite and its probe
_PROBED_LANES = 4
# In units of the largest error in the probed lanes: the least that a lane's margin must be able to
# change within its region, and the distance from 0 within which a margin's sign is in doubt.
_LEAST_SIGNAL, _DOUBT = 16, 4
_MOST_FAINT = 0.25  # of the lanes, beyond which all of them take exact steps


class Doubts(NamedTuple):
    """The lanes that need exact steps."""

    faint: Tensor  # their region is so small that the errors hide the gains
    thin: Tensor  # their best margin is so near 0 that its sign may be wrong


def climbed_roughly(ascent: Ascent, steps: int) -> Doubts | None:
    """Takes all the steps, in bfloat16 if it can, and returns the lanes that need exact ones.

    It returns None, and leaves the ascent as it is, if bfloat16 does not suit the problem.
    """
    exact, starts = ascent.problem, ascent.climbers.points
    if not _may_be_rough(exact):
        return None
    rough, space = replace(exact, is_rough=True), exact.space
    margins, gradient = ascent.slopes(rough)
    if not exact.state.networks.has_narrowed or exact.state.slopes != "own":
        ascent.climb(steps, (margins, gradient))  # these came from no rough network
        return Doubts(*[exact.arange(0)] * 2)

    is_steered = margins.abs() < FIXED
    steered = is_steered.nonzero()[:, 0]
    probed = steered[:: max(1, len(steered) // _PROBED_LANES)][:_PROBED_LANES]
    if len(probed) < _PROBED_LANES:
        return None
    error = (exact.take(probed).own_margins(starts[probed]) - margins[probed]).abs().max()
    signal = (gradient * space.direction(starts, gradient) * space.reach).sum(1)
    is_faint = is_steered & ~(signal > _LEAST_SIGNAL * error)
    if is_faint.sum() > _MOST_FAINT * exact.lanes:
        return None
    ascent.problem = rough
    ascent.climb(steps, (margins, gradient))
    is_thin = (ascent.margins.abs() <= _DOUBT * error) & ~is_faint
    return Doubts(is_faint.nonzero()[:, 0], is_thin.nonzero()[:, 0])


def _may_be_rough(problem: Problem) -> bool:
    state, space = problem.state, problem.space
    is_usual = space.env.backend == "auto" and space.env.device.type == "cpu"
    if not is_usual or problem.lanes < _FEWEST_LANES or torch.is_autocast_enabled("cpu"):
        return False
    has_own_slopes = state.slopes in ("untested", "own") and not problem.estimator
    is_smooth = not (state.condition or space.is_chained or space.is_open) and space.grain is None
    is_wanted = has_own_slopes and is_smooth and state.is_divisible
    return is_wanted and any(map(may_gain_from_bfloat16, problem.models.values()))
