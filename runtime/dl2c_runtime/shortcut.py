"""Goes straight from a call's tensors to its kernel, once a call of the same form has passed.

A form is the types, shapes and dtypes of the bindings. This serves a rule that searches nothing,
whose time would otherwise go mostly to checks. Models still run on each call, and the form of their
outputs is compared too.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dl2c_runtime import torch_internals
from dl2c_runtime.env import BATCH, CPU, Env
from dl2c_runtime.models.calls import Call, identity
from dl2c_runtime.plan import Plan
from dl2c_runtime.signature import Model, Signature
from dl2c_runtime.stages.stage import Repeat, Stage, apply_fused

_MOST_FORMS = 64


class _Route(NamedTuple):
    """What a later call of the same form needs to launch the kernel directly."""

    repeat: Repeat
    fixed: Env  # what the env holds in every such call
    names: dict[str, str]  # the binding for each of its other keys
    unpacked: Sequence[Model]  # the models whose outputs are bound, and must be taken out each time
    calls: Sequence[Call]  # those whose outputs the form does not show
    outputs: list[Any]  # the form that those outputs had


class Shortcuts:
    """Remembers a route for each form in which one constraint has been called."""

    def __init__(self, rule: str, signature: Signature, plan: Plan) -> None:
        *steps, last = plan.steps
        self._rule, self._signature = rule, signature
        self._calls = [x for x in steps if type(x) is Call]
        self._others = [x for x in steps if type(x) is not Call]
        passed = {key for call in self._calls for key in call.arguments}
        is_simple = (
            isinstance(last, Stage)
            and all(x.is_simple for x in self._calls)
            and all(
                isinstance(x, Stage) and {*x.outputs} <= passed - {*last.inputs}
                for x in self._others
            )
        )
        self._stage = plan.stages[-1] if is_simple else None
        self._routes: dict[tuple[Any, ...], _Route] = {}

    def run(self, given: Mapping[str, Any]) -> Env | None:
        """Returns the env after the plan has run, or None if the caller must bind and run it."""
        if (
            not self._routes
            or torch_internals.is_observed()
            or not (route := self._routes.get(_call_form(given)))
        ):
            return None
        (run, wanted, tier), fixed, names, unpacked, calls, expected = route
        env, stage, launch = fixed.holding(fixed), run.stage, run.launch
        for key, name in names.items():
            env[key] = given[name]
        for model in unpacked:
            model.bind(env, given[model.name])
        outputs = [call.unchecked(env) for call in calls] if calls else ()
        operands = [*map(env.__getitem__, stage.inputs)]
        if stage.params:
            operands += run.params(env, False)
        if not (
            (not calls or _form(outputs) == expected)
            and launch
            and launch.variant in launch.trusted
            and torch_internals.are_plain(operands, CPU)
        ):
            return self._checked(given, env) if calls else None
        results = apply_fused(run, wanted, *operands) if wanted else launch(operands)[0]
        (env["#loss"], env["#satisfied"]), stage.tier = results, tier
        return env

    def _checked(self, given: Mapping[str, Any], unchecked: Env) -> Env:
        """Finishes a call with every check, on the outputs that the models have already given."""
        env = self._signature.bind(self._rule, given)
        env.backend = unchecked.backend
        for call in self._calls:
            output = call.outputs[0]
            env[output.key] = call.checked(env, output, unchecked[output.key])
        assert self._stage
        self._stage(env)
        self.learn(given, env)
        return env

    def learn(self, given: Mapping[str, Any], env: Env) -> None:
        """Remembers the route of a fully checked call, if its form decided all that happened."""
        repeat = self._stage and BATCH in env and self._stage.repeat_of(env)
        if not repeat or not self._signature.is_settled(given):
            return
        if self._others and any(callable(given[x.model]) for x in self._calls):
            return  # the stages that compute its arguments must run
        bindings = self._signature.bindings
        names = {x.name: x.name for x in bindings if x.name in given}
        names |= {
            key: x.model for x in self._calls if env[key := x.outputs[0].key] is given[x.model]
        }
        calls = [x for x in self._calls if x.outputs[0].key not in names]
        packed = {x.model for x in calls if not callable(given[x.model])}
        unpacked = [x for x in bindings if isinstance(x, Model) and x.name in packed]
        defaults = {x.name for x in bindings} - names.keys()
        fixed = env.holding(
            {k: x for k, x in env.items() if k in defaults or (type(x) is int and k not in names)}
        )
        fixed.opaque = ()
        if len(self._routes) >= _MOST_FORMS:
            self._routes = {}
        outputs = _form(env[x.outputs[0].key] for x in calls)
        self._routes[_call_form(given)] = _Route(repeat, fixed, names, unpacked, calls, outputs)


def _call_form(given: Mapping[str, Any]) -> tuple[Any, ...]:
    modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
    return *modes, *given, *_form(given.values())


def _form(values: Iterable[Any]) -> list[Any]:
    form: list[Any] = []
    for x in values:
        if type(x) in torch_internals.ORDINARY_TYPES and not x.is_nested:
            form += x.shape, x.dtype, x.is_cpu, x.requires_grad
        else:
            form.append(identity(x) if callable(x) else type(x))
    return form
