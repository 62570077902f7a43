"""Compiles a rule's own loss with each atom replaced by a bound on its worst case."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import dl2c_runtime as rt
from dl2c import compiler
from dl2c.backend.module_text import kernels_for
from dl2c.diagnostics import Source
from dl2c.frontend.vnnlib import is_vnnlib
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import ConstraintRule, Part, SearchedVariable
from dl2c.ir.types import BOOL, INT, REAL, TRUTH, DType, Type
from dl2c.logics import BOOLEAN
from dl2c.lowering.degrees import lower_nested
from dl2c.passes.desugar import desugar
from dl2c.passes.lower_logic import lower_logic
from dl2c.plan_builder import PlanBuilder
from dl2c.proving.claims import Claim, OuterRegion
from dl2c.proving.gates import Gap
from dl2c.proving.outward import ROOM, outward

# Twice the room that the prover leaves in float32, since nothing bounds how these ends round.
_ENDS_ROOM = 8 * 2.0**-24
_MOST_PAIRED = 24  # classes, up to which every pair is bounded, whatever the label
# A box whose ends need only these operations is computed as it stands.
_DIRECTED = {
    *(ops.input_, ops.param, ops.const, ops.rounded, ops.neg, ops.maximum, ops.minimum, ops.where),
    *(ops.add_down, ops.mul_down, ops.div_down, *ops.REARRANGEMENTS),
}


class WorstCase:
    """The plans that certified training runs, in the order `ends`, `traced` and `loss`.

    `ends` computes the regions that are plain boxes. Bounds on `traced` give the other regions, and
    an upper bound on each of the `gaps`. From those, `loss` computes the loss and flags the samples
    that are proved.
    """

    def __init__(self, source: Source, name: str, options: Mapping[str, Any]) -> None:
        settings = replace(compiler.Settings(**options), only=name)
        spec = compiler.optimise(source, settings, until="expand-linf")
        if compiler.logic_of(spec.rules[0], settings).counts:  # a bound has no probability
            settings = replace(settings, logic="s_product", overrides=True)
            spec = compiler.optimise(source, settings, until="expand-linf")
        rule = spec.rules[0].transform(graph.merged)
        assert isinstance(rule, ConstraintRule)
        variables = [x for search in rule.searches for x in search.variables]

        worst, true = _Rewriter(rule.roots), ops.holds(ops.constant(True, BOOL))
        body = worst.formula(rule.body, False)
        parts = [Part(x.texts, worst.formula(x.holds, False), true) for x in rule.parts]
        bound = replace(rule, body=body, parts=tuple(parts), searches=())
        if any(map(_is_source, graph.walk(bound.roots))):
            raise refusal(name, "a model or a searched variable selects the parts of its formula")
        bound = lower_logic(bound, compiler.logic_of(rule, settings)).transform(graph.merged)
        kernels = kernels_for(settings.backend)
        self.loss, self.verdicts = _LossBuilder(spec, bound, kernels).plans(bound)

        # The ends of VNN-LIB were rounded inward, which only the prover's own regions undo.
        self.boxes = [x for x in variables if _is_plain_box(x) and not is_vnnlib(spec.source)]
        ends = {key: node for x in self.boxes for key, node in _ends(x).items()}
        self.ends = PlanBuilder(spec, rule, kernels).plan("ends", ends, "chain") if ends else None
        claim = Claim(spec, rule, rule.body, [x for x in variables if x not in self.boxes])
        self.regions: Sequence[OuterRegion] = claim.regions
        self.gaps = {node["key"]: gap for gap, node in worst.gaps.items()}
        nodes = outward([x.variable.domain[part] for x in self.regions for part in x.parts])
        nodes += [x for gap in self.gaps.values() for x in sides_of(gap)]
        self.traced = claim.results("bound", _with_room(nodes))


def refusal(name: str, reason: object) -> ValueError:
    return ValueError(f"{name} cannot be trained with `certify`, since {reason}")


def sides_of(gap: Gap) -> Sequence[Node]:
    """Returns the two sides of a gap's comparison, or its one bool tensor."""
    return gap.atom.args if gap.atom.op is ops.compare else [gap.atom]


