"""Ops that move elements and compute nothing.

Torch text counts axes from the right, so it serves values with and without a batch axis.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from dl2c.diagnostics import Fault
from dl2c.ir import sizes
from dl2c.ir.lanes import Lane, Lanes, Position
from dl2c.ir.node import Node, Op
from dl2c.ir.ops.leaves import constant, iota, size_text, value_of
from dl2c.ir.sizes import Shape, Size
from dl2c.ir.types import INT, Type, broadcast

MAX_AXES = 48
MAX_CONSTANT = 2_000_000  # as many as a spec has room to write out


def put(items: Sequence[Any], index: int, item: Any) -> tuple[Any, ...]:
    """Returns the items with the one at `index` replaced."""
    return (*items[:index], item, *items[index + 1 :])


def shape_text(type: Type) -> str:
    return f"[{', '.join(['{batch}'] * type.batched + [size_text(size) for size in type.shape])}]"


def _subscript(batched: bool, items: Sequence[str]) -> str:
    items = [":"] * batched + list(items)
    while items and items[-1] == ":":
        items.pop()
    return f"[{', '.join(items)}]" if items else ""


def _folded(x: Node, function: Callable[[np.ndarray], np.ndarray]) -> Node | None:
    value = value_of(x)
    return None if value is None else constant(function(value), x.dtype, x.name)


def _reshaped(x: Node, shape: Shape) -> Type:
    if len(shape) > MAX_AXES:
        raise Fault(f"this has {len(shape)} axes; at most {MAX_AXES} fit")
    return x.type._replace(shape=shape)


def _view_type(x: Node, axes: tuple[int | None, ...]) -> Type:
    assert all(size == 1 or axis in axes for axis, size in enumerate(x.shape))
    return _reshaped(x, tuple(1 if axis is None else x.shape[axis] for axis in axes))


def _simplify_view(x: Node, axes: tuple[int | None, ...]) -> Node | None:
    shape = _view_type(x, axes).shape
    kept = [axis for axis in axes if axis is not None]
    moved = [axis for axis in kept if x.shape[axis] != 1]
    if shape == x.shape and moved == sorted(moved):
        return x
    if x.op is view:
        return view(x.args[0], axes=tuple(None if a is None else x["axes"][a] for a in axes))
    order = kept + [axis for axis in range(x.rank) if axis not in kept]
    return _folded(x, lambda value: value.transpose(order).reshape(shape))


def _view_text(node: Node) -> str:
    (x,), axes = node.args, node["axes"]
    kept = [axis for axis in axes if axis is not None]
    text = "{0}" + _subscript(x.batched, [":" if axis in kept else "0" for axis in range(x.rank)])
    if kept != sorted(kept):
        order = [0] * x.batched + [sorted(kept).index(axis) + x.batched for axis in kept]
        text += f".permute({order})"
    return text + _subscript(x.batched, ["None" if axis is None else ":" for axis in axes])


def _sources(node: Node) -> tuple[int | None, ...]:
    """Returns where each axis of a view's operand went."""
    axes = node["axes"]
    return tuple(axes.index(axis) if axis in axes else None for axis in range(node.args[0].rank))


# Reorders axes. None adds an axis of size 1, and an axis left out must have size 1.
view: Op = Op(
    "view",
    _view_type,
    torch=_view_text,
    read=lambda lanes, node, at: lanes.read(
        node.args[0], tuple(0 if axis is None else at[axis] for axis in _sources(node))
    ),
    derivative=lambda g, node, x: [view(g, axes=_sources(node))],
    simplify=_simplify_view,
)


def to_rank(x: Node, rank: int) -> Node:
    """Adds leading axes of size 1 until `x` has this rank."""
    if x.rank == rank:
        return x
    return view(x, axes=(None,) * (rank - x.rank) + tuple(range(x.rank)))


def restore_axes(x: Node, axes: Sequence[int]) -> Node:
    """Puts back, with size 1, the axes that a reduction removed."""
    if not axes:
        return x
    kept = iter(range(x.rank))
    return view(x, axes=tuple(None if a in axes else next(kept) for a in range(x.rank + len(axes))))


def _reshape_type(x: Node, shape: Shape) -> Type:
    assert sizes.count(shape) == sizes.count(x.shape)
    return _reshaped(x, shape)


def _simplify_reshape(x: Node, shape: Shape) -> Node | None:
    if x.op is reshape:
        return reshape(x.args[0], shape=shape)
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in long_axes] == [size for size in shape if size != 1]:
        source = iter(long_axes)
        return view(x, axes=tuple(None if size == 1 else next(source) for size in shape))
    return _folded(x, lambda value: value.reshape(shape))


reshape: Op = Op(
    "reshape",
    _reshape_type,
    torch=lambda node: f"{{0}}.reshape({shape_text(node.type)})",
    read=lambda lanes, node, at: lanes.read(
        node.args[0], lanes.unflatten(lanes.flatten(at, node.shape), node.args[0].shape)
    ),
    derivative=lambda g, node, x: [reshape(g, shape=x.shape)],
    simplify=_simplify_reshape,
)


