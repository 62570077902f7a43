"""Projects on a ball, and on orderings and totals within a box, which need no linear algebra."""

from dataclasses import dataclass
from typing import Any

import torch
from scipy import optimize
from torch import Tensor

from dl2c.projection.rows import Conditions, Rows

_MOST_SHIFTS = 80  # Newton's steps toward a total; the general solver takes what is left


@dataclass(frozen=True)
class Groups:
    """Disjoint groups of outputs of one length, each of which rises, has a total, or both."""

    places: Tensor  # a row for each group, in rising order
    is_whole: bool  # the places are those of all the outputs, in turn
    orders: list[int]  # the places of these rows among the linear conditions
    total: int | None

    @classmethod
    def of(cls, conditions: Conditions) -> "Groups | None":
        """Returns the groups that the slopes describe, or None. The slopes must never change."""
        if conditions.cones or conditions.outputs != conditions.variables:
            return None
        wide = {i: x for i, x in enumerate(conditions.linear) if x.width != 1}
        if not all(x.guard is None and _has_unit_weights(x) for x in wide.values()):
            return None
        totals = [i for i, x in wide.items() if x.relation == "="]
        orders = [i for i in wide if i not in totals]
        chains = _chains([wide[i] for i in orders])
        groups = [x for i in totals for x in wide[i].slope.places[0].tolist()] or chains
        if chains and totals:
            chain_of = {frozenset(chain): chain for chain in chains}
            is_same = len(chains) == len(groups) and len(chains[0]) == len(groups[0])
            groups = [chain_of.get(frozenset(x), []) for x in groups] if is_same else []
        places = [place for group in groups for place in group]
        is_regular = len(set(map(len, groups))) == 1 and 0 < len(places) == len(set(places))
        if len(totals) > 1 or (orders and not chains) or not is_regular:
            return None
        table = torch.tensor(groups, device=conditions.linear[0].offset.device)
        is_whole = places == list(range(conditions.outputs))
        return cls(table, is_whole, orders, totals[0] if totals else None)

    def project(self, conditions: Conditions, points: Tensor, strictly: bool) -> Tensor | None:
        """Returns the nearest points, or None if this call's numbers rule out the closed form.

        With `strictly`, neighbours in an ordering are kept apart.
        """
        box, linear = conditions.box(), conditions.linear
        lower, upper = (x if x is None else self._grouped(x) for x in (box.lower, box.upper))
        if any(linear[i].offset.requires_grad or linear[i].offset.any() for i in self.orders):
            return None
        if self.orders:  # a clamp keeps the order only if one bound serves the whole group
            if lower is not None and (lower > lower[..., :1]).any():
                return None
            if upper is not None and (upper < upper[..., -1:]).any():
                return None
            lower = lower if lower is None else lower[..., :1]
            upper = upper if upper is None else upper[..., -1:]
        total = None
        if self.total is not None:
            rows = linear[self.total]
            total = -rows.offset[..., None] * rows.slope.weights[..., :1]
        values = self._grouped(points)
        found = self._nearest(values, lower, upper, total)
        if strictly:  # rising by a gap is rising once a ramp is taken away
            limits = torch.finfo(points.dtype)
            gap = 2 * limits.eps * found.detach().abs().amax(2, keepdim=True) + limits.tiny
            ramp = gap * torch.arange(values.shape[2], device=gap.device)
            upper = upper if upper is None else upper - ramp[..., -1:]
            total = total if total is None else total - ramp.sum(2, keepdim=True)
            found = self._nearest(values - ramp, lower, upper, total) + ramp
        found = found.flatten(1).to(points.dtype)
        if self.is_whole:
            return found
        return box.clamp(points).index_copy(1, self.places.flatten(), found)

    def _grouped(self, x: Tensor) -> Tensor:
        return (x.unflatten(1, self.places.shape) if self.is_whole else x[:, self.places]).double()

    def _nearest(self, values: Tensor, lower: Any, upper: Any, total: Tensor | None) -> Tensor:
        """Returns the nearest values that have the order, the bounds and the total.

        Ordering them first is enough, since isotonic regression commutes with a shift and a clamp.
        """
        values = _isotonic(values) if self.orders else values
        is_bounded = lower is not None or upper is not None
        if total is None:
            return values.clamp(lower, upper) if is_bounded else values
        if is_bounded:
            return _with_total(values, lower, upper, total)
        return values + (total - values.sum(2, keepdim=True)) / values.shape[2]


def is_ball(conditions: Conditions) -> bool:
    """Returns whether the rule only keeps disjoint groups of outputs near their centres."""
    if conditions.linear or len(conditions.cones) != 1:
        return False
    ((heads, tails),) = conditions.cones
    places, weights = tails.slope
    is_plain = heads.guard is None and not heads.width and tails.width == 1
    is_plain = is_plain and conditions.outputs == conditions.variables and len(places) == 1
    return is_plain and bool((weights.abs() == 1).all()) and len(places.unique()) == places.numel()


def on_ball(conditions: Conditions, points: Tensor, room: float) -> Tensor:
    """Projects on the balls, each shrunk by `room` times what rounding can add to a distance."""
    ((heads, tails),) = conditions.cones
    places, signs = tails.slope.places[0, :, 0], tails.slope.weights[..., 0]
    layout = heads.offset.shape[1], len(places) // heads.offset.shape[1]
    values, shift = (
        x.double().nan_to_num(0.0, 0.0, 0.0) for x in (points[:, places], tails.offset)
    )
    radius, away = -heads.offset.nan_to_num(0.0), (signs * values + shift).unflatten(1, layout)
    distance = torch.linalg.vector_norm(away, dim=2)
    with torch.no_grad():
        size = torch.linalg.vector_norm(tails.size().unflatten(1, layout), dim=2) + heads.size()
        margin = (room * torch.finfo(points.dtype).eps * size).nan_to_num(0.0)
    radius = (radius - margin).relu()
    is_outside = distance > radius
    share = radius.where(is_outside, 1) / distance.where(is_outside, 1)
    found = signs * ((away * share[..., None]).flatten(1) - shift)
    moves = is_outside.repeat_interleave(layout[1], 1) & points[:, places].isfinite()
    return points.index_copy(1, places, found.to(points.dtype).where(moves, points[:, places]))


