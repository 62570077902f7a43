"""How a loaded ONNX model takes its inputs, keeps its constants, and is traced and stored."""

import pickle

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import dl2c
from dl2c.onnx_models import evaluation, host_values
from helpers import TESTS
from onnx_graphs import Graph, assert_agrees, parsed

# Its shapes go through floats, and Resize and Pad need tables of positions.
SHAPED = """(float[b, 1, h, 2] x) => (float[b, n] y)
    <float half = {0.5}, int64[1] zero = {0}, int64[1] rest = {-1}, float[4] by = {1, 1, 2, 1},
     int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 0}, float[2, 2] w = {1, 2, 3, 4}> {
    p = Pad<mode = "reflect">(x, pads)
    r = Resize<mode = "linear">(p, , by)
    m = MatMul(r, w)
    s = Shape(m)
    f = Cast<to = 1>(s)
    g = Div(f, half)
    k = Mul(g, half)
    i = Cast<to = 7>(k)
    first = Gather(i, zero)
    target = Concat<axis = 0>(first, rest)
    ones = ConstantOfShape<value = float[1] {1}>(s)
    shifted = Add(m, ones)
    y = Reshape(shifted, target)
}"""


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.devices |= {x.device.type for x in [*args, result] if isinstance(x, torch.Tensor)}
        return result


def test_shapes_stay_on_the_host_and_constants_move_once(tmp_path, monkeypatch):
    net = parsed(tmp_path, SHAPED).to("meta")  # which has no elements to read
    x = torch.empty(3, 1, 4, 2, device="meta")
    assert net(x).shape == (3, 20) and net(x[:, :, :2]).shape == (3, 12)
    for module in (host_values, evaluation):
        monkeypatch.setattr(module, "untraced", None)
    with Recording() as recording:
        assert net(x).shape == (3, 20) and net(x[:1]).shape == (1, 20)
    assert recording.devices == {"meta"}


@pytest.mark.parametrize(
    "first_use",
    [
        lambda net, x: torch.inference_mode()(net)(x),
        lambda net, x: torch.func.jacrev(net)(x) is not None and net(x),
        lambda net, x: make_fx(net)(x * 0)(x),
        lambda net, x: torch.export.export(net, (x * 0,)).module()(x),
    ],
    ids=["inference mode", "torch.func", "make_fx", "export"],
)
def test_a_first_call_under_a_transform_is_right_and_leaves_nothing_behind(first_use, tmp_path):
    x = torch.randn(3, 1, 4, 2, dtype=torch.float64)
    wanted = parsed(tmp_path, SHAPED).dl2c_reference()(x).double()
    host_values._table.cache_clear()
    net = parsed(tmp_path, SHAPED).double()
    torch.testing.assert_close(first_use(net, x), wanted, atol=1e-5, rtol=1e-5)
    result = net(x.requires_grad_())
    result.sum().backward()
    torch.testing.assert_close(result, wanted, atol=1e-5, rtol=1e-5)


def test_the_input_types_are_those_that_the_graph_sees(tmp_path):
    net = parsed(
        tmp_path,
        """(float16[1, 1] a, uint8[1, 1] b) => (float[1, 2] y) {
        c = Cast<to = 1>(a)  d = Cast<to = 1>(b)  y = Concat<axis = 1>(c, d) }""",
    )
    x = torch.tensor([[0.1], [10.7]], dtype=torch.float64)
    for wanted in (torch.float16, torch.float64):
        assert net.dl2c_input_dtypes() == [wanted, torch.uint8]
        for own in (net, net.dl2c_reference()):
            assert own(x, x).tolist() == [[x[i].to(wanted).item(), 10 * i] for i in range(2)]
        net.double()


def test_an_input_with_an_initializer_may_be_given(tmp_path):
    net = parsed(
        tmp_path, "(float[2] w = {2, 3}, float[1, 2] x) => (float[1, 2] y) {y = Mul(x, w)}"
    )
    x = torch.tensor([[1.0, 1], [5, 7]])
    assert len(net.dl2c_input_dtypes()) == 1 and len(net.dl2c_input_dtypes(2)) == 2
    for own in (net, net.dl2c_reference()):
        assert own(x).tolist() == own(None, x).tolist() == [[2, 3], [10, 21]]
        assert own(-x, x).tolist() == [[-1, -1], [-25, -49]]
    with pytest.raises(TypeError, match="x has no initializer"):
        net(x, None)


@pytest.mark.parametrize(
    ("axes", "sample", "seen"),
    [
        ("t", [3], [3]),
        ("b, 2", [2], [1, 2]),
        ("b, 2", [3, 2], [3, 2]),
        ("b, t", [5], [1, 5]),
        ("t, 1, 2", [4, 1, 2], [4, 1, 2]),
        ("t, 1, 2", [4, 2], [4, 1, 2]),
        ("t, batch, 2", [4, 2], [4, 1, 2]),
        ("b, 1, 2, 2", [4], [1, 1, 2, 2]),
    ],
)
def test_open_axes_take_their_sizes_from_the_sample(axes, sample, seen, tmp_path):
    net = parsed(tmp_path, f"(float[{axes}] x) => (int64[n] y) {{ y = Shape(x) }}")
    assert net(torch.ones(2, *sample)).tolist() == [seen] * 2
    assert net(torch.ones(0, *sample)).shape == (0, len(seen))


