"""The `dl2c` command."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from dl2c.diagnostics import Diagnostic, Source, SpecError
from dl2c.version import __version__

ERROR = 2

app = typer.Typer(
    help="Compile logical constraints on neural networks to fast, exact PyTorch losses.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Backend(StrEnum):
    AUTO = "auto"
    TORCH = "torch"
    COMPILE = "compile"
    TRITON = "triton"


class Emit(StrEnum):
    PYTHON = "python"
    IR = "ir"


SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="A .dl2 file.", show_default=False)]
LogicName = Annotated[
    str | None, typer.Option(help="The logic of constraints that have no `using`.", metavar="NAME")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dl2c {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command("compile")
def compile_spec(
    spec: SpecPath,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write; by default, stdout.")
    ] = None,
    backend: Annotated[Backend, typer.Option(help="How the module runs.")] = Backend.AUTO,
    logic: LogicName = None,
    emit: Annotated[Emit, typer.Option(help="What to write.")] = Emit.PYTHON,
    dump_after: Annotated[
        str | None, typer.Option(help="Print the IR after this pass.", metavar="PASS")
    ] = None,
) -> None:
    """Write a Python module that exports one loss for each constraint."""
    from dl2c import compiler  # here, so that --help does not wait for sympy

    with _reporting_errors():
        if output and output.exists() and output.samefile(spec):
            raise ValueError(f"the output would overwrite the spec {spec}")
        source = compiler.read(spec)
        _report(source, compiler.check(source, logic))
        if dump_after:
            _print(compiler.to_ir(source, logic, until=dump_after))
            if not output:
                return
        is_ir = emit is Emit.IR
        text = (
            compiler.to_ir(source, logic)
            if is_ir
            else compiler.to_python(source, backend.value, logic)
        )
        if output:
            _write_atomically(output, text)
        else:
            _print(text)


@app.command()
def check(
    spec: SpecPath,
    logic: LogicName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Report errors, and warn of rules that can never fire or that give no gradient."""
    from dl2c import compiler

    with _reporting_errors():
        try:
            source = compiler.read(spec)
            found = compiler.check(source, logic)
        except SpecError as error:
            source, found = error.source, error.diagnostics
        _report(source, found)
    failed = any(diagnostic.severity == "error" for diagnostic in found)
    if as_json:
        print(json.dumps({"ok": not failed, "diagnostics": [_as_json(item) for item in found]}))
    elif not found:
        print(f"{spec}: no faults found", file=sys.stderr)
    raise typer.Exit(ERROR if failed else 0)


def _as_json(diagnostic: Diagnostic) -> dict[str, Any]:
    line, column, *_ = diagnostic.span or (1, 1)
    text = {"message": diagnostic.message, "hint": diagnostic.hint}
    return {"severity": diagnostic.severity, "line": line, "column": column, **text}


@contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        _report(error.source, error.diagnostics)
        raise typer.Exit(ERROR) from None
    except (OSError, ValueError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        _say(f"dl2c: error: {message}")
        raise typer.Exit(ERROR) from None


def _report(source: Source, diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        _say(diagnostic.render(source))


def _say(message: str) -> None:
    from rich.console import Console
    from rich.text import Text

    text = Text(message)  # not markup: it quotes the user's own lines
    text.highlight_regex(r"(?m)\A.*? (error):|^ +\^+$", "bold red")
    text.highlight_regex(r"\A.*? warning:", "bold yellow")
    text.highlight_regex(r"(?m)^ +hint:", "cyan")
    Console(stderr=True, soft_wrap=True).print(text)


def _print(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # Python reads source as UTF-8, whatever the locale
    sys.stdout.flush()


def _write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # a directory, or a device such as /dev/null
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_text(text, encoding="utf-8", newline="\n")
        os.replace(draft, target)
