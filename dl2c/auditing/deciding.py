"""Decides each sample of a batch: bounds prove what they can, and the search takes the rest."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dl2c_runtime import Constraint, Result
from dl2c_runtime.options import Budget
from dl2c_runtime.result import Verdicts
from dl2c_runtime.searching.refuting import add_witnesses

if TYPE_CHECKING:
    from dl2c.proving import Proof

# About what the search of a batch costs where it finds nothing: a fixed part in the prover's
# nominal seconds, and this many evaluations of the rule for each sample.
_FIXED_WORK, _POINTS = 0.1, 150
# A trial shows whether proofs get anywhere on a model, at a small part of that cost.
_TRIAL_SAMPLES, _TRIAL_WORK, _TRIAL_POINTS = 16, 0.05, 50
_PAUSES = (1, 8, 64, math.inf)  # in batches, after each failure in a row
_STREAM_BATCHES = 8  # that a data set of unknown length is at first taken to have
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

    def note(self, proof: "Proof") -> None:
        self.is_promising = bool(proof.proved.any())
        self.pause = 0 if self.is_promising else _PAUSES[self.failures]
        self.failures = 0 if self.is_promising else self.failures + 1
        self.reason = (proof.reason or _OUT_OF_TIME).replace(_OUT_OF_TIME, _OUT_OF_WORK)


class Decider:
    """With `seconds` of None, proofs get only counted work, so that an audit repeats exactly."""

    def __init__(self, constraints: Sequence[Constraint], seconds: float | None) -> None:
        self._are_off, self._seconds_left = seconds == 0, seconds
        self._prospects = {own.name: _Prospects() for own in constraints}
        # Each searched constraint has the same claim to time. This is the part that is still due.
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
        """Gives each sample of a batch its verdict.

        `unsearched` has the text of each of the constraint's rules that has no variable.
        """
        if not constraint.variables or self._are_off:
            result = constraint(**given)
            return Decision(result, torch.zeros_like(result.satisfied), "proofs are off")
        seconds = self._share(constraint, count)
        batch = _Samples(constraint, given, count)
        before = self._seconds_left
        proof = self._brief_proof(batch, seconds)
        if proof is None or proof.undecided.all():
            result = constraint(**given)
            proved = torch.zeros_like(result.satisfied)
        else:
            result, proved = _searched(batch, proof, unsearched), proof.proved
        decision = Decision(
            result, proved & result.satisfied, self._prospects[constraint.name].reason
        )
        if seconds is None or before is None or self._seconds_left is None:
            return decision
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
        """Bounds the batch with about the work of its search, unless that has been in vain."""
        prospects = self._prospects[batch.constraint.name]
        prospects.pause -= 1
        if prospects.pause >= 0 or seconds == 0:
            return None
        limit = None if seconds is None else seconds / 4
        if not prospects.is_promising:
            rows = batch.divided(torch.arange(batch.size)[:: -(-batch.size // _TRIAL_SAMPLES)])
            trial = self._bound(batch.take(rows), limit, _TRIAL_WORK, _TRIAL_POINTS)
            prospects.note(trial)
            if not prospects.is_promising:
                return trial if len(rows) == batch.size else None
        proof = self._bound(batch, limit, _FIXED_WORK, _POINTS)
        prospects.note(proof)
        return proof

    def _with_long_proof(self, batch: "_Samples", decision: Decision, seconds: float) -> Decision:
        """Spends the batch's seconds on the samples that its search left undecided."""
        result, proved, _ = decision
        rows = (result.satisfied & ~proved).nonzero()[:, 0]
        if not len(rows) or seconds <= 0:
            return decision._replace(
                reason="it was interrupted" if self.interrupt else _OUT_OF_TIME
            )
        rows = batch.divided(rows)
        part = batch.take(rows)
        proof = self._bound(part, seconds, None, 0)
        if proof.refuted.any():
            result = _merged(result, rows, part.result_at(proof.witness), proof.refuted)
        proved = proved.index_put((rows,), proved[rows] | proof.proved)
        return Decision(result, proved & result.satisfied, proof.reason)

    def _bound(
        self, batch: "_Samples", seconds: float | None, work: float | None, points: int
    ) -> "Proof":
        from dl2c import proving  # here, since an audit with no search needs none of it

        def progress(proved: int, refuted: int) -> None:
            self.progress(f"proving {batch.constraint.name}: {proved} of {batch.size}")

        began = time.perf_counter()
        try:
            return proving.bound(
                batch.constraint, batch.given, seconds, work, progress, points * batch.size
            )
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
    constraint: Constraint
    given: Mapping[str, Any]
    size: int

    def divided(self, rows: Tensor) -> Tensor:
        """Returns the rows, or all rows if an opaque input keeps the batch from being divided."""
        inputs = (self.given[name] for name in self.constraint.signature.inputs)
        is_divisible = all(isinstance(x, Tensor) and x.shape[:1] == (self.size,) for x in inputs)
        return rows if is_divisible else torch.arange(self.size, device=rows.device)

    def take(self, rows: Tensor) -> "_Samples":
        if len(rows) == self.size:
            return self
        inputs = {name: self.given[name][rows] for name in self.constraint.signature.inputs}
        return _Samples(self.constraint, {**self.given, **inputs}, len(rows))

    def result_at(self, witness: Mapping[str, Tensor]) -> Result:
        constraint = self.constraint
        env = constraint.bound(self.given)
        # A search of no steps finds each variable's precision, and whether its region is empty.
        add_witnesses(env, constraint.searches, constraint.signature, Budget(steps=0, seed=0))
        env.update({x.key: witness[x.name].to(env[x.key]) for x in constraint.variables})
        constraint.plan(env)
        return constraint.result(env)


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
