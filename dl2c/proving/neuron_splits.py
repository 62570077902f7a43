"""Branch and bound on the inputs of activations, for domains with many elements."""

import os
from dataclasses import replace

import torch
from torch import Tensor

from dl2c.proving.bounding.activations import Activation, Relu
from dl2c.proving.bounding.quantities import Quantity
from dl2c.proving.bounding.relaxation import SECONDS_A_STEP, LinearBound, Relaxation, Work
from dl2c.proving.branching import Bounder, Outcome, halved, side_by_side, within_domain
from dl2c.proving.frontier import Branches
from dl2c.proving.input_splits import TOO_CLOSE, free_sides
from dl2c.proving.narrowing import RowBounder, plainly
from dl2c.proving.tuning import Tuning

P: dict = dict(  # noqa: C408
    root=20,
    rate=0.3,
    inner=12,
    irate=0.4,
    cand=6,
    s1=3,
    s2=10,
    crate=0.15,
    few=64,
    pull=1.0,
    renarrow=0,
)
P.update(eval(os.environ.get("P", "{}")))


def tuned(at: Relaxation, target: Quantity, rows: Tensor) -> Work[LinearBound]:
    """Bounds a neuron. Once it is known to keep its sign, more steps gain little."""
    return (yield from Tuning(at, target, rows, {}).improve(P["inner"], P["irate"]))


