"""One kernel climbs a dense network as the torch code does, and never climbs a stale one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dl2c_runtime.fast_path import FallbackWarning, FastPath
from dl2c_runtime.network.bfloat16_rewrite import has_instructions
from dl2c_runtime.searching.history import TIERS
from dl2c_runtime.strategies import ascent, whole_climb
from helpers import rule

DECLARED = "model N -> real[3] input x: real[5] param e = 0.2"
NEAR = "forall z[5]: normInf(z - x) <= e"


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.first, self.last, self.wiring = nn.Linear(5, 29), nn.Linear(29, 3, bias=False), wiring
        self.norm, self.layer_norm, self.gain = nn.BatchNorm1d(29), nn.LayerNorm(29), 1.0
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.layer_norm.weight):
            tensor.data.normal_()
        self.eval()

    def forward(self, x):
        return self.last(self.wiring(self, self.first((x - torch.arange(5) / 9) / 0.5))) * self.gain


def outcome(constraint, model, x, **options):
    """The result, and whether one kernel took its steps."""
    before = TIERS["whole"]
    result = constraint.options(**{"steps": 4, "seed": 0} | options)(N=model, x=x)
    return result, TIERS["whole"] > before


@pytest.mark.parametrize(
    ("wiring", "region"),
    [
        (lambda m, h: F.elu(m.norm(h).relu_() - h).tanh() * F.leaky_relu(-h, 0.3), "normInf"),
        (
            lambda m, h: F.gelu(m.layer_norm(h)) + F.gelu(h, approximate="tanh") / h.sigmoid(),
            "norm2",
        ),
        (lambda m, h: (F.silu(h) * 3).softmax(1) + F.hardtanh(h).log_softmax(-1), "norm1"),
    ],
)
def test_it_ends_where_the_torch_code_does(wiring, region):
    formula = f"forall z[5]: {region}(z - x) <= e and z in [0, 1] -> N(z)[0] + z[1] < N(z)[1] - 99"
    model, x = Wired(wiring), torch.rand(37, 5)
    (found, is_whole), (expected, _) = (
        outcome(rule(DECLARED, formula, backend), model, x) for backend in ("auto", "torch")
    )
    assert is_whole
    torch.testing.assert_close(found.witness["z"], expected.witness["z"], atol=1e-4, rtol=0)


def test_it_follows_each_change_to_the_model():
    """On a linear model the worst case has a closed form."""
    model, x = Wired(lambda m, h: m.norm(h)), torch.rand(20, 5)
    constraint = rule(DECLARED, f"{NEAR} -> N(z)[0] <= -99", "auto")
    for change in (
        lambda: None,
        lambda: model.first.weight.data.normal_(),
        lambda: setattr(model.last, "weight", nn.Parameter(torch.randn(29, 3).T)),
        lambda: model.norm.running_var.uniform_(0.1, 9),
        lambda: setattr(model, "gain", -2.0),
        lambda: model.first.register_forward_hook(lambda *given: -given[-1]),
    ):
        change()
        result, is_whole = outcome(constraint, model, x)
        slope = torch.autograd.grad(model(z := x.clone().requires_grad_())[:, 0].sum(), z)[0]
        assert is_whole
        torch.testing.assert_close(result.witness["z"], x + 0.2 * slope.sign())


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, h: h if len(h) < 4 else -h,
        lambda m, h: h if h.mean() > 0 else -h,
        lambda m, h: h / len(h),
        lambda m, h: h.detach(),
        lambda m, h: (h - 99).relu(),
    ],
)
def test_a_model_that_it_would_misread_runs_as_it_is(wiring):
    constraint = rule(DECLARED, f"{NEAR} -> N(z)[0] <= -99", "auto")
    model, x = Wired(wiring), torch.rand(20, 5)
    (first, is_whole), (second, _) = (outcome(constraint, model, x) for _ in range(2))
    assert not is_whole and torch.equal(first.witness["z"], second.witness["z"])


def test_a_wrong_step_is_caught(monkeypatch):
    def wrong(self, *given, launch=whole_climb.WholeClimb.__call__):
        return launch(self._replace(step=self.step._replace(upper=self.step.upper - 0.1)), *given)

    monkeypatch.setattr(whole_climb, "PATH", FastPath("the kernel"))
    monkeypatch.setattr(ascent.WholeClimb, "__call__", wrong)
    constraint = rule(DECLARED, f"{NEAR} -> N(z)[0] <= -98", "auto")
    with pytest.warns(FallbackWarning, match="next point"):
        assert not outcome(constraint, Wired(lambda m, h: m.norm(h)), torch.rand(20, 5))[1]


def test_it_follows_each_change_to_a_stack_of_torchs_own_layers():
    model = nn.Sequential(nn.Linear(5, 9), nn.LeakyReLU(1.0), nn.BatchNorm1d(9), nn.Linear(9, 3))
    x, constraint = torch.rand(20, 5) + 9, rule(DECLARED, f"{NEAR} -> N(z)[0] <= -999", "auto")
    model[0].weight.data.abs_().neg_()  # so the model is linear wherever the search goes
    for change in (
        model.eval,
        lambda: setattr(model[1], "negative_slope", -0.5),
        lambda: setattr(model[3], "weight", nn.Parameter(torch.randn(3, 9))),
        lambda: model.__setitem__(1, nn.Identity()),
        lambda: model[2].register_forward_hook(lambda *given: -given[-1]),
    ):
        change()
        result, is_whole = outcome(constraint, model, x)
        slope = torch.autograd.grad(model(z := x.clone().requires_grad_())[:, 0].sum(), z)[0]
        assert is_whole
        torch.testing.assert_close(result.witness["z"], x + 0.2 * slope.sign())


@pytest.mark.skipif(not has_instructions(), reason="this processor has no bfloat16 products")
@pytest.mark.parametrize("radius", [0.2, 1e-4])
def test_large_matrices_in_bfloat16_reach_the_worst_case_of_a_linear_model(radius, monkeypatch):
    narrowed = []

    def launch(self, *given, launch=whole_climb.WholeClimb.__call__):
        narrowed.append(self.program.narrowed)
        return launch(self, *given)

    monkeypatch.setattr(whole_climb.WholeClimb, "__call__", launch)
    model, x = nn.Sequential(nn.Linear(301, 131), nn.Linear(131, 3)), torch.rand(21, 301)
    formula = f"forall z[301]: normInf(z - x) <= {radius:f} -> N(z)[0] <= -9"
    result, is_whole = outcome(
        rule("model N -> real[3] input x: real[301]", formula, "auto"), model, x
    )
    most = radius * (model[1].weight[0] @ model[0].weight).abs().sum()
    gains = (model(result.witness["z"]) - model(x))[:, 0]
    assert is_whole and all(narrowed) and (gains > 0.995 * most).all()


@pytest.mark.parametrize("may_narrow", [True, False])
def test_a_large_weight_that_is_used_twice_climbs_as_high_beside_a_nan(may_narrow, monkeypatch):
    class Tied(nn.Linear):
        def forward(self, x):
            return super().forward(super().forward(x).tanh() + x)

    monkeypatch.setattr(whole_climb, "has_instructions", lambda: may_narrow and has_instructions())
    declared = "model N -> real[183] input x: real[183]"
    formula = "forall z[183]: normInf(z - x) <= 0.05 -> N(z)[0] <= -9"
    model, x, fast = Tied(183, 183), torch.rand(21, 183), rule(declared, formula, "auto")
    outcome(fast, model, x)
    x[3, -1] = torch.nan
    (found, is_whole), (expected, _) = (
        outcome(own, model, x) for own in (fast, rule(declared, formula, "torch"))
    )
    assert is_whole and not found.satisfied.any()
    torch.testing.assert_close(found.loss, expected.loss, rtol=0, atol=2e-3, equal_nan=True)
