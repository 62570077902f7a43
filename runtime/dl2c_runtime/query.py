"""The object that a generated module exports for its query, and what it returns."""

import copy
import numbers
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dl2c_runtime.env import BATCH, CPU, Env, seeded
from dl2c_runtime.exported import Exported, Origin
from dl2c_runtime.models.calls import Call, input_dtypes
from dl2c_runtime.models.copies import local_model
from dl2c_runtime.models.isolation import isolated
from dl2c_runtime.models.placement import moved, placement
from dl2c_runtime.models.probe import Probe, as_binding
from dl2c_runtime.plan import Plan
from dl2c_runtime.records import Record, records_of
from dl2c_runtime.searching.search import Search, detached
from dl2c_runtime.searching.widening import widen
from dl2c_runtime.signature import Signature
from dl2c_runtime.summaries import brief, summary

SOLVERS = ("auto", "lbfgsb", "scipy")
_REFERENCES = "#references"


class Failure(NamedTuple):
    """A conjunct of the query that is false at the answer's point."""

    conjunct: str
    amount: float  # the sum of its violated comparisons, taking the nearest side of each `or`


@dataclass(repr=False)
class Answer:
    """What a query returns.

    Unless `found`, its tensors are those of the closest point. They have no batch axis.
    """

    status: str  # found, not_found, or unsatisfiable if empty bounds or a proof rule out an answer
    values: dict[str, Tensor]
    returned: tuple[Tensor, ...]
    failures: list[Failure]
    seconds: float = 0.0
    evaluations: int = 0
    start: dict[str, Tensor] = field(default_factory=dict, repr=False)  # of the first restart
    proved: bool = False  # that no real point is an answer, however the models round
    records: dict[str, Record] = field(default_factory=dict, repr=False)  # for values that are rows
    # The searched variables by key, and the function that evaluates the query at such a point.
    _point: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _check: Callable[[dict[str, Any]], "Answer"] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def found(self) -> bool:
        return self.status == "found"

    def holds_at(self, **values: Tensor) -> bool:
        """Whether the query holds with these values in place of the answer's own."""
        assert self._check
        point = dict(self._point)
        for name, x in values.items():  # a search holds whole numbers as reals
            point[f"{name}*"] = (
                x[None] if x.is_floating_point() else x[None].to(point.get(f"{name}*", x))
            )
        there = self._check(point)
        # An unknown that an equality fixes is computed, whatever was offered for it.
        return there.found and all(
            torch.equal(there.values[name], x.to(there.values[name])) for name, x in values.items()
        )

    def __repr__(self) -> str:
        effort = f"{self.status} after {self.evaluations:,} evaluations in {self.seconds:.2g} s"
        values = [
            f"{name} = {self.records[name].text(x) if name in self.records else brief(x)}"
            for name, x in self.values.items()
        ]
        pairs = zip(self.returned, self.values.values(), strict=False)
        if len(self.returned) != len(self.values) or not all(a.equal(b) for a, b in pairs):
            values.append(f"returned {', '.join(map(brief, self.returned))}")
        failures = [f"`{x.conjunct}` fails by {x.amount:.3g}" for x in self.failures[:3]]
        failures += [f"{len(self.failures) - 3} more fail"] * (len(self.failures) > 3)
        return summary(self, effort, *values, *failures)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_check": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"records": {}} | state)  # the first release stored none


@dataclass(frozen=True)
class Options:
    timeout: float = 120.0
    seed: int | None = None
    solver: str = "auto"
    device: torch.device | str | None = None
    progress: Callable[[int], None] | None = None  # called with the count of evaluations

    def __post_init__(self) -> None:
        if not (isinstance(self.timeout, numbers.Real) and float(self.timeout) >= 0):
            raise ValueError(f"timeout must be a number of seconds, not {self.timeout!r}")
        if self.solver not in SOLVERS:
            raise ValueError(f"solver must be one of {', '.join(SOLVERS)}, not {self.solver!r}")


_OPTIONS = [option.name for option in fields(Options)]


