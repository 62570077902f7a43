"""Compiles what a projection runs: the model calls, the coefficients, and the verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dl2c_runtime as rt
from dl2c import compiler
from dl2c.backend.function import size_names
from dl2c.backend.fusion import PlannedStage
from dl2c.backend.module_text import kernels_for
from dl2c.diagnostics import Diagnostic, Fault, Source, SpecError
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.output_keys import output_keys
from dl2c.ir.rule import ConstraintRule, Part, Spec
from dl2c.ir.types import REAL, Type
from dl2c.logics import BOOLEAN
from dl2c.lowering.degrees import lower_nested, verdict
from dl2c.plan_builder import PlanBuilder
from dl2c.projection.affine import AffineTerms
from dl2c.projection.convex import ConvexForm, operands, with_tolerance

# The local that holds the share by which an equality may miss, in the precision of the outputs.
TOLERANCE = "#tolerance"
# The local that holds, for each sample, the size below which a solver has not resolved an output.
FLOOR = "#floor"


@dataclass(frozen=True)
class FixedTerms:
    """Terms that read no output, and the plan that leaves each in the env under its key."""

    keys: Mapping[Node, str]
    plan: Callable[[Any], None]
    params: Sequence[str] | None  # all that they depend on, or None if they read data too


@dataclass(frozen=True)
class CompiledRule:
    """All that a projection needs of one rule."""

    name: str
    backend: str
    signature: rt.Signature
    sizes: Sequence[str]  # the names of the sizes that a call gives
    calls: rt.Plan  # runs the models
    outputs: Mapping[Node, tuple[str, str]]  # the key in the env, and the key in the result
    form: ConvexForm
    terms: AffineTerms  # of the conditions, and then of their vectors
    factors: FixedTerms  # the terms that the coefficients are made of
    addends: FixedTerms  # the terms that only the constants are made of, and the guards
    verdict: rt.Plan  # gives `#satisfied`
    compares_elements: bool  # whether comparisons read the outputs as they are, so nothing rounds


def compile_rule(source: Source, name: str, options: Mapping[str, Any]) -> CompiledRule:
    settings = replace(compiler.Settings(**options), logic="dl2", overrides=True, only=name)
    spec = compiler.optimise(source, settings, until="roll-up")
    rule = spec.rules[0].transform(lambda roots: graph.merged(graph.rewrite(roots, _plain_sums)))
    assert isinstance(rule, ConstraintRule)
    rule = _within_kinds(rule, spec)
    form = _convex_form(rule, source)
    kernels = kernels_for(settings.backend)
    return _ProjectionWriter(spec, rule, kernels).compiled(form, settings.backend)


def _plain_sums(node: Node) -> Node | None:
    """Rewrites a running sum as masked sums, whose coefficients `affine.py` can work out."""
    is_running = node.op in (ops.short_cumsum, ops.long_cumsum)
    return ops.masked_sums(node.args[0], **node.attrs) if is_running else None


def _within_kinds(rule: ConstraintRule, spec: Spec) -> ConstraintRule:
    """Adds that a `prob` stays from 0 to 1, and a `logprob` at most 0."""
    limits = []
    for node in filter(ops.is_result, graph.walk([rule.body])):
        kind = node.attrs.get("kind") or spec.declarations[node.args[0]["model"]].kind
        own = [ops.compare(0, node, relation="<=")] if kind == "prob" else []
        if kind in ("prob", "logprob"):
            own.append(ops.compare(node, int(kind == "prob"), relation="<="))
        limits += [ops.all_(limit, over=node.shape) for limit in own]
    parts = [Part(("the range of its outputs",), limit, limit) for limit in limits]
    return replace(rule, body=ops.and_(rule.body, *limits), parts=(*rule.parts, *parts))


def _convex_form(rule: ConstraintRule, source: Source) -> ConvexForm:
    form, faults = ConvexForm(), []
    for part in rule.parts:
        try:
            form.require(part.holds)
        except Fault as fault:
            message = f"cannot project on `{part.texts[0]}`, which {fault.message}"
            faults.append(Diagnostic(message, fault.span or part.holds.span, fault.hint))
    if not faults and not form.conditions:
        hint = "`project` moves the outputs of models, so declare the term as a `model`"
        faults.append(Diagnostic(f"`{rule.name}` bounds no model's output", rule.span, hint))
    if faults:
        raise SpecError(source, faults)
    return form


class _ProjectionWriter(PlanBuilder):
    def __init__(self, spec: Spec, rule: ConstraintRule, kernels: frozenset[str]) -> None:
        super().__init__(spec, rule, kernels)
        self._tolerance = ops.local(key=TOLERANCE, type=Type(REAL))
        self._keys = output_keys([rule.body], spec.source)

    def compiled(self, form: ConvexForm, backend: str) -> CompiledRule:
        planner, conditions = self._planner, form.conditions
        roots = [x.term for x in conditions] + [x.vector for x in conditions if x.vector]
        terms = AffineTerms(roots, form.moving)
        guards = [x.guard for x in conditions if x.guard]
        floor = ops.local(key=FLOOR, type=Type(REAL, (), True))
        tolerant = with_tolerance(self._rule.body, form.moving, self._tolerance, floor)
        calls = planner._steps(
            PlannedStage("calls", {planner.key(x): x for x in self._keys}, "chain")
        )
        satisfied = ops.broadcast_to(verdict(tolerant), (), batched=True)
        return CompiledRule(
            self._rule.name,
            backend,
            self._built(self._signature()),
            size_names(self._nodes),
            self._built(self._plan(calls)),
            {node: (planner.key(node), key) for node, key in self._keys.items()},
            form,
            terms,
            self._fixed("factors", terms.factors),
            self._fixed("addends", [*terms.addends, *guards]),
            self._stage("verdict", {"#satisfied": satisfied}, "none"),
            all(
                side not in form.moving or _is_bare(side)
                for node in graph.walk([self._rule.body])
                if node.op is ops.compare
                for side in node.args
            ),
        )

    def _fixed(self, name: str, nodes: Sequence[Node]) -> FixedTerms:
        """Plans the terms that read no output."""
        keys = {node: f"#{name}{place}" for place, node in enumerate(nodes)}
        # A stage takes its precision from its operands, so each gets one like the outputs.
        results = {key: node for node, key in keys.items()} | {"#precision": self._tolerance}
        # Reading an output for its precision alone would tie the results to its gradient.
        likes = [x for x in graph.walk(nodes) if x.op is ops.like]
        stand_ins = {x.args[1]: self._tolerance for x in likes if _reads_output(x.args[1])}
        roots = graph.substitute(list(results.values()), stand_ins)
        leaves = [x for x in _sources(nodes) if ops.is_given(x)]
        is_shared = all(x.op is ops.param for x in leaves)
        return FixedTerms(
            keys,
            self._stage(name, dict(zip(results, roots, strict=True)), "chain"),
            [x["key"] for x in leaves] if is_shared else None,
        )

    def _stage(self, name: str, results: Mapping[str, Node], gradient: str) -> rt.Plan:
        """Plans what runs after the model calls."""
        outputs = {x: ops.local(key=self._planner.key(x), type=x.type) for x in self._keys}
        roots = lower_nested(graph.substitute(list(results.values()), outputs), BOOLEAN)
        return self.plan(name, dict(zip(results, roots, strict=True)), gradient)


def _sources(roots: Sequence[Node]) -> set[Node]:
    """Returns the nodes whose values enter these."""
    needed = set(roots)
    for node in reversed(graph.walk(roots)):
        if node in needed:
            needed.update(operands(node))
    return needed


def _reads_output(node: Node) -> bool:
    return any(x.op is ops.output for x in _sources([node]))


def _is_bare(node: Node) -> bool:
    """Returns whether the node is an output, or only moves an output's elements."""
    return node.op is ops.output or (node.op in ops.MOVES and _is_bare(node.args[0]))
