"""Bounds each quantity in turn, and narrows those that the bounds of others depend on.

To *narrow* a quantity is to tighten its interval with a linear bound on each of its elements.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from dl2c.nominal_work import SECONDS_A_PRODUCT, SECONDS_A_STEP, Work
from dl2c.proving.bounding.exact_values import Level
from dl2c.proving.bounding.quantities import Quantity
from dl2c.proving.bounding.relaxation import LinearBound, Relaxation
from dl2c.proving.bounding.rounding_errors import magnitude
from dl2c_runtime.regions.box import Box

# A way to get a linear bound, given the bounds so far, a target quantity and rows over it.
RowBounder = Callable[[Relaxation, Quantity, Tensor], Work[LinearBound]]
# A value that no variable changes is narrowed only while its width exceeds this share of its size,
# since only rounding leaves it open.
_TIGHT = 2e-5


def untuned_bound(at: Relaxation, target: Quantity, rows: Tensor) -> Work[LinearBound]:
    """Returns the linear bound with each activation's default lines. It is a `RowBounder`."""
    yield at.computation.seconds(target, rows.shape[0] * rows.shape[1])
    return at.linear_bound(target, rows)


def bound_in_turn(
    at: Relaxation,
    known: Mapping[Quantity, Box],
    bounder: RowBounder | None,
    shares: Tensor | None = None,
) -> Work[None]:
    """Gives each quantity of the level its bounds in `at`, operands first.

    `known` holds earlier bounds to intersect with. `bounder` narrows the loose quantities; with
    None, all keep their intervals. If `shares` is given, each searched element's slopes in the
    narrowing bounds are added to it, which shows the sides that are worth cutting.
    """
    own, narrowed = at.own, at.computation.narrowed
    yield 3 * (len(own) * SECONDS_A_STEP + at.lanes * sum(x.cost for x in own) * SECONDS_A_PRODUCT)
    least_mixing = 1 if at.balls or shares is not None else 2
    for quantity in own:
        box = quantity.bounds(at)
        at.bounds[quantity] = box & known[quantity] if quantity in known else box
        is_loose = quantity.mixing >= least_mixing and not quantity.is_opaque
        if bounder and is_loose and quantity in narrowed:
            yield from _narrow(at, quantity, bounder, shares)


def one_hot(places: Tensor, signs: Tensor, size: int) -> Tensor:
    """Returns rows of that size that hold `signs` at `places`, and 0 elsewhere."""
    return signs.new_zeros(*places.shape, size).scatter_(2, places[..., None], signs[..., None])


def first_places(is_wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each lane's places with the wanted ones first, and flags which are wanted."""
    flags, places = is_wanted.to(torch.uint8).sort(dim=1, descending=True, stable=True)
    count = int(flags.sum(1).max())
    return places[:, :count], flags[:, :count].bool()


def _narrow(
    at: Relaxation, target: Quantity, bounder: RowBounder, shares: Tensor | None
) -> Work[None]:
    """Tightens the target's interval in `at`, with two rows for each element that needs it."""
    lower, upper = (end.expand(at.lanes, -1) for end in at[target])
    if at.computation.narrowed[target]:
        is_wanted = (lower < 0) & (upper > 0)
    else:
        is_wanted = upper - lower > _TIGHT * (at.level is Level.SAMPLE) * magnitude(at[target])
    places, is_real = first_places(is_wanted)
    if not places.shape[1]:
        return
    most = max(1, at.computation.most_rows(target, lower.device) // 2)
    found = lower.new_full((at.lanes, 2, places.shape[1]), torch.inf)
    for lanes, count in _groups(is_real.sum(1), most):
        part = at if lanes is None else at.take(lanes)
        index = slice(None) if lanes is None else lanes
        for first in range(0, count, most):
            columns = slice(first, min(count, first + most))
            own, signs = places[index, columns], is_real[index, columns].to(lower.dtype)
            rows = one_hot(own.repeat(1, 2), torch.cat([signs, -signs], 1), target.size)
            bound = yield from bounder(part, target, rows)
            found[index, :, columns] = bound.value.unflatten(1, (2, -1))
            if shares is not None and bound.slopes is not None:
                shares[index] += bound.slopes.abs().sum(1)
    found = found.nan_to_num_(torch.inf, torch.inf).masked_fill_(~is_real[:, None], torch.inf)
    at.bounds[target] = Box(
        lower.scatter(1, places, torch.maximum(lower.gather(1, places), -found[:, 1])),
        upper.scatter(1, places, torch.minimum(upper.gather(1, places), found[:, 0])),
    )


def _groups(counts: Tensor, most: int) -> list[tuple[Tensor | None, int]]:
    """Groups lanes that need about as many rows, so that few rows are padding.

    Returns each group's lanes, or None for all of them, with the most rows that one needs.
    """
    if len(counts) * int(counts.max()) <= most or len(counts) == 1:
        return [(None, int(counts.max()))]
    ordered, order = counts.sort(descending=True)
    numbers, groups, first = ordered.tolist(), list[tuple[Tensor | None, int]](), 0
    while first < len(numbers) and numbers[first]:
        size = max(1, most // numbers[first])
        groups.append((order[first : first + size], numbers[first]))
        first += size
    return groups