def _has_unit_weights(rows: Rows) -> bool:
    """Returns whether each equality is a plain sum, and each inequality a difference of two."""
    weights = rows.slope.weights
    if not rows.width or (weights.abs() != 1).any():
        return False
    if rows.relation == "=":
        return bool((weights == weights[..., :1]).all())
    return rows.width == 2 and not weights.sum(2).any()


def _chains(orders: list[Rows]) -> list[list[int]]:
    """Returns the paths that the orderings make, or none if they branch or go round."""
    edges = {
        (a, b)
        for rows in orders
        for a, b in rows.slope.places.gather(2, (rows.slope.weights < 0).long())[0].tolist()
    }
    following = dict(edges)
    if not len(edges) == len(following) == len(set(following.values())):
        return []
    chains = [[first] for first in sorted(following.keys() - following.values())]
    for chain in chains:
        while chain[-1] in following:
            chain.append(following.pop(chain[-1]))
    return [] if following else chains


def _isotonic(values: Tensor) -> Tensor:
    """Replaces each pool of neighbours that are out of order with its mean."""
    rows = values.detach().flatten(0, 1).nan_to_num(0.0, 0.0, 0.0)
    counts = _pools_in_scipy(rows) if rows.is_cpu else _pools_in_torch(rows)
    pools = torch.repeat_interleave(counts)
    sums = values.new_zeros(len(counts)).scatter_add(0, pools, values.flatten())
    return (sums / counts).gather(0, pools).view(values.shape)


def _pools_in_scipy(rows: Tensor) -> Tensor:
    """Returns the length of each pool. One call serves all rows, each lifted above the last."""
    size = rows.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(rows.dtype).tiny)
    lifts = torch.arange(0, 3 * len(rows), 3, dtype=rows.dtype, device=rows.device)
    lifted = torch.addcdiv(lifts[:, None], rows, size)
    return torch.from_numpy(optimize.isotonic_regression(lifted.flatten().numpy()).blocks).diff()


def _pools_in_torch(rows: Tensor) -> Tensor:
    """Returns the length of each pool, as `_pools_in_scipy` does, but on any device.

    Each round merges every pair of pools that is out of order.
    """
    starts, means = torch.ones_like(rows, dtype=torch.bool), rows
    while (falls := means[:, :-1] > means[:, 1:]).any():
        starts[:, 1:] &= ~falls
        pools = starts.cumsum(1) - 1
        means = rows.scatter_reduce(1, pools, rows, "mean", include_self=False).gather(1, pools)
    return (starts.flatten().cumsum(0) - 1).bincount()


def _with_total(values: Tensor, lower: Any, upper: Any, total: Tensor) -> Tensor:
    """Shifts each group alike and clamps it, by Newton's method on its piecewise linear sum."""
    with torch.no_grad():
        find = _shift_past_one_bound if lower is None or upper is None else _shift_between_bounds
        shift, count = find(values, lower, upper, total)
    # One more step changes only the rounding, and carries the gradient.
    shift = shift + (total - (values + shift).clamp(lower, upper).sum(2, keepdim=True)) / count
    return (values + shift).clamp(lower, upper)


def _missing(shifted: Tensor, lower: Any, upper: Any, total: Tensor) -> tuple[Tensor, Tensor]:
    """Returns what the clamped sum lacks, and its slope, which is taken to be at least 1."""
    clamped = shifted.clamp(lower, upper)
    count = (clamped == shifted).sum(2, keepdim=True).clamp_(min=1)
    return total - clamped.sum(2, keepdim=True), count


def _shift_past_one_bound(values: Tensor, *box_and_total: Any) -> tuple[Tensor, Tensor]:
    """Returns the shift that gives the total with bounds on one side, and the slope there.

    The sum is convex or concave in the shift, so the steps end once its slope repeats.
    """
    shift, before = (box_and_total[-1] - values.sum(2, keepdim=True)) / values.shape[2], None
    for _ in range(_MOST_SHIFTS):
        missing, count = _missing(values + shift, *box_and_total)
        if before is not None and torch.equal(count, before):
            break
        shift, before = shift.addcdiv(missing, count), count
    return shift, count


def _shift_between_bounds(values: Tensor, *box_and_total: Any) -> tuple[Tensor, Tensor]:
    """Returns the shift that gives the total with bounds on both sides, and the slope there.

    Newton's steps could cycle here, so some steps halve a bracket instead.
    """
    lower, upper, total = box_and_total
    size = total.abs() + (values.abs() + values.clamp(lower, upper).abs()).sum(2, keepdim=True)
    low, high, shift = -2 * size, 2 * size, (total - values.sum(2, keepdim=True)) / values.shape[2]
    for step in range(_MOST_SHIFTS):
        missing, count = _missing(values + shift, *box_and_total)
        is_open = missing.abs() > 1e-14 * size
        if not is_open.any():
            break
        low, high = shift.where(missing > 0, low), shift.where(missing < 0, high)
        newton = shift.addcdiv(missing, count)
        is_useful = (low < newton) & (newton < high) & (step < 8 or step % 2 == 0)
        shift = newton.where(is_useful, (low + high) / 2).where(is_open, shift)
    return shift, count
