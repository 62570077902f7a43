"""Lowers `t in ...`, where the right side is an interval, a range of integers or a set.

Each kind of collection has three methods. `formula` says that every element is in it, `elements`
gives a formula for each element, and `mask` gives a Boolean term.
"""

from dataclasses import dataclass, replace
from functools import reduce

from dl2c.diagnostics import Fault
from dl2c.frontend import arithmetic, atoms, indexing, quantifiers
from dl2c.frontend.builtins import stack
from dl2c.frontend.context import Context, as_integer
from dl2c.frontend.tensor_formulas import (
    Layout,
    TensorFormula,
    atom,
    closed,
    joined,
    laid_out,
    stand_in,
)
from dl2c.frontend.values import Value, apply, describe, joint_defined, of_size, reduction
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.types import REAL

# A longer set is an axis, so that the code does not grow with it.
_MOST_SPELLED_OUT = 64


@dataclass(frozen=True)
class IntervalSet:
    low: Value
    high: Value

    @property
    def ends(self) -> tuple[Value, ...]:
        return self.low, self.high

    def links(self, value: Value) -> list[tuple[str, Value, Value]]:
        return [("<=", self.low, value), ("<=", value, self.high)]

    def formula(self, context: Context, value: Value) -> Node:
        return ops.and_(*(atoms.compare(context, *link) for link in self.links(value)))

    def elements(self, context: Context, value: Value) -> TensorFormula:
        return joined(ops.and_, [atoms.compare_each(context, *x) for x in self.links(value)])

    def mask(self, context: Context, value: Value) -> Value:
        return apply(ops.both, *(atoms.compare_elements(*link) for link in self.links(value)))


@dataclass(frozen=True)
class Items:
    """A set that is short enough to be a disjunction."""

    items: list[Value]
    ends = ()

    def formula(self, context: Context, value: Value) -> Node:
        return closed(context, self.elements(context, value))

    def elements(self, context: Context, value: Value) -> TensorFormula:
        return joined(ops.or_, [atoms.compare_each(context, "=", value, x) for x in self.items])

    def mask(self, context: Context, value: Value) -> Value:
        matches = [atoms.compare_elements("=", value, item) for item in self.items]
        return reduce(lambda a, b: apply(ops.either, a, b), matches)


@dataclass(frozen=True)
class VectorSet:
    """A set whose items are the elements of a vector of any length."""

    vector: Value
    ends = ()

    def formula(self, context: Context, value: Value) -> Node:
        return closed(context, self.elements(context, value))

    def elements(self, context: Context, value: Value) -> TensorFormula:
        # The items run along a last axis, which `any` then takes away.
        columns = _with_last_axis(replace(value, mask=None))
        matches = atoms.compare_each(context, "=", columns, replace(self.vector, mask=None))

        def build(layout: Layout) -> Node:
            inner, mask = (*(axis and axis - 1 for axis in layout), -1), self.vector.mask
            guard = [laid_out(context, mask, inner)] if mask else []
            return ops.any_(matches.build(inner), *guard, over=self.vector.shape)

        flags = stand_in((), joint_defined(matches.sides))
        return atom(value.shape, build, replace(value, defined=None), flags)

    def mask(self, context: Context, value: Value) -> Value:
        columns = _with_last_axis(replace(value, mask=None, scores=None))
        matches = atoms.compare_elements("=", columns, replace(self.vector, mask=None))
        if self.vector.mask:
            matches = apply(ops.both, matches, self.vector.mask)
        return replace(reduction(ops.some, matches, [value.rank]), mask=value.mask)


Collection = IntervalSet | Items | VectorSet


def _with_last_axis(value: Value) -> Value:
    scores = value.scores
    if scores:
        scores = scores.moved(ops.restore_axes(scores.node, [scores.node.rank - 1]))
    return value.moved(ops.restore_axes(value.node, [value.node.rank]), scores=scores)


def of_items(items: list[Value]) -> Collection:
    """Returns the set `{a, b, ...}`."""
    for item in items:
        if item.rank:
            raise Fault(
                f"the items of this set must be scalars, but one is {describe(item)}",
                "write `all(t = a or t = b)` if each element may choose, "
                "or `all(t = a) or all(t = b)` if the whole tensor must be one of them",
            )
    is_short = 0 < len(items) <= _MOST_SPELLED_OUT
    return Items(items) if is_short else VectorSet(stack(items))


def of_tensor(context: Context, tensor: Value) -> Collection:
    """Reads a tensor that stands after `in`.

    A pair is an interval unless it was written as a set. Any other vector is a set.
    """
    if tensor.shape[:1] == (2,) and not (tensor.is_set or tensor.mask):
        return IntervalSet(*_rows(context, tensor))
    if tensor.rank != 1:
        raise Fault(
            f"`in` needs an interval `[low, high]` or a set `{{a, b}}`, not {describe(tensor)}",
            "for one of the rows of a table, write `exists row in TABLE: t = row`",
        )
    (length,) = tensor.shape
    is_short = sizes.is_static(length) and 0 < length <= _MOST_SPELLED_OUT and not tensor.mask
    return Items(_rows(context, tensor)) if is_short else VectorSet(tensor)


def of_range(context: Context, value: Value, arguments: list[Value]) -> Collection:
    """Returns the integers of `range(...)`."""
    if (value.integer or value).dtype is not REAL and len(arguments) in (1, 2) and not value.scores:
        start, stop = [of_size(0), *arguments][-2:]
        start, stop = (as_integer(end, "the end of a range") for end in (start, stop))
        return IntervalSet(start, arithmetic.subtract(stop, of_size(1)))
    items, guards = quantifiers.over_range(context, arguments)
    if guards:
        raise Fault("the ends of this range must be constants", "write two comparisons")
    return of_tensor(context, Value(items.node, bounds=items.bounds, weak=True, is_set=True))


def _rows(context: Context, tensor: Value) -> list[Value]:
    return [indexing.index(context, tensor, [of_size(row)]) for row in range(tensor.shape[0])]
