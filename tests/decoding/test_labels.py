"""The semantic loss and `decode`, against an enumeration of every labelling."""

# ruff: noqa: E501
import itertools
import math
import random

import pytest
import torch

import dl2c
from dl2c.decoding import decoder

HEAD = """
input a: logits[3, 3]
input b: logits[4]
input m: multilabel[3]
input y: int
input g: bool[3]
input r: real
param k: int
const TABLE = [2, 0, 1, 2]
"""
LABELLINGS = list(itertools.product(*[range(3)] * 3, range(4), *[range(2)] * 3))


def number(rng, depth):
    """A random integer term, in the language and in Python."""
    i = rng.randrange(3)
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(
            [
                (f"class(a[{i}])", f"a[{i}]"),
                (f"class(a)[{i}]", f"a[{i}]"),
                ("class(b)", "b"),
                ("class(b.p)", "b"),
                ("count(m)", "sum(m)"),
                ("sum(class(a))", "sum(a)"),
                ("max(class(a))", "max(a)"),
                ("sum(class(a) * [9, 3, 1])", "(9 * a[0] + 3 * a[1] + a[2])"),
                (f"count(g and class(a) = {i})", f"sum(u and v == {i} for u, v in zip(g, a))"),
                ("TABLE[class(b)]", "TABLE[b]"),
                (f"class(a[class(a[{i}])])", f"a[a[{i}]]"),
                ("class(a[y % 3])", "a[y % 3]"),
                ("y", "y"),
                ("k", "k"),
                (str(i), str(i)),
            ]
        )
    (x, p), (z, q) = number(rng, depth - 1), number(rng, depth - 1)
    shape = rng.choice(["({} + {})", "({} - {})", "({} * {})", "(({} + {}) % 3)", "abs({} - {})"])
    return shape.format(x, z), shape.format(p, q)


def formula(rng, depth):
    i, j = rng.randrange(3), rng.randrange(3)
    if depth == 0:
        (x, p), (z, q) = number(rng, 1), number(rng, 1)
        relation = rng.choice(["==", "!=", "<", "<=", ">"])
        return rng.choice(
            [
                *[(f"({x} + 0 {relation} {z} + 0)", f"({p} {relation} {q})")] * 5,
                (f"class(a[{i}]) = {j}", f"(a[{i}] == {j})"),
                (f"class(a[{i}]) = class(a[{j}])", f"(a[{i}] == a[{j}])"),
                (f"class(b) in {{{i}, 3}}", f"(b in ({i}, 3))"),
                ("class(b) = y % 4", "(b == y % 4)"),
                (f"m[{i}]", f"m[{i}]"),
                (f"m.p[{i}] > 0.5", f"m[{i}]"),
                (f"m[class(a[{i}])]", f"m[a[{i}]]"),
                ("m[y % 3]", "m[y % 3]"),
                (f"g[{i}]", f"g[{i}]"),
                ("r > 0", "(r > 0)"),
                ("class(b) * r < 1", "(b * r < 1)"),
                (f"(exists t in range(3) if g[t]: class(a[t]) = {j})", f"any(u and v == {j} for u, v in zip(g, a))"),
                ("(forall t in range(2) if g[t + 1]: m[t] -> class(a[t]) != class(a[t + 1]))", "all(not m[t] or a[t] != a[t + 1] for t in range(2) if g[t + 1])"),
            ]
        )  # fmt: skip
    (x, p), (z, q) = formula(rng, depth - 1), formula(rng, rng.randrange(depth))
    text, code = rng.choice(
        [
            ("({}) and ({})", "({} and {})"),
            ("({}) or ({})", "({} or {})"),
            ("({}) -> ({})", "(not {} or {})"),
            ("({}) <-> ({})", "(bool({}) == bool({}))"),
            ("not ({}) and ({})", "(not {} and {})"),
            ("count([{}, {}, m[0]]) = 2", "(bool({}) + bool({}) + m[0] == 2)"),
        ]
    )
    return text.format(x, z), code.format(p, q)


def case(seed):
    """A rule, its bindings, and for each sample the log-probability of each valid labelling."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    text, code = formula(rng, rng.randrange(4))
    holds = eval(f"lambda a, b, m, y, g, r, k, TABLE=(2, 0, 1, 2): {code}")
    shapes = {"a": (5, 3, 3), "b": (5, 4), "m": (5, 3), "r": (5,)}
    given = {n: 2 * torch.randn(s, generator=generator).double() for n, s in shapes.items()}
    a, b, m = (given[name].requires_grad_() for name in "abm")
    y, g = (
        torch.randint(-1, 6, (5,), generator=generator),
        torch.rand(5, 3, generator=generator) < 0.7,
    )
    valid = torch.tensor(
        [
            [bool(holds(x[:3], x[3], x[4:], *data, 2)) for x in LABELLINGS]
            for data in zip(y.tolist(), g.tolist(), given["r"].tolist(), strict=True)
        ]
    )
    every = torch.tensor(LABELLINGS)
    logp = a.log_softmax(-1)[:, range(3), every[:, :3]].sum(-1) + b.log_softmax(-1)[:, every[:, 3]]
    logp = logp + torch.nn.functional.logsigmoid(m[:, None] * (2 * every[:, 4:] - 1)).sum(-1)
    # The last conjunct is always true, and gives every input its labels.
    text = f"{HEAD} constraint c using semantic: {text}, class(a[0]) + class(b) + count(m) >= 0"
    return text, {**given, "y": y, "g": g, "k": 2}, logp.masked_fill(~valid, -math.inf)


def check_decoded(found, logp):
    assert found.satisfied.tolist() == (logp.amax(1) > -math.inf).tolist()
    rows = torch.cat([found.labels["a"], found.labels["b"][:, None], found.labels["m"]], 1).tolist()
    for row, own, is_satisfied in zip(rows, logp.detach(), found.satisfied, strict=True):
        assert not is_satisfied or own[LABELLINGS.index(tuple(row))] == pytest.approx(own.max())


@pytest.mark.parametrize("seed", range(40))
def test_the_loss_its_gradient_and_decode_are_exact(seed):
    text, given, logp = case(seed)
    rule = dl2c.compile(text, backend="torch" if seed % 2 else "auto").c
    scores, possible = [given[name] for name in "abm"], logp.amax(1) > -math.inf
    loss, expected = rule(**given).loss, -logp[possible].logsumexp(1)
    torch.testing.assert_close(loss[possible], expected)
    assert (loss[~possible] == 1e27).all()
    found = torch.autograd.grad(loss.sum(), scores, materialize_grads=True)
    torch.testing.assert_close(found, torch.autograd.grad(expected.sum(), scores))
    check_decoded(rule.decode(**given), logp)


@pytest.mark.parametrize("seed", range(100, 124))
def test_the_solver_is_exact(seed, monkeypatch):
    def refuse(*arguments):
        raise dl2c.decoding.terms.TooMuchWork

    monkeypatch.setattr(dl2c.decoding.diagram.Compiler, "compiled", refuse)
    if seed % 2:  # so that conjuncts are added only once they fail
        monkeypatch.setattr(dl2c.decoding.label_problem, "MOST_INSTANCES", 0)
    text, given, logp = case(seed)
    found = dl2c.compile(text, backend="torch").c.decode(**given)
    assert isinstance(found, decoder.Decoded)
    check_decoded(found, logp)
