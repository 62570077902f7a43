"""A rewritten graph gives the model's values, and a model that has no such graph runs as it is."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from dl2c_runtime import Call, Output
from dl2c_runtime.network.recording import record
from dl2c_runtime.network.runners import Networks, Traces

CALL = Call("N", ["z*"], [Output("N(z)", [])])


class Block(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.wiring = nn.Conv2d(2, 2, 3, padding=1), wiring
        self.norm, self.other = nn.BatchNorm2d(2), nn.BatchNorm2d(2)
        for norm in (self.norm, self.other):
            for tensor in (*norm.parameters(), norm.running_mean):
                tensor.data.normal_()
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.wiring(self, self.conv(x))


def through_view(model, h):
    h.view(len(h), 2, -1)[:, 0].neg_()
    return h


WIRINGS = {
    "plain": lambda m, h: F.relu(m.norm(h)).view(len(h), -1),
    "in place": lambda m, h: F.relu(m.norm(h).add_(h), inplace=True),
    "skip around the norm": lambda m, h: m.norm(h) + h,
    "skip around the relu": lambda m, h: (n := m.norm(h)).relu() + n,
    "relu first": lambda m, h: m.norm(torch.relu(h)),
    "two norms": lambda m, h: torch.cat([m.norm(h), m.other(h)], 1),
    "norms in a row": lambda m, h: m.other(m.norm(h)).relu(),
    "one weight twice": lambda m, h: m.other(m.conv(m.norm(h))),
    "returned too": lambda m, h: {"out": m.norm(h), "logits": h},
    "checkpointed": lambda m, h: checkpoint(m.norm, h, use_reentrant=False),
    "write through a view": through_view,
    "branch on the data": lambda m, h: h if h.mean() > 0 else -h,
    "branch on the batch": lambda m, h: h if len(h) < 4 else -h,
    "scaled by the batch": lambda m, h: h / len(h),
    "through NumPy": lambda m, h: h + torch.tensor(h.detach().numpy()),
    "own strides": lambda m, h: h.as_strided([len(h), 50], [50, 1]),
}


def assert_same(networks, model, batch):
    x = torch.randn(batch, 2, 5, 5, requires_grad=True)
    (found,), (expected,) = networks.fastest(CALL, model, [x]), CALL.forward(model, [x])
    slopes = (torch.autograd.grad(y.square().sum(), x) for y in (found, expected))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*slopes, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", WIRINGS)
def test_a_model_may_be_wired_anyhow_and_change_between_searches(name):
    model, traces = Block(None), Traces()
    for wiring in (name, "plain", name):
        model.wiring, networks = WIRINGS[wiring], Networks(traces, folds=True)
        model.norm.running_var = model.norm.running_var + 0.1
        model.conv.weight.neg_()
        for batch in (6, 5, 1):
            assert_same(networks, model, batch)


@pytest.mark.parametrize("name", ["plain", "in place", "checkpointed"])
def test_a_folded_network_has_no_norm(name):
    model, x, networks = Block(WIRINGS[name]), torch.randn(8, 2, 5, 5), Networks(Traces(), True)
    model.wiring = lambda m, h: (
        WIRINGS[name](m, m.conv(h)) if name != "in place" else m.norm(m.conv(h)).add_(h).relu_()
    )
    networks.fastest(CALL, model, [x])
    steps = record(lambda own: networks.fastest(CALL, model, own), [x])[0].operations
    assert not [step for step in steps if "batch_norm" in str(step.function)]


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, slope):
        return 0 * slope


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x * 255).round() / 255,
        lambda x: (x * 9).floor() + x.ceil() + x.sign(),
        lambda x: (x * 100).to(torch.uint8).float() / 100,
        lambda x: ((x * 16).long() + 1).clamp(0, 99) * 0.5,
        lambda x: torch.div(x, 0.1, rounding_mode="floor"),
        lambda x: (x > 0.5).float() - 2.0 * (x <= 0.1),
        lambda x: torch.where(x > 0.5, 1.0, -1.0),
        lambda x: torch.where(x > 5, (x - 5).sqrt(), x),
        lambda x: torch.stack([50 * x - 900, -50 * x], 2).softmax(2)[..., 0].clone(),
        lambda x: (1000 * x + 200).sigmoid(),
        lambda x: x.detach() * 2,
        torch.no_grad()(lambda x: x.exp()),
        Rounded.apply,
    ],
)
def test_smoothing_keeps_each_value_and_gives_a_rising_model_a_slope(model):
    x = torch.rand(7, 4, requires_grad=True)
    (found,) = Networks(Traces(), folds=False).smoothed(CALL, model, [x])
    assert torch.equal(found, model(x))
    assert (torch.autograd.grad(found.sum(), x)[0] > 0).all()
