"""What a constraint returns."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dl2c_runtime.env import Env
from dl2c_runtime.plan import Plan


class Verdicts(NamedTuple):
    """A column for each comma-separated rule of the constraint."""

    satisfied: Tensor
    fired: Tensor  # some antecedent holds; always true for a rule that has none


@dataclass(slots=True)
class Result:
    """Each tensor has one entry for each sample."""

    loss: Tensor
    satisfied: Tensor
    witness: dict[str, Tensor]  # the worst point found, for each searched variable
    _empty: Tensor | None = field(default=None, repr=False)
    _verdicts: tuple[Plan, Env] | None = field(default=None, repr=False)

    @property
    def empty(self) -> Tensor:
        """Where the domain of a searched variable holds no point."""
        return torch.zeros_like(self.satisfied) if self._empty is None else self._empty

    @property
    def rules(self) -> Verdicts:
        """Worked out on first use, from the model outputs that gave the loss."""
        if self._verdicts is None:
            return Verdicts(self.satisfied[:, None], torch.ones_like(self.satisfied)[:, None])
        plan, env = self._verdicts
        if "#holds" not in env:
            with torch.no_grad():
                plan(env)
        return Verdicts(env["#holds"], env["#fires"])
