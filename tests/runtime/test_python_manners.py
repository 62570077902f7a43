"""Typed keywords, outputs in a model's place, a tokenizer's batch, and how results print."""

import inspect
import os
import re
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import dl2c
import dl2c_runtime
from dl2c import compiler
from helpers import identity, rule, tensor

SPEC = """
model N -> logits[2]  input x: real[2]  input y: int  input other: any  param eps = 0.1  param k = 1
constraint robust: forall z like x: normInf(z - x) <= eps -> class(N(z)) = y
constraint float: N(x)[k] >= 0
"""
AGENT = "model A -> (policy: logits[2], value: real, extra: real)  input x: any"
USES = """
import torch
from loss import float as positive, robust
x, N = torch.zeros(1), torch.nn.Identity()
robust(N=N, x=x, y=x, eps=1, other=3).loss.mean()
positive.decode(N=x)
robust(N=N, x=x, y=x, epsilon=1)  # call-arg
robust.options(steps=1).using("qll")(N=N, x=x)  # call-arg
robust.value_and_grad(N=N, x=x, y=x, eps="1")  # arg-type
positive.project(N=N, kk=1)  # call-arg
robust(N=N, x=x, y=x).los  # attr-defined
"""
# Reading all of torch would take mypy a minute.
TORCH = """
from typing import Any
class Tensor:
    def mean(self) -> Tensor: ...
def __getattr__(name: str) -> Any: ...
"""


def test_mypy_checks_the_keywords(tmp_path, monkeypatch):
    from mypy import api

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(Path(dl2c_runtime.__file__).parent.parent))
    files = {
        "loss.py": compiler.to_python(compiler.Source(SPEC)),
        "uses.py": USES,
        "torch.pyi": TORCH,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    flags = "--strict --no-site-packages --follow-imports=silent --cache-dir"
    report = api.run([*flags.split(), os.devnull, "uses.py", "loss.py"])[0]
    found = re.findall(r"(?m)^(\S+):(\d+): error: .*\[([\w-]+)\]$", report)
    lines = enumerate(USES.split("\n"), 1)
    assert found == [("uses.py", str(n), x.split("# ")[1]) for n, x in lines if "#" in x], report


def test_inspect_sees_the_keywords():
    own = inspect.signature(dl2c.compile(SPEC).robust.options(steps=2)).parameters
    assert list(own) == ["N", "x", "y", "eps", "other", "k"]
    assert own["eps"].default == 0.1 and own["x"].default is own["x"].empty
    awkward = rule("input self, others, ℌ: real  param lambda = 1.5", "self + others + ℌ < lambda")
    given = {"self": tensor(1), "others": tensor(1), "ℌ": tensor(0), "lambda": 3}
    assert inspect.signature(awkward).bind(**given) and awkward(**given).satisfied


@pytest.mark.parametrize(
    "wrap", [lambda v: {"logits": v}, lambda v: SimpleNamespace(logits=v), lambda v: (v, None)]
)
def test_a_whole_output_stands_for_its_model(wrap):
    c, v = rule("model N -> logits[2]  input x: any", "class(N(x)) = 0"), tensor([0, 2], [1, 0])
    for _ in range(2):
        out, gradients = c.value_and_grad(N=wrap(v))
        assert out.loss.tolist() == [2, 0] and gradients["N"][0].tolist() == [-1, 1]
    assert c.decode(N=wrap(v)).labels["N"].tolist() == [0, 0]


@pytest.mark.parametrize(
    "wrap",
    [dict, SimpleNamespace, lambda **x: tuple(x.values()), namedtuple("Out", "value extra policy")],
)
def test_several_results_stand_for_their_model(wrap):
    c = rule(AGENT, "A(x).value <= A(x).policy[1]")
    for value in (3, 5):
        given = wrap(policy=tensor([0, 1]), value=tensor(value), extra=None)
        out, gradients = c.value_and_grad(A=given)
        assert out.loss == c(A=lambda _: given, x=[0]).loss == value - 1  # noqa: B023
        assert gradients["A.value"] == 1 and gradients["A.policy"].tolist() == [[0, -1]]
    assert c.project(A=given).values["A.value"].item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("formula", "given", "message"),
    [
        ("A(x).value <= 0", {"policy": tensor(1)}, "gives no result named value"),
        ("A(x).value <= 0", (tensor(1), tensor(1)), "declares 3 results, but it gives 2"),
        ("A(x).value <= 0", None, "must be callable, not NoneType"),
        ("A(x).value <= A(x, x).value", {"value": tensor(1)}, "only where a rule has no search"),
    ],
)
def test_an_output_that_cannot_stand_in(formula, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rule(AGENT, formula)(A=given, x=[0])


def test_a_tokenizers_batch():
    c = rule(
        "input input_ids: int[T]  param label = 9  param most = 3", "input_ids <= label + most"
    )
    ids = torch.ones(1, 2, dtype=torch.long)
    batch = dict.fromkeys(["input_ids", "token_type_ids", "attention_mask"], ids)
    assert c(**batch).satisfied and c(**batch, labels=ids, label=0).satisfied
    for name, value in {"mots": 1, "mst": ids, "labels": ids, "length": 4, "words": ids}.items():
        with pytest.raises(TypeError, match=f"no binding named {name}"):
            c(**batch, **{name: value})


def test_results_print_as_summaries():
    spec, x = dl2c.compile(SPEC), tensor([0, 1], [3, 0])
    out = spec.robust(N=identity, x=x, y=torch.tensor([0, 0]))
    assert repr(out) == "<Result: 1 of 2 satisfied; mean loss 0.6, largest 1.2; witness z [2, 2]>"
    assert repr(spec.float(N=x[:0])) == "<Result: 0 of 0 satisfied>"
    assert repr(spec.float(N=x.to("meta"))).startswith("<Result")
    assert repr(spec.float.project(N=x)) == "<Projection: 2 of 2 satisfied; values N [2, 2]>"
    decoded = rule("input v: logits[2]", "class(v) = 0").decode(v=x)
    assert repr(decoded) == "<Decoded: 2 of 2 satisfied; labels v [2]>"
    text = """record R { n: int in [0, 3]  c: {a, b} }
        find R r, z[9] in [1, 1] where r.n > 2, r.c = b return r.n"""
    shown = "; r = R(n=3, c=b); z = [9] elements from 1 to 1; returned 3>"
    assert repr(dl2c.query(text)).endswith(shown)
