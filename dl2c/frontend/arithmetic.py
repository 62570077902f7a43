"""Lowers the arithmetic operators, and tracks the bounds of integers through them."""

from dataclasses import replace

from dl2c.diagnostics import Fault
from dl2c.frontend.values import (
    Value,
    apply,
    as_number,
    as_real,
    everywhere,
    joint_axes,
    joint_defined,
    of_size,
    promote,
    unmasked,
)
from dl2c.ir import ops, sizes
from dl2c.ir.sizes import Size
from dl2c.ir.types import INT, broadcast

_Bounds = tuple[Size, Size]


def add(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    if b.offset is not None:
        a, b = b, a
    bounds = a.bounds and b.bounds and (a.bounds[0] + b.bounds[0], a.bounds[1] + b.bounds[1])
    offset = None if a.offset is None or b.size is None else a.offset + b.size
    return _integer(apply(ops.add, a, b), bounds, offset)


def subtract(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    bounds = a.bounds and b.bounds and (a.bounds[0] - b.bounds[1], a.bounds[1] - b.bounds[0])
    offset = None if a.offset is None or b.size is None else a.offset - b.size
    return _integer(apply(ops.sub, a, b), bounds, offset)


def multiply(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    bounds = None
    if a.bounds and b.bounds:
        corners = [sizes.normal(x * y) for x in a.bounds for y in b.bounds]
        if all(map(sizes.is_static, corners)):
            bounds = min(corners), max(corners)
        elif sizes.at_most(0, a.bounds[0]) and sizes.at_most(0, b.bounds[0]):
            bounds = corners[0], corners[-1]
    return _integer(apply(ops.mul, a, b), bounds)


def negate(a: Value) -> Value:
    a = as_number(a)
    return _integer(apply(ops.neg, a), a.bounds and (-a.bounds[1], -a.bounds[0]))


def divide(a: Value, b: Value) -> Value:
    return apply(ops.div, *promote(as_real(a), as_real(b)))


def modulo(a: Value, b: Value) -> Value:
    a, b = promote(a, b)
    if a.dtype is not INT:
        return apply(ops.mod, a, b)
    if b.bounds and sizes.at_most(1, b.bounds[0]):
        result = apply(ops.mod, a, b)
        return result if result.bounds else _integer(result, (0, b.bounds[1] - 1))
    if b.size == 0:
        raise Fault("this is a remainder after division by 0")
    # A remainder by 0 is unknown, as NaN is; a guard may exclude it.
    result = apply(lambda x, y: ops.mod(x, ops.where(ops.eq(y, 0), 1, y)), a, b)
    nonzero = everywhere(apply(lambda y: ops.ne(y, 0), replace(b, mask=None, defined=None)))
    result = replace(result, defined=joint_defined([result], nonzero))
    positive = b.bounds and sizes.at_most(0, b.bounds[0])
    return _integer(result, (0, b.bounds[1] - 1) if b.bounds and positive else None)


def power(a: Value, b: Value) -> Value:
    if b.size == 2:
        return multiply(a, a)
    if all(isinstance(x.size, int) for x in (a, b)) and 0 <= b.size < 64:  # type: ignore[operator]
        exact = a.size**b.size  # type: ignore[operator]
        if abs(exact) < 2**63:
            return of_size(exact)
    return apply(ops.power, *promote(as_real(a), as_real(b)))


def matrix_product(a: Value, b: Value) -> Value:
    a, b = promote(*(as_real(unmasked(x, "used with `@`")) for x in (a, b)))
    if not (a.rank and b.rank) or a.shape[-1] != b.shape[-min(2, b.rank)]:
        raise Fault(
            f"`@` cannot multiply shapes {sizes.show(a.shape)} and {sizes.show(b.shape)}",
            "the last size on the left must equal the first size of the matrix on the right",
        )
    broadcast(a.shape[:-2], b.shape[:-2])
    left = a.moved(ops.restore_axes(a.node, [len(a.axes)] if a.rank == 1 else []))
    right = b.moved(ops.restore_axes(b.node, [b.node.rank] if b.rank == 1 else []))
    axes, rank = joint_axes([a, b]), max(left.rank, right.rank)
    node = ops.matmul(left.at(axes, rank), right.at(axes, rank))
    added = [node.rank - 2] * (a.rank == 1) + [node.rank - 1] * (b.rank == 1)
    node = ops.view(node, axes=tuple(axis for axis in range(node.rank) if axis not in added))
    return Value(node, axes, defined=joint_defined([a, b]), weak=a.weak and b.weak)


def _integer(value: Value, bounds: _Bounds | None, offset: Size | None = None) -> Value:
    """Returns an integer with its bounds recorded, or as a constant if they meet."""
    if value.dtype is not INT or not bounds:
        return value
    low, high = map(sizes.normal, bounds)
    if any(sizes.is_static(bound) and abs(bound) >= 2**63 for bound in (low, high)):
        raise Fault("this integer does not fit in 64 bits", "write it as a real, such as `1e20`")
    if low == high and value.node.rank == 0 and not value.defined:
        return of_size(low)
    if value.node.op is ops.const and not value.axes:
        return value
    offset = None if offset is None else sizes.normal(offset)
    return replace(value, bounds=(low, high), offset=offset)


OPERATORS = {
    "PLUS": add,
    "MINUS": subtract,
    "TIMES": multiply,
    "DIVIDE": divide,
    "MODULO": modulo,
    "MATMUL": matrix_product,
}
