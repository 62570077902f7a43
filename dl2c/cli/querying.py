"""The command `dl2c query`."""

import io
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from dl2c import api
from dl2c.cli import common
from dl2c.cli.common import INTERRUPTED, NOT_FOUND, reporting_errors, say
from dl2c.diagnostics import printable
from dl2c.outputs import OutputFolder, check_not_input, write_file

_CLOSEST = "closest."  # so that a closest point is not mistaken for an answer
_VERDICT = rb"(sat|unsat|timeout|unknown)\s*(\n|\Z)"


@click.command()
@common.spec_argument
@common.bind_option
@common.trust_option
@click.option("--output", "-o", type=common.PATH, help="A folder for the answer.")
@click.option("--result", type=common.PATH, help="For VNN-LIB, write VNN-COMP's result file.")
@click.option("--timeout", default=120.0, help="Seconds to search for.")
@common.seed_option
@click.option("--solver", help="auto (the default), lbfgsb or scipy.")
@common.device_option
@common.dialect_option
@common.pixel_max_option
@common.json_option
def query(
    spec: Path,
    bind: Sequence[str],
    trust_pickles: bool,
    output: Path | None,
    result: Path | None,
    timeout: float,
    seed: int,
    solver: str | None,
    device: str | None,
    dialect: str | None,
    pixel_max: float | None,
    as_json: bool,
) -> None:
    """Search for values that satisfy a spec's query, or a VNN-LIB property."""
    from rich.console import Console

    from dl2c import compiler
    from dl2c.cli import loading
    from dl2c.frontend import vnnlib

    # A model's file may print, and stdout is for the answer alone.
    with reporting_errors(), redirect_stdout(sys.stderr):
        source = compiler.read(spec)
        outline, is_property = compiler.query_outline(source), vnnlib.is_vnnlib(source)
        interrupted = False
        if result and not is_property:
            raise ValueError("--result is for VNN-LIB properties; use --output or --json")
        inputs = [*source.paths, *loading.files_in(bind)]
        if result:  # so that a run that fails or is killed leaves no earlier verdict
            check_not_input(result, inputs)
            write_file(result, b"unknown\n", _VERDICT)
        if is_property:  # a large one takes seconds, which are no part of the search
            vnnlib.read_property(source)
        white_level = pixel_max or _white_level(outline)
        folder = OutputFolder(output, inputs) if output else None
        if folder:  # before the search, as far as the names are known
            bound = {pair.partition("=")[0] for pair in bind}
            folder.check(_names({k: x for k, x in outline.shapes.items() if k not in bound}))
        try:
            bindings = loading.Loader(outline.shapes, lambda: white_level, trust_pickles).bindings(
                bind
            )
            with Console(stderr=True).status("searching") as status:
                answer = api.query(
                    source,
                    bindings,
                    dialect=dialect,
                    timeout=timeout,
                    seed=seed,
                    device=device,
                    progress=lambda count: status.update(f"searching: {count:,} evaluations"),
                    **({} if solver is None else {"solver": solver}),
                )
        except KeyboardInterrupt as interrupt:
            answer, interrupted = vars(interrupt).get("partial"), True
            if answer is None:
                raise
            say("dl2c: interrupted")

    with reporting_errors():
        try:
            if result:
                verdict = vnnlib.result_file(source, answer, interrupted)
                write_file(result, verdict.encode(), _VERDICT)
            if folder:
                folder.check(_names({name: x.shape for name, x in answer.values.items()}))
                files = dict(_arrays(answer))
                if not is_property:  # a property's inputs are seldom plain pixels
                    files |= _pictures(answer, white_level)
                prefix = "" if answer.found else _CLOSEST
                folder.write({prefix + name: content for name, content in files.items()})
        finally:  # an answer that cannot be saved is still shown
            print(json.dumps(_as_json(answer)) if as_json else _as_text(answer))
    raise SystemExit(INTERRUPTED if interrupted else 0 if answer.found else NOT_FOUND)


def _white_level(outline: Any) -> int:
    """Returns the value of a white pixel: 255 if that bounds an unknown image, or else 1."""
    shapes = [outline.shapes.get(name) for name in outline.in_bytes]  # None if a size has a name
    return 255 if any(shape is None or _is_image(shape) for shape in shapes) else 1


def _is_image(shape: Sequence[int]) -> bool:
    import torch

    from dl2c import images

    return images.is_image(torch.empty(shape, device="meta"))


def _names(shapes: Mapping[str, Sequence[int]]) -> Iterator[str]:
    """Yields the name of each file that a run may write for these unknowns."""
    for name, shape in shapes.items():
        for suffix in (".npy", ".png", ".compared.png") if _is_image(shape) else (".npy",):
            yield from (name + suffix, _CLOSEST + name + suffix)


def _arrays(answer: Any) -> Iterator[tuple[str, bytes]]:
    import numpy as np
    import torch

    returned = {f"returned.{index}": x for index, x in enumerate(answer.returned)}
    for name, tensor in (answer.values | returned).items():
        buffer = io.BytesIO()
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        np.save(buffer, (tensor.float() if is_half else tensor).cpu().numpy())
        yield f"{name}.npy", buffer.getvalue()


def _pictures(answer: Any, white_level: float) -> Iterator[tuple[str, bytes]]:
    from dl2c import images

    for name, tensor in answer.values.items():
        if images.is_image(tensor):
            yield f"{name}.png", images.encode(tensor, white_level)
            start = answer.start.get(name, tensor)
            yield f"{name}.compared.png", images.compare(start, tensor, white_level)
            with redirect_stdout(sys.stderr):
                if answer.found and not answer.holds_at(
                    **{name: images.in_8_bits(tensor, white_level)}
                ):
                    say(f"dl2c: warning: rounding to 8 bits loses the answer; use {name}.npy")


def _as_json(answer: Any) -> dict[str, Any]:
    from dl2c.auditing.documents import without_nan

    document = {
        "status": answer.status,
        "proved": answer.proved,
        "seconds": answer.seconds,
        "values": {name: tensor.tolist() for name, tensor in answer.values.items()},
        "returned": [tensor.tolist() for tensor in answer.returned],
        "failures": [failure._asdict() for failure in answer.failures],
    }
    return without_nan(document)


def _as_text(answer: Any) -> str:
    lines = [f"{answer.status.replace('_', ' ')} after {answer.seconds:.2f} s"]
    lines += [f"  fails by {amount:.3g}: {text}" for text, amount in answer.failures[:20]]
    rows = [f"  {name} = {own.text(answer.values[name])}" for name, own in answer.records.items()]
    lines += map(printable, rows)
    for tensor in answer.returned if answer.found else ():
        shown = (
            tensor.tolist() if tensor.numel() <= 20 else f"a tensor of shape {list(tensor.shape)}"
        )
        lines.append(f"  {shown}")
    return "\n".join(lines)
