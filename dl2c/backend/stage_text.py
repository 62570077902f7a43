"""Writes one stage: its torch functions, its kernels, and the record that ties them together."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

from dl2c.backend import function, spread_text, triton_text
from dl2c.backend.early_gathers import before_gathers
from dl2c.backend.elements import TooLong
from dl2c.backend.fusion import PlannedStage
from dl2c.backend.layout import Code, call, definition, items, prefixed
from dl2c.backend.loop_text import LoopWriter
from dl2c.backend.names import Namer
from dl2c.backend.scatters import as_gathers
from dl2c.backend.spread_text import SpreadWriter
from dl2c.backend.tidy import tidy
from dl2c.backend.torch_text import TorchWriter, is_table
from dl2c.backend.triton_text import KernelWriter
from dl2c.diagnostics import Source
from dl2c.ir import graph, ops, sizes
from dl2c.ir.derivatives import gradients, seed_of_ones
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL, INT, REAL, WIDE, Type

_TABLE_DTYPES = {
    BOOL: "torch.bool",
    INT: "torch.int64",
    REAL: "torch.float64",
    WIDE: "torch.float64",
}
LOCAL_NAMES = {"batch", "dtype", "device", "simd", *triton_text.NAMES, *spread_text.NAMES}
_KERNEL_NAMES = {KernelWriter: "kernel", SpreadWriter: "spread", LoopWriter: "loops"}
_SMALL = 4096  # elements of a matrix, or of work that all samples share, that a kernel still takes
_SHARED_ON_A_CPU = 2**20  # a loop kernel does shared work once, and not for each block of samples
_GATHERED_FOR_A_SCATTER = {"triton": 16, "simd": 2}  # only a GPU needs atomics to scatter


class Chapter(Enum):
    """The parts of a module in their order, each with the comment that heads it."""

    CALLS = "How to call each constraint. It returns a result with `loss` and `satisfied`."
    LOSSES = "Each loss in plain torch, from the models' outputs to the loss and the verdict."
    STAGES = "The other stages: the arguments of models, the steps of searches, and verdicts."
    GRADIENTS = "The same functions with their gradients."
    KERNELS = "Kernels, which compute what those functions do: loops for a CPU, Triton for a GPU."


@dataclass
class Module:
    """The top level of the module that is being written."""

    source: Source
    namer: Namer
    reserved: frozenset[str]
    kernels: frozenset[str]  # which kinds: triton, simd
    is_read: bool = True  # people will read it, so its tables are laid out
    tables: dict[object, tuple[str, Code]] = field(default_factory=dict)
    records: dict[object, tuple[str, Code]] = field(default_factory=dict)
    functions: defaultdict[Chapter, list[str]] = field(default_factory=lambda: defaultdict(list))

    def table(self, node: Node) -> str:
        """Returns the module-level name of a constant, and defines it on first use."""
        if node["value"] not in self.tables:
            name = self.namer.fresh((node.name or "table").upper())
            array = node["value"].array
            dtype = _TABLE_DTYPES[node.dtype]
            # A list with no elements would lose the shape.
            maker, given = (
                ("tensor", array.tolist()) if array.size else ("empty", list(array.shape))
            )
            code = items(given) if self.is_read else re.sub("inf|nan", r"torch.\g<0>", repr(given))
            self.tables[node["value"]] = (
                name,
                call(f"torch.{maker}", code, dtype=dtype, device='"cpu"'),
            )
        return self.tables[node["value"]][0]


class StageWriter:
    """Writes the functions and kernels of one stage into a module."""

    def __init__(
        self, module: Module, name: str, stage: PlannedStage, key: Callable[[Node], str]
    ) -> None:
        self._module, self._stage = module, stage
        self._name = module.namer.fresh(name)
        roots = function.detached_from_calls(list(stage.results.values()), key)
        roots = graph.merged(function.expanded(roots, lambda op: op.derivative or op.torch))
        self._results = graph.merged(before_gathers(roots))
        nodes = function.body(self._results)
        given = [node for node in nodes if ops.is_given(node)]
        self._inputs = [node for node in given if node.op is not ops.param]
        self._params = [node for node in given if node.op is ops.param]
        self._sizes = function.size_names(nodes)
        computing = [n for n in nodes if n.args and n.op not in (*ops.VIEWS, ops.cast)]
        # Views are free in torch, and ordinary autograd is right for them.
        self._only_moves = not computing and stage.gradient != "loss"

    def record(self, wants_kernel: bool) -> Code:
        """Writes the stage's functions, and returns the code of its `rt.Stage`."""
        self._operands = [*self._inputs, *self._params]
        seeded = self._results[:1] if self._stage.gradient == "loss" else self._results
        self._seeded = [x for x in seeded if x.dtype is REAL and self._stage.gradient != "none"]
        self._seeds = [ops.local(key=f"#seed{i}", type=x.type) for i, x in enumerate(self._seeded)]
        sources = [] if self._only_moves else [x for x in self._operands if x.dtype is REAL]
        found = self._gradients(self._seeds, sources)
        self._sources = [x for x, gradient in zip(sources, found, strict=True) if gradient]

        backward = self._in_torch([*self._results, *filter(None, found)])
        forward = backward[: len(self._results)]
        self._tables = self._torch_tables(function.body([*forward, *backward]))
        batched = any(node.batched for node in function.body(backward))
        self._batch_from = next((x for x in self._inputs if x.batched), None)
        needs_batch = batched and not self._batch_from

        self._write_torch(self._name, forward, needs_batch, with_gradient=False)
        gradient = self._module.namer.fresh(f"{self._name}_grad") if self._sources else None
        if gradient:
            self._write_torch(gradient, backward, needs_batch, with_gradient=True)
        return call(
            "rt.Stage",
            self._name,
            gradient=gradient,
            **(self._kernels() if wants_kernel else {}),
            inputs=items([x["key"] for x in self._inputs]) or None,
            params=items([(x["key"], str(x.dtype)) for x in self._params]) or None,
            sizes=items([*self._sizes, *["#batch"] * needs_batch]) or None,
            tables=items(list(self._tables), raw=True) or None,
            outputs=items(list(self._stage.results)),
            differentiable=items([self._operands.index(x) for x in self._sources]) or None,
            shared=items([i for i, x in enumerate(self._operands) if not x.batched]) or None,
            footprint=self._footprint(backward),
            is_loss="True" if self._stage.gradient == "loss" else None,
        )

    def _footprint(self, roots: Sequence[Node]) -> str | None:
        """Returns the elements for each sample of the largest values, if the batch can be split."""
        if not self._batch_from or not all(x.batched for x in self._results) or self._only_moves:
            return None
        # A value that all samples share counts if it grows with a size, as a mask of pairs does.
        computed = [
            x
            for x in function.body(roots)
            if x.op is not ops.expand
            and (x.batched or (x.args and x.op not in ops.VIEWS and sizes.names(x.shape)))
        ]
        return of_sizes(largest([sizes.count(x.shape) for x in computed]), self._scope([], [])[2])

    def _gradients(self, seeds: Sequence[Node], sources: Sequence[Node]) -> list[Node | None]:
        totals: dict[Node, Node] = {}
        for result, seed in zip(self._seeded, seeds, strict=True):
            totals[result] = ops.add(totals[result], seed) if result in totals else seed
        return gradients(totals, sources)

    def _in_torch(self, roots: list[Node]) -> list[Node]:
        return graph.merged(tidy(function.expanded(roots, lambda op: op.torch)))

    def _torch_tables(self, nodes: Sequence[Node]) -> dict[str, Node]:
        tables = {self._module.table(node): node for node in nodes if is_table(node)}
        if not any(x.dtype is REAL for x in [*self._operands, *tables.values()]):
            # Something must carry the call's device and precision.
            carrier = ops.constant([0.0], REAL, "precision")
            tables[self._module.table(carrier)] = carrier
        return tables

    def _scope(
        self, nodes: Sequence[Node], tables: Sequence[str]
    ) -> tuple[Namer, dict[Node, str], dict[str, str]]:
        """Returns a namer for one function, and its parameters' names by node and by size."""
        namer = Namer({*self._module.reserved, *LOCAL_NAMES, *tables})
        by_key = {x["key"]: namer.fresh(x["key"]) for x in [*self._operands, *self._seeds]}
        by_node = {
            node: by_key[node["key"]]
            for node in [*self._operands, *self._seeds, *nodes]
            if ops.is_given(node)
        }
        by_node |= {node: self._module.table(node) for node in nodes if is_table(node)}
        return namer, by_node, {size: namer.fresh(size) for size in self._sizes}

    def _write_torch(
        self, name: str, roots: list[Node], needs_batch: bool, with_gradient: bool
    ) -> None:
        namer, given, size_names = self._scope(function.body(roots), list(self._tables))
        values = [namer.fresh(key) for key in self._stage.results]
        sources = [given[x] for x in self._sources] if with_gradient else []
        flags = [namer.fresh(f"want_{source}") for source in sources]
        targets = values + [namer.fresh(f"d_{source}") for source in sources]
        writer = TorchWriter(self._module.source, namer, given, size_names)
        parts = function.sections(roots[: len(values)], roots[len(values) :])
        lines = writer.statements(parts, dict(zip(targets, roots, strict=True)), flags)

        reals = [given[x] for x in self._operands if x.dtype is REAL]
        real = (reals or [name for name, x in self._tables.items() if x.dtype is REAL])[0]
        head = [f"{name} = {real}.{name}" for name in ("dtype", "device") if name in writer.fields]
        if "batch" in writer.fields and self._batch_from:
            head.append(f"batch = {given[self._batch_from]}.shape[0]")
        parameters = [f"{given[x]}: Tensor" for x in self._operands]
        parameters += [f"{size}: int" for size in [*size_names.values(), *["batch"] * needs_batch]]
        parameters += [
            f"{table}: Tensor" + f" = {table}" * (not with_gradient) for table in self._tables
        ]
        if with_gradient:
            parameters += [f"{given[seed]}: Tensor" for seed in self._seeds]
            parameters += [f"{flag}: bool" for flag in flags]
        kinds = ["Tensor"] * len(values) + ["Tensor | None"] * len(sources)
        result = f"return {', '.join(targets)}" if targets[1:] else f"return ({targets[0]},)"
        plain = Chapter.LOSSES if self._stage.name == "loss" else Chapter.STAGES
        self._module.functions[Chapter.GRADIENTS if with_gradient else plain].append(
            definition(name, parameters, [*head, *lines, result], f"tuple[{', '.join(kinds)}]")
        )

    def _kernels(self) -> dict[str, Code | None]:
        """Writes each kind of kernel, and returns the record's fields for them.

        If a kernel cannot be written, a field gives the reason instead.
        """
        kinds = self._module.kernels
        if not kinds or self._only_moves:
            return {"no_kernel": items("the stage only rearranges elements")} if kinds else {}
        if not all(x.batched for x in self._results):
            return {"no_kernel": items("a result is the same for every sample")}
        is_loss = self._stage.gradient == "loss"
        seeds = [seed_of_ones(x) for x in self._seeded] if is_loss else self._seeds
        sources = [x for x in self._sources if x.batched]
        found = [gradient for gradient in self._gradients(seeds, sources) if gradient]
        fused = tidy([*self._results, *found])
        nodes, fields, roots = function.body(fused), dict[str, Code | None](), None
        scatters = any(node.op is ops.scatter_add for node in nodes)
        for kind in sorted(kinds, reverse=True):
            try:
                _check_sizes(nodes, _SMALL if kind == "triton" else _SHARED_ON_A_CPU)
                if scatters or not roots:
                    roots = _in_kernel_ops(as_gathers(fused, _GATHERED_FOR_A_SCATTER[kind]))
                if kind == "triton" and any(x.op is ops.below for x in function.body(roots)):
                    raise _NoKernel("a GPU may flush the subnormal numbers that exact bounds need")
                if kind == "triton":
                    fields["kernel"] = self._triton(roots, sources)
                else:
                    fields["loops"] = self._kernel(roots, sources, LoopWriter)
            except _NoKernel as refusal:
                fields["no_kernel"] = items(str(refusal))
            except (TooLong, RecursionError):
                fields["is_too_long"] = "True"
        return fields

    def _triton(self, roots: list[Node], sources: list[Node]) -> Code | None:
        counts = list(dict.fromkeys(sizes.count(x.shape) for x in function.body(roots)))
        varying = [n for n in counts if not sizes.is_static(n)]
        most = max(filter(sizes.is_static, counts), default=1)
        is_large = varying or most > spread_text.LARGE
        spread = None
        with suppress(TooLong, RecursionError):
            spread = self._kernel(roots, sources, SpreadWriter) if is_large else None
        return self._kernel(
            roots,
            sources,
            KernelWriter,
            extents=of_sizes([most, *varying], self._scope([], [])[2]),
            spread=spread,
        )

    def _kernel(
        self,
        roots: list[Node],
        sources: list[Node],
        kind: type[KernelWriter | LoopWriter],
        **fields: Code | None,
    ) -> Code | None:
        nodes = function.body(roots)
        tables = list(dict.fromkeys(self._module.table(node) for node in nodes if is_table(node)))
        namer, given, size_names = self._scope(nodes, tables)
        values = [namer.fresh(key) for key in self._stage.results]
        flags = [namer.fresh(f"want_{given[x]}".upper()) for x in sources]
        targets = values + [namer.fresh(f"d_{given[x]}") for x in sources]
        writer = kind(namer, given, size_names)
        if isinstance(writer, LoopWriter):  # a margin may run inside a search's own kernel
            writer.may_turn_loops = "#margin" not in self._stage.results
        parts = function.sections(roots[: len(values)], roots[len(values) :])
        lines = writer.statements(parts, dict(zip(targets, roots, strict=True)), flags)

        is_seeded = self._stage.gradient != "loss" and sources
        parameters = [given[x] for x in [*self._operands, *self._seeds * bool(is_seeded)]]
        parameters += [*tables, *targets]
        scratch = writer.scratch if isinstance(writer, KernelWriter) else {}
        if isinstance(writer, KernelWriter):
            parameters += [*(f"scratch_{dtype}" for dtype in scratch), *size_names.values()]
            parameters += writer.constants([*flags, "REAL"])
        else:
            parameters = ["simd", *parameters, *size_names.values(), *flags, "REAL"]
            fields["memory"] = of_sizes([writer.memory], size_names)
            fields["goes_along_rows"] = "True" if writer.has_turned_loops else None
        name = self._module.namer.fresh(f"{self._name}_{_KERNEL_NAMES[kind]}")
        self._module.functions[Chapter.KERNELS].append(definition(name, parameters, lines))

        if isinstance(writer, SpreadWriter):
            fields["phases"] = items(writer.phases)
        if isinstance(writer, KernelWriter):
            fields = {"width": str(writer.width), "trips": _trips(writer, size_names), **fields}
        buffers = [x.type for x in self._results]
        buffers += [Type(dtype, (count,)) for dtype, count in scratch.items()]
        return call(
            "rt.Loops" if kind is LoopWriter else "rt.Kernel",
            name,
            tables=items(tables, raw=True) or None,
            dtypes=items([str(type.dtype) for type in buffers]),
            shapes=of_sizes([type.shape for type in buffers], size_names),
            **fields,
        )


