"""A model whose slope is zero, NaN or absent is searched about as well as one that shows it."""

from functools import cache

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import dl2c
from helpers import rule

DECLARATIONS = "model N -> real[10] input x: real[64] input y: int"
ROBUST = "forall z[64]: normInf(z - x) <= 0.08 and z in [0, 1] -> class(N(z)) = y"


@cache
def trained():
    torch.manual_seed(0)
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    net = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimiser.step()
    return net, x[:200], y[:200]


HIDDEN = {
    "no_grad": torch.no_grad()(lambda net, z: net(z)),
    "8 bits": lambda net, z: net((z * 255).round() / 255),
    "bytes": lambda net, z: net((z * 255 + 0.5).byte() / 255),
    "NaN": lambda net, z: net(torch.where(z > 5, (z - 5).sqrt(), z)),
    "saturated": lambda net, z: (1000 * net(z)).softmax(1),
    "saturated logarithms": lambda net, z: (1000 * net(z)).softmax(1).clamp(min=1e-9).log(),
    "mostly detached": lambda net, z: net(z).detach() * 1.01 - 0.01 * net(z),
    "NumPy": lambda net, z: net(torch.tensor(z.numpy())).detach(),
    "NumPy with a false slope": lambda net, z: (
        net(torch.tensor(z.detach().numpy())) + 1e-6 * z[:, :10]
    ),
    "a branch": lambda net, z: net(z.detach() if z.max() < 9 else z),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_an_audit_is_within_three_points_of_the_truth(name):
    (net, x, y), c = trained(), rule(DECLARATIONS, ROBUST)
    true, found = (
        dl2c.audit(c, (x, y), N=model)["c"].satisfied
        for model in (net, lambda z: HIDDEN[name](net, z))
    )
    assert 0.2 < true < 0.8 and found <= true + 0.03


@pytest.mark.parametrize("name", ["no_grad", "8 bits", "NaN", "saturated", "NumPy"])
def test_a_training_call_changes_method_too(name):
    (net, x, y), c = trained(), rule(DECLARATIONS, ROBUST)
    true, found = (
        c(N=model, x=x, y=y).satisfied.float().mean()
        for model in (net, lambda z: HIDDEN[name](net, z))
    )
    assert found <= true + 0.05


@pytest.mark.parametrize("name", ["no_grad", "8 bits", "saturated", "NumPy"])
def test_so_does_a_query(name):
    net, x, _ = trained()
    text = (
        "model N -> real[10] find z[64] where normInf(z - v) <= 0.3, z in [0, 1], class(N(z)) = 7"
    )
    answer = dl2c.query(text, {"N": lambda z: HIDDEN[name](net, z), "v": x[0]}, timeout=20, seed=0)
    assert answer.found and answer.evaluations < 100 and net(answer.values["z"]).argmax() == 7


def test_a_variable_that_only_moves_the_region_of_another_gets_its_slope():
    near = "z in [0, 1] and normInf(z - x) <= 0.05 and normInf(w - z) <= 0.03 and w in [0, 1]"
    (net, x, y), both = trained(), f"forall z[64], w[64]: {near} -> class(N(w)) = y"
    true, found = (
        dl2c.audit(rule(DECLARATIONS, text), (x, y), N=net)["c"].satisfied
        for text in (ROBUST, both)
    )
    assert found <= true + 0.03


@pytest.mark.parametrize(
    "formula",
    [
        "abs(N(z)[y] - 1) >= 0.001",
        "abs(N(z)[0] - x[20]) <= 0.01 -> abs(N(z)[1]) >= 0.01",
        "class(N(z)) = y -> softmax(N(z))[y] >= 0.4",
    ],
)
def test_an_audit_hits_a_narrow_target_among_many_elements(formula):
    net, x, y = trained()
    c = rule(DECLARATIONS, f"forall z[64] in [0, 1]: {formula}")
    assert dl2c.audit(c, {"x": x[:40], "y": y[:40]}, N=net)["c"].satisfied <= 0.05


@pytest.mark.parametrize(
    "step",
    [
        "d[64] in [-0.08, 0.08]: class(N(clamp(x + d",
        "int k[64] in [-20, 20]: class(N(clamp(x + k / 250",
    ],
)
def test_an_element_that_is_clamped_can_come_back(step):
    (net, x, y), texts = trained(), (ROBUST, f"forall {step}, 0, 1))) = y")
    true, found = (
        dl2c.audit(rule(DECLARATIONS, text), (x, y), N=net)["c"].satisfied for text in texts
    )
    assert found <= true + 0.02


def test_a_probability_that_the_rule_takes_may_saturate():
    c = rule(
        "model N -> logits[2] input x: real[50] param least = 0.9",
        "forall z[50] in [0, 1]: N(z).p[0] >= least",
    )
    w = torch.randn(50)
    gap = 20 * (w.relu().sum() - 0.5)
    assert not c(N=lambda z: torch.stack([gap - 20 * z @ w, 0 * z[:, 0]], 1)).satisfied


def test_a_few_free_elements_among_many_are_sampled_whatever_a_point_costs():
    def model(z):
        return torch.tensor((z.detach().numpy()[:, :2] // 1 != [11, 23]).any(1)).float()

    text = "model N -> real find z[9000] where z[:2] in [0, 31.9], z[2:] = 0.5, N(z) <= 0.5"
    answer = dl2c.query(text, {"N": model}, timeout=30, seed=0)
    assert answer.found and answer.evaluations < 300


@pytest.mark.parametrize("width", [100, 400, 1000])
def test_a_query_with_few_elements_runs_on_a_model_of_any_size(width):
    """The last layer has no bounds, so that no proof ends the search early."""
    layers = nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.Linear(width, 2)
    net = nn.Sequential(*layers, nn.Softshrink(1e-3))
    answer = dl2c.query("find z[4] in [0, 1] where N(z)[0] >= 50", {"N": net}, timeout=0.3, seed=0)
    assert answer.status == "not_found" and answer.evaluations > 3
