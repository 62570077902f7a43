"""Bounds each sample once, with no branching and no tuning.

A *shallow* linear bound stops at the last activations and uses their intervals, which suits a model
that was trained on intervals. A deep one goes back to the searched elements, and costs far more.
"""

import torch
from torch import Tensor

from dl2c.nominal_work import Work
from dl2c.proving.bounding.relaxation import Relaxation
from dl2c.proving.branching import Bounder, GapRows, within_domain
from dl2c.proving.frontier import Branches
from dl2c.proving.narrowing import RowBounder

_FEWEST_SCREENED = 128  # rows in all, from which a trial of one row for each branch saves work
_MOST = 0.75  # if this share of the branches is left, it does not pay to take out the others
_SHALLOW, _DEEP = True, False
_Depths = tuple[bool, ...]  # the kinds of bound to try, in order


def unproved(bounder: Bounder, samples: Tensor, narrower: RowBounder | None) -> Work[Tensor]:
    """Returns the samples that the pass leaves open. A sample may appear more than once.

    With no `narrower`, neurons get only intervals, and shallow bounds are tried as well as deep.
    """
    branches = within_domain(bounder.goal.domain, bounder.roots(samples))
    if not len(branches):
        return branches.owners
    at = yield from bounder.relaxed(branches, narrower)
    depths: _Depths = (_DEEP,) if narrower else (_SHALLOW, _DEEP)
    hopeless, depths = yield from _screened(bounder, at, branches, depths)
    for is_shallow in depths:
        lanes = (bounder.is_open(branches) & ~torch.isin(branches.owners, hopeless)).nonzero()[:, 0]
        if not len(lanes):
            return hopeless
        if len(lanes) < _MOST * len(branches):
            at, branches = at.take(lanes), branches.take(lanes)
        yield from _tighten(bounder, at, branches, bounder.open_rows(at, branches), is_shallow)
    return torch.cat([hopeless, branches.owners[bounder.is_open(branches)]])


def _screened(
    bounder: Bounder, at: Relaxation, branches: Branches, depths: _Depths
) -> Work[tuple[Tensor, _Depths]]:
    """Bounds only the worst gap of each branch, to find the samples that the pass cannot prove.

    Returns those samples, and `depths` with the one that did better first. A branch is hopeless if
    its formula stays open even when all its other boundable gaps are taken to hold.
    """
    every, none = bounder.open_rows(at, branches), branches.owners[:0]
    if every.places.shape[1] <= 2 or every.places.numel() < _FEWEST_SCREENED:
        return none, depths
    row = bounder.deciding_rows(branches, every.places, every.is_real)[:, None]
    worst = GapRows(
        every.places.gather(1, row),
        every.is_real.gather(1, row),
        every.rows.take_along_dim(row[..., None], 1),
    )
    is_assumed = bounder.boundable_gaps(at, branches).scatter(1, worst.places, False)
    counts = []
    for is_shallow in depths:
        yield from _tighten(bounder, at, branches, worst, is_shallow)
        is_hopeful = bounder.goal.gates(branches.gaps.masked_fill(is_assumed, -torch.inf)) <= 0
        counts.append(int(is_hopeful.sum()))
        if is_shallow and counts[-1] >= _MOST * len(branches):
            return none, depths
    return branches.owners[~is_hopeful], depths[::-1] if 2 * counts[0] < counts[-1] else depths


def _tighten(
    bounder: Bounder, at: Relaxation, branches: Branches, chosen: GapRows, is_shallow: bool
) -> Work[None]:
    """Lowers the chosen gaps of the branches to their linear bounds."""
    places, is_real, rows = chosen
    if places.shape[1]:
        goal = bounder.goal
        yield goal.computation.seconds(goal.gaps, 0 if is_shallow else places.numel())
        bound = at.linear_bound(goal.gaps, rows, is_shallow=is_shallow)
        bounder.learn(branches, places, is_real, bound.value)
