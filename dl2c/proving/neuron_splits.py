"""Branch and bound on the inputs of activations, for domains with many elements."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from dl2c.nominal_work import Work
from dl2c.proving.bounding.activations import Activation, Relu
from dl2c.proving.bounding.quantities import Quantity
from dl2c.proving.bounding.relaxation import LinearBound, Relaxation
from dl2c.proving.branching import Bounder, Outcome, by_quantity, halved, within_domain
from dl2c.proving.frontier import Branches
from dl2c.proving.input_splits import TOO_CLOSE, free_sides
from dl2c.proving.narrowing import RowBounder, untuned_bound
from dl2c.proving.neuron_choice import best_neurons
from dl2c.proving.tuning import Tuning

# The steps of tuning for a root's gaps and for a neuron's own bounds, and their learning rate.
_ROOT_STEPS, _NEURON_STEPS, _RATE = 20, 12, 0.35
# A proof's size has a heavy tail, so later rounds try other settings. Each has the steps of tuning
# in two stages, between which closed branches leave, and the `lower_line` for `best_neurons`.
_BRIEF, _PATIENT = ((3, 10), 0.5), ((4, 24), 0.1)
_FEWEST = 64  # a step on fewer branches costs as much, so a small batch splits two neurons


def _tuned(at: Relaxation, target: Quantity, rows: Tensor) -> Work[LinearBound]:
    """Returns the linear bound after some steps of tuning. It is a `RowBounder`."""
    return (yield from Tuning(at, target, rows, {}).improve(_NEURON_STEPS, _RATE))


class NeuronSplits:
    """Tunes each branch's bounds, and splits the neuron at which they lose the most."""

    def __init__(self, bounder: Bounder, most: int, round_: int) -> None:
        """After round 0, each neuron's own bounds are tuned too, before any neuron is split."""
        self._bounder, self._goal, self.most = bounder, bounder.goal, most
        self._narrowers: list[RowBounder] = [untuned_bound, _tuned] if round_ else [untuned_bound]
        self._steps, self._lower_line = _PATIENT if round_ > 1 else _BRIEF
        path = self._goal.computation.path(self._goal.gaps)
        self._activations = [x for x in reversed(path) if isinstance(x, Activation)]
        starts = itertools.accumulate((x.size for x in bounder.narrowed), initial=0)
        first, device = dict(zip(bounder.narrowed, starts, strict=False)), self._goal.env.device
        # For each element of an activation: where its operand's bounds are, and its kind.
        none = torch.arange(0, device=device)
        places = [
            torch.arange(x.size, device=device) + first[x.operands[0]] for x in self._activations
        ]
        kinds = [none.new_full([x.size], isinstance(x, Relu)) for x in self._activations]
        self._operands, self._is_relu = torch.cat([none, *places]), torch.cat([none, *kinds]).bool()

    def roots(self, samples: Tensor) -> Work[Outcome]:
        """Narrows the neurons once, for all the branches that follow."""
        bounder = self._bounder
        branches = within_domain(self._goal.domain, bounder.roots(samples, len(self._operands)))
        for narrower in self._narrowers:
            if len(branches):
                at = yield from bounder.relaxed(branches, narrower)
                yield from self._bound(at, branches, _ROOT_STEPS, is_fresh=True)
                branches = branches.take(bounder.is_open(branches))
        return Outcome(self._by_gap(branches) if len(branches) else branches)

    def _by_gap(self, branches: Branches) -> Branches:
        """Gives each open gap that the formula cannot do without a branch of its own.

        The sample's other branches then take that gap to hold.
        """
        gates = self._goal.gates
        is_open = gates.open_gaps(branches.gaps) & self._goal.moves
        is_alone = gates.necessary(branches.gaps.masked_fill(is_open, -torch.inf)) & is_open
        lanes, places = is_alone.nonzero().split(1, 1)
        alone = branches.take(lanes[:, 0])
        own = alone.gaps.gather(1, places)
        alone.gaps = alone.gaps.masked_fill(is_open[lanes[:, 0]], -torch.inf).scatter(
            1, places, own
        )
        rest = replace(branches, gaps=branches.gaps.masked_fill(is_alone, -torch.inf))
        children = Branches.joined([rest.take(self._bounder.is_open(rest)), alone])
        children.share = children.share / children.owners.bincount()[children.owners]
        return children.take(gates(children.gaps).argsort())

    def step(self, branches: Branches) -> Work[Outcome]:
        branches = within_domain(self._goal.domain, branches)
        if not len(branches):
            return Outcome(branches)
        at = yield from self._bounder.relaxed(branches, None)
        is_early = 2 * len(branches) <= _FEWEST and not branches.pulls.any()
        for steps in (_ROOT_STEPS,) if is_early else self._steps:
            yield from self._bound(at, branches, steps)
            lanes = self._bounder.is_open(branches).nonzero()[:, 0]
            if not len(lanes):
                return Outcome(branches.take(lanes))
            if len(lanes) < len(branches):
                at, branches = at.take(lanes), branches.take(lanes)
        return (yield from self._split(at, branches))

    def _tuning(self, at: Relaxation, branches: Branches, rows: Tensor, is_fresh: bool) -> Tuning:
        every = by_quantity(self._activations, branches.pulls)
        pulls: dict[Quantity, Tensor] = {
            x: own for x, own in every.items() if isinstance(x, Relu) or own.any()
        }
        tuning = Tuning(at, self._goal.gaps, rows, pulls)
        if not is_fresh:
            tuning.start_from(by_quantity(self._activations, branches.knobs))
        return tuning

    def _bound(
        self, at: Relaxation, branches: Branches, steps: int, is_fresh: bool = False
    ) -> Work[None]:
        """Tightens the branches' gaps by tuning, and keeps the deciding row's knobs for later."""
        places, is_real, rows = self._bounder.open_rows(at, branches)
        if places.shape[1]:
            tuning = self._tuning(at, branches, rows, is_fresh)
            bound = yield from tuning.improve(steps, _RATE, enough=0)
            self._bounder.learn(branches, places, is_real, bound.value)
            deciding = self._bounder.deciding_rows(branches, places, is_real)
            tuning.save(by_quantity(self._activations, branches.knobs), deciding)

    def _split(self, at: Relaxation, branches: Branches) -> Work[Outcome]:
        places, is_real, rows = self._bounder.open_rows(at, branches)
        if not places.shape[1]:
            return self._split_inputs(branches, None)
        deciding = self._bounder.deciding_rows(branches, places, is_real)[:, None, None]
        tuning = self._tuning(at, branches, rows.take_along_dim(deciding, 1), is_fresh=False)
        bound = yield from tuning.improve(0, 0)
        if bound.slopes is None or not self._activations:
            return self._split_inputs(branches, bound.slopes)
        values = self._goal.gates(branches.gaps)
        suspects = branches.owners, at.top(bound)[:, 0], values
        neurons, scales, falls, loss = yield from best_neurons(
            tuning, bound, self._activations, self._lower_line
        )
        can_split = loss > 1e-3 * values.clamp(max=1)
        outcome = self._split_inputs(branches.take(~can_split), bound.slopes[~can_split])
        order = values.argsort()  # the worst come first in the next step
        order = order[can_split[order]]
        choices = [x[order] for x in (neurons, scales, falls)]
        branches = self._halved(branches.take(order), *(x[:, :1] for x in choices))
        if 2 * len(branches) <= _FEWEST and neurons.shape[1] > 1:
            second = (x[:, 1:2].repeat_interleave(2, 0) for x in choices)
            branches = self._halved(branches, *second)
        children = Branches.joined([outcome.children, branches])
        return replace(outcome, children=children, suspects=suspects)

    def _halved(
        self, branches: Branches, neurons: Tensor, scales: Tensor, falls: Tensor
    ) -> Branches:
        """Splits each branch at its neuron, into the part below a threshold and the part above."""
        twins, places = branches.doubled(), self._operands[neurons]
        lower, upper = branches.floors.gather(1, places), branches.ceilings.gather(1, places)
        bends_at_0 = self._is_relu[neurons] | (upper - lower < 4 * torch.minimum(-lower, upper))
        middle = (lower / 2 + upper / 2).masked_fill(bends_at_0, 0)
        twins.ceilings[::2].scatter_(1, places, torch.minimum(middle, upper))
        twins.floors[1::2].scatter_(1, places, torch.maximum(middle, lower))
        slopes = branches.knobs.gather(1, neurons).clamp(max=1)
        for side, sign in enumerate((-1, 1)):
            twins.pulls[side::2].scatter_(1, neurons, sign * scales)
            # This multiplier gives the neuron the slope that it had, if it was on its lower line.
            start = falls * (1 - slopes if side else slopes)
            twins.knobs[side::2].scatter_(1, neurons, start)
        return twins

    def _split_inputs(self, branches: Branches, slopes: Tensor | None) -> Outcome:
        """Splits the searched elements, for branches in which no activation is left to split."""
        can_cut, scores = free_sides(self._goal, branches), branches.upper - branches.lower
        if slopes is not None:
            scores = scores * (slopes[:, 0].abs().nan_to_num(0.0) + 1e-9)
        is_cut = can_cut.any(1)
        axes = scores.where(can_cut, -1)[is_cut].argmax(1)
        children = halved(branches.take(is_cut), axes, self._goal.domain.is_discrete)
        return Outcome(children, {TOO_CLOSE: branches.owners[~is_cut]})
