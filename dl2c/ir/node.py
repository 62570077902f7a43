"""The one node type, and the record that describes an op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from dl2c.diagnostics import Span
from dl2c.ir.lanes import Combine, ReadRule
from dl2c.ir.sizes import Shape
from dl2c.ir.types import DType, Type

_span: ContextVar[Span | None] = ContextVar("span", default=None)


def current_span() -> Span | None:
    """Returns the place in the spec that a node built now would point at."""
    return _span.get()


class located:
    """Nodes built inside the block point at `span`."""

    def __init__(self, span: Span | None) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._token = _span.set(self._span)

    def __exit__(self, *error: object) -> None:
        _span.reset(self._token)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    """An SSA value. Nodes compare by identity; the CSE pass merges equal ones."""

    op: Op
    args: tuple[Node, ...]
    attrs: Mapping[str, Any]
    type: Type
    span: Span | None = None
    name: str | None = None  # what the spec calls it

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def batched(self) -> bool:
        return self.type.batched

    def __getitem__(self, attr: str) -> Any:
        return self.attrs[attr]

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.type}>"

    def named(self, name: str) -> Node:
        """Returns the node under this name, unless it is a leaf or has a name already."""
        return replace(self, name=name) if self.args and not self.name else self

    def with_args(self, args: Sequence[Node]) -> Node:
        """Returns the same op on other operands, or this node if they have not changed."""
        if tuple(args) == self.args:
            return self
        node = self.op(*args, **self.attrs)
        return node.named(self.name) if self.name and node.args == tuple(args) else node


@dataclass(frozen=True, eq=False)
class Op:
    """Everything that the compiler knows about one operation. Call it to build a node.

    A backend that has no text for an op uses its `expand`. Text is a template over the operands,
    or a function of the node that gives one. See docs/architecture.md.
    """

    name: str
    infer: Callable[..., Type]  # (*args, **attrs)
    torch: str | Callable[[Node], str] | None = None
    triton: str | Callable[[Node], str] | None = None  # of one element
    read: ReadRule[Node] | None = None  # Triton, for an op that moves elements
    combine: Combine | None = None  # Triton, for a reduction
    derivative: Callable[..., Sequence[Node | None]] | None = None  # (cotangent, node, *args)
    expand: Callable[..., Node] | None = None  # (*args, **attrs), in simpler ops
    prepare: Callable[..., Sequence[Node]] | None = None  # coerces the operands
    simplify: Callable[..., Node | None] | None = None  # (*args, **attrs); must be exact
    numpy: Callable[..., Any] | None = None  # evaluates it on constants
    inline: tuple[int, ...] = ()  # operands that torch accepts as Python numbers

    def __call__(self, *operands: Any, **attrs: Any) -> Node:
        args = tuple(self.prepare(*operands)) if self.prepare else operands
        type = self.infer(*args, **attrs)
        simpler = self.simplify(*args, **attrs) if self.simplify else None
        return simpler or Node(self, args, attrs, type, _span.get())
