"""Runs an audit."""

import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
from rich.console import Console
from rich.progress import Progress
from torch import distributed

from dl2c import api
from dl2c.auditing import saving
from dl2c.auditing.auditor import Auditor, AuditSettings
from dl2c.auditing.findings import Audit
from dl2c.auditing.image_fields import RESIZES
from dl2c.auditing.request import Key
from dl2c.auditing.sources import BatchSource, Shard
from dl2c.auditing.violation_log import ViolationLog
from dl2c.diagnostics import SpecWarning
from dl2c.outputs import OutputFolder
from dl2c_runtime import Constraint

Rules = Constraint | Sequence[Constraint] | ModuleType | str | os.PathLike[str]


def audit(
    rules: Rules,
    data: Any = None,
    bindings: Mapping[str, Any] | None = None,
    /,
    *,
    fields: Mapping[str, Any] | None = None,
    labels: Key | Literal[False] | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    restarts: int | None = None,
    prove: float | None = None,
    seed: int = 0,
    worst: int = 8,
    pixel_max: float | None = None,
    resize: str = "crop",
    decimal: str | None = None,
    device: torch.device | str | None = None,
    output: str | os.PathLike[str] | OutputFolder | None = None,
    sharded: bool = False,
    progress: bool = True,
    **named: Any,
) -> Audit:
    """Measures constraints, a compiled module or a spec file over a data set.

    Models and params are bound by keyword or in `bindings`. See docs/audit.md for the rest.
    """
    settings = AuditSettings(
        seed, worst, steps, restarts, prove, batch_size, pixel_max, resize, decimal, device
    )
    _check(settings)
    search = _search_options(steps, restarts) | {"seed": seed}
    constraints = [own.options(**search, certify=0.0) for own in constraints_in(rules)]
    auditor = Auditor(constraints, {**(bindings or {}), **named}, settings)
    names = dict.fromkeys(name for own in constraints for name in own.signature.inputs)
    if names and data is None:
        raise TypeError(f"the audit needs data, since its rules read {', '.join(names)}")
    shard = Shard(distributed.get_rank(), distributed.get_world_size()) if sharded else Shard(0, 1)
    if isinstance(output, str | os.PathLike):
        output = OutputFolder(
            Path(output), [Path(x) for x in (rules, data) if isinstance(x, str | os.PathLike)]
        )
    if output:  # whatever would fail after the audit fails before it
        output.check(saving.FILES)
        auditor.log = ViolationLog(output.path)

    def saved(report: Audit) -> Audit:
        if output and auditor.log and not shard.rank:
            saving.save(report, auditor.log, output)
        return report

    report = None
    try:
        source = auditor.open(data, fields or {}, labels) if names else None
        _measure(auditor, source, data is not None, shard, progress)
        if source:
            if sharded:
                auditor.gather(shard)
            if not auditor.has_samples:
                raise ValueError("the data set is empty")
        auditor.search_worst_on()
        auditor.view_worst()
        report = auditor.report()
        return saved(report)
    except BaseException as error:
        if report or any(own.counts.any() for own in auditor.findings.values()):
            if error is auditor.decider.interrupt:  # it struck in a proof, not in a model
                auditor.view_worst()
            vars(error)["partial"] = report or replace(auditor.report(), complete=False)
            if isinstance(error, KeyboardInterrupt):
                saved(vars(error)["partial"])
        raise
    finally:
        if auditor.log:
            auditor.log.close()


def _check(settings: AuditSettings) -> None:
    """Raises a `ValueError` that names the first setting with a bad value."""
    batch_size, worst, pixel_max = settings.batch_size, settings.worst, settings.pixel_max
    prove, resize, decimal = settings.prove, settings.resize, settings.decimal
    for name, number, least in (("batch_size", batch_size, 1), ("worst", worst, 0)):
        if number is not None and not (isinstance(number, numbers.Integral) and number >= least):
            raise ValueError(f"{name} must be an integer of at least {least}, not {number!r}")
    if pixel_max is not None and not 0 < pixel_max < math.inf:
        raise ValueError(f"pixel_max must be a positive number, not {pixel_max!r}")
    if prove is not None and (
        isinstance(prove, bool) or not (isinstance(prove, numbers.Real) and 0 <= prove < math.inf)
    ):
        raise ValueError(f"prove must be a number of seconds, or 0 for no proofs, not {prove!r}")
    if resize not in RESIZES:
        raise ValueError(f"resize must be {' or '.join(map(repr, RESIZES))}, not {resize!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")


def _measure(
    auditor: Auditor, source: BatchSource | None, has_data: bool, shard: Shard, progress: bool
) -> None:
    """Adds every batch to the auditor, with a progress bar if there is a terminal."""
    batches = auditor.batches(source, shard) if source else ()
    count, console = source.count if source else None, Console(stderr=True)
    hidden = not (progress and console.is_terminal) or shard.rank > 0
    with Progress(console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("auditing", total=count)
        auditor.decider.count = count and count / shard.ranks
        auditor.decider.progress = lambda text: bar.update(task, description=text)
        if not (source and shard.rank):  # so that they count once
            auditor.add_rules_without_input(has_data)
        for batch in batches:
            auditor.add(batch)
            bar.advance(task, len(batch.indices) * shard.ranks)


def _search_options(steps: int | None, restarts: int | None) -> dict[str, Any]:
    if steps is None and restarts is None:
        return {"adaptive": True}
    steps, restarts = 100 if steps is None else steps, 1 if restarts is None else restarts
    return {"adaptive": False, "until_violated": True, "steps": steps, "restarts": restarts}


def load_spec(path: str | os.PathLike[str], logic: str | None = None) -> ModuleType:
    """Compiles without warnings: an audit trains nothing, and reports idle rules by itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SpecWarning)
        return api.load(path, logic=logic)


def constraints_in(rules: Rules) -> list[Constraint]:
    """Returns the constraints of a spec file, a module or a list, or the one that is given."""
    rules = load_spec(rules) if isinstance(rules, str | os.PathLike) else rules
    if isinstance(rules, ModuleType):
        rules = [x for name in rules.__all__ if isinstance(x := getattr(rules, name), Constraint)]
    found: list[Any] = list(rules) if isinstance(rules, Sequence) else [rules]
    if not found or not all(isinstance(own, Constraint) for own in found):
        raise TypeError("an audit needs a constraint, or a spec that has one")
    if len({own.name for own in found}) < len(found):
        raise ValueError("two of the constraints have the same name; audit them one at a time")
    return found
