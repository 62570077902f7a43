"""Finds out on each step whether the models still do what an earlier step recorded.

It uses the cheapest of three tests that applies. Models that hold only torch's own layers are
compared by their attributes. Others are compared by an *outline*, the list of torch functions that
one pass calls, or else by a whole recording. The weights are always read afresh.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from dl2c.proving.bounding.rounding_errors import Unbounded, shortening
from dl2c.proving.claims import Results
from dl2c.proving.tracing import computed, recorded
from dl2c_runtime import Constraint
from dl2c_runtime.env import BATCH, Env
from dl2c_runtime.models.copies import Copier, local_model
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.network.recording import Recording, outline
from dl2c_runtime.plan import Measure
from dl2c_runtime.torch_internals import BUFFERS, CHILDREN, PARAMETERS, NormLayer, has_global_hooks

Built = TypeVar("Built")
_KEPT = 8  # how many results each kind of test remembers
_PLAIN = {bool, int, float, str, tuple, type(None)}
_REGISTERS = frozenset(vars(nn.Module()))


class _Known(NamedTuple):
    """What was built for one state of the models, and how to recognise that state."""

    test: Any  # what the test saw
    built: Any
    sizes: dict[str, int]  # the named sizes that only the models' outputs give
    sources: Sequence[int | Tensor]  # each constant, or its place among the tensors `shown`

    def constants(self, shown: Sequence[Tensor]) -> list[Tensor]:
        """Returns the recording's constants, given the tensors that the test has just met."""
        return [shown[x] if type(x) is int else x for x in self.sources]  # type: ignore[misc]


class _WeightSharer(Copier):
    """Its copies hold the caller's own weights, so that gradients reach them."""

    def value(self, value: Any) -> Any:
        if isinstance(value, Tensor) and _is_weight(value):
            return value
        twin = super().value(value)
        if isinstance(value, torch.jit.ScriptModule):  # it was copied whole
            for part, original in zip(twin.modules(), value.modules(), strict=True):
                for name, weight in original.named_parameters(recurse=False):
                    setattr(part, name, weight)
        return twin


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or tensor.requires_grad


class Translations(Generic[Built]):
    """Keeps what has been built for each recording of one plan, with the models in eval mode."""

    def __init__(self, results: Results) -> None:
        self._results, stages = results, results.plan.stages
        self._sizes = sorted({size for x in stages for size in x.sizes} - {BATCH})
        self._params = {k: kind for x in stages for k, kind in x.params if k not in self._sizes}
        self._measures = any(isinstance(step, Measure) for step in results.plan.steps)
        self._by_attributes, self._by_outline, self._by_recording = (
            list[_Known]() for _ in range(3)
        )

    def current(
        self,
        constraint: Constraint,
        env: Env,
        build: Callable[[Env, Recording, Sequence[Tensor]], Built],
    ) -> tuple[Built, list[Tensor]]:
        """Returns what `build` gave for the present recording, and that recording's constants.

        The sizes that only a model gives are added to the env.
        """
        if torch.is_autocast_enabled(env.device.type):
            raise Unbounded("it is called under autocast, which rounds too coarsely")
        # As tensors, they are no part of the recording, and so may change on each step.
        params = {key: _fresh_tensor(env[key], kind) for key, kind in self._params.items()}
        models = {name: env[name] for name in constraint.signature.models}
        inputs = (env[name] for name in constraint.signature.inputs)
        form = [
            [env.device, shortening("matmul", env.device), shortening("conv", env.device)],
            [(x.shape[1:], x.dtype) if isinstance(x, Tensor) else None for x in inputs],
            [(x.shape, x.dtype, x.device) for x in params.values()],
            [env.get(size) for size in self._sizes],
            [[env.get(size) for size in x.sizes] for x in constraint.variables],
        ]
        shown = list(params.values())
        attributes = None if self._measures else _attributes(list(models.values()), shown)
        known = _found(self._by_attributes, (form, attributes))
        if known:
            constants = known.constants(shown)
        else:

            def run(stand_ins: dict[str, Any]) -> tuple[_Known, list[Tensor]]:
                own = env.updated(params | stand_ins)
                _add_points(constraint, own)
                with torch.jit.optimized_execution(False):  # or a script would detach its weights
                    return self._after_a_pass(own, [form, own.dtype], build)

            known, constants = isolated(models, env.device, run, _WeightSharer())
            if attributes is not None:
                sources = _sources(constants, shown)
                _keep(self._by_attributes, known._replace(test=(form, attributes), sources=sources))
        env.update(known.sizes)
        # A later pass in training mode may write to a buffer that the backward pass still needs.
        return known.built, [x if _is_weight(x) else x.clone() for x in constants]

    def _after_a_pass(
        self, env: Env, form: Any, build: Callable[[Env, Recording, Sequence[Tensor]], Built]
    ) -> tuple[_Known, list[Tensor]]:
        """Runs the models to find what was built for them, and builds it if it is new."""
        results, shown, steps = self._results, list[Tensor](), None

        def forward(arguments: Sequence[Tensor]) -> list[Tensor]:
            given = dict(zip(results.reads, arguments, strict=True))
            return computed(results, env.updated(given | {BATCH: 1}))

        if all(isinstance(env[key], Tensor) for key in results.reads):
            steps, shown = outline(forward, [env[key][:1].clone() for key in results.reads])
            if known := _found(self._by_outline, (form, steps)):
                return known, known.constants(shown)
        given = set(env)
        recording, constants = recorded(results, env)
        test = form, recording, [(x.shape, x.dtype) for x in constants]
        if not (known := _found(self._by_recording, test)):
            sizes = {key: env[key] for key in env.keys() - given}
            known = _Known(test, build(env, recording, constants), sizes, ())
            _keep(self._by_recording, known)
        if set(map(id, shown)) == set(map(id, constants)):
            sources = _sources(constants, shown)
            _keep(self._by_outline, known._replace(test=(form, steps), sources=sources))
        return known, constants


