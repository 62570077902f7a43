"""The boxes that a proof still has to close."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from dl2c_runtime.regions.box import Box


@dataclass
class Branches:
    """Parts of the domains of some samples. Each tensor has a row for each part."""

    owners: Tensor  # its sample
    share: Tensor  # of its sample's whole tree
    lower: Tensor
    upper: Tensor
    gaps: Tensor  # what is known, as values for the gates
    # The bounds of the quantities that are narrowed, side by side.
    floors: Tensor
    ceilings: Tensor
    # For each element of each activation, if neurons are split. See `Tuning`.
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
    """The newest branches come first, so that it holds at most one batch for each level."""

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
