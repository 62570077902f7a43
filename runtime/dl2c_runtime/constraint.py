"""The object that a generated module exports for each constraint."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Self

import torch
from torch import Tensor
from typing_extensions import ParamSpec

from dl2c_runtime.env import FIXED_DTYPES, Env, is_free_to_read
from dl2c_runtime.exported import Exported, Origin
from dl2c_runtime.extras import require
from dl2c_runtime.options import Budget, check_option
from dl2c_runtime.plan import Count, Plan
from dl2c_runtime.records import records_of
from dl2c_runtime.result import LazyVerdicts, Result
from dl2c_runtime.searching.free_points import add_points, search_further
from dl2c_runtime.searching.refuting import add_witnesses
from dl2c_runtime.searching.search import Search, search_device
from dl2c_runtime.searching.widening import widen
from dl2c_runtime.shortcut import Shortcuts
from dl2c_runtime.signature import Signature
from dl2c_runtime.stages.tiers import Tier
from dl2c_runtime.violations import Violations

Keywords = ParamSpec("Keywords", default=...)
_PROOF_SECONDS = 60


class EmptyDomainWarning(UserWarning):
    """No point meets the bounds of a searched variable, so its `forall` holds vacuously."""


class Constraint(Exported, Generic[Keywords]):
    """A compiled rule. Call it with the spec's models, inputs and params as keywords."""

    def __init__(
        self,
        name: str,
        *,
        keywords: Callable[Keywords, None],
        signature: Signature,
        loss: Plan,
        backend: str,
        origin: Origin,
        rules: Sequence[str],
        verdicts: Plan | None = None,
        searches: Sequence[Search] = (),
        defined: Sequence[str] = (),
        witnesses: Plan | None = None,
    ) -> None:
        self.name, self.backend, self.origin = name, backend, origin
        self.signature, self.plan, self.searches = signature, loss, searches
        self.__signature__ = inspect.signature(keywords).replace(return_annotation=Result)
        self.variables = [variable for search in searches for variable in search.variables]
        self._checked_keys = {key for search in searches for key in search.checked_keys}
        self.records = records_of([*signature.bindings, *self.variables])
        self._witness_names = [*(variable.name for variable in self.variables), *defined]
        self._witnesses, self._verdicts = witnesses, verdicts
        loss.free_early([plan for plan in (witnesses, verdicts) if plan])
        self.rules = list(rules)  # the text of each comma-separated rule
        self.budget = Budget()
        self._has_run, self._shortcuts = False, Shortcuts(name, signature, loss)
        self._extensions: dict[str, Callable[..., Any]] = {}

    def __call__(self, /, *positional: Keywords.args, **bindings: Keywords.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*positional, **bindings)
        if positional:
            self._refuse(positional)
        if self.budget.certify:
            return self._certified(self.bound(bindings))
        if env := self._shortcuts.run(bindings):
            return self.result(env)
        env = self.bound(bindings)
        self._run(env)
        if not self.searches:
            self._shortcuts.learn(bindings, env)
        return self.result(env)

    def _run(self, env: Env) -> None:
        self._add_witnesses(env)
        self.plan(env)
        if self.searches and search_further(env, self.searches, self.signature, self.budget):
            self.plan(env)

    def _certified(self, env: Env) -> Result:
        """Mixes the loss of a bound on the worst case with the loss at the adversary's point."""
        if not (self.variables and env.batch):  # there is no other point to bound
            self._run(env)
            return replace(self.result(env), proved=env["#satisfied"])
        share, bound = self.budget.certify, self.extension("proving.certifying")(self, env)
        if share == 1:
            return bound
        self._run(env)
        found = self.result(env)
        loss = share * bound.loss + (1 - share) * found.loss
        return replace(found, loss=loss, proved=bound.proved & found.satisfied)

    def value_and_grad(
        self, /, *positional: Keywords.args, **bindings: Keywords.kwargs
    ) -> tuple[Result, dict[str, Tensor]]:
        """Returns the result, with no autograd graph, and the gradients of `loss.sum()`.

        The gradients are keyed by the name of each real input, or of each output that was bound in
        place of its model.
        """
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                usable = {k: x.clone() if isinstance(x, Tensor) else x for k, x in bindings.items()}
                return self.value_and_grad(*positional, **usable)  # type: ignore[arg-type]
        self._refuse(positional)
        env = self.bound(bindings)
        names = [
            name
            for name in (*self.signature.inputs, *self.signature.outputs)
            if isinstance(env.get(name), Tensor) and env[name].is_floating_point()
        ]
        if self.budget.certify:
            return self._certified_value_and_grad(env, names)
        self._add_witnesses(env)
        gradients = self.plan.value_and_grad(env, names)
        if search_further(env, self.searches, self.signature, self.budget):
            gradients = self.plan.value_and_grad(env, names)
        found = dict(zip(names, gradients, strict=True))
        found |= {key: found[key].to(x) for key, x in env.model_dtypes.items() if key in found}
        return self.result(env), found

    def _certified_value_and_grad(
        self, env: Env, names: Sequence[str]
    ) -> tuple[Result, dict[str, Tensor]]:
        leaves = {name: env[name].detach().requires_grad_() for name in names}
        gradients = [torch.zeros_like(x) for x in leaves.values()]
        with torch.enable_grad():
            result = self._certified(env.updated(leaves))
            if leaves and result.loss.requires_grad:
                total, inputs = result.loss.sum(), list(leaves.values())
                gradients = list(torch.autograd.grad(total, inputs, materialize_grads=True))
        return replace(result, loss=result.loss.detach()), dict(zip(names, gradients, strict=True))

    def options(self, **changes: Any) -> Self:
        """Returns a copy with other options. docs/api.md lists them."""
        for name, value in changes.items():
            check_option(name, value)
        configured = copy.copy(self)
        configured.budget = replace(self.budget, **changes)
        return configured

    def using(self, logic: str) -> Self:
        """Returns this constraint compiled under `logic`, even if its spec names another."""
        other = self.origin()(logic=logic, overrides=True, only=self.name)[self.name]
        return other.options(**vars(self.budget))

    def decode(self, /, *positional: Keywords.args, **bindings: Keywords.kwargs) -> Any:
        """Returns the most probable labels that satisfy the rule, as `labels` and `satisfied`."""
        self._refuse(positional)
        return self.extension("decoding")(self.budget.timeout, **self.adapted(bindings))

    def project(self, /, *positional: Keywords.args, **bindings: Keywords.kwargs) -> Any:
        """Returns the nearest outputs that satisfy the rule, as `values` and `satisfied`."""
        self._refuse(positional)
        return self.extension("projection")(**self.adapted(bindings))

    def prove(self, /, *positional: Keywords.args, **bindings: Keywords.kwargs) -> Any:
        """Returns which samples are `proved` and which `refuted`, a `witness` and a `reason`."""
        self._refuse(positional)
        seconds, progress = self.budget.timeout or _PROOF_SECONDS, self.budget.progress
        return self.extension("proving").prove(self, bindings, seconds, None, progress)

    def kernels(self) -> dict[str, Tier]:
        """Returns, for each stage by name, which kind of code ran its last call, and why."""
        plans = [x for own in self.searches for x in (own.setup, own.margin, own.condition) if x]
        return {stage.name: stage.tier for plan in (*plans, self.plan) for stage in plan.stages}

    def violations(self) -> Violations:
        """Returns a new tally of how often this constraint, and each of its rules, is violated."""
        return Violations(self.rules)

    def metric(self, measure: str = "satisfied", rule: int | None = None, **options: Any) -> Any:
        """Returns a torchmetrics metric of the whole constraint, or of one of its rules."""
        return require("dl2c_runtime.metric", "metrics").ViolationMetric(
            self.rules, measure, rule, **options
        )

    @property
    def function(self) -> Callable[..., tuple[Tensor, ...]]:
        """The pure function from model outputs, inputs and params to `(loss, satisfied)`."""
        if any(isinstance(step, Count) for step in self.plan.steps):
            raise TypeError(f"{self.name} uses `semantic`, whose loss is not one pure function")
        return self.plan.stages[-1].function.eager

    def __repr__(self) -> str:
        return f"<constraint {self.name}({self.signature})>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.budget) | {"progress": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.budget = Budget(**state)

    def extension(self, package: str) -> Any:
        """Returns what that package of dl2c builds for this rule, importing it on first use."""
        if package not in self._extensions:
            self._extensions[package] = self.origin()(extension=(package, self.name))[self.name]
        return self._extensions[package]

    def _refuse(self, positional: Sequence[Any]) -> None:
        if positional:
            raise TypeError(f"{self.name} takes its bindings by name: {self.signature}")

    def bound(self, bindings: Mapping[str, Any]) -> Env:
        """Checks the bindings, and returns the `Env` of a call with them."""
        try:
            env = self.signature.bind(self.name, bindings)
        except TypeError:  # a scikit-learn estimator is not callable, and needs adapting
            env = None
        if env is None:
            env = self.signature.bind(self.name, self.adapted(bindings))
        env.backend = self.backend
        if self.searches and not env.is_placed:
            env.place(search_device(env, self.signature))
        if self._checked_keys:
            dtypes = [x for own in self.searches for x in own.model_precisions(env, self.signature)]
            by_key = {x.key: dtype for x, dtype in zip(self.variables, dtypes, strict=True)}
            widen(env, by_key, self._checked_keys, self.signature)
        return env

    def witness(self, env: Env) -> dict[str, Tensor]:
        """Returns the searched variables of a call, by name, each in its declared type."""
        if self._witnesses:
            with torch.no_grad():
                self._witnesses(env)
        witness = {name: env[f"{name}*"].detach() for name in self._witness_names}
        for own in self.variables:
            if own.kind != "real":
                witness[own.name] = witness[own.name].to(FIXED_DTYPES[own.kind])
        return witness

    def _add_witnesses(self, env: Env) -> None:
        if self.searches:
            add = add_witnesses if self.signature.inputs else add_points
            add(env, self.searches, self.signature, self.budget)

    def result(self, env: Env) -> Result:
        """Returns the result of a call whose plan has run."""
        loss = env["#loss"]
        self.signature.check_indices(env, loss)
        witness = self.witness(env) if self._witness_names else {}
        empty = self.empty_samples(env) if witness else None
        verdicts = LazyVerdicts(self._verdicts, env) if self._verdicts else None
        result = Result(loss, env["#satisfied"], witness, empty, verdicts)
        return result if self.signature.inputs or not self.searches else Result.of_points(result)

    def empty_samples(self, env: Env) -> Tensor | None:
        """Returns where the domain of a searched variable holds no point, and warns of that."""
        empty = None
        for variable in self.variables:
            if variable.update:  # other values of the earlier variables may leave it a point
                continue
            own = ~env[variable.inhabited_key]
            empty = own if empty is None else empty | own
            # Reading a flag waits for a GPU, so there only the first call can warn.
            if (is_free_to_read(own) or not (self._has_run or own.is_meta)) and own.any():
                warnings.warn(
                    f"{self.name}: for some samples, no point meets the bounds on {variable.name}, "
                    "so the rule holds vacuously there; `empty` in the result says for which",
                    EmptyDomainWarning,
                    stacklevel=4,
                )
        self._has_run = True
        return empty
