"""Steps in bfloat16 find what exact steps do, also where a region is tiny or a margin is thin."""

import pytest
import torch
from torch import nn

from dl2c_runtime.network import bfloat16_rewrite, runners
from helpers import rule

pytestmark = pytest.mark.skipif(
    not bfloat16_rewrite.has_instructions(), reason="the CPU has no bfloat16"
)
DECLARED = "model N -> real input x: real[2, 6, 6] input e, limit: real"
FORMULA = "forall z[2, 6, 6]: normInf(z - x) <= e -> N(z) <= limit"


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1, groups=2)
        self.norm, self.last, self.activation = nn.BatchNorm2d(8), nn.Linear(72, 1), activation
        self.eval().requires_grad_(False)

    def forward(self, x):
        h = self.activation(self.norm(self.first(x)))
        return self.last(self.activation(self.second(h) + h).flatten(1))[:, 0]


@pytest.fixture
def passes(monkeypatch):
    """It gets an item for each convolution in bfloat16."""
    seen, forward = [], bfloat16_rewrite._Convolution.forward
    counted = staticmethod(lambda *given: seen.append(1) or forward(*given))
    monkeypatch.setattr(bfloat16_rewrite._Convolution, "forward", counted)
    monkeypatch.setattr(runners, "_FEWEST_NARROWED", 1)
    return seen


@pytest.mark.parametrize(
    ("radii", "is_rough"), [([0.1], True), ([1e-4], False), ([0.1] * 7 + [1e-4], True)]
)
def test_a_counterexample_by_a_hair_is_found(radii, is_rough, passes):
    """On a linear network the worst case has a closed form."""
    model, x, e = Residual(lambda h: h), torch.rand(64, 2, 6, 6), torch.tensor(radii * 64)[:64]
    slope = torch.autograd.grad(model(z := x.clone().requires_grad_()).sum(), z)[0]
    gain = e * slope.abs().flatten(1).sum(1)
    limit = model(x) + torch.where(torch.arange(64) < 48, gain - (gain * 1e-4).clamp(min=2e-6), 9)
    result = rule(DECLARED, FORMULA, "auto").options(seed=0)(N=model, x=x, e=e, limit=limit)
    assert result.satisfied.tolist() == [False] * 48 + [True] * 16
    assert (len(passes) > 20) == is_rough


@pytest.mark.parametrize("width", [5, 12])
def test_wide_and_narrow_images_reach_the_worst_case_of_a_linear_network(width, passes):
    layers = nn.Conv2d(2, 4, (3, 2), padding=(2, 0), dilation=(2, 1)), nn.Conv2d(4, 3, 3, (2, 1), 1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(9 * (width - 1), 1))
    formula = f"forall z[2, 6, {width}]: normInf(z - x) <= 0.1 -> N(z) <= -9"
    x = torch.rand(16, 2, 6, width, requires_grad=True)
    z = rule(f"model N -> real input x: real[2, 6, {width}]", formula, "auto")(N=model, x=x).witness
    most = 0.1 * torch.autograd.grad(model(x).sum(), x)[0].abs().sum()
    assert len(passes) > 20 and (model(z["z"]) - model(x)).sum() > 0.99 * most


def test_rough_steps_climb_as_high_and_a_seed_repeats(passes):
    given = {"N": Residual(torch.relu), "x": torch.rand(64, 2, 6, 6), "e": torch.full([64], 0.1)}
    given["limit"] = given["N"](given["x"])
    rough, exact = (rule(DECLARED, FORMULA, name).options(seed=0) for name in ("auto", "torch"))
    expected = exact(**given).loss.mean()
    assert not passes
    first, second = rough(**given).loss, rough(**given).loss
    assert passes and torch.equal(first, second) and first.mean() > 0.99 * expected
