"""Runs an exported graph. Its nodes can call only torch's operators on tensors and sizes."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dl2c import fixed_batch
from dl2c_runtime.torch_internals import archive_enums, is_dispatched, tree_leaves


def _without_gradients(is_enabled: bool, body: Any, *operands: Any) -> Any:
    with torch.set_grad_enabled(is_enabled and torch.is_grad_enabled()):
        return body(*operands)


def _under_autocast(device: str, dtype: Any, on: bool, _: Any, body: Any, *operands: Any) -> Any:
    with torch.autocast(device, dtype, on, cache_enabled=False):
        return body(*operands)


def _branch(condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    return (then if condition else otherwise)(*operands)


_ON_SIZES = "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv and_ or_".split()  # noqa: SIM905
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ON_SIZES},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("not", "int", "float", "ite", "max", "min")
    },
    "torch._sym_sqrt": math.sqrt,
    "math.trunc": math.trunc,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _without_gradients,
    "torch.ops.higher_order.wrap_with_autocast": _under_autocast,
    "torch.ops.higher_order.cond": _branch,
}
_WITH_EFFECTS = ("from_file", "_print")
_EXPAND = torch.ops.aten.expand.default  # which can give a weight a batch axis
_SHAPE_ARGUMENTS: dict[Any, str] = {
    torch.ops.aten.view.default: "size",
    torch.ops.aten._unsafe_view.default: "size",
    _EXPAND: "size",
    torch.ops.aten.reshape.default: "shape",
}
# Besides the pointwise ones, these take several tensors and check that their batch sizes agree.
# Others may not: `lstm` writes past the end of a state that has the exported size.
_CHECKING_BATCHES = (  # noqa: SIM905
    "add add_ sub sub_ mul mul_ div div_ where masked_fill masked_fill_ prelu type_as expand_as "
    "cat concat stack embedding index index_select gather linear addmm mm bmm baddbmm matmul "
    "einsum scaled_dot_product_attention convolution conv1d conv2d conv3d conv_transpose1d "
    "conv_transpose2d conv_transpose3d batch_norm _native_batch_norm_legit_no_training "
    "group_norm native_group_norm instance_norm layer_norm native_layer_norm rms_norm"
).split()
_ENUMS = archive_enums()
_LITERALS = ("as_int", "as_ints", "as_bool", "as_bools", "as_string", "as_strings", "as_int_lists")


class _Name(str):
    """An argument that is the value of an input or of an earlier node."""


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    positional: list[Any]
    named: dict[str, Any]
    results: list[str | None]


class Resizing(NamedTuple):
    """Asks for a run on another batch size than the one that the graph fixes."""

    inputs: Collection[str]  # the names of the values that have a batch axis
    exported: int
    batch: int
    # For a trial, which checks each step: the archive's description of each value.
    described: Mapping[str, Any] | None = None


class ExportedGraph:
    """The nodes of an exported graph, each checked and resolved to a function."""

    def __init__(self, graph: Mapping[str, Any]) -> None:
        self._inputs = [name for item in graph["inputs"] for name in names_in(item)]
        self._outputs = [_argument(item) for item in graph["outputs"]]
        self._instructions = [
            _instruction(node)
            for node in graph["nodes"]
            if "._assert_tensor_metadata." not in node["target"]  # it would pin the device
        ]

    def run(
        self, given: Mapping[Any, Any], device: torch.device, resizing: Resizing | None = None
    ) -> list[Any]:
        """Returns the outputs. Tensors that the graph makes are put on `device`."""
        values, batched = dict(given), set[str | None](resizing.inputs if resizing else ())

        def value_of(item: Any) -> Any:
            if isinstance(item, list):
                return [value_of(part) for part in item]
            if isinstance(item, ExportedGraph):
                return lambda *xs: item.run(dict(zip(item._inputs, xs, strict=True)), device)
            if isinstance(item, torch.device):
                return device
            return values[item] if isinstance(item, _Name) else item

        for function, positional, named, results in self._instructions:
            keywords = {name: value_of(x) for name, x in named.items()}
            operands, is_tried = [*positional, *named.values()], False
            if resizing:
                key, (_, exported, batch, described) = _SHAPE_ARGUMENTS.get(function), resizing
                is_spread = function is _EXPAND and keywords["size"][:1] == [exported]
                if is_spread or _reads(batched, operands):
                    batched.update(results)
                    is_tried = described is not None
                    if key:
                        keywords[key] = fixed_batch.rescaled(keywords[key], exported, batch)
            if is_tried:
                _check_takes_any_batch(function, operands)
            found = function(*value_of(positional), **keywords)
            values.update(zip(results, tree_leaves(found), strict=False))
            if resizing and is_tried:
                _check_follows_batch({x: values[x] for x in results if x}, resizing)
        return value_of(self._outputs)


def _reads(names: Collection[str | None], arguments: list[Any]) -> bool:
    return any(
        _reads(names, x) if isinstance(x, list) else isinstance(x, _Name) and x in names
        for x in arguments
    )


def _check_takes_any_batch(function: Any, operands: list[Any]) -> None:
    """Raises ValueError unless the operator is safe to run on a batch size that may be wrong."""
    if not is_dispatched(function):
        raise ValueError("a nested graph or a size depends on the batch")
    name = function.__name__.partition(".")[0]
    is_checking = torch.Tag.pointwise in function.tags or name in _CHECKING_BATCHES
    if not is_checking and sum(isinstance(x, _Name) for x in tree_leaves(operands)) > 1:
        raise ValueError(f"{function} may not check the sizes of its operands")


def _check_follows_batch(results: Mapping[str, torch.Tensor], resizing: Resizing) -> None:
    """Raises ValueError unless each result grows in proportion to the batch.

    One that does not, such as `x.max()`, mixes the samples, even where a trial shows no effect.
    """
    assert resizing.described is not None
    for name, result in results.items():
        count = math.prod(size["as_int"] for size in resizing.described[name]["sizes"])
        if result.numel() * resizing.exported != count * resizing.batch:
            raise ValueError(f"{name} has no entry for each sample")


def tagged(union: Mapping[str, Any]) -> tuple[str, Any]:
    """Returns the tag and the content of one of the schema's unions."""
    (pair,) = union.items()
    return pair


