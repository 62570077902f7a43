"""The statements of a kernel, and the index arithmetic that they share."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from dl2c.backend import names
from dl2c.backend.function import Section
from dl2c.backend.names import Namer
from dl2c.ir import ops, sizes
from dl2c.ir.lanes import Coordinate, Lane, Position
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape, Size
from dl2c.ir.types import INT, DType

MAX_STATEMENTS = 4000


class TooLong(Exception):
    """The kernel would take longer to compile than it could save."""


class Statements:
    """A subclass says how values are held, loaded and reduced."""

    def __init__(self, namer: Namer, size_names: Mapping[str, str]) -> None:
        self.namer = namer
        self._size_names = size_names
        self._preamble: dict[str, str] = {}
        self._blocks: list[tuple[int, list[str]]] = []
        self._depth = 0
        self.memo: ChainMap[Any, Any] = ChainMap()
        self.scratch: dict[DType, Size] = {}  # elements that the caller provides for each sample
        self.width = 1  # of the largest tile, for one sample

    def statements(
        self, sections: Sequence[Section], results: Mapping[str, Node], flags: Sequence[str]
    ) -> list[str]:
        """`results` are stored through their names. The last are gradients, one for each flag."""
        raise NotImplementedError

    def constants(self, names: list[str]) -> list[str]:
        """The kernel's last parameters, given those for which it is specialised."""
        return names

    def preamble(self) -> list[str]:
        return [f"{name} = {text}" for text, name in self._preamble.items()]

    def body(self, start: int = 0) -> list[str]:
        return ["    " * depth + line for depth, lines in self._blocks[start:] for line in lines]

    def sections(
        self, sections: Sequence[Section], results: Mapping[str, Node], flags: Sequence[str]
    ) -> Iterator[tuple[Section, list[tuple[str, Node]]]]:
        """Each under its condition, with the results that it stores."""
        stores = list(results.items())
        values, gradients = stores[: len(stores) - len(flags)], stores[len(stores) - len(flags) :]
        for section in sections:
            condition = " or ".join(flags[index] for index in section.wanted)
            own = [gradients[index] for index in section.wanted if len(section.wanted) == 1]
            with self.block(f"if {condition}:") if condition else nullcontext():
                yield section, own if condition else values

    def read(self, node: Node, position: Position) -> Lane:
        if (node, position) not in self.memo:
            self.memo[node, position] = self._read(node, position)
        return self.memo[node, position]

    def _read(self, node: Node, position: Position) -> Lane:
        raise NotImplementedError

    def compute(self, node: Node, position: Position) -> Lane:
        """An element of a value that is not held anywhere."""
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

    def emit(self, *lines: str) -> list[str]:
        """Returns the list of lines, which may be added to later."""
        if len(self._blocks) > MAX_STATEMENTS:
            raise TooLong
        self._blocks.append((self._depth, list(lines)))
        return self._blocks[-1][1]

    @contextmanager
    def block(self, header: str) -> Iterator[list[str]]:
        """Gives the lines of the header, which may be changed later."""
        lines = self.emit(header)
        start, self._depth, self.memo = len(self._blocks), self._depth + 1, self.memo.new_child()
        yield lines
        if not any(inner for _, inner in self._blocks[start:]):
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
        return self._sum(self._product(coordinate, self.size(scale)), self.size(offset))

    def flatten(self, position: Position, shape: Shape) -> Coordinate:
        layout = _layout(position, shape)
        known = next((n for n in range(len(layout), 0, -1) if layout[:n] in self.memo), 0)
        flat: Coordinate = self.memo[layout[:known]] if known else 0
        for coordinate, size in layout[known:]:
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
