"""Projects on any conditions through a dense matrix, with margins that survive rounding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dl2c.projection import lagrangian
from dl2c.projection.active_set import Elimination
from dl2c.projection.affine import joined
from dl2c.projection.cone_program import (
    ACCURACY,
    NEVER_BINDS,
    ConeProgram,
    largest,
    norm,
    times,
)
from dl2c.projection.rows import Conditions, Proposal, Rows

MOST_VARIABLES, MOST_COEFFICIENTS = 4096, 2**24
_SLICE = 2**24  # elements of the matrices of the samples that are solved together
_MOST_PRODUCTS = 512  # inequalities whose products are worth keeping, however few the outputs
# How far each try moves the inequalities inward, in rounding errors. Later tries leave out the
# margins of rows that have no room for one.
_ROOMS = (1, 1, 16, 256, 0)
_ROUNDINGS = 24  # ways to round a point where the inequalities leave no room
_SMALLEST = 10 * ACCURACY  # as a share of a sample's largest output, less than this counts as 0


def fits(conditions: Conditions) -> bool:
    """Returns whether the conditions are small enough for a dense matrix."""
    blocks = [*conditions.linear, *(rows for cone in conditions.cones for rows in cone)]
    count = sum(rows.slope.places.shape[1] for rows in blocks)
    variables = conditions.variables
    return variables <= MOST_VARIABLES and count * variables <= MOST_COEFFICIENTS


@dataclass(frozen=True)
class _Matrix:
    """The slopes in the order of a `ConeProgram`, with each row and extra variable scaled."""

    values: Tensor
    lengths: Tensor  # by which the rows were divided
    is_usable: Tensor  # for each row: it is finite, and it reads a variable or is in a cone


class GeneralProjection:
    """Solves the conditions as a `ConeProgram`, with wider margins until the rule accepts."""

    def __init__(self, conditions: Conditions) -> None:
        self._conditions = conditions
        self._linear = sorted(conditions.linear, key=lambda rows: rows.relation != "=")
        counts = [(rows.relation == "=", rows.slope.places.shape[1]) for rows in self._linear]
        cones = [[rows.slope.places.shape[1] for rows in cone] for cone in conditions.cones]
        nothing = torch.empty(0)
        self._layout = ConeProgram(
            nothing,
            nothing,
            nothing,
            sum(count for is_equality, count in counts if is_equality),
            sum(count for is_equality, count in counts if not is_equality),
            [(heads, 1 + tails // heads) for heads, tails in cones],
        )
        self._matrix: _Matrix = conditions.remembered("matrix", self._scaled_matrix)

    def proposals(self, points: Tensor, pending: Tensor) -> Iterator[Proposal]:
        """Yields new points for the samples that are `pending`, which the caller updates."""
        program, sizes, scale, is_read = self._program(points)
        outputs, equalities = self._conditions.outputs, self._layout.equalities
        unit = max(torch.finfo(points.dtype).eps, _SMALLEST)
        guess = F.pad(program.start.detach().abs(), (0, self._conditions.variables - outputs))
        needed = self._margins(program, guess + guess.mean(1, keepdim=True), sizes, unit)
        is_tight, hopeful = torch.zeros_like(needed, dtype=torch.bool), pending.clone()
        for attempt, room in enumerate(_ROOMS):
            (chosen,) = (hopeful & pending).nonzero(as_tuple=True)
            if not len(chosen):
                return
            # A clamp holds most bounds on single outputs exactly, so they start with no margin.
            is_bare = is_tight & ~self._rows_that(_is_strict) if attempt else self._is_in_box()
            margins = (room * needed).masked_fill(is_bare, 0)
            own = replace(program, offset=program.offset + margins)
            own = own.of_samples(chosen) if len(chosen) < len(points) else own
            found = self._solved(own)
            with torch.no_grad():
                # Rows that are still violated leave no room, unless no margin explains it.
                rows, margins = own.rows_at(found), margins[chosen]
                violation = own.in_dual_cone(rows).abs()
                is_tight[chosen] |= violation > _SMALLEST / 4
                hopeful[chosen] = (largest(violation) <= norm(margins, 1) + 16 * unit)[:, 0]
                needed[chosen] = self._margins(own, found.abs(), sizes[chosen], unit)
                # A point far larger than was guessed could pass in one order of summation only.
                is_short = (margins > 0) & (own.heights(rows) > margins - needed[chosen] / 4)
                is_held = pending.new_zeros(len(points))
                is_held[chosen] = is_short.any(1) & (attempt == 0)
                is_thin = attempt and (not room or is_tight[:, equalities:].any())
            found = program.start.index_put((chosen,), found[:, :outputs])
            smooth = (found * scale).where(is_read, points)
            is_kept = ~is_read | (found == program.start) | is_held[:, None]
            # What should be 0 must be, but one try keeps what is truly that small.
            found = found.detach().where(found.abs() > _SMALLEST * (attempt != 1), 0)
            for way in range(_ROUNDINGS if is_thin else 1):
                if (hopeful & pending).any():
                    moved = _rounded(found, scale, points.dtype, way)
                    rounded = self._conditions.box().clamp(points.detach().where(is_kept, moved))
                    yield Proposal(smooth, rounded, _SMALLEST * largest(moved)[:, 0])

    def _stacked(self, part: Any) -> Tensor:
        """Lays out `part(rows)` for all the rows, with each cone's rows together."""
        parts = [part(rows) for rows in self._linear]
        for heads, tails in self._conditions.cones:
            first = part(heads)
            others = part(tails).unflatten(1, (first.shape[1], -1))
            parts.append(joined([first[:, :, None], others], 2).flatten(1, 2))
        return joined(parts, 1)

    def _over_cones(self, values: Tensor, reduce: Any) -> Tensor:
        """Reduces the values of each cone's rows to one, and gives that to all of them."""
        equal, unequal, *cones = self._layout.split(values)
        cones = [reduce(x, 2, keepdim=True).expand_as(x).flatten(1) for x in cones]
        return torch.cat([equal, unequal, *cones], 1)

    def _scaled_matrix(self) -> _Matrix:
        outputs, variables = self._conditions.outputs, self._conditions.variables
        matrix = self._stacked(lambda rows: rows.slope.dense(variables))
        is_finite = matrix.isfinite().all(2)
        matrix = matrix.where(is_finite[..., None], 0)
        if outputs < variables:  # an extra variable gets the scale of the term that it stands for
            reach = self._over_cones(norm(matrix.detach()[..., :outputs], 2)[..., 0], torch.amax)
            ratios = (reach[..., None] / matrix.detach()[..., outputs:].abs()).nan_to_num(0, 0)
            units = ratios.amax(1, keepdim=True)
            matrix = matrix * F.pad(units.where(units > 0, 1), (outputs, 0), value=1)
        lengths = self._over_cones(norm(matrix.detach(), 2)[..., 0], torch.amax)
        is_usable = self._over_cones(is_finite, torch.all) & (lengths > 0)
        lengths = lengths.where(is_usable, 1)
        return _Matrix(matrix / lengths[..., None], lengths, is_usable)

    def _program(self, points: Tensor) -> tuple[ConeProgram, Tensor, Tensor, Tensor]:
        """Returns the scaled program that starts from these points, and three more tensors.

        They are the sizes of its offsets, each sample's scale, and flags for the outputs it reads.
        """
        matrix, lengths = self._matrix.values, self._matrix.lengths
        equalities, outputs = self._layout.equalities, self._conditions.outputs
        offset = self._stacked(lambda rows: rows.offset)
        applies = offset.isfinite() & self._stacked(_guard) & self._matrix.is_usable
        applies = self._over_cones(applies, torch.all)
        offset = offset.where(applies, 0) / lengths
        if (self._matrix.is_usable & ~applies)[:, :equalities].any():
            is_inequality = torch.arange(matrix.shape[1], device=matrix.device) >= equalities
            matrix = matrix * (applies | is_inequality)[..., None]
        with torch.no_grad():
            is_read = times(matrix[..., :outputs].abs().mT, applies.double()) > 0
            is_read = is_read & points.isfinite()
        start = points.double().where(is_read, 0)
        with torch.no_grad():
            scale = torch.maximum(largest(start), largest(self._layout.in_dual_cone(offset)))
            scale = torch.exp2(scale.where(scale > 0, 1).log2().ceil())  # so that it never rounds
            sizes = self._stacked(lambda rows: rows.size()).where(applies, 0) / (lengths * scale)
        offset = (offset / scale).where(applies, NEVER_BINDS * self._is_bound())
        program = replace(self._layout, matrix=matrix, offset=offset, start=start / scale)
        return program, sizes, scale, is_read

    def _is_bound(self) -> Tensor:
        """Returns 1 for each inequality and each first row of a cone, and 0 for the other rows."""
        flags = torch.zeros_like(self._matrix.lengths[:1])
        _, unequal, *cones = self._layout.split(flags)
        for part in (unequal, *(cone[:, :, 0] for cone in cones)):
            part.fill_(1)
        return flags

    def _rows_that(self, test: Callable[[Rows], bool]) -> Tensor:
        return self._stacked(lambda rows: torch.full_like(rows.offset[:1], test(rows))).bool()

    def _is_in_box(self) -> Tensor:
        """Flags the linear rows that bound a single variable."""
        flags = self._rows_that(lambda rows: rows.width == 1)
        flags[:, self._layout.equalities + self._layout.inequalities :] = False
        return flags

    @torch.no_grad()
    def _margins(self, program: ConeProgram, reached: Tensor, sizes: Tensor, unit: float) -> Tensor:
        """Returns how far each row may be off once the point and the row's own sum are rounded."""
        magnitudes = program.matrix.abs()
        roundings = 1 + magnitudes.sign().sum(2).sqrt() / 2
        errors = (times(magnitudes, reached) + sizes) * (roundings * unit)
        errors = self._over_cones(errors, lambda x, axis, keepdim: norm(x, axis))
        return (errors + 4 * _SMALLEST) * self._is_bound()

    def _solved(self, program: ConeProgram) -> Tensor:
        _, count, variables = program.matrix.shape
        is_linear = not program.cones and variables == self._conditions.outputs
        uses_products = is_linear and count <= max(_MOST_PRODUCTS, 2 * variables)
        most = max(1, _SLICE // ((count + variables) * (count if uses_products else variables)))
        parts = [program]
        if len(program.start) > most:
            samples = torch.arange(len(program.start), device=program.start.device)
            parts = [program.of_samples(chosen) for chosen in samples.split(most)]
        found = [
            _Nearest.apply(x, self._elimination(x) if uses_products else None, *_tensors(x))
            for x in parts
        ]
        return torch.cat(found) if found[1:] else found[0]

    @torch.no_grad()
    def _elimination(self, program: ConeProgram) -> Elimination:
        if program.matrix is not self._matrix.values:
            return Elimination.of(program)
        return self._conditions.remembered("elimination", lambda: Elimination.of(program))


class _Nearest(torch.autograd.Function):
    """Solves a program. Its gradient comes from the conditions that hold at the solution."""

    @staticmethod
    def forward(ctx: Any, program: ConeProgram, shared: Elimination | None, *_: Tensor) -> Tensor:
        if shared:
            points, multipliers, is_solved = shared.solve(program)
            (left,) = (~is_solved).nonzero(as_tuple=True)
            if len(left):
                points[left], multipliers[left] = lagrangian.solve(program.of_samples(left))
        else:
            points, multipliers = lagrangian.solve(program)
        points, multipliers = (x.nan_to_num_(0.0, 0.0, 0.0) for x in (points, multipliers))
        ctx.program, ctx.shared = program, shared
        ctx.save_for_backward(points, multipliers)
        return points

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        program, (points, multipliers) = ctx.program, ctx.saved_tensors
        along, forces = (
            ctx.shared.adjoint(program, multipliers, gradient)
            if ctx.shared
            else lagrangian.adjoint(program, points, multipliers, gradient)
        )
        is_used = (gradient != 0).any(1, keepdim=True)  # a sample that failed has no say
        along, forces = along.where(is_used, 0), forces.where(is_used, 0)
        of_matrix = None
        if ctx.needs_input_grad[2]:
            rows, columns = torch.stack([forces, multipliers]), torch.stack([points, along])
            product = "kbm,kbn->mn" if len(program.matrix) == 1 else "kbm,kbn->bmn"
            of_matrix = -torch.einsum(product, rows, columns).reshape(program.matrix.shape)
        return None, None, of_matrix, -forces, along[:, : program.start.shape[1]]


def _tensors(program: ConeProgram) -> tuple[Tensor, ...]:
    return program.matrix, program.offset, program.start


def _is_strict(rows: Rows) -> bool:
    return rows.relation == "<"


def _guard(rows: Rows) -> Tensor:
    return torch.ones_like(rows.offset[:1], dtype=torch.bool) if rows.guard is None else rows.guard


def _rounded(found: Tensor, scale: Tensor, dtype: torch.dtype, way: int) -> Tensor:
    """Rounds a solution to the outputs' precision.

    Way 0 rounds to the nearest float. The others move a little, to try the floats nearby.
    """
    if way:
        eps = max(torch.finfo(dtype).eps, ACCURACY)
        places = torch.arange(1, found.shape[1] + 1, device=found.device)
        # An odd way treats equal values alike, on a grid on which sums are exact.
        grid = torch.exp2((largest(found) * eps).clamp(min=ACCURACY).log2().ceil() + way // 8)
        shift = (way * places * (1 - way % 2) * 12.9898 + way).double().sin() * 0.49
        found = (found / grid + shift).round() * grid
    return (found * scale).to(dtype)
