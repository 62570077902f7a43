"""Each pass gives the IR in `golden/`, and keeps the meaning of random formulas.

To accept a deliberate change, run `UPDATE_GOLDEN=1 make test` and read the diff.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import formulas as f
from dl2c import compiler
from dl2c.diagnostics import Source
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.types import INT, Type
from dl2c.ir.verify import InvalidIR, verify
from helpers import TESTS
from interpreter import evaluate

GOLDEN = TESTS / "golden"
RULE = "\n" + "-" * 20


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.txt")), ids=lambda path: path.stem)
def test_golden(path):
    """A file holds a spec, then its IR before and after the pass that the file is named for."""
    names = list(compiler.PASSES)
    spec = path.read_text(encoding="utf-8").split(RULE)[0]
    stages = names[max(0, names.index(path.stem) - 1) : names.index(path.stem) + 1]
    text = spec + "".join(
        f"{RULE} after {name}\n\n{compiler.to_ir(Source(spec), until=name)}" for name in stages
    )
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")


def test_every_pass_has_a_golden_file():
    assert {path.stem for path in GOLDEN.glob("*.txt")} == set(compiler.PASSES)


def after(name, formula):
    return compiler.optimise(Source(f"{f.DECLARATIONS} constraint c: {formula}"), until=name).rules[
        0
    ]


def samples(data):
    return [{name: x[i] for name, x in data.items()} | {"e": 0.5} for i in range(len(data["a"]))]


@settings(max_examples=60)
@given(f.formulas, st.integers(0, 2**16))
def test_formula_passes_keep_the_three_valued_truth(formula, seed):
    data = f.inputs(seed, f.EXTREMES + f.NOT_FINITE, batch=6)
    verdict = formula(data)
    expected = np.where(verdict.true, 1, np.where(verdict.false, 0, 0.5)).tolist()
    names = list(compiler.PASSES)
    for name in names[: names.index("lower-logic")]:
        body = after(name, formula.text).body
        assert [evaluate(body, sample) for sample in samples(data)] == expected, name
    merged = graph.merged([body])[0]
    assert [evaluate(merged, sample) for sample in samples(data)] == expected


ASSUMPTIONS = [
    "z in [-1, a]",
    "z < u",
    "normInf(z - u) <= 1.5",
    "abs(2 * z - b) < 3",
    "u - z <= 1",
    "z / b >= -1",
    "norm2(z - v) <= 2.1",
    "not z[0] > b",
    "z[0] * z[1] <= 1",
    "(z[0] <= 0 or z[1] <= 0)",
    "a <= 1",
]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(ASSUMPTIONS), min_size=1, max_size=3), st.integers(0, 2**16))
def test_extraction_keeps_the_set_of_counterexamples(assumptions, seed):
    formula = f"forall z[3]: {' and '.join(assumptions)} -> z[2] * z[1] > 1"
    original, (search,) = (
        after("frontend", formula).body.args[0],
        after("extract-domains", formula).searches,
    )
    rng = np.random.default_rng(seed)
    for sample in samples(f.inputs(seed, batch=12)):
        z = (rng.integers(-6, 7, 3) / 4).astype(np.float32)
        sample |= {"z*": z, "z*.inhabited": True, "b": sample["b"] or np.float32(1)}
        domain = {name: evaluate(node, sample) for name, node in search.variables[0].domain.items()}
        inside = (domain.get("lower", -9) <= z).all() and (z <= domain.get("upper", 9)).all()
        for place, limit in enumerate(search.variables[0].limits):
            own = {x: domain[search.variables[0].part_name(place, x)] for x in limit.names}
            if limit.kind == "ball":
                inside &= np.linalg.norm(z - own["centre"]) <= own["radius"]
            else:
                inside &= ((own["lowers"] <= z) & (z <= own["uppers"])).all(1).any()
        assert (evaluate(original, sample) == 0) == (inside and evaluate(search.goal, sample) == 0)


@pytest.mark.parametrize(
    ("formula", "op", "count"),
    [
        ("a + b <= 0, a + b >= 1", ops.add, 1),
        ("a + b <= 0, b + a >= 1", ops.add, 2),
        ("(a + b) + e <= a + (b + e)", ops.add, 4),
        ("a - a <= 0", ops.sub, 1),
        ("a * 0.0 <= a * -0.0", ops.mul, 2),
        ("sum(u) <= sum(u), sum(u) <= sum(v)", ops.sum_, 2),
        (" + ".join("a" * 1500) + " <= " + " + ".join("a" * 1501), ops.add, 1500),
    ],
    ids=lambda value: str(value)[:40],
)
def test_cse_merges_what_is_equal_and_applies_no_algebra(formula, op, count):
    nodes = graph.walk(graph.merged([after("frontend", formula).body]))
    assert sum(node.op is op for node in nodes) == count


def test_the_verifier_rejects_bad_ir():
    rule = after("frontend", "a <= b")
    a, b = rule.body.args
    free = ops.variable(key="z*", type=a.type)
    mistyped = Node(ops.add, (a, b), {}, Type(INT, (), True))
    for body in (
        a,
        ops.compare(free, b, relation="<"),
        ops.compare(mistyped, mistyped, relation="<"),
    ):
        with pytest.raises(InvalidIR):
            verify(replace(rule, body=body))
