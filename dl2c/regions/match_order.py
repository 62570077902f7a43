"""Orderings of a variable's own elements: `z[:-1] < z[1:]`, `z[1] - z[0] >= 0` and the like."""

from dataclasses import replace
from functools import reduce

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.ir.types import BOOL
from dl2c.regions.comparisons import Match, flat, has_limit, limited, places_of, spread, under_all


def match(variable: SearchedVariable, assumption: Node) -> Match | None:
    atom, shape, guards = under_all(assumption)
    if atom.op is ops.known:  # an index past the end, which a guard must then exclude
        atom, guards = atom.args[0], [*guards, atom.args[1]]
    if atom.op is not ops.compare or "<" not in atom["relation"] or has_limit(variable, "ball"):
        return None
    low, high, gap = _sides(*atom.args)
    before, after = places_of(low, variable), places_of(high, variable)
    if not (before and after) or gap < 0 or any(guard.batched for guard in guards):
        return None
    strict = ops.constant(atom["relation"] == "<" or gap > 0, BOOL)
    admitted = reduce(ops.both, [spread(x, shape) for x in guards], ops.constant(True, BOOL))
    edges = {"before": before, "after": after, "strict": strict, "admitted": admitted}
    edges = {name: flat(node, shape) for name, node in edges.items()}
    for old in (limit for limit in variable.limits if limit.kind == "order"):
        edges = {name: ops.concat(old[name], new, axis=0) for name, new in edges.items()}
        variable = replace(variable, limits=tuple(x for x in variable.limits if x is not old))
    return Match(limited(variable, "order", None, **edges), is_exact=not gap)


def _sides(low: Node, high: Node) -> tuple[Node, Node, float]:
    """Reads `low <= high` as `a + gap <= b`. Returns a, b and the least element of the gap."""

    def least(node: Node, sign: int) -> float | None:
        value = ops.value_of(node)
        return float((sign * value).min()) if value is not None and value.size else None

    if high.op is ops.sub and (gap := least(low, 1)) is not None:
        return high.args[1], high.args[0], gap
    if low.op is ops.sub and (gap := least(high, -1)) is not None:
        return low.args[0], low.args[1], gap
    if low.op is ops.add and (gap := least(low.args[1], 1)) is not None:
        return low.args[0], high, gap
    if high.op is ops.sub and (gap := least(high.args[1], 1)) is not None:
        return low, high.args[0], gap
    return low, high, 0
