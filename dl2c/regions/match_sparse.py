"""Changes to a few elements: `count(z != x) <= k`, `sum(abs(z - x) > 0) <= k`."""

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.ir.types import REAL
from dl2c.regions.comparisons import (
    Match,
    flat,
    has_limit,
    is_number,
    limited,
    moving_with,
    without_views,
)


def match(variable: SearchedVariable, assumption: Node) -> Match | None:
    atom = assumption.args[0] if assumption.op is ops.known else assumption
    if atom.op is not ops.compare or "<" not in atom["relation"]:
        return None
    (count, most), moving = atom.args, moving_with(variable, atom)
    total = _unwrapped(count)
    if total.op is not ops.sum_ or total.rank or most in moving:
        return None
    changed, shape = _unwrapped(total.args[0]), variable.node.shape
    own, centre = sorted(_differing(changed) or (most, most), key=lambda side: side not in moving)
    if own is not variable.node or centre in moving or changed.shape != shape:
        return None
    if has_limit(variable, "ball", "order", "sparse"):
        return None
    most = ops.cast(most, dtype=REAL)
    most = ops.sub(most, 1e-3) if atom["relation"] == "<" else most
    return Match(limited(variable, "sparse", centre=flat(centre, shape), most=most))


def _unwrapped(term: Node) -> Node:
    """Strips from the term whatever only turns truth values into numbers."""
    while (term := without_views(term)).op in (ops.cast, ops.slopes, ops.crisp):
        term = term.args[0]
    return term


def _differing(test: Node) -> tuple[Node, ...] | None:
    """Returns the terms a and b, if the test is `a != b`, `a - b != 0` or `abs(a - b) > 0`."""
    relation = (
        test["relation"] if test.op is ops.compare else {ops.ne: "!=", ops.lt: "<"}.get(test.op)
    )
    if relation == "<" and is_number(test.args[0], 0) and test.args[1].op is ops.abs_:
        sides = test.args[1].args[0], test.args[0]
    elif relation == "!=":
        sides = test.args[0], test.args[1]
    else:
        return None
    return sides[0].args if sides[0].op is ops.sub and is_number(sides[1], 0) else sides
