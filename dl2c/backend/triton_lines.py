"""Collects the lines of a Triton kernel, and remembers the values that each block has named."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dl2c.backend.elements import Elements, masks_of, text_of
from dl2c.backend.names import Namer
from dl2c.ir.lanes import Coordinate, Lane, Position
from dl2c.ir.sizes import Shape, Size


class TritonLines(Elements):
    def __init__(self, namer: Namer, size_names: Mapping[str, str]) -> None:
        super().__init__(namer, size_names)
        self._preamble: dict[str, str] = {}
        self._blocks: list[tuple[int, list[str]]] = []
        self._depth = 0
        self.memo: ChainMap[Any, Any] = ChainMap()

    def lines(self) -> list[str]:
        preamble = [f"{name} = {text}" for text, name in self._preamble.items()]
        return preamble + ["    " * depth + line for depth, own in self._blocks for line in own]

    def emit(self, *lines: str) -> list[str]:
        """Adds the lines, and returns them as a list to which the caller may append later."""
        self.count_statement()
        self._blocks.append((self._depth, list(lines)))
        return self._blocks[-1][1]

    @contextmanager
    def block(self, header: str) -> Iterator[list[str]]:
        """Opens an indented block, and yields its header as a list that may be changed later."""
        lines = self.emit(header)
        start, self._depth, self.memo = len(self._blocks), self._depth + 1, self.memo.new_child()
        yield lines
        if not any(inner for _, inner in self._blocks[start:]):
            self.emit("pass")
        self._depth, self.memo = self._depth - 1, self.memo.parents

    def hoisted(self, text: str, hint: str) -> str:
        if text not in self._preamble:
            self._preamble[text] = self.namer.numbered(hint)
        return self._preamble[text]

    def let(self, template: str, *operands: Coordinate, hint: str | None = None) -> Lane:
        text = template.format(*map(text_of, operands))
        if text not in self.memo:
            self.memo[text] = self.namer.fresh(hint) if hint else self.namer.numbered("v")
            self.emit(f"{self.memo[text]} = {text}")
        return Lane(self.memo[text], masks_of(*operands))

    def flatten(self, position: Position, shape: Shape) -> Coordinate:
        layout = _layout(position, shape)
        known = next((n for n in range(len(layout), 0, -1) if layout[:n] in self.memo), 0)
        flat: Coordinate = self.memo[layout[:known]] if known else 0
        for coordinate, size in layout[known:]:
            flat = self.affine_sum(flat, self.size(size), coordinate)
        return flat

    def unflatten(self, flat: Coordinate, shape: Shape) -> Position:
        position = self.divided(flat, shape)
        self.memo[_layout(position, shape)] = flat
        return position


def _layout(position: Position, shape: Shape) -> tuple[tuple[Coordinate, Size], ...]:
    return tuple(pair for pair in zip(position, shape, strict=True) if pair[1] != 1)
