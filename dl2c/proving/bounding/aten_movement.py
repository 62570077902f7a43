"""Bounds for operations that only move elements.

Running such an operation on the elements' indices shows where each one goes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c.proving.bounding.aten_table import NEVER_ROUNDING, Use, bounds, cast
from dl2c.proving.bounding.exact_values import Exact, leaves
from dl2c.proving.bounding.quantities import Lookup, Selection
from dl2c.proving.bounding.rounding_errors import Unbounded
from dl2c.proving.bounding.tensors import Bounded, bounded, enclosed, over_one_base, rising

# These read only the shape of their first operand.
SHAPE_READERS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
NEVER_ROUNDING.update(
    SHAPE_READERS,
    ["zeros", "ones", "full", "eye", "scalar_tensor", "arange", "linspace", "tril", "triu"],
)


@bounds("detach alias clone contiguous lift_fresh lift_fresh_copy", is_exact=True)
def same(use: Use, x: Bounded, **_: Any) -> Bounded:
    return x


@bounds("view _unsafe_view reshape _reshape_alias squeeze unsqueeze", is_exact=True)
def reshape(use: Use, x: Bounded, *_: Any) -> Bounded:
    if use.dtype is not x.dtype:
        raise Unbounded("the bits of a value are read as another type")
    return x.reshaped(use.shape)


@bounds("_to_copy", is_exact=True)
def converted(use: Use, x: Bounded, **_: Any) -> Bounded:
    return cast(x, use.dtype)


@bounds("copy fill", is_exact=True)
def overwritten(use: Use, old: Any, new: Any, non_blocking: bool = False) -> Bounded:
    return cast(new, use.dtype).expanded(use.shape)


@bounds(
    "t transpose permute expand slice select narrow flip roll repeat diagonal unfold split "
    "split_with_sizes unsafe_split unbind pixel_shuffle pixel_unshuffle "
    "slice_scatter select_scatter cat stack",
    is_exact=True,
)
def rearranged(use: Use, *arguments: Any, **keywords: Any) -> Any:
    tensors = [x for x in leaves(arguments) if isinstance(x, Exact | Bounded)]
    whole, places = over_one_base([cast(x, use.dtype or x.dtype) for x in tensors])
    each = iter(places)

    def placed(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [placed(x) for x in item]
        return next(each) if isinstance(item, Exact | Bounded) else item

    found = use.operator(*placed(arguments), **keywords)
    return whole.at(found) if isinstance(found, Tensor) else [whole.at(x) for x in found]


@bounds(
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
    "upsample_nearest1d upsample_nearest2d _upsample_nearest_exact2d",
    is_exact=True,
)
def resampled(use: Use, x: Bounded, *settings: Any) -> Bounded:
    """Bounds padding by reflection or replication, and resizing to the nearest neighbour.

    The indices go through in x's own type, since these operators take no integers and might pick
    other neighbours in float64.
    """
    if x.base.size > 2**24:
        raise Unbounded(f"{use.name} has too many elements")
    return x.moved(lambda places: use.operator(places.to(x.dtype), *settings).long())


@bounds("constant_pad_nd", is_exact=True)
def padded(use: Use, x: Bounded, widths: Sequence[int], value: float = 0) -> Bounded:
    whole, (places, filler) = over_one_base([x, bounded(value, x.dtype)])
    return whole.at(use.operator(places, widths, int(filler)))


def _selected(whole: Bounded, places: Exact, repeats: int) -> Bounded:
    return Bounded(Selection(whole.base, places, repeats), places.shape, whole.dtype)


def chosen(condition: Exact, a: Bounded, b: Bounded) -> Bounded:
    """Returns `torch.where(condition, a, b)` for a condition that is known exactly."""
    whole, places = over_one_base([a, b])
    both = [Exact.holding(x) for x in places]
    return _selected(whole, Exact.of(torch.where, [condition, *both], a.shape, torch.int64), a.size)


@bounds("gather index_select index embedding", is_exact=True)
def indexed(use: Use, table: Any, *settings: Any, **keywords: Any) -> Bounded:
    table, settings = bounded(table), settings[:1] if use.name == "embedding" else settings[:2]
    indices = [x for x in leaves(settings) if isinstance(x, Exact | Bounded)]
    if all(isinstance(x, Exact) for x in indices):
        arguments = [Exact.holding(table.all_places), *settings]
        places = Exact.of(use.operator, arguments, use.shape, torch.int64)
        return _selected(table, places, math.prod(use.shape))
    if len(indices) > 1 or indices[0].dtype is torch.bool:
        raise Unbounded("a tensor is indexed by a mask or several indices that are not fixed")
    return _looked_up(use, table, settings, bounded(indices[0]))


def _looked_up(use: Use, table: Bounded, settings: Sequence[Any], index: Bounded) -> Bounded:
    """Bounds indexing with one index tensor, which reads along one axis."""
    if use.name == "index":
        axis = len(settings[0]) - 1
    else:
        axis = 0 if use.name == "embedding" else settings[0] % len(table.shape)

    def run(values: Tensor, own: Tensor) -> Tensor:
        last = [*settings[0][:-1], own] if use.name == "index" else own
        return use.operator(values, *settings[:-1], last)

    first = run(
        torch.arange(table.size, device="cpu").view(table.shape), torch.zeros_like(index.all_places)
    )
    if use.name == "gather":
        spread = index
    else:
        after = len(table.shape) - axis - 1
        spread = index.reshaped([*index.shape, *[1] * after]).expanded(use.shape)
    stride, count = math.prod(table.shape[axis + 1 :]), table.shape[axis]
    found = Lookup(table.quantity, spread.quantity, Exact.holding(first), stride, count)
    return Bounded(found, tuple(use.shape), table.dtype)


@bounds("scatter_reduce", is_exact=True)
def extremes_by_place(use: Use, start: Any, dim: int, index: Any, values: Any, how: str) -> Bounded:
    if how not in ("amin", "amax") or not isinstance(index, Exact):
        raise Unbounded(f"there are no bounds for scatter_reduce with {how}, or at these places")
    return _scattered(use, start, dim, index, values, how)


@bounds("scatter_add")
def sums_by_place(use: Use, start: Any, dim: int, index: Any, values: Any) -> Bounded:
    if not isinstance(index, Exact):
        raise Unbounded("there are no bounds for scatter_add at places that are not fixed")
    start, values, count = bounded(start), bounded(values), index.shape[dim]
    # Each value gets a column of its own, so that plain selection and a sum do the rest.
    whole, (_, own) = over_one_base([bounded(0, use.dtype), values])

    def spread(places: Tensor, index: Tensor) -> Tensor:
        places = places[tuple(map(slice, index.shape))].movedim(dim, -1)[..., None, :]
        targets = torch.arange(start.shape[dim], device=index.device)[:, None]
        return (places * (index.movedim(dim, -1)[..., None, :] == targets)).movedim(
            -2, dim % index.ndim
        )

    places = Exact.of(spread, [Exact.holding(own), index], [*start.shape, count], torch.int64)
    return start + _selected(whole, places, 1).summed().reshaped(start.shape)


def _scattered(use: Use, start: Any, dim: int, index: Exact, values: Any, how: str) -> Bounded:
    inputs = [bounded(x) for x in (start, index, values)]

    def reduced(*ends: Tensor) -> Tensor:
        lanes = max(map(len, ends))
        old, places, new = (
            end.expand(lanes, -1).unflatten(1, x.shape) for end, x in zip(ends, inputs, strict=True)
        )
        return old.scatter_reduce(1 + dim % len(use.shape), places.long(), new, how).flatten(1)

    return enclosed(inputs, rising(reduced))
