"""Runs the models once more on a counterexample, to show what each saw and said."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c.auditing.probes import ModelProbe, calls_in
from dl2c_runtime import Call, Constraint, Model

_MOST_CASES = 6  # of a call inside a finite quantifier


class ModelView(NamedTuple):
    """One output of one call, with no batch axis."""

    model: str
    call: str  # as the spec writes it, where its arguments are plain names
    kind: str
    is_moved: bool  # whether the call is on something other than the sample as it is
    arguments: list[Tensor]
    output: Tensor


def views_of(
    constraint: Constraint,
    probes: Sequence[ModelProbe],
    bindings: Mapping[str, Any],
    witness: Mapping[str, Tensor],
) -> list[ModelView]:
    """Returns what the models make of one counterexample.

    The bindings and the witness are a batch of one sample.
    """
    env = constraint.bound(bindings)
    env.backend = "torch"
    like = next((x for x in env.values() if isinstance(x, Tensor) and x.is_floating_point()), None)
    for own in constraint.variables:  # a search holds whole numbers as reals
        point = witness[own.name]
        env.place(point.device)
        env[own.key] = (
            point
            if point.is_floating_point()
            else point.to(torch.float32 if like is None else like.dtype)
        )
    kinds = {x.name: x.kind for x in constraint.signature.bindings if isinstance(x, Model)}
    searched = {own.key for own in constraint.variables}
    views: list[ModelView] = []
    done: set[int] = set()
    for call, lineage in calls_in(constraint):
        if not lineage.reads <= env.keys():
            continue
        for place in sorted(lineage.steps - done):
            constraint.plan.steps[place](env)
        done |= lineage.steps
        is_moved = bool(call.lead or lineage.reads & searched)
        views += _views(call, env, kinds[call.model], is_moved)
    unmoved = {view.model for view in views if not view.is_moved}
    for probe in probes:
        if probe.has_labels and (model := probe.call.model) not in unmoved:
            unmoved.add(model)
            seen = probe(bindings, witness)
            arguments, output = _first(seen.arguments), seen.output[0].cpu()
            views.append(ModelView(model, model, probe.kind, False, arguments, output))
    return sorted(views, key=lambda view: view.is_moved)


def _views(call: Call, env: Mapping[str, Any], kind: str, is_moved: bool) -> list[ModelView]:
    def cases(value: Any) -> Any:
        return value.flatten(0, call.lead) if isinstance(value, Tensor) and value.ndim else value

    arguments = [cases(env[key]) for key in call.arguments]
    return [
        ModelView(
            call.model,
            own.key.replace("*", "").replace("(...)", "") + f", case {case + 1}" * bool(call.lead),
            kind if own.layer is None else own.kind,
            is_moved,
            _first([x[case:] for x in arguments if isinstance(x, Tensor) and x.ndim]),
            output.cpu(),
        )
        for own in call.outputs
        if own.layer is None or own.place
        for case, output in enumerate(cases(env[own.key])[:_MOST_CASES])
    ]


def _first(batches: Sequence[Any]) -> list[Tensor]:
    return [x[0].cpu() for x in batches if isinstance(x, Tensor) and x.ndim]
