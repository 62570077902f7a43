"""What the commands share: arguments, errors and output."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from dl2c.diagnostics import Diagnostic, Source, SpecError

NOT_FOUND, ERROR, INTERRUPTED = 1, 2, 130
_BIND_HELP = (
    "A model (file.py:name, package.module:name, model.onnx[.gz], model.pt2), "
    "a tensor (an image, .npy, .safetensors[:key]) or a number."
)

PATH = click.Path(path_type=Path)

spec_argument = click.argument("spec", type=PATH)
dialect_option = click.option(
    "--dialect", metavar="NAME", help="`dl2lib` for a query that writes out its batch axis."
)
logic_option = click.option(
    "--logic", metavar="NAME", help="The logic of constraints that have no `using`."
)
bind_option = click.option("--bind", multiple=True, metavar="NAME=SOURCE", help=_BIND_HELP)
trust_option = click.option(
    "--trust-pickles",
    is_flag=True,
    help="Let --bind open a scikit-learn model's .joblib or .pkl file, which can run any code.",
)
seed_option = click.option("--seed", default=0, help="The same seed repeats a run.")
device_option = click.option("--device", help="By default, that of the models.")
pixel_max_option = click.option(
    "--pixel-max",
    type=click.FloatRange(0, min_open=True),
    help="The value of a white pixel: 1 or 255. By default, it follows the spec's bounds.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns any exception into a message on stderr and an exit status."""
    try:
        yield
    except SpecError as error:
        report(error.source, error.diagnostics)
        raise SystemExit(ERROR) from None
    except KeyboardInterrupt:
        say("dl2c: interrupted")
        raise SystemExit(INTERRUPTED) from None
    except Exception as error:  # the user's own code can raise anything, and status 1 is taken
        is_ours = isinstance(error, OSError | ValueError | TypeError | ImportError)
        message = str(error) if is_ours else f"{type(error).__name__}: {error}"
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        say(f"dl2c: error: {message}")
        raise SystemExit(ERROR) from None


def report(source: Source, diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        say(diagnostic.render(source))


def say(message: str) -> None:
    """Prints a message on stderr, with its severity, caret and hint in colour."""
    from rich.console import Console
    from rich.text import Text

    text = Text(message)  # not markup: it quotes the user's own lines
    text.highlight_regex(r"(?m)\A.*? (error):|^ +\^+$", "bold red")
    text.highlight_regex(r"\A.*? warning:", "bold yellow")
    text.highlight_regex(r"(?m)^ +hint:", "cyan")
    Console(stderr=True, soft_wrap=True).print(text)


def print_source(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # Python reads source as UTF-8, whatever the locale
    sys.stdout.flush()