class NeuronSplits:
    def __init__(self, bounder: Bounder, most: int, is_thorough: bool) -> None:
        self._bounder, self._goal, self.most = bounder, bounder.goal, most
        self._is_thorough = is_thorough
        path = self._goal.computation.path(self._goal.gaps)
        self._activations = [x for x in reversed(path) if isinstance(x, Activation)]
        starts = torch.tensor([0, *(x.size for x in bounder.narrowed)]).cumsum(0).tolist()
        first = dict(zip(bounder.narrowed, starts, strict=False))
        own = [torch.arange(x.size) + first[x.operands[0]] for x in self._activations]
        is_relu = [torch.full([x.size], isinstance(x, Relu)) for x in self._activations]
        device = self._goal.env.device
        # For each element of an activation: where its operand's bounds are, and its kind.
        self._operands = torch.cat([torch.arange(0), *own]).to(device)
        self._is_relu = torch.cat([torch.arange(0) > 0, *is_relu]).to(device)

    def roots(self, samples: Tensor) -> Work[Outcome]:
        """Narrows the neurons once, and gives a branch to each gap that must hold by itself."""
        bounder, goal = self._bounder, self._goal
        branches = within_domain(goal.domain, bounder.roots(samples, len(self._operands)))
        ladder: list[RowBounder] = [plainly, tuned] if self._is_thorough else [plainly]
        for narrow in ladder:
            if len(branches):
                at = yield from bounder.relaxed(branches, narrow)
                yield from self._bound(at, branches, P["root"], P["rate"], is_first=True)
                branches = branches.take(bounder.is_open(branches))
        if not len(branches):
            return Outcome(branches)
        is_open = goal.gates.open_gaps(branches.gaps) & goal.moves
        is_alone = goal.gates.necessary(branches.gaps.masked_fill(is_open, -torch.inf)) & is_open
        lanes, places = is_alone.nonzero().unbind(1)
        alone = branches.take(lanes)
        own = alone.gaps.gather(1, places[:, None])
        alone.gaps = alone.gaps.masked_fill(is_open[lanes], -torch.inf).scatter(
            1, places[:, None], own
        )
        branches.gaps = branches.gaps.masked_fill(is_alone, -torch.inf)
        children = Branches.joined([branches.take(bounder.is_open(branches)), alone])
        children.share = 1 / children.owners.bincount()[children.owners].to(children.share.dtype)
        children.knobs = torch.full_like(children.knobs, torch.nan)
        return Outcome(children.take(goal.gates(children.gaps).argsort()))

    def step(self, branches: Branches) -> Work[Outcome]:
        bounder, goal = self._bounder, self._goal
        branches = within_domain(goal.domain, branches)
        if not len(branches):
            return Outcome(branches)
        at = yield from bounder.relaxed(branches, plainly if P["renarrow"] else None)
        for steps in (P["s1"], P["s2"]):
            yield from self._bound(at, branches, steps, P["crate"])
            lanes = bounder.is_open(branches).nonzero()[:, 0]
            if len(lanes) < len(branches):
                at, branches = at.take(lanes), branches.take(lanes)
            if not len(branches):
                return Outcome(branches)
        return (yield from self._split(at, branches))

    def _tuning(self, at: Relaxation, branches: Branches, rows: Tensor) -> Tuning:
        pulls = side_by_side(self._activations, branches.pulls)
        pulls = {x: own for x, own in pulls.items() if isinstance(x, Relu) or own.any()}
        return Tuning(at, self._goal.gaps, rows, pulls)

    def _bound(
        self, at: Relaxation, branches: Branches, steps: int, rate: float, is_first: bool = False
    ) -> Work[None]:
        places, is_real, rows = self._bounder.open_rows(at, branches)
        if not places.shape[1]:
            return
        tuning, saved = (
            self._tuning(at, branches, rows),
            side_by_side(self._activations, branches.knobs),
        )
        is_new = is_first or bool(branches.knobs[:, :1].isnan().any())
        if is_new:
            branches.knobs.zero_()
            steps, rate = P["root"], P["rate"]
        else:
            tuning.start_from(saved)
        bound = yield from tuning.improve(steps, rate, enough=0)
        self._bounder.learn(branches, places, is_real, bound.value)
        tuning.save(saved, self._bounder.deciding_rows(branches, places, is_real))

    def _split(self, at: Relaxation, branches: Branches) -> Work[Outcome]:
        bounder, goal = self._bounder, self._goal
        places, is_real, rows = bounder.open_rows(at, branches)
        if not places.shape[1]:
            return self._split_inputs(branches, torch.ones_like(branches.lower))
        deciding = bounder.deciding_rows(branches, places, is_real)
        tuning = self._tuning(at, branches, rows.take_along_dim(deciding[:, None, None], 1))
        tuning.start_from(side_by_side(self._activations, branches.knobs))
        bound = yield from tuning.improve(0, 0)
        if bound.slopes is None or not self._activations:
            slopes = torch.ones_like(branches.lower) if bound.slopes is None else bound.slopes[:, 0]
            return self._split_inputs(branches, slopes)
        suspects = branches.owners, at.top(bound)[:, 0], goal.gates(branches.gaps)
        weights = torch.cat([bound.rows[x][:, 0] for x in self._activations], 1)
        widths = torch.cat(
            [at.note(x, x.lines).added_offset.expand(len(branches), -1) for x in self._activations],
            1,
        )
        scores = (
            widths * (weights.clamp(min=0) - P.get("neg", 0.5) * weights.clamp(max=0))
        ).nan_to_num_(0.0, 0.0)
        can_split = scores.amax(1) > 1e-3 * suspects[2].clamp(max=1)
        best, candidates = scores.topk(min(P["cand"], scores.shape[1]))
        gains = yield from self._looked_ahead(tuning, candidates, bound)
        gains = gains.where(self._is_relu[candidates], best / 2).where(best > 0, -torch.inf)
        candidates = candidates.gather(1, gains.argsort(dim=1, descending=True))

        outcome = self._split_inputs(branches.take(~can_split), bound.slopes[~can_split, 0])
        order = suspects[2].argsort()
        order = order[can_split[order]]
        scales = weights.abs().gather(1, candidates) + weights.abs().mean(1, keepdim=True)
        branches, candidates, scales = (
            branches.take(order),
            candidates[order],
            scales[order] * P["pull"],
        )
        for level in range(candidates.shape[1]):
            times = 2**level
            branches = self._halved(
                branches, *(x[:, level].repeat_interleave(times) for x in (candidates, scales))
            )
            if 2 * len(branches) > P["few"] or level == 1:
                break
        children = Branches.joined([outcome.children, branches])
        return replace(outcome, children=children, suspects=suspects)

    def _looked_ahead(self, tuning: Tuning, candidates: Tensor, bound: LinearBound) -> Work[Tensor]:
        """How far a split of each candidate lowers its children's bounds, with no new steps."""
        lanes, count = candidates.shape
        yield tuning.at.computation.seconds(tuning.target, 2 * lanes * count) + 20 * SECONDS_A_STEP
        first, sides = 0, tuning.rows.new_tensor([1, -1]).repeat_interleave(count)[:, None]
        for activation in self._activations:
            if isinstance(activation, Relu):
                step = tuning.steps[activation]
                step.forced = (candidates.repeat(1, 2)[..., None] == step.columns + first) * sides  # type: ignore[union-attr]
            else:
                tuning.steps.pop(activation, None)
            first += activation.size
        tuning.rows = tuning.rows.expand(-1, 2 * count, -1)
        gains = (bound.value - tuning.bound().value).unflatten(1, (2, count)).nan_to_num(0.0)
        return gains.amin(1) + P.get("mix", 0.1) * gains.amax(1)

    def _halved(self, branches: Branches, neurons: Tensor, scales: Tensor) -> Branches:
        twins, neurons = branches.doubled(), neurons[:, None]
        places = self._operands[neurons]
        lower, upper = branches.floors.gather(1, places), branches.ceilings.gather(1, places)
        has_kink = self._is_relu[neurons] | (
            (lower < 0) & (upper > 0) & (upper - lower < 4 * torch.minimum(-lower, upper))
        )
        middle = (lower / 2 + upper / 2).masked_fill(has_kink, 0)
        twins.ceilings[::2].scatter_(1, places, torch.minimum(middle, upper))
        twins.floors[1::2].scatter_(1, places, torch.maximum(middle, lower))
        for side, sign in enumerate((-1, 1)):
            twins.pulls[side::2].scatter_(1, neurons, sign * scales[:, None])
            twins.knobs[side::2].scatter_(1, neurons, 0)
        return twins

    def _split_inputs(self, branches: Branches, slopes: Tensor) -> Outcome:
        """For branches in which no activation is left to split."""
        can_cut, is_discrete = free_sides(self._goal, branches), self._goal.domain.is_discrete
        scores = (slopes.abs().nan_to_num(0.0) + 1e-9) * (branches.upper - branches.lower)
        is_cut = can_cut.any(1)
        children = halved(
            branches.take(is_cut), scores.where(can_cut, -1)[is_cut].argmax(1), is_discrete
        )
        return Outcome(children, {TOO_CLOSE: branches.owners[~is_cut]})
