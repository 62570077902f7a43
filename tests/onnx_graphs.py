"""Small ONNX models, built by hand so that each has the form that some exporter writes."""

import numpy as np
import onnx.parser
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import dl2c


class Graph:
    """`g.Relu(x)` adds a node and gives its output. An array among the inputs is an initializer."""

    def __init__(self, *shapes, opset=13, dtype=np.float32):
        self.opset, self.dtype, self.random = opset, dtype, np.random.default_rng(0)
        self.nodes, self.constants = [], []
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs = [
            helper.make_tensor_value_info(f"x{i}", kind, shape) for i, shape in enumerate(shapes)
        ]

    def weight(self, *shape):
        return (self.random.normal(size=shape) / np.sqrt(shape[-1])).astype(self.dtype)

    def named(self, value, name=None):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, name or f"c.{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, name=None, **attributes):
            names = [name or f"v{len(self.nodes)}_{i}" for i in range(outputs)]
            self.nodes.append(
                helper.make_node(operator, list(map(self.named, inputs)), names, **attributes)
            )
            return names if outputs > 1 else names[0]

        return add

    def dense(self, x, inputs, outputs):
        return self.Add(self.MatMul(x, self.weight(inputs, outputs)), self.weight(outputs))

    def model(self, *outputs):
        kind = self.inputs[0].type.tensor_type.elem_type or TensorProto.FLOAT
        results = [helper.make_tensor_value_info(name, kind, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", self.inputs, results, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8
        )

    def save(self, path, *outputs):
        path.write_bytes(self.model(*outputs).SerializeToString())
        return path


def parsed(folder, text, opset=18, producer=""):
    """Loads a graph that is written in ONNX's own text format."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}], producer_name: "{producer}">'
    onnx.save(onnx.parser.parse_model(f"{header} net {text}"), folder / "net.onnx")
    return dl2c.load_onnx(folder / "net.onnx")


def assert_agrees(path, *inputs, atol=2e-5):
    """Compares each sample's outputs with what onnxruntime gives for the file as it is."""
    net = dl2c.load_onnx(path)
    rows = [run_onnxruntime(path, *map(np.asarray, row)) for row in zip(*inputs, strict=True)]
    for own in (net, net.dl2c_reference()):
        outputs = own(*map(torch.as_tensor, inputs))
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        for output, column in zip(outputs, zip(*rows, strict=True), strict=True):
            # ZipMap gives a dictionary for each sample.
            wanted = [list(x[0].values()) if isinstance(x, list) else x for x in column]
            wanted = np.reshape(wanted, output.shape)
            np.testing.assert_allclose(output.detach(), wanted, rtol=1e-4, atol=atol)
    return net


def run_onnxruntime(path, *samples):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(str(path), options)
    feed = {
        given.name: np.reshape(x, [n if isinstance(n, int) else 1 for n in given.shape])
        for given, x in zip(session.get_inputs(), samples, strict=True)
    }
    return session.run(None, feed)
