"""Gives types to the names that a query uses without declaring them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

from dl2c.diagnostics import Span
from dl2c.frontend.context import ModelSymbol, Symbol
from dl2c.frontend.values import Value, of_size
from dl2c.ir import ops
from dl2c.ir.rule import Declaration
from dl2c.ir.sizes import Shape
from dl2c.ir.types import BOOL, INT, REAL, DType, Type

Arguments = tuple[tuple[str, Shape], ...]  # the dtype and shape of each argument of a call


class Bindings(Protocol):
    """What the caller bound, as the runtime's `Probe` describes it.

    Its methods raise ValueError for a binding that cannot be used.
    """

    def names(self) -> Collection[str]: ...

    def kind(self, name: str) -> tuple[str, Shape]:
        """Returns "model", "real", "int" or "bool" for what is bound to the name, and its shape."""

    def integer(self, name: str) -> int: ...

    def count(self, name: str) -> int:
        """Returns how many elements of a mask are true."""

    def shape(
        self,
        model: str,
        what: str,
        part: str | None,
        arguments: Arguments,
        keywords: tuple[str, ...] = (),
    ) -> Shape:
        """Returns the shape of a model's result (if `part` is None), layer, attention or weight.

        `keywords` names the last arguments.
        """


class NeedsBindings(Exception):
    """A query uses a name that only its bindings can give a type."""


def declare(
    bindings: Bindings, name: str, is_size: bool, dialect: str | None
) -> tuple[Symbol, Sequence[Declaration]]:
    """Returns the symbol for a bound name, and what the runtime must bind for it."""
    kind, shape = bindings.kind(name)
    if kind == "model":
        declaration = Declaration(name, "model", "logits", Type(REAL, (), True), Span(1, 1))
        parts: Any = {"layer": {}, "weight": {}, "attention": {}}
        return ModelSymbol(declaration, parts, bindings, declared=False), [declaration]
    if is_size:
        return of_size(bindings.integer(name)), []
    value, declaration = _param(name, DType(kind), shape)
    if value.dtype is not BOOL or not shape or dialect is None:
        return value, [declaration]
    # The original DL2 compares `i[mask]` with a plain vector, so there a mask is its indices.
    indices = [_param(f"{name}.{axis}", INT, (bindings.count(name),)) for axis in range(len(shape))]
    nonzero = [replace(x, bounds=(0, n - 1)) for (x, _), n in zip(indices, shape, strict=True)]
    return replace(value, nonzero=tuple(nonzero)), [declaration, *(own for _, own in indices)]


def _param(name: str, dtype: DType, shape: Shape) -> tuple[Value, Declaration]:
    type = Type(dtype, shape)
    declaration = Declaration(name, "param", str(dtype), type, Span(1, 1))
    return Value(ops.param(key=name, type=type), weak=True), declaration
