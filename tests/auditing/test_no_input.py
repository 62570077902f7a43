"""Rules that read no input: their batch of points, and their audits."""

import json
import pickle

import pytest
import torch
from click.testing import CliRunner

import dl2c
from dl2c.cli import app
from helpers import mlp, rule

MODEL = "model N -> real"


def spike(z):
    """It passes 0 only within 0.01 of one point, which evenly spread points miss."""
    return 0.01 - (z - 0.3).norm(dim=1)


def trainable(function):
    return lambda z: function(z) * torch.ones((), requires_grad=True)


def test_in_training_points_are_spread_evenly_and_cost_one_evaluation():
    c, seen = rule(MODEL, "forall z[2] in [0, 1]: N(z) <= 0"), []
    model = trainable(lambda z: seen.append(len(z)) or z.sum(1))
    first, second = c(N=model), c(N=model)
    assert seen == [1024, 1024] and first.loss.shape == first.satisfied.shape == (1,)
    points = first.points.witness["z"]
    cells = torch.histogramdd(points, 4, range=[0, 1, 0, 1]).hist
    assert (cells - 64).abs().max() <= 6  # independent points would stray by about 16
    assert first.loss.item() == pytest.approx(1, abs=0.005) and first.loss.requires_grad
    assert first.witness["z"].sum() == points.sum(1).max()
    assert not torch.equal(points, second.points.witness["z"])
    seeded = c.options(seed=1, points=10)
    assert torch.equal(*(seeded(N=model).points.witness["z"] for _ in range(2)))
    assert len(pickle.loads(pickle.dumps(seeded(N=spike))).points.loss) == 10


def test_the_domain_follows_params_and_precision_from_call_to_call():
    c = rule(
        f"{MODEL} param top = 1",
        "forall a[] in [0, top]: N([a]) = 9, forall b[] in [2, 3]: N([b]) = 9",
    )
    for top, dtype in ((1, torch.float32), (5, torch.float32), (5, torch.float64)):
        a, b = c(N=mlp(1, 1).to(dtype), top=top).points.witness.values()
        assert 0.99 * top < a.max() <= top and 2 <= b.min() < 2.01 and b.dtype == dtype


def test_a_search_follows_when_every_point_satisfies_the_rule():
    c = rule(MODEL, "forall z[3] in [0, 1]: N(z) <= 0").options(seed=0)
    assert c.options(steps=0)(N=spike).satisfied
    found = c(N=trainable(spike))
    assert not found.satisfied and not found.rules.satisfied and spike(found.witness["z"]) > 0
    assert not c.value_and_grad(N=spike)[0].satisfied


def test_the_witness_is_the_worst_case_unless_a_cheap_loss_is_wanted():
    c, model = rule(MODEL, "forall z[8] in [0, 1]: N(z) <= 0"), trainable(lambda z: z.sum(1))
    assert c.options(steps=20)(N=model).witness["z"].sum() == 8
    assert c.options(points=1)(N=model).loss == 8
    assert c(N=lambda z: z.sum(1)).witness["z"].sum() == 8
    with torch.inference_mode():
        assert c(N=model).witness["z"].sum() == 8


def test_points_meet_a_condition_that_is_no_region():
    c = rule(MODEL, "forall z[2] in [-1, 1]: abs(norm2(z) - 0.5) <= 0.001 -> N(z) = 5")
    assert c(N=trainable(spike)).points.rules.fired.float().mean() > 0.99


def test_large_points_and_models_get_a_smaller_batch():
    c = rule(MODEL, "forall z[3, 32, 32] in [0, 1]: N(z) <= -9")
    assert len(c(N=mlp(3072, 1)).points.loss) == 8
    with torch.device("meta"):
        assert len(rule(MODEL, "forall z[2]: N(z) <= 0")(N=mlp(2, 1, 2**21)).points.loss) == 16


SPEC = """
model N -> real  input x: real[2]
constraint flat: forall z[2] in [0, 1]: N(z) <= 0
constraint low: forall z[2] in [0, 1]: N(z) <= 1
constraint seen: N(x) <= 0
"""


def test_an_audit_counts_it_as_one_sample():
    spec = dl2c.compile(SPEC)
    alone = dl2c.audit([spec.flat, spec.low], N=spike)
    mixed = dl2c.audit(spec, {"x": torch.ones(9, 2)}, N=spike, batch_size=4)
    for report in (alone, mixed):
        assert [report[name].satisfied for name in ("flat", "low")] == [0, 1]
        assert report["flat"].violations.whole.examples == 1
        assert (report["flat"].worst[0].witness["z"] - 0.3).abs().max() < 0.01
    assert mixed["seen"].violations.whole.examples == 9
    with pytest.raises(TypeError, match="needs data, since its rules read x"):
        dl2c.audit(spec, N=spike)


def test_the_command_needs_no_data(tmp_path):
    (tmp_path / "s.dl2").write_text(SPEC)
    (tmp_path / "m.py").write_text("def N(z):\n    return z.sum(1) - 1.5\n")
    arguments = f"audit {tmp_path}/s.dl2 --bind N={tmp_path}/m.py:N -o {tmp_path}/out"
    for name, code in (("flat", 1), ("low", 0)):
        done = CliRunner().invoke(app, f"{arguments} --rule {name} --min-satisfied 1 --json")
        assert done.exit_code == code, done.output
        assert json.loads(done.stdout)["constraints"][name]["satisfied"] == 1 - code


def test_rare_violations_keep_a_loss_near_that_of_the_worst_point():
    c, model = rule(MODEL, "forall z[2] in [0, 1]: N(z) <= 1.8"), trainable(lambda z: z.sum(1))
    assert 0.1 < c.options(seed=0)(N=model).loss <= 0.2001  # the mean over the square is 0.0013
