"""Computes single elements of values, and their indices, for both kinds of kernel."""

from collections.abc import Mapping

from dl2c.backend import names
from dl2c.backend.names import Namer
from dl2c.ir import ops, sizes
from dl2c.ir.lanes import Coordinate, Lane, Position
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape, Size
from dl2c.ir.types import INT, DType


class TooLong(Exception):
    """The kernel would take longer to compile than it could save."""


class Elements:
    """The base of the kernel writers. A subclass says how values are named, held and loaded."""

    most_statements = 4_000

    def __init__(self, namer: Namer, size_names: Mapping[str, str]) -> None:
        self.namer = namer
        self._size_names = size_names
        self._statements = 0

    def read(self, node: Node, position: Position) -> Lane:
        raise NotImplementedError

    def let(self, template: str, *operands: Coordinate, hint: str | None = None) -> Lane:
        raise NotImplementedError

    def hoisted(self, text: str, hint: str) -> str:
        """Returns a variable that is set once, at the top of the kernel."""
        raise NotImplementedError

    def flatten(self, position: Position, shape: Shape) -> Coordinate:
        raise NotImplementedError

    def unflatten(self, flat: Coordinate, shape: Shape) -> Position:
        raise NotImplementedError

    def count_statement(self) -> None:
        """Counts one more statement, and raises `TooLong` past the limit."""
        self._statements += 1
        if self._statements > self.most_statements:
            raise TooLong

    def compute(self, node: Node, position: Position) -> Lane:
        """Computes an element of a value that is not held anywhere."""
        if 0 in node.shape or node.op is ops.const:
            return self.literal(0 if 0 in node.shape else node["value"].array.item(), node.dtype)
        if node.op.read:
            return node.op.read(self, node, position)
        assert node.op.triton, f"{node} has no kernel text"
        template = node.op.triton if isinstance(node.op.triton, str) else node.op.triton(node)
        operands = self.operands(node, position)
        return operands[0] if template == "{0}" else self.let(template, *operands, hint=node.name)

    def operands(self, node: Node, position: Position) -> list[Lane]:
        return [ops.read_broadcast(self, arg, position) for arg in node.args]

    def number(self, value: float, dtype: DType) -> str:
        if dtype is INT and abs(value) > ops.INT_LIMIT:
            value = ops.INT_LIMIT if value > 0 else -ops.INT_LIMIT
        value = float(value) if dtype.is_float else int(value)
        return names.literal(value, "tm.INF", "tm.INF - tm.INF")

    def literal(self, value: float, dtype: DType) -> Lane:
        raise NotImplementedError

    def size(self, size: Size) -> Coordinate:
        size = sizes.normal(size)
        if sizes.is_static(size):
            return size
        text = sizes.text(size, self._size_names.__getitem__, triton=True)
        return Lane(text if text.isidentifier() else self.hoisted(text, "n"))

    def tile(self, coordinate: Coordinate) -> Lane:
        raise NotImplementedError

    def affine(self, coordinate: Coordinate, scale: Size, offset: Size) -> Coordinate:
        """Returns `coordinate * scale + offset`."""
        return self.affine_sum(coordinate, self.size(scale), self.size(offset))

    def affine_sum(self, a: Coordinate, scale: Coordinate, b: Coordinate) -> Coordinate:
        return self._sum(self._product(a, scale), b)

    def divided(self, flat: Coordinate, shape: Shape) -> Position:
        """Returns the coordinates of a flat index, by division."""
        position: list[Coordinate] = []
        for axis, size in enumerate(shape):
            stride = self.size(sizes.count(shape[axis + 1 :]))
            outermost = sizes.count(shape[:axis]) == 1
            position.append(0 if size == 1 else self._digit(flat, stride, size, outermost))
        return tuple(position)

    def _digit(
        self, flat: Coordinate, stride: Coordinate, size: Size, outermost: bool
    ) -> Coordinate:
        if isinstance(flat, int) and isinstance(stride, int) and sizes.is_static(size):
            return flat // max(1, stride) % max(1, size)
        if stride == 1 and outermost:
            return flat
        template = "{0}" + " // {1}" * (stride != 1) + " % {2}" * (not outermost)
        return self.let(template, self.tile(flat), stride, self.size(size))

    def _sum(self, a: Coordinate, b: Coordinate) -> Coordinate:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return a if b == 0 else b if a == 0 else self.let("{0} + {1}", a, b)

    def _product(self, a: Coordinate, b: Coordinate) -> Coordinate:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return 0 if a == 0 else a if b == 1 else self.let("{0} * {1}", a, b)


def text_of(coordinate: Coordinate) -> str:
    return coordinate.text if isinstance(coordinate, Lane) else str(coordinate)


def masks_of(*coordinates: Coordinate) -> frozenset[str]:
    """Returns the masks that must all be true for these coordinates to be valid."""
    return frozenset().union(*(x.masks for x in coordinates if isinstance(x, Lane)))
