"""Turns recordings of a model into an FX graph that takes any batch size, and a graph into code."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from dl2c_runtime.network.recording import Recording, Slot, Untraceable
from dl2c_runtime.torch_internals import schema_of

aten = torch.ops.aten
SIZES = (2, 3)  # of the two batches that are recorded
# Takes the constants, and returns the function from the arguments to the outputs.
Network = Callable[[Sequence[Tensor]], Callable[..., Sequence[Tensor]]]


def graph_of(first: Recording, second: Recording) -> fx.Graph:
    """Builds one graph from two recordings.

    The graph takes a list of constants and a list of arguments. An integer that differs between the
    recordings is taken to be linear in the batch size. In a node's `meta`, `shape` and `dtype` are
    those of its result in the first recording.
    """
    graph, steps = fx.Graph(), list[fx.Node]()
    lists = {"constant": graph.placeholder("constants"), "argument": graph.placeholder("arguments")}
    known: dict[Any, fx.Node] = {}

    def once(function: Any, *arguments: Any) -> fx.Node:
        if (function, arguments) not in known:
            known[function, arguments] = graph.call_function(function, arguments)
        return known[function, arguments]

    def merged(a: Any, b: Any) -> Any:
        if isinstance(a, Slot) and a == b:
            if a.source != "step":
                return once(operator.getitem, lists[a.source], a.number)
            return (
                steps[a.number]
                if a.item is None
                else once(operator.getitem, steps[a.number], a.item)
            )
        if type(a) is type(b) is tuple and len(a) == len(b):
            return [merged(*pair) for pair in zip(a, b, strict=True)]
        if a == b or (a != a and b != b):
            return a
        if type(a) is type(b) is int:
            batch = once(len, once(operator.getitem, lists["argument"], 0))
            return once(operator.add, once(operator.mul, batch, b - a), a - (b - a) * SIZES[0])
        raise Untraceable("its steps depend on the size of the batch")

    if [x.function for x in first.operations] != [x.function for x in second.operations]:
        raise Untraceable("its steps depend on the size of the batch")
    for one, other in zip(first.operations, second.operations, strict=True):
        arguments, keywords = (
            merged(one.arguments, other.arguments),
            merged(one.keywords, other.keywords),
        )
        steps.append(graph.call_function(one.function, tuple(arguments), dict(keywords)))
        steps[-1].meta.update(shape=one.shape, dtype=one.dtype)
    graph.output(merged(first.results, second.results))
    _remove_writes(graph)
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or _writes(node))
    return graph


def is_functional(graph: fx.Graph) -> bool:
    """Whether no step writes to a tensor, so that steps can be moved and layouts changed."""
    return not any(map(_writes, graph.nodes))


def varying(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes that depend on the arguments, and not only on the constants."""
    found = {node for node in graph.nodes if node.target == "arguments"}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def calls_of(graph: fx.Graph, *operators: Any) -> Iterator[fx.Node]:
    """Yields the nodes that call any overload of these operators."""
    return (x for x in list(graph.nodes) if getattr(x.target, "overloadpacket", None) in operators)


def copied(graph: fx.Graph) -> fx.Graph:
    twin = fx.Graph()
    twin.output(twin.graph_copy(graph, {}))
    return twin


def compiled(graph: fx.Graph, hoists: bool) -> Network:
    """Turns the graph into a function.

    With `hoists`, the nodes that depend only on the constants run once, when those are given.
    """
    moving = varying(graph) if hoists else {x for x in graph.nodes if x.target != "constants"}
    moving |= {node for node in graph.nodes if node.op == "output"}
    fixed = [node for node in graph.nodes if node not in moving]
    handed = [node for node in fixed if not moving.isdisjoint(node.users)]

    before, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in fixed:
        copies[node] = before.node_copy(node, copies.__getitem__)
    before.output([copies[node] for node in handed])
    after = fx.Graph()
    ready = after.placeholder("ready")
    copies = {x: after.node_copy(x) for x in graph.nodes if x.target == "arguments"}
    copies |= {x: after.call_function(operator.getitem, (ready, i)) for i, x in enumerate(handed)}
    for node in graph.nodes:
        if node in moving and node not in copies:
            copies[node] = after.node_copy(node, copies.__getitem__)
    prepare, run = (fx.GraphModule(nn.Module(), own).forward for own in (before, after))

    def network(constants: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        with torch.no_grad():
            prepared = prepare(constants)
        return lambda arguments: run(prepared, arguments)

    return network


def _writes(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    return bool(schema and schema.is_mutable)


def _remove_writes(graph: fx.Graph) -> None:
    """Replaces each in-place operation with its pure form, where no alias would see the write."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    roots: dict[fx.Node, fx.Node] = {}
    names: dict[fx.Node, list[fx.Node]] = {}  # of each root
    for node in graph.nodes:
        schema = schema_of(node.target)
        is_alias = schema and any(x.alias_info for x in schema.returns) and node.args
        is_item = node.target is operator.getitem and node.args[0].op != "placeholder"
        first = node.args[0] if is_alias or is_item else None
        root = roots[node] = roots.get(first, node) if isinstance(first, fx.Node) else node
        if schema and schema.is_mutable:
            if root.target is operator.getitem:
                raise Untraceable("it changes its own state as it runs")
            is_seen = any(
                places[x] > places[node] for name in names.get(root, ()) for x in name.users
            )
            name = schema.name.removeprefix("aten::")
            pure = getattr(getattr(aten, name[:-1], None), schema.overload_name or "default", None)
            if pure and name.endswith("_") and root is not node and not is_seen:
                node.target = pure
        names.setdefault(root, []).append(node)
