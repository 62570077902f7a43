"""Writes a stage as loops over the elements of one sample, for a CPU.

The runtime puts a block of samples in the lanes of each vector, so every loop is vectorised,
however short. `schedule.py` says which values get buffers. All else is computed where it is read.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from dl2c.backend import loop_ir, row_loops, schedule
from dl2c.backend.elements import masks_of, text_of
from dl2c.backend.function import Section, with_stores
from dl2c.backend.loop_ir import ELEMENT, SET_ELEMENT, Block, Let
from dl2c.backend.names import Namer
from dl2c.backend.scopes import ScopedElements, in_simd_terms
from dl2c.ir import ops, sizes
from dl2c.ir.lanes import Coordinate, Lane, Position
from dl2c.ir.node import Node
from dl2c.ir.sizes import Size
from dl2c.ir.types import INT, REAL, WIDE, DType
from dl2c.recursion import recursive

_SHORT_SUM = 32  # longer ones are added up in float64
_FROM_DATA = frozenset({"data"})  # marks an index that must be clamped to its buffer


class LoopWriter(ScopedElements):
    """Writes the statements of one loop kernel."""

    most_statements = 16_000  # LLVM builds them far faster than Triton would

    def __init__(
        self, namer: Namer, given: Mapping[Node, str], size_names: Mapping[str, str]
    ) -> None:
        super().__init__(namer, size_names)
        self._given, self._buffers = given, dict(given)
        self._variables: dict[Node, Lane] = {}  # values of one element
        self._lengths: dict[str, Size] = {}  # of each buffer that has a lane for each sample
        self._kinds: dict[str, tuple[DType, Size]] = {}  # of each temporary buffer
        self._row_declarations: dict[str, str] = {}  # of each buffer, should its loops be turned
        self.may_turn_loops, self.has_turned_loops = True, False
        self.memory: Size = 0  # the elements that one sample needs in those buffers

    def statements(
        self, sections: Sequence[Section], results: Mapping[str, Node], flags: Sequence[str]
    ) -> list[str]:
        """Returns the kernel's lines, which store each result through its name.

        The last results are gradients, one for each flag.
        """
        nodes = [node for section in sections for node in section.nodes]
        for node in nodes:
            if node in self._given:
                self._declare(self._given[node], "input" if node.batched else "shared", node)
        for name, node in results.items():
            self._declare(name, "output", node)
        kept = schedule.worth_keeping(nodes, list(results.values()))
        kept |= {node for node in results.values() if node.op.triton}
        kept = {node for node in kept if 0 not in node.shape}

        self._compute([node for node in nodes if not node.batched], kept, {})
        with self.section(blocks := Block("simd.blocks()", index="_")):
            for section, condition, own in with_stores(sections, results, flags):
                with self.section(Block(f"if {condition}")) if condition else nullcontext():
                    targets = {node: name for name, node in own}
                    self._compute([x for x in section.nodes if x.batched], kept, targets)
                    for name, node in own:
                        if self._buffers.get(node) != name and 0 not in node.shape:
                            with self.loops(node.shape) as position:
                                self._put(name, node, position, self.read(node, position))

        live = set(results)
        body = loop_ir.without_dead_code(self.body, live)
        declarations = loop_ir.without_dead_code(self.declarations.body, live)
        loop_ir.merge_loops(body)
        in_rows = self._turned(blocks, declarations) if self.may_turn_loops else set()
        taken = loop_ir.reusable(body, {x: (own, x in in_rows) for x, own in self._kinds.items()})
        declarations = [x for x in declarations if not (isinstance(x, Let) and x.name in taken)]
        declarations += [Let(name, owner, is_named=True) for name, owner in taken.items()]
        live -= taken.keys() | (in_rows - self._kinds.keys())
        self.memory = sizes.normal(sum(n for name, n in self._lengths.items() if name in live))
        return [*loop_ir.lines(declarations), "simd.allocate()", *loop_ir.lines(body)]

    def _turned(self, blocks: Block, declarations: Sequence[loop_ir.Statement]) -> set[str]:
        """Turns the loops that can go along rows, and declares their buffers for that."""
        lengths = self._lengths
        long = {x for x, n in lengths.items() if sizes.estimate(n) >= row_loops.FEWEST_ELEMENTS}
        in_rows = row_loops.turn_loops(blocks.body, lengths, long, self.namer)
        for let in declarations:
            if isinstance(let, Let) and let.name in in_rows:
                let.template = self._row_declarations[let.name]
        self.has_turned_loops = bool(in_rows)
        return in_rows

    def literal(self, value: float, dtype: DType) -> Lane:
        text = f"simd.constant({self.number(value, dtype)}, {ops.TRITON_DTYPES[dtype]})"
        return Lane(in_simd_terms(text))

    def operands(self, node: Node, position: Position) -> list[Lane]:
        """Returns the operands, with a constant as a plain number if another gives the dtype."""
        lanes, typed = super().operands(node, position), node.args[node.op is ops.where :]
        for index in node.op.inline if any(x.op is not ops.const for x in typed) else ():
            value = ops.value_of(node.args[index])
            if value is not None and value.ndim == 0 and value == value:
                lanes[index] = Lane(
                    in_simd_terms(self.number(value.item(), node.args[index].dtype))
                )
        return lanes

    def tile(self, coordinate: Coordinate) -> Lane:
        return coordinate if isinstance(coordinate, Lane) else self.literal(coordinate, INT)

    @recursive
    def read(self, node: Node, position: Position) -> Lane:
        if lane := self._variables.get(node) or self.recall((node, position)):
            return lane
        if node in self._buffers and 0 not in node.shape:
            name = self._buffers[node]
            lane = self.let(ELEMENT, Lane(name), self._place(name, node, position))
        elif schedule.is_lazy(node) and 0 not in node.shape:
            lane = self._lazily(node, position)
        else:
            lane = self.compute(node, position)
        return self.remember((node, position), _marked(node, lane))

    def _lazily(self, node: Node, position: Position) -> Lane:
        """Computes the first branch of a `where` only if some sample of the block takes it."""
        flag, other = (ops.read_broadcast(self, node.args[i], position) for i in (0, 2))
        chosen = self.variable("chosen", f"simd.total({{0}}, {node.batched})", other)
        with self.section(Block("simd.if_any({0})", (flag.text,), "_")):
            first = ops.read_broadcast(self, node.args[1], position)
            self.store("{0}[0] = simd.where({1}, {2}, {0}[0])", chosen, flag, first)
        return self.variable("v", "{0}[0]", chosen)

    def _place(self, buffer: str, node: Node, position: Position) -> Coordinate:
        flat = self.flatten(position, node.shape)
        return self.let("{0}.within({1})", Lane(buffer), flat) if masks_of(flat) else flat

    def _put(self, buffer: str, node: Node, position: Position, value: Lane) -> None:
        self.store(SET_ELEMENT, Lane(buffer), self._place(buffer, node, position), value)

    def _declare(self, name: str, kind: str, node: Node) -> None:
        dtype, count = in_simd_terms(ops.TRITON_DTYPES[node.dtype]), sizes.count(node.shape)
        arguments = (
            f"{dtype}, {{0}}, {node.batched}" if kind == "buffer" else f"{name}, {dtype}, {{0}}"
        )
        let = Let(name, f"simd.{kind}({arguments})", (text_of(self.size(count)),), is_named=True)
        self.declarations.body.append(let)
        self._lengths[name] = count if node.batched else 0
        in_rows = "buffer_rows(" if kind == "buffer" else f"tensor_rows({name}, "
        self._row_declarations[name] = f"simd.{in_rows}{dtype}, {{0}})"

    def _compute(self, nodes: Sequence[Node], kept: set[Node], targets: Mapping[Node, str]) -> None:
        for nest in schedule.nests(nodes, kept):
            buffers = {
                node: targets.get(node) or self._new_buffer(node)
                for node in nest.members
                if sizes.count(node.shape) != 1 or node.op in (ops.scatter_add, ops.concat)
            }
            if (first := nest.members[0]).op is ops.concat:
                self._concatenate(buffers[first], first)
            else:
                self._write_nest(nest, buffers)
            self._buffers |= buffers

    def _new_buffer(self, node: Node) -> str:
        name = (
            self.namer.fresh(node.name)
            if node.name
            else self.namer.numbered(node.op.name.strip("_"))
        )
        self._declare(name, "buffer", node)
        if node.batched:
            self._kinds[name] = node.dtype, self._lengths[name]
        return name

    def _write_nest(self, nest: schedule.Nest, buffers: Mapping[Node, str]) -> None:
        def keep(node: Node, position: Position, value: Lane) -> None:
            if node in buffers:
                self._put(buffers[node], node, position, value)
            else:
                self._variables[node] = _marked(node, value)

        for node in nest.members:
            if node.op is ops.scatter_add:
                with self.loops(node.shape) as position:
                    self._put(buffers[node], node, position, self.literal(0, node.dtype))
        axes = range(len(nest.shape))
        with self.loops(tuple(nest.shape[a] for a in axes if a not in nest.axes)) as outer:
            totals = {x: self._new_total(x) for x in nest.members if x.op.combine}
            with self.loops(tuple(nest.shape[a] for a in nest.axes)) as inner:
                coordinates = iter(outer), iter(inner)
                position = tuple(next(coordinates[a in nest.axes]) for a in axes)
                for node in nest.members:
                    if node.op.combine:
                        part = self.read(node.args[0], position)
                        part = self.let("{0}.to(tl.float64)", part) if _widens(node) else part
                        update = node.op.combine.pair.format("{0}[0]", "{1}")
                        self.store(f"{{0}}[0] = {update}", totals[node], part)
                    elif node.op is ops.scatter_add:
                        self._scatter(buffers[node], node, position)
                    else:
                        keep(node, position, self.read(node, position))
            for node, total in totals.items():
                keep(node, outer, self.variable("v", "{0}[0]" + ".to(REAL)" * _widens(node), total))

    def _new_total(self, node: Node) -> Lane:
        assert node.op.combine
        start = self.literal(node.op.combine.neutral, WIDE if _widens(node) else node.dtype)
        return self.variable(node.op.name, f"simd.total({{0}}, {node.batched})", start)

    def _concatenate(self, buffer: str, node: Node) -> None:
        axis = node["axis"]
        for part, start in zip(node.args, ops.concat_starts(node), strict=True):
            with self.loops(part.shape) as position:
                place = ops.put(position, axis, self.affine(position[axis], 1, start))
                self._put(buffer, node, place, self.read(part, position))

    def _scatter(self, buffer: str, node: Node, position: Position) -> None:
        (values, index), axis = node.args, node["axis"]
        place = ops.put(position, axis, self.read(index, (position[axis],)))
        value = self.read(values, position)
        self.store("{0}.add({1}, {2})", Lane(buffer), self._place(buffer, node, place), value)


def _widens(reduction: Node) -> bool:
    """Whether it is a sum so long that it is added up in float64."""
    count = sizes.count(reduction.args[0].shape[axis] for axis in reduction["axes"])
    is_sum = reduction.op is ops.sum_ and reduction.dtype is REAL
    return is_sum and not sizes.at_most(count, _SHORT_SUM)


def _marked(node: Node, lane: Lane) -> Lane:
    """Marks an integer as coming from data, so that an index made of it is kept in range."""
    return Lane(lane.text, lane.masks | _FROM_DATA) if node.dtype is INT else lane
