"""Models of each kind that VNN-COMP has, against onnxruntime."""

import copy
import gzip
import math
import pickle

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import dl2c
from dl2c.onnx_models import reading
from dl2c.onnx_models.operators import OPERATORS
from dl2c.onnx_models.program import operator_of
from dl2c_runtime.network.recording import record
from onnx_graphs import Graph, run_onnxruntime

IMAGE = [1, 3, 8, 8]
KINDS = {}


def kind(*shapes, opsets=(9, 13, 18), **options):
    def register(build):
        for opset in opsets:
            KINDS[f"{build.__name__}-{opset}"] = build, shapes, {"opset": opset, **options}
        return build

    return register


def with_axes(g, operator, x, axes, since=13, **attributes):
    add = getattr(g, operator)
    return add(x, axes, **attributes) if g.opset >= since else add(x, axes=axes, **attributes)


def normalised(g, x, channels):
    return g.BatchNormalization(x, *(g.weight(channels) for _ in range(3)), g.weight(channels) ** 2)


@kind([1, 1, 1, 5], opsets=(8, 13))
def acas(g):
    x = g.Flatten(g.Sub("x0", g.weight(1, 1, 1, 5)))
    return g.dense(g.Relu(g.dense(x, 5, 7)), 7, 5)


@kind([6])
def no_batch_axis(g):
    return g.Tanh(g.dense(g.Sigmoid(g.MatMul(g.weight(4, 6), "x0")), 4, 2))


@kind(["batch", 6], dtype=np.float64)
def doubles(g):
    return g.Gemm(g.Relu("x0"), g.weight(3, 6), g.weight(3), transB=1, alpha=0.5, beta=2.0)


@kind(IMAGE)
def resnet(g):
    x = g.Relu(normalised(g, g.Conv("x0", g.weight(4, 3, 3, 3), pads=[1] * 4), 4))
    y = g.Conv(x, g.weight(4, 2, 3, 3), g.weight(4), pads=[0, 0, 1, 1], strides=[2, 2], group=2)
    x = g.Add(y, g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    x = g.Reshape(g.GlobalAveragePool(g.LeakyRelu(x, alpha=0.1)), [1, 4])
    return g.Gemm(g.Dropout(x), g.weight(4, 3), g.weight(3))


@kind([1, 8, 8, 3], opsets=(13,))
def channels_last_and_binarised(g):
    x = g.Conv(g.Transpose("x0", perm=[0, 3, 1, 2]), g.weight(4, 3, 2, 2), auto_pad="SAME_UPPER")
    x = g.Sign(g.Add(g.Sign(x), 0.1))
    return g.Softmax(g.dense(g.Reshape(g.Transpose(x, perm=[0, 2, 3, 1]), [-1, 256]), 256, 3))


@kind(IMAGE, opsets=(11, 19))
def pooling(g):
    x = g.Pad(g.Pad("x0", [0, 0, 1, 2, 0, 0, 2, -1], 0.5), [0, 0, 2, 1] * 2, mode="reflect")
    x = g.AveragePool(x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1)
    x = g.AveragePool(x, kernel_shape=[2, 2], pads=[1] * 4, count_include_pad=1)
    return g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 3], dilations=[2, 1], ceil_mode=1)


@kind(IMAGE, opsets=(9,))
def attributes_of_old_opsets(g):
    x = g.Clip(g.Pad("x0", pads=[0, 0, 1, 1] * 2, value=1.0), min=-0.5, max=0.7)
    x = g.Upsample(g.Slice(x, starts=[1], ends=[-2], axes=[3]), [1.0, 1.0, 2.0, 3.0])
    return g.Softmax(g.Split(x, axis=1, split=[1, 2], outputs=2)[1], axis=2)


@kind([1, 5], opsets=(11, 13, 19))
def generator(g):
    x = g.Reshape(g.dense("x0", 5, 16), [1, 4, 2, 2])
    x = g.ConvTranspose(x, g.weight(4, 2, 4, 4), g.weight(2), strides=[2, 2], pads=[1] * 4)
    x = g.ConvTranspose(x, g.weight(2, 2, 3, 3), strides=[2, 1], output_padding=[1, 0])
    modes = [
        ("nearest", "asymmetric"),
        ("linear", "align_corners"),
        ("linear", "pytorch_half_pixel"),
        ("cubic", "half_pixel"),
    ]
    for (mode, coordinates), scale in zip(modes, (2.0, 0.5, 1.5, 0.7), strict=True):
        scales = [1.0, 1.0, scale, scale]
        x = g.Resize(x, np.zeros(0), scales, mode=mode, coordinate_transformation_mode=coordinates)
    return g.InstanceNormalization(x, g.weight(2), g.weight(2))


