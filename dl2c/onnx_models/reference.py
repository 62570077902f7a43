"""Runs a graph with onnxruntime, which is what the competition checks a counterexample with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dl2c.onnx_models.operators.onnx_arithmetic import DTYPES
from dl2c.onnx_models.program import weight_attributes
from dl2c_runtime.extras import require

# Before 4, weights had to be inputs. Later versions add only types that no operator here takes.
_IR_VERSIONS = range(4, 11)


class Reference:
    """Runs a model with onnxruntime, with one session for each choice of inputs and outputs."""

    def __init__(self, skeleton: bytes, constants: Mapping[str, Tensor]) -> None:
        """`skeleton` is the model without the contents of its initializers."""
        self._skeleton, self._constants = skeleton, constants
        self._sessions: dict[tuple[tuple[str, ...], ...], Any] = {}

    def __call__(self, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> list[Tensor]:
        distinct = list(dict.fromkeys(outputs))
        session, types = self.session(list(inputs), distinct)
        feed = {name: _array(x, types[name]) for name, x in inputs.items()}
        with _refusals():
            results = dict(zip(distinct, session.run(distinct, feed), strict=True))
        device = next(iter(inputs.values())).device
        return [torch.tensor(results[name], device=device) for name in outputs]

    def session(self, inputs: Sequence[str], outputs: Sequence[str]) -> tuple[Any, dict[str, int]]:
        """Returns onnxruntime's session for these names, and the element type of each input."""
        key = tuple(inputs), tuple(outputs)
        if key not in self._sessions:
            self._sessions[key] = self._new_session(inputs, outputs)
        return self._sessions[key]

    def _new_session(self, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
        runtime, model = require("onnxruntime", "onnx"), filled(self._skeleton, self._constants)
        model.ir_version = min(max(model.ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[-1])
        graph = model.graph
        for position in reversed(range(len(graph.input))):
            if graph.input[position].name not in inputs:
                del graph.input[position]
        declared = {value.name for value in graph.output}
        for name in outputs:
            if name not in declared:
                graph.output.add(name=name)
        options = runtime.SessionOptions()
        # One sample is little work, and idle threads would spin against the search's own.
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        with _refusals():
            session = runtime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        return session, {value.name: value.type.tensor_type.elem_type for value in graph.input}


def filled(skeleton: bytes, constants: Mapping[str, Tensor]) -> Any:
    """Returns the ONNX model that has these values for its constants and weights."""
    onnx = require("onnx", "onnx")
    model = onnx.load_model_from_string(skeleton)
    for proto in model.graph.initializer:
        array = _array(constants[proto.name], proto.data_type)
        proto.CopyFrom(onnx.numpy_helper.from_array(array, proto.name))
    for node in model.graph.node:
        for name, attribute in weight_attributes(node).items():
            attribute.floats[:] = constants[name].tolist()
    return model


def _array(tensor: Tensor, element_type: int) -> Any:
    return tensor.to(DTYPES[element_type]).numpy(force=True)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's exceptions have no base class of their own
        raise ValueError(
            f"onnxruntime cannot run this model, so no answer could be confirmed: {error}"
        ) from error