def names_in(item: Mapping[str, Any]) -> list[str | None]:
    """Returns the name of each value in an argument, with None for each literal."""
    return [x if isinstance(x, _Name) else None for x in tree_leaves(_argument(item))]


def _argument(item: Mapping[str, Any]) -> Any:
    tag, content = tagged(item)
    match tag:
        case "as_none":
            return None
        case "as_name" | "name":
            return _Name(content)
        case "as_float":
            return float(content)  # infinities are stored as text
        case "as_floats":
            return [float(x) for x in content]
        case "as_complex":
            return complex(float(content["real"]), float(content["imag"]))
        case "as_device":
            return torch.device("cpu")
        case "as_graph":
            return ExportedGraph(content["graph"])
    if tag in _ENUMS:
        return _ENUMS[tag][content]
    if tag in _LITERALS:
        return content
    if tag.startswith(("as_tensor", "as_optional_tensor", "as_sym_")):
        return [_argument(x) for x in content] if isinstance(content, list) else _argument(content)
    raise _unsupported(f"an argument of the kind {tag}")


def _instruction(node: Mapping[str, Any]) -> _Instruction:
    target, arguments = node["target"], [_argument(x["arg"]) for x in node["inputs"]]
    results = [name for item in node["outputs"] for name in names_in(item)]
    if target in _FUNCTIONS:
        return _Instruction(_FUNCTIONS[target], arguments, {}, results)
    named = dict(zip((x["name"] for x in node["inputs"]), arguments, strict=True))
    if _is_for_training(target, named):
        raise ValueError(
            f"it was exported in training mode, which {target} keeps; export model.eval() instead"
        )
    return _Instruction(_operator(target), [], named, results)


def _operator(target: str) -> Any:
    library, _, overload = target.rpartition(".")
    library, _, name = library.rpartition(".")
    if library in ("torch.ops.aten", "torch.ops.prims") and name not in _WITH_EFFECTS:
        packet = getattr(getattr(torch.ops, library.rpartition(".")[2]), name, None)
        found = getattr(packet, overload, None)
        # TorchScript's builtins share the namespace, and some of them write files.
        if is_dispatched(found):
            return found
    raise _unsupported(target)


def _is_for_training(target: str, named: Mapping[str, Any]) -> bool:
    """Whether the node drops values at random, or normalises by the batch, as in training."""
    if named.get("dropout_p") or ".bernoulli" in target:
        return True
    if not any(named.get(flag) for flag in ("train", "training", "use_input_stats")):
        return False
    if "norm" in target:
        return named.get("running_mean") is not None
    return bool(named.get("p", named.get("dropout", True)))


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"its graph has {what}, which dl2c does not run; if you trust the archive, "
        "load it in a Python file and bind file.py:name"
    )
