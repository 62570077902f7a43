"""Replaces the text and the dictionaries in scikit-learn's graphs with numbers and tensors."""

from typing import Any

import numpy as np

from dl2c.onnx_models.program import operator_of

_ML = "ai.onnx.ml"
# The attribute that lists an operator's names, and the one that would list integers instead.
_NAME_LISTS = {
    "LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    "SVMClassifier": ("classlabels_strings", "classlabels_ints"),
    "TreeEnsembleClassifier": ("classlabels_strings", "classlabels_int64s"),
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s"),
}


def number_the_names(onnx: Any, model: Any) -> None:
    """Replaces each class or category with its position in its list, and drops `ZipMap`."""
    graph, text, integer = model.graph, onnx.TensorProto.STRING, onnx.TensorProto.INT64
    nodes = [node for node in graph.node if node.domain == _ML]
    if not nodes:
        return
    class_lists = {x.input[0] for x in nodes if x.op_type == "ArrayFeatureExtractor" and x.input}
    for proto in graph.initializer:
        if proto.data_type == text and proto.name in class_lists:
            positions = np.arange(len(proto.string_data), dtype=np.int64).reshape(proto.dims)
            proto.CopyFrom(onnx.numpy_helper.from_array(positions, proto.name))
    for node in nodes:
        names, integers = _NAME_LISTS.get(node.op_type, (None, None))
        for attribute in node.attribute:
            if attribute.name == names:
                attribute.CopyFrom(
                    onnx.helper.make_attribute(integers, range(len(attribute.strings)))
                )
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    for node in graph.node:
        for attribute in node.attribute if operator_of(node) == "Cast" else ():
            if attribute.name == "to" and attribute.i == text:
                attribute.i = integer
    for value in graph.input:
        if value.type.tensor_type.elem_type == text:
            value.type.tensor_type.elem_type = integer
    for value in graph.output:
        value.ClearField("type")
    graph.ClearField("value_info")
