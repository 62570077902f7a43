"""Generated kernels build for a real GPU, and fuse what they should."""

import os
import subprocess
import sys

import pytest
import torch

import dl2c
from dl2c import compiler
from dl2c.diagnostics import Source
from dl2c_runtime.stages import kernel
from helpers import EXAMPLES, TESTS, identity

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("part", "least"),
    [("examples", 18), ("logics", 8), ("every_op", 9), ("large_samples", 6), ("launches", 1)],
)
def test_kernels_compile_for_sm_90(part, least):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, TESTS / "compile_for_gpu.py", part]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) >= least


@pytest.fixture
def launches(monkeypatch):
    made, launch = [], kernel.Kernel.launch
    monkeypatch.setattr(kernel.Kernel, "launch", lambda *args: made.append(launch(*args)))
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield made


def test_loss_flag_and_gradient_take_one_launch(launches):
    logits = torch.randn(70, 100, requires_grad=True)
    out = dl2c.load(EXAMPLES / "groups.dl2", backend="triton").one_group(N=identity, x=logits)
    out.loss.mean().backward()
    assert len(launches) == 1 and logits.grad.any()


@pytest.mark.parametrize("counts", [(10, 100), (200, 1000)])  # long loops go along rows
def test_a_finite_forall_is_never_unrolled(counts, launches):
    lengths = set()
    for classes in counts:
        spec = (
            f"input v: logits[{classes}] constraint c: forall k in range({classes}): v.p[k] < 0.5"
        )
        lengths.add(compiler.to_python(Source(spec)).count("\n"))
        dl2c.compile(spec, backend="triton").c.value_and_grad(v=torch.randn(2, classes))
    assert len(lengths) == 1 and len(launches) == 2


def test_a_strided_input_is_read_correctly(launches):
    c = dl2c.compile("input v: real[3] constraint c: v[1] <= 0", backend="triton").c
    assert c(v=torch.arange(6.0).view(3, 2).T).loss.tolist() == [2, 3] and launches
