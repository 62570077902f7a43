"""Sets, and the types and bounds of searched variables."""

import pytest
import torch

import dl2c
from dl2c import compiler
from dl2c.diagnostics import Source
from dl2c.ir import graph, ops
from helpers import rule, tensor

HEAD = """
    input v: logits[4] input y: int input k: int[3] input s: int[T] input x: real[3]
    labels a, b, c, d
    const PAIR = {a, d} const THREE = [0, 1, 3] const ROWS = [{a, d}, {b, c}]
"""


@pytest.mark.parametrize(
    ("formula", "meaning"),
    [
        ("y in {a, d}", "y in (0, 3)"),
        ("y in PAIR", "y in (0, 3)"),
        ("y in ROWS[0]", "y in (0, 3)"),
        ("y in THREE", "y in (0, 1, 3)"),
        ("y in {}", "False"),
        ("y in s", "y in s"),
        ("y in s[s > 1]", "y in s and y > 1"),
        ("y in range(1, 3)", "y in (1, 2)"),
        ("y in range(1, 4, 2)", "y in (1, 3)"),
        ("class(v) in {a, d}", "best in (0, 3)"),
        ("class(v) in s", "best in s"),
        ("class(v) in range(2)", "best < 2"),
        ("k in {0, 1, y}", "all(n in (0, 1, y) for n in k)"),
        ("k in s", "all(n in s for n in k)"),
        ("k[k > 0] in s", "all(n in s for n in k if n > 0)"),
        ("sum(k in {0, 3}) = 2", "sum(n in (0, 3) for n in k) == 2"),
        ("sum(k in s) = 2", "sum(n in s for n in k) == 2"),
        ("forall n in {0, 2}: k[n] != y", "y not in (k[0], k[2])"),
        ("exists g in ROWS: y in g and class(v) in g", "(y in (0, 3)) == (best in (0, 3))"),
    ],
)
def test_membership_agrees_with_python(formula, meaning):
    v, y = torch.randn(60, 4), torch.randint(4, [60])
    k, s = torch.randint(4, [60, 3]), torch.randint(4, [60, 2])
    columns = zip(v.argmax(1).tolist(), y.tolist(), k.tolist(), s.tolist(), strict=True)
    expected = [eval(meaning, dict(zip(["best", *"yks"], row, strict=True))) for row in columns]
    assert rule(HEAD, formula)(v=v, y=y, k=k, s=s).satisfied.tolist() == expected


def lowered(statement):
    return compiler.optimise(Source(f"{HEAD} {statement}"), until="frontend").rules[0].body


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("forall t[] in [-1, 2]: x <= t", "forall t[]: t in [-1, 2] -> x <= t"),
        ("forall real t in [-1, 2]: x <= t", "forall t[]: t in [-1, 2] -> x <= t"),
        ("forall z[3] in {0, 1}: x <= z", "forall z[3]: z in {0, 1} -> x <= z"),
        ("forall prob z[3]: x <= z", "forall z[3]: z in [0, 1] -> x <= z"),
        ("forall int n[3] in [0, 5]: x <= n", "forall int n[3]: n in [0, 5] -> x <= n"),
        ("not exists t[] in [0, 1]: x <= t", "not exists t[]: t in [0, 1] and x <= t"),
        (
            "forall i in range(3), t[] in [0, 1] if i > y: x[i] <= t",
            "forall t[]: t in [0, 1] -> forall i in range(3) if i > y: x[i] <= t",
        ),
    ],
)
def test_a_bound_on_a_variable_is_its_antecedent(short, long):
    assert graph.equal(lowered(f"constraint r: {short}"), lowered(f"constraint r: {long}"))


@pytest.mark.parametrize("kind", ["int", "bool"])
def test_integers_and_booleans_are_whole_variables(kind):
    for statement in (
        f"constraint r: forall {kind} n[3]: n <= x",
        f"find {kind} n[3] where n <= x",
    ):
        (variable,) = [x for x in graph.walk([lowered(statement)]) if x.op is ops.variable]
        assert variable["whole"] and variable.shape == (3,)


def test_a_bounded_variable_is_searched():
    out = rule("input x: real", "forall t[] in [-1, 2]: t <= x")(x=tensor(0, 3))
    assert out.loss.tolist() == [2, 0] and out.witness["t"][0] == 2
    answer = dl2c.query("find z[2] in [3, 4] where z[0] > z[1] + 0.9")
    assert answer.found and answer.values["z"].min() >= 3 and answer.values["z"].max() <= 4
