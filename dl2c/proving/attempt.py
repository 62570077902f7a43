"""The attempt to prove a rule for one batch: which samples to work on next, and how."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from dl2c.nominal_work import SECONDS_A_PRODUCT, Work
from dl2c.proving import one_pass
from dl2c.proving.bounding.exact_values import Level
from dl2c.proving.bounding.quantities import Affine
from dl2c.proving.bounding.rounding_errors import Unbounded
from dl2c.proving.branching import Bounder, Outcome
from dl2c.proving.claims import Claim
from dl2c.proving.frontier import Branches, Frontier
from dl2c.proving.goal import Goal
from dl2c.proving.input_splits import Enumeration, InputSplits, free_sides
from dl2c.proving.narrowing import RowBounder, untuned_bound
from dl2c.proving.neuron_splits import NeuronSplits
from dl2c.proving.tracing import computed
from dl2c_runtime.env import Env

FEW_ELEMENTS = 16  # with at most this many searched elements, boxes are split instead of neurons
MOST_BYTES = 2**31  # that the open branches may hold
_CPU_BATCH, _DEVICE_BATCH = 512, 16384  # the most branches in one step
# The most elements in all the quantities of one step.
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**21, 2**26
# The branches that an enumeration gets for each sample: before bounds are tried, and when the
# models turn out to have none.
_QUICKLY_LISTED, _MOST_LISTED = 2**12, 2**21
_FIRST_QUOTA, _QUOTA_GROWTH = 64, 16  # branches for each sample in round 0, and their factor
_END_OF_ROUND = -1.0  # a claim yields this in place of a cost, to let the next claim work
# The work of setting up a claim, and the multiplications that any evaluation is taken to cost.
_SETUP_SECONDS, _LEAST_COST = 0.01, 10_000


class Splits(Protocol):
    """A way to branch. `roots` gives the samples' first branches, and `step` advances a batch."""

    most: int  # the most branches that one step takes

    def roots(self, samples: Tensor) -> Work[Outcome]: ...

    def step(self, branches: Branches) -> Work[Outcome]: ...


