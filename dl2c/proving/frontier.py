"""The branches that a proof still has to close.

A *branch* is a part of one sample's domain: a box, with any bounds on neurons that splits have
added. It is *closed* once its bounds make the formula true, and *open* until then.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from dl2c_runtime.regions.box import Box


@dataclass
class Branches:
    """A batch of branches. The first axis of each tensor has an entry for each branch."""

    owners: Tensor  # the sample that each belongs to
    share: Tensor  # its part of that sample's domain, which each split halves
    lower: Tensor
    upper: Tensor
    gaps: Tensor  # the least upper bounds found so far, as `Goal.tested` gives them
    # The lower and upper bounds of the quantities that are narrowed, side by side.
    floors: Tensor
    ceilings: Tensor
    # These have a column for each element of each activation, if neurons are split. `tuning.py`
    # explains them.
    pulls: Tensor
    knobs: Tensor

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def box(self) -> Box:
        return Box(self.lower, self.upper)

    @property
    def _tensors(self) -> list[Tensor]:
        return [getattr(self, own.name) for own in fields(self)]

    def take(self, lanes: Tensor | slice) -> "Branches":
        if isinstance(lanes, Tensor):
            places = lanes.nonzero()[:, 0] if lanes.dtype is torch.bool else lanes
            return Branches(*(x.index_select(0, places) for x in self._tensors))
        return Branches(*(x[lanes] for x in self._tensors))

    def doubled(self) -> "Branches":
        """Returns each branch twice in a row, with half of its share."""
        twins = self.take(torch.arange(2 * len(self), device=self.owners.device) // 2)
        twins.share /= 2
        return twins

    @staticmethod
    def joined(parts: Sequence["Branches"]) -> "Branches":
        if len(parts) == 1:
            return parts[0]
        return Branches(*map(torch.cat, zip(*(x._tensors for x in parts), strict=True)))


class Frontier:
    """A stack of open branches. Taking the newest first keeps about one batch for each depth."""

    def __init__(self) -> None:
        self._stack: list[Branches] = []
        self.bytes = 0

    def __bool__(self) -> bool:
        return bool(self._stack)

    def push(self, branches: Branches) -> None:
        if len(branches):
            self._stack.append(branches)
            self.bytes += sum(x.nbytes for x in branches._tensors)

    def pop(self, most: int) -> Branches:
        parts = []
        while self._stack and most:
            top = self._stack.pop()
            self.bytes -= sum(x.nbytes for x in top._tensors)
            self.push(top.take(slice(0, max(0, len(top) - most))))
            parts.append(top.take(slice(-most, None)))
            most -= len(parts[-1])
        return Branches.joined(parts)
