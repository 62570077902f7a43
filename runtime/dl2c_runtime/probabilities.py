"""Checks that probabilities, logits and rows are what the spec declares them to be."""

import math

from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import HALVES, is_free_to_read, widened
from dl2c_runtime.records import Record

_RANGES = {"prob": (0.0, 1.0, "from 0 to 1"), "logprob": (-math.inf, 0.0, "at most 0")}


class RangeCheck:
    """Raises if values are outside the range of their declared kind, such as `prob`.

    The check waits for a GPU, so there it runs only once for each source of values.
    """

    def __init__(self) -> None:
        self._passed: object = None

    def __call__(self, label: str, kind: str, values: Tensor, source: object = Tensor) -> None:
        if kind not in _RANGES or not _has_values(values):
            return
        is_free = is_free_to_read(values)
        if not is_free and source == self._passed:
            return
        low, high, wanted = _RANGES[kind]
        slack, values = _slack(values), values.detach()
        least, most = values.aminmax()
        if not (low - slack <= least.item() and most.item() <= high + slack):
            # NaN is unknown rather than out of range, and it hides the true extremes.
            for value in values[(values < low - slack) | (values > high + slack)][:1].tolist():
                raise ValueError(
                    f"{label} is declared `{kind}`, so it must be {wanted}, but it holds "
                    f"{value:.6g}; if these are scores before a softmax or a sigmoid, "
                    "declare them as `logits` or `multilabel`"
                )
        if not is_free:
            self._passed = source

    def rows(self, label: str, record: Record, rows: Tensor) -> None:
        """Raises if a row has a value that its field of the record does not allow."""
        if not _has_values(rows) or (self._passed and not is_free_to_read(rows)):
            return
        if found := record.misfit(rows):
            row, field, fault = found
            place = f"in row {row} of {label}" if rows.ndim > 1 else f"in {label}"
            raise ValueError(f"{place}, field `{field.name}` of {record.name} {fault}")
        if not is_free_to_read(rows):
            self._passed = record


def refuse_probabilities(model: str, scores: Tensor) -> bool:
    """Raises if these logits are rows of probabilities. Returns whether it could tell."""
    if not _has_values(scores) or scores.shape[-1] < 2:
        return False
    scores = scores.detach()
    sums_to_one = (widened(scores).sum(-1) - 1).abs().max() < _slack(scores)
    if sums_to_one and scores.min() >= 0 and scores.frac().any():
        raise ValueError(
            f"model {model} is taken to give logits, but it gives probabilities; "
            f"declare it as `model {model} -> prob[...]`"
        )
    return True


def _slack(values: Tensor) -> float:
    """Returns how far rounding may take a sum of probabilities from its true value."""
    return 1e-2 if values.dtype in HALVES else 1e-5


def _has_values(tensor: Tensor) -> bool:
    """Whether Python can read the tensor's values, which it cannot under `vmap` or a tracer."""
    return torch_internals.is_plain(tensor) and not torch_internals.is_observed()
