"""Runs an audit."""

import numbers
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, distributed
from torch.utils._pytree import tree_map_only

from dl2c import api
from dl2c.auditing import columns
from dl2c.auditing.findings import Audit, Counterexample, Findings
from dl2c.auditing.predictions import Predictions, Probe, probe_of
from dl2c.auditing.sources import Batch, Key, Shard, open_source
from dl2c_runtime import Constraint, EmptyDomainWarning, Input, Result
from dl2c_runtime.models.calls import first_weight
from dl2c_runtime.models.isolation import isolated, local_model
from dl2c_runtime.violations import counts

Rules = Constraint | Sequence[Constraint] | ModuleType | str | os.PathLike[str]


def audit(
    rules: Rules,
    data: Any,
    bindings: Mapping[str, Any] | None = None,
    /,
    *,
    fields: Mapping[str, Key] | None = None,
    labels: Key | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    restarts: int | None = None,
    seed: int = 0,
    worst: int = 8,
    pixel_max: float | None = None,
    sharded: bool = False,
    progress: bool = True,
    **named: Any,
) -> Audit:
    """Measures constraints, a compiled module or a spec file over a data set.

    Models and params are bound by keyword or in `bindings`. See docs/audit.md for the rest.
    """
    for name, number, least in (("batch_size", batch_size, 1), ("worst", worst, 0)):
        if number is not None and not (isinstance(number, numbers.Integral) and number >= least):
            raise ValueError(f"{name} must be an integer of at least {least}, not {number!r}")
    began, search = time.perf_counter(), _search_options(steps, restarts) | {"seed": seed}
    constraints = [own.options(**search) for own in _constraints(rules)]
    auditor = _Auditor(constraints, {**(bindings or {}), **named}, seed, worst, pixel_max)
    source = open_source(data, batch_size)
    auditor.match(source.sample(), fields or {}, labels, source.is_file)
    shard = Shard(distributed.get_rank(), distributed.get_world_size()) if sharded else Shard(0, 1)
    batches = source.batches(auditor.columns.read, shard)

    console = Console(stderr=True)
    hidden = not (progress and console.is_terminal) or shard.rank > 0
    try:
        with Progress(console=console, transient=True, disable=hidden) as bar:
            task = bar.add_task("auditing", total=source.count)
            for batch in batches:
                auditor.add(batch)
                bar.advance(task, len(batch.indices) * shard.ranks)
    except BaseException as error:
        if auditor.has_samples:
            vars(error)["partial"] = replace(auditor.report(began), complete=False)
        raise
    if sharded:
        auditor.gather(shard)
    if not auditor.has_samples:
        raise ValueError("the data set is empty")
    return auditor.report(began)


def _search_options(steps: int | None, restarts: int | None) -> dict[str, Any]:
    if steps is None and restarts is None:
        return {"adaptive": True}
    steps, restarts = 100 if steps is None else steps, 1 if restarts is None else restarts
    return {"adaptive": False, "until_violated": True, "steps": steps, "restarts": restarts}


def _constraints(rules: Rules) -> list[Constraint]:
    rules = api.load(rules) if isinstance(rules, str | os.PathLike) else rules
    if isinstance(rules, ModuleType):
        rules = [x for name in rules.__all__ if isinstance(x := getattr(rules, name), Constraint)]
    found: list[Any] = list(rules) if isinstance(rules, Sequence) else [rules]
    if not found or not all(isinstance(own, Constraint) for own in found):
        raise TypeError("an audit needs a constraint, or a spec that has one")
    if len({own.name for own in found}) < len(found):
        raise ValueError("two of the constraints have the same name; audit them one at a time")
    return found


