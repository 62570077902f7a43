"""The built-in functions that move an image, whose last two axes are its height and its width."""

import math
from collections.abc import Callable

from dl2c.diagnostics import Fault
from dl2c.frontend.values import Value, as_real, describe, joint_axes, joint_defined, unmasked
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.types import REAL

# How far a pixel's source moves, to the right and down, as the pixel moves one to the right, and
# as it moves one down. Then the source of the centre, if that is not the centre.
Pair = tuple[Node | float, Node | float]
Inverse = tuple[Pair, Pair, Pair | None]


def rotate(x: Value, degrees: Value) -> Value:
    def inverse(degrees: Node) -> Inverse:
        radians = ops.mul(degrees, math.pi / 180)
        cos, sin = ops.cos(radians), ops.sin(radians)
        return (cos, sin), (ops.neg(sin), cos), None

    return _warped("rotate", inverse, x, degrees)


def translate(x: Value, right: Value, down: Value) -> Value:
    def inverse(right: Node, down: Node) -> Inverse:
        return (1, 0), (0, 1), (ops.neg(right), ops.neg(down))

    return _warped("translate", inverse, x, right, down)


def zoom(x: Value, factor: Value) -> Value:
    known = ops.value_of(factor.node)
    if known is not None and not (known > 0).all():
        raise Fault("the factor of `zoom` must be positive", "1 leaves the image as it is")

    def inverse(factor: Node) -> Inverse:
        step = ops.div(1, factor)
        return (step, 0), (0, step), None

    return _warped("zoom", inverse, x, factor)


def _warped(name: str, inverse: Callable[..., Inverse], x: Value, *amounts: Value) -> Value:
    """Resamples the image. `inverse` maps the amounts to where each pixel comes from."""
    x = as_real(unmasked(x, f"given to `{name}`"))
    if x.rank < 2 or (x.rank == 3 and x.shape[2] in (1, 3, 4) and x.shape[0] not in (1, 2, 3, 4)):
        raise Fault(
            f"`{name}` takes an image that ends in its height and width, but this is {describe(x)}",
            "put channels first, as in `real[3, 32, 32]`; `reshape` and `transpose` can do that",
        )
    for amount in amounts:
        if amount.rank:
            raise Fault(
                f"`{name}` moves the whole image by scalars, but this is {describe(amount)}",
                "pick one element, as in `d[0]`",
            )
    axes, (*channels, height, width) = joint_axes([x, *amounts]), x.shape
    lead = tuple(axis.size for axis in axes)
    across, down, centre = inverse(*(as_real(own).at(axes, 3) for own in amounts))

    def on_grid(pair: Pair) -> Node:
        """Returns a move in pixels as one in the units of a grid, along a last axis of 2."""
        ends = [
            ops.broadcast_to(ops.div(ops.mul(end, 2), _real(length)), (*lead, 1, 1, 1))
            for end, length in zip(pair, (width, height), strict=True)
        ]
        return ops.concat(*ends, axis=len(lead) + 2)

    def from_centre(length: sizes.Size, axis: int) -> Node:
        places = ops.cast(ops.positions(3, axis, length), dtype=REAL)
        return ops.sub(places, ops.mul(ops.sub(_real(length), 1), 0.5))

    # Only the last sum has an element for each pixel.
    rows = ops.mul(on_grid(down), from_centre(height, 0))
    rows = ops.add(rows, on_grid(centre)) if centre else rows
    grid = ops.add(rows, ops.mul(on_grid(across), from_centre(width, 1)))
    count = sizes.count(lead)
    moved = ops.resample(
        ops.reshape(x.filled(axes), shape=(count, sizes.count(channels), height, width)),
        ops.reshape(grid, shape=(count, height, width, 2)),
    )
    node = ops.reshape(moved, shape=(*lead, *x.shape))
    return Value(node, axes, defined=joint_defined([x, *amounts]))


def _real(length: sizes.Size) -> Node:
    return ops.cast(ops.size(size=length), dtype=REAL)
