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
