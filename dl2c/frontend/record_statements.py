"""Reads a `record` statement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lark import Token, Tree

from dl2c.diagnostics import Fault
from dl2c.frontend import hints
from dl2c.frontend.parser import span_of, unquoted
from dl2c.frontend.values import Value
from dl2c.ir.record_types import FieldType, RecordType

_NUMBERS = ("real", "int", "bool", "prob")

Constant = Callable[[Tree, str], Value]


def declared_record(name: Token, trees: Sequence[Any], constant: Constant) -> RecordType:
    """Builds the type of a `record` statement.

    `constant` works out a term that must be known to compile.
    """
    fields: dict[str, FieldType] = {}
    start = 0
    for tree in trees:
        label, kind, rest = tree.children
        try:
            if unquoted(label) in fields:
                raise Fault(f"`{name}` declares `{unquoted(label)}` twice")
            blank = FieldType(unquoted(label), str(kind or "category"), start)
            is_number = tree.data == "number_field"
            field = _number(blank, rest, constant) if is_number else _categories(blank, rest)
        except Fault as fault:
            fault.span = fault.span or span_of(label)
            raise
        fields[field.name], start = field, field.places.stop
    if not fields:
        raise Fault("a record needs a field", "add one, as in `age: int in [18, 100]`")
    return RecordType(str(name), tuple(fields.values()))


def _number(field: FieldType, bound: Tree | None, constant: Constant) -> FieldType:
    if field.kind == "onehot":
        raise Fault("`onehot` needs its categories", "write `onehot {north, south}`, with no `in`")
    if field.kind not in _NUMBERS:
        hint = hints.for_type(field.kind, (*_NUMBERS, "onehot {a, b}", "{a, b}"))
        raise Fault(f"`{field.kind}` is not a type for a field", hint)
    if field.kind in ("bool", "prob"):
        field = replace(field, kind=field.kind.replace("prob", "real"), low=0.0, high=1.0)
    if bound is None:
        return field
    given = constant(bound, "a field's range")
    numbers = given.node["value"].array.astype(float).tolist()
    if given.rank != 1 or not (numbers if given.is_set else len(numbers) == 2):
        raise Fault("a field's range is an interval `[low, high]` or a set `{a, b}`")
    if given.is_set:
        field = replace(field, values=tuple(sorted(set(numbers))))
        if field.kind != "real" and any(number % 1 for number in numbers):
            raise Fault(f"`{field.name}` is {field.kind}, so its values must be whole")
    low, high = (min(numbers), max(numbers)) if given.is_set else numbers
    if field.kind != "real" and math.isfinite(low):
        low = float(math.ceil(low))
    low, high = max(low, field.low), min(high, field.high)
    if not (low <= high and low < math.inf and high > -math.inf):
        raise Fault(f"the range of `{field.name}` holds no value", "write `[low, high]`")
    return replace(field, low=low, high=high)


def _categories(field: FieldType, listed: Any) -> FieldType:
    if field.kind not in ("category", "onehot"):
        hint = (
            f"write `{{a, b}}` or `onehot {{a, b}}` for categories, or `{field.kind} in {{1, 2}}`"
        )
        raise Fault(f"`{field.kind}` takes no categories", hint)
    names: dict[str, None] = {}
    for token in listed.children:
        if token.type == "NUMBER":
            raise Fault(
                "a number as a category could mean its value or its position",
                'write `int in {1, 2, 3}` for these values, or `{"1", "2", "3"}` for names',
                span_of(token),
            )
        if unquoted(token) in names:
            raise Fault(f"`{field.name}` lists `{unquoted(token)}` twice", span=span_of(token))
        names[unquoted(token)] = None
    width, high = (len(names), 1) if field.kind == "onehot" else (1, len(names) - 1)
    return replace(field, width=width, low=0.0, high=float(high), categories=tuple(names))