@kind([1, 4, 6], opsets=(17, 20))
def attention(g):
    x = g.LayerNormalization("x0", g.weight(6), g.weight(6))
    batch = g.Unsqueeze(g.Gather(g.Shape(x), 0), [0])
    heads = g.Reshape(g.dense(x, 6, 18), g.Concat(batch, [4, 2, -1], axis=0))
    q, k, v = g.Split(g.Transpose(heads, perm=[0, 2, 1, 3]), [3, 3, 3], axis=-1, outputs=3)
    scores = g.Softmax(g.Div(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), g.Sqrt(3.0)))
    return with_axes(g, "ReduceMean", g.Erf(g.MatMul(scores, v)), [2], since=18, keepdims=0)


@kind([1, 3, 6], opsets=(11, 13))
def indexing(g):
    x = g.Concat(g.Slice("x0", [-1], [-99], [2], [-2]), g.Gather("x0", [-1, 0], axis=-1), axis=2)
    x = g.Div(g.Pow(x, 2.0), with_axes(g, "ReduceSum", g.Exp(x), [1]))
    ones = g.ConstantOfShape(g.Shape(x), value=numpy_helper.from_array(np.ones(1, np.float32)))
    x = g.Max(
        g.Sin(x),
        g.Neg(g.Cos(g.Mul(ones, x))),
        g.Constant(value=numpy_helper.from_array(g.weight(5))),
    )
    return with_axes(g, "Squeeze", x, [0])


@kind([1, 8], opsets=(13,))
def data_that_decides_a_slice(g):
    start = g.Cast(g.Greater(g.Gather(g.Reshape("x0", [8]), [0]), 0.0), to=TensorProto.INT64)
    part = g.Slice("x0", start, g.Add(start, [3]), [1])
    return g.ScatterND(part, [[0, 1]], [7.0])


@kind([1, 6], opsets=(13,))
def quantised(g):
    scale, zero = 0.05, np.int8(3)
    return g.DequantizeLinear(g.QuantizeLinear("x0", scale, zero), scale, zero)


@kind([1, 3], [1, 2, 2], opsets=(13,))
def two_inputs_and_outputs(g):
    joint = g.Concat("x0", g.Flatten("x1"), axis=1)
    return g.dense(joint, 7, 2), g.Softplus(joint)


def saved(name, folder):
    build, shapes, options = KINDS[name]
    g = Graph(*shapes, **options)
    outputs = build(g)
    path = g.save(folder / "net.onnx", *([outputs] if isinstance(outputs, str) else outputs))
    sizes = [np.prod([n for n in shape if n != "batch"]) for shape in shapes]
    return path, [torch.tensor(g.random.normal(size=(3, n)).astype(g.dtype)) for n in sizes]


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_agrees_with_onnxruntime_and_has_a_gradient(name, tmp_path):
    path, inputs = saved(name, tmp_path)
    model = dl2c.load_onnx(path)
    for own in (model, model.dl2c_reference()):
        outputs = own(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        for row in range(3):
            expected = run_onnxruntime(path, *(x[row].numpy() for x in inputs))
            for output, wanted in zip(outputs, expected, strict=True):
                wanted = torch.tensor(wanted[0] if wanted.ndim > 1 == len(wanted) else wanted)
                torch.testing.assert_close(output[row], wanted, atol=2e-5, rtol=1e-4)
    outputs = model(inputs[0].requires_grad_(), *inputs[1:])
    (slope,) = torch.autograd.grad(
        (outputs[0] if isinstance(outputs, tuple) else outputs)[0].flatten()[-1], inputs[0]
    )
    assert slope[0].any() and not slope[1:].any()


@pytest.mark.filterwarnings("ignore")
def test_the_conformance_cases_of_onnx_give_the_right_value_or_are_refused(tmp_path):
    passed = set()
    for case in collect_testcases(None):
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        are_arrays = all(isinstance(x, np.ndarray | np.generic) for x in [*inputs, *outputs])
        operator = operator_of(graph.node[0])
        if len(graph.node) > 1 or operator not in OPERATORS or not are_arrays:
            continue
        if not inputs[0].size or inputs[0].dtype not in ("f4", "f8", "i1", "u1", "i4", "i8", "?"):
            continue
        for given, value in zip(graph.input[1:], inputs[1:], strict=True):
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), given.name))
        (tmp_path / "case.onnx").write_bytes(case.model.SerializeToString())
        try:
            results = dl2c.load_onnx(tmp_path / "case.onnx")(torch.tensor(np.stack(inputs[:1] * 2)))
        except ValueError as error:
            assert "supported" in str(error), case.name
            continue
        results = results if isinstance(results, tuple) else [results]
        for result, wanted in zip(results, outputs, strict=True):
            result = result[1].detach().squeeze().numpy()
            np.testing.assert_allclose(result, wanted.squeeze(), 1e-3, 1e-4, err_msg=case.name)
        passed.add(operator)
    # Their cases have other types, sequences or more outputs. Other domains have few cases.
    untested = {name for name in set(OPERATORS) - passed if "." not in name and "Seq" not in name}
    assert untested <= {"Cast", "CastLike", "LayerNormalization"}


