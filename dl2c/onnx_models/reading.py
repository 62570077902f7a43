"""Reads an ONNX file, and brings it to one form: plain nodes, and every constant an initializer."""

from pathlib import Path
from typing import Any

import numpy as np

from dl2c.files import read_bytes
from dl2c.onnx_models.class_labels import number_the_names
from dl2c.onnx_models.module import OnnxModel
from dl2c.onnx_models.program import graphs_in, opset_of
from dl2c_runtime.extras import require

MAX_UNPACKED = 2**30
_OLDEST_OPSET = 7  # the first with NumPy's broadcasting, and the oldest that onnxruntime runs
_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64}


def load(path: Path) -> OnnxModel:
    onnx = require("onnx", "onnx")
    require("onnxruntime", "onnx")  # now, and not after a search has found something
    damaged = require("google.protobuf.message", "onnx").DecodeError, onnx.checker.ValidationError
    try:
        if path.suffix.lower() == ".gz":
            model = onnx.load_model_from_string(read_bytes(path, MAX_UNPACKED))
            onnx.load_external_data_for_model(model, str(path.parent))
        else:
            model = onnx.load_model(path, format="protobuf")
    except damaged as error:
        raise ValueError(f"this is not a whole ONNX model: {error}") from None
    if not (model.graph.output and model.opset_import):
        raise ValueError("this is not an ONNX model: it has no outputs, or no opset")
    if not opset_of(model):  # a classical model may use no standard operator
        model.opset_import.add(domain="", version=_OLDEST_OPSET)
    if model.functions:
        model = require("onnx.inliner", "onnx").inline_local_functions(model)
    if (opset := opset_of(model)) < _OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise ValueError(f"opset {opset} cannot be converted: {error}") from None
    literals = {x for node in model.graph.node if node.op_type == "Constant" for x in node.output}
    for graph in graphs_in(model.graph):
        _gather_constants(onnx, graph)
    number_the_names(onnx, model)
    try:
        return OnnxModel(model, literals)
    except (TypeError, KeyError) as error:  # from names that are not text, and undefined types
        raise ValueError(f"this ONNX model is damaged: {error!r}") from error


def _gather_constants(onnx: Any, graph: Any) -> None:
    """Replaces each `Constant` node with an initializer."""
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1:
            value = onnx.helper.get_attribute_value(node.attribute[0])
            kind = node.attribute[0].name.removeprefix("value_").removesuffix("s")
            if kind in _CONSTANT_DTYPES:
                value = onnx.numpy_helper.from_array(np.array(value, _CONSTANT_DTYPES[kind]))
            if isinstance(value, onnx.TensorProto):
                graph.initializer.append(value)
                graph.initializer[-1].name = node.output[0]
                del graph.node[position]
