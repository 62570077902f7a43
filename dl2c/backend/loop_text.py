"""Writes a stage as loops over the elements of one sample, for a CPU.

The runtime puts a block of samples in the lanes of each vector, so every loop is vectorised,
however short. A value gets a loop nest and a buffer of its own if it is a reduction, or if it
would otherwise be computed more than once. All else is computed where it is read.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from dl2c.backend.function import Section
from dl2c.backend.inlining import inlined, without_unused
from dl2c.backend.lanes import Statements, masks_of, text_of
from dl2c.backend.names import Namer
from dl2c.ir import ops, sizes
from dl2c.ir.lanes import Coordinate, Lane, Position
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape
from dl2c.ir.types import INT, REAL, WIDE, DType

_SHORT_SUM = 32  # longer ones are added up in float64
_FROM_DATA = frozenset({"data"})  # as a mask, it has the index kept within its buffer
_CHEAP = (ops.add, ops.sub, ops.mul, ops.neg, ops.abs_, ops.where, ops.cast, ops.relu)
_CHEAP_FLAGS = (*ops.COMPARISONS.values(), ops.both, ops.either, ops.invert)


class LoopWriter(Statements):
    def __init__(
        self, namer: Namer, given: Mapping[Node, str], size_names: Mapping[str, str]
    ) -> None:
        super().__init__(namer, size_names)
        self._given, self._buffers = given, dict(given)
        self._variables: dict[Node, Lane] = {}  # values of one element
        self._declared: dict[str, str] = {}

    def statements(
        self, sections: Sequence[Section], results: Mapping[str, Node], flags: Sequence[str]
    ) -> list[str]:
        nodes = [node for section in sections for node in section.nodes]
        for node in nodes:
            if node in self._given:
                self._declare(self._given[node], "input" if node.batched else "shared", node)
        for name, node in results.items():
            self._declare(name, "output", node)
        kept = _worth_keeping(nodes, list(results.values()))
        with self.block("for _ in tl.blocks():"):
            for section, own in self.sections(sections, results, flags):
                targets = {node: name for name, node in own}
                for node in section.nodes:
                    if node in kept and node not in self._buffers and 0 not in node.shape:
                        self._realise(node, targets.get(node))
                for name, node in own:
                    if self._buffers.get(node) != name:
                        self._fill(name, node)
        declarations = [f"{name} = {text}" for name, text in self._declared.items()]
        return self.preamble() + declarations + inlined(without_unused(self.body()))

    def literal(self, value: float, dtype: DType) -> Lane:
        return Lane(f"tl.constant({self.number(value, dtype)}, {ops.TRITON_DTYPES[dtype]})")

    def operands(self, node: Node, position: Position) -> list[Lane]:
        """A constant is a plain number if the operand beside it gives its dtype."""
        lanes, typed = super().operands(node, position), node.args[node.op is ops.where :]
        for index in node.op.inline if any(x.op is not ops.const for x in typed) else ():
            value = ops.value_of(node.args[index])
            if value is not None and value.ndim == 0 and value == value:
                lanes[index] = Lane(self.number(value.item(), node.args[index].dtype))
        return lanes

    def tile(self, coordinate: Coordinate) -> Lane:
        return coordinate if isinstance(coordinate, Lane) else self.literal(coordinate, INT)

    def _read(self, node: Node, position: Position) -> Lane:
        if node in self._variables:
            return self._variables[node]
        if node in self._buffers and 0 not in node.shape:
            name = self._buffers[node]
            value = self.let(self._element(name, self.flatten(position, node.shape)))
        else:
            value = (
                self._reduce(node, position) if node.op.combine else self.compute(node, position)
            )
        return Lane(value.text, value.masks | _FROM_DATA) if node.dtype is INT else value

    def _element(self, buffer: str, flat: Coordinate) -> str:
        index = f"{buffer}.within({text_of(flat)})" if masks_of(flat) else text_of(flat)
        return f"{buffer}[{index}]"

    def _declare(self, name: str, kind: str, node: Node) -> None:
        shown = [ops.TRITON_DTYPES[node.dtype], text_of(self.size(sizes.count(node.shape)))]
        arguments = [*shown, str(node.batched)] if kind == "buffer" else [name, *shown]
        self._declared[name] = f"tl.{kind}({', '.join(arguments)})"

    def _over(self, shape: Shape, write: Callable[[Position], object]) -> None:
        """One loop if nothing needs the coordinates on their own, and else one for each axis."""
        if len([size for size in shape if size != 1]) > 1:
            start = len(self._blocks)
            with self._loop(sizes.count(shape)) as flat:
                position = self.unflatten(flat, shape)
                write(position)
            used = re.findall(r"\w+", " ".join(without_unused(self.body(start))))
            if {text_of(x) for x in position if x not in (0, flat)}.isdisjoint(used):
                return
            del self._blocks[start:]
        with ExitStack() as loops:
            write(
                tuple(0 if size == 1 else loops.enter_context(self._loop(size)) for size in shape)
            )

    @contextmanager
    def _loop(self, count: sizes.Size) -> Iterator[Lane]:
        index = self.namer.numbered("i")
        with self.block(f"for {index} in tl.range({text_of(self.size(count))}):"):
            yield Lane(index)

    def _realise(self, node: Node, target: str | None) -> None:
        if sizes.count(node.shape) == 1 and node.op is not ops.scatter_add:
            self._variables[node] = self.read(node, (0,) * node.rank)
            return
        name = target or (self.namer.fresh(node.name) if node.name else self.namer.numbered("kept"))
        if not target:
            self._declare(name, "buffer", node)
        if node.op is ops.scatter_add:
            self._scatter(name, node)
        elif node.op is ops.concat:
            self._concatenate(name, node)
        else:
            self._fill(name, node)
        self._buffers[node] = name

    def _fill(self, buffer: str, node: Node) -> None:
        def store(position: Position) -> None:
            value = self.read(node, position)
            self.emit(f"{self._element(buffer, self.flatten(position, node.shape))} = {value.text}")

        self._over(node.shape, store)

    def _reduce(self, node: Node, position: Position) -> Lane:
        (x,), axes, combine = node.args, node["axes"], node.op.combine
        assert combine
        shape = tuple(x.shape[axis] for axis in axes)
        is_long_sum = node.op is ops.sum_ and not sizes.at_most(sizes.count(shape), _SHORT_SUM)
        widens = is_long_sum and node.dtype is REAL
        total, start = (
            self.namer.numbered("total"),
            self.literal(combine.neutral, WIDE if widens else node.dtype),
        )
        self.emit(f"{total} = tl.total({start.text}, {node.batched})")

        def add(inner: Position) -> None:
            kept, reduced = iter(position), iter(inner)
            value = self.read(x, tuple(next(reduced if a in axes else kept) for a in range(x.rank)))
            part = value.text + ".to(tl.float64)" * widens
            self.emit(f"{total}[0] = {combine.pair.format(f'{total}[0]', part)}")

        self._over(shape, add)
        return self.let(f"{total}[0]" + ".to(REAL)" * widens, hint=node.name)

    def _concatenate(self, buffer: str, node: Node) -> None:
        def store(part: Node, start: sizes.Size, position: Position) -> None:
            place = ops.put(position, node["axis"], self.affine(position[node["axis"]], 1, start))
            element = self._element(buffer, self.flatten(place, node.shape))
            self.emit(f"{element} = {self.read(part, position).text}")

        for part, start in zip(node.args, ops.concat_starts(node), strict=True):
            self._over(part.shape, partial(store, part, start))

    def _scatter(self, buffer: str, node: Node) -> None:
        (values, index), axis = node.args, node["axis"]
        with self._loop(sizes.count(node.shape)) as flat:
            self.emit(f"{self._element(buffer, flat)} = {self.literal(0, node.dtype).text}")

        def add(position: Position) -> None:
            place = ops.put(position, axis, self.read(index, (position[axis],)))
            element = self._element(buffer, self.flatten(place, node.shape))
            self.emit(f"{element} += {self.read(values, position).text}")

        self._over(values.shape, add)


def _worth_keeping(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """Found from the results down, since a value is computed in each nest that reads it."""
    depth: dict[Node, int] = {}  # of the cheap ops that recomputing it takes
    for node in nodes:
        own = [
            depth.get(x, 0) for x in node.args if sizes.count(x.shape) == sizes.count(node.shape)
        ]
        cost = 1 if node.op in _CHEAP or node.op in _CHEAP_FLAGS else 9 * bool(node.op.triton)
        depth[node] = 0 if node.op.combine or ops.is_given(node) else cost + sum(own)

    kept = set()
    readers: defaultdict[Node, set[tuple[Node, sizes.Size]]] = defaultdict(set)
    for node in results:
        readers[node].add((node, sizes.count(node.shape)))
    for node in reversed(nodes):
        count, nests = sizes.count(node.shape), readers[node]
        is_spread = any(not sizes.at_most(iterations, count) for _, iterations in nests)
        is_repeated = is_spread or (len(nests) > 1 and depth[node] > 2) or count == 1
        if node.op.combine or node.op is ops.scatter_add:
            kept.add(node)
            nests = {(node, sizes.count(node.args[0].shape))}
        elif node.op is ops.concat or (is_repeated and (node.op.triton or node.op is ops.pad)):
            kept.add(node)
            nests = {(node, count)}
        for arg in node.args:
            readers[arg] |= {(arg, sizes.count(arg.shape))} if node.op is ops.concat else nests
    return kept