def flatten(x: Node) -> Node:
    return reshape(x, shape=(sizes.count(x.shape),))


def read_broadcast(lanes: Lanes, x: Node, position: Position) -> Lane:
    """Reads `x` at a position of a larger shape that it broadcasts to."""
    own = zip(position[len(position) - x.rank :], x.shape, strict=True)
    return lanes.read(x, tuple(0 if size == 1 else coordinate for coordinate, size in own))


def _expand_type(x: Node, shape: Shape, batched: bool) -> Type:
    assert x.rank == len(shape) and broadcast(x.shape, shape) == shape and batched >= x.batched
    return Type(x.dtype, shape, batched)


expand = Op(
    "expand",
    _expand_type,
    torch=lambda node: f"{{0}}.expand({shape_text(node.type)})",
    read=lambda lanes, node, at: read_broadcast(lanes, node.args[0], at),
    derivative=lambda g, node, x: [g],
    simplify=lambda x, shape, batched: x if (x.shape, x.batched) == (shape, batched) else None,
)


def broadcast_to(x: Node, shape: Shape, batched: bool = False) -> Node:
    """Expands `x` to this shape, and with `batched` gives it a batch axis too."""
    return expand(to_rank(x, len(shape)), shape=shape, batched=batched or x.batched)


def _slice_item(size: Size, start: Size, count: Size, step: int) -> str:
    stop = sizes.normal(start + count * step)
    first, last = "" if start == 0 else size_text(start), "" if stop == size else size_text(stop)
    return f"{first}:{last}" + (f":{step}" if step != 1 else "")


def _slice_text(node: Node) -> str:
    axis = node["axis"]
    item = _slice_item(node.args[0].shape[axis], node["start"], node["count"], node["step"])
    return "{0}" + _subscript(node.batched, [":"] * axis + [item])


def _simplify_slice(x: Node, axis: int, start: Size, count: Size, step: int) -> Node | None:
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    if not (sizes.is_static(start) and sizes.is_static(count)):
        return None
    return _folded(x, lambda value: value.take(start + step * np.arange(count), axis))


slice_: Op = Op(
    "slice",
    lambda x, axis, start, count, step: x.type._replace(shape=put(x.shape, axis, count)),
    torch=_slice_text,
    read=lambda lanes, node, at: lanes.read(
        node.args[0],
        put(at, node["axis"], lanes.affine(at[node["axis"]], node["step"], node["start"])),
    ),
    derivative=lambda g, node, x: [
        pad(
            g, axis=node["axis"], start=node["start"], size=x.shape[node["axis"]], step=node["step"]
        )
    ],
    simplify=_simplify_slice,
)


def _read_piece(
    lanes: Lanes, x: Node, at: Position, axis: int, start: Size, step: int = 1
) -> tuple[Lane, Lane]:
    """Returns where `at` falls on `x` laid out from `start`, and the elements of `x` there."""
    offset = lanes.tile(lanes.affine(at[axis], 1, -start))
    inside = "({0} >= 0) & ({0} < {1})" + (f" & ({{0}} % {step} == 0)" if step != 1 else "")
    hit = lanes.let(inside, offset, lanes.size(sizes.normal(x.shape[axis] * step)))
    if x.shape[axis] == 1:
        return hit, lanes.read(x, put(at, axis, 0))
    own = lanes.let(f"{{0}} // {step}", offset) if step != 1 else offset
    return hit, lanes.read(x, put(at, axis, Lane(own.text, own.masks | {hit.text})))


def _pad_text(node: Node) -> str:
    axis, start, step = node["axis"], node["start"], node["step"]
    stop = sizes.normal(start + node.args[0].shape[axis] * step)
    return (
        f"{{0}}.new_zeros({shape_text(node.type)}).slice_scatter({{0}}, {axis - node.rank}, "
        f"{size_text(start)}, {size_text(stop)}, {step})"
    )


def _read_pad(lanes: Lanes, node: Node, at: Position) -> Lane:
    piece = _read_piece(lanes, node.args[0], at, node["axis"], node["start"], node["step"])
    return Lane(lanes.let("tl.where({0}, {1}, 0.0)", *piece).text, piece[0].masks)


# The transpose of `slice`: zeros, with the operand at the sliced places.
pad: Op = Op(
    "pad",
    lambda x, axis, start, size, step: x.type._replace(shape=put(x.shape, axis, size)),
    torch=_pad_text,
    read=_read_pad,
    derivative=lambda g, node, x: [
        slice_(
            g,
            axis=node["axis"],
            start=node["start"],
            count=x.shape[node["axis"]],
            step=node["step"],
        )
    ],
)


def concat_starts(node: Node) -> list[Size]:
    """Returns where each operand of a `concat` starts along its axis."""
    lengths = [part.shape[node["axis"]] for part in node.args[:-1]]
    return [sizes.normal(start) for start in accumulate(lengths, initial=0)]


