"""Decides each sample of a batch: bounds prove what they can, and the search takes the rest.

A batch first gets a *brief* proof, which is about one pass of bounds, and then the search. The
samples that are still undecided get a *further* proof, with as much work as the searches have done,
or a *long* one if the user gave seconds. `dl2c/nominal_work.py` defines work.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from dl2c.nominal_work import SECONDS_A_SEARCH_STEP
from dl2c.sample_picking import picked_samples
from dl2c_runtime import Constraint, Result
from dl2c_runtime.options import Budget
from dl2c_runtime.result import Verdicts
from dl2c_runtime.searching.refuting import add_witnesses

if TYPE_CHECKING:
    from dl2c.proving import Proof

# A brief proof gets this much work for its setup, and the work of this many evaluations for each
# sample, which is what the search's first two rounds would spend.
_FIXED_WORK, _POINTS = 0.04, 40
_LEAST_FURTHER_WORK = 0.03  # less would not pay for the setup of a second attempt
_WORK_WITH_NO_INPUT = 2.0  # a rule with no input gets more, since its one sample is the whole audit
# A trial on this many samples comes first, if `_Samples.cost` exceeds the second number.
_TRIAL_SAMPLES, _MOST_WITHOUT_TRIAL = 16, 2**23
# That cost counts an input's element, and a model that is no module, as this many weights.
_WEIGHTS_AN_ELEMENT, _UNSEEN_WEIGHTS = 64, 2**20
_PAUSES = (1, 8, 64, math.inf)  # the batches that get no proof after each failure in a row
_STREAM_BATCHES = 8  # a data set of unknown length is at first taken to have this many
_OUT_OF_TIME = "the time ran out"
_OUT_OF_WORK = "proofs need more than the default effort; give them seconds with --prove or prove="


class Decision(NamedTuple):
    result: Result
    proved: Tensor
    reason: str | None  # why the rest of the satisfied samples are not proved


@dataclass
class _Prospects:
    """Tracks whether proofs of one constraint are still worth trying."""

    is_promising: bool = False  # the last attempt proved a sample
    failures: int = 0
    pause: float = 0  # batches until the next trial
    reason: str | None = None

    def is_due(self) -> bool:
        """Counts a batch, and says if the pause is over."""
        self.pause -= 1
        return self.pause < 0

    def note(self, proof: "Proof") -> None:
        """Records an attempt. One that proved nothing starts a longer pause than the last."""
        self.is_promising = bool(proof.proved.any())
        self.pause = 0 if self.is_promising else _PAUSES[self.failures]
        self.failures = 0 if self.is_promising else self.failures + 1
        self.reason = (proof.reason or _OUT_OF_TIME).replace(_OUT_OF_TIME, _OUT_OF_WORK)


@dataclass
class _Account:
    """Tracks one constraint's effort. `balance` is the work of its searches less its proofs'."""

    brief: _Prospects = field(default_factory=_Prospects)
    further: _Prospects = field(default_factory=_Prospects)
    balance: float = 0.0
    work_a_point: float = 0.0


class Decider:
    """Gives each sample of a batch its verdict, and keeps the proofs within their budget.

    `seconds` is the time for all the proofs of an audit, and 0 turns them off. With None, proofs
    get only counted work, so that an audit repeats exactly.
    """

    def __init__(self, constraints: Sequence[Constraint], seconds: float | None) -> None:
        self._are_off, self._seconds_left = seconds == 0, seconds
        self._accounts = {own.name: _Account() for own in constraints}
        # Each searched constraint is owed an equal part of the time. This is how much of it is
        # left.
        self._claims = {own.name: 1.0 for own in constraints if own.variables}
        self._seen = Counter[str]()
        self.count: float | None = None  # of the samples that this process gets, if it is known
        self.progress: Callable[[str], None] = lambda _: None
        self.interrupt: KeyboardInterrupt | None = None  # to raise once its batch has been counted

    def __call__(
        self,
        constraint: Constraint,
        given: Mapping[str, Any],
        count: int,
        unsearched: Collection[str],
    ) -> Decision:
        """Decides a batch of `count` samples, whose bindings are `given`.

        `unsearched` has the text of each of the constraint's rules that has no variable.
        """
        if not constraint.variables or self._are_off:
            result = constraint(**given)
            return Decision(result, torch.zeros_like(result.satisfied), "proofs are off")
        seconds = self._share(constraint, count)
        batch = _Samples(constraint, given, count)
        before = self._seconds_left
        account, proof = self._accounts[constraint.name], self._brief_proof(batch, seconds)
        searched = _search_work(constraint, account.work_a_point)
        if proof is None or proof.undecided.all():
            result = constraint(**given)
            proved = torch.zeros_like(result.satisfied)
        else:
            result, proved = _searched(batch, proof, unsearched), proof.proved
        account.balance += _search_work(constraint, account.work_a_point) - searched
        decision = Decision(result, proved & result.satisfied, account.brief.reason)
        if seconds is None or before is None or self._seconds_left is None:
            return self._with_further_proof(batch, decision)
        return self._with_long_proof(batch, decision, seconds - (before - self._seconds_left))

    def _share(self, constraint: Constraint, count: int) -> float | None:
        """Returns this batch's seconds. What earlier ones did not use is shared again."""
        if self._seconds_left is None:
            return None
        name = constraint.name
        to_come: float = count
        if constraint.signature.inputs and self.count is None:
            to_come = max(self._seen[name], _STREAM_BATCHES * count)
        elif constraint.signature.inputs and self.count:
            to_come = self.count - self._seen[name]
        claim = self._claims[name] * count / max(count, to_come)
        seconds = max(0.0, self._seconds_left) * claim / (sum(self._claims.values()) or 1)
        self._claims[name] -= claim
        self._seen[name] += count
        return 0.0 if self.interrupt else seconds

    def _brief_proof(self, batch: "_Samples", seconds: float | None) -> "Proof | None":
        """Bounds the whole batch in the cheapest ways. Returns None if that seems in vain."""
        prospects = self._accounts[batch.constraint.name].brief
        if not prospects.is_due() or seconds == 0 or not batch.constraint.signature.inputs:
            return None
        limit = None if seconds is None else seconds / 4
        if not prospects.is_promising and batch.cost() > _MOST_WITHOUT_TRIAL:
            rows = batch.divided(torch.arange(batch.size)[:: -(-batch.size // _TRIAL_SAMPLES)])
            trial = self._bound(batch.take(rows), limit, _FIXED_WORK, _POINTS)
            prospects.note(trial)
            if len(rows) == batch.size or not prospects.is_promising:
                return trial if len(rows) == batch.size else None
        proof = self._bound(batch, limit, _FIXED_WORK, _POINTS)
        prospects.note(proof)
        return proof

    def _with_further_proof(self, batch: "_Samples", decision: Decision) -> Decision:
        """Spends what the searches have earned on the samples that are still undecided."""
        account = self._accounts[batch.constraint.name]
        work = account.balance if batch.constraint.signature.inputs else _WORK_WITH_NO_INPUT
        rows, reason = _undecided(decision), decision.reason or _OUT_OF_WORK
        is_worthwhile = len(rows) and work >= _LEAST_FURTHER_WORK and _OUT_OF_WORK in reason
        if not (is_worthwhile and account.further.is_due()):
            return decision
        rows = batch.divided(rows)
        few = batch.divided(rows[:: -(-len(rows) // _TRIAL_SAMPLES)])
        if not account.further.is_promising and len(few) < len(rows):
            share = _LEAST_FURTHER_WORK + (work - _LEAST_FURTHER_WORK) * len(few) / len(rows)
            decision = self._with_counted_proof(batch, decision, few, share)
            rows, work = batch.divided(_undecided(decision)), account.balance
            if not (account.further.is_promising and len(rows) and work >= _LEAST_FURTHER_WORK):
                return decision
        return self._with_counted_proof(batch, decision, rows, work)

    def _with_counted_proof(
        self, batch: "_Samples", decision: Decision, rows: Tensor, work: float
    ) -> Decision:
        prospects = self._accounts[batch.constraint.name].further
        prospects.note(proof := self._bound(batch.take(rows), None, work, 0))
        return _joined(batch, decision, rows, proof)._replace(reason=prospects.reason)

    def _with_long_proof(self, batch: "_Samples", decision: Decision, seconds: float) -> Decision:
        """Spends the batch's seconds on the samples that its search left undecided."""
        rows = _undecided(decision)
        if not len(rows) or seconds <= 0:
            return decision._replace(
                reason="it was interrupted" if self.interrupt else _OUT_OF_TIME
            )
        rows = batch.divided(rows)
        return _joined(batch, decision, rows, self._bound(batch.take(rows), seconds, None, 0))

    def _bound(
        self, batch: "_Samples", seconds: float | None, work: float | None, points: int
    ) -> "Proof":
        """Runs the prover, and charges its work and time. With any `points`, the proof is brief."""
        from dl2c import proving  # here, since an audit with no search needs none of it

        def progress(proved: int, refuted: int) -> None:
            self.progress(f"proving {batch.constraint.name}: {proved} of {batch.size}")

        began = time.perf_counter()
        try:
            effort = work, progress, points * batch.size, bool(points)
            proof = proving.bound(batch.constraint, batch.given, seconds, *effort)
            account = self._accounts[batch.constraint.name]
            account.balance -= proof.work
            account.work_a_point = proof.work_a_point
            return proof
        except KeyboardInterrupt as interrupt:
            proof = vars(interrupt).pop("partial", None)
            if proof is None or work is not None:
                raise
            self.interrupt = interrupt
            return proof
        finally:
            self.progress("auditing")
            if self._seconds_left is not None:
                self._seconds_left -= time.perf_counter() - began


class _Samples(NamedTuple):
    """A constraint with the bindings of a batch of `size` samples."""

    constraint: Constraint
    given: Mapping[str, Any]
    size: int

    def divided(self, rows: Tensor) -> Tensor:
        """Returns the rows, or all rows if an opaque input keeps the batch from being divided."""
        inputs = (self.given[name] for name in self.constraint.signature.inputs)
        is_divisible = all(isinstance(x, Tensor) and x.shape[:1] == (self.size,) for x in inputs)
        return rows if is_divisible else torch.arange(self.size, device=rows.device)

    def cost(self) -> int:
        """Returns a rough count of the multiplications in one evaluation of the batch."""
        signature = self.constraint.signature
        models = [self.given.get(name) for name in signature.models]
        weights = sum(
            sum(x.numel() for x in own.parameters())
            if isinstance(own, nn.Module)
            else _UNSEEN_WEIGHTS
            for own in models
        )
        inputs = (self.given[name] for name in signature.inputs)
        elements = sum(x.numel() for x in inputs if isinstance(x, Tensor))
        return self.size * weights + _WEIGHTS_AN_ELEMENT * elements

    def take(self, rows: Tensor) -> "_Samples":
        """Returns the batch of these rows, which must come from `divided`."""
        if len(rows) == self.size:
            return self
        inputs = picked_samples(self.given, self.constraint.signature.inputs, rows)
        return _Samples(self.constraint, {**self.given, **inputs}, len(rows))

    def result_at(self, witness: Mapping[str, Tensor]) -> Result:
        """Returns the constraint's result at these points, with no search."""
        constraint = self.constraint
        env = constraint.bound(self.given)
        # A search of no steps finds each variable's precision, and whether its region is empty.
        add_witnesses(env, constraint.searches, constraint.signature, Budget(steps=0, seed=0))
        env.update({x.key: witness[x.name].to(env[x.key]) for x in constraint.variables})
        constraint.plan(env)
        return constraint.result(env)


def _search_work(constraint: Constraint, work_a_point: float) -> float:
    """Returns the work of all the constraint's searches so far."""
    histories = (search.history for search in constraint.searches)
    return sum(x.evaluations * SECONDS_A_SEARCH_STEP + x.points * work_a_point for x in histories)


def _undecided(decision: Decision) -> Tensor:
    return (decision.result.satisfied & ~decision.proved).nonzero()[:, 0]


def _joined(batch: _Samples, decision: Decision, rows: Tensor, proof: "Proof") -> Decision:
    """Returns the decision with what a later proof of these rows has found."""
    result, proved, _ = decision
    if proof.refuted.any():
        result = _merged(result, rows, batch.take(rows).result_at(proof.witness), proof.refuted)
    proved = proved.index_put((rows,), proved[rows] | proof.proved)
    return Decision(result, proved & result.satisfied, proof.reason)


def _searched(batch: _Samples, proof: "Proof", unsearched: Collection[str]) -> Result:
    """Returns the result at the proof's points, with a search wherever that could tell more."""
    constraint = batch.constraint
    result = batch.result_at(proof.witness)
    # A proof does not show whether any point meets the antecedent, as none does in a vacuous rule.
    places = [place for place, text in enumerate(constraint.rules) if text not in unsearched]
    has_fired = result.rules.fired[:, places].all(1) | result.empty
    is_open = result.satisfied & ~(proof.proved & has_fired)
    if not is_open.any():
        return result
    rows = batch.divided(is_open.nonzero()[:, 0])
    return _merged(result, rows, constraint(**batch.take(rows).given), is_open[rows])


def _merged(result: Result, rows: Tensor, other: Result, is_taken: Tensor) -> Result:
    """Returns `result` with the entries of `other` in these rows, where `is_taken`."""

    def merge(own: Tensor, new: Tensor) -> Tensor:
        return own.index_put((rows[is_taken],), new[is_taken].to(own))

    return Result(
        merge(result.loss, other.loss),
        merge(result.satisfied, other.satisfied),
        {name: merge(x, other.witness[name]) for name, x in result.witness.items()},
        merge(result.empty, other.empty),
        Verdicts(*map(merge, result.rules, other.rules)),
    )
