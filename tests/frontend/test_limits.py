"""Past a limit, a spec is refused under a cap on memory. Below, a long one gives the right loss."""

import gzip
import subprocess
import sys

import pytest
import torch

import dl2c

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from dl2c.cli import main
main()
"""
HEAD = "input a: real\n"


def doubling(body):
    steps = "".join(f"def f{n + 1}(t): {body.format(f'f{n}')}\n" for n in range(40))
    return f"{HEAD}def f0(t): t + 1\n{steps}constraint c: f40(a) > 0"


TOO_LARGE = {
    "brackets are nested": f"{HEAD}constraint c: {'(' * 50_000}a > 0{')' * 50_000}",
    "more than 500 levels": doubling("{0}({0}(t))"),
    "inlines definitions": doubling("{0}(t + 1) * {0}(t * 2)"),
    "constant has more": "const B0 = [1] "
    + " ".join(f"const B{n + 1} = [B{n}, B{n}]" for n in range(40)),
    "axes": f"input u: real[{'1, ' * 200}] constraint c: u > 0",
    "longer than": HEAD + " " * 4_000_000,
    "elements": f"{HEAD}constraint c: forall i in range(99999), j in range(99999): a < i * j",
}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.parametrize("message", [*TOO_LARGE, "holds more than"])
def test_what_is_too_large_is_refused(message, tmp_path):
    if message in TOO_LARGE:
        (path := tmp_path / "spec.dl2").write_text(TOO_LARGE[message])
    else:  # it unpacks to 3 GB
        (path := tmp_path / "p.vnnlib.gz").write_bytes(gzip.compress(b" " * 10**7) * 300)
    command = [sys.executable, "-c", CAPPED, "compile", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr


def test_a_long_sum_of_elements(backend):
    text = " + ".join(f"{n % 5} * x[{n * 7 % 31}]" for n in range(40))
    weights = torch.zeros(50).index_add(0, torch.arange(40) * 7 % 31, torch.arange(40.0) % 5)
    c = dl2c.compile(f"input x: real[50] constraint c: {text} <= 0", backend=backend).c
    x = torch.rand(3, 50)
    out, gradients = c.value_and_grad(x=x)
    torch.testing.assert_close((out.loss, gradients["x"]), (x @ weights, weights.expand(3, 50)))


def test_many_rules_are_reported_in_the_order_written():
    rules = [f"x[{n}] {'<' if n % 2 else '>='} 0.5" for n in range(30)]
    rules.insert(7, "x[0] > 0.5 -> x[1] > 0.5")
    c, x = dl2c.compile(f"input x: real[30] constraint c: {', '.join(rules)}").c, torch.rand(9, 30)
    holds = list(((x < 0.5) == (torch.arange(30) % 2 == 1)).T)
    holds.insert(7, (x[:, 0] <= 0.5) | (x[:, 1] > 0.5))
    satisfied, fired = c(x=x).rules
    assert c.rules == rules and torch.equal(satisfied, torch.stack(holds, 1))
    assert torch.equal(fired[:, 7], x[:, 0] > 0.5) and fired[:, :7].all() and fired[:, 8:].all()


def test_forty_nested_equivalences():
    formula = "x[0] > 0"
    for n in range(1, 41):
        formula = f"(x[{n}] > 0 <-> {formula})"
    x = torch.randn(64, 41)
    out = dl2c.compile(f"input x: real[41] constraint c: {formula}", backend="torch").c(x=x)
    assert torch.equal(out.satisfied, (x <= 0).sum(1) % 2 == 0)