class _Auditor:
    def __init__(
        self,
        constraints: Sequence[Constraint],
        bindings: dict[str, Any],
        seed: int,
        worst: int,
        white: float | None,
    ) -> None:
        self._constraints, self._seed, self._worst, self._white = constraints, seed, worst, white
        for name in bindings.keys() - {x for own in constraints for x in own.signature.known}:
            constraints[0].signature.check_names("the audit", {name: None})
        models = {name for own in constraints for name in own.signature.models if name in bindings}
        self._models = {name: bindings[name] for name in models}
        self._bindings = bindings | {name: local_model(bindings[name]) for name in models}
        weights = [x for model in self._models.values() if (x := first_weight(model)) is not None]
        self._device = weights[0].device if weights else None
        self._precision = weights[0].dtype if weights else torch.float32
        declared = (x for own in constraints for x in own.signature.bindings)
        self._inputs = {x.name: x for x in declared if isinstance(x, Input)}
        for name in self._inputs.keys() & bindings.keys():
            raise TypeError(f"input {name} comes from the data set, so it cannot be bound")
        self._probes = {own.name: probe_of(own) for own in constraints}
        probed = {name: probe.model for name, probe in self._probes.items() if probe}
        self.findings = {x.name: Findings.nothing(x.rules, probed.get(x.name)) for x in constraints}
        self._notes: dict[str, None] = {}

    @property
    def has_samples(self) -> bool:
        return any(own.counts.any() for own in self.findings.values())

    def match(
        self,
        sample: Mapping[Key, Any],
        fields: Mapping[str, Key],
        labels: Key | None,
        is_file: bool,
    ) -> None:
        if not self._inputs:
            raise ValueError("these rules read no input, so there is nothing to audit over")
        declared = list(
            dict.fromkeys(x for own in self._constraints for x in own.signature.columns)
        )
        self.columns = columns.match(declared, list(self._inputs), sample, fields, labels)
        self._is_file = is_file
        for name, key in self.columns.keys.items():
            if isinstance(key, str) and key != name:
                self._notes[f"{name} is read from {key}"] = None
        for name, first in self.columns.partners.items():
            self._notes[f"{name} is the {first} of another sample in the batch"] = None

    def add(self, batch: Batch) -> None:
        inputs = self._read(batch)
        tensors = (x for x in inputs.values() if isinstance(x, Tensor))
        device = next((x.device for x in tensors), self._device or torch.device("cpu"))
        isolated(self._models, device, lambda models: self._measure(batch, inputs, models))

    def _measure(self, batch: Batch, inputs: dict[str, Any], models: dict[str, Any]) -> None:
        given, found = self._bindings | models | inputs, {}
        labels = None if self.columns.labels is None else batch.fields[self.columns.labels]
        predictions: dict[Probe | None, Predictions] = {None: Predictions()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EmptyDomainWarning)
            for own in self._constraints:
                # A batch is searched alike on whichever rank it falls.
                seeded = own.options(seed=(self._seed * 1_000_003 + batch.number) % 2**63)
                result = seeded(**{k: x for k, x in given.items() if k in own.signature.known})
                if (probe := self._probes[own.name]) and probe not in predictions:
                    predictions[probe] = Predictions.of(probe(given), probe.kind, labels)
                used = {name: inputs[name] for name in own.signature.inputs}
                part = Findings(
                    own.rules,
                    counts(result, len(own.rules)).cpu(),
                    predictions=predictions[probe],
                    empty=int(result.empty.sum()),
                    unknown=int(result.loss.isnan().sum()),
                    worst=self._counterexamples(result, used, batch.indices),
                )
                found[own.name] = self.findings[own.name].joined(part, self._worst)
        self.findings = found

    def gather(self, shard: Shard) -> None:
        parts: list[Any] = [None] * shard.ranks
        distributed.all_gather_object(parts, (self.findings, self._notes))
        (self.findings, self._notes), *others = parts
        for findings, _ in others:
            for name, own in findings.items():
                self.findings[name] = self.findings[name].joined(own, self._worst)

    def report(self, began: float) -> Audit:
        return Audit(self.findings, list(self._notes), time.perf_counter() - began)

    def _read(self, batch: Batch) -> dict[str, Any]:
        inputs = {name: batch.fields[key] for name, key in self.columns.keys.items()}
        if self.columns.partners:
            order = columns.partner_order(len(batch.indices), self._seed + batch.number)
            inputs |= {
                x: columns.select(inputs[y], order) for x, y in self.columns.partners.items()
            }
        inputs = {name: inputs[name] for name in self._inputs}
        for name, binding in self._inputs.items() if self._is_file else ():
            given = inputs[name]
            inputs[name] = columns.from_file(given, binding, self._white, self._precision)
            if getattr(given, "dtype", None) is torch.uint8 and inputs[name].is_floating_point():
                self._notes[f"the bytes of {name} are scaled to [0, {self._white or 1:g}]"] = None
        return tree_map_only(Tensor, lambda x: x.to(self._device), inputs)

    def _counterexamples(
        self, result: Result, inputs: Mapping[str, Any], indices: Sequence[int]
    ) -> list[Counterexample]:
        violated = (~result.satisfied).nonzero()[:, 0]
        rows = violated[result.loss[violated].argsort(descending=True, stable=True)[: self._worst]]
        return [
            Counterexample(
                indices[row],
                float(result.loss[row]),
                _sample(inputs, row),
                _sample(result.witness, row),
            )
            for row in rows.tolist()
        ]


def _sample(value: Any, row: int) -> Any:
    """A copy, which does not keep its batch alive."""
    if isinstance(value, Mapping):
        return {key: _sample(part, row) for key, part in value.items()}
    if isinstance(value, Tensor):
        return value[row].to("cpu", copy=True)
    return value[row] if isinstance(value, Sequence) and row < len(value) else None
