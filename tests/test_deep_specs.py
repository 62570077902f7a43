"""Specs as deep as the manual allows compile, and the interpreter's settings stay as they are."""

import gc
import sys
import threading

import pytest
import torch

import dl2c
from dl2c import compiler, recursion
from dl2c.diagnostics import Source

DEPTH = 480


def nested(template, core, times):
    for n in range(times):
        core = template.format(core, n=n % 7)
    return core


def compiled(formula, head="input x: real[7]", using="", backend="torch"):
    return dl2c.compile(f"{head} constraint c {using}: {formula}", backend=backend).c


def alternating(times):
    """It holds where x[0] is positive, whatever the other elements are."""
    return nested("(x[{n}] > 9 or (x[{n}] < 9 and {}))", "x[0] > 0", times // 2)


def test_another_thread_sees_no_change_of_settings(monkeypatch):
    def settings():
        return sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold(), threading.stack_size()

    def watched(rule, logic):
        watcher = threading.Thread(target=lambda: seen.append(settings()))
        watcher.start()
        watcher.join()
        return rule

    seen, before = [], settings()
    monkeypatch.setitem(compiler.PASSES, "frontend", watched)
    compiled(alternating(100))
    assert seen == [before] and settings() == before


@pytest.mark.parametrize(
    "formula",
    [
        nested("abs({})", "x[0]", DEPTH) + " = x[0]",
        nested("not {}", "x[0] > 0", DEPTH),
        alternating(DEPTH),
        f"all({alternating(DEPTH)})",
        nested("-({})", "x[0]", DEPTH) + " > 0",
        "x[0]" + " * 1.0001 / 1.0001" * 600 + " > 0",
    ],
    ids=["calls", "negations", "connectives", "elements", "signs", "a flat chain"],
)
def test_the_deepest_rules_give_the_right_verdict(formula):
    x = torch.linspace(-1, 1, 42).view(6, 7)
    assert torch.equal(compiled(formula)(x=x).satisfied, x[:, 0] > 0)


def test_a_deep_rule_keeps_its_kernels():
    text = f"input x: real[7] constraint c: {nested('tanh({})', 'x', 200)} > 0"
    module = compiler.to_python(Source(text))
    assert "rt.Loops(" in module and "rt.Kernel(" in module


@pytest.mark.parametrize(
    "domain",
    [
        nested("-({})", "z", DEPTH) + " in [0, 1]",
        nested("(z >= -{n} and {})", "z <= 1", DEPTH),
        nested("(1 * {})", "norm2(z - 0.5)", DEPTH) + " <= 0.5",
    ],
    ids=["a term", "a conjunction", "a ball"],
)
def test_a_deep_antecedent_bounds_its_variable(domain):
    c = compiled(f"forall z[2]: {domain} -> sum(z) <= x[0]")
    assert c(x=torch.tensor([[3.0] * 7, [1.0] * 7])).satisfied.tolist() == [True, False]


def test_a_deep_rule_is_proved():
    body = nested("(z[0] > 1{n} or (z[1] < 1{n} and {}))", "z[0] <= x[0]", 120)
    c = compiled(f"forall z[2] in [0, 1]: {body}")
    assert c.prove(x=torch.tensor([[3.0] * 7, [0.5] * 7])).proved.tolist() == [True, False]


def test_a_deep_rule_is_counted_and_decoded():
    body = nested("(p[{n}] and (p[7] or {}))", "p[8]", DEPTH // 2)
    c, p = compiled(body, "input p: prob[9]", "using semantic"), torch.full((1, 9), 0.4)
    # The outermost two operands and p[7], or else all of the other eight.
    expected = 0.4**2 + 0.6 * 0.4**8
    torch.testing.assert_close(c(p=p).loss.exp(), torch.tensor([1 / expected]))
    assert c.decode(p=p).satisfied.all()


def test_a_deep_rule_is_projected_on():
    c = compiled(nested("-({})", "N(x)", DEPTH) + " <= 1", "model N -> real[2] input x: real[2]")
    out = c.project(N=lambda x: x, x=torch.tensor([[0.0, 3.0]]))
    torch.testing.assert_close(out.values["N"], torch.tensor([[0.0, 1.0]]))


def test_a_deep_vnnlib_property_compiles():
    head = "(declare-const X_0 Real)(declare-const Y_0 Real)(assert (<= X_0 1))(assert (>= X_0 0))"
    formula = nested("(or (>= Y_0 1{n}) (not {}))", "(>= Y_0 2)", DEPTH // 2)
    term = nested("(* 1.5 (+ Y_0 {}))", "Y_0", DEPTH // 2)
    settings = compiler.Settings(backend="torch")
    for assertion in (formula, f"(>= {term} 0)"):
        assert "rt.Query(" in compiler.to_python(Source(f"{head}(assert {assertion})"), settings)


def test_recursion_without_end_is_stopped():
    @recursion.recursive
    def endless():
        endless()

    with pytest.raises(RecursionError):
        endless()
