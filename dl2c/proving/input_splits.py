"""Branch and bound on the searched elements themselves, which works while they are few."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from dl2c.nominal_work import SECONDS_A_STEP, Work
from dl2c.proving.bounding.relaxation import LinearBound
from dl2c.proving.branching import Bounder, Outcome, halved, roots_of, within_domain
from dl2c.proving.frontier import Branches
from dl2c.proving.goal import Goal
from dl2c.proving.narrowing import untuned_bound

TOO_CLOSE = "the rule comes within rounding error of failing, or a value might not be finite"
FAILS = "the rule fails at a point of the domain's outer bounds"
_FINEST = 2.0**-20  # a side is not cut once it is this share of its first width
_GAP_WEIGHT = 0.05  # how much the gap's slopes count beside the neurons', in choosing a side
_DEEP = 2.0**-30  # branches with a smaller share get float64 bounds, since rounding may block them
_FEWEST = 48  # a step on fewer branches costs as much, so boxes are cut until there are more


def free_sides(goal: Goal, branches: Branches) -> Tensor:
    """Flags the sides of each box that are wide enough to be cut."""
    lower, upper = (end[branches.owners] for end in goal.domain.box)
    least = torch.maximum((upper - lower) * _FINEST, branches.upper.abs() * 2.0**-21)
    width = branches.upper - branches.lower
    return (width > least + 1e-30) | ((width > 0) & goal.domain.is_discrete)


def checked_points(goal: Goal, branches: Branches) -> tuple[Branches, Outcome]:
    """Evaluates the claim on the boxes that are single points.

    Returns the other boxes, and an outcome that gives up each sample with a failing point.
    """
    is_point = (branches.lower == branches.upper).all(1)
    if any(member.follows for member in goal.domain.members) or not is_point.any():
        return branches, Outcome(branches)
    points, others = branches.take(is_point), branches.take(~is_point)
    failed = points.take(~goal.holds_at(points.owners, points.lower))
    suspects = failed.owners, failed.lower, torch.full_like(failed.share, torch.inf)
    return others, Outcome(others, {FAILS: failed.owners}, suspects if len(failed) else None)


class Enumeration:
    """Tries every point of a discrete domain, so it needs no bounds on the models."""

    def __init__(self, goal: Goal, most: int) -> None:
        self._goal, self.most = goal, most

    def roots(self, samples: Tensor) -> Work[Outcome]:
        yield SECONDS_A_STEP
        return Outcome(roots_of(self._goal.domain, samples, torch.float32, [0, 0, 0]))

    def step(self, branches: Branches) -> Work[Outcome]:
        yield 30 * SECONDS_A_STEP + len(branches) * 2e-6
        domain = self._goal.domain
        branches, outcome = checked_points(self._goal, within_domain(domain, branches))
        can_cut = (branches.lower < branches.upper) & domain.is_discrete
        is_cut = can_cut.any(1)
        outcome.given_up["its domain is not discrete"] = branches.owners[~is_cut]
        axes = can_cut[is_cut].int().argmax(1)
        return replace(outcome, children=halved(branches.take(is_cut), axes, domain.is_discrete))


class InputSplits:
    """Bounds each box, shrinks it to the part that might fail, and cuts that across one side."""

    def __init__(self, bounder: Bounder, most: int) -> None:
        self._bounder, self._goal, self.most = bounder, bounder.goal, most
        self._precise = bounder if bounder.arithmetic.dtype is torch.float64 else None

    def roots(self, samples: Tensor) -> Work[Outcome]:
        yield SECONDS_A_STEP
        return Outcome(self._bounder.roots(samples))

    def step(self, branches: Branches) -> Work[Outcome]:
        bounder, goal = self._bounder, self._goal
        branches, outcome = checked_points(goal, within_domain(goal.domain, branches))
        if not len(branches):
            return replace(outcome, children=branches)
        if branches.share.median() < _DEEP:
            self._precise = self._precise or Bounder(goal, (yield from goal.samples(torch.float64)))
            bounder = self._precise
        shares = torch.zeros_like(branches.lower, dtype=bounder.arithmetic.dtype)
        at = yield from bounder.relaxed(branches, untuned_bound, shares)
        places, is_real, rows = bounder.open_rows(at, branches)
        points, can_cut = branches.lower / 2 + branches.upper / 2, free_sides(goal, branches)
        if places.shape[1]:
            bound = yield from untuned_bound(at, goal.gaps, rows)
            bounder.learn(branches, places, is_real, bound.value)
            if bound.slopes is not None:
                deciding = bounder.deciding_rows(branches, places, is_real)[:, None, None]
                points = at.top(bound).take_along_dim(deciding, 1)[:, 0]
                own = bound.slopes.take_along_dim(deciding, 1)[:, 0].abs()
                shares = _side_weights(shares, own, branches)
                self._clip(branches, places, is_real, bound)
        yield 20 * SECONDS_A_STEP
        values = goal.gates(branches.gaps)
        is_open = (values > 0) & ~(branches.lower > branches.upper).any(1)
        branches, shares, values = branches.take(is_open), shares[is_open], values[is_open]
        outcome.suspects = outcome.suspects or (branches.owners, points[is_open], values)
        can_cut = can_cut[is_open]
        is_stuck = ~can_cut.any(1)
        outcome.given_up[TOO_CLOSE] = branches.owners[is_stuck]
        order = values.argsort()  # the worst come first in the next step
        order = order[~is_stuck[order]]
        return replace(
            outcome, children=self._split(branches.take(order), shares[order], can_cut[order])
        )

    def _clip(
        self, branches: Branches, places: Tensor, is_real: Tensor, bound: LinearBound
    ) -> None:
        """Shrinks each box to the part in which its linear bounds leave room for a failure."""
        assert bound.slopes is not None
        goal, slopes = self._goal, bound.slopes.double()
        room = goal.tested(bound.in_box, places).where(is_real, torch.inf).double()
        # A row falls by its slope for each unit of distance from the side at which it is largest.
        reach = (room[..., None] * (1 + 1e-9) / slopes.abs()).nan_to_num(math.inf, math.inf)
        reaches = torch.cat(
            [reach.where(slopes > 0, math.inf), reach.where(slopes < 0, math.inf)], 2
        )
        every = reaches.new_full((len(reach), reaches.shape[2], goal.gaps.size), math.inf)
        every.scatter_(2, places[:, None].expand(-1, reaches.shape[2], -1), reaches.mT)
        down, up = goal.gates(every.masked_fill_(branches.gaps[:, None] <= 0, -math.inf)).chunk(
            2, 1
        )
        # The rows were bounded in the box as the prover's own floats enclose it.
        lower, upper = branches.box
        pad = (lower.abs() + upper.abs()) * goal.arithmetic.error(0)
        branches.lower = torch.maximum(lower, upper - down - pad)
        branches.upper = torch.minimum(upper, lower + up + pad)

    def _split(self, branches: Branches, shares: Tensor, can_cut: Tensor) -> Branches:
        """Halves each box across its best side, and again while the batch is small."""
        domain = self._goal.domain
        widths = branches.upper - branches.lower
        first = (domain.box.upper - domain.box.lower)[branches.owners]
        scores = (shares * widths).nan_to_num(0.0, 0.0)
        # A side that no slope points at may still matter, as it does behind a step.
        scores = scores / scores.amax(1, keepdim=True).clamp(min=1e-300)
        spans = (widths / first).nan_to_num(0.0).where(can_cut, 0)
        scores = (scores + spans / spans.amax(1, keepdim=True) * 0.02).where(can_cut, 0)
        while len(branches):
            axes = scores.argmax(1)
            branches = halved(branches, axes, domain.is_discrete)
            if 2 * len(branches) > _FEWEST:
                break
            scores = scores.scatter_reduce(1, axes[:, None], torch.full_like(scores, 0.5), "prod")
            scores = scores.repeat_interleave(2, 0)
        return branches


def _side_weights(of_neurons: Tensor, of_gap: Tensor, branches: Branches) -> Tensor:
    """Scores each side by how much it widens the neurons' bounds and, far less, the gap's."""
    widths = (branches.upper - branches.lower).to(of_gap.dtype)
    a, b = (
        (x / (x * widths).sum(1, keepdim=True)).nan_to_num(0.0, 0.0) for x in (of_neurons, of_gap)
    )
    return a + _GAP_WEIGHT * b