class Attempt:
    """A proof in progress. Iterate over `work()` while there is time, and read it at any pause."""

    def __init__(
        self,
        claims: Sequence[Claim],
        env: Env,
        likes: Mapping[str, Tensor],
        is_brief: bool = False,
    ) -> None:
        """The env holds the bindings. `likes` has any point of each variable, to give its shape.

        If `is_brief` is set, a claim with many searched elements gets no tuning and no branches.
        """
        self._claims, self._env, self._likes, self._is_brief = claims, env, likes, is_brief
        self._closed = torch.zeros(len(claims), env.batch, dtype=torch.bool, device=env.device)
        # The driver clears a sample's flag when it is refuted, and the prover when it gives up.
        self.is_wanted = torch.ones(env.batch, dtype=torch.bool, device=env.device)
        self.reasons: dict[str, Tensor] = {}  # the samples that were given up, by the reason
        # Where a search should look: some samples, a point for each by variable, and the bound on
        # the formula's gap there. The bound is infinite where the claim is known to fail.
        self.suspects: tuple[Tensor, dict[str, Tensor], Tensor] | None = None
        self.branches = 0  # how many have been bounded
        self.closed_share = 0.0  # a measure of progress, to which each whole domain adds 1
        self.can_suggest = True  # whether the suspects have a point for every variable
        self.seconds_a_point = SECONDS_A_PRODUCT * _LEAST_COST  # the work of one evaluation

    @property
    def proved(self) -> Tensor:
        return self._closed.all(0)

    def work(self) -> Work[None]:
        """Yields the cost of each piece of the proof before doing it.

        The pieces run with no gradients, and the caller's own mode comes back at each pause.
        """
        steps = self._in_turn()
        while True:
            with torch.no_grad():
                seconds = next(steps, None)
            if seconds is None:
                return
            yield seconds

    def _in_turn(self) -> Work[None]:
        """Gives every claim a round with a small quota, before any gets a larger one."""
        rounds = [self._rounds(place, claim) for place, claim in enumerate(self._claims)]
        while rounds:
            for own in list(rounds):
                try:
                    while (seconds := next(own)) != _END_OF_ROUND:
                        yield seconds
                except StopIteration:
                    rounds.remove(own)
                except Exception as error:  # a model may fail in any way, and that proves nothing
                    reason = str(error) if isinstance(error, Unbounded) else _described(error)
                    self._give_up(reason, self.is_wanted.nonzero()[:, 0])
                    return

    def _open(self, place: int) -> Tensor:
        """Returns the samples that still need a proof of the claim at this place."""
        return (self.is_wanted & ~self._closed[place]).nonzero()[:, 0]

    def _give_up(self, reason: str, samples: Tensor) -> None:
        if len(samples):
            self.is_wanted[samples] = False
            self.reasons[reason] = torch.cat(
                [self.reasons.get(reason, samples[:0]), samples]
            ).unique()

    def _rounds(self, place: int, claim: Claim) -> Work[None]:
        """Proves one claim, and yields `_END_OF_ROUND` after each round."""
        if not len(self._open(place)):
            return
        if not claim.variables:
            holds = computed(claim.verdict, self._env.updated({}))[0]
            self._closed[place] = holds
            return self._give_up("the rule fails", (~holds).nonzero()[:, 0])
        yield _SETUP_SECONDS
        goal = Goal(claim, self._env, self._likes)
        if bounder := (yield from self._prepared(place, goal)):
            yield from self._with_bounds(place, bounder)

    def _prepared(self, place: int, goal: Goal) -> Work[Bounder | None]:
        """Enumerates a small discrete domain, and traces the claim if any sample is left open.

        Returns None if no sample needs bounds.
        """
        lower, upper = goal.domain.box
        self.can_suggest &= not any(member.follows for member in goal.domain.members)
        is_endless = ~(upper - lower < torch.inf).all(1) & ~(lower > upper).any(1)
        self._give_up(
            "the region of a searched variable has an open side", is_endless.nonzero()[:, 0]
        )
        free = (lower < upper)[self.is_wanted].any(0)
        can_list = free.sum() <= 64 and not (free & ~goal.domain.is_discrete).any()
        listing = Enumeration(goal, _batch_limits(self._env.device)[0])
        if can_list:
            yield from self._round(place, goal, listing, _QUICKLY_LISTED)
        if not len(self._open(place)):
            return None
        try:
            goal.trace()
        except Unbounded:
            if can_list:
                yield from self._round(place, goal, listing, _MOST_LISTED)
            raise
        samples = yield from goal.samples(goal.arithmetic.dtype)
        yield 4 * goal.computation.seconds(goal.gaps, 8)
        goal.check(samples)
        return Bounder(goal, samples)

    def _with_bounds(self, place: int, bounder: Bounder) -> Work[None]:
        """Tries one pass of bounds, and then rounds of branching with a growing quota."""
        goal, (most_branches, most_elements) = bounder.goal, _batch_limits(self._env.device)
        moving = goal.computation.levels[Level.SEARCHED]
        layers = (x for x in moving if isinstance(x, Affine) and x.weights)
        self.seconds_a_point = SECONDS_A_PRODUCT * (_LEAST_COST + sum(x.cost for x in layers))
        fitting = most_elements // sum(x.size for x in moving)
        most = max(1, min(most_branches, fitting, bounder.most_branches))
        counts = free_sides(goal, bounder.roots(self._open(place)[:64])).sum(1)
        has_few = bool((counts <= FEW_ELEMENTS).all())
        if not has_few:
            yield from self._in_one_pass(place, bounder, most, None)
        if self._is_brief and not has_few:
            if any(x.mixing > 1 and not x.is_opaque for x in bounder.narrowed):
                yield from self._in_one_pass(place, bounder, max(1, most // 8), untuned_bound)
            return
        for number in itertools.count():
            if not len(self._open(place)):
                return
            splits: Splits = (
                InputSplits(bounder, most) if has_few else NeuronSplits(bounder, most, number)
            )
            quota = _FIRST_QUOTA * _QUOTA_GROWTH**number if has_few or number else 0
            is_alone = len(self._open(place)) == 1 and (has_few or number > 1)
            yield from self._round(place, goal, splits, torch.inf if is_alone else quota)
            yield _END_OF_ROUND

    def _in_one_pass(
        self, place: int, bounder: Bounder, most: int, narrower: RowBounder | None
    ) -> Work[None]:
        for samples in self._open(place).split(most):
            left = yield from one_pass.unproved(bounder, samples, narrower)
            self._closed[place, samples[~torch.isin(samples, left)]] = True

    def _round(self, place: int, goal: Goal, splits: Splits, quota: float) -> Work[None]:
        """Works on each open sample until it is proved, or has had its quota of branches."""
        count = self._env.batch
        for samples in self._open(place).split(max(1, splits.most // 8)):
            samples = samples[self.is_wanted[samples]]
            frontier, spent = Frontier(), torch.zeros_like(self.is_wanted, dtype=torch.int64)
            # `pending` counts each sample's open branches. A branch that is dropped for lack of
            # quota still counts, so its sample is not proved.
            pending, taken, share = torch.ones_like(spent), samples, float(len(samples))
            outcome = yield from splits.roots(samples)
            while True:
                for reason, own in outcome.given_up.items():
                    self._give_up(reason, own)
                children = outcome.children
                pending += children.owners.bincount(minlength=count) - taken.bincount(
                    minlength=count
                )
                self._closed[place] |= (pending == 0) & self.is_wanted
                self.closed_share += share - float(children.share.sum())
                self._keep_suspects(goal, outcome)
                frontier.push(children)
                if frontier.bytes > MOST_BYTES:
                    self._give_up("its proof needs too much memory", pending.argmax()[None])
                branches = self._next(frontier, splits.most, spent <= quota - 1)
                if not branches:
                    break
                taken, share = branches.owners, float(branches.share.sum())
                spent += taken.bincount(minlength=count)
                self.branches += len(branches)
                outcome = yield from splits.step(branches)

    def _next(self, frontier: Frontier, most: int, has_quota: Tensor) -> Branches | None:
        """Pops the next batch, and drops the branches of samples that are out of the round."""
        while frontier:
            branches = frontier.pop(most)
            is_kept = (self.is_wanted & has_quota)[branches.owners]
            if is_kept.any():
                return branches if is_kept.all() else branches.take(is_kept)
        return None

    def _keep_suspects(self, goal: Goal, outcome: Outcome) -> None:
        """Replaces the suspects with the outcome's, but keeps those that are known to fail."""
        if outcome.suspects and len(outcome.suspects[0]):
            owners, points, bounds = outcome.suspects
            new = owners, goal.domain.points(points), bounds.double()
            if self.suspects and (is_sure := self.suspects[2] == torch.inf).any():
                old = self.suspects
                if old[1].keys() != new[1].keys():
                    return
                values = {key: torch.cat([x[is_sure], new[1][key]]) for key, x in old[1].items()}
                new = (
                    torch.cat([old[0][is_sure], owners]),
                    values,
                    torch.cat([old[2][is_sure], new[2]]),
                )
            self.suspects = new


def _batch_limits(device: torch.device) -> tuple[int, int]:
    """Returns the most branches in one step, and the most elements in its quantities."""
    is_cpu = device.type == "cpu"
    return (_CPU_BATCH, _CPU_ELEMENTS) if is_cpu else (_DEVICE_BATCH, _DEVICE_ELEMENTS)


def _described(error: Exception) -> str:
    return f"bounding it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
