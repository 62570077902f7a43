"""`dl2c.audit` and `dl2c audit`, against figures worked out by hand."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.utils import data as torch_data

import dl2c
from dl2c.cli import app
from helpers import EXAMPLES, identity, mlp

SPEC = """
model N -> logits[2]  input x: real[2]  input y: int  param eps = 0.1
constraint robust: forall z[2]: normInf(z - x) <= eps -> class(N(z)) = y
constraint both: x[0] > 0.5 -> N(x)[1] < 0.5, x[0] > 7 -> N(x)[1] > 7
"""
RULES = dl2c.compile(SPEC)
MODELS = """
import torch
print("loading")
net = torch.nn.Identity()
x = torch.rand(100, 2, generator=torch.Generator().manual_seed(0))
pairs = torch.utils.data.TensorDataset(x, x.argmax(1))
def stops(x):
    stops.calls += 1
    if stops.calls > 4:
        raise KeyboardInterrupt
    return x
stops.calls = 0
"""


def points(count=100):
    x = torch.rand(count, 2, generator=torch.Generator().manual_seed(0))
    return x, x.argmax(1)


def robust_share(x, eps=0.1):
    return ((x[:, 0] - x[:, 1]).abs() > 2 * eps).sum().item() / len(x)


def test_every_measure():
    x, y = points()
    y[:10] = 1 - y[:10]
    report = dl2c.audit(RULES, (x, y), N=identity, batch_size=32)
    assert report["robust"].satisfied == pytest.approx(robust_share(x[10:]) * 0.9)
    assert report["robust"].accuracy == report["both"].accuracy == 0.9
    first, second = report["both"].violations.rules
    fired, violated = x[:, 0] > 0.5, (x > 0.5).all(1)
    assert (first.fired, first.violated, second.fired) == (fired.sum(), violated.sum(), 0)
    assert report["both"].warnings == [
        "vacuous: the antecedent never holds in `x[0] > 7 -> N(x)[1] > 7`"
    ]
    worst = report["both"].worst
    assert [own.index for own in worst] == ((x - 0.5).prod(1) * violated).topk(8).indices.tolist()
    for own in report["robust"].worst:
        assert (own.witness["z"] - x[own.index]).abs().max() <= 0.1
        assert own.witness["z"].argmax() != y[own.index]


def test_outputs_cannot_stand_in_for_a_model():
    """They would serve for every batch."""
    with pytest.raises(TypeError, match="declare them as an `input`"):
        dl2c.audit(RULES.both, {"x": torch.rand(16, 2)}, N=torch.zeros(8, 2), batch_size=8)


def test_the_interval_is_wilsons():
    c = dl2c.compile("input x: real constraint c: x < 81").c
    assert dl2c.audit(c, torch.arange(263.0))["c"].interval == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )
    assert dl2c.audit(c, torch.zeros(20))["c"].interval == pytest.approx((0.8389, 1), abs=1e-4)


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return ({"x": x, "y": y} for x, y in zip(*points(), strict=True))


def pairs():
    return torch_data.TensorDataset(*points())


@pytest.mark.parametrize(
    "source",
    [
        pairs,
        Stream,
        lambda: [(y, x) for x, y in pairs()],
        lambda: dict(zip("xy", (x.numpy() for x in points()), strict=True)),
        lambda: iter(torch_data.DataLoader(pairs(), 7)),
        lambda: torch_data.DataLoader(Stream(), 7),
        lambda: torch_data.DataLoader(pairs(), 32, shuffle=True, drop_last=True),
        lambda: torch_data.DataLoader(
            pairs(), 8, sampler=torch_data.DistributedSampler(pairs(), 3, 1)
        ),
    ],
)
def test_each_kind_of_data_counts_each_sample_once(source):
    found = dl2c.audit(RULES.robust, source(), N=identity)["robust"]
    assert (found.violations.whole.examples, found.accuracy) == (100, 1)
    assert found.satisfied == robust_share(points()[0])


def test_a_loader_of_a_subset_keeps_to_it():
    loader = torch_data.DataLoader(
        pairs(), 4, sampler=torch_data.SubsetRandomSampler(range(50, 100))
    )
    found = dl2c.audit(RULES.robust, loader, N=identity)["robust"]
    assert found.satisfied == robust_share(points()[0][50:])
    assert min(own.index for own in found.worst) >= 50


def test_a_collapsed_model_shows():
    x, y = torch.randn(300, 100), torch.arange(300) % 100
    constant = 20 * torch.eye(100)[4]
    one_group = torch.zeros(100).index_fill(0, torch.tensor([4, 30, 55, 72, 95]), 30)
    spec = EXAMPLES / "groups.dl2"
    for model in (lambda x: constant.expand_as(x), lambda x: x + constant, lambda x: x + one_group):
        report = dl2c.audit(spec, (x, y), N=model)
        found = report["one_group"]
        assert found.satisfied == 1 and found.accuracy < 0.03 and found.collapsed
        assert "collapsed: model N" in str(report)
    assert dl2c.audit(spec, x, N=lambda x: x + constant)["one_group"].collapsed
    assert not dl2c.audit(spec, (x, y), N=identity)["one_group"].collapsed


def test_an_empty_domain_is_vacuous():
    found = dl2c.audit(RULES.robust, points(), N=identity, eps=-1)["robust"]
    assert found.satisfied == 1 and found.vacuous and found.empty == 100


def test_it_searches_harder_than_training():
    c = dl2c.compile(
        "model N -> real input x: real[6]\n"
        "constraint c: forall z[6]: normInf(z - x) <= 1 -> N(z) < 5.5"
    ).c
    x = torch.rand(200, 6)

    def bumpy(z):
        return (9 * z).sin().sum(1)

    in_training = c(N=bumpy, x=x).satisfied.float().mean()
    assert dl2c.audit(c, x, N=bumpy)["c"].satisfied < in_training / 2


def test_settled_samples_cost_nothing():
    sizes = []

    def model(z):
        sizes.append(len(z))
        return z

    x, y = points()
    out = RULES.robust.options(steps=50, restarts=4, until_violated=True)(N=model, x=x, y=1 - y)
    assert not out.satisfied.any() and sum(sizes) <= 400


def test_a_search_that_reads_an_opaque_input_is_not_divided():
    c = dl2c.compile(
        "model N -> real input x: real input w: any\n"
        "constraint c: forall z[]: abs(z - x) <= 1 -> N(z, w) < 4"
    ).c
    data = {"x": torch.zeros(12), "w": ["a" * n for n in range(12)]}
    found = dl2c.audit(c, data, N=lambda z, w: z + torch.tensor([len(x) for x in w]))["c"]
    assert found.satisfied == 3 / 12 and found.worst[0].inputs["w"] == "a" * 11


def test_it_leaves_no_trace_and_repeats():
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    before, random = {k: x.clone() for k, x in model.state_dict().items()}, torch.get_rng_state()
    first, second = (dl2c.audit(RULES, pairs(), N=model).to_dict()["constraints"] for _ in "12")
    assert first == second and model.training and torch.equal(random, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before)


def test_a_second_input_is_another_sample():
    c = dl2c.compile("input x, x2: real input y, y2: int constraint c: x != x2, x2 = y2").c
    report = dl2c.audit(c, (torch.arange(9.0), torch.arange(9)))
    assert report["c"].satisfied == 1 and "x2 is the x of another sample" in str(report)


@pytest.mark.parametrize(
    "saved",
    [
        lambda x: {"x": x.float().div(255).numpy()},
        lambda x: {"x_train": np.zeros(3), "x_test": x.numpy()},
        lambda x: {"X": x.permute(0, 2, 3, 1).numpy()},
        lambda x: {"x": np.asfortranarray(x.numpy() / 255)},
        lambda x: {"x": (x.numpy() / 255).astype(">f8")},
    ],
)
def test_arrays_as_people_save_them(saved, tmp_path):
    x = torch.randint(256, [20, 3, 4, 5], dtype=torch.uint8)
    np.savez_compressed(tmp_path / "a set.npz", **saved(x))
    c = dl2c.compile(
        "model N -> real[2] input x: real[3, 4, 5] constraint c: x[1, 2, 3] < 0.5 or N(x) > 99"
    ).c
    report = dl2c.audit(c, tmp_path / "a set.npz", N=mlp(60, 2), batch_size=8, pixel_max=1)
    assert report["c"].satisfied == (x[:, 1, 2, 3] < 128).sum().item() / 20


def test_a_file_is_read_in_bounded_memory(tmp_path):
    np.savez_compressed(tmp_path / "big.npz", x=np.zeros((20_000, 500), np.float32))
    c = dl2c.compile("input x: real[500] constraint c: x <= 0", backend="torch").c
    dl2c.audit(c, torch.zeros(1, 500))
    tracemalloc.start()
    assert (
        dl2c.audit(c, tmp_path / "big.npz", batch_size=256)["c"].violations.whole.examples == 20_000
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6  # of 40 MB


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((3, 2)), "y": np.zeros(3, int)}, "--field x=KEY"),
        ({"x": np.zeros((3, 2)), "y": np.zeros(4, int)}, "one row a sample"),
        ({"x": np.zeros((0, 2)), "y": np.zeros(0, int)}, "is empty"),
        ({"x": np.zeros((3, 2), object), "y": np.zeros(3, int)}, "pickle"),
        ({"x": np.zeros((3, 2), np.uint8), "y": np.zeros(3, int)}, "pixels or counts"),
        ({"x": np.zeros((3, 5)), "y": np.zeros(3, int)}, r"input x must have shape \[batch, 2\]"),
    ],
)
def test_a_bad_file_is_named(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        dl2c.audit(RULES, tmp_path / "data.npz", N=identity)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.dl2").write_text(SPEC)
    (tmp_path / "models.py").write_text(MODELS)
    return lambda line: CliRunner().invoke(app, ["audit", "spec.dl2", *line.split()])


def test_the_command(command, tmp_path):
    given, share = "--bind N=models.py:net --data models.py:pairs", robust_share(points()[0])
    done = command(f"{given} --json -o out")
    report = json.loads(done.stdout)
    assert done.exit_code == 0 and report["constraints"]["robust"]["satisfied"] == share
    assert report == json.loads((tmp_path / "out/audit.json").read_text())
    assert (tmp_path / "out/counterexamples.png").read_bytes().startswith(b"\x89PNG")
    assert command(f"{given} --rule robust --min-satisfied {share}").exit_code == 0
    missed = command(f"{given} --rule robust --min-satisfied {share} --bind eps=0.2")
    assert missed.exit_code == 1 and "robust is satisfied on" in missed.stderr
    wrong = command(f"{given} --rule robus")
    assert wrong.exit_code == 2 and "did you mean `robust`" in wrong.stderr


def test_an_interrupted_audit_reports_what_it_had(command):
    done = command(
        "--bind N=models.py:stops --data models.py:pairs --rule both --batch-size 10 --json"
    )
    report = json.loads(done.stdout)
    assert (done.exit_code, report["complete"]) == (130, False)
    assert report["constraints"]["both"]["samples"] == 20


def test_an_undivided_search_is_still_longer_than_that_of_training():
    c = dl2c.compile(
        "model N -> real input w: any constraint c: forall z[]: z in [0, 1] -> N(z, w) < 4"
    ).c
    calls = []
    dl2c.audit(c, {"w": ["a", "b"]}, N=lambda z, w: calls.append(len(z)) or z)
    assert set(calls) == {2} and 3 * (40 + 1) < len(calls) < 500
