"""Warns about rules that compile but cannot do what they seem to."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dl2c.diagnostics import Diagnostic
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.rule import AugmentRule, CheckedRule, ConstraintRule, QueryRule, Rule, SearchedVariable
from dl2c.ir.types import BOOL, REAL, TRUTH
from dl2c.logics import Logic
from dl2c.lowering.lower_labels import labelled

_ANYTHING = (-math.inf, math.inf)
_RANGES = {
    **dict.fromkeys((ops.softmax, ops.sigmoid), (0.0, 1.0)),
    **dict.fromkeys((ops.log_softmax, ops.log_sigmoid), (-math.inf, 0.0)),
    **dict.fromkeys((ops.abs_, ops.relu, ops.exp, ops.sqrt), (0.0, math.inf)),
    **dict.fromkeys((ops.norm1, ops.norm2, ops.norm_inf), (0.0, math.inf)),
    **dict.fromkeys((ops.tanh, ops.sin, ops.cos), (-1.0, 1.0)),
}


def lint(rule: Rule, logic: Logic) -> Iterator[Diagnostic]:
    """Yields the warnings about a rule whose domains the passes have extracted."""

    def warning(message: str, hint: str, node: Node | None = None) -> Diagnostic:
        return Diagnostic(message, (node and node.span) or rule.span, hint, "warning")

    for search in rule.searches if isinstance(rule, CheckedRule) else ():
        for variable in filter(_is_empty, search.variables):
            yield warning(
                f"no point meets the bounds on `{variable.name}`, so none will ever be found",
                "a lower bound is above an upper one, or a radius is negative",
                variable.node,
            )
    if isinstance(rule, QueryRule):
        return
    verdicts = _verdicts(rule.body)
    verdict = verdicts[rule.body]
    if verdict is not None:
        outcome = "violated" if verdict else "satisfied"
        hint = "look for a condition that contradicts itself, or a bound that a term cannot cross"
        yield warning(f"`{rule.name}` can never be {outcome}", hint)
    elif not isinstance(rule, AugmentRule):
        hint = (
            "none flows through integers, rounding, `argmax` or `detach`, or from data to a model; "
            "compare real outputs, or write `class(v) = c` or `count(...)`; "
            "arithmetic on classes has one under `using semantic`"
        )
        sloped = _sloped(rule.body)
        if logic.counts and isinstance(rule, ConstraintRule):
            sloped = labelled(rule.body, rule.kinds)
            hint = (
                "under `semantic`, only `class` and probabilities used as formulas have one; "
                "put comparisons of real terms in a constraint with another logic"
            )
        if rule.body not in sloped:
            yield warning(f"`{rule.name}` gives no gradient", hint)
            return
        for conjunct in _conjuncts(rule.body):
            if conjunct not in sloped and verdicts[conjunct] is None:
                yield warning(f"this part of `{rule.name}` gives no gradient", hint, conjunct)


def _conjuncts(formula: Node) -> list[Node]:
    """Returns the parts that must each hold."""
    found, pending, seen = [], [formula], set()
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if node.op in (ops.and_, ops.all_, ops.known):
                pending += [arg for arg in reversed(node.args) if arg.dtype is TRUTH]
            else:
                found.append(node)
    return found


def _is_empty(variable: SearchedVariable) -> bool:
    parts = {name: _constant(node) for name, node in variable.domain.items()}
    lower, upper, radius = (parts.get(name) for name in ("lower", "upper", "ball.radius"))
    crossed = lower is not None and upper is not None and bool(np.any(lower > upper))
    return crossed or (radius is not None and bool(radius < 0))


def _constant(root: Node) -> Any:
    """Returns the value of a node that is worked out from constants alone."""
    values: dict[Node, Any] = {}
    for node in graph.walk([root]):
        if node.op is ops.const:
            values[node] = node["value"].array
        elif node.op.numpy and all(arg in values for arg in node.args):
            with np.errstate(all="ignore"):
                values[node] = np.asarray(node.op.numpy(*(values[arg] for arg in node.args)))
    return values.get(root)


def _verdicts(formula: Node) -> dict[Node, bool | None]:
    """Returns the truth that each part plainly has on all inputs without NaN, or else None."""
    verdicts: dict[Node, bool | None] = {}
    for node in graph.walk([formula]):
        parts = [verdicts[arg] for arg in node.args if arg in verdicts]
        if node.op is ops.compare:
            verdicts[node] = _compare(node)
        elif node.op in (ops.and_, ops.or_):
            decisive = node.op is ops.or_
            if decisive in parts or _covers_everything(node, decisive):
                verdicts[node] = decisive
            else:
                verdicts[node] = None if None in parts else not decisive
        elif node.op is ops.implies:
            given, then = parts
            verdicts[node] = True if given is False or then else then if given else None
        elif node.op in (ops.all_, ops.any_):
            vacuous = node.op is ops.all_
            guard = parts[1] if len(parts) > 1 else None
            empty = 0 in node["over"] or guard is False
            certain = parts[0] is vacuous or len(node.args) == 1
            verdicts[node] = vacuous if empty else parts[0] if certain else None
        elif node.op in (ops.known, ops.crisp) or (node.op is ops.holds and parts):
            verdicts[node] = parts[0]
        elif node.op is ops.const and node.dtype is BOOL and node.rank == 0:
            verdicts[node] = bool(node["value"].array)
        elif node.dtype is TRUTH:
            verdicts[node] = None
    return verdicts


def _compare(node: Node) -> bool | None:
    a, b = node.args
    (a_low, a_high), (b_low, b_high) = _range(a), _range(b)
    if a.op is b.op and graph.equal(a, b):
        a_low = a_high = b_low = b_high = 0
    same, apart = a_low == a_high == b_low == b_high, a_high < b_low or b_high < a_low
    always, never = {
        "<": (a_high < b_low, a_low >= b_high),
        "<=": (a_high <= b_low, a_low > b_high),
        "=": (same, apart),
        "!=": (apart, same),
    }[node["relation"]]
    return True if always else False if never else None


def _range(node: Node) -> tuple[float, float]:
    """Returns the least and the greatest value that the term's outermost op can give."""
    while node.op in (*ops.MOVES, ops.max_, ops.min_, ops.cast, ops.like):
        node = node.args[0]
    value = ops.value_of(node)
    if value is not None and value.size:
        return float(value.min()), float(value.max())
    if node.op is ops.iota and isinstance(node["size"], int):
        return 0, node["size"] - 1
    return _RANGES.get(node.op, _ANYTHING)