class _NoKernel(Exception):
    """A stage gets no kernel. The message tells the user why."""


def _check_sizes(nodes: Sequence[Node], most_shared: int) -> None:
    """Raises `_NoKernel` if the stage holds work at which torch is faster."""
    for node in nodes:
        if node.op is ops.matmul and not sizes.at_most(
            sizes.count(node.args[1].shape[-2:]), _SMALL
        ):
            raise _NoKernel("torch is faster at a large matrix product")
        if node.op is ops.weight and not sizes.at_most(sizes.count(node.shape), _SMALL):
            raise _NoKernel("torch is faster at work on a model's large weights")
        is_shared = node.args and node.op not in ops.VIEWS and not node.batched
        if is_shared and sizes.is_static(count := sizes.count(node.shape)) and count > most_shared:
            raise _NoKernel("torch is faster at a large value that all the samples share")


def _in_kernel_ops(roots: list[Node]) -> list[Node]:
    roots = graph.merged(function.expanded(roots, triton_text.is_native))
    for node in function.body(roots):
        if not triton_text.is_native(node.op):
            raise _NoKernel(f"no kernel computes `{node.op.name}`")
    return roots


def _trips(writer: KernelWriter, size_names: Mapping[str, str]) -> Code:
    """Returns a lambda from sizes to the trips of each outer loop and of its inner loop."""

    def text(count: sizes.Size, step: int) -> str:
        if sizes.is_static(count):
            return str(-(-count // step))
        length = sizes.text(count, size_names.__getitem__)
        return length if step == 1 else f"({length} // {step} + 1)"

    nests = Counter(tuple(text(*loop) for loop in (*nest, (1, 1))[:2]) for nest in writer.nests)
    pairs = [f"({f'{n} * ' * (n > 1)}{outer}, {inner})" for (outer, inner), n in nests.items()]
    return prefixed(of_sizes([], size_names).removesuffix("[]"), items(pairs, raw=True))


def largest(counts: Sequence[sizes.Size]) -> list[sizes.Size]:
    """Returns the few counts that may be the largest, whatever the named sizes are.

    It tries all sizes short, all long, and each one long alone.
    """
    varying = sorted({n for n in counts if not sizes.is_static(n)}, key=sizes.typical)
    symbols = sorted({symbol for n in varying for symbol in n.free_symbols}, key=str)
    found = [max(filter(sizes.is_static, counts), default=1), *varying[-1:]]
    for long in [symbols, *([symbol] for symbol in symbols)] if varying else []:
        lengths = {x: x * 0 + (10**6 if x in long else 30) for x in symbols}
        found.append(max(varying, key=lambda n: int(n.xreplace(lengths))))
    return list(dict.fromkeys(found))


def of_sizes(nested: Sequence[sizes.Size], size_names: Mapping[str, str]) -> str:
    """Returns a lambda from sizes to a shape, or to a list of shapes."""

    def text(item: sizes.Size) -> str:
        if isinstance(item, Sequence):
            return f"[{', '.join(map(text, item))}]"
        return sizes.text(item, size_names.__getitem__)

    return f"lambda {', '.join(size_names.values())}".strip() + f": {text(nested)}"
