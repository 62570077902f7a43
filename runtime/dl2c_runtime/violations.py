"""Global and conditional violation, accumulated over batches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dl2c_runtime.result import Result

_WHOLE = "(the whole constraint)"


class Rates(NamedTuple):
    """How often one rule is violated: among all examples, and among those where it fires."""

    text: str
    examples: int
    fired: int  # examples on which some antecedent holds
    violated: int

    @property
    def global_violation(self) -> float:
        return self.violated / self.examples if self.examples else math.nan

    @property
    def conditional_violation(self) -> float:
        return self.violated / self.fired if self.fired else math.nan


class Report(NamedTuple):
    """The rates of a whole constraint and of each of its rules. It prints as a table."""

    whole: Rates
    rules: list[Rates]

    def __str__(self) -> str:
        rows = [
            f"{rates.global_violation:>7.1%}{rates.conditional_violation:>13.1%}  {rates.text}"
            for rates in (self.whole, *self.rules)
        ]
        return "\n".join([" global  conditional", *rows])


def counts(result: Result, rules: int) -> Tensor:
    """Counts the examples, those that fired and those that are violated, in three columns.

    The first row is for the whole constraint, and each of the others for one rule.
    """
    satisfied, fired = result.rules
    if satisfied.shape[1] != rules:
        raise ValueError("this result is from a constraint with another number of rules")
    violated = ~torch.cat([result.satisfied[:, None], satisfied], 1)
    # A rule that is unknown is violated, even if its antecedent is unknown too.
    fired = torch.cat([fired.any(1, keepdim=True), fired], 1) | violated
    return torch.stack([torch.ones_like(fired), fired, violated], 2).sum(0)


def report(rules: Sequence[str], counts: Tensor) -> Report:
    texts = [_WHOLE, *rules]
    whole, *parts = (Rates(text, *row) for text, row in zip(texts, counts.tolist(), strict=True))
    return Report(whole, parts)


class Violations:
    """A tally over batches. Call `update` with each result, and `compute` for the report."""

    def __init__(self, rules: Sequence[str]) -> None:
        self._texts = [_WHOLE, *rules]
        self.reset()

    def reset(self) -> None:
        self._examples = 0
        self._counts: Tensor | None = None  # stays on the device until `compute`

    def update(self, result: Result) -> None:
        own = counts(result, len(self._texts) - 1)[:, 1:]
        self._counts = own if self._counts is None else self._counts + own
        self._examples += len(result.satisfied)

    def compute(self) -> Report:
        rows = [[0, 0]] * len(self._texts) if self._counts is None else self._counts.tolist()
        return report(self._texts[1:], torch.tensor([[self._examples, *row] for row in rows]))