class _Runnable(Exported):
    name = "query"
    _options = Options()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._options) | {"progress": None, "format": 2}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In format 1, "lbfgsb" was the default, and named the mix of strategies.
        if state.pop("format", 1) == 1 and state["solver"] == "lbfgsb":
            state["solver"] = "auto"
        self._options = Options(**state)

    def options(self, **changes: Any) -> Self:
        """Returns a copy with another `timeout`, `seed`, `solver`, `device` or `progress`."""
        for name in changes.keys() - _OPTIONS:
            raise TypeError(f"there is no option {name}; there are {', '.join(_OPTIONS)}")
        configured = copy.copy(self)
        configured._options = replace(self._options, **changes)
        return configured

    def __call__(self, bindings: Mapping[str, Any] | None = None, /, **named: Any) -> Answer:
        """Searches for an answer.

        A keyword is an option if it names one, and otherwise a binding.
        """
        options = replace(
            self._options, **{name: named.pop(name) for name in _OPTIONS if name in named}
        )
        try:
            return self.run(
                self.adapted({**(bindings or {}), **named}), options, time.perf_counter()
            )
        except KeyboardInterrupt as interrupt:
            vars(interrupt).setdefault("partial", None)  # no point had been evaluated
            raise

    def run(self, bindings: Mapping[str, Any], options: Options, began: float) -> Answer:
        raise NotImplementedError


class LateQuery(_Runnable):
    """A query that is compiled for the types of its bindings."""

    def __init__(
        self, build: Callable[[Probe], "Query"], dialect: str | None, origin: Origin
    ) -> None:
        self._build, self._dialect, self.origin = build, dialect, origin
        self._built: deque[tuple[Mapping[Any, Any], Query]] = deque(maxlen=8)

    def run(self, bindings: Mapping[str, Any], options: Options, began: float) -> Answer:
        bindings = {name: as_binding(value, self._dialect) for name, value in bindings.items()}
        query = next((own for told, own in self._built if Probe(bindings).agrees_with(told)), None)
        if query is None:
            probe = Probe(bindings)
            query = self._build(probe)
            self._built.appendleft((probe.answers, query))
        return query.run(bindings, options, began)


