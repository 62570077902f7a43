"""Bounds each sample once, with no branching and no tuning."""

import torch
from torch import Tensor

from dl2c.proving.bounding.relaxation import Relaxation, Work
from dl2c.proving.branching import Bounder, within_domain
from dl2c.proving.frontier import Branches
from dl2c.proving.narrowing import RowBounder

_FEWEST_SCREENED = 128  # rows in all, from which a trial of one row for each sample saves work


def unproved(bounder: Bounder, samples: Tensor, narrower: RowBounder | None) -> Work[Tensor]:
    """Returns the samples that the pass leaves open, of which some may repeat.

    With no `narrower`, it also tries shallow bounds, which suit a model trained on intervals.
    """
    branches = within_domain(bounder.goal.domain, bounder.roots(samples))
    if not len(branches):
        return branches.owners
    at = yield from bounder.relaxed(branches, narrower)
    depths = [False] if narrower else [True, False]  # whether each bound is shallow
    is_hopeful = yield from _screened(bounder, at, branches, depths)
    hopeless = branches.owners[~is_hopeful]
    for is_shallow in depths:
        lanes = (bounder.is_open(branches) & ~torch.isin(branches.owners, hopeless)).nonzero()[:, 0]
        if not len(lanes):
            return hopeless
        if 4 * len(lanes) < 3 * len(branches):
            at, branches = at.take(lanes), branches.take(lanes)
        yield from _tighten(bounder, at, branches, *bounder.open_rows(at, branches), is_shallow)
    return torch.cat([hopeless, branches.owners[bounder.is_open(branches)]])


def _screened(
    bounder: Bounder, at: Relaxation, branches: Branches, depths: list[bool]
) -> Work[Tensor]:
    """Bounds each branch's worst gap alone, and flags the branches that the others might close.

    It puts the depth that has done better first in `depths`.
    """
    places, is_real, rows = bounder.open_rows(at, branches)
    if places.shape[1] <= 2 or places.numel() < _FEWEST_SCREENED:
        return torch.ones_like(branches.owners, dtype=torch.bool)
    worst = bounder.deciding_rows(branches, places, is_real)[:, None]
    own = (
        places.gather(1, worst),
        is_real.gather(1, worst),
        rows.take_along_dim(worst[..., None], 1),
    )
    others = torch.where(is_real.scatter(1, worst, False), -torch.inf, torch.inf).to(branches.gaps)
    counts = []
    for is_shallow in depths:
        yield from _tighten(bounder, at, branches, *own, is_shallow)
        is_hopeful = (
            bounder.goal.gates(branches.gaps.scatter_reduce(1, places, others, "amin")) <= 0
        )
        counts.append(int(is_hopeful.sum()))
        if 4 * counts[-1] >= 3 * len(branches) and is_shallow:
            return torch.ones_like(is_hopeful)
    if 2 * counts[0] < counts[-1]:
        depths.reverse()
    return is_hopeful


def _tighten(
    bounder: Bounder,
    at: Relaxation,
    branches: Branches,
    places: Tensor,
    is_real: Tensor,
    rows: Tensor,
    is_shallow: bool,
) -> Work[None]:
    if places.shape[1]:
        goal = bounder.goal
        yield goal.computation.seconds(goal.gaps, 0 if is_shallow else places.numel())
        bound = at.linear_bound(goal.gaps, rows, is_shallow=is_shallow)
        bounder.learn(branches, places, is_real, bound.value)