class _LossBuilder(PlanBuilder):
    def plans(self, rule: ConstraintRule) -> tuple[rt.Plan, rt.Plan | None]:
        loss, verdicts = self._planner.loss(rule), self._planner.verdicts(rule)
        return self._built(self._plan(loss)), (
            self._built(self._plan(verdicts)) if verdicts else None
        )


def _is_source(node: Node) -> bool:
    return node.op in (ops.variable, ops.call, ops.weight)


class _Rewriter:
    """Replaces the atoms that a model or a variable enters with bounds on them.

    Each method returns a formula that is at most as true as the original is at any point of the
    region. With `is_best` it is at least as true, which is what a negated part needs.
    """

    def __init__(self, roots: Sequence[Node]) -> None:
        self._bounded = graph.dependents(roots, _is_source)
        self.gaps: dict[Gap, Node] = {}  # with the local that holds each one's upper bound
        self.formula, self._pairs = cache(self._formula), cache(self._all_pairs)
        self._atom = cache(lambda a, b: ops.compare(a, b, relation="<="))

    def _formula(self, node: Node, is_best: bool) -> Node:
        if node not in self._bounded:
            return node
        if node.op is ops.compare:
            return self._comparison(node, is_best)
        if node.op is ops.is_class:
            return self._class(node, is_best)
        if node.op is ops.likely:
            return ops.likely(self._end(node.args[0], is_best))
        if node.op is ops.shortlisted:
            return self.formula(node.args[1], is_best)
        if node.op is ops.known:
            own, flag = self.formula(node.args[0], is_best), node.args[1]
            if flag not in self._bounded:
                return ops.known(own, flag)
            # Bounds that are too wide to tell are no reason for a loss of NaN.
            is_sure = self._flag(flag, False)
            if is_best:
                return ops.or_(own, ops.holds(ops.invert(is_sure)))
            return ops.and_(own, ops.holds(is_sure))
        # The operand that works against the formula: an antecedent, or the guard of `forall`.
        opposed = {ops.not_: 0, ops.implies: 0, ops.all_: 1}.get(node.op)
        rewrite: dict[DType, Callable[[Node, bool], Node]] = {TRUTH: self.formula, BOOL: self._flag}
        return node.with_args(
            [
                rewrite[x.dtype](x, is_best != (place == opposed)) if x.dtype in rewrite else x
                for place, x in enumerate(node.args)
            ]
        )

    def _flag(self, node: Node, is_best: bool) -> Node:
        if node not in self._bounded:
            return node
        if node.op is ops.both:
            return ops.both(*(self._flag(x, is_best) for x in node.args))
        is_sure = ops.le(self._local(Gap(node, is_best)), 0)
        return ops.invert(is_sure) if is_best else is_sure

    def _comparison(self, node: Node, is_best: bool) -> Node:
        (a, b), relation = node.args, node["relation"]
        if "<" in relation:
            gap = ops.neg(self._upper(b, a)) if is_best else self._upper(a, b)
        elif (relation == "=") != is_best:  # the largest distance, and otherwise the least
            gap = ops.maximum(self._upper(a, b), self._upper(b, a))
        else:
            gap = ops.relu(ops.neg(ops.minimum(self._upper(a, b), self._upper(b, a))))
        return ops.compare(ops.to_rank(gap, node.rank), 0, relation=relation)

    def _class(self, node: Node, is_best: bool) -> Node:
        scores, label = node.args
        if label in self._bounded and (is_best or node["kind"] != "logits"):
            return self._spelled_out(desugar([node], BOOLEAN)[0], is_best)
        if node["kind"] == "logits":
            picked = ops.pick(scores, label)
            own = ops.constant(0, REAL)
            rest = ops.neg(self._upper(picked, scores)) if is_best else self._upper(scores, picked)
        else:
            own, rest = self._end(scores, is_best), self._end(scores, not is_best)
        if label in self._bounded:  # any other label that it may be has a gap of at least 0
            least = ops.cast(ops.round_(ops.finite(self._end(label, False))), dtype=INT)
            label = ops.minimum(ops.at_least(least, 0), ops.size(size=scores.shape[-1] - 1))
        is_label = ops.eq(ops.iota(size=scores.shape[-1]), label)
        worst = ops.to_rank(ops.where(is_label, own, rest), scores.rank)
        return ops.is_class(worst, label, kind=node["kind"])

    def _spelled_out(self, formula: Node, is_best: bool) -> Node:
        self._bounded |= graph.dependents([formula], _is_source)
        return self.formula(formula, is_best)

    def _end(self, node: Node, is_upper: bool) -> Node:
        """Returns an upper or a lower bound on a term."""
        if node not in self._bounded:
            return node
        zero = ops.constant(0, node.dtype)
        return self._upper(node, zero) if is_upper else ops.neg(self._upper(zero, node))

    def _upper(self, a: Node, b: Node) -> Node:
        """Returns an upper bound on `a - b`."""
        for scores, picked, axis in ((a, b, -2), (b, a, -1)):
            if self._is_paired(scores, picked):
                table = self._pairs(scores)
                own = ops.take(table, picked.args[1], axis=table.rank + axis)
                return ops.reshape(own, shape=scores.shape)
        return self._local(Gap(self._atom(a, b), False))

    def _is_paired(self, scores: Node, picked: Node) -> bool:
        """Returns whether `scores` are few, and `picked` is the one that a fixed label picks."""
        if picked.op is not ops.take or picked.args[0] is not scores:
            return False
        label, count = picked.args[1], scores.shape[-1]
        is_label = picked["axis"] == scores.rank - 1 and label.shape == (1,)
        is_few = sizes.is_static(count) and count <= _MOST_PAIRED
        return is_label and is_few and not graph.dependents([label], _is_source)

    def _all_pairs(self, scores: Node) -> Node:
        """Returns a table whose row k bounds each score minus score k.

        It does not depend on the label, so all samples share the weights that compute it.
        """
        *lead, last = range(scores.rank)
        a, b = (ops.view(scores, axes=(*lead, *x)) for x in ((None, last), (last, None)))
        return self._local(Gap(self._atom(a, b), False))

    def _local(self, gap: Gap) -> Node:
        if gap not in self.gaps:
            type = Type(REAL, gap.atom.shape, True)
            self.gaps[gap] = ops.local(key=f"%gap{len(self.gaps)}", type=type)
        return self.gaps[gap]


def _is_plain_box(variable: SearchedVariable) -> bool:
    if variable.limits or not (variable.lower and variable.upper):
        return False
    nodes = graph.walk([variable.lower, variable.upper])
    return not any(_is_source(x) or (x.dtype.is_float and x.op not in _DIRECTED) for x in nodes)


def _ends(variable: SearchedVariable) -> dict[str, Node]:
    assert variable.lower and variable.upper
    key, shape = variable.node["key"], variable.node.shape
    ends = graph.merged(
        lower_nested(_with_room(outward([variable.lower, variable.upper])), BOOLEAN)
    )
    lower, upper = (ops.broadcast_to(x, shape, batched=True) for x in ends)
    is_empty = ops.lt(upper, lower)
    return {
        f"{key}.lower": lower,
        f"{key}.upper": upper,
        variable.inhabited_key: ops.invert(ops.some(is_empty, axes=tuple(range(len(shape))))),
    }


def _with_room(nodes: Sequence[Node]) -> list[Node]:
    room = ops.constant(_ENDS_ROOM, REAL)
    return graph.rewrite(nodes, lambda x: room if x.op is ops.local and x["key"] == ROOM else None)