class Query(_Runnable):
    """A compiled query. Call it with its bindings to search for an `Answer`."""

    def __init__(
        self,
        *,
        signature: Signature,
        variables: Sequence[str],
        answer: Plan,
        conjuncts: Sequence[str],
        returned: int,
        backend: str,
        origin: Origin,
        search: Search | None = None,
    ) -> None:
        self._signature, self._variables, self._search = signature, variables, search
        self._answer, self._conjuncts, self._returned = answer, conjuncts, returned
        self.origin = origin
        self._prover: Any = None  # compiled when a search first takes long enough
        self._backend = "compile" if backend == "compile" else "torch"

    def run(self, bindings: Mapping[str, Any], options: Options, began: float) -> Answer:
        env = self._bind(bindings, options)
        models = {name: env[name] for name in self._signature.models}

        def work(own: Any) -> Any:
            env.update({key: detached(value) for key, value in env.items()} | own)
            env[_REFERENCES] = {
                name: env[name].dl2c_reference()
                for name in self._signature.models
                if hasattr(type(env[name]), "dl2c_reference")
            }
            return (
                self._solve(env, bindings, options, began)
                if self._search
                else (self._check(env, {}), None)
            )

        answer, interrupt = isolated(models, env.device, work)

        def check(values: dict[str, Any]) -> Answer:
            return isolated(models, env.device, lambda own: self._check(env.updated(own), values))

        answer.seconds, answer._check = time.perf_counter() - began, check
        if interrupt:
            vars(interrupt)["partial"] = answer
            raise interrupt
        return answer

    def _bind(self, bindings: Mapping[str, Any], options: Options) -> Env:
        given = {}
        for name in (binding.name for binding in self._signature.bindings):
            mask, _, axis = name.partition(".")
            if mask in bindings:
                given[name] = bindings[mask].nonzero()[:, int(axis)] if axis else bindings[name]
        env = self._signature.bind("the query", given)
        self._signature.check_indices(env, torch.zeros(1))
        models = {name: local_model(env[name]) for name in self._signature.models}
        reals = [x for x in given.values() if isinstance(x, Tensor) and x.is_floating_point()]
        place, dtype = placement(models.values())
        wanted = options.device or place or (reals[0].device if reals else CPU)
        device = torch.empty(0, device=wanted).device
        env.update({name: moved(model, device) for name, model in models.items()})
        # A function may not say what it takes, and most take float32.
        dtype = dtype or (reals[0].dtype if reals and not models else torch.float32)
        env[BATCH], env.device, env.dtype, env.backend = 1, device, dtype, self._backend
        return env

    def _solve(
        self, env: Env, bindings: Mapping[str, Any], options: Options, began: float
    ) -> tuple[Answer, KeyboardInterrupt | None]:
        """Returns the best answer of a search, and the interrupt that ended it, if any."""
        from dl2c_runtime.searching.answering import Answering  # training never imports it

        assert self._search
        checked: list[Answer] = []

        def accepts(values: dict[str, Any]) -> bool:
            checked[:] = [self._check(env, values)]
            return checked[0].found

        assert env.dtype
        dtypes = [variable.precision(env.dtype, env) for variable in self._search.variables]
        if keys := self._search.checked_keys:
            by_key = {x.key: own for x, own in zip(self._search.variables, dtypes, strict=True)}
            widen(env, by_key, keys, self._signature)
            dtypes = [env.widest if key in keys else own for key, own in by_key.items()]
        generator = seeded(options.seed, env.device)
        models = {name: env[name] for name in self._signature.models}
        problem, _ = self._search.problem(env, models, dtypes, generator, folds=False)
        space = problem.space
        if not all(space.env[x.inhabited_key].all() for x in space.variables if not x.update):
            answer = self._check(
                env, space.values(space.sample(problem.noise()).nan_to_num(0, 0, 0))
            )
            return answer if answer.found else replace(answer, status="unsatisfiable"), None

        def prover() -> Any:
            if not self._prover:
                built = self.origin()(extension=("proving", self.name), bindings=Probe(bindings))
                self._prover = built[self.name]
            return partial(self._prover.query_turns, env)

        run = Answering(problem, accepts, began + options.timeout, options.progress, prover)
        interrupt = None
        try:
            run.run(options.solver)
        except KeyboardInterrupt as error:
            if run.closest is None:
                raise
            interrupt = error
        assert run.closest is not None and run.first is not None
        if not (checked and checked[0].found):
            accepts(space.values(run.closest))
        start = {key.removesuffix("*"): x[0] for key, x in space.values(run.first).items()}
        answer = replace(checked[0], evaluations=run.evaluations, start=start)
        if run.is_proved and not answer.found:
            answer = replace(answer, status="unsatisfiable", proved=True)
        return answer, interrupt

    def _check(self, given: Env, values: dict[str, Any]) -> Answer:
        """Evaluates the query at a point, on the caller's own models.

        A point that passes is checked again on each model's `dl2c_reference`, if it has one.
        """
        answer = self._evaluate(given, values)
        if answer.found and given[_REFERENCES]:
            return self._evaluate(given.updated(given[_REFERENCES]), values)
        return answer

    def _evaluate(self, given: Env, values: dict[str, Any]) -> Answer:
        """Evaluates the whole original formula at one point."""
        env = given.updated({key: x.clone() for key, x in values.items()})
        self._answer(env)
        failed = (~env["#holds"][0]).nonzero()[:, 0].tolist()
        failures = [Failure(self._conjuncts[i], env["#amounts"][0, i].item()) for i in failed]
        failures += self._misfits(env)
        count = len(self._variables)
        tensors = [env[f"#value{index}"][0] for index in range(count + self._returned)]
        found = dict(zip(self._variables, tensors, strict=False))
        status = "not_found" if failures else "found"
        records = records_of(self._search.variables if self._search else ())
        returned = tuple(tensors[count:])
        return Answer(status, found, returned, failures, records=records, _point=values)

    def _misfits(self, env: Env) -> Iterator[Failure]:
        """Yields a failure for each model that takes integers and would get other numbers."""
        variables = self._search.variables if self._search else ()
        searched = {place for variable in variables for place in variable.passed_to}
        for call in (step for step in self._answer.steps if isinstance(step, Call)):
            count = len(call.arguments)
            for place, dtype in enumerate(input_dtypes(env[call.model], count) or ()):
                if (call.model, place, count) in searched and not dtype.is_floating_point:
                    x = env[call.arguments[place]]
                    if gap := float((x.to(dtype).to(x.dtype) != x).sum()):
                        yield Failure(f"input {place} of {call.model} holds {dtype} values", gap)
