"""Turns a recording of ATen operations on one sample into quantities."""

import importlib
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from dl2c.proving.bounding.aten_movement import SHAPE_READERS
from dl2c.proving.bounding.aten_table import NEVER_ROUNDING, RULES, Use
from dl2c.proving.bounding.exact_values import Exact, Level, leaves, mapped
from dl2c.proving.bounding.rounding_errors import Unbounded, unit
from dl2c.proving.bounding.tensors import Bounded
from dl2c_runtime.network.fx_graphs import graph_of, is_functional
from dl2c_runtime.network.recording import Recording

for _name in ("arithmetic", "backward", "choices", "layers"):  # each adds its rules to the table
    importlib.import_module(f"dl2c.proving.bounding.aten_{_name}")

Operand = Exact | Bounded


def translated(
    recording: Recording,
    arguments: Sequence[Operand],
    constants: Sequence[Exact],
    device: torch.device,
) -> tuple[list[Operand], torch.dtype]:
    """Returns the recording's results, and the coarsest float type in which anything rounds."""
    graph = graph_of(recording, recording)
    if not is_functional(graph):
        raise Unbounded("the model writes to part of a tensor")
    values: dict[fx.Node, Any] = {}
    coarsest = torch.float64
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = constants if node.target == "constants" else arguments
            continue
        own = fx.map_arg(node.args, values.__getitem__)
        if node.op == "output":
            return list(own[0]), coarsest
        if node.target is operator.getitem:
            values[node] = own[0][own[1]]
            if values[node] is None and not _is_ignored(node):
                raise Unbounded(f"there are no bounds for an extra result of {node.args[0]}")
            continue
        use = Use(node.target, node.meta["shape"], node.meta["dtype"], device)
        keywords = dict(fx.map_arg(node.kwargs, values.__getitem__))
        values[node] = _applied(use, list(own), keywords)
        for result in leaves(values[node]):
            if isinstance(result, Bounded) and unit(result.dtype) > unit(coarsest):
                coarsest = result.dtype
    raise AssertionError("a graph ends in its output")


def _is_ignored(node: fx.Node) -> bool:
    """Returns whether it is only a saved statistic, which a BatchNorm in eval mode never reads."""
    backward = torch.ops.aten.native_batch_norm_backward.default
    return all(user.target is backward and node not in user.args[:5] for user in node.users)


def _applied(use: Use, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Returns one operation's result: a recipe if it is exact, and else what its rule gives."""
    tags = use.operator.tags
    if torch.Tag.nondeterministic_seeded in tags and "attention" not in use.name:
        raise Unbounded(f"the model draws random numbers with {use.name}")
    if use.name in SHAPE_READERS:
        like = partial(torch.empty, arguments[0].shape, dtype=arguments[0].dtype)
        arguments[0] = Exact.of(like, (), arguments[0].shape, arguments[0].dtype)
    operands = [x for x in leaves([arguments, list(keywords.values())]) if isinstance(x, Operand)]
    if torch.Tag.dynamic_output_shape in tags and _shape_varies(use, operands):
        raise Unbounded(f"the shape that {use.name} gives depends on the data")
    if all(isinstance(x, Exact) for x in operands) and _is_exact(use, arguments):
        return _exact(use, arguments, keywords)
    if use.name not in RULES or use.operator.namespace != "aten":
        raise Unbounded(f"there are no bounds for the operation {use.operator.overloadpacket}")
    try:
        result = RULES[use.name](use, *arguments, **keywords)
    except TypeError:
        raise Unbounded(f"there are no bounds for this use of {use.operator}") from None
    if use.shape is None:
        return result
    assert result.shape == use.shape, f"{use.operator} gave {result.shape}, not {use.shape}"
    return result if result.dtype is use.dtype else replace(result, dtype=use.dtype)


def _shape_varies(use: Use, operands: Sequence[Operand]) -> bool:
    masks = [x for x in operands[1:] if x.dtype in (torch.bool, torch.uint8)]
    return any(x.level > Level.CONSTANT for x in (masks if use.name == "index" else operands))


def _is_exact(use: Use, arguments: Sequence[Any]) -> bool:
    if "empty" in use.name:
        return False
    if use.name == "scatter_reduce":
        return arguments[4] in ("amin", "amax")
    return use.name in NEVER_ROUNDING or bool(use.dtype and not use.dtype.is_floating_point)


def _exact(use: Use, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if use.shape is not None:
        return Exact.of(use.operator, arguments, use.shape, use.dtype, keywords)

    def like(item: Any) -> Any:
        is_tensor = isinstance(item, Exact)
        return torch.empty(item.shape, dtype=item.dtype, device="meta") if is_tensor else item

    def item(place: int, *own: Any) -> Tensor:
        return use.operator(*own, **keywords)[place]

    results = enumerate(use.operator(*mapped(like, arguments), **keywords))
    return [Exact.of(item, [place, *arguments], x.shape, x.dtype) for place, x in results]
