"""A replayed search gives what an eager one gives, whatever changes between calls."""

import gc
import threading
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

import dl2c
import fake_cuda
from dl2c_runtime import torch_internals
from dl2c_runtime.fast_path import FallbackWarning
from dl2c_runtime.replaying import device, networks, replays
from dl2c_runtime.replaying.rehearsal import Rehearsal
from dl2c_runtime.searching import search
from dl2c_runtime.searching.history import TIERS
from dl2c_runtime.strategies import ascent, fused_step, step_loops
from helpers import mlp

pytestmark = pytest.mark.filterwarnings("error::dl2c_runtime.fast_path.FallbackWarning")
BOX = "normInf(z - x) <= eps"
QUERY = "model N -> real[3] find z[8] where z in [0, 1], N(z)[0] in [0.1, 0.10001], N(z)[1] < 0"


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(replays, "CAPTURE_PRICE", 0)
    return fake_cuda.install(monkeypatch)


def constraint(region=BOX, backend="auto", **options):
    spec = f"""
    model N -> logits[3]  input x: real[8]  input y: int  param eps = 0.3  param gap = 0.0
    constraint c: forall z[8]: {region} -> N(z).p[y] >= gap + 0.2
    """
    return dl2c.compile(spec, backend=backend).c.options(**{"steps": 4, "seed": 0} | options)


def data(size=5):
    return {"x": torch.rand(size, 8), "y": torch.randint(0, 3, [size])}


def is_replayed(c, **given):
    """Also checks that the result is that of a search with no graphs."""
    before = TIERS["replayed"]
    found = c(**given)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search.Search, "_replays", lambda *given, **named: None)
        expected = c(**given)
    torch.testing.assert_close((found.witness, found.loss), (expected.witness, expected.loss))
    return TIERS["replayed"] > before


class Net(nn.Module):
    def __init__(self, change=lambda self, x: x):
        super().__init__()
        self.body, self.change, self.scale = mlp(8, 3), change, 1.0
        self.helper = SimpleNamespace(shift=torch.zeros(8))
        self.register_buffer("weights", torch.ones(8))

    def forward(self, x):
        return self.body(self.change(self, x) * self.weights + self.helper.shift) * self.scale


@pytest.mark.parametrize(
    "region",
    [
        BOX,
        "norm2(z - x) <= eps and z in [0, 1]",
        "norm1(z - x) <= eps",
        "z >= x",
        f"{BOX} and sum(z * z) <= 3",
        f"{BOX} and N(z * z)[0] <= 0.1",
    ],
)
def test_new_data_weights_and_params_need_no_new_capture(cuda, region):
    c, net = constraint(region), Net()
    assert is_replayed(c, N=net, **data())
    net.body[1].weight.data.neg_()
    assert is_replayed(c, N=net, **data(), eps=0.5, gap=0.05)
    assert len(cuda.graphs) == 1


