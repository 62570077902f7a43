"""An ONNX graph as a list of calls to the functions in `operators`, checked when it is read."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dl2c.onnx_models.host_values import Constant, as_tensor
from dl2c.onnx_models.operators import OPERATORS, TABULATED
from dl2c.onnx_models.operators.onnx_quantised import gives_levels
from dl2c.onnx_models.operators.onnx_sequences import Tensors
from dl2c_runtime.extras import require

_STANDARD_DOMAINS = ("", "ai.onnx")
_TENSOR_ANNOTATIONS = (Tensor, Tensor | None, Tensors)
_LINEAR_MODELS = ("ai.onnx.ml.LinearClassifier", "ai.onnx.ml.LinearRegressor")


@dataclass(frozen=True, eq=False)
class Step:
    """One node of the graph, with its attributes in the form that its function takes."""

    operator: str
    inputs: tuple[str, ...]  # empty where an optional one is left out
    as_numbers: tuple[bool, ...]  # for each input: it is passed as Python numbers, not a tensor
    attributes: Mapping[str, Any]
    outputs: tuple[str, ...]
    context: tuple[str, ...]  # the parameters that take something from the present evaluation

    @property
    def bodies(self) -> list["Program"]:
        """Returns its branches, or the body of its loop."""
        return [value for value in self.attributes.values() if isinstance(value, Program)]


@dataclass(frozen=True, eq=False)
class Program:
    """A graph, a branch or the body of a loop."""

    inputs: tuple[str, ...]
    constants: Mapping[str, Constant]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    def all_steps(self) -> Iterator[Step]:
        """Yields the steps in order, each after those of its branches or its body."""
        for step in self.steps:
            for body in step.bodies:
                yield from body.all_steps()
            yield step


def opset_of(model: Any) -> int:
    versions = (x.version for x in model.opset_import if x.domain in _STANDARD_DOMAINS)
    return max(versions, default=0)


def operator_of(node: Any) -> str:
    return node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def graphs_in(graph: Any) -> Iterator[Any]:
    """Yields the graph, and every branch and body inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs_in(attribute.g)


def weight_attributes(node: Any) -> dict[str, Any]:
    """Returns the attributes in which a linear model keeps its weights, by the weights' names."""
    names = ("coefficients", "intercepts") if operator_of(node) in _LINEAR_MODELS else ()
    found = {x.name: x for x in node.attribute}
    return {f"{node.output[-1]}.{name}": found[name] for name in names if name in found}


def program_of(model: Any) -> Program:
    """Returns the model's program. Raises ValueError for an operator that is not supported."""
    used = {operator_of(node) for graph in graphs_in(model.graph) for node in graph.node}
    if unknown := sorted(used - set(OPERATORS)):
        raise ValueError(
            f"unsupported ONNX operator{'s' * (len(unknown) > 1)}: {', '.join(unknown)}"
        )
    return _program(model.graph, opset_of(model), set())


def _program(graph: Any, opset: int, outer_names: set[str]) -> Program:
    constants = {proto.name: Constant(as_tensor(proto)) for proto in graph.initializer}
    inputs, outputs = (tuple(x.name for x in values) for values in (graph.input, graph.output))
    known = {"", *outer_names, *inputs, *constants}
    read = {name for part in graphs_in(graph) for node in part.node for name in node.input}
    read |= {value.name for part in graphs_in(graph) for value in part.output}
    steps, levels = [], set[str]()
    for node in graph.node:
        _check_known(node.input, known)
        for name, attribute in weight_attributes(node).items():
            constants[name] = Constant(torch.tensor(attribute.floats, dtype=torch.float32))
        has_levels = not levels.isdisjoint(node.input[:1])
        steps.append(_step(node, opset, read, known, has_levels))
        if gives_levels(node.op_type, has_levels):
            levels.update(node.output)
        known.update(node.output)
    _check_known(outputs, known)
    return Program(inputs, constants, tuple(steps), outputs)


def _check_known(names: Iterable[str], known: set[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"the ONNX graph reads {name} before anything gives it")


def _step(node: Any, opset: int, read: set[str], known: set[str], has_levels: bool) -> Step:
    operator, weights = operator_of(node), weight_attributes(node)
    signature = inspect.signature(OPERATORS[operator])
    parameters = signature.parameters
    attributes = {
        x.name: _program(x.g, opset, known) if x.type == x.GRAPH else _value(x)
        for x in node.attribute
        if x not in weights.values() and (x.name in parameters or not _is_default(node, x, opset))
    }
    inputs, outputs = [*node.input, *weights], list(node.output)
    while inputs and not inputs[-1]:
        inputs.pop()
    while outputs[1:] and not (outputs[-1] and outputs[-1] in read):
        outputs.pop()
    context = tuple(name for name in ("precision", "scope") if name in parameters)
    try:
        if operator in TABULATED:
            attributes = TABULATED[operator](attributes)
        facts = {"opset": opset, "outputs": len(node.output), "has_levels": has_levels}
        attributes = {name: facts[name] for name in facts if name in parameters} | attributes
        signature.bind(*inputs, **attributes, **dict.fromkeys(context))
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise ValueError(
            f"this use of the ONNX operator {node.op_type} is unsupported: {error}"
        ) from None
    for name, value in attributes.items():
        is_tensor = name in parameters and parameters[name].annotation in _TENSOR_ANNOTATIONS
        if is_tensor or isinstance(value, np.ndarray):
            attributes[name] = Constant(_attribute_tensor(value))
    kinds = [x.annotation for x in parameters.values() if x.kind < x.KEYWORD_ONLY]
    kinds += kinds[-1:] * len(inputs)  # for any number of operands
    as_numbers = tuple(kind not in _TENSOR_ANNOTATIONS for kind in kinds[: len(inputs)])
    return Step(operator, tuple(inputs), as_numbers, attributes, tuple(outputs), context)


def _is_default(node: Any, attribute: Any, opset: int) -> bool:
    """Whether the attribute has its default value, as exporters often spell those out."""
    definitions = require("onnx", "onnx").defs
    if node.domain not in _STANDARD_DOMAINS or not definitions.has(node.op_type, opset):
        return False
    defined = definitions.get_schema(node.op_type, opset).attributes.get(attribute.name)
    default = defined and defined.default_value
    return bool(default and default.type) and _value(default) == _value(attribute)


def _value(attribute: Any) -> Any:
    value = require("onnx", "onnx").helper.get_attribute_value(attribute)
    if attribute.type == attribute.TENSOR:
        return as_tensor(value)
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in value]
    return value.decode() if isinstance(value, bytes) else value


def _attribute_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor | np.ndarray):
        return torch.as_tensor(value)
    array = np.asarray(value)
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)
