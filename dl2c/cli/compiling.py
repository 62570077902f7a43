"""The commands `dl2c compile` and `dl2c check`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from dl2c.cli import common
from dl2c.cli.common import ERROR, print_source, report, reporting_errors
from dl2c.diagnostics import Diagnostic, Source, SpecError
from dl2c.outputs import check_not_input, write_file

_IR_HEAD = "# The IR of a spec, written by dl2c.\n"
# A module's docstring says who wrote it. Comments, such as a licence, may stand above it.
_GENERATED = rb'(#.*\n|\s)*("""Constraint losses|# The IR of a spec), written by dl2c'


@click.command("compile")
@common.spec_argument
@click.option("--output", "-o", type=common.PATH, help="The file to write; by default, stdout.")
@click.option(
    "--backend",
    type=click.Choice(["auto", "torch", "compile", "simd", "triton"]),
    default="auto",
    help="How the module runs.",
)
@common.logic_option
@common.dialect_option
@click.option(
    "--emit", type=click.Choice(["python", "ir"]), default="python", help="What to write."
)
@click.option("--dump-after", metavar="PASS", help="Print the IR after this pass.")
def compile_spec(
    spec: Path,
    output: Path | None,
    backend: str,
    logic: str | None,
    dialect: str | None,
    emit: str,
    dump_after: str | None,
) -> None:
    """Write a Python module that exports one loss for each constraint."""
    from dl2c import compiler  # here, so that --help does not wait for it

    with reporting_errors():
        source, settings = compiler.read(spec), compiler.Settings(backend, logic, dialect)
        if output:
            check_not_input(output, source.paths)
        if dump_after:
            print_source(compiler.to_ir(source, settings, until=dump_after))
            if not output:
                return
        warnings: list[Diagnostic] = []
        is_ir = emit == "ir"
        text = (
            compiler.to_ir(source, settings)
            if is_ir
            else compiler.to_python(source, settings, warnings)
        )
        report(source, warnings)
        if output:
            write_file(output, (_IR_HEAD * is_ir + text).encode(), _GENERATED)
        else:
            print_source(text)


@click.command()
@common.spec_argument
@common.logic_option
@common.dialect_option
@common.json_option
def check(spec: Path, logic: str | None, dialect: str | None, as_json: bool) -> None:
    """Report errors, and warn of rules that can never fire or that give no gradient."""
    from dl2c import compiler

    with reporting_errors():
        try:
            source = compiler.read(spec)
            found = compiler.check(source, compiler.Settings(logic=logic, dialect=dialect))
        except SpecError as error:
            source, found = error.source, error.diagnostics
        report(source, found)
    failed = any(diagnostic.severity == "error" for diagnostic in found)
    if as_json:
        listed = [_as_json(item, source) for item in found]
        print(json.dumps({"ok": not failed, "diagnostics": listed}))
    elif not found:
        print(f"{spec}: no faults found", file=sys.stderr)
    raise SystemExit(ERROR if failed else 0)


def _as_json(diagnostic: Diagnostic, source: Source) -> dict[str, Any]:
    line, column, *_ = diagnostic.span or (1, 1)
    file, line = source.place(line)
    text = {"message": diagnostic.message, "hint": diagnostic.hint}
    return {"severity": diagnostic.severity, "file": file, "line": line, "column": column, **text}
