"""What the ways of splitting a domain share: the bounds of a batch of branches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dl2c.nominal_work import Work
from dl2c.proving.bounding.exact_values import Level
from dl2c.proving.bounding.quantities import Quantity
from dl2c.proving.bounding.relaxation import Relaxation
from dl2c.proving.bounding.rounding_errors import without_nan
from dl2c.proving.domain import Domain
from dl2c.proving.frontier import Branches
from dl2c.proving.goal import Goal
from dl2c.proving.narrowing import RowBounder, bound_in_turn, first_places, one_hot
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region
from dl2c_runtime.regions.union import Union

_MOST_UNION_ENDS = 2**24  # numbers in the unions' tables, beyond which a union stays one branch
_SETS_OF_ROWS = 8  # the rows for the gaps may take this many times `Computation.most_rows`


@dataclass
class Outcome:
    """What became of a batch of branches. Those that it does not mention are proved."""

    children: Branches
    # Samples that cannot be proved, by the reason.
    given_up: dict[str, Tensor] = field(default_factory=dict)
    # Points where a counterexample is likeliest, with their samples and their bounds.
    suspects: tuple[Tensor, Tensor, Tensor] | None = None


class GapRows(NamedTuple):
    """Some gaps of each branch, as rows for a linear bound. The first axes are branch and row."""

    places: Tensor  # the index of each row's gap
    is_real: Tensor  # false for the padding that gives all branches the same number of rows
    rows: Tensor  # 1 at the row's gap, and 0 elsewhere


def roots_of(domain: Domain, samples: Tensor, dtype: torch.dtype, sizes: Sequence[int]) -> Branches:
    """Returns one branch for each sample, which covers its whole box and knows no bounds yet.

    `sizes` are the numbers of gaps, of narrowed elements and of elements with a knob.
    """
    lower, upper = (end[samples] for end in domain.box)
    gaps, narrowed, tuned = ((len(samples), size) for size in sizes)
    like = lower.to(dtype)
    return Branches(
        samples,
        lower.new_ones(len(samples)),
        lower,
        upper,
        like.new_full(gaps, torch.inf),
        *(like.new_full(narrowed, end) for end in (-torch.inf, torch.inf)),
        *(like.new_zeros(tuned) for _ in range(2)),
    )


def _by_alternative(domain: Domain, branches: Branches) -> Branches:
    """Returns a branch for each box of a union, unless there are very many."""
    for member in domain.members:
        for union in (x for x in member.restrictions if isinstance(x, Union)):
            region = Region(Box(*(end[:, member.places] for end in branches.box)))
            counts = union.take(branches.owners).choices(region)[:, 0].long()
            if counts.sum() * union.lowers.shape[1:].numel() > _MOST_UNION_ENDS:
                continue
            lanes = torch.repeat_interleave(counts)
            picks = (
                torch.arange(len(lanes), device=lanes.device) - (counts.cumsum(0) - counts)[lanes]
            )
            branches = branches.take(lanes)
            box = union.take(branches.owners).chosen(picks[:, None], region.take(lanes))
            branches.lower[:, member.places], branches.upper[:, member.places] = box
            branches.share /= counts[lanes]
    return branches


def within_domain(domain: Domain, branches: Branches) -> Branches:
    """Shrinks each box to the restrictions, and leaves out those that hold no point."""
    box, is_empty = branches.box, (branches.lower > branches.upper).any(1)
    if domain.is_restricted:
        box, is_empty = domain.take(branches.owners, box).narrowed()
    branches = replace(branches, lower=box.lower, upper=box.upper)
    return branches.take(~is_empty) if is_empty.any() else branches


def halved(branches: Branches, axes: Tensor, is_discrete: Tensor) -> Branches:
    """Cuts each box in two across its axis. On a discrete axis, the halves share no value."""
    twins, axes = branches.doubled(), axes[:, None]
    lower, upper = (end.gather(1, axes) for end in branches.box)
    middle = torch.minimum(lower / 2 + upper / 2, torch.nextafter(upper, lower))
    twins.upper[::2].scatter_(1, axes, middle)
    twins.lower[1::2].scatter_(1, axes, middle.where(~is_discrete[axes], middle.nextafter(upper)))
    return twins


def by_quantity(quantities: Sequence[Quantity], rows: Tensor) -> dict[Quantity, Tensor]:
    """Splits the columns among the quantities, and returns each one's part as a view."""
    parts = rows.split([x.size for x in quantities], 1) if quantities else ()
    return dict(zip(quantities, parts, strict=True))


