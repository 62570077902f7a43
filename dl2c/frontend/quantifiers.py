"""Makes the values that the variables of a quantifier stand for."""

from dataclasses import replace
from typing import Any, NamedTuple

from dl2c.diagnostics import Fault
from dl2c.frontend import arithmetic, hints
from dl2c.frontend.atoms import compare
from dl2c.frontend.context import Context, as_integer, as_size
from dl2c.frontend.indexing import index
from dl2c.frontend.values import Axis, Value, apply, describe, of_size, promote
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.record_types import RecordType
from dl2c.ir.sizes import Shape, Size
from dl2c.ir.types import ANY, INT, REAL, Type

MAX_AXES = 12
_SEARCHED_KINDS = ("real", "int", "bool", "prob")


def over_range(context: Context, arguments: list[Value]) -> tuple[Value, list[Value]]:
    """Returns the variable of `i in range(...)`, and a guard for each end that varies."""
    if not 1 <= len(arguments) <= 3:
        raise Fault("`range` takes a stop, or a start, a stop and an optional step")
    start, stop = (of_size(0), *arguments) if len(arguments) == 1 else arguments[:2]
    step = as_size(arguments[2], "a step") if len(arguments) == 3 else 1
    if not sizes.is_static(step) or step == 0:
        raise Fault("the step of a range must be a constant other than 0")
    start, stop = (as_integer(end, "the end of a range") for end in (start, stop))
    for end in (start, stop):
        if end.rank or not end.bounds or step != 1:
            as_size(end, "the end of a range")
    assert start.bounds and stop.bounds
    variable = _counter(context, start.bounds[0], stop.bounds[1], step)
    guards = [apply(ops.le, *promote(start, variable))] if start.size is None else []
    guards += [apply(ops.lt, *promote(variable, stop))] if stop.size is None else []
    return variable, guards


def over_tensor(context: Context, tensor: Value) -> tuple[Value, Axis, list[Value]]:
    """Returns the variable of `row in tensor`, its axis, and a guard if the tensor is masked."""
    if not tensor.rank or tensor.dtype is ANY:
        raise Fault(
            f"a quantifier needs a range or a tensor, but this is {describe(tensor)}",
            "write `i in range(n)`",
        )
    position = _counter(context, 0, tensor.shape[0], 1)
    guards = []
    if tensor.mask:
        if any(size != 1 for size in tensor.mask.shape[1:]):
            raise Fault("a quantifier can range over a masked term only if the mask is a vector")
        rest = [of_size(0)] * (tensor.rank - 1)
        guards.append(index(context, tensor.mask, [position, *rest]))
    return index(context, replace(tensor, mask=None), [position]), position.axes[0], guards


class Searched(NamedTuple):
    """A searched variable, which is always a real node."""

    node: Node
    value: Value  # what its name stands for, in its declared type
    assumed: list[Node]  # the bound that its type implies, if any


def searched(
    context: Context, name: str, shape: Shape, kind: str = "real", record: RecordType | None = None
) -> Searched:
    """Makes a searched variable, under a name that is unique in its statement."""
    if context.axes:
        raise Fault(
            f"`{name}` is searched, so it cannot stand under a finite quantifier",
            f"move `forall {name}{sizes.show(shape)}` outside; to search once for each index, "
            "give it one more axis",
        )
    if kind not in _SEARCHED_KINDS:
        hint = hints.for_type(kind, (*_SEARCHED_KINDS, "the name of a record"))
        raise Fault(f"`{kind}` is not a type for a searched variable", hint)
    taken = context.statement.searched
    candidates = (name, *(f"{name}_{n}" for n in range(2, len(taken) + 3)))
    unique = next(candidate for candidate in candidates if candidate not in taken)
    marks: dict[str, Any] = {"whole": True} if kind in ("int", "bool") else {}
    marks |= {"record": record} if record else {}
    node = ops.variable(key=f"{unique}*", type=Type(REAL, shape, True), **marks)
    value = plain = Value(node, record=record)
    if kind == "int":
        value = Value(ops.cast(node, dtype=INT))
    elif kind != "real":
        value = Value(ops.ne(node, 0)) if kind == "bool" else Value(node, kind="prob")
    taken[unique] = value
    if kind in ("real", "int"):
        return Searched(node, value, [])
    ends = [compare(context, "<=", of_size(0), plain), compare(context, "<=", plain, of_size(1))]
    return Searched(node, value, [ops.and_(*ends)])


def _counter(context: Context, start: Size, stop: Size, step: int) -> Value:
    """Returns the integers of a range, along a new quantifier axis."""
    if len(context.axes) >= MAX_AXES:
        raise Fault(f"finite quantifiers can nest only {MAX_AXES} variables deep")
    axis = Axis(sizes.steps_between(start, stop, step), len(context.axes))
    position = Value(ops.iota(size=axis.size), (axis,), weak=True)
    if step != 1:
        position = arithmetic.multiply(position, of_size(step))
    if start != 0:
        position = arithmetic.add(position, of_size(start))
    last = (
        start + (axis.size - 1) * step if sizes.is_static(axis.size) else stop - step // abs(step)
    )
    last = sizes.normal(last)
    bounds = (start, last) if step > 0 else (last, start)
    return replace(position, bounds=bounds, offset=start if step == 1 else None)
