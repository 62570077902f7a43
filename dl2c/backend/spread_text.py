"""Writes a stage as a Triton kernel for large samples, which spreads each over many programs.

Programs cannot wait for each other, so the kernel is launched once for each *phase*. A loop nest
runs in the first phase after those that store what it reads, and its tiles are dealt out among the
programs of the sample. A long reduction with few results takes two phases: parts, then their total.
The order of a sum never depends on the number of programs.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from dl2c.backend.elements import text_of
from dl2c.backend.function import Section
from dl2c.backend.names import Namer
from dl2c.backend.triton_text import TILE, KernelWriter, Realised, tile_width
from dl2c.ir import ops, sizes
from dl2c.ir.lanes import Coordinate, Lane
from dl2c.ir.node import Node
from dl2c.ir.sizes import Size

NAMES = {"phase", "program", "programs"}
LARGE = 2**14  # elements of one sample, above which a stage also gets this kernel
_MOST_PARTS = 256  # of one reduction, times its tiles of results
_LEAST_TRIPS = 4  # for each part
_WARP = 32  # neighbouring elements that one load takes


class SpreadWriter(KernelWriter):
    """Writes a kernel in which many programs share one sample."""

    def __init__(
        self, namer: Namer, given: Mapping[Node, str], size_names: Mapping[str, str]
    ) -> None:
        super().__init__(namer, given, size_names)
        self._phase = 0  # of the nest that is being written, or was written last
        self._stored_in: dict[Node, int] = {}
        self._needs: dict[str, int] = {}  # phases, for each result
        self.phases: list[int] = []  # how many the outputs need, then each gradient

    def constants(self, names: list[str]) -> list[str]:
        batch, *rest = super().constants(names)
        return [batch, "phase", *rest]

    def statements(
        self, sections: Sequence[Section], results: Mapping[str, Node], flags: Sequence[str]
    ) -> list[str]:
        lines = super().statements(sections, results, flags)
        needs = [self._needs[name] for name in results]
        outputs = len(needs) - len(flags)
        self.phases = [max(needs[:outputs]), *needs[outputs:]]
        return ["program, programs = tl.program_id(1), tl.num_programs(1)", *lines]

    def _fill(self, pointer: str, node: Node) -> None:
        super()._fill(pointer, node)
        self._needs[pointer] = self._phase + 1

    def _recall(self, node: Node, flat: Coordinate) -> Lane:
        self._phase = max(self._phase, self._stored_in[node] + 1)
        return super()._recall(node, flat)

    def _barrier(self) -> None:
        """Writes nothing, since the end of a launch is the barrier."""

    @contextmanager
    def _dealt(self, items: Size, width: int, waits: bool = False) -> Iterator[str]:
        """Opens a loop over the items that fall to this program, guarded by its phase."""
        self._phase = self._phase + 1 if waits else 0
        item, stop = self.namer.numbered("item"), text_of(self.size(items))
        first, step = (
            f"{name} * {width}" if width > 1 else name for name in ("program", "programs")
        )
        loop = f"for {item} in tl.range({first}, {stop}, {step}):"
        with self.block("") as header, self.block(loop), self._counted(items, width):
            yield item
        header[:] = [f"if phase == {self._phase}:"]

    @contextmanager
    def _nest(
        self, count: Size, width: int | None = None, waits: bool = False
    ) -> Iterator[Coordinate]:
        width = width or (tile_width(count, TILE) if sizes.is_static(count) else TILE)
        with self._dealt(count, width, waits) as start:
            yield 0 if count == 1 else self._lanes_from(start, count, width, 1)

    def _realise(self, node: Node) -> None:
        if 0 in node.shape:
            return
        if node.op is ops.scatter_add:
            address = self._scatter(node)
        elif node.op.combine:
            address = self._reduction(node)
        else:
            address = self._allocate(node)
            with self._nest(sizes.count(node.shape)) as flat:
                value = self.read(node, self.unflatten(flat, node.shape))
                self.emit(self._store(address, flat, value))
        self._realised[node], self._stored_in[node] = Realised(address=address), self._phase

    def _reduction(self, node: Node) -> str:
        """Writes a reduction, in two phases if it is long, and returns its address."""
        (x,), kept = node.args, sizes.count(node.shape)
        reduced = sizes.count(x.shape[axis] for axis in node["axes"])
        innermost = max((axis for axis, size in enumerate(x.shape) if size != 1), default=0)
        # Neighbouring lanes should read neighbouring elements.
        least = 1 if innermost in node["axes"] else _WARP
        outer = tile_width(kept, max(least, TILE // tile_width(reduced, TILE)))
        width = tile_width(reduced, TILE // outer)
        tiles = -(-kept // outer) if sizes.is_static(kept) else _MOST_PARTS
        parts = _MOST_PARTS // tiles
        if sizes.is_static(reduced):
            parts = min(parts, reduced // (width * _LEAST_TRIPS))
        if parts <= 1:
            address = self._allocate(node)
            with self._nest(kept, outer) as flat:
                value = self._reduce(node, self.unflatten(flat, node.shape), outer, width)
                self.emit(self._store(address, flat, value))
            return address

        partial = ops.local(key="#parts", type=node.type._replace(shape=(parts, *node.shape)))
        address = self._allocate(partial)
        with self._dealt(parts * tiles, 1) as item:
            part, start = self.let(f"{item} // {tiles}").text, f"{item} % {tiles} * {outer}"
            flat = 0 if kept == 1 else self._lanes_from(start, kept, outer, 1)
            position = self.unflatten(flat, node.shape)
            value = self._reduce(node, position, outer, width, (part, parts))
            self.emit(self._store(f"{address} + {part} * {kept}", flat, value))
        self._realised[partial], self._stored_in[partial] = Realised(address=address), self._phase
        return self._reduction(node.op(partial, axes=(0,)))
