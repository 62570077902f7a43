"""A constraint's weight that follows a target satisfaction."""

import math
from typing import Any

import torch
from torch import Tensor, distributed, nn

from dl2c_runtime.result import Result

_MEMORY = 0.98  # of the running means, for each call
# The weighted rule starts as this multiple of the task's loss at most, and never passes the second.
_FIRST, _MOST = 0.1, 10.0
_LEAST = 1e-3  # of the first weight; from lower, it would take too long to come back


class AutoWeight(nn.Module):
    """Returns the loss to train on, given the task's loss and a constraint's result.

    Dual ascent raises the weight while satisfaction is below `target`, and lowers it above. A bound
    that follows the two losses keeps a target that is out of reach from drowning the task.
    """

    def __init__(self, target: float = 0.99, *, rate: float = 0.02, group: Any = None) -> None:
        super().__init__()
        if not (isinstance(target, int | float) and 0 < target <= 1):
            raise ValueError(f"target must be a share above 0 and at most 1, not {target!r}")
        if not (isinstance(rate, int | float) and 0 < rate < math.inf):
            raise ValueError(f"rate must be a positive number, not {rate!r}")
        self.target, self.rate, self.group = target, rate, group
        # The weight, its first value and both mean losses. As a buffer, `half()` would round it.
        self._state = torch.zeros(4, dtype=torch.float32)

    @property
    def value(self) -> Tensor:
        """The present weight. It is 0 until the rule is first violated."""
        return self._state[0]

    def forward(self, task_loss: Tensor, result: Result) -> Tensor:
        if not (isinstance(task_loss, Tensor) and isinstance(result, Result)):
            raise TypeError("AutoWeight takes the task's loss, then the result of a constraint")
        task_loss = task_loss.mean()
        self._state = self._state.to(result.loss.device)
        if self.training and torch.is_grad_enabled():
            self._update(task_loss.detach(), result)
        return task_loss + self.value * result.loss.sum() / max(1, len(result.loss))

    def _update(self, task_loss: Tensor, result: Result) -> None:
        loss = result.loss.detach()
        columns = [
            task_loss.abs().expand_as(loss),
            loss.abs(),
            result.satisfied,
            torch.ones_like(loss),
        ]
        totals = torch.stack([column.float() for column in columns]).sum(1)
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(totals, group=self.group)
        means = totals[:3] / totals[3]
        # The gap counts against the share that may be violated, so a strict target moves as fast.
        gap = ((self.target - means[2]) / max(1 - self.target, 0.02)).clamp(-1, 1)
        weight, first = self._state[:2]
        task, rule = torch.lerp(means[:2], self._state[2:], _MEMORY)
        ratio = torch.where(task > 0, task / rule, torch.inf)  # with no task, nothing can drown
        opening = torch.where(rule > 0, (_FIRST * ratio).clamp(max=1), 0)
        weight, first = (torch.where(first > 0, x, opening) for x in (weight, first))
        weight = torch.maximum(weight * (self.rate * gap).exp(), _LEAST * first)
        weight = torch.minimum(weight, torch.minimum(_MOST * ratio, first / _LEAST**2))
        state = torch.stack([weight, first, task, rule])
        # One step that overflows, as under a gradient scaler, must not spoil the rest.
        self._state = torch.where(state.isfinite().all(), state, self._state)

    def get_extra_state(self) -> Tensor:
        return self._state.clone()

    def set_extra_state(self, state: Tensor) -> None:
        self._state = state.to(self._state, copy=True)

    def extra_repr(self) -> str:
        return f"target={self.target}, rate={self.rate}"
