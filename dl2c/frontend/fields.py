"""Reads the fields of a record, and says which rows a searched record ranges over."""

from collections.abc import Sequence
from dataclasses import replace

from dl2c.diagnostics import Fault, nearest
from dl2c.frontend import arithmetic, membership
from dl2c.frontend.atoms import compare
from dl2c.frontend.context import Context
from dl2c.frontend.values import Value, apply, is_searched, literal, of_size, reduction
from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.record_types import FieldType, RecordType
from dl2c.ir.types import BOOL, INT, REAL


def named(record: RecordType, name: str) -> FieldType:
    for field in record.fields:
        if field.name == name:
            return field
    names = [field.name for field in record.fields]
    hint = nearest(name, names) or f"it has {', '.join(names[:20])}"
    raise Fault(f"`{record.name}` has no field `{name}`", hint)


def read(row: Value, field: FieldType) -> Value:
    """Returns a field of a row.

    A category reads as its index, also where the row holds it as one-hot flags.
    """
    if field.kind == "real":
        return _element(row, field.start) if field.width == 1 else _elements(row, field)
    flags = _elements(row, field) if field.kind == "onehot" else None
    if flags:
        places = literal(range(field.width), REAL)
        value = reduction(ops.sum_, arithmetic.multiply(flags, places))
    else:
        value = _element(row, field.start)
    whole = value.computed(ops.cast(value.node, dtype=INT))
    if field.kind == "bool":
        # Unlike `!= 0`, this bounds a searched flag whether it is asserted or denied.
        return replace(value, kind="prob", integer=whole) if is_searched(row) else _is_set(whole)
    # A searched field stays real, so that it keeps its slope and its comparisons are bounds.
    value = replace(value, integer=whole) if is_searched(row) else whole
    return replace(value, categories=field.categories, flags=flags)


def possible(
    context: Context, row: Value, free: Sequence[FieldType], base: Value | None
) -> list[Node]:
    """Returns the formulas that keep the `free` fields of `row` to their possible values.

    With `base`, the other fields must equal those of `base`.
    """
    assert row.record
    each = [field for field in row.record.fields for _ in field.places]
    low, high = (literal([getattr(x, end) for x in each], REAL) for end in ("low", "high"))
    if base:
        is_free = literal([field in free for field in each], BOOL)
        if base.node.op is ops.input_:
            # A device checks only the first batch, and a bad row must not pass as an empty domain.
            low, high = apply(ops.minimum, low, base), apply(ops.maximum, high, base)
        low, high = (apply(ops.where, is_free, end, base) for end in (low, high))
    formulas = [membership.IntervalSet(low, high).formula(context, row)]
    if whole := [place for x in free if x.kind != "real" and not x.values for place in x.places]:
        picked = row.moved(ops.take(row.node, ops.constant(whole, INT), axis=0))
        remainder = arithmetic.OPERATORS["MODULO"](picked, of_size(1))
        formulas.append(compare(context, "=", remainder, of_size(0)))
    for field in free:
        if field.kind == "onehot":
            total = reduction(ops.sum_, _elements(row, field))
            formulas.append(compare(context, "=", total, of_size(1)))
        elif field.values:
            levels = membership.Items([literal(value, REAL) for value in field.values])
            formulas.append(levels.formula(context, _element(row, field.start)))
    return formulas


def _is_set(flag: Value) -> Value:
    return flag.computed(ops.ne(flag.node, 0))


def _elements(row: Value, field: FieldType) -> Value:
    axis = len(row.axes)
    return row.moved(ops.slice_(row.node, axis=axis, start=field.start, count=field.width, step=1))


def _element(row: Value, place: int) -> Value:
    axis = len(row.axes)
    node = ops.slice_(row.node, axis=axis, start=place, count=1, step=1)
    return row.moved(ops.view(node, axes=tuple(range(axis))))