def test_only_weights_are_parameters(tmp_path):
    g = Graph([1, 2])
    x = g.Add(g.Mul("x0", g.named([0.2, 0.3], "spread")), g.named([1.0, 2.0], "mean"))
    x = g.Add(g.MatMul(x, g.Transpose(g.named(np.eye(2), "w"))), g.named([0.1, 0.2], "bias"))
    x = g.Mul(g.Mul(x, g.Sqrt(g.named([8.0], "scale"))), g.named([0.5, 2.0], "gain"))
    x = g.Mul(g.Add(x, g.named([0, -np.inf], "hidden")), g.named([1.0, 0.0], "kept"))
    ones, zeros = g.named([1.0, 1.0], "ones"), g.named([0.0, 0.0], "zeros")
    x = g.BatchNormalization(x, ones, g.named([0.0, 0.1], "shift"), zeros, ones)
    net = dl2c.load_onnx(g.save(tmp_path / "net.onnx", x))
    assert set(net.state_dict()) == {"w", "bias", "gain", "shift"}


@pytest.mark.parametrize(
    ("operator", "gates", "options"),
    [
        ("RNN", 1, {"activations": ["Relu", "LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", 3, {"linear_before_reset": 0}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.4}),
        ("LSTM", 4, {"clip": 0.4}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_with_lengths_and_first_states(operator, gates, options, tmp_path):
    g = Graph([4, 3, 2], opset=14)
    weights = [g.weight(2, gates * 5, 2), g.weight(2, gates * 5, 5), g.weight(2, gates * 10)]
    rest = [g.weight(2, 3, 5), g.weight(2, 15)] if operator == "LSTM" else []
    outputs = getattr(g, operator)(
        *["x0", *weights, np.int32([4, 2, 0]), g.weight(2, 3, 5), *rest],
        outputs=2 + bool(rest),
        hidden_size=5,
        direction="bidirectional",
        **options,
    )
    assert_agrees(g.save(tmp_path / "net.onnx", *outputs), g.weight(2, 4, 3, 2))


def test_branches_loops_and_sequences(tmp_path):
    parsed(
        tmp_path,
        """(float[1, 2] x) => (float[n, 2] rows, float[1, 2] y)
        <int64 three = {3}, bool go = {1}, float zero = {0}> {
        empty = SequenceEmpty()
        last, all = Loop<body = b (int64 i, bool on, float[1, 2] a, seq(float[1, 2]) s)
                => (bool still, float[1, 2] next, seq(float[1, 2]) more) {
            still = Identity(on)  next = Mul(a, x)  more = SequenceInsert(s, next)
        }>(three, go, x, empty)
        rows = ConcatFromSequence<axis = 0>(all)
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y = If<then_branch = t () => (float[1, 2] p) { p = Neg(last) },
               else_branch = e () => (float[1, 2] q) { q = Exp(x) }>(positive)
    }""",
    )
    assert_agrees(tmp_path / "net.onnx", np.float32([[1, 2], [-3, 1], [2, 0]]))


@pytest.mark.parametrize(
    ("kind", "body", "x", "wanted"),
    [
        ("int8", "y = MaxPool<kernel_shape = [2], pads = [1, 1]>(x)", [-7, -9], -7),
        ("float16", "s = Sign(x)  y = RMSNormalization(x, s)", [400, 400], 1),
        ("float16", "y = ReduceLogSum(x)", [60000, 60000], 11.695),
        ("int32", "y = ReduceMean(x)", [3, 4], 3),
        ("float", "a = Constant<value_int = 2>()  y = CumSum<exclusive = 1>(x, a)", [np.inf, 1], 0),
        ("float", "y = CastLike<saturate = 1>(x, x)", [2, 1], 2),
    ],
)
def test_narrow_types_and_spelled_out_defaults(kind, body, x, wanted, tmp_path):
    net = parsed(tmp_path, f"({kind}[1, 1, 2] x) => ({kind}[1, 1, n] y) {{ {body} }}", opset=23)
    assert net(torch.tensor([x, x])).flatten()[0].item() == pytest.approx(wanted, abs=0.01)


def test_a_query_is_refused_before_its_search_if_onnxruntime_cannot_confirm(tmp_path):
    graph = "(double[1, 1, 2] x) => (double[1, 1, 2] y) <double[1, 1, 1] w = {2}> {y = Conv(x, w)}"
    net = parsed(tmp_path, graph)
    assert net(torch.ones(1, 2)).tolist() == [[[2, 2]]]
    with pytest.raises(ValueError, match=r"onnxruntime cannot run this model.*Conv"):
        net.dl2c_reference()


def test_a_stored_model_and_its_state_keep_the_constants_that_were_trained(tmp_path):
    """Its release trained `scale` too. The model was made double, and its values were changed."""
    stored, state = pickle.loads((TESTS / "stored/onnx_model.pickle").read_bytes())
    fresh = parsed(
        tmp_path,
        """(float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}, float[1] scale = {0.5}>
        { h = MatMul(x, w)  y = Mul(h, scale) }""",
    )
    x = torch.ones(2, 2)
    assert fresh(x).tolist() == [[2, 3]] * 2
    fresh.load_state_dict(state)
    for net in (stored, fresh, fresh.dl2c_reference(), pickle.loads(pickle.dumps(fresh))):
        assert net(x).tolist() == [[18, 24]] * 2 and list(net.state_dict()) == ["w"]
    assert stored.dl2c_input_dtypes() == [torch.float64]
