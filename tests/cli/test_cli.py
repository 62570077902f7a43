import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from dl2c.cli import app
from helpers import EXAMPLES

SPEC = "# größe\ninput x: real\nconstraint c:\n\tx ≤ 1\n"


@pytest.fixture
def spec(tmp_path):
    path = tmp_path / "my spec.dl2"
    path.write_text(SPEC, encoding="utf-8")
    return path


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_compile_writes_the_same_module_in_every_process():
    command = [sys.executable, "-m", "dl2c", "compile", EXAMPLES / "supervised.dl2"]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second and b"segment_g = rt.Constraint(" in first


def test_a_faulty_spec_leaves_the_output_alone(spec, tmp_path):
    output = tmp_path / "out" / "loss.py"
    assert run("compile", spec, "-o", output).exit_code == 0
    before = output.read_bytes()
    spec.write_text("input x: real\nconstraint c: [bold]x <= y")
    result = run("compile", spec, "-o", output)
    assert result.exit_code == 2 and not result.stdout and output.read_bytes() == before
    assert f"{spec}:2:21: error: unexpected `x`" in result.stderr and "[bold]x" in result.stderr
    assert os.listdir(output.parent) == ["loss.py"]


@pytest.mark.parametrize(
    "saved",
    [
        SPEC.replace("\n", "\r\n").encode(),
        SPEC.replace("\n", "\r").encode(),
        SPEC.encode("utf-8-sig"),
    ],
)
def test_line_ends_and_a_byte_order_mark_change_nothing(saved, spec):
    clean = run("compile", spec).stdout
    spec.write_bytes(saved)
    assert run("compile", spec).stdout == clean


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "absent.dl2"], "absent.dl2: No such file"),
        (["compile", "{}", "-o", "{}"], "which this command reads"),
        (["compile", "{}", "--logic", "dl3"], "did you mean `dl2`?"),
        (["compile", "{}", "--dump-after", "nmf"], "the passes are frontend, desugar"),
        (["check", "."], "Is a directory"),
    ],
)
def test_errors_exit_with_2(arguments, message, spec):
    result = run(*(argument.format(spec) for argument in arguments))
    assert result.exit_code == 2 and message in result.stderr and spec.read_text("utf-8") == SPEC


def test_another_encoding_is_named(spec):
    spec.write_bytes("input x: real # größe".encode("cp1252"))
    assert ":1:19: error: this is not UTF-8 text" in run("check", spec).stderr


def test_the_ir_can_be_shown(spec):
    assert "compare x, 1.0, relation=<=" in run("compile", spec, "--dump-after", "nnf").stdout
    assert "return loss=" in run("compile", spec, "--emit", "ir").stdout


def test_check_reports_warnings_and_errors(spec):
    assert run("check", spec).exit_code == 0
    for formula, status, severity in (("abs(x) >= 0", 0, "warning"), ("y >= 0", 2, "error")):
        spec.write_text(f"input x: real\nconstraint c: {formula}")
        result = run("check", spec, "--json")
        (found,) = json.loads(result.stdout)["diagnostics"]
        assert (result.exit_code, found["severity"], found["line"]) == (status, severity, 2)
        assert f" {severity}: " in result.stderr
