"""A long rule becomes a few tables, runs as a kernel, and keeps the values of its parts."""

import random

import pytest
import torch
from torch.nn.functional import logsigmoid

import dl2c
from dl2c import compiler, logics
from dl2c.backend import stage_text
from dl2c.diagnostics import Source
from dl2c_runtime import FallbackWarning
from helpers import NAN

LOGICS = [*(x for x in logics.LOGICS if x != "semantic"), "dl2(or = min)", "dl2(xi = 2)"]
HEAD = "input m: multilabel[9] input v: logits[T, 5] input w: real[3, 4] input y: int constraint c:"
ATOMS = {
    "labels": lambda r: f"{r.choice(['', 'not '])}m.p[{r.randrange(9)}]",
    "terms": lambda r: r.choice(
        [
            f"w[{r.randrange(3)}, {r.randrange(4)}] * {r.random():.2f} <= m[{r.randrange(9)}]",
            f"sum(w[:, {r.randrange(3)}:][:, :2]) > {r.random():.2f}",
            f"class(v[{r.randrange(2)}]) != {r.randrange(5)}",
            f"max(m[[{r.randrange(9)}, {r.randrange(9)}]]) >= 1",
            f"y = {r.randrange(3)}",
        ]
    ),
    "tokens": lambda r: r.choice(
        [f"class(v[t]) = {r.randrange(5)}", f"v[t, {r.randrange(5)}] < 0", f"m.p[{r.randrange(9)}]"]
    ),
}


def clauses(kind, count, lengths):
    rng = random.Random(count)

    def clause():
        first, *rest = (ATOMS[kind](rng) for _ in range(rng.choice(lengths)))
        return f"({first} {rng.choice(['or', 'or', '->'])} ({' or '.join(rest)}))"

    rules = [clause() for _ in range(count)]
    rules += rules[:1]  # a repeated rule counts twice
    if kind == "tokens":
        return f"{HEAD} forall t in range(T): {' and '.join(rules)}"
    return f"{HEAD} {', '.join(rules)}"


def data():
    given = {"m": (12, 9), "v": (12, 3, 5), "w": (12, 3, 4)}
    given = {name: torch.randn(shape, dtype=torch.float64) * 2 for name, shape in given.items()}
    given["m"][0, 1] = NAN
    return given | {"y": torch.randint(3, [12])}


def measured(text, logic, backend, given):
    c = dl2c.compile(text, backend=backend, logic=logic).c
    out, gradients = c.value_and_grad(**given)
    finite = {name: x[1:] for name, x in gradients.items()}
    return (out.loss, out.satisfied, out.rules, finite), c.rules


@pytest.mark.parametrize(
    ("kind", "logic"),
    [*(("labels", x) for x in LOGICS), *((x, y) for x in ATOMS for y in ("dl2", "s_product"))][:-1],
)
def test_tables_give_what_the_written_rules_give(kind, logic, monkeypatch):
    text, given = clauses(kind, 13, [2, 2, 3, 6, 7]), data()
    found, texts = measured(text, logic, "torch", given)
    monkeypatch.setitem(compiler.PASSES, "roll-up-formulas", lambda rule, _: rule)
    monkeypatch.setattr(stage_text, "before_gathers", list)
    expected, written = measured(text, logic, "torch", given)
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9, equal_nan=True)
    assert texts == written


def test_rolled_rules_in_kernels(backend):
    text, given = clauses("labels", 30, [2, 3, 5, 6]), data()
    found, expected = (measured(text, "product", x, given)[0] for x in (backend, "torch"))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_the_code_does_not_grow_with_the_clauses():
    def statements(count):
        text = compiler.to_python(Source(clauses("labels", count, [3])), compiler.Settings("torch"))
        return text.count(" = ")

    assert statements(300) <= 1.2 * statements(60)