def _covers_everything(node: Node, is_or: bool) -> bool:
    """Whether constant bounds on one term leave no gap (for `or`), or no overlap (for `and`)."""
    parts = graph.walk([node], lambda part: part.op is not node.op)
    bounds = [part for part in parts if part.op is ops.compare and "<" in part["relation"]][:40]
    for below in bounds:
        for above in bounds:
            high, low = ops.value_of(below.args[1]), ops.value_of(above.args[0])
            if high is None or low is None or not graph.equal(below.args[0], above.args[1]):
                continue
            closed = [part["relation"] == "<=" for part in (below, above)]
            if is_or and np.all(low <= high if any(closed) else low < high):
                return True
            if not is_or and np.all(low > high if all(closed) else low >= high):
                return True
    return False


def _sloped(formula: Node) -> set[Node]:
    """Returns the nodes whose gradient reaches a model.

    In a rule with no model, a gradient that reaches an input or a param counts.
    """
    nodes = graph.walk([formula])
    learned = {node for node in nodes if node.op in (ops.output, ops.pulled, ops.weight)}
    sloped = learned or {node for node in nodes if node.op in ops.BINDINGS and node.dtype is REAL}
    for node in nodes:
        passes = node.dtype is TRUTH or (
            node.dtype is REAL and node.op not in (ops.detach, *ops.STEPWISE)
        )
        if passes and not sloped.isdisjoint(node.args[:1] if node.op is ops.like else node.args):
            sloped.add(node)
    return sloped