def _concat_type(*parts: Node, axis: int) -> Type:
    assert len({part.type._replace(shape=put(part.shape, axis, 1)) for part in parts}) == 1
    length = sizes.normal(sum(part.shape[axis] for part in parts))
    return parts[0].type._replace(shape=put(parts[0].shape, axis, length))


def _read_concat(lanes: Lanes, node: Node, at: Position) -> Lane:
    pieces = [
        _read_piece(lanes, part, at, node["axis"], start)
        for part, start in zip(node.args, concat_starts(node), strict=True)
    ]
    chosen = reduce(
        lambda rest, piece: lanes.let("tl.where({0}, {1}, {2})", *piece, rest),
        pieces[1:],
        pieces[0][1],
    )
    return Lane(chosen.text, chosen.masks - {hit.text for hit, _ in pieces})


def _simplify_concat(*parts: Node, axis: int) -> Node | None:
    if any(value_of(part) is None for part in parts):
        return parts[0] if len(parts) == 1 else None
    if sum(part["value"].array.size for part in parts) > MAX_CONSTANT:
        hint = "pass large tables as a `param`"
        raise Fault(f"this constant has more than {MAX_CONSTANT:,} elements", hint)
    return constant(np.concatenate([part["value"].array for part in parts], axis), parts[0].dtype)


concat = Op(
    "concat",
    _concat_type,
    torch=lambda node: "torch.cat([{}], {})".format(
        ", ".join(f"{{{index}}}" for index in range(len(node.args))), node["axis"] - node.rank
    ),
    read=_read_concat,
    derivative=lambda g, node, *parts: [
        slice_(g, axis=node["axis"], start=start, count=part.shape[node["axis"]], step=1)
        for part, start in zip(parts, concat_starts(node), strict=True)
    ],
    prepare=lambda *parts: [
        broadcast_to(part, part.shape, any(other.batched for other in parts)) for part in parts
    ],
    simplify=_simplify_concat,
)


def _take_type(x: Node, index: Node, axis: int) -> Type:
    assert index.dtype is INT and index.rank == 1
    return Type(x.dtype, put(x.shape, axis, index.shape[0]), x.batched or index.batched)


def _spread_index(node: Node, index: Node, shape: Shape) -> str:
    """Returns the index as torch's gather and scatter want it: one entry for each element."""
    text = "{1}" + _subscript(index.batched, put(["None"] * node.rank, node["axis"], ":"))
    full = Type(INT, shape, node.batched)
    return text if index.type == full else f"{text}.expand({shape_text(full)})"


def _take_text(node: Node) -> str:
    x, index = node.args
    source = "{0}"
    if node.batched and not x.batched:
        source += f".expand({shape_text(x.type._replace(batched=True))})"
    return f"{source}.gather({node['axis'] - node.rank}, {_spread_index(node, index, node.shape)})"


def _read_take(lanes: Lanes, node: Node, at: Position) -> Lane:
    x, index = node.args
    chosen = lanes.let("{0}.to(tl.int32)", lanes.read(index, (at[node["axis"]],)))
    return lanes.read(x, put(at, node["axis"], chosen))


def _simplify_take(x: Node, index: Node, axis: int) -> Node | None:
    if index.op is iota and index.shape[0] == x.shape[axis]:
        return x
    chosen = value_of(index)
    return None if chosen is None else _folded(x, lambda value: value.take(chosen, axis))


# NumPy's take with a vector of indices, each of which must be in range.
take: Op = Op(
    "take",
    _take_type,
    torch=_take_text,
    read=_read_take,
    derivative=lambda g, node, x, index: [
        scatter_add(g, index, axis=node["axis"], size=x.shape[node["axis"]]),
        None,
    ],
    simplify=_simplify_take,
)


def _scatter(name: str, start: str, method: str, **rules: Any) -> Op:
    def text(node: Node) -> str:
        values, index = node.args
        where = f"{node['axis'] - node.rank}, {_spread_index(node, index, values.shape)}"
        return f"{{0}}.{start % shape_text(node.type)}.{method % f'{where}, {{0}}'}"

    return Op(
        name,
        lambda x, index, axis, size: x.type._replace(shape=put(x.shape, axis, size)),
        torch=text,
        prepare=lambda x, index: [broadcast_to(x, x.shape, index.batched), index],
        **rules,
    )


# The transposes of `take`. The kernel writer knows `scatter_add` itself, since it needs atomics.
scatter_add: Op = _scatter(
    "scatter_add",
    "new_zeros(%s)",
    "scatter_add(%s)",
    derivative=lambda g, node, x, index: [take(g, index, axis=node["axis"]), None],
)
scatter_min = _scatter("scatter_min", "new_full(%s, torch.inf)", 'scatter_reduce(%s, "amin")')

VIEWS = (view, reshape, expand, slice_)
MOVES = (*VIEWS, take)  # each element of the result is an element of the first operand


def is_ones(x: Node) -> bool:
    """Whether `x` is a constant, or a view of one, whose elements are all 1."""
    while x.op in VIEWS:
        x = x.args[0]
    value = value_of(x)
    return value is not None and bool((value == 1).all())
