"""An audit's proofs, against the exact worst case of a linear model."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import dl2c
from dl2c import proving
from dl2c.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::dl2c.SpecWarning")

HEAD = "model N -> real  input x: real[40]\n"
ROBUST = "forall z[40]: normInf(z - x) <= 0.1 -> N(z) < 24"
X = torch.rand(48, 40, generator=torch.Generator().manual_seed(0))
SAFE = (X.sum(1) < 20).sum().item() / 48


def total():
    model = nn.Linear(40, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def opaque(z):
    return torch.from_numpy(z.detach().numpy().sum(1) * 0.5)


def audited(formula=ROBUST, data=X, **options):
    rules = dl2c.compile(f"{HEAD} constraint c: {formula}", backend="torch")
    return dl2c.audit(rules, data, **{"N": total()} | options)["c"]


@pytest.fixture
def attempts(monkeypatch):
    """The arguments of each call of the prover."""
    calls, bound = [], proving.bound
    monkeypatch.setattr(proving, "bound", lambda *given: calls.append(given) or bound(*given))
    return calls


def test_each_sample_is_proved_or_refuted():
    for options in ({}, {"batch_size": 20}, {"prove": 60}):
        found = audited(**options)
        assert (found.proved, found.satisfied, found.reason) == (SAFE, SAFE, None)
        assert all(own.witness["z"].sum() >= 24 for own in found.worst) and not found.warnings
    off = audited(prove=0)
    assert (off.proved, off.satisfied, off.reason) == (0, SAFE, "proofs are off")
    with pytest.raises(ValueError, match="number of seconds"):
        audited(prove=True)


def test_a_proved_sample_is_not_searched():
    def evaluations(**options):
        sizes, model = [], total()
        model.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
        audited(data=X / 2, N=model, **options)
        return sum(sizes)

    assert evaluations() < evaluations(prove=0) / 4


def test_proofs_do_no_more_work_than_their_setup_and_the_search(attempts):
    layers = [nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)]
    hard = "forall z[40]: normInf(z - x) <= 1 -> N(z) < 1.5"
    found = audited(hard, N=nn.Sequential(*layers))
    assert found.undecided == 1 and "default effort" in found.reason
    assert sum(work for _, _, _, work, *_ in attempts) < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_computed_box_keeps_every_point_that_passes_its_antecedent(dtype):
    """The bound is the first float past `x + eps` that passes, so the strict rule is broken."""
    text = "forall z[1]: normInf(z - x) <= 0.3 -> z < top"
    rule = dl2c.compile(f"input x: real[1] input top: real constraint c: {text}").c
    x = torch.linspace(-0.7, 0.4, 200, dtype=dtype)[:, None]
    tops = [x + 0.3]
    for _ in range(8):
        tops.append(tops[-1].nextafter(torch.ones_like(x)))
    top = torch.stack([own.where((own - x).abs() <= 0.3, -9) for own in tops]).amax(0)[:, 0]
    assert not proving.bound(rule, {"x": x, "top": top}, None, 0.05).proved.any()
    assert proving.bound(rule, {"x": x, "top": x[:, 0] + 0.3001}, None, 0.05).proved.all()


def test_a_rule_with_no_input_is_proved():
    rule = dl2c.compile("constraint c: forall z[2] in [-2, 2]: sin(z[0]) * z[1] < 2.001").c
    assert dl2c.audit(rule)["c"].proved == 1 and dl2c.audit(rule, prove=0)["c"].proved == 0


def test_a_proof_hides_no_vacuity_and_invents_none():
    ball = "forall z[40]: normInf(z - x) <= 0.1 and N(z) > {} -> N(z) < 99"
    never = audited(ball.format(50))
    assert never.proved == 1 and never.objections == ["it holds only vacuously"]
    aside = audited(ball.format("N(x) + 3"))
    assert aside.proved == 1 and not aside.warnings


def test_it_stops_trying_where_proofs_get_nowhere(attempts):
    found = audited(N=opaque, batch_size=4, steps=1)
    assert (found.proved, found.satisfied) == (0, 1) and "cannot be traced" in found.reason
    assert len(attempts) == 3  # of 12 batches


def test_seconds_are_shared_among_batches_and_rules(attempts, monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: 0.0)
    rules = dl2c.compile(f"{HEAD} constraint a: {ROBUST} constraint b: {ROBUST}", backend="torch")
    dl2c.audit(rules, X, N=opaque, batch_size=24, steps=1, prove=60)
    # No time passes, so each share is the whole minute over the batches and rules that are left.
    assert [seconds for _, _, seconds, work, *_ in attempts if work is None] == [15, 20, 30, 60]


def test_ctrl_c_keeps_what_a_long_proof_had(monkeypatch):
    bound = proving.bound

    def interrupted(constraint, given, seconds, work, *rest):
        if work is not None:
            return bound(constraint, given, None, 0)
        interrupt = KeyboardInterrupt()
        interrupt.partial = bound(constraint, given)
        raise interrupt

    monkeypatch.setattr(proving, "bound", interrupted)
    with pytest.raises(KeyboardInterrupt) as stop:
        audited(prove=60)
    assert stop.value.partial["c"].proved == SAFE and not stop.value.partial.complete


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("x.npz", x=X.numpy())
    (tmp_path / "s.dl2").write_text(f"{HEAD} constraint c: {ROBUST.replace('N(z)', 'sum(z)')}")
    line = f"audit s.dl2 --data x.npz --json --min-proved {SAFE}"
    done = CliRunner().invoke(app, line)
    assert done.exit_code == 0 and json.loads(done.stdout)["constraints"]["c"]["proved"] == SAFE
    missed = CliRunner().invoke(app, f"{line} --prove 0")
    assert missed.exit_code == 1 and "proved on 0.00%" in missed.stderr
