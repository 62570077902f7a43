"""Splits a rule into claims, and compiles what their proofs run.

A *claim* is a group of the rule's conjuncts that shares no searched variable with the others, so it
can be proved by itself. An *atom* is a comparison or a bool tensor in a claim's formula.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dl2c_runtime as rt
from dl2c import compiler
from dl2c.diagnostics import Source
from dl2c.frontend.vnnlib import is_vnnlib
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.rule import CheckedRule, SearchedVariable, Spec
from dl2c.ir.types import BOOL
from dl2c.logics import BOOLEAN
from dl2c.lowering.degrees import lower_nested, verdict
from dl2c.plan_builder import PlanBuilder
from dl2c.proving.outward import is_strict, only_shifts, outward


@dataclass(frozen=True)
class Results:
    """A plan, and the keys under which it leaves what it computes."""

    plan: rt.Plan
    keys: Sequence[str]
    reads: Sequence[str]  # the keys of its inputs that differ between samples or points


@dataclass(frozen=True)
class OuterRegion:
    """A plan for outer bounds on where a variable may lie, with facts about how they round.

    `parts` has the name of each result, as `SearchedVariable.domain` spells it.
    """

    variable: SearchedVariable
    parts: Sequence[str]
    results: Results
    # For the lower and the upper end: whether the region also holds reals beyond its last float.
    strict_ends: Sequence[bool]
    has_strict_tables: bool  # the same for the ends of its levels and unions
    only_shifts: bool  # whether the ends only add up exact values, as `x + eps` does
    # Whether the ends were rounded from decimals. An element that is left with one float then
    # stands for other reals too.
    is_decimal: bool


class _Builder(PlanBuilder):
    def results(self, name: str, nodes: Sequence[Node]) -> Results:
        roots = graph.rewrite(graph.merged(lower_nested(list(nodes), BOOLEAN)), _as_nan_test)
        keys = [f"#{name}{place}" for place in range(len(roots))]
        given = (x for x in graph.walk(roots) if x.op in ops.BINDINGS and x.batched)
        reads = list(dict.fromkeys(x["key"] for x in given))
        return Results(self.plan(name, dict(zip(keys, roots, strict=True))), keys, reads)

    def _is_normalised(self, output: Node) -> bool:
        return False  # the rule's own call checks that


def _as_nan_test(node: Node) -> Node | None:
    """Rewrites `a < b or b <= a` as "neither is NaN", which bounds can show even near a tie."""
    if node.op is not ops.either or {x.op for x in node.args} != {ops.lt, ops.le}:
        return None
    first, second = (x.args for x in node.args)
    return ops.both(*(ops.eq(x, x) for x in first)) if first == second[::-1] else None


class Claim:
    """One or more conjuncts of a rule. No other claim has any of its variables."""

    def __init__(
        self, spec: Spec, rule: CheckedRule, formula: Node, variables: Sequence[SearchedVariable]
    ):
        self._spec, self._rule = spec, rule
        self.formula, self.variables = formula, variables

    @cached_property
    def atoms(self) -> list[Node]:
        """Its comparisons, and the bool tensors that it reads."""
        return _atoms_of(self.formula)

    @cached_property
    def sides(self) -> Results:
        """The two sides of each comparison, and each bool tensor, in the order of `atoms`."""
        parts = [x.args if x.op is ops.compare else [x] for x in self.atoms]
        return self.results("side", [x for part in parts for x in part])

    @cached_property
    def verdict(self) -> Results:
        """The plan that says, for each sample, whether the claim holds at one point."""
        return self.results("holds", [ops.broadcast_to(verdict(self.formula), (), batched=True)])

    @cached_property
    def regions(self) -> list[OuterRegion]:
        found = []
        for variable in self.variables:
            parts = {name: node for name, node in variable.domain.items() if name != "start"}
            limits = [x for limit in variable.limits for x in limit.parts]
            # VNN-LIB's decimals were rounded inward when they were read.
            *strict, has_strict_tables = (
                is_vnnlib(self._spec.source) or is_strict(filter(None, ends))
                for ends in ([variable.lower], [variable.upper], limits)
            )
            results = self.results("end", outward(list(parts.values())))
            flags = (
                has_strict_tables,
                only_shifts(list(parts.values())),
                is_vnnlib(self._spec.source),
            )
            found.append(OuterRegion(variable, list(parts), results, strict, *flags))
        return found

    def results(self, name: str, nodes: Sequence[Node]) -> Results:
        """Compiles a plan that computes these nodes, under keys that start with `name`."""
        return _Builder(self._spec, self._rule).results(name, nodes)


def claims_of(source: Source, name: str, options: Mapping[str, Any]) -> list[Claim]:
    """Compiles the named rule, and groups its conjuncts by the searches that they read."""
    settings = replace(compiler.Settings(**options), logic=None, overrides=True, only=name)
    spec = compiler.optimise(source, settings, until="expand-linf")
    rule = spec.rules[0].transform(graph.merged)
    assert isinstance(rule, CheckedRule)
    searches = {
        key: place
        for place, search in enumerate(rule.searches)
        for variable in search.variables
        for key in (variable.node["key"], variable.inhabited_key)
    }
    groups: list[tuple[set[int], list[Node]]] = []
    for conjunct in graph.walk([rule.body], lambda node: node.op is not ops.and_):
        if conjunct.op is ops.and_:
            continue
        keys = (x["key"] for x in graph.walk([conjunct]) if x.op in (ops.variable, ops.local))
        own, parts = {searches[key] for key in keys if key in searches}, [conjunct]
        for group in [x for x in groups if x[0] & own or x[0] == own]:
            groups.remove(group)
            own, parts = own | group[0], group[1] + parts
        groups.append((own, parts))
    return [
        Claim(
            spec,
            rule,
            ops.and_(*parts),
            [x for i in sorted(own) for x in rule.searches[i].variables],
        )
        for own, parts in groups
    ]


def _atoms_of(formula: Node) -> list[Node]:
    found: dict[Node, None] = {}
    pending, seen = [formula], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if parts := connected(node):
            pending += reversed(parts)
        else:
            found[node] = None
    return list(found)


def connected(node: Node) -> Sequence[Node]:
    """Returns the formulas and bool tensors that a connective joins, and nothing for an atom."""
    if node.dtype is BOOL:
        if node.op is ops.crisp:
            return node.args
        is_check = node.op is ops.invert and node.args[0].op is ops.crisp
        return node.args if is_check or node.op is ops.both else ()
    if node.op is ops.shortlisted:
        return node.args[1:]
    return () if node.op is ops.compare else node.args
