"""A term as the frontend sees it: a node, plus the quantifier axes that it varies along.

A node's shape is its quantifier axes, outermost first, then the shape that the spec sees.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from dl2c.diagnostics import Fault
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node, Op
from dl2c.ir.record_types import RecordType
from dl2c.ir.sizes import Shape, Size
from dl2c.ir.types import ANY, BOOL, INT, REAL, DType, broadcast


@dataclass(frozen=True, eq=False)
class Axis:
    """The axis that one variable of a finite quantifier runs along."""

    size: Size
    depth: int


@dataclass(frozen=True, eq=False)
class Value:
    """A term, with all that the frontend knows about it besides its node."""

    node: Node
    axes: tuple[Axis, ...] = ()
    kind: str = "real"  # or logits, logprob, prob, multilabel
    mask: "Value | None" = None  # only these elements exist, as after `x[mask]`
    defined: "Value | None" = None  # false where an index on the way here was out of range
    bounds: tuple[Size, Size] | None = None  # least and greatest, for integers
    offset: Size | None = None  # set when this is its one axis's position plus this much
    scores: "Value | None" = None  # set on `class(scores)`
    integer: "Value | None" = None  # its integer value, if it is real only to have a gradient
    call: Node | None = None  # set on a model's result, for reading its layers
    nonzero: tuple["Value", ...] = ()  # set on a mask that is bound with its indices
    weak: bool = False  # made of literals and params alone
    is_set: bool = False  # its last axis was written in braces
    is_label: bool = False  # it holds only constants that `labels` declares
    record: RecordType | None = None  # set on a whole row
    categories: tuple[str, ...] = ()  # the names that its integers stand for
    flags: "Value | None" = None  # set on a one-hot field, which reads as an index

    @property
    def shape(self) -> Shape:
        return self.node.shape[len(self.axes) :]

    @property
    def rank(self) -> int:
        return self.node.rank - len(self.axes)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def size(self) -> Size | None:
        """The value, if it is an integer known from the sizes alone."""
        if self.bounds and self.node.rank == 0 and self.bounds[0] == self.bounds[1]:
            return self.bounds[0]
        return None

    def moved(self, node: Node, **changes: Any) -> "Value":
        """Returns a value for `node`, which holds some of these elements in another arrangement."""
        lost = dict.fromkeys(("offset", "scores", "integer", "call", "record", "flags"))
        return replace(self, node=node, **{"nonzero": (), **lost, **changes})

    def computed(self, node: Node, **changes: Any) -> "Value":
        """Returns a value for `node`, which holds new elements along the same quantifier axes."""
        plain = {"kind": "real", "bounds": None, "is_set": False, "is_label": False}
        return self.moved(node, **plain | {"categories": ()} | changes)

    def at(self, axes: Sequence[Axis], rank: int | None = None) -> Node:
        """Returns the node laid out along `axes`, then `rank` axes of its own, for broadcasting."""
        outer = [self.axes.index(axis) if axis in self.axes else None for axis in axes]
        if not self.axes and not self.node.batched and self.node.rank == 0:
            return self.node
        padding = [None] * (0 if rank is None else rank - self.rank)
        return ops.view(self.node, axes=(*outer, *padding, *range(len(self.axes), self.node.rank)))

    def filled(self, axes: Sequence[Axis], shape: Shape | None = None) -> Node:
        """Returns the node as `at` does, but with every axis at its full size."""
        shape = self.shape if shape is None else shape
        return ops.broadcast_to(self.at(axes, len(shape)), (*(a.size for a in axes), *shape))


def literal(value: Any, dtype: DType, name: str | None = None) -> Value:
    return of_node(ops.constant(value, dtype, name))


def of_node(node: Node) -> Value:
    """Returns a constant node as a value, with its bounds if it holds integers."""
    array = ops.value_of(node)
    known = array is not None and array.size and node.dtype is INT
    return Value(node, bounds=(int(array.min()), int(array.max())) if known else None, weak=True)  # type: ignore[union-attr]


def of_size(size: Size) -> Value:
    return Value(ops.size(size=size), bounds=(size, size), weak=True)


def joint_axes(values: Iterable[Value]) -> tuple[Axis, ...]:
    """Returns the quantifier axes that any of the values varies along, outermost first."""
    axes = {axis for value in values for axis in value.axes}
    return tuple(sorted(axes, key=lambda axis: axis.depth))


def joint_defined(values: Iterable[Value], *more: Value) -> Value | None:
    """Returns the flag for where all the values are defined, or None if they always are."""
    flags = list(dict.fromkeys([value.defined for value in values if value.defined] + list(more)))
    return reduce(lambda a, b: apply(ops.both, a, b), flags) if flags else None


def apply(function: Callable[..., Node], *values: Value) -> Value:
    """Returns an elementwise function of values, which broadcast as in NumPy."""
    shape = broadcast(*(value.shape for value in values))
    mask = joint_mask(values)
    axes = joint_axes([*values, *([mask] if mask else [])])
    node = function(*(value.at(axes, len(shape)) for value in values))
    node = ops.broadcast_to(node, (*(axis.size for axis in axes), *shape))
    if node.op is ops.const and not axes and not mask and not joint_defined(values):
        return of_node(node)
    weak = all(value.weak for value in values)
    return Value(node, axes, mask=mask, defined=joint_defined(values), weak=weak)


def reduction(op: Op, value: Value, axes: Iterable[int] | None = None) -> Value:
    own = range(value.rank) if axes is None else sorted(axes)
    return value.computed(op(value.node, axes=tuple(len(value.axes) + axis for axis in own)))


def everywhere(flag: Value) -> Value:
    """Returns the flag that is true if all elements of `flag` are."""
    return reduction(ops.every, flag)


def joint_mask(values: Sequence[Value]) -> Value | None:
    """Returns the mask that the values share, if any. Different masks are a fault."""
    masked = [value for value in values if value.mask]
    if not masked:
        return None
    mask = masked[0].mask
    assert mask
    for value in values:
        if value.mask:
            fits = value.mask.axes == mask.axes and graph.equal(value.mask.node, mask.node)
        else:
            shape = (1,) * mask.rank + value.shape
            fits = all(
                a == 1 or b == 1 for a, b in zip(shape[::-1], mask.shape[::-1], strict=False)
            )
        if not fits:
            raise Fault(
                "these terms select different elements, so their sizes may differ",
                "index both with the same mask, as in `a[mask] <= b[mask]`",
            )
    return mask


def unmasked(value: Value, use: str) -> Value:
    """Returns the value, or raises a fault that says that a masked term cannot be `use`."""
    if value.mask:
        raise Fault(
            f"the size of a masked term depends on the data, so it cannot be {use}",
            "compare it or reduce it whole, or multiply by `real(mask)` instead of indexing",
        )
    return value


def fill_masked(value: Value, fill: float) -> Value:
    """Returns the whole tensor, with `fill` in place of the elements that its mask leaves out."""
    if not value.mask:
        return value
    whole = replace(value, mask=None)
    return apply(lambda mask, x: ops.where(mask, x, fill), value.mask, whole)


def as_number(value: Value) -> Value:
    """Turns a `bool` into an integer, and refuses a value that only a model can read."""
    if value.dtype is ANY:
        source = before_moves(value.node)
        if name := source.attrs.get("model"):
            raise Fault(f"`{name}` has several results", f"choose one, as in `{name}(x).name`")
        raise Fault(
            f"`{source['key']}` is declared `any`, so it can only be passed to a model",
            "declare it with a type and a shape, such as `real[10]`",
        )
    if value.dtype is BOOL:
        return value.computed(ops.cast(value.node, dtype=INT), bounds=(0, 1))
    return value


def as_real(value: Value) -> Value:
    if value.dtype is REAL:
        return value
    source = value if value.dtype is BOOL else as_number(value)
    return source.computed(ops.cast(source.node, dtype=REAL))


def promote(*values: Value) -> list[Value]:
    """Returns the values as numbers of one dtype.

    A table of literals or a param takes the precision of the value that it meets.
    """
    if all(value.dtype is not REAL for value in values):
        return [as_number(value) for value in values]
    strong = next((value for value in values if value.dtype is REAL and not value.weak), None)
    reals = [as_real(value) for value in values]
    # A bound must not seem to depend on the variable that it bounds.
    if not any(value.weak and value.node.rank for value in reals) or (
        strong and is_searched(strong)
    ):
        return reals
    return [
        value.moved(ops.like(value.node, before_moves(strong.node)))
        if strong and value.weak and value.node.rank
        else value
        for value in reals
    ]


def is_searched(value: Value) -> bool:
    return any(node.op is ops.variable for node in graph.walk([value.node]))


def before_moves(node: Node) -> Node:
    """Returns the tensor that the elements of `node` were taken from."""
    while node.op in ops.MOVES:
        node = node.args[0]
    return node


def describe(value: Value) -> str:
    """Returns the value's type as a message shows it, such as `real[3]`."""
    return f"{value.dtype}{sizes.show(value.shape) if value.shape else ''}"
