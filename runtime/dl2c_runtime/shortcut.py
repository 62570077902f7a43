"""Goes straight from a call's tensors to its kernel, once a call of the same form has passed.

That serves a rule that searches nothing and calls no model, whose time would otherwise go mostly
to checks. Only those that read values are repeated.
"""

from collections.abc import Mapping
from typing import Any

import torch

from dl2c_runtime import torch_internals
from dl2c_runtime.env import BATCH, CPU, Env
from dl2c_runtime.models.calls import Call
from dl2c_runtime.plan import Plan
from dl2c_runtime.signature import Signature
from dl2c_runtime.stages.stage import Repeat, Stage, apply_fused

_MOST_FORMS = 64


class Shortcuts:
    def __init__(self, signature: Signature, plan: Plan) -> None:
        *calls, stage = plan.steps
        self._signature, self._calls = signature, [x for x in calls if isinstance(x, Call)]
        is_one_stage = isinstance(stage, Stage) and len(self._calls) == len(calls)
        self._stage = plan.stages[-1] if is_one_stage else None
        # For each form: the launch, what the env holds anyway, and the binding for each other key.
        self._known: dict[tuple[Any, ...], tuple[Repeat, Env, dict[str, str]]] = {}

    def run(self, given: Mapping[str, Any]) -> Env | None:
        """Returns the env after the plan, or None if the call must go the long way."""
        if (
            not self._known
            or torch_internals.is_observed()
            or not (known := self._known.get(_form(given)))
        ):
            return None
        (run, wanted, tier), fixed, names = known
        env = Env(fixed)
        env.__dict__.update(fixed.__dict__)
        for key, name in names.items():
            env[key] = given[name]
        stage, launch = run.stage, run.launch
        operands = [*map(env.__getitem__, stage.inputs)]
        if stage.params:
            operands += run.params(env, False)
        if not (
            launch and launch.variant in launch.trusted and torch_internals.are_plain(operands, CPU)
        ):
            return None
        results = apply_fused(run, wanted, *operands) if wanted else launch(operands)[0]
        (env["#loss"], env["#satisfied"]), stage.tier = results, tier
        return env

    def learn(self, given: Mapping[str, Any], env: Env) -> None:
        """Remembers a call that has gone the long way, if its form decided all that happened."""
        names: dict[str, str] = {}
        for call in self._calls:
            output, value = call.outputs[0], given.get(call.model)
            if env.get(output.key) is not value or output.kind in ("prob", "logprob"):
                return
            names[output.key] = call.model
        repeat = self._stage and BATCH in env and self._stage.repeat_of(env)
        if not repeat or not self._signature.is_settled(given):
            return
        names |= {x.name: x.name for x in self._signature.bindings if x.name in given}
        fixed = env.holding(
            {k: x for k, x in env.items() if k not in (*names, "#loss", "#satisfied")}
        )
        fixed.opaque = ()
        if len(self._known) >= _MOST_FORMS:
            self._known = {}
        self._known[_form(given)] = repeat, fixed, names


def _form(given: Mapping[str, Any]) -> tuple[Any, ...]:
    form = [torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), *given]
    for x in given.values():
        if type(x) in torch_internals.ORDINARY_TYPES and not x.is_nested:
            form += x.shape, x.dtype, x.is_cpu, x.requires_grad
        else:
            form.append(type(x))
    return tuple(form)
