"""Measures the constraints on one batch after another, and adds up what it finds."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, distributed

from dl2c.auditing import columns, forms, provenance, worst
from dl2c.auditing.as_written import unsearched_rules
from dl2c.auditing.counterexample import Counterexample
from dl2c.auditing.deciding import Decider
from dl2c.auditing.exhibits import Glossary
from dl2c.auditing.findings import Audit, Findings
from dl2c.auditing.model_views import views_of
from dl2c.auditing.opening import opened
from dl2c.auditing.pairs import with_partners
from dl2c.auditing.predictions import Predictions
from dl2c.auditing.probes import ModelProbe, probes_of
from dl2c.auditing.provenance import DataHash
from dl2c.auditing.request import Key, Request
from dl2c.auditing.samples import each_tensor, form, stacked
from dl2c.auditing.sources import Batch, BatchSource, Shard
from dl2c.auditing.violation_log import ViolationLog
from dl2c_runtime import Constraint, EmptyDomainWarning, Input, Result
from dl2c_runtime.models.copies import local_model
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.models.placement import moved, placement
from dl2c_runtime.violations import counts

_STEPS_TO_THE_WORST = 30


class AuditSettings(NamedTuple):
    seed: int
    worst: int
    steps: int | None
    restarts: int | None
    prove: float | None
    batch_size: int | None
    pixel_max: float | None
    resize: str
    decimal: str | None
    device: torch.device | str | None


class Auditor:
    """One audit in progress. Call `open`, then `add` for each batch, and then `report`."""

    def __init__(
        self, constraints: Sequence[Constraint], bindings: dict[str, Any], settings: AuditSettings
    ) -> None:
        self._constraints, self._settings, self._began = constraints, settings, time.perf_counter()
        for name in bindings.keys() - {x for own in constraints for x in own.signature.known}:
            constraints[0].signature.check_names("the audit", {name: None})
        declared = (x for own in constraints for x in own.signature.bindings)
        self._inputs = {x.name: x for x in declared if isinstance(x, Input)}
        for name in self._inputs.keys() & bindings.keys():
            raise TypeError(f"input {name} comes from the data set, so it cannot be bound")

        for own in constraints:
            bindings |= own.adapted(
                {k: x for k, x in bindings.items() if k in own.signature.models}
            )
        self._bindings = {name: local_model(value) for name, value in bindings.items()}
        models = [x for own in constraints for x in own.signature.models if x in bindings]
        for name in (x for x in models if not callable(bindings[x])):
            raise TypeError(
                f"an audit runs model {name} on each batch, so it must be callable, not "
                f"{type(bindings[name]).__name__}; to audit stored outputs, declare them as an "
                "`input`, and to open a file, use dl2c.load_onnx or dl2c.load_pt2"
            )
        self._device, precision = placement(self._bindings[name] for name in models)
        if settings.device is not None:
            self._device = torch.empty(0, device=settings.device).device
            self._bindings = {name: moved(x, self._device) for name, x in self._bindings.items()}
        self._convert = forms.Converter(constraints, self._inputs, precision, settings.pixel_max)
        self.findings = {
            own.name: Findings.nothing(own.rules, unsearched_rules(own)) for own in constraints
        }
        self.decider = Decider(constraints, settings.prove)
        self.log: ViolationLog | None = None  # it gets every violation, if it is set
        self._provenance = provenance.describe(constraints, self._bindings, settings._asdict())
        self._source, self._data_hash = provenance.describe_source(None), DataHash()
        self._glossaries = {x.name: Glossary.of(x, self._bindings.values()) for x in constraints}
        self._probes: dict[str, list[ModelProbe]] = {own.name: [] for own in constraints}
        self._notes: dict[str, None] = {}
        self._largest_batch = 1
        self._without_input = [own for own in constraints if not own.signature.inputs]
        self._constraints = [own for own in constraints if own.signature.inputs]

    @property
    def has_samples(self) -> bool:
        return any(self.findings[own.name].counts.any() for own in self._constraints)

    def add_rules_without_input(self, has_data: bool) -> None:
        """Measures each rule that reads no input. Its whole domain counts as one sample."""
        if has_data and not self._inputs:
            self._notes["these rules read no input, so the data is not used"] = None
        for own in self._without_input:
            note = f"{own.name} reads no input, so it is one sample and its interval means nothing"
            self._notes[note] = None
        if self._without_input:
            self._add_to(self._without_input, {}, Batch(0, [0], {}, origins=["the whole domain"]))

    def open(
        self,
        data: Any,
        fields: Mapping[str, Key],
        labels: Key | Literal[False] | None,
    ) -> BatchSource:
        """Opens the data, and settles which field each input reads."""
        models, settings = list(self._bindings.values()), self._settings
        request = Request(
            self._constraints,
            self._inputs,
            models,
            settings.batch_size,
            fields,
            labels,
            settings.resize,
            settings.decimal,
            self._notes,
        )
        source = opened(data, request)
        self._source = provenance.describe_source(data)
        fields, labels = source.choices(request)
        declared = dict.fromkeys(x for own in self._constraints for x in own.signature.columns)
        self._columns = columns.match([*declared], self._inputs, source.sample(), fields, labels)
        self._has_named_labels = labels is not None and labels is not False
        self._probes |= {x.name: probes_of(x, self._columns.partners) for x in self._constraints}
        for name, key in self._columns.keys.items():
            if isinstance(key, str) and key != name:
                self._notes[f"{name} is read from {key}"] = None
        for name, first in self._columns.partners.items():
            self._notes[f"{name} is the {first} of another sample"] = None
        return source

    def batches(self, source: BatchSource, shard: Shard) -> Iterator[Batch]:
        """Returns this rank's batches. To pair samples, a rank must read the others' too."""
        keys = [self._columns.keys[name] for name in self._columns.partners.values()]
        if not keys:
            return source.batches(self._columns.read, shard)
        everything = source.batches(self._columns.read, Shard(0, 1))
        return (x for _, x in shard.of(with_partners(everything, keys, self._settings.seed)))

    def add(self, batch: Batch) -> None:
        """Converts a batch to the spec's inputs, and measures every constraint on it."""
        keys, partners = self._columns.keys, self._columns.partners
        given = {
            name: batch.partners[keys[partners[name]]]
            if name in partners
            else batch.fields[keys[name]]
            for name in self._inputs
        }
        inputs = self._convert(given, partners)
        for name, white_level in (self._convert.scales or {}).items():
            self._notes[f"the bytes of {name} are scaled to [0, {white_level:g}]"] = None
        self._largest_batch = max(self._largest_batch, len(batch.indices))
        read = [inputs[name] for name in sorted(inputs.keys() - partners)]
        labels = [batch.fields[key] for key in self._columns.labels if key not in keys.values()]
        self._data_hash += DataHash.of([*read, *map(forms.as_tensor, labels)], batch.indices)
        self._add_to(self._constraints, inputs, batch)

    def _add_to(
        self, constraints: Sequence[Constraint], inputs: Mapping[str, Any], batch: Batch
    ) -> None:
        """Adds a batch to the findings. An interrupted batch counts for none of the constraints."""
        self.findings |= {
            own.name: self.findings[own.name].joined(
                self._run(own, inputs, partial(self._measure, own, batch)), self._settings.worst
            )
            for own in constraints
        }
        if self.log:
            self.log.commit()
        if self.decider.interrupt:
            raise self.decider.interrupt

    def gather(self, shard: Shard) -> None:
        """Joins the findings of all ranks. Every rank must call it."""
        parts: list[Any] = [None] * shard.ranks
        distributed.all_gather_object(
            parts, (self.findings, self._notes, self._largest_batch, self._data_hash)
        )
        (self.findings, self._notes, self._largest_batch, self._data_hash), *others = parts
        self.log = self.log and self.log.gathered()
        for findings, notes, _, data_hash in others:
            self._notes |= notes
            self._data_hash += data_hash
            for name, own in findings.items():
                self.findings[name] = self.findings[name].joined(own, self._settings.worst)

    def search_worst_on(self) -> None:
        """Searches the worst samples further, since a first counterexample is seldom the worst."""
        steps = _STEPS_TO_THE_WORST if self._settings.steps is None else self._settings.steps
        for own in (own for own in self._constraints if own.variables):
            thorough = own.options(adaptive=False, until_violated=False, steps=steps)
            search = partial(self._run, own, work=partial(_called, thorough))
            found = worst.searched_on(self.findings[own.name].worst, search, self._largest_batch)
            self.findings[own.name] = replace(self.findings[own.name], worst=found)

    def report(self) -> Audit:
        about = self._provenance | {"data": self._source | {"sha256": str(self._data_hash)}}
        seconds = time.perf_counter() - self._began
        return Audit(self.findings, list(self._notes), seconds, True, about, self._glossaries)

    def view_worst(self) -> None:
        """Adds to each of the worst counterexamples what its models saw and said."""
        for own in (*self._without_input, *self._constraints):
            found = [self._with_views(own, example) for example in self.findings[own.name].worst]
            self.findings[own.name] = replace(self.findings[own.name], worst=found)

    def _with_views(self, constraint: Constraint, example: Counterexample) -> Counterexample:
        if not constraint.signature.models or form(example.inputs) is None:
            return example
        witness = {name: x[None].to(self._device) for name, x in example.witness.items()}
        work = partial(views_of, constraint, self._probes[constraint.name], witness=witness)
        # A model may refuse a batch of one, which is no reason to lose the audit.
        with suppress(RuntimeError, ValueError, IndexError):
            return replace(example, views=self._run(constraint, stacked([example.inputs]), work))
        return example

    def _run(self, constraint: Constraint, inputs: Mapping[str, Any], work: Any) -> Any:
        """Calls `work` with the constraint's bindings, on the device and with isolated models."""
        # Where no model shows a device, the data's own serves, for the worst samples too.
        self._device = self._device or next(
            (x.device for x in inputs.values() if isinstance(x, Tensor)), torch.device("cpu")
        )
        used = {name: inputs[name] for name in constraint.signature.inputs}
        given = self._bindings | each_tensor(lambda x: x.to(self._device), used)
        given = {name: x for name, x in given.items() if name in constraint.signature.known}
        models = {name: given[name] for name in constraint.signature.models if name in given}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EmptyDomainWarning)
            return isolated(models, self._device, lambda stand_ins: work(given | stand_ins))

    def _measure(self, constraint: Constraint, batch: Batch, given: dict[str, Any]) -> Findings:
        """Returns one constraint's findings on one batch."""
        # A batch is searched alike on whichever rank it falls.
        seed = (self._settings.seed * 1_000_003 + batch.number) % 2**63
        so_far = self.findings[constraint.name]
        result, proved, reason = self.decider(
            constraint.options(seed=seed), given, len(batch.indices), so_far.unsearched
        )
        calls: list[Predictions] = []
        for probe in self._probes[constraint.name]:
            labels = {key: forms.as_tensor(batch.fields[key]) for key in self._columns.labels}
            is_first = not calls or calls[0].model == probe.call.model
            seen, are_named = probe(given, result.witness), is_first and self._has_named_labels
            calls.append(Predictions.of(probe, seen, labels if is_first else {}, are_named))
        inputs = {name: given[name] for name in constraint.signature.inputs}
        if self.log:
            self.log.note(constraint, result, inputs, batch.indices, batch.origins)
        return Findings(
            constraint.rules,
            counts(result, len(constraint.rules)).cpu(),
            calls,
            empty=int(result.empty.sum()),
            unknown=int(result.loss.isnan().sum()),
            worst=worst.counterexamples(
                result, inputs, batch.indices, self._settings.worst, batch.origins
            ),
            unmet=_unmet(so_far, result),
            proofs=int(proved.sum()),
            obstacle=reason if (result.satisfied & ~proved).any() else None,
        )


def _called(constraint: Constraint, bindings: dict[str, Any]) -> Result:
    return constraint(**bindings)


def _unmet(found: Findings, result: Result) -> Counter[int]:
    """Counts, for each searched rule, the samples on which no point tried met its antecedent."""
    satisfied, fired = result.rules
    totals = (satisfied & ~fired & ~result.empty[:, None]).sum(0).tolist()
    return Counter({i: n for i, n in enumerate(totals) if found.texts[i] not in found.unsearched})
