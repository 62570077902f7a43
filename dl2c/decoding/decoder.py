"""`decode`: the most probable labels that satisfy a rule."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dl2c import api, compiler
from dl2c.decoding.label_problem import LabelProblem, Problems, of_samples
from dl2c.decoding.loss import counted_in
from dl2c.diagnostics import Diagnostic, Source, SpecError
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.rule import ConstraintRule
from dl2c.lowering.label_sources import LABELLED_KINDS
from dl2c_runtime import Constraint, Count
from dl2c_runtime.summaries import shapes, summary, tally

_WORK = 1_200_000  # less than for the loss, since there is a solver to turn to


@dataclass(slots=True, repr=False)
class Decoded:
    """What `decode` found. The first axis of each tensor is the batch."""

    labels: dict[str, Tensor]  # by model, call or input
    satisfied: Tensor  # false where no labelling satisfies the rule; labels are then the likeliest

    def __repr__(self) -> str:
        return summary(self, tally(self.satisfied, "satisfied"), shapes("labels", self.labels))


def build(source: Source, name: str, options: Mapping[str, Any]) -> "Decoder":
    """Builds the decoder of a rule.

    It compiles the rule under `semantic`, whatever its own logic, for the operands that it needs.
    """
    changes = {"logic": "semantic", "overrides": True, "only": name, "decodes": True}
    settings = compiler.Settings(**{**options, **changes})
    spec = compiler.optimise(source, settings)
    (rule,) = spec.rules
    assert isinstance(rule, ConstraintRule)
    counted = counted_in(rule)

    def refusal(problem: str, hint: str) -> SpecError:
        message = f"`{name}` {problem}, so it cannot be decoded"
        return SpecError(source, [Diagnostic(message, rule.span, hint)])

    if rule.searches:
        hint = "state the rule about the labels in a constraint of its own"
        raise refusal("has a searched variable", hint)
    if not counted["formula"].sources:
        hint = "declare a model or an input as `logits`, `logprob`, `prob` or `multilabel`"
        raise refusal("has no labels", hint)
    constraint = getattr(api.imported(compiler.module_text(spec, settings)), name)
    return Decoder(constraint, counted, _keys(rule, counted["formula"].sources, source))


class Decoder:
    def __init__(self, constraint: Constraint, counted: Node, keys: Sequence[str]) -> None:
        self._constraint, self._keys = constraint, keys
        steps = constraint.plan.steps
        end, self._count = next((i, x) for i, x in enumerate(steps) if isinstance(x, Count))
        self._steps = steps[:end]
        self.problems = Problems(counted, _WORK, decodes=True)
        self._solvers: WeakKeyDictionary[LabelProblem, Any] = WeakKeyDictionary()
        self._layouts: WeakKeyDictionary[LabelProblem, list[_LabelLayout]] = WeakKeyDictionary()

    @torch.compiler.disable
    @torch.no_grad()
    def __call__(self, timeout: float | None, /, **bindings: Any) -> Decoded:
        """Returns the most probable labels that satisfy the rule.

        `timeout` is in seconds for the whole call. Only the solver looks at the clock.
        """
        constraint, deadline = self._constraint, timeout and time.monotonic() + timeout
        env = constraint.signature.bind(constraint.name, bindings)
        env.backend = constraint.backend
        for step in self._steps:
            step(env)
        operands = [env[key] for key in self._count.operands]
        scores = self.problems.scores(env, operands).contiguous()
        parts, order = [], []
        for problem, samples in self.problems.groups(env, operands):
            own = operands if samples is None else of_samples(operands, self.problems.data, samples)
            rows = scores if samples is None else scores[samples]
            parts.append(self._decoded(problem, own, rows, deadline))
            order += samples or []
        found = parts[0]
        if parts[1:]:
            back = torch.tensor(order, device=scores.device).argsort()
            labels = {key: torch.cat([x.labels[key] for x in parts])[back] for key in found.labels}
            found = Decoded(labels, torch.cat([x.satisfied for x in parts])[back])
        constraint.signature.check_indices(env, torch.where(found.satisfied, 0.0, math.nan))
        return found

    def _decoded(
        self, problem: LabelProblem, operands: Sequence[Any], scores: Tensor, deadline: float | None
    ) -> Decoded:
        if problem.is_compiled:
            values, satisfied = problem.best(operands, scores, self._constraint.backend)
        else:
            from dl2c.decoding.solver import Solver  # scipy's optimisers are slow to import

            with self.problems.lock:
                if problem not in self._solvers:
                    self._solvers[problem] = Solver(problem)
                values, satisfied = self._solvers[problem].best(problem, operands, scores, deadline)
        if problem not in self._layouts:
            self._layouts[problem] = [
                _LabelLayout(problem, index) for index in range(len(self._keys))
            ]
        layouts = zip(self._keys, self._layouts[problem], strict=True)
        return Decoded({key: layout(values) for key, layout in layouts}, satisfied)


class _LabelLayout:
    """How the values of the variables make up the labels of one tensor of scores."""

    def __init__(self, problem: LabelProblem, index: int) -> None:
        draws, source = problem.draws, problem.owner.formula.sources[index]
        self._shape, places = draws.shapes[index], problem.by_source[index]
        rows = [problem.labels[place].row for place in places]
        coins = sum(row[0] < 0 for row in rows)
        self._values: Tensor | None = None
        self._is_boolean = bool(coins) or source.draw is None
        if not self._is_boolean:
            is_whole = len(rows) == math.prod(self._shape[:-1]) and all(
                len(row) == self._shape[-1] for row in rows
            )
            self._shape = self._shape[:-1] if is_whole else (len(rows),)
        elif coins < len(rows):  # each element says whether it is drawn
            at = {variable: place for place, variable in enumerate(problem.labels)}
            owners = [draws.owners[element] for element in draws.elements(index).ravel().tolist()]
            places = [at[variable] for variable, _ in owners]
            self._values = torch.tensor([value for _, value in owners], device="cpu")
        elif source.kind in ("logits", "logprob") and self._shape[-1:] in ((), (1,)):
            self._is_boolean, self._shape = False, self._shape[:-1]
        is_run = places and places == list(range(places[0], places[0] + len(places)))
        self._places = slice(places[0], places[-1] + 1) if is_run else places

    def __call__(self, values: Tensor) -> Tensor:
        own = values[:, self._places]
        if self._is_boolean:
            own = own == (1 if self._values is None else self._values.to(own.device))
        return own.reshape(len(own), *self._shape).contiguous()


def _keys(rule: ConstraintRule, sources: Sequence[ops.Scored], text: Source) -> list[str]:
    """Names each tensor of scores after the input or the call that it comes from."""
    calls = Counter(node["model"] for node in graph.walk([rule.body]) if node.op is ops.call)
    keys: list[str] = []
    for source in sources:
        below = graph.walk([source.tensor], ops.is_given)
        outputs = [node for node in below if node.op is ops.output]
        inputs = [node for node in below if node.op is ops.input_]
        scored = [node for node in inputs if rule.kinds[node["key"]] in LABELLED_KINDS]
        node = [*outputs, *scored, *inputs][0]
        key = node.attrs.get("key", "")
        if node.op is ops.output:
            call, layer = node.args[0], "" if node["layer"] is None else f".{node['layer']}"
            if calls[call["model"]] == 1:
                key = call["model"] + layer
            elif all(arguments := [_indexed_input(x) for x in call.args]):
                key = f"{call['model']}({', '.join(arguments)}){layer}"
            else:
                assert call.span
                line, column, length = call.span
                key = text.lines[line - 1][column - 1 : column - 1 + length] + layer
        repeats = sum(other.split("#")[0] == key for other in keys)
        keys.append(f"{key}#{repeats + 1}" if repeats else key)
    return keys


def _indexed_input(node: Node) -> str:
    """Returns the text of `x` or `x[2]`, whatever a definition calls it, and otherwise nothing."""
    if node.op is ops.input_:
        return node["key"]
    inner = node.args[0] if node.op is ops.view else node
    is_item = inner.op is ops.slice_ and (inner["axis"], inner["count"]) == (0, 1)
    if is_item and node.shape == inner.shape[1:] and (name := _indexed_input(inner.args[0])):
        return f"{name}[{inner['start']}]"
    return ""