class Bounder:
    """Bounds batches of one goal's branches. `samples` bounds all that no variable changes."""

    def __init__(self, goal: Goal, samples: Relaxation) -> None:
        self.goal, self._samples, self.arithmetic = goal, samples, samples.arithmetic
        self.narrowed = [x for x in goal.computation.narrowed if x.level is Level.SEARCHED]

        most = goal.computation.most_rows(goal.gaps, goal.env.device)
        self.most_rows = max(1, min(int(goal.moves.sum()), _SETS_OF_ROWS * most))  # for each branch
        self.most_branches = _SETS_OF_ROWS * most // self.most_rows

    def roots(self, samples: Tensor, tuned: int = 0) -> Branches:
        """Returns the samples' first branches, each with room for `tuned` knobs."""
        sizes = self.goal.gaps.size, sum(x.size for x in self.narrowed), tuned
        roots = roots_of(self.goal.domain, samples, self.arithmetic.dtype, sizes)
        return _by_alternative(self.goal.domain, roots)

    def relaxed(
        self, branches: Branches, bounder: RowBounder | None, shares: Tensor | None = None
    ) -> Work[Relaxation]:
        """Bounds every quantity over the branches' boxes, and writes tighter bounds into them.

        `bounder` and `shares` are as in `bound_in_turn`.
        """
        goal, at = self.goal, self._samples.child(branches.owners)
        assert goal.computation.source
        lower, upper = (self.arithmetic.enclosing(end) for end in branches.box)
        branches.floors = self.arithmetic.enclosing(branches.floors).lower
        branches.ceilings = self.arithmetic.enclosing(branches.ceilings).upper
        branches.gaps = self.arithmetic.enclosing(branches.gaps).upper
        at.bounds[goal.computation.source] = Box(lower.lower, upper.upper)
        at.balls = goal.domain.take(branches.owners, branches.box) if goal.domain.balls else None
        floors, ceilings = (
            by_quantity(self.narrowed, x) for x in (branches.floors, branches.ceilings)
        )
        known = {x: Box(floors[x], ceilings[x]) for x in self.narrowed}
        yield from bound_in_turn(at, known, bounder, shares)
        if self.narrowed:
            sides = zip(*(at[x] for x in self.narrowed), strict=True)
            ends = (torch.cat([x.expand(len(branches), -1) for x in side], 1) for side in sides)
            branches.floors, branches.ceilings = without_nan(Box(*ends))
        branches.gaps = torch.minimum(branches.gaps, goal.tested(at[goal.gaps].upper))
        # A fixed atom that is false must not hide how far the others are from holding.
        branches.gaps = branches.gaps.masked_fill(~goal.moves & (branches.gaps > 0), torch.inf)
        # Bounds that cross show that no point is left.
        is_empty = (branches.floors > branches.ceilings).any(1, keepdim=True)
        branches.gaps = branches.gaps.masked_fill(is_empty, -torch.inf)
        return at

    def boundable_gaps(self, at: Relaxation, branches: Branches) -> Tensor:
        """Flags the gaps that keep a branch open and that a linear bound might still close."""
        lower, upper = at[self.goal.gaps]
        can_hold = self.goal.moves & (lower <= 0) & (upper < torch.inf)
        return self.goal.gates.open_gaps(branches.gaps) & can_hold

    def open_rows(self, at: Relaxation, branches: Branches) -> GapRows:
        """Returns a row for each boundable gap, or for the worst ones if there are too many."""
        gaps, is_open = self.goal.gaps, self.boundable_gaps(at, branches)
        if gaps.size > self.most_rows:  # the others wait for a later step
            worst = branches.gaps.where(is_open, 0).topk(self.most_rows)[1]
            is_open &= torch.zeros_like(is_open).scatter_(1, worst, True)
        places, is_real = first_places(is_open)
        return GapRows(
            places, is_real, one_hot(places, is_real.to(at[gaps].lower.dtype), gaps.size)
        )

    def learn(self, branches: Branches, places: Tensor, is_real: Tensor, values: Tensor) -> None:
        """Lowers the branches' gaps at `places` to these upper bounds, where they are tighter."""
        values = self.goal.tested(values, places).where(is_real, torch.inf)
        branches.gaps = branches.gaps.scatter_reduce(1, places, values, "amin")

    def deciding_rows(self, branches: Branches, places: Tensor, is_real: Tensor) -> Tensor:
        """Returns, for each branch, the row whose bound is nearest to that of the whole formula."""
        own = branches.gaps.gather(1, places)
        distance = (own - self.goal.gates(branches.gaps)[:, None]).abs().nan_to_num(1e30, 1e30)
        return distance.where(is_real & (own > 0), torch.inf).argmin(1)

    def is_open(self, branches: Branches) -> Tensor:
        """Flags the branches whose bounds do not yet make the formula true."""
        return self.goal.gates(branches.gaps) > 0
