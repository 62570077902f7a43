"""Boolean logic, which gives the verdicts.

It reads unknown as false. In negation normal form, a formula is then true exactly where it is true
in Kleene's three-valued logic.
"""

import math

from dl2c.ir import ops
from dl2c.ir.logarithms import by_rows
from dl2c.ir.node import Node
from dl2c.ir.types import REAL
from dl2c.logics.record import Logic, fold, guarded, holds


def _is_class(scores: Node, label: Node, kind: str, negated: bool) -> Node:
    """Tests the label against each row's best score, which avoids comparing all pairs."""

    def best(row: Node) -> Node:
        # A NaN leaves it unknown whether a class wins, but a known rival can still beat it.
        known = ops.where(ops.eq(row, row), row, -math.inf) if negated else row
        return ops.along(ops.max_, known, row.rank - 1)

    def is_tied(row: Node) -> Node:
        at_best = ops.cast(ops.eq(row, best(row)), dtype=REAL)
        return ops.lt(1, ops.along(ops.sum_, at_best, row.rank - 1))

    own, top, tied = ops.pick(scores, label), by_rows(best, scores), by_rows(is_tied, scores)
    if negated:
        return ops.either(ops.lt(own, top), ops.both(ops.eq(own, top), tied))
    return ops.both(ops.eq(own, top), ops.invert(tied))


BOOLEAN = Logic(
    compare=holds,
    flag=lambda flag: flag,
    is_class=_is_class,
    conjunction=fold(ops.both),
    disjunction=fold(ops.either),
    forall=lambda body, guard, axes: ops.every(guarded(body, guard, True), axes=axes),
    exists=lambda body, guard, axes: ops.some(guarded(body, guard, False), axes=axes),
    unknown=False,
)
