"""A batch of least-distance problems over cones, which the two solvers share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# Problems are scaled so that rows and points have a size of about 1.
ACCURACY = 1e-12
NEVER_BINDS = -1e100  # the offset of an inequality that does not apply


@dataclass(frozen=True)
class ConeProgram:
    """The problem of finding the x whose first elements are nearest to `start`.

    Its conditions are on the rows of `matrix x + offset`. The first rows must be 0, and the next at
    most 0. In each cone after them, the first row plus the norm of the others must be at most 0.
    The multipliers lie in the dual cones.
    """

    matrix: Tensor  # with a batch axis of length 1 if all samples share it
    offset: Tensor
    start: Tensor
    equalities: int
    inequalities: int
    cones: Sequence[tuple[int, int]]  # how many there are of each length

    def of_samples(self, chosen: Tensor) -> "ConeProgram":
        matrix, offset, start = of_samples(self.matrix, chosen), self.offset, self.start
        return replace(self, matrix=matrix, offset=offset[chosen], start=start[chosen])

    def rows_at(self, points: Tensor) -> Tensor:
        return times(self.matrix, points) + self.offset

    def split(self, rows: Tensor) -> list[Tensor]:
        """Splits axis 1 into the equalities, the inequalities and each batch of cones."""
        counts = [self.equalities, self.inequalities, *(a * b for a, b in self.cones)]
        equal, unequal, *cones = rows.split(counts, 1)
        return [equal, unequal, *map(torch.unflatten, cones, [1] * len(cones), self.cones)]

    def heights(self, rows: Tensor) -> Tensor:
        """Returns the rows, with the norm of the rest of each cone added to its first row."""
        rows = rows.clone()
        for cone in self.split(rows)[2:]:
            cone[:, :, :1] += norm(cone[:, :, 1:], 2)
        return rows

    def in_dual_cone(self, rows: Tensor) -> Tensor:
        """Projects on the multipliers' cone, along axis 1. For rows, this gives their violation."""
        equal, unequal, *cones = self.split(rows)
        parts = [equal, unequal.relu()]
        for cone in cones:
            head, tail = cone[:, :, :1], cone[:, :, 1:]
            length = norm(tail, 2)
            height = ((head + length) / 2).relu()
            kept = torch.where(height >= length, 1, height / length)
            parts.append(torch.cat([height.maximum(head), kept * tail], 2).flatten(1, 2))
        return torch.cat(parts, 1)


def times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """Multiplies each sample's vector, with one product in all if they share the matrix."""
    return vectors @ matrix[0].mT if len(matrix) == 1 else (matrix @ vectors[..., None])[..., 0]


def of_samples(x: Tensor, chosen: Tensor) -> Tensor:
    return x if len(x) == 1 else x[chosen]


def norm(x: Tensor, axis: int) -> Tensor:
    return torch.linalg.vector_norm(x, dim=axis, keepdim=True)


def largest(x: Tensor) -> Tensor:
    """Returns the largest magnitude along the last axis, which stays, or 0 if it is empty."""
    return x.abs().amax(-1, keepdim=True) if x.shape[-1] else x.new_zeros(*x.shape[:-1], 1)


def factored(matrices: Tensor) -> Tensor:
    """Returns Cholesky factors. One that fails spoils only its own sample, which is checked."""
    return torch.linalg.cholesky_ex(matrices)[0]


def solved(factors: Tensor, vectors: Tensor) -> Tensor:
    """Solves each sample's linear system, given its Cholesky factor."""
    half = torch.linalg.solve_triangular(factors, vectors[..., None], upper=False)
    return torch.linalg.solve_triangular(factors.mT, half, upper=True)[..., 0]
