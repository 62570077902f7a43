"""The command `dl2c audit`."""

import inspect
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from dl2c.cli import common
from dl2c.cli.common import INTERRUPTED, NOT_FOUND, reporting_errors, say
from dl2c.diagnostics import nearest
from dl2c.outputs import OutputFolder

_SHARE = click.FloatRange(0, 1)


@click.command()
@common.spec_argument
@click.option(
    "--data",
    metavar="SOURCE",
    help="A CSV, Parquet or .npz file, a folder of images, or a data set as file.py:name.",
)
@common.bind_option
@common.trust_option
@click.option("--rule", multiple=True, metavar="NAME", help="Audit only this constraint.")
@click.option(
    "--field",
    multiple=True,
    metavar="INPUT=KEY",
    help="The column, array, key or place that an input or a field reads.",
)
@click.option("--labels", metavar="KEY", help="The field with the labels.")
@click.option("--no-labels", is_flag=True, help="Measure no accuracy.")
@click.option(
    "--output", "-o", type=common.PATH, help="A folder for the page, the JSON and the violations."
)
@click.option(
    "--min-satisfied",
    type=_SHARE,
    help="Exit with 1 below this, or if a rule is vacuous or a model has collapsed.",
)
@click.option("--min-proved", type=_SHARE, help="The same for the share that is proved.")
@click.option("--min-accuracy", type=_SHARE, help="Exit with 1 if the accuracy is below this.")
@click.option("--batch-size", type=int, help="By default, it follows the size of a sample.")
@click.option("--steps", type=int, help="For each sample. By default, the search sizes itself.")
@click.option("--restarts", type=int, help="Random starts for each sample.")
@click.option(
    "--prove",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="For all proofs, or 0 for none. By default, they get about the work of the search.",
)
@common.seed_option
@common.device_option
@common.logic_option
@common.pixel_max_option
@click.option(
    "--resize",
    type=click.Choice(["crop", "stretch"]),
    default="crop",
    help="How an image of another size gets the declared one.",
)
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="A table's decimal mark, if it is in doubt."
)
@common.json_option
def audit(
    spec: Path,
    data: str | None,
    bind: Sequence[str],
    trust_pickles: bool,
    rule: Sequence[str],
    field: Sequence[str],
    labels: str | None,
    no_labels: bool,
    output: Path | None,
    min_satisfied: float | None,
    min_proved: float | None,
    min_accuracy: float | None,
    device: str | None,
    logic: str | None,
    pixel_max: float | None,
    as_json: bool,
    **search: Any,
) -> None:
    """Measure a model against a spec over a data set."""
    from dl2c import auditing, compiler
    from dl2c.auditing.running import constraints_in, load_spec
    from dl2c.cli.loading import Loader, files_in

    # A model's file may print, and stdout is for the report alone.
    with reporting_errors(), redirect_stdout(sys.stderr), _process_group() as rank:
        rules = constraints_in(_chosen(load_spec(spec, logic), rule))
        if no_labels and (labels or min_accuracy is not None):
            raise ValueError("--no-labels rules out --labels and --min-accuracy")
        inputs = [*compiler.read(spec).paths, *([Path(data)] if data else []), *files_in(bind)]
        loader = Loader(_shapes(rules), lambda: pixel_max or _white_level(rules), trust_pickles)
        bindings = loader.bindings(bind)
        is_interrupted = False
        try:
            report = auditing.audit(
                rules,
                _data(data, loader) if data else None,
                bindings,
                fields=_fields(field),
                labels=False if no_labels else _key(labels) if labels else None,
                pixel_max=pixel_max,
                device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device,
                output=OutputFolder(output, inputs) if output else None,
                sharded=rank is not None,
                **search,
            )
        except (KeyboardInterrupt, Exception) as error:
            if "partial" not in vars(error):
                raise
            report, is_interrupted = vars(error)["partial"], True
            if not isinstance(error, KeyboardInterrupt):
                say(str(report))
                raise
    with reporting_errors():
        if not rank:
            print(json.dumps(report.to_dict()) if as_json else report, flush=True)
        if is_interrupted:
            raise SystemExit(INTERRUPTED)
        missed = list(_missed(report, min_satisfied, min_proved, min_accuracy))
    for message in missed if not rank else ():
        say(f"dl2c: {message}")
    raise SystemExit(NOT_FOUND if missed else 0)


@contextmanager
def _process_group() -> Iterator[int | None]:
    """Yields this process's rank under torchrun, and otherwise None."""
    from torch import distributed

    if not distributed.is_torchelastic_launched():
        yield None
        return
    distributed.init_process_group("gloo")  # ranks exchange only their tallies
    try:
        yield distributed.get_rank()
    finally:
        distributed.destroy_process_group()


def _chosen(module: Any, names: Sequence[str]) -> Any:
    """Returns the constraints that `--rule` names, or the whole module if it names none."""
    for name in names:
        if name not in module.__all__:
            hint = nearest(name, module.__all__) or f"it has {', '.join(module.__all__)}"
            raise ValueError(f"the spec has no constraint {name}; {hint}")
    return [getattr(module, name) for name in dict.fromkeys(names)] or module


def _data(source: str, loader: Any) -> Any:
    if os.path.exists(source) or ":" not in source:
        return Path(source)
    found = loader.load(source)
    return found() if inspect.isfunction(found) else found


def _shapes(rules: Sequence[Any]) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each input and param whose sizes are all numbers."""
    declared = {x.name: getattr(x, "shape", ()) for own in rules for x in own.signature.bindings}
    return {name: tuple(x) for name, x in declared.items() if x and str not in map(type, x)}


def _white_level(rules: Sequence[Any]) -> float:
    from dl2c.auditing.pixels import stated_whites

    stated = set(stated_whites(rules).values())
    if len(stated) != 1:
        raise ValueError("the spec does not show whether white is 1 or 255; give --pixel-max")
    return stated.pop()


def _fields(pairs: Sequence[str]) -> dict[str, str | int]:
    for pair in pairs:
        if "=" not in pair:
            raise ValueError(f"--field takes INPUT=KEY, not {pair!r}")
    return {name: _key(key) for name, _, key in (pair.partition("=") for pair in pairs)}


def _key(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _missed(
    report: Any, satisfied: float | None, proved: float | None, accuracy: float | None
) -> Iterator[str]:
    """Yields a message for each of the given minimums that the report falls short of."""
    if accuracy is not None and all(x.accuracy is None for x in report.constraints.values()):
        raise ValueError(
            "--min-accuracy needs a classifier that a rule calls on the data, and labels; "
            "name their field with --labels"
        )
    for name, own in report.constraints.items():
        if satisfied is not None and not own.satisfied >= satisfied:
            yield f"{name} is satisfied on {own.satisfied:.2%}, below {satisfied:.2%}"
        if proved is not None and not own.proved >= proved:
            reason = f"; {own.reason}" if own.reason else ""
            yield f"{name} is proved on {own.proved:.2%}, below {proved:.2%}{reason}"
        for option, least in (("--min-satisfied", satisfied), ("--min-proved", proved)):
            for objection in own.objections if least is not None else ():
                yield f"{name} fails {option}: {objection}"
        if accuracy is not None and own.accuracy is not None and not own.accuracy >= accuracy:
            yield f"model {own.model} has an accuracy of {own.accuracy:.2%}, below {accuracy:.2%}"
