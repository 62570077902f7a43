"""Reads images between their pixels: bilinearly, and with zeros outside.

Images have the shape [..., channels, height, width], and grids [..., height, width, 2], with at
least one leading axis. A grid holds x and then y, each from -1 to 1 between the image's edges.
"""

from functools import reduce

from dl2c.ir import sizes
from dl2c.ir.node import Node, Op
from dl2c.ir.ops.elementwise import add, both, cast, floor, le, lt, mul, sub, where
from dl2c.ir.ops.leaves import size
from dl2c.ir.ops.movement import broadcast_to, reshape, slice_
from dl2c.ir.ops.reduction import pick
from dl2c.ir.types import INT, REAL

_OPERANDS = "{0}.flatten(0, -4), {1}.flatten(0, -4).to({0}.dtype)"


def _batched_alike(*operands: Node) -> list[Node]:
    return [broadcast_to(x, x.shape, any(other.batched for other in operands)) for x in operands]


def _slopes(name: str, place: int) -> Op:
    """Returns the op that gives the gradient of operand `place` of `resample`.

    Its operands are the images, the grid and the result's cotangent.
    """
    return Op(
        name,
        lambda *args: args[place].type,
        torch=(
            "torch.ops.aten.grid_sampler_2d_backward({2}.flatten(0, -4).to({0}.dtype), "
            f"{_OPERANDS}, 0, 0, False, [{place == 0}, True])[{place}].reshape_as({{{place}}})"
        ),
        prepare=_batched_alike,
    )


_SLOPES = _slopes("image_slopes", 0), _slopes("grid_slopes", 1)

resample = Op(
    "resample",
    lambda images, grid: images.type,
    torch=f"torch.nn.functional.grid_sample({_OPERANDS}, align_corners=False).reshape_as({{0}})",
    derivative=lambda g, node, images, grid: [slopes(images, grid, g) for slopes in _SLOPES],
    prepare=_batched_alike,
)


def resample_by_gathers(images: Node, grid: Node) -> Node:
    """Returns what `resample` does, in ops whose derivatives have derivatives too."""
    *lead, channels, height, width = images.shape
    count = sizes.count([height, width])

    def neighbours(place: int, length: sizes.Size) -> list[tuple[Node, Node]]:
        """Returns the index and the weight of the pixel to each side, along one axis."""
        ends = slice_(grid, axis=grid.rank - 1, start=place, count=1, step=1)
        extent = cast(size(size=length), dtype=REAL)
        at = mul(sub(mul(add(reshape(ends, shape=(*lead, 1, count, 1)), 1), extent), 1), 0.5)
        first = floor(at)
        found = []
        for index, weight in ((first, sub(1, sub(at, first))), (add(first, 1), sub(at, first))):
            inside = both(le(0, index), lt(index, extent))
            found.append((cast(where(inside, index, 0), dtype=INT), where(inside, weight, 0)))
        return found

    def pixels(row: Node, column: Node) -> Node:
        index = add(mul(row, size(size=width)), column)
        return pick(reshape(images, shape=(*lead, channels, 1, count)), index)

    columns = neighbours(0, width)
    parts = [
        mul(pixels(row, column), mul(a, b))
        for row, a in neighbours(1, height)
        for column, b in columns
    ]
    return reshape(reduce(add, parts), shape=images.shape)
