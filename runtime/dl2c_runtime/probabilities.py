"""Checks that what a spec declares as `prob` or `logprob` is in range."""

import math

from torch import Tensor

from dl2c_runtime.env import HALVES, is_free_to_read

_RANGES = {"prob": (0.0, 1.0, "from 0 to 1"), "logprob": (-math.inf, 0.0, "at most 0")}


class RangeCheck:
    """On a device the check would wait, so there it runs once for each source of values."""

    def __init__(self) -> None:
        self._passed: object = None

    def __call__(self, label: str, kind: str, values: Tensor, source: object = Tensor) -> None:
        if kind not in _RANGES or values.is_meta or not values.numel():
            return
        is_free = is_free_to_read(values)
        if not is_free and source == self._passed:
            return
        low, high, wanted = _RANGES[kind]
        slack = 1e-2 if values.dtype in HALVES else 1e-5  # a sum of probabilities may round up
        values = values.detach()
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
