"""Elements that each pick a value or an interval: `z in {0, 1}`, `z[2] = 0 or z[2] = 1`."""

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.regions.alternatives import table_of
from dl2c.regions.comparisons import Match, limited, moving_with, places_of, under_all

_ELEMENTWISE = (ops.neg, ops.add, ops.sub, ops.mul, ops.div, ops.abs_)


def match(variable: SearchedVariable, assumption: Node) -> Match | None:
    formula, outer, guards = under_all(assumption)
    table = None if guards else table_of(variable, formula, outer)
    if not table:
        return None
    # The elements are independent only if each alternative is about the same one of them.
    sources = [_source(comparison.term, variable) for comparison in table.comparisons]
    if not all(places_of(x, variable) and graph.equal(x, sources[0]) for x in sources):
        return None
    shape = ops.to_rank(sources[0], len(table.comparisons[0].shape)).shape
    if shape[: len(outer)] != outer or sizes.count(shape[len(outer) :]) != 1:
        return None
    return Match(
        limited(variable, "levels", lowers=table.lowers, uppers=table.uppers), table.is_exact
    )


def _source(term: Node, variable: SearchedVariable) -> Node:
    moving = moving_with(variable, term)
    while term.op in _ELEMENTWISE:
        term = next(arg for arg in term.args if arg in moving)
    return term
