"""Writes a stage as one Triton kernel, in which each program takes a few whole samples.

Elementwise ops and data movement are computed where they are read. Reductions and scatters are
*realised*: each gets its own loop nest. A realised value stays in registers if it fits one tile
and is read in the order it was written; otherwise it goes through scratch memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from dl2c.backend.elements import masks_of, text_of
from dl2c.backend.function import Section, with_stores
from dl2c.backend.names import Namer
from dl2c.backend.triton_lines import TritonLines
from dl2c.ir import graph, ops, sizes
from dl2c.ir.lanes import Coordinate, Lane, Position
from dl2c.ir.node import Node, Op
from dl2c.ir.sizes import Size
from dl2c.ir.types import BOOL, INT, REAL, DType
from dl2c.recursion import recursive

TILE = 1024  # elements of one sample that a program holds at once
_ASSUMED_LENGTH = 128  # of an axis whose size changes between calls
_LIVE = "live"
NAMES = {"row", _LIVE, "batch", "REAL", "ROWS", "tl", "tm", *(f"scratch_{d}" for d in DType)}
Loop = tuple[Size, int]  # its elements, and how many of them one trip takes


def is_native(op: Op) -> bool:
    """Whether a kernel can compute the op without expanding it."""
    return bool(op.triton or op.read or op.combine) or op in (
        ops.scatter_add,
        ops.const,
        *ops.BINDINGS,
    )


@dataclass
class Realised:
    """Where a value that has been computed is kept: in a register, in memory, or in both."""

    register: Lane | None = None
    flat: Coordinate = 0  # which element each lane of the register holds
    spill: list[str] = field(default_factory=list)  # where a store can still be added
    address: str | None = None


class KernelWriter(TritonLines):
    """Writes one Triton kernel.

    Every value is a tile of three axes: samples, kept elements and reduced elements.
    """

    def __init__(
        self, namer: Namer, given: Mapping[Node, str], size_names: Mapping[str, str]
    ) -> None:
        super().__init__(namer, size_names)
        self._given = given
        self._realised: dict[Node, Realised] = {}
        self.scratch: dict[DType, Size] = {}  # elements that the caller provides for each sample
        self.width = 1  # of the largest tile, for one sample
        self._open: tuple[Loop, ...] = ()
        self.nests: list[tuple[Loop, ...]] = []  # each innermost loop, after those that it lies in

    def constants(self, names: list[str]) -> list[str]:
        """Returns the kernel's last parameters, given those for which it is specialised."""
        return ["batch", *(f"{name}: tl.constexpr" for name in (*names, "ROWS"))]

    def statements(
        self, sections: Sequence[Section], results: Mapping[str, Node], flags: Sequence[str]
    ) -> list[str]:
        nodes = [node for section in sections for node in section.nodes]
        realise = _worth_keeping(nodes)
        for section, condition, own in with_stores(sections, results, flags):
            with self.block(f"if {condition}:") if condition else nullcontext():
                for node in section.nodes:
                    if node.op.combine or node.op is ops.scatter_add or node in realise:
                        self._realise(node)
                for pointer, node in own:
                    self._fill(pointer, node)
        return [
            "row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]",
            f"{_LIVE} = row < batch",
            *self.lines(),
        ]

    def literal(self, value: float, dtype: DType) -> Lane:
        held = ops.TRITON_DTYPES[INT if dtype is BOOL else dtype]
        full = f"tl.full((1, 1, 1), {self.number(value, dtype)}, {held})"
        return Lane(self.hoisted(full + " != 0" * (dtype is BOOL), "c"))

    def tile(self, coordinate: Coordinate) -> Lane:
        if isinstance(coordinate, Lane):
            # A size is a scalar, and Triton's interpreter mistypes comparisons of scalars.
            return (
                coordinate if coordinate.masks else self.let("{0} + {1}", coordinate, self.tile(0))
            )
        return Lane(self.hoisted(f"tl.full((1, 1, 1), {coordinate}, tl.int32)", "c"))

    @recursive
    def read(self, node: Node, position: Position) -> Lane:
        if (node, position) not in self.memo:
            self.memo[node, position] = self._read(node, position)
        return self.memo[node, position]

    def _read(self, node: Node, position: Position) -> Lane:
        if node in self._given and 0 not in node.shape:
            name = self._given[node]
            start = self._row(name, node) if node.batched else name
            return self._load(node, start, self.flatten(position, node.shape), node.batched)
        if node in self._realised:
            return self._recall(node, self.flatten(position, node.shape))
        return self.compute(node, position)

    # Memory

    def _row(self, pointer: str, node: Node) -> str:
        count = text_of(self.size(sizes.count(node.shape)))
        return f"{pointer} + row" + (f" * {count}" if count != "1" else "")

    def _load(self, node: Node, start: str, flat: Coordinate, by_row: bool) -> Lane:
        flat = flat if by_row else self.tile(flat)
        masks = masks_of(flat) | ({_LIVE} if by_row else set())
        address = start if flat == 0 else f"{start} + {text_of(flat)}"
        if masks and isinstance(flat, Lane):
            # A mask may be wider than the index that it protects.
            address = f"tm.widen({address}, {_all(masks)})" if len(masks) > 1 + by_row else address
        load = f"tl.load({address}, {_all(masks)}, 0)" if masks else f"tl.load({address})"
        convert = {BOOL: " != 0", REAL: ".to(REAL)"}.get(node.dtype, "")
        return Lane(self.let(load + convert).text, masks)

    def _store(self, start: str, flat: Coordinate, value: Lane) -> str:
        address = start if flat == 0 else f"{start} + {text_of(flat)}"
        return f"tl.store({address}, {value.text}, {_all(masks_of(flat) | {_LIVE})})"

    def _fill(self, pointer: str, node: Node) -> None:
        with self._nest(sizes.count(node.shape)) as flat:
            value = self.read(node, self.unflatten(flat, node.shape))
            self.emit(self._store(self._row(pointer, node), flat, value))

    def _barrier(self) -> None:
        self.emit("tl.debug_barrier()")

    def _allocate(self, node: Node) -> str:
        offset = self.scratch.get(node.dtype, 0)
        self.scratch[node.dtype] = sizes.normal(offset + sizes.count(node.shape))
        start = f"scratch_{node.dtype}"
        if offset != 0:
            start += f" + batch.to(tl.int64) * {text_of(self.size(offset))}"
        return self.hoisted(self._row(start, node), "kept")

    def _recall(self, node: Node, flat: Coordinate) -> Lane:
        """Reads a realised value, and spills it to memory if its register has another order."""
        kept = self._realised[node]
        if kept.register and text_of(flat) == text_of(kept.flat):
            return kept.register
        if kept.address is None:
            assert kept.register
            kept.address = self._allocate(node)
            kept.spill += [
                self._store(kept.address, kept.flat, kept.register),
                "tl.debug_barrier()",
            ]
        return self._load(node, kept.address, flat, by_row=True)

    # Loop nests

    def _nest(
        self, count: Size, width: int | None = None, waits: bool = False
    ) -> AbstractContextManager[Coordinate]:
        """Opens an outermost loop. If it `waits`, earlier stores reach memory before it starts."""
        if waits:
            self._barrier()
        return self._over(count, width or tile_width(count, TILE), 1)

    @contextmanager
    def _over(
        self, count: Size, width: int, axis: int, share: tuple[str, int] | None = None
    ) -> Iterator[Coordinate]:
        """Runs the block for each of `count` elements, laid along tile axis `axis`.

        With `share`, which is a part's number and the count of parts, it takes that part's tiles.
        """
        if count == 1:
            yield 0
            return
        length = text_of(self.size(count))
        if axis == 1 and sizes.is_static(count) and count <= width:
            lanes = self._lanes(width, axis)
            yield Lane(lanes, frozenset({self.hoisted(f"{lanes} < {length}", "in")}))
            return
        start = self.namer.numbered("start")
        first, step = (f"{share[0]} * {width}", share[1] * width) if share else ("0", width)
        loop = f"for {start} in tl.range({first}, {length}, {step}):"
        with self.block(loop), self._counted(count, step):
            yield self._lanes_from(start, count, width, axis)

    @contextmanager
    def _counted(self, count: Size, step: int) -> Iterator[None]:
        """Records the loop in `nests`, from which the runtime estimates the kernel's cost."""
        around, self._open = self._open, (*self._open, (count, step))
        written = len(self.nests)
        yield
        self.nests += [self._open] * (written == len(self.nests))
        self._open = around

    def _lanes(self, width: int, axis: int) -> str:
        self.width = max(self.width, width)
        steps = f"tl.arange(0, {width})[None, {':, None' if axis == 1 else 'None, :'}]"
        return self.hoisted(steps, "xr"[axis - 1])

    def _lanes_from(self, start: str, count: Size, width: int, axis: int) -> Lane:
        index = self.let(f"{start} + {self._lanes(width, axis)}")
        inside = self.let(f"{index.text} < {text_of(self.size(count))}")
        return Lane(index.text, frozenset({inside.text}))

    def _realise(self, node: Node) -> None:
        if 0 in node.shape:
            return
        if node.op is ops.scatter_add:
            self._realised[node] = Realised(address=self._scatter(node))
            return
        count = sizes.count(node.shape)
        fits = sizes.is_static(count) and count <= TILE
        width = tile_width(count, TILE if fits or not node.op.combine else 64)
        kept = Realised(address=None if fits else self._allocate(node))
        with self._nest(count, width) as flat:
            position = self.unflatten(flat, node.shape)
            value = (
                self._reduce(node, position, width, max(4, TILE // width))
                if node.op.combine
                else self.read(node, position)
            )
            if kept.address:
                self.emit(self._store(kept.address, flat, value))
        if fits:
            kept.register, kept.flat, kept.spill = value, flat, self.emit()
        else:
            self._barrier()
        self._realised[node] = kept

    def _reduce(
        self,
        node: Node,
        position: Position,
        outer: int,
        widest: int,
        share: tuple[str, int] | None = None,
    ) -> Lane:
        (x,), axes, combine = node.args, node["axes"], node.op.combine
        assert combine
        shape = tuple(x.shape[axis] for axis in axes)
        count = sizes.count(shape)
        neutral = self.literal(combine.neutral, node.dtype)
        axis = 1 if sizes.count(node.shape) == 1 else 2
        width = tile_width(count, widest)
        self.width = max(self.width, outer * width)

        total = None
        if axis == 2 or not (sizes.is_static(count) and count <= width):
            total = self.namer.numbered("total")
            tile = (width, 1) if axis == 1 else (outer, width)
            self.emit(f"{total} = tl.broadcast_to({neutral.text}, (ROWS, {tile[0]}, {tile[1]}))")
        with self._over(count, width, axis, share) as flat:
            kept, reduced = iter(position), iter(self.unflatten(flat, shape))
            value = self.read(x, tuple(next(reduced if a in axes else kept) for a in range(x.rank)))
            part = self.let(f"tl.where({_all(masks_of(flat))}, {{0}}, {{1}})", value, neutral)
            if total:
                self.emit(f"{total} = {combine.pair.format(total, part.text)}")
        result = self.let(combine.tile.format(total or part.text, axis), hint=node.name)
        return Lane(result.text, masks_of(*position) | {_LIVE})

    def _scatter(self, node: Node) -> str:
        (values, index), axis, address = node.args, node["axis"], self._allocate(node)
        with self._nest(sizes.count(node.shape)) as flat:
            self.emit(self._store(address, flat, self.literal(0, node.dtype)))
        with self._nest(sizes.count(values.shape), waits=True) as flat:
            position = self.unflatten(flat, values.shape)
            place = self.let("{0}.to(tl.int32)", self.read(index, (position[axis],)))
            target = self.flatten(ops.put(position, axis, place), node.shape)
            mask = _all(masks_of(flat) | {_LIVE})
            pointer = f"tm.widen({address} + {text_of(target)}, {mask})"
            # The interpreter's atomics misread a value that is only broadcast to the tile.
            value = self.let(f"tl.where({mask}, {{0}}, 0.0)", self.read(values, position))
            self.emit(f'tl.atomic_add({pointer}, {value.text}, {mask}, sem="relaxed")')
        self._barrier()
        return address


def _all(masks: frozenset[str]) -> str:
    return " & ".join(sorted(masks))


def tile_width(count: Size, most: int) -> int:
    """Returns the least power of two that holds `count` elements, but at most `most`."""
    length = count if sizes.is_static(count) else _ASSUMED_LENGTH * 2
    return min(most, 1 << max(0, length - 1).bit_length())


def _worth_keeping(nodes: Sequence[Node]) -> set[Node]:
    """Returns elementwise values that a gather would otherwise compute several times over."""
    kept = set()
    for node in nodes:
        if node.op is ops.take:
            source = graph.walk([node.args[0]], lambda x: x.op not in ops.VIEWS)[0]
            count = sizes.count(source.shape)
            if (
                source.op.triton
                and count != 1
                and sizes.at_most(2 * count, sizes.count(node.shape))
            ):
                kept.add(source)
    return kept
