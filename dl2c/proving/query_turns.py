"""Gives a proof turns within a query's search, in proportion to the work that the search does."""

import time

from torch import Tensor

from dl2c.nominal_work import SECONDS_A_SEARCH_STEP
from dl2c.proving.attempt import Attempt

# A query's step costs more than a constraint's, since each evaluation is checked for an answer.
_SECONDS_AN_EVALUATION = SECONDS_A_SEARCH_STEP + 1e-4
# The proof's work for each unit of the search's, while it is getting somewhere, and if not.
_SHARE, _HOPELESS_SHARE = 10.0, 0.5
_RAMP = 0.1  # with many searched elements, the share reaches 1 after this much work by the search
# A proof is hopeless if, after this much work, less than this share of its domain is closed.
_TRIAL, _LEAST_PROGRESS = 5.0, 1e-4
_SHORTEST_TURN = 0.02  # the least work that is worth a turn; it grows as the proof goes on
_HEAD_START = 0.05  # about the work that the search has done before the first turn


class QueryTurns:
    """The search earns the proof credit, which it spends. `has_few` means few searched elements."""

    def __init__(self, attempt: Attempt, has_few: bool) -> None:
        self._attempt, self._has_few = attempt, has_few
        self._steps = attempt.work()
        self._next: float | None = 0.0  # the cost of the proof's next step, or None if it has ended
        self._credit = self._searched = _HEAD_START
        self._work = 0.0

    @property
    def is_proved(self) -> bool:
        return bool(self._attempt.proved.all())

    @property
    def has_ended(self) -> bool:
        return self._next is None

    def take(self, points: int, deadline: float) -> dict[str, Tensor] | None:
        """Credits one step of the search on that many points, and runs the proof if a turn is due.

        Returns points for the search to start from, by variable, or None.
        """
        attempt = self._attempt
        seconds = _SECONDS_AN_EVALUATION + 3 * points * attempt.seconds_a_point
        self._searched += seconds
        share = _SHARE if self._has_few else min(_SHARE, self._searched / _RAMP)
        is_hopeless = self._work > _TRIAL and attempt.closed_share < _LEAST_PROGRESS
        self._credit += seconds * (
            share if attempt.can_suggest and not is_hopeless else _HOPELESS_SHARE
        )
        if self._next is None or self._credit < max(self._next, _SHORTEST_TURN * (1 + self._work)):
            return None
        while self._next is not None and self._next <= self._credit:
            if time.perf_counter() > deadline:
                return None
            self._credit, self._work = self._credit - self._next, self._work + self._next
            self._next = next(self._steps, None)
        suspects, attempt.suspects = attempt.suspects, None
        if not suspects:
            return None
        best = suspects[2].argsort(descending=True, stable=True)[:256]
        return {key: x[best] for key, x in suspects[1].items()}
