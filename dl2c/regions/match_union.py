"""Unions of boxes: `z in [0, 1] or z in [2, 3]`, `exists row in TABLE: z = row`."""

from dl2c.ir import sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.regions.alternatives import table_of
from dl2c.regions.comparisons import Match, limited, under_all


def match(variable: SearchedVariable, assumption: Node) -> Match | None:
    formula, outer, guards = under_all(assumption)
    table = None if guards or sizes.count(outer) != 1 else table_of(variable, formula, outer)
    if not table:
        return None
    return Match(
        limited(variable, "union", lowers=table.lowers, uppers=table.uppers), table.is_exact
    )
