"""Sharing operands saves work on clause sets, and changes no logic's values."""

import random
import subprocess
import sys

import pytest
import torch

import dl2c
from dl2c import compiler, logics
from dl2c.diagnostics import Source
from dl2c.ir import graph
from helpers import NAN

PASS = "share-operands"


def clauses(seed):
    """Long connectives around two cores, with repeated operands and one level of nesting."""
    rng = random.Random(seed)
    atoms = [f"{'not ' * (i % 3 == 0)}N(x)[{i}]" for i in range(10)]
    cores = [rng.sample(atoms, 4) for _ in range(2)]

    def connective(word):
        operands = rng.choice(cores) + rng.choices(atoms, k=rng.randint(1, 3))
        return f"({word.join(rng.sample(operands, len(operands)))})"

    rules = [connective(" or ") for _ in range(4)]
    rules += [" or ".join(connective(" and ") for _ in range(3))]
    return f"model N -> multilabel[10] input x: any constraint c: {', '.join(rules)}"


def measured(text, logic, logits):
    out = dl2c.compile(text, backend="torch", logic=logic).c(N=logits)
    (rule,) = compiler.optimise(Source(text), compiler.Settings(logic=logic)).rules
    gradient = torch.autograd.grad(out.loss[1:].sum(), logits)
    return (out.loss, out.satisfied, out.rules, gradient), len(graph.walk([rule.body]))


@pytest.mark.parametrize("logic", [*(x for x in logics.LOGICS if x != "semantic"), "dl2(or = min)"])
def test_every_logic_keeps_its_values_with_fewer_operations(logic, monkeypatch):
    # Small logits make the long products of `dl2` so small that it compresses them.
    logits = torch.randn(64, 10, dtype=torch.float64) * torch.logspace(-4, 1, 64)[:, None]
    logits[0, 1] = NAN
    text = clauses(len(logic))
    found, operations = measured(text, logic, logits.requires_grad_())
    monkeypatch.setitem(compiler.PASSES, PASS, lambda rule, _: rule)
    expected, before = measured(text, logic, logits)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-13, equal_nan=True)
    assert operations < before
    if logic == "dl2":
        assert torch.equal(found[0] == 0, found[1])


def test_sympy_is_imported_only_when_there_is_something_to_share():
    script = """
import sys
from dl2c import compiler
for second in ("a or f or g or h or i", "a or b or g or h or i"):
    text = f"input a, b, c, d, e, f, g, h, i: bool constraint r: a or b or c or d or e, {second}"
    compiler.to_python(compiler.Source(text))
    print("sympy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]
