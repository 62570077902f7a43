"""The statements of a Triton kernel, and the index arithmetic that they share."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dl2c.backend import names
from dl2c.backend.names import Namer
from dl2c.ir import ops, sizes
from dl2c.ir.lanes import Coordinate, Lane, Position
from dl2c.ir.sizes import Shape, Size
from dl2c.ir.types import BOOL, INT, DType

MAX_STATEMENTS = 4000


class TooLong(Exception):
    """The kernel would take longer to compile than it could save."""


class Statements:
    """Every value is a tile of three axes: samples, kept elements and reduced elements."""

    def __init__(self, namer: Namer, size_names: Mapping[str, str]) -> None:
        self.namer = namer
        self._size_names = size_names
        self._preamble: dict[str, str] = {}
        self._blocks: list[tuple[int, list[str]]] = []
        self._depth = 0
        self.memo: ChainMap[Any, Any] = ChainMap()

    def lines(self) -> list[str]:
        body = ["    " * depth + line for depth, lines in self._blocks for line in lines]
        return [f"{name} = {text}" for text, name in self._preamble.items()] + body

    def emit(self, *lines: str) -> list[str]:
        """Returns the list of lines, which may be added to later."""
        if len(self._blocks) > MAX_STATEMENTS:
            raise TooLong
        self._blocks.append((self._depth, list(lines)))
        return self._blocks[-1][1]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header)
        start, self._depth, self.memo = len(self._blocks), self._depth + 1, self.memo.new_child()
        yield
        if not any(lines for _, lines in self._blocks[start:]):
            self.emit("pass")
        self._depth, self.memo = self._depth - 1, self.memo.parents

    def hoisted(self, text: str, hint: str) -> str:
        """A variable that is set once, at the top of the kernel."""
        if text not in self._preamble:
            self._preamble[text] = self.namer.numbered(hint)
        return self._preamble[text]

    def let(self, template: str, *operands: Coordinate, hint: str | None = None) -> Lane:
        text = template.format(*map(text_of, operands))
        if text not in self.memo:
            self.memo[text] = self.namer.fresh(hint) if hint else self.namer.numbered("v")
            self.emit(f"{self.memo[text]} = {text}")
        return Lane(self.memo[text], masks_of(*operands))

    def literal(self, value: float, dtype: DType) -> Lane:
        if dtype is INT and abs(value) > ops.INT_LIMIT:
            value = ops.INT_LIMIT if value > 0 else -ops.INT_LIMIT
        value = float(value) if dtype.is_float else int(value)
        text = names.literal(value, "tm.INF", "tm.INF - tm.INF")
        full = f"tl.full((1, 1, 1), {text}, {ops.TRITON_DTYPES[INT if dtype is BOOL else dtype]})"
        return Lane(self.hoisted(full + " != 0" * (dtype is BOOL), "c"))

    def size(self, size: Size) -> Coordinate:
        size = sizes.normal(size)
        if sizes.is_static(size):
            return size
        text = sizes.text(size, self._size_names.__getitem__, triton=True)
        return Lane(text if text.isidentifier() else self.hoisted(text, "n"))

    def tile(self, coordinate: Coordinate) -> Lane:
        if isinstance(coordinate, Lane):
            # A size is a scalar, and Triton's interpreter mistypes comparisons of scalars.
            return (
                coordinate if coordinate.masks else self.let("{0} + {1}", coordinate, self.tile(0))
            )
        return Lane(self.hoisted(f"tl.full((1, 1, 1), {coordinate}, tl.int32)", "c"))

    def affine(self, coordinate: Coordinate, scale: Size, offset: Size) -> Coordinate:
        return self._sum(self._product(coordinate, self.size(scale)), self.size(offset))

    def flatten(self, position: Position, shape: Shape) -> Coordinate:
        if (key := _layout(position, shape)) in self.memo:
            return self.memo[key]
        flat: Coordinate = 0
        for coordinate, size in key:
            flat = self._sum(self._product(flat, self.size(size)), coordinate)
        return flat

    def unflatten(self, flat: Coordinate, shape: Shape) -> Position:
        position: list[Coordinate] = []
        for axis, size in enumerate(shape):
            stride = self.size(sizes.count(shape[axis + 1 :]))
            outermost = sizes.count(shape[:axis]) == 1
            position.append(0 if size == 1 else self._digit(flat, stride, size, outermost))
        self.memo[_layout(tuple(position), shape)] = flat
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
    return frozenset().union(*(x.masks for x in coordinates if isinstance(x, Lane)))


def _layout(position: Position, shape: Shape) -> tuple[tuple[Coordinate, Size], ...]:
    return tuple(pair for pair in zip(position, shape, strict=True) if pair[1] != 1)
