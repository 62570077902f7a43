"""Runs each model on the data itself, through the spec's own preprocessing."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c_runtime import Call, Constraint, Input, Model
from dl2c_runtime.env import Env
from dl2c_runtime.plan import Measure


class _Lineage(NamedTuple):
    """What a value is computed from."""

    steps: frozenset[int] = frozenset()  # places in the plan
    reads: frozenset[str] = frozenset()  # bindings and searched variables


class Observation(NamedTuple):
    """What a probed call gave and was given."""

    output: Tensor
    arguments: list[Any]
    inputs: list[Any]  # the spec's inputs that the arguments are computed from


@dataclass(frozen=True)
class ModelProbe:
    """Runs one call of a model on the data itself, with every searched variable *at rest*.

    At rest, a variable changes nothing: it is the input that it perturbs, 0 if it is added, or 1 if
    it is a factor.
    """

    constraint: Constraint
    call: Call
    lineage: _Lineage
    kind: str
    has_labels: bool  # whether a sample's label is about this call
    anchors: Mapping[str, str | None]  # the input that stands in for each searched variable
    _are_factors: dict[str, bool] = field(default_factory=dict)  # by variable, once it is known

    def __call__(self, bindings: Mapping[str, Any], witness: Mapping[str, Tensor]) -> Observation:
        constraint, reads = self.constraint, self.lineage.reads
        env = constraint.bound(bindings)
        env.backend = "torch"  # no kernel is worth building for one run a batch
        for variable in constraint.variables:
            if variable.key in reads:
                found, anchor = witness[variable.name], self.anchors[variable.key]
                rest = env[anchor] if anchor else torch.zeros_like(found)
                # `x + d in [0, 1]` gives `d` the anchor `x` too, but its points lie around 0.
                is_added = anchor in reads and variable.key not in self.call.arguments
                if is_added and found.abs().nansum() <= (found - rest).abs().nansum():
                    rest = torch.zeros_like(found)
                if not anchor and self._is_factor(variable.key, env, witness):
                    rest = torch.ones_like(found)
                env[variable.key] = rest
        for place in sorted(self.lineage.steps):
            constraint.plan.steps[place](env)
        output = next(env[own.key] for own in self.call.outputs if own.layer is None)
        inputs = [env[name] for name in constraint.signature.inputs if name in reads]
        return Observation(output, [env[key] for key in self.call.arguments], inputs)

    def _is_factor(self, key: str, env: Env, witness: Mapping[str, Tensor]) -> bool:
        """Returns whether a variable of 0 wipes out the input and 1 does not, as in `N(s * x)`."""

        def hides_inputs(value: int) -> bool:
            points = {own.key: witness[own.name] for own in self.constraint.variables}
            points[key] = torch.full_like(points[key], value)
            own, other = (self._arguments(env.updated(points | x)) for x in ({}, changed))
            return all(((a == b) | a.isnan()).all() for a, b in zip(own, other, strict=True))

        if key not in self._are_factors:
            inputs = {name: env[name] for name in self.constraint.signature.inputs}
            changed = {k: x / 2 + 0.25 for k, x in inputs.items() if _is_real(x)}
            self._are_factors[key] = hides_inputs(0) and not hides_inputs(1)
        return self._are_factors[key]

    def _arguments(self, env: Env) -> list[Tensor]:
        for place in sorted(self.lineage.steps)[:-1]:
            self.constraint.plan.steps[place](env)
        return [env[key] for key in self.call.arguments if isinstance(env[key], Tensor)]


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def probes_of(constraint: Constraint, partners: Collection[str]) -> list[ModelProbe]:
    """Returns a probe for each model's most direct call on the data, or for all that tie.

    Classifiers come first. `partners` are the inputs that another sample supplies.
    """
    signature = constraint.signature
    kinds = {x.name: x.kind for x in signature.bindings if isinstance(x, Model)}
    order = [name for name, _ in signature.columns]
    ranked: dict[str, list[tuple[Any, ModelProbe]]] = {}
    for call, lineage in calls_in(constraint):
        anchors = {own.key: own.anchor for own in constraint.variables}
        # A variable that is no perturbation has no rest, but any data shows a constant model.
        is_blind = lineage.reads.isdisjoint(signature.inputs)
        free = [
            own
            for own in constraint.variables
            if not own.anchor and own.key in (lineage.reads if is_blind else call.arguments)
        ]
        anchors |= {own.key: _input_like(own, constraint) for own in free}
        sources = {anchors.get(key) or key for key in lineage.reads}
        places = sorted(order.index(name) for name in sources if name in signature.inputs)
        is_runnable = lineage.reads <= {*signature.known, *anchors}
        has_rest = all(anchors[own.key] for own in free)
        if not (places and is_runnable and has_rest and any(x.layer is None for x in call.outputs)):
            continue
        has_labels = not (call.lead or free) and sources.isdisjoint(partners)
        given = [anchors.get(key) or key for key in call.arguments]
        direct = [order.index(name) for name in given if name in order]
        rank = not has_labels, len(given) - len(direct), places, direct
        probe = ModelProbe(constraint, call, lineage, kinds[call.model], has_labels, anchors)
        ranked.setdefault(call.model, []).append((rank, probe))
    found = []
    for calls in ranked.values():
        best = min(rank for rank, _ in calls)
        tied = [probe for rank, probe in calls if rank == best]
        found += tied if best[1] else tied[:1]  # with nothing computed, they are the same call
    return sorted(found, key=lambda probe: (not probe.has_labels, probe.kind == "real"))


def model_inputs(constraint: Constraint) -> set[str]:
    """Returns the inputs that reach a model, or that may set a searched variable's precision."""
    reads = {key for _, lineage in calls_in(constraint) for key in lineage.reads}
    inputs = (x.name for x in constraint.signature.bindings if isinstance(x, Input))
    return {name for name in inputs if name in reads or constraint.variables}


def _input_like(variable: Any, constraint: Constraint) -> str | None:
    """Returns the first real input that has the variable's shape, or None."""
    shape = list(variable.sample_shape(defaultdict(int)))
    inputs = (x for x in constraint.signature.bindings if isinstance(x, Input))
    return next((x.name for x in inputs if x.kind == "real" and list(x.shape) == shape), None)


def calls_in(constraint: Constraint) -> Iterator[tuple[Call, _Lineage]]:
    """Yields each call of a model in the constraint, with what its outputs are computed from."""
    known: dict[str, _Lineage] = {}
    for place, step in enumerate(constraint.plan.steps):
        needs, gives = _keys(step)
        sizes = [size for size in getattr(step, "sizes", ()) if size in known]
        parts = [known.get(key) or _Lineage(reads=frozenset([key])) for key in (*needs, *sizes)]
        lineage = _Lineage(
            frozenset([place]).union(*(part.steps for part in parts)),
            frozenset[str]().union(*(part.reads for part in parts)),
        )
        known |= dict.fromkeys(gives, lineage)
        if isinstance(step, Call):
            yield step, lineage


def _keys(step: Any) -> tuple[list[str], list[str]]:
    """Returns the keys that a step reads, and those that it writes."""
    if isinstance(step, Call):
        return list(step.arguments), [output.key for output in step.outputs]
    if isinstance(step, Measure):
        return [step.key], [step.size]
    if hasattr(step, "output"):  # a weight
        return [], [step.output.key]
    return list(getattr(step, "inputs", ())), list(getattr(step, "outputs", ()))