def test_opset_6_with_its_own_broadcasting_and_weights_among_the_inputs(tmp_path):
    g = Graph([1, 3], opset=6)
    weight, bias = g.weight(3, 2), g.weight(2)
    model = g.model(g.Relu(g.Add(g.MatMul("x0", weight), bias, broadcast=1)))
    model.ir_version = 3
    model.graph.output[0].CopyFrom(
        helper.make_tensor_value_info(model.graph.output[0].name, 1, [1, 2])
    )
    model.graph.input.extend(helper.make_tensor_value_info(x.name, 1, x.dims) for x in g.constants)
    (tmp_path / "old.onnx").write_bytes(model.SerializeToString())
    x, net = torch.randn(4, 3), dl2c.load_onnx(tmp_path / "old.onnx")
    for own in (net, net.dl2c_reference()):
        torch.testing.assert_close(own(x), (x @ torch.tensor(weight) + torch.tensor(bias)).relu())


def test_a_model_exported_for_a_batch_of_four_takes_any(tmp_path):
    g = Graph([4, 3])
    net = dl2c.load_onnx(g.save(tmp_path / "net.onnx", g.Reshape(g.Neg("x0"), [4, 3, 1])))
    for count in (1, 6):
        x = torch.randn(count, 3)
        assert torch.equal(net(x), -x[..., None])
        assert torch.equal(net.dl2c_reference()(x), -x[..., None])
    recording, _ = record(lambda given: [net(*given)], [x[:1]])
    assert all(
        math.prod(step.shape or ()) <= 3 for step in recording.operations
    )  # so nothing is padded


def test_a_model_whose_samples_meet_keeps_its_batch_of_four(tmp_path):
    g = Graph([4, 3])
    net = dl2c.load_onnx(g.save(tmp_path / "net.onnx", g.Softmax("x0", axis=0)))
    x = torch.randn(8, 3)
    torch.testing.assert_close(net(x), x.view(2, 4, 3).softmax(1).view(8, 3))


def test_it_trains_under_a_rule_and_its_reference_follows(tmp_path):
    path, (x,) = saved("resnet-13", tmp_path)
    net = dl2c.load_onnx(path)
    assert len(list(net.parameters())) == 7  # and not the two statistics of the BatchNorm
    rule = dl2c.compile("model N -> logits[3] input x: real[192] constraint c: class(N(x)) = 1").c
    optimiser = torch.optim.Adam(net.parameters(), 0.05)
    assert not rule(N=net, x=x).satisfied.all()
    for _ in range(30):
        optimiser.zero_grad()
        rule(N=net, x=x).loss.mean().backward()
        optimiser.step()
    fresh = dl2c.load_onnx(path)
    fresh.load_state_dict(net.state_dict())
    twins = fresh, copy.deepcopy(net), pickle.loads(pickle.dumps(net)), net.dl2c_reference()
    for twin in twins:
        assert rule(N=twin, x=x).satisfied.all()
        torch.testing.assert_close(twin(x), net(x), atol=1e-4, rtol=1e-4)
    assert net.double()(x).dtype is torch.float64


def test_values_and_weights_go_by_their_names_in_the_file(tmp_path):
    g = Graph([1, 2])
    hidden = g.MatMul("x0", g.named(np.eye(2) * 3, "fc.weight"), name="/fc/out.0")
    net = dl2c.load_onnx(g.save(tmp_path / "net.onnx", g.Neg(hidden, name="training")))
    text = 'find z[2] where N(z).layer("/fc/out.0")[1] > 6 return z[1], N.weight("fc.weight")'
    z, weight = dl2c.query(text, {"N": net}, seed=0).returned
    assert z > 2 and weight.tolist() == [[3, 0], [0, 3]]


def test_faults_are_named(tmp_path, monkeypatch):
    g = Graph([1, 4])
    with pytest.raises(ValueError, match="unsupported ONNX operators: Det, Hardmax"):
        dl2c.load_onnx(g.save(tmp_path / "a.onnx", g.Det(g.Hardmax("x0"))))
    g = Graph([1, 4])
    with pytest.raises(ValueError, match=r"operator Relu is unsupported.*slope"):
        dl2c.load_onnx(g.save(tmp_path / "a.onnx", g.Relu("x0", slope=1.0)))
    g = Graph([1, 4])
    path = g.save(tmp_path / "a.onnx", g.Relu("x0"))
    with pytest.raises(ValueError, match=r"x0 has shape \[1, 4\].*shape \[5\]"):
        dl2c.load_onnx(path)(torch.ones(2, 5))
    whole, packed = path.read_bytes(), tmp_path / "a net.onnx.gz"
    packed.write_bytes(gzip.compress(whole))
    assert dl2c.load_onnx(packed)(-torch.ones(2, 4)).tolist() == [[0] * 4] * 2
    monkeypatch.setattr(reading, "MAX_UNPACKED", 1000)
    for content, message in [
        (gzip.compress(bytes(1001)), "more than 1,000 bytes"),
        (gzip.compress(whole)[:-9], "not a whole gzip"),
        (gzip.compress(whole[:-9]), "not a whole ONNX model"),
        (gzip.compress(b""), "not an ONNX model"),
    ]:
        packed.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            dl2c.load_onnx(packed)
