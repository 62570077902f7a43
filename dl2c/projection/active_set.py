"""Finds the nearest point within linear conditions, by guessing which inequalities bind.

It works on the multipliers, with the equalities eliminated. So samples that share a matrix share
all the work on it, and each factorises only the products of the rows that bind.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c.projection.cone_program import (
    ACCURACY,
    ConeProgram,
    factored,
    largest,
    norm,
    of_samples,
    solved,
    times,
)

_WARM_STEPS = 30  # of accelerated ascent, each far cheaper than a factorisation
_MOST_GUESSES = 8


@dataclass(frozen=True)
class Elimination:
    """The work on a program's matrix that does not depend on its offsets or its start."""

    inverse: Tensor  # the pseudo-inverse of the equalities
    reduced: Tensor  # the inequalities, within the plane of the equalities
    gram: Tensor  # their products with each other
    rate: Tensor  # a step of ascent that cannot overshoot

    @classmethod
    def of(cls, program: ConeProgram) -> "Elimination":
        equal, unequal = program.split(program.matrix)
        products = equal @ equal.mT
        products.diagonal(dim1=1, dim2=2).add_(1e-11)  # rows may repeat each other
        inverse = torch.cholesky_solve(equal, factored(products)).mT
        inverse = 2 * inverse - inverse @ (equal @ inverse)  # a Newton step takes out that ridge
        reduced = unequal - unequal @ inverse @ equal
        gram = reduced @ reduced.mT
        rate = norm((gram @ gram).flatten(1), 1).clamp_(min=1e-6).rsqrt()
        return cls(inverse, reduced, gram, rate)

    def solve(self, program: ConeProgram) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the points, their multipliers, and whether they are optimal."""
        equal, unequal = program.split(program.matrix)
        targets, limits = program.split(program.offset)
        missed = times(equal, program.start) + targets
        on_plane = program.start - times(self.inverse, missed)
        forces = self._multipliers(times(unequal, on_plane) + limits)
        points = on_plane - times(self.reduced.mT, forces)
        multipliers = self._completed(program, program.start - points, forces)
        rows = program.rows_at(points)
        faults = rows.where(multipliers != 0, program.in_dual_cone(rows))
        return points, multipliers, largest(faults)[:, 0] <= ACCURACY

    def adjoint(
        self, program: ConeProgram, multipliers: Tensor, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Splits a gradient into its part along the rows that bind, and its multipliers."""
        (equal, _), binds = program.split(program.matrix), program.split(multipliers)[1] > 0
        forces = _balanced(self.gram, binds, times(self.reduced, gradient), 1e-12)
        along = gradient - times(self.inverse, times(equal, gradient))
        along = along - times(self.reduced.mT, forces)
        return along, self._completed(program, gradient, forces)

    def _completed(self, program: ConeProgram, move: Tensor, forces: Tensor) -> Tensor:
        """Adds the multipliers of the equalities to those of the inequalities."""
        left = move - times(program.split(program.matrix)[1].mT, forces)
        return torch.cat([times(self.inverse.mT, left), forces], 1)

    def _multipliers(self, excess: Tensor) -> Tensor:
        """Returns the inequalities' multipliers, given how far the start exceeds each."""
        forces = ahead = excess.relu()
        if not forces.any():
            return forces
        forces = ahead = forces * self.rate
        for step in range(_WARM_STEPS):
            new = ahead.addcmul(excess - times(self.gram, ahead), self.rate).relu_()
            forces, ahead = new, new.lerp(forces, -step / (step + 3))
        binds, pending = forces > 0, torch.arange(len(excess), device=excess.device)
        for _ in range(_MOST_GUESSES):
            gram = of_samples(self.gram, pending)
            found = _balanced(gram, binds, excess, 1e-14)
            forces[pending] = found.relu()
            guess = torch.where(binds, found > 0, excess - times(gram, found) > ACCURACY / 2)
            (wrong,) = (guess != binds).any(1).nonzero(as_tuple=True)
            if not len(wrong):
                break
            pending, binds, excess = pending[wrong], guess[wrong], excess[wrong]
        return forces


def _balanced(gram: Tensor, binds: Tensor, excess: Tensor, ridge: float) -> Tensor:
    """Returns the multipliers that remove the excess of the rows that bind, and 0 for the rest."""
    count = int(binds.sum(1).max())
    kept, chosen = binds.double().topk(count, 1, sorted=False)
    rows = gram[0, chosen] if len(gram) == 1 else gram.take_along_dim(chosen[:, :, None], 1)
    products = rows.gather(2, chosen[:, None].expand(-1, count, -1))
    products.mul_(kept[:, None]).mul_(kept[:, :, None])
    products.diagonal(dim1=1, dim2=2).add_(1 + ridge - kept)
    found = solved(factored(products), excess.gather(1, chosen) * kept)
    return torch.zeros_like(excess).scatter_(1, chosen, found)
