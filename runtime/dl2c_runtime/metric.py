"""Violations as a torchmetrics metric, which frameworks log and add up over processes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from dl2c_runtime.result import Result
from dl2c_runtime.violations import Report, counts, report

_MEASURES = ("satisfied", "global_violation", "conditional_violation")


class ViolationMetric(Metric):
    """Computes one `measure` of the rule with that index, or of the whole constraint for None."""

    is_differentiable = False
    full_state_update = False
    counts: Tensor

    def __init__(
        self, rules: Sequence[str], measure: str, rule: int | None, **options: Any
    ) -> None:
        if measure not in _MEASURES:
            raise ValueError(f"measure must be one of {', '.join(_MEASURES)}, not {measure!r}")
        if rule is not None and rule not in range(len(rules)):
            raise ValueError(f"rule must be from 0 to {len(rules) - 1}, not {rule!r}")
        super().__init__(**options)
        self.rules, self.measure, self.row = list(rules), measure, 0 if rule is None else rule + 1
        self.add_state("counts", torch.zeros(1 + len(rules), 3, dtype=torch.int64), "sum")

    def update(self, result: Result) -> None:
        self.counts = self.counts + counts(result, len(self.rules))

    def compute(self) -> Tensor:
        examples, fired, violated = self.counts[self.row]
        if self.measure == "satisfied":
            return (examples - violated) / examples
        return violated / (examples if self.measure == "global_violation" else fired)

    def report(self) -> Report:
        """Returns every measure of every rule, over all processes."""
        with self.sync_context():
            return report(self.rules, self.counts)
