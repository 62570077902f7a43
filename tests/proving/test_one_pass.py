"""Trying the worst gap first saves work, and changes neither what is proved nor its truth."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import dl2c
from dl2c import proving
from dl2c.proving import branching, one_pass

SIZE, CLASSES = 20, 10
HEAD = f"model N -> logits[{CLASSES}]  input x: real[{SIZE}]  input y: int  param eps = 0.1\n"
BOX, ROBUST = "normInf(z - x) <= eps", "class(N(z)) = y"
RULES = {
    "robust": (BOX, ROBUST),
    "or": (BOX, f"({ROBUST} or N(z) <= N(x) + 10 * eps)"),
    "ors": (BOX, f"forall i in range({CLASSES}) if i != y: N(z)[i] <= N(z)[y] or N(z)[i] <= 0.5"),
    "union": ("(z - x in [0, eps] or x - z in [eps / 2, eps])", ROBUST),
}


@cache
def rule(name):
    region, conclusion = RULES[name]
    text = f"{HEAD}constraint c: forall z[{SIZE}]: {region} -> {conclusion}"
    return dl2c.compile(text, backend="torch").c


@cache
def trained(method):
    """Returns a network, its data and its labels."""
    torch.manual_seed(0)
    y = torch.arange(80) % CLASSES
    x = torch.rand(CLASSES, SIZE)[y] + 0.15 * torch.randn(len(y), SIZE)
    layers = nn.Linear(SIZE, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, CLASSES)
    model = nn.Sequential(*layers)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    options = {"pgd": {"steps": 3, "seed": 0}, "intervals": {"certify": 1.0}}.get(method)
    for step in range(40):
        loss = cross_entropy(model(x), y)
        if options:
            own = rule("robust").options(**options)
            loss = loss + 0.3 * own(N=model, x=x, y=y, eps=step / 400).loss.mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model.eval(), x, y


def with_and_without_screening(name, method, eps, monkeypatch):
    model, x, y = trained(method)
    given, proofs = {"N": model, "x": x, "y": y, "eps": eps}, []
    for fewest in (0, 10**9):
        monkeypatch.setattr(one_pass, "_FEWEST_SCREENED", fewest)
        proofs.append(proving.bound(rule(name), given, is_brief=True))
    return *proofs, given


@pytest.mark.parametrize("method", ["plain", "pgd", "intervals"])
@pytest.mark.parametrize("name", RULES)
def test_screening_proves_what_all_rows_prove(name, method, monkeypatch):
    eps = 0.2 if name == "union" else 0.1
    screened, whole, given = with_and_without_screening(name, method, eps, monkeypatch)
    assert torch.equal(screened.proved, whole.proved)
    assert 0 < whole.proved.sum() < len(whole.proved)
    assert screened.work != whole.work  # so the screening has run
    searched = rule(name).options(steps=20, seed=0)(**given)
    assert not (screened.proved & ~searched.satisfied).any()


def test_a_gap_that_waits_for_its_row_makes_no_sample_hopeless(monkeypatch):
    build = branching.Bounder.__init__

    def with_few_rows(self, *given):
        build(self, *given)
        self.most_rows = 5

    monkeypatch.setattr(branching.Bounder, "__init__", with_few_rows)
    screened, whole, _ = with_and_without_screening("robust", "plain", 0.03, monkeypatch)
    assert whole.proved.any() and screened.proved.sum() >= whole.proved.sum()
