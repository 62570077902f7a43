"""The commands replace only what dl2c wrote, and an output folder holds one run."""

import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from dl2c.cli import app


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.dl2").write_text("input x: real\nconstraint c: x <= 1")
    Path("q.dl2").write_text("find i[4, 4] where i in [0, 1], sum(i * i) > sum(c)")
    Path("p.vnnlib").write_text("(declare-const X_0 Real)(declare-const Y_0 Real)")
    np.savez("d.npz", x=np.zeros(3))


def run(line):
    return CliRunner().invoke(app, line.split())


def listed(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("models.py", "compile s.dl2 -o models.py"),
        ("other.dl2", "compile s.dl2 --emit ir -o other.dl2"),
        ("notes.txt", "query p.vnnlib --result notes.txt"),
        ("i.png", "query q.dl2 --bind c=1 -o ."),
        ("i.npy", "query q.dl2 --bind c=99 --timeout 0.1 -o ."),
        ("returned.0.npy", "query q.dl2 --bind c=1 -o ."),
        ("audit.json", "audit s.dl2 --data d.npz -o ."),
    ],
)
def test_a_file_of_the_users_is_kept(name, line):
    Path(name).write_text("saturday's work")
    before, done = listed("."), run(line)
    assert done.exit_code == 2 and name in done.stderr
    assert Path(name).read_text() == "saturday's work" and listed(".") == before


def test_a_generated_module_is_replaced_unless_it_is_read_only():
    module = Path("loss.py")
    for options in ("", "--emit ir", ""):
        assert run(f"compile s.dl2 -o loss.py {options}").exit_code == 0
    module.write_text("# A licence.\n\n" + module.read_text())
    assert run("compile s.dl2 -o loss.py").exit_code == 0 and "licence" not in module.read_text()
    module.chmod(0o444)
    assert "read-only" in run("compile s.dl2 -o loss.py").stderr


def test_a_folder_holds_one_run_and_whatever_the_user_put_there():
    assert run("query q.dl2 --bind c=1 -o out").exit_code == 0
    Path("out/notes.txt").write_text("mine")
    assert run("query q.dl2 --bind c=99 --timeout 0.1 -o out").exit_code == 1
    assert [name for name in listed("out") if not name.startswith("closest.")] == ["notes.txt"]
    Path("out/closest.i.png").write_text("retouched")
    assert run("audit s.dl2 --data d.npz -o out").exit_code == 0
    assert listed("out") == [
        "audit.html",
        "audit.json",
        "closest.i.png",
        "counterexamples.png",
        "notes.txt",
        "violations.csv",
    ]


def test_an_earlier_answer_that_is_an_input_is_kept():
    run("query q.dl2 --bind c=1 -o out")
    before, done = Path("out/i.npy").read_bytes(), run("query q.dl2 --bind c=out/i.npy -o out")
    assert "which this command reads" in done.stderr and Path("out/i.npy").read_bytes() == before


def test_a_run_that_fails_keeps_the_last_one():
    run("query q.dl2 --bind c=1 -o out")
    before = listed("out")
    assert run("query q.dl2 -o out").exit_code == 2 and listed("out") == before != []


def test_a_colour_image_does_not_broadcast_against_a_grey_variable():
    Image.new("RGB", (4, 4), "red").save("red.png")
    done = run("query q.dl2 --bind c=red.png")
    assert done.exit_code == 2 and "it is in colour" in done.stderr
