"""Shares a call's time between a proof and a search, and reports what they found."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dl2c.nominal_work import SECONDS_A_SEARCH_STEP
from dl2c.proving.attempt import Attempt
from dl2c.proving.claims import Claim
from dl2c.proving.query_turns import QueryTurns
from dl2c.proving.refuter import Refuter
from dl2c_runtime import Constraint
from dl2c_runtime.env import BATCH, Env
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.searching.search import detached
from dl2c_runtime.summaries import summary, tally

_FIRST_SAMPLES = 16  # how many are searched before the clock is read again
# The proof's work between climbs from its suspects, and before the first thorough search.
_CLIMB_EVERY, _FIRST_THOROUGH = 0.05, 0.3
_SEARCH_SHARE = 0.1  # later restarts of the search get this share of the proof's work
_RESTART_STEPS = 30


@dataclass(repr=False)
class Proof:
    """What `prove` found, for each sample. One that is neither proved nor refuted is undecided."""

    proved: Tensor
    refuted: Tensor
    witness: dict[str, Tensor]  # a counterexample where refuted, and elsewhere a point near one
    reason: str | None  # why the rest is undecided
    seconds: float = 0.0
    work: float = field(default=0.0, compare=False)  # of the proof; see `dl2c/nominal_work.py`
    branches: int = field(default=0, compare=False)  # how many were bounded
    work_a_point: float = field(default=0.0, compare=False)  # of one evaluation of the rule

    @property
    def undecided(self) -> Tensor:
        return ~(self.proved | self.refuted)

    def __repr__(self) -> str:
        refuted, undecided = int(self.refuted.sum()), int(self.undecided.sum())
        rest = f"{undecided} undecided, since {self.reason}" if undecided else ""
        return summary(self, tally(self.proved, "proved"), f"{refuted} refuted", rest)


class Prover:
    def __init__(self, claims: Sequence[Claim]) -> None:
        self.claims = claims

    def query_turns(self, env: Env, likes: Mapping[str, Tensor], has_few: bool) -> QueryTurns:
        """Returns a proof that a query has no answer, for the query's search to advance."""
        return QueryTurns(Attempt(self.claims, env, likes), has_few)

    def prove(
        self,
        constraint: Constraint,
        bindings: Mapping[str, Any],
        seconds: float | None,
        work: float | None = None,
        progress: Callable[[int, int], None] | None = None,
        searches: bool = True,
        points: int = 0,
        is_brief: bool = False,
    ) -> Proof:
        """Proves or refutes the rule for each sample.

        With `searches` off, it only climbs from the proof's suspects. `dl2c.proving.bound` explains
        the other options. On Ctrl-C, the exception's `partial` holds what was known by then, or
        None.
        """
        began = time.perf_counter()
        deadline = began + (math.inf if seconds is None else seconds)
        env = constraint.bound(bindings)
        models = {name: env[name] for name in constraint.signature.models}

        def run(stand_ins: Mapping[str, Any]) -> Proof:
            own = env.updated({key: detached(x) for key, x in env.items()} | dict(stand_ins))
            if constraint.variables:
                own[BATCH] = own.batch
            proving = _Run(self.claims, constraint, own, deadline, progress, is_brief)
            try:
                proving.until_decided(math.inf if work is None else work, points, searches)
            except KeyboardInterrupt as interrupt:
                vars(interrupt)["partial"] = proving.proof(began, "it was interrupted")
                raise
            return proving.proof(began, "the time ran out")

        try:
            return isolated(models, env.device, run)
        except KeyboardInterrupt as interrupt:
            vars(interrupt).setdefault("partial", None)
            raise


class _Run:
    """One call of `prove`, which alternates between an `Attempt` and a `Refuter`."""

    def __init__(
        self,
        claims: Sequence[Claim],
        constraint: Constraint,
        env: Env,
        deadline: float,
        progress: Callable[[int, int], None] | None,
        is_brief: bool,
    ) -> None:
        self._constraint, self._deadline, self._progress = constraint, deadline, progress
        self._refuter = Refuter(constraint, env)
        likes = {variable.key: env[variable.key] for variable in constraint.variables}
        self._attempt = Attempt(claims, env.updated({}), likes, is_brief)
        self._work = 0.0

    @property
    def _is_late(self) -> bool:
        return time.perf_counter() > self._deadline

    @property
    def _undecided(self) -> Tensor:
        if not self._constraint.variables:
            return self._refuter.refuted.nonzero()[:0, 0]
        return (~(self._attempt.proved | self._refuter.refuted)).nonzero()[:, 0]

    def until_decided(self, most_work: float, points: int, searches: bool) -> None:
        attempt, climbed, searched = self._attempt, 0.0, 0.0
        if searches:
            self._search()
        self._note_refuted()
        for seconds in attempt.work() if len(self._undecided) else ():
            if self._is_late or self._work + seconds > most_work + points * attempt.seconds_a_point:
                break
            self._work += seconds
            if self._work > climbed + _CLIMB_EVERY * (1 + self._work):
                climbed = self._work
                self._climb()
            if searches and self._work > max(_FIRST_THOROUGH, 2 * searched):
                self._search_further(self._work - searched if searched else None)
                searched = self._work
        if not self._is_late:
            self._climb()
        if searches and not searched:
            self._search_further(None)

    def _climb(self) -> None:
        suspects, self._attempt.suspects = self._attempt.suspects, None
        if suspects:
            self._refuter.climb(*suspects)
        self._note_refuted()

    def _search_further(self, work: float | None) -> None:
        """Runs restarts that cost a share of `work`, or an audit's thorough search for None."""
        if work is None:
            return self._search(adaptive=True)
        step = SECONDS_A_SEARCH_STEP + 3 * len(self._undecided) * self._attempt.seconds_a_point
        for _ in range(int(_SEARCH_SHARE * work / (4 * _RESTART_STEPS * step))):
            self._search(steps=_RESTART_STEPS, restarts=1, adaptive=False)

    def _search(self, **changes: Any) -> None:
        """Searches in parts that grow while they stay short, so that it can stop on time."""
        samples, size = self._undecided, _FIRST_SAMPLES
        while len(samples) and not self._is_late:
            self._refuter.search(samples[:size], **changes)
            cost = size * self._attempt.seconds_a_point
            samples, size = samples[size:], size * (4 if cost < 1e-3 else 1)
            self._note_refuted()

    def _note_refuted(self) -> None:
        self._attempt.is_wanted &= ~self._refuter.refuted
        if self._progress:
            self._progress(int(self._proved.sum()), int(self._refuter.refuted.sum()))

    @property
    def _proved(self) -> Tensor:
        holds = ~self._refuter.refuted
        return holds & self._attempt.proved if self._constraint.variables else holds

    def proof(self, began: float, otherwise: str) -> Proof:
        """Returns the result so far. `otherwise` is the reason for a sample that has no other."""
        proved, refuted = self._proved, self._refuter.refuted
        is_left, reasons = ~(proved | refuted), []
        for reason, samples in self._attempt.reasons.items():
            reasons += [reason] * bool(is_left[samples].any())
            is_left[samples] = False
        why = "; ".join(reasons + [otherwise] * bool(is_left.any())) or None
        witness = self._constraint.witness(self._refuter.env.updated({}))
        seconds = time.perf_counter() - began
        counts = self._work, self._attempt.branches, self._attempt.seconds_a_point
        return Proof(proved, refuted, witness, why, seconds, *counts)
