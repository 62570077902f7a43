"""An audit takes each choice from the spec or asks for it, and all containers agree."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dl2c
from dl2c.cli import app
from helpers import identity

pytestmark = pytest.mark.filterwarnings("ignore::dl2c.SpecWarning")  # nothing is trained here

HEAD = "model N -> logits[3]  input x: real[3]  input y: int\n"
X = torch.rand(60, 3, generator=torch.Generator().manual_seed(0))
Y = X.argmax(1)


def audited(formula, data, head=HEAD, **options):
    rules = dl2c.compile(f"{head} constraint c: {formula}", backend="torch")
    bindings = {"N": options.pop("N", identity)} if "model" in head else {}
    return dl2c.audit(rules, data, bindings, **options)["c"]


def linear():
    model = nn.Linear(3, 3, bias=False)
    nn.init.eye_(model.weight)
    return model


CONTAINERS = {
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "lists": lambda x, y: {"x": x.tolist(), "y": y.tolist()},
    "dataset": TensorDataset,
    "loader": lambda x, y: DataLoader(TensorDataset(x, y)),
    "batches": lambda x, y: list(zip(x.split(59), y.split(59), strict=True)),
    "tuple of batches": lambda x, y: tuple(zip(x.split(7), y.split(7), strict=True)),
    "samples": lambda x, y: zip(x, y, strict=True),
    "file": lambda x, y: np.savez("d.npz", x=x.numpy(), y=y.numpy()) or "d.npz",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_containers_and_types_agree(container):
    levels, model = (X * 255).round(), linear()
    share = (levels[:, 0] < 128).sum().item() / 60
    for x, options in [
        (levels.double() / 255, {}),
        (levels.byte(), {"pixel_max": 1} if container is CONTAINERS["lists"] else {}),
        (levels.long()[:, None], {"pixel_max": 1}),
    ]:
        data = container(x, levels.argmax(1))
        found = audited("x in [0, 1] -> N(x)[0] < 0.5", data, N=lambda v: model(v), **options)
        assert (found.satisfied, found.accuracy) == (share, 1)


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_partners_are_other_samples_and_the_same_in_every_container(container):
    head, data = "input x, x2: real[3]  input y, y2: int\n", (X, torch.arange(60))
    apart, ordered = audited("y != y2, x[0] < x2[0]", container(*data), head).violations.rules
    assert apart.violated == 0
    assert ordered == audited("y != y2, x[0] < x2[0]", data, head).violations.rules[1]


def test_partners_across_windows_and_paddings(monkeypatch):
    monkeypatch.setattr("dl2c.auditing.pairs._WIDEST", 7)
    found = audited("x != x2", torch.arange(50.0), "input x, x2: real", batch_size=3)
    assert found.violations.whole[1:] == (50, 50, 0)
    ragged = [torch.rand(2, length) for length in (3, 5)]
    assert audited("sum(x) != sum(x2)", ragged, "input x, x2: real[n]").satisfied == 1
    with pytest.raises(ValueError, match="no other"):
        audited("x != x2", torch.ones(1), "input x, x2: real")


@pytest.mark.parametrize(
    ("formula", "data", "options", "message"),
    [
        ("class(N(x)) = y", (X, Y, Y), {}, "input y could be field 1 or 2"),
        ("class(N(x)) = y", (Y, X, X), {}, "input x could be field 1 or 2"),
        ("N(x) < 1", (X, Y, Y), {}, "labels could be field 1 or 2"),
        ("N(x) < 1", {"x": X, "label": Y, "target": Y}, {}, "field label or target"),
        ("N(x) < 1", (X, torch.arange(60)), {}, "it holds 59"),
        ("N(x) < 1", {"x": X, "t": X}, {"labels": "t"}, "holds no labels"),
        ("N(x) < 1", {"X": X, "x_test": X}, {}, "field x_test or X"),
        ("N(x) < 1, y in [0, 255]", ((X * 255).byte(), Y), {}, "pixels or counts"),
        ("x in [0, 1] -> N(x)[0] < 1", (X > 0.5).byte(), {}, "pixels or counts"),
        ("x in [0, 1] -> N(x)[0] < 1", (X * 255).long(), {}, "if they are pixels"),
        ("N(x) < 1", X * 255, {"pixel_max": 1}, "scales only integers"),
        ("N(x) < 1", (X * 999).long(), {"pixel_max": 1}, "outside 0 to 255"),
    ],
)
def test_what_would_be_a_guess_is_an_error(formula, data, options, message):
    with pytest.raises(ValueError, match=message):
        audited(formula, data, **options)


def test_labels_are_not_taken_for_a_second_text():
    head, data = "model N -> real  input t, t2: any", [("a" * n, n % 2) for n in range(9)]
    found = audited(
        "N(t) != N(t2)", data, head, N=lambda t: torch.tensor([1.0 * len(x) for x in t])
    )
    assert found.satisfied == 1


def test_a_choice_settles_it():
    data = X, torch.arange(60), Y
    assert audited("class(N(x)) = y", data, fields={"y": 2}).satisfied == 1
    assert audited("class(N(x)) = y", data, labels=2).accuracy == 1
    assert audited("N(x) < 1", data, labels=False).accuracy is None


@pytest.mark.parametrize(
    ("formula", "white"),
    [
        ("forall z[3]: normInf(z - x) <= 1 and z in [0, 255] -> N(z) < 0", 255),
        ("forall d[3]: d in [0, 1] and x + d in [0, 255] -> N(x + d) < 0", 255),
        ("forall d[3]: d in [0, 0.1] -> N(clamp(x + d, 0, 1)) < 0", 1),
    ],
)
def test_the_spec_says_what_white_is(formula, white):
    worst = audited(formula, torch.full([2, 3], 255, dtype=torch.uint8)).worst[0]
    assert worst.inputs["x"].tolist() == [white] * 3


@pytest.mark.parametrize(
    "formula",
    [
        "N(1 - x) < 9",
        "forall gain[] in [0.5, 2], d[] in [-1, 1]: N(1 - gain * x + d) < 9",
        "forall z[3]: normInf(z - x) <= 0.1 -> N(1 - z) < 9",
        "forall d[3]: d in [-0.1, 0.1] -> N(1 - (x + d)) < 9",
        "forall d[3]: d in [-0.1, 0.1] and x + d in [0, 1] -> N(1 - clamp(x + d, 0, 1) ** 2) < 9",
    ],
)
def test_accuracy_and_collapse_go_through_the_preprocessing(formula):
    found = audited(formula, (X, X.argmin(1)))
    assert (found.accuracy, found.objections) == (1, [])
    assert "same output" in audited(formula, (X, Y), N=lambda v: 0 * v).objections[0]


def test_no_accuracy_is_made_up():
    assert (
        audited("forall s[]: s in [0.9, 1.1] -> N(s * s * x - s * x) < 9", (X, Y)).accuracy is None
    )
    assert audited("N(-x) < N(2 * x)", (X, Y)).accuracy is None
    assert audited("N(-x) < N(x)", (X, Y)).accuracy == 1
    signed = audited("N(x) < 9", (X, 2 * (Y % 2) - 1), "model N -> prob  input x: real[3]", N=first)
    assert signed.accuracy is None and "-1 and 1" in signed.warnings[0]
    free = "forall z[3]: z in [0, 1] -> N(z)[0] < 9 + x[0]"
    assert audited(free, (X, Y)).accuracy is None and audited(free, X, N=lambda v: 0 * v).collapsed


def first(v):
    return v[:, 0]


@pytest.mark.parametrize(
    ("kind", "model"),
    [("logits[3]", lambda v: v - 0.5), ("multilabel[3]", lambda v: v - 0.5), ("prob[3]", identity)],
)
def test_multi_hot_labels(kind, model):
    hot, head = X > 0.5, f"model N -> {kind}  input x: real[3]"
    hot[:6, 0] ^= True
    for labels in (hot, hot.float()):
        found = audited("N(x) < 9", (X, labels), head, N=model, batch_size=1)
        assert (found.accuracy, found.collapsed) == (0.9, False)
    assert audited("N(x) < 9", (X, hot), head, N=lambda v: model(v / 4)).objections


def test_one_hot_labels_and_one_logit():
    assert audited("N(x) < 9", {"x": X, "label": torch.eye(3)[Y]}).accuracy == 1
    head = "model N -> logits[1]  input x: real[3]"
    assert audited("N(x) < 9", (X, X[:, 0] > 0.5), head, N=lambda v: v[:, :1] - 0.5).accuracy == 1


def test_a_rare_class_is_no_collapse():
    x, head = torch.linspace(0, 1, 2000)[:, None], "model N -> logits[1]  input x: real[1]"
    for data in (x, (x, x[:, 0] > 0.98)):
        assert not audited("N(x) < 9", data, head, N=lambda v: v - 0.999).collapsed
    assert audited("N(x) < 9", (x, x[:, 0] > 0.98), head, N=lambda v: v - 2).collapsed


def test_the_worst_samples_are_searched_to_their_worst():
    found = audited("forall d[3]: d in [0, 10] -> sum(N(x + d)) <= sum(N(x))", X, N=torch.square)
    for own in found.worst:
        assert own.loss == pytest.approx((20 * X[own.index] + 100).sum().item(), rel=0.01)


def test_it_counts_the_samples_on_which_the_search_never_met_the_antecedent():
    found = audited("forall z[3]: normInf(z - x) <= 0.01 and N(z)[0] > 9 -> N(z)[1] < 0", X)
    assert found.to_dict()["rules"][0]["antecedent_unmet"] == 60
    assert "on 60 of 60 samples, the search found no point" in " ".join(found.warnings)


class Wrapper:
    def __init__(self, model):
        self.parts = [model]

    def predict(self, x):
        return self.parts[0](x)


class Spy(nn.Linear):
    def forward(self, x):
        raise LookupError(x.device.type, self.weight.device.type)


@pytest.mark.parametrize(
    "wrap",
    [lambda m: lambda v: m(v), lambda m: Wrapper(m).predict, lambda m: partial(Spy.forward, m)],
)
def test_data_goes_to_the_device_of_a_wrapped_model(wrap):
    with pytest.raises(LookupError, match="'meta', 'meta'"):
        audited("N(x) < 9", X, N=wrap(Spy(3, 3, device="meta")))


def test_a_chosen_device_gets_a_copy_of_the_model():
    with pytest.raises(LookupError, match="'meta', 'meta'"):
        audited("N(x) < 9", X, N=(model := Spy(3, 3)), device="meta")
    assert model.weight.is_cpu


@pytest.mark.parametrize(
    ("formula", "model", "objection"),
    [
        ("N(x) < 9", "clone", None),
        ("N(x) < 9", "zeros_like", "same output"),
        ("N(x) < 9, x[0] > 9 -> N(x) < 0", "clone", "only vacuously"),
        ("x[0] > 0.9 -> N(x) < 0", "clone", "only vacuously"),
        ("forall z[3]: normInf(z - x) <= 0.1 and z in [8, 9] -> N(z) < 0", "clone", "vacuously"),
    ],
)
def test_the_gate_wants_more_than_a_high_share(formula, model, objection):
    Path("s.dl2").write_text(f"{HEAD} constraint c: {formula}")
    np.savez("d.npz", x=X.numpy())
    line = f"audit s.dl2 --data d.npz --bind N=torch:{model} --min-satisfied 0.5 --json"
    done = CliRunner().invoke(app, line.split())
    assert json.loads(done.stdout)["constraints"]["c"]["satisfied"] > 0.5
    assert done.exit_code == bool(objection) and (objection or "") in done.stderr
