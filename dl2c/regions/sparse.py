"""Changes to a few elements: `sum(z != x) <= k`."""

from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import Variable
from dl2c.ir.types import REAL
from dl2c.regions.comparisons import Match, flat, has_limit, limited, moving_with, without_views


def match(variable: Variable, assumption: Node) -> Match | None:
    if assumption.op is not ops.compare or "<" not in assumption["relation"]:
        return None
    (count, most), moving = assumption.args, moving_with(variable, assumption)
    total = _without_casts(count)
    if total.op is not ops.sum_ or total.rank or most in moving:
        return None
    changed, shape = _without_casts(total.args[0]), variable.node.shape
    if (
        changed.op is not ops.ne
        or changed.shape != shape
        or not sizes.at_most(1, sizes.count(shape))
    ):
        return None
    own, centre = sorted(changed.args, key=lambda side: side not in moving)
    if (
        own is not variable.node
        or centre in moving
        or has_limit(variable, "ball", "order", "sparse")
    ):
        return None
    most = ops.cast(most, dtype=REAL)
    most = ops.sub(most, 1e-3) if assumption["relation"] == "<" else most
    return Match(limited(variable, "sparse", centre=flat(centre, shape), most=most))


def _without_casts(term: Node) -> Node:
    while (term := without_views(term)).op is ops.cast:
        term = term.args[0]
    return term