def test_a_search_breaks_the_one_clause_that_can_be_broken():
    rules = [f"(z[{i}] <= {0.9 if i == 7 else 2} or z[{(i + 1) % 14}] >= 0.1)" for i in range(14)]
    text = (
        f"input x: real[14] constraint c: forall z[14] in [0, 1]: {' and '.join(rules)} and x <= 9"
    )
    out = dl2c.compile(text).c(x=torch.zeros(2, 14))
    z = out.witness["z"]
    assert not out.satisfied.any() and (z[:, 7] > 0.9).all() and (z[:, 8] < 0.1).all()


def test_a_very_long_sum_is_a_kernel():
    text = "x[0]" + "".join(f" {'+-'[n % 2]} {n % 5} * x[{n * 7 % 31}] + 1" for n in range(600))
    n = torch.arange(600)
    weights = torch.eye(31)[0].index_add(0, n * 7 % 31, (n % 5 * (1.0 - n % 2 * 2)))
    c, x = dl2c.compile(f"input x: real[31] constraint c: {text} <= 0").c, torch.rand(3, 31)
    out, gradients = c.value_and_grad(x=x)
    torch.testing.assert_close(
        (out.loss, gradients["x"]), (x @ weights + 600, weights.expand(3, 31))
    )
    assert c.kernels()["c_loss"].is_kernel


def test_a_stage_says_why_it_has_no_kernel(monkeypatch):
    product = "input x: real[70] param w: real[70, 70] constraint c: x @ w <= 0"
    assert "matrix product" in dl2c.compile(product).c.kernels()["c_loss"].reason
    monkeypatch.setattr(stage_text.LoopWriter, "most_statements", 3)
    c = dl2c.compile("input x: real[2] constraint c: exp(x) <= 1").c
    with pytest.warns(FallbackWarning, match="c_loss runs as torch code") as caught:
        assert c(x=torch.zeros(1, 2)).satisfied and not c(x=torch.ones(1, 2)).satisfied
    assert len(caught) == 1 and not c.kernels()["c_loss"].is_kernel


@pytest.mark.parametrize("count", [3, 14])
def test_a_disjunction_of_very_unlikely_parts(count, backend):
    text = f"input m: multilabel[{count}] constraint c: " + " or ".join(
        f"m.p[{i}]" for i in range(count)
    )
    logits = torch.randn(20, count) - torch.tensor([0, 10, 25, 120, 3000]).repeat(4)[:, None]
    out, gradients = dl2c.compile(text, backend=backend, logic="product").c.value_and_grad(m=logits)
    exact = logits.double().requires_grad_()
    # The chance that a part is the first to hold.
    before = logsigmoid(-exact).cumsum(1) - logsigmoid(-exact)
    truth = -(logsigmoid(exact) + before).logsumexp(1)
    expected = truth.float(), torch.autograd.grad(truth.sum(), exact)[0].float()
    torch.testing.assert_close((out.loss, gradients["m"]), expected, rtol=1e-4, atol=1e-6)


def test_many_bindings_are_ranked_by_rows(backend):
    pairs = "forall top 3 i in range(T), j in range(T) if i < j: a[i] + b[j] >= 3 -> a[j] <= b[i]"
    c = dl2c.compile(f"input a, b: real[T] constraint c using product: {pairs}", backend=backend).c
    a, b = torch.randn(2, 12, 9) * 0.6
    a[6:], b[6:] = a[6:] * 3, b[6:] * 3
    sums = (a[:, :, None] + b[:, None]).where(torch.ones(9, 9).triu(1) > 0, -torch.inf).flatten(1)
    gaps, out = (a[:, None] - b[:, :, None]).flatten(1), c(a=a, b=b)
    is_broken = ((sums >= 3) & (gaps > 0)).any(1)
    assert torch.equal(out.satisfied, ~is_broken) and is_broken.any()
    losses = (gaps.relu() - (3 - sums).relu()).relu().gather(1, sums.topk(3).indices).sum(1)
    is_untied = (sums >= 3).sum(1) <= 3
    torch.testing.assert_close(out.loss[is_untied], losses[is_untied])
    assert losses[is_untied].any()
