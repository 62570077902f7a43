"""A failure on the way loses nothing, and leaves the model as it was."""

import errno
import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import dl2c
from dl2c import compiler
from dl2c.cli import app
from dl2c.diagnostics import Source
from helpers import EXAMPLES

RULES = dl2c.compile("""
    model N -> logits[2]  input x: real[1, 3, 3]  input y: int
    constraint robust: forall z[1, 3, 3]: normInf(z - x) <= 0.1 -> N(z)[y] > -9
    find z[1, 3, 3] where z in [0, 1], N(z)[0] > 99
""")


@pytest.mark.parametrize(
    ("error", "status"), [(OSError(errno.ENOSPC, "full"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_write_that_stops_halfway_keeps_the_old_file(error, status, tmp_path, monkeypatch):
    def stop(path, content):
        path.write_text("half")
        raise error

    (output := tmp_path / "loss.py").write_text(
        old := compiler.to_python(Source("input x: real constraint c: x > 0"))
    )
    monkeypatch.setattr(Path, "write_bytes", stop)
    done = CliRunner().invoke(app, ["compile", str(EXAMPLES / "flux.dl2"), "-o", str(output)])
    assert (done.exit_code, output.read_text(), os.listdir(tmp_path)) == (
        status,
        old,
        ["loss.py"],
    )


class Failing(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
        self.register_buffer("calls", torch.zeros(()))
        self.error, self.count = error, 0

    def forward(self, x):
        self.calls += 1
        self.count += 1
        if self.count > 4:
            raise self.error
        return self.body(x)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, ZeroDivisionError])
@pytest.mark.parametrize("job", ["train", "audit", "query"])
def test_an_exception_inside_the_model(error, job):
    model, x, y = Failing(error), torch.rand(5, 1, 3, 3), torch.zeros(5, dtype=torch.int64)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    jobs = {
        "train": lambda: RULES.robust(N=model, x=x, y=y),
        "audit": lambda: dl2c.audit(RULES, (x, y), N=model),
        "query": lambda: RULES.query(N=model),
    }
    with pytest.raises(error):
        jobs[job]()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules()) and torch.is_grad_enabled()
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