CHANGES = {
    "a weight moves": lambda net: setattr(net.body[1].weight, "data", torch.randn(16, 8)),
    "a number changes": lambda net: setattr(net, "scale", -1.0),
    "a helper gets a new tensor": lambda net: setattr(net.helper, "shift", torch.randn(8)),
    "a helper's tensor is updated": lambda net: net.helper.shift.normal_(),
    "a buffer is updated": lambda net: net.weights.normal_(),
    "a layer is replaced": lambda net: net.body.__setitem__(2, nn.Sigmoid()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_replay_never_uses_stale_data(cuda, change, is_hidden):
    c, net = constraint(), Net()
    model = (lambda x: net(x)) if is_hidden else net
    assert is_replayed(c, N=model, **data())
    CHANGES[change](net)
    assert is_replayed(c, N=model, **data())


def test_a_replay_follows_an_attachment(cuda):
    rule = dl2c.compile("""
        model N -> logits[3]  input x: any  input on: bool
        augment a strength 2: on -> not class(N(x)) = 1
    """).a
    c, net = constraint(), mlp(8, 3)
    with rule.attach(net, on=torch.arange(5) < 1) as attachment:
        assert is_replayed(c, N=net, **data())
        attachment.update(on=torch.arange(5) >= 1)
        assert is_replayed(c, N=net, **data())
    assert len(cuda.graphs) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_search_follows_torchscript_weights_that_move(cuda):
    c, net = constraint(), torch.jit.script(mlp(8, 3))
    for _ in range(3):
        is_replayed(c, N=net, **data())  # which checks the result either way
        for weight in net.parameters():
            weight.data = torch.randn_like(weight)


def test_spectral_norm_needs_one_capture(cuda):
    c, net = constraint(), mlp(8, 3)
    nn.utils.spectral_norm(net[1])
    for _ in range(3):
        net.train()(torch.rand(2, 8))  # which makes a new weight
        assert is_replayed(c, N=net.eval(), **data())
    assert len(cuda.graphs) == 1


def test_it_replays_attention_convolutions_and_autocast(cuda):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    convolution = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.LeakyReLU(inplace=True)
    for shape, layers in (((2, 4), [layer]), ((2, 2, 2), convolution)):
        net = nn.Sequential(nn.Unflatten(1, shape), *layers, mlp(8, 3)).eval()
        assert is_replayed(constraint(), N=net, **data())
    c, net = constraint(), Net()
    for is_on in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            assert is_replayed(c, N=net, **data())


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, slope: slope)


ELSEWHERE = torch.ones(1, device="meta")
ZOO = {
    "reads a value": lambda net, x: x * (1 if x.sum() > 0 else 2),
    "has a shape that depends on the data": lambda net, x: x + x[x > 0.5].sum(),
    "leaves torch": lambda net, x: x + x.detach().numpy().mean(),
    "has its own backward pass": lambda net, x: StraightThrough.apply(x * 9),
    "reads a sparse tensor": lambda net, x: (torch.eye(8).to_sparse() @ x.T).T,
    "draws numbers": lambda net, x: x + 0 * torch.rand_like(x),
    "solves a system": lambda net, x: x @ torch.linalg.inv(torch.eye(8)),
    "reads another device": lambda net, x: (ELSEWHERE + 1, x)[1],
}


@pytest.mark.parametrize("kind", ZOO)
def test_a_model_that_a_graph_cannot_hold_runs_as_it_is(cuda, kind):
    assert not is_replayed(constraint(), N=Net(ZOO[kind]), **data())
    assert not cuda.graphs


@pytest.mark.parametrize("region", [BOX, "norm2(z - x) <= eps"])
def test_a_graph_holds_the_fused_step(cuda, monkeypatch, region):
    launch, before = step_loops.launch, TIERS["replayed and fused"]

    def captured(*given):
        launch(*given)
        if isinstance(graph := _get_current_dispatch_mode(), fake_cuda.Graph):
            graph.operations.append((launch, (given, {}), None))

    monkeypatch.setattr(step_loops, "launch", captured)
    monkeypatch.setattr(fused_step, "has_llvm", lambda: True)
    monkeypatch.setattr(
        torch_internals, "is_observed", lambda: isinstance(_get_current_dispatch_mode(), Rehearsal)
    )
    c, net = constraint(region), Net()
    for _ in range(2):
        is_replayed(c, N=net, **data())
    assert TIERS["replayed and fused"] == before + 6 and len(cuda.graphs) == 1
    assert launch in [operation[0] for operation in cuda.graphs[0].operations]


def test_a_sparse_attribute_is_harmless(cuda):
    net = Net()
    net.unused = torch.eye(3).to_sparse()
    assert is_replayed(constraint(), N=net, **data())


def test_a_step_that_reads_the_host_is_refused():
    x = torch.ones(3, device="meta")
    for step, obstacle in ((lambda: x * 2, False), (lambda: x[torch.tensor([0])], True)):
        with Rehearsal(x.device) as rehearsal:
            step()
        assert bool(rehearsal.obstacle) == obstacle


@pytest.mark.parametrize(
    "region", [BOX, "norm1(z - x) <= eps", "norm2(z) <= 1 and z >= 0", "z >= x"]
)
def test_a_step_on_a_device_keeps_off_the_host(region, monkeypatch):
    step, obstacles = ascent.Ascent.step, []

    def rehearsed(self):
        with Rehearsal(torch.device("meta")) as rehearsal:
            step(self)
        obstacles.append(rehearsal.obstacle)

    c, net = constraint(region, steps=1, seed=None), mlp(8, 3).to("meta")
    given = {name: x.to("meta") for name, x in data().items()}
    c(N=lambda x: net(x), **given)  # which copies the rule's tables to the device
    monkeypatch.setattr(ascent.Ascent, "step", rehearsed)
    c(N=lambda x: net(x), **given)
    assert obstacles == [None]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("region", [BOX, "norm2(z - x) <= eps"])
def test_a_real_graph_follows_every_change(region, monkeypatch):
    monkeypatch.setattr(replays, "CAPTURE_PRICE", 0)
    with torch.device("cuda"):
        c, net = constraint(region), Net()
        for change in CHANGES.values():
            assert is_replayed(c, N=net, **data())
            change(net)


def test_no_rank_makes_a_pass_of_its_own_through_a_sharded_model(cuda, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(networks, "record", lambda *given: pytest.fail("an extra pass"))
    net = type("Sharded", (Net,), {"__module__": "torch.distributed.fsdp.wrapper"})()
    for model in (net, nn.Sequential(net), lambda x: net(x)):
        assert not is_replayed(constraint(), N=model, **data())


def caught(c, **given):
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert not any([is_replayed(c, **given), is_replayed(c, **given)])
    assert [x.category for x in seen] == [FallbackWarning]
    return str(seen[0].message)


@pytest.mark.parametrize("fault", [lambda graph: None, lambda graph: 1 / 0], ids=["empty", "fails"])
def test_a_first_replay_is_checked(cuda, monkeypatch, fault):
    monkeypatch.setattr(fake_cuda.Graph, "replay", fault)
    assert "CUDA graph" in caught(constraint(), N=Net(), **data())


def go_stale(cuda):
    """The graphs keep the weights that they have now."""
    for graph in cuda.graphs:
        for place, (func, (args, kwargs), result) in enumerate(graph.operations):
            if func is torch.ops.aten.addmm.default:
                graph.operations[place] = func, ((args[0].clone(), *args[1:]), kwargs), result


def test_a_stale_replay_is_caught(cuda):
    c, net = constraint(), Net()
    assert is_replayed(c, N=net, **data())
    go_stale(cuda)
    net.body[3].bias.data.normal_()
    assert "other margins" in caught(c, N=net, **data())


def test_an_explicit_backend_raises_and_torch_never_replays(cuda, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(fake_cuda.Graph, "replay", lambda graph: None)
    assert not is_replayed(constraint(backend="torch"), N=Net(), **data())
    with pytest.raises(RuntimeError, match="CUDA graph"):
        constraint(backend="triton")(N=Net(), **data(2))


def test_a_failed_capture_leaves_cuda_as_it_was(cuda):
    cuda.uncapturable, stream = {torch.ops.aten.tanh.default}, cuda.stream
    assert "during capture" in caught(constraint(), N=Net(), **data())
    failed, blank = cuda.graphs
    assert cuda.stream is stream and cuda.ended == [failed.pool] and not blank.is_spoilt
    assert not is_replayed(constraint(), N=Net(), **data()) and len(cuda.graphs) == 2


def test_graphs_share_a_pool_and_a_stream_that_outlive_them(cuda, monkeypatch):
    monkeypatch.setattr(replays, "_KEPT_GRAPHS", 1)
    for size in (5, 4, 3):
        assert is_replayed(constraint(), N=Net(), **data(size))
    ((stream, _, mode),) = {(x.stream, x.pool, x.mode) for x in cuda.graphs}
    assert stream is not cuda.stream and mode == "thread_local"
    alive, cuda.graphs = [weakref.ref(x) for x in cuda.graphs], []
    gc.collect()
    assert [x() is not None for x in alive] == [True, False, True]


def test_each_device_has_its_own_stream_and_pool(cuda):
    for place in ("cpu", "meta"):
        device.graph_device(torch.device(place)).capture(lambda: None)
    assert [x.stream.device.type for x in cuda.graphs] == ["cpu", "meta"]
    assert cuda.graphs[0].pool is not cuda.graphs[1].pool


def test_a_call_on_another_stream_waits_for_the_last(cuda):
    c, net, first = constraint(), Net(), cuda.stream
    c(N=net, **data())
    with torch.cuda.stream(second := fake_cuda.Stream()):
        assert is_replayed(c, N=net, **data())
    assert second.awaited == [first]


def test_another_thread_may_wait_during_a_capture(cuda, monkeypatch):
    read, begin = [], fake_cuda.Graph.capture_begin

    def meanwhile(*given, **named):
        begin(*given, **named)
        (thread := threading.Thread(target=lambda: read.append(torch.ones(1).item()))).start()
        thread.join()

    monkeypatch.setattr(fake_cuda.Graph, "capture_begin", meanwhile)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: pytest.fail("global"))
    assert is_replayed(constraint(), N=Net(), **data()) and read == [1]


def test_memory_is_taken_in_the_first_call_or_never(cuda):
    c, net = constraint(), Net()
    assert [is_replayed(c, N=net, **data(size)) for size in (20, 7, 90, 20)] == [1, 1, 0, 1]


def test_captures_follow_the_work_done(cuda, monkeypatch):
    monkeypatch.setattr(replays, "CAPTURE_PRICE", 8)
    c, net = constraint(), Net()
    for step in range(20):
        net.scale = 1 + step / 100  # each call has another program
        c(N=net, **data())
    assert len(cuda.graphs) == 3


def test_an_audit_uses_few_sizes(cuda):
    net, given = mlp(8, 3), data(150)
    given["y"] = net(given["x"]).argmin(1)
    c = constraint("normInf(z - x) <= 0.6", adaptive=True)
    run = replays.Replays.run
    with pytest.MonkeyPatch.context() as patch:
        lanes = []
        patch.setattr(replays.Replays, "run", lambda *x: lanes.append(x[2].lanes) or run(*x))
        satisfied = c(N=net, **given).satisfied
    assert len(lanes) > 2 and set(lanes[:-1]) <= {8, 32, 128, 150} and cuda.replays
    assert 0 < satisfied.sum() < 150


def steep():
    net = mlp(8, 3)
    net[3].weight.data *= 40
    return net


def test_a_query_is_replayed_and_takes_the_same_path(cuda, monkeypatch):
    net, before = steep(), TIERS["replayed"]
    found = dl2c.query(QUERY, {"N": net}, seed=0)
    assert found.found and TIERS["replayed"] > before
    monkeypatch.setattr(search.Search, "_replays", lambda *given, **named: None)
    expected = dl2c.query(QUERY, {"N": net}, seed=0)
    assert found.evaluations == expected.evaluations
    torch.testing.assert_close(found.values, expected.values)


def test_a_querys_stale_replay_is_caught(cuda):
    net, text = steep(), QUERY + ", z[0] >= 0"
    assert dl2c.query(text, {"N": net}, seed=0).found
    go_stale(cuda)
    net[3].bias.data[0] -= 0.5
    with pytest.warns(FallbackWarning, match="other margins"):
        answer = dl2c.query(text, {"N": net}, seed=0)
    assert answer.found and abs(net(answer.values["z"][None])[0, 0] - 0.1) < 2e-5


class RefusesFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if any(getattr(x, "dtype", None) is torch.float64 for x in tree_leaves(result)):
            raise TypeError("this device has no float64")
        return result


@pytest.mark.parametrize("norm", [1, 2, "Inf"])
@pytest.mark.parametrize("radius", [0.0, 0.3])
def test_a_device_with_no_float64_searches_with_torch_code(norm, radius, monkeypatch):
    c, net, given = constraint(f"norm{norm}(z - x) <= eps and z in [0, 1]"), steep(), data()
    expected = c(N=net, **given, eps=radius)
    query = dl2c.compile(f"{QUERY}, norm{norm}(z) <= 5").query
    fake_cuda.pretend_to_be_a_device(monkeypatch)
    with RefusesFloat64():
        found = c(N=net, **given, eps=radius)
        answer = query(N=net, seed=0, timeout=20)
    offsets = found.witness["z"].double() - given["x"]
    assert offsets.norm(float(norm), 1).max() <= torch.tensor(radius)
    assert torch.equal(found.satisfied, expected.satisfied) and answer.found
