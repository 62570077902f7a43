"""Imports, a constraint's name as a formula, labels in quotes, and rows that unpack."""

import json
import pickle

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import dl2c
from dl2c import api
from dl2c.cli import app
from helpers import identity, rule, tensor

ROBUST = """
model N -> logits[2]  input x: real[2]  input y: int  param eps = 0.3
constraint robust: forall z like x: normInf(z - x) <= eps -> class(N(z)) = y
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8", newline="")

    return write


def run(command):
    return CliRunner().invoke(app, command.split())


def test_a_module_and_a_pickle_carry_what_they_import(write, tmp_path):
    write(
        {
            "a/main.dl2": 'import "../b/one.dl2" constraint c: low, x<=TOP import "../b/two.dl2"',
            "b/one.dl2": '\ufeffimport "two.dl2"\r\nconstraint low: x >= 1 # no line end',
            "b/two.dl2": "input x: real\nconst TOP = 100_000",
        }
    )
    stored, code = pickle.dumps(dl2c.load("a/main.dl2").c), run("compile a/main.dl2").stdout
    as_text = dl2c.compile('import "a/main.dl2"').c
    for path in tmp_path.glob("*/*.dl2"):
        path.unlink()
    for c in (pickle.loads(stored), api.imported(code).c.using("dl2"), as_text):
        assert c(x=tensor(0, 5, 100_002)).loss.tolist() == [1, 0, 2]
    assert str(tmp_path) not in code


@pytest.mark.parametrize(
    ("common", "place", "message"),
    [
        ("\n\ndef d: x + q", ("common.dl2", 3), "unknown name `q`"),
        ("\ndef d: x +", ("common.dl2", 2), "ends too early"),
        ("input x: int", ("common.dl2", 1), "line 1 of main.dl2"),
        ('\nimport "gone.dl2"', ("common.dl2", 2), "cannot import gone.dl2: No such file"),
        ('import "main.dl2"', ("common.dl2", 1), "main.dl2 imports common.dl2 imports main.dl2"),
        ('import "."', ("common.dl2", 1), "not a file"),
        ("import other", ("common.dl2", 1), "in quotes"),
        ("def d: x", ("main.dl2", 3), "expected a formula"),
    ],
)
def test_a_fault_is_shown_in_its_own_file(write, common, place, message):
    main = 'input x: real\nimport "common.dl2"\nconstraint c: x' + " > 0" * (place[0] != "main.dl2")
    write({"main.dl2": main, "common.dl2": common})
    done = run("check main.dl2 --json")
    (found,) = json.loads(done.stdout)["diagnostics"]
    assert (found["file"], found["line"]) == place
    assert "{}:{}:".format(*place) in done.stderr and message in done.stderr


def test_an_output_never_replaces_an_imported_file(write, tmp_path):
    common = "# The IR of a spec, written by dl2c.\ninput x: real"
    write({"main.dl2": 'import "common.dl2" constraint c: x > 0', "common.dl2": common})
    assert "would overwrite common.dl2" in run("compile main.dl2 -o common.dl2").stderr
    assert (tmp_path / "common.dl2").read_text() == common


@pytest.mark.parametrize(
    "query", ["find where not robust", "find x[2] in [0, 1] where x[0] >= x[1] + 0.5, not robust"]
)
def test_a_query_denies_a_constraint(query):
    answer = dl2c.query(ROBUST + query, {"N": identity, "x": tensor(0.5, 0), "y": 0}, seed=0)
    x, z = answer.values.get("x", tensor(0.5, 0)), answer.values["z"]
    assert answer.found and (z - x).abs().max() <= 0.3 and z[1] >= z[0] and x[0] >= x[1] + 0.5


def test_unknowns_have_their_declared_types():
    answer = dl2c.query("find int k in [0, 9], int j, bool u[2] where k * k = 49, j = k + 1, u")
    assert repr(answer).endswith("k = 7; j = 8; u = [True, True]>")
    assert answer.values["j"].dtype == torch.int64 and answer.holds_at(**answer.values)
    assert not answer.holds_at(k=torch.tensor(6))


def test_a_query_cannot_assert_a_search():
    with pytest.raises(dl2c.SpecError, match="holds at every point"):
        dl2c.query(ROBUST + "find x[2] where robust", {"N": identity})


def test_any_other_meaning_of_a_name_comes_before_the_constraint():
    spec = dl2c.compile("""
        input x, import, record: real[2]
        constraint x: x >= 0   constraint max: max(x) < inf   constraint inf: import <= record
        constraint both: max and x[0] > 1""")
    assert spec.both(x=tensor([2, -1], [0, 1])).satisfied.tolist() == [True, False]
    with pytest.raises(dl2c.SpecError, match="in terms of itself"):
        dl2c.compile("constraint a: b  constraint b: a")


def test_labels_of_any_text():
    declarations = """input v: logits[4]  input x: int  labels "O", "B-PER", 'say "#x"', "x" """
    for formula, expected in {
        'class(v) = "B-PER"': [1],
        """class(v) in {O, 'say "#x"'}""": [0, 2],
        'class(v) = "x" or class(v) = x': [0, 3],
    }.items():
        out = rule(declarations, formula)(v=torch.eye(4), x=torch.zeros(4, dtype=torch.long))
        assert out.satisfied.nonzero()[:, 0].tolist() == expected
    with pytest.raises(dl2c.SpecError, match="did you mean `B-PER`"):
        rule(declarations, 'class(v) = "B_PER"')


@pytest.mark.parametrize(
    ("declaration", "edges"),
    [
        ("const E = [[0, 1], [2, 1]]", "E"),
        ("param E: int[K, 2]", "E"),
        ("", "[[0, 1], [2, 1]]"),
    ],
)
def test_rows_unpack(declaration, edges):
    c = rule(f"input v: real[3] {declaration}", f"forall (a, b) in {edges} if a != b: v[a] <= v[b]")
    given = {"E": [[0, 1], [2, 1]]} if "param" in declaration else {}
    assert c(v=tensor([3, 1, 2], [0, 1, 0]), **given).loss.tolist() == [3, 0]
    with pytest.raises(dl2c.SpecError, match="3 variables cannot unpack"):
        rule(declaration, f"forall (a, b, c) in {edges}: a < b")


def test_an_audit_never_replaces_an_imported_file(write, tmp_path):
    write(
        {
            "main.dl2": 'import "out/audit.json" constraint c: x > 0',
            "out/audit.json": "input x: real",
        }
    )
    np.savez(tmp_path / "data.npz", x=np.ones(2, np.float32))
    assert "would overwrite out/audit.json" in run("audit main.dl2 --data data.npz -o out").stderr
