"""Bounds for operations that compare or choose: kinks, steps, extremes and truth values."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dl2c.proving.bounding.aten_arithmetic import CURVES
from dl2c.proving.bounding.aten_movement import chosen
from dl2c.proving.bounding.aten_table import (
    Use,
    along_last,
    back_to,
    bounds,
    cast,
    elementwise,
    in_common_dtype,
)
from dl2c.proving.bounding.exact_values import Exact
from dl2c.proving.bounding.quantities import Joined, Lookup
from dl2c.proving.bounding.rounding_errors import Unbounded, magnitude, next_outward, unit
from dl2c.proving.bounding.tensors import (
    Bounded,
    aligned,
    bounded,
    difference,
    enclosed,
    exact_sum,
    over_one_base,
    rising,
)
from dl2c_runtime.regions.box import Box

elementwise("relu", is_exact=True)(Bounded.relu)


@elementwise("maximum", 2, is_exact=True)
def maximum(a: Bounded, b: Bounded) -> Bounded:
    a, b = sorted([a, b], key=lambda x: -x.level)
    return enclosed([a, b], rising(torch.maximum), exact_sum(b, exact_sum(a, b, True).relu()))


@elementwise("minimum", 2, is_exact=True)
def minimum(a: Bounded, b: Bounded) -> Bounded:
    a, b = sorted([a, b], key=lambda x: -x.level)
    formula = exact_sum(b, exact_sum(b, a, True).relu(), True)
    return enclosed([a, b], rising(torch.minimum), formula)


@elementwise("abs", is_exact=True)
def absolute(x: Bounded) -> Bounded:
    def enclose(own: Box) -> Box:
        return Box(torch.maximum(own.lower, -own.upper).clamp(min=0), magnitude(own))

    return enclosed([x], enclose, exact_sum(x.relu(), (-x).relu()))


@elementwise("clamp clamp_min", is_exact=True)
def clamp(x: Bounded, min: Any = None, max: Any = None) -> Bounded:
    if min is not None:
        is_zero = isinstance(min, int | float) and not min
        x = x.relu() if is_zero else maximum(*aligned(x, cast(min, x.dtype)))
    return x if max is None else minimum(*aligned(x, cast(max, x.dtype)))


elementwise("clamp_max", is_exact=True)(lambda x, max: clamp(x, None, max))
elementwise("hardtanh", is_exact=True)(lambda x, low=-1, high=1: clamp(x, low, high))
elementwise("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) * (1 / 6))


@elementwise("leaky_relu _prelu_kernel")
def leaky_relu(x: Bounded, slope: Any = 0.01) -> Bounded:
    rise, (_, factor) = x.relu(), aligned(x, slope)
    formula = rise + exact_sum(x, rise, True) * factor
    error = 8 * max(unit(x.dtype), 2.0**-24)

    def enclose(own: Box, factors: Box) -> Box:
        corners = [
            x.where(x > 0, x * k)
            for x in (*own, own.lower.clamp(min=0).minimum(own.upper))
            for k in factors
        ]
        lower, upper = torch.stack(corners).aminmax(dim=0)
        return Box(lower - error * lower.abs() - 1e-30, upper + error * upper.abs() + 1e-30)

    return enclosed([x, factor], enclose, formula)


for _name in ("floor", "ceil", "round", "trunc", "sign", "sgn"):
    elementwise(_name, is_exact=True)(
        lambda x, name=_name: enclosed([x], lambda own: _stepped(getattr(torch, name), own))
    )


def _stepped(function: Callable[[Tensor], Tensor], own: Box) -> Box:
    return Box(*(function(end).where(end == end, torch.nan) for end in own))


@elementwise("nextafter", 2, is_exact=True)
def nextafter(x: Bounded, toward: Bounded) -> Bounded:
    def enclose(own: Box) -> Box:
        coarse = next_outward(next_outward(Box(*(end.to(x.dtype) for end in own))))
        return Box(*(end.to(own.lower.dtype) for end in coarse))

    return enclosed([x], enclose)


@elementwise("nan_to_num", is_exact=True)
def nan_to_num(x: Bounded, *_: Any, **__: Any) -> Bounded:
    """Leaves finite bounds as they are. A value that might not be finite gets NaN for bounds."""
    return enclosed([x], lambda own: Box(*(end + end * 0 for end in own)), x)


def truth(
    inputs: list[Bounded], surely: Callable[..., Tensor], never: Callable[..., Tensor]
) -> Bounded:
    """Bounds a truth value, given functions that flag where it `surely` or `never` holds.

    Both get the inputs' intervals, and must give false for NaN.
    """

    def enclose(*own: Box) -> Box:
        dtype = own[0].lower.dtype
        return Box(surely(*own).to(dtype), (~never(*own)).to(dtype))

    return enclosed(inputs, enclose, dtype=torch.bool)


@bounds("lt le gt ge eq ne")
def compare(use: Use, a: Any, b: Any) -> Bounded:
    a, b = aligned(*in_common_dtype(a, b))
    if use.name in ("eq", "ne"):
        equal = _is_equal(a, b)
        return equal if use.name == "eq" else negation(equal)
    gap = difference(a, b) if use.name in ("lt", "le") else difference(b, a)
    if use.name in ("lt", "gt"):
        return truth([gap], lambda own: own.upper < 0, lambda own: own.lower >= 0)
    return truth([gap], lambda own: own.upper <= 0, lambda own: own.lower > 0)


def _is_equal(a: Bounded, b: Bounded) -> Bounded:
    if a.is_same(b):
        return truth([a], lambda own: own.lower <= own.upper, lambda own: own.lower > torch.inf)
    return truth(
        [difference(a, b)],
        lambda own: (own.lower == 0) & (own.upper == 0),
        lambda own: (own.lower > 0) | (own.upper < 0),
    )


@bounds("isnan")
def isnan(use: Use, x: Bounded) -> Bounded:
    return negation(_is_equal(x, x))


def negation(x: Bounded) -> Bounded:
    return enclosed([x], lambda own: Box(1 - own.upper, 1 - own.lower))


@bounds("logical_not bitwise_not logical_and bitwise_and logical_or bitwise_or")
def connective(use: Use, *operands: Any) -> Bounded:
    if use.dtype is not torch.bool:
        raise Unbounded(f"there are no bounds for {use.name} of integers")
    parts = aligned(*(cast(x, torch.bool) for x in operands))
    if use.name.endswith("not"):
        return negation(*parts)
    return enclosed(parts, rising(torch.minimum if use.name.endswith("and") else torch.maximum))


@bounds("all any")
def quantifier(use: Use, x: Any, dim: Any = None, keepdim: bool = False) -> Bounded:
    rows, reduce = along_last(cast(x, torch.bool), dim), getattr(torch, use.name)
    layout = (torch.Size(use.shape).numel(), rows.shape[-1])

    def enclose(own: Box) -> Box:
        ends = own.lower > 0, ~(own.upper < 1)  # so that a NaN leaves both values possible
        return Box(*(reduce(end.unflatten(1, layout), 2).to(own.lower.dtype) for end in ends))

    return enclosed([rows], enclose, shape=use.shape)


@bounds("where", is_exact=True)
def where(use: Use, condition: Any, a: Any, b: Any) -> Bounded:
    a, b = (cast(x, use.dtype).expanded(use.shape) for x in (a, b))
    if isinstance(condition, Exact):
        return chosen(condition, a, b)

    flag = condition.expanded(use.shape)
    first = Exact.holding(torch.arange(a.size, device="cpu"))
    return a.like(Lookup(Joined(b.quantity, a.quantity), flag.quantity, first, a.size, 2))


@bounds("masked_fill", is_exact=True)
def masked_fill(use: Use, x: Any, mask: Any, value: Any) -> Bounded:
    return where(use, mask, value, x)


def tournament(rows: Bounded, join: Callable[[Bounded, Bounded], Bounded]) -> Bounded:
    """Joins the elements of the last axis in pairs, until it has size 1."""
    while (count := rows.shape[-1]) > 1:
        pairs = count // 2
        a, b, rest = (rows.at(x) for x in rows.all_places.split([pairs, pairs, count % 2], -1))
        rows = join(a, b)
        if count % 2:
            whole, places = over_one_base([rows, rest])
            rows = whole.at(torch.cat(places, -1))
    return rows


@bounds("amax amin", is_exact=True)
def extreme(use: Use, x: Any, dim: Any = None, keepdim: bool = False) -> Bounded:
    join = maximum if use.name.endswith("max") else minimum
    return tournament(along_last(bounded(x), dim), join).reshaped(use.shape)


@bounds("max min", is_exact=True)
def extreme_and_place(use: Use, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if use.shape is not None and dim is None:
        return extreme(use, x)
    if use.shape is not None:
        return (maximum if use.name == "max" else minimum)(
            *aligned(cast(x, use.dtype), cast(dim, use.dtype))
        )
    own = replace(use, shape=torch.empty(x.shape, device="meta").sum(dim, keepdim).shape)
    return [extreme(own, x, dim), place_of_extreme(own, x, dim)]


@bounds("argmax argmin")
def place_of_extreme(use: Use, x: Any, dim: Any = None, keepdim: bool = False) -> Bounded:
    rows = along_last(x if use.name.endswith("max") else -x, dim)

    def enclose(own: Box) -> Box:
        lower, upper = (end.unflatten(1, (-1, rows.shape[-1])) for end in own)
        is_beaten = upper < lower.amax(2, keepdim=True)
        places = torch.arange(rows.shape[-1], device=lower.device).to(lower.dtype)
        ends = places.where(~is_beaten, torch.inf).amin(2), places.where(~is_beaten, 0).amax(2)
        return Box(*ends)

    return enclosed([rows], enclose, shape=use.shape, dtype=torch.int64)


@bounds("sort", is_exact=True)
def sort(use: Use, x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    rows = along_last(x, dim)

    def ordered(end: Tensor) -> Tensor:
        own = end.unflatten(1, (-1, rows.shape[-1]))
        unknown = own.isnan().any(2, keepdim=True)
        return own.sort(2, descending)[0].masked_fill(unknown, torch.nan).flatten(1)

    return [back_to(enclosed([rows], rising(ordered)), dim), None]


@bounds("linalg_vector_norm")
def norm(
    use: Use, x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Bounded:
    rows = along_last(cast(x, use.dtype), dim)
    if ord == 2:
        return (rows * rows).summed().curved(CURVES["sqrt"]).reshaped(use.shape)
    if ord not in (1, torch.inf):
        raise Unbounded(f"there are no bounds for the norm of order {ord}")
    sizes = absolute(rows)
    return (sizes.summed() if ord == 1 else tournament(sizes, maximum)).reshaped(use.shape)