def _add_points(constraint: Constraint, env: Env) -> None:
    """Puts zeros in the env for each variable. A recording must not depend on the point."""
    for search in constraint.searches:
        dtypes = search.precisions(env, constraint.signature)
        for variable, dtype in zip(search.variables, dtypes, strict=True):
            shape, env.dtype = (1, *variable.sample_shape(env)), env.dtype or dtype
            env[variable.key] = torch.zeros(shape, dtype=dtype, device=env.device)


def _fresh_tensor(value: Any, kind: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.clone()
    dtype = {"int": torch.int64, "bool": torch.bool}.get(kind, torch.float64)
    return torch.tensor(value, dtype=dtype, device="cpu")


def _attributes(models: Sequence[Any], tensors: list[Tensor]) -> list[Any] | None:
    """Returns all that decides what the models do, and adds their tensors to `tensors`.

    It returns None unless the models hold only torch's own layers, with no hooks.
    """
    if has_global_hooks():
        return None
    seen: list[Any] = []
    pending, places = [local_model(x) for x in models], dict[int, int]()
    while pending:
        kind = type(module := pending.pop())
        if not kind.__module__.startswith("torch.nn.modules."):
            return None
        seen += kind, kind.forward
        for name, value in vars(module).items():
            if type(value) in _PLAIN:
                seen += (name, value) if name != "training" else ()
            elif name not in _REGISTERS:
                return None
            elif not value:
                continue
            elif name == CHILDREN:
                seen.append(list(value))
                pending += value.values()
            elif name == PARAMETERS or (name == BUFFERS and isinstance(module, NormLayer)):
                for key, x in value.items():
                    if x is not None and name == PARAMETERS and not _is_weight(x):
                        return None  # a recording would read a copy of it
                    if x is not None:  # its place shows which weights are tied
                        place = places.setdefault(id(x), len(tensors))
                        seen += key, place, x.shape, x.dtype, x.device
                        tensors.append(x)
            else:
                return None
    return seen


def _sources(constants: Sequence[Tensor], shown: Sequence[Tensor]) -> list[int | Tensor]:
    places = {id(x): place for place, x in enumerate(shown)}
    return [places.get(id(x), x) for x in constants]


def _found(kept: list[_Known], test: Any) -> _Known | None:
    return next((x for x in kept if x.test == test), None)


def _keep(kept: list[_Known], new: _Known) -> None:
    kept[:] = [new, *kept[: _KEPT - 1]]
