"""Boxes: `z in [0, 1]`, `normInf(z - x) <= eps`, `z[mask] = x[mask]` and the like."""

from dataclasses import replace
from functools import reduce

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.rule import SearchedVariable
from dl2c.ir.sizes import Shape
from dl2c.regions import bounds
from dl2c.regions.comparisons import comparisons_of, moving_with


def restricted(
    variable: SearchedVariable, assumption: Node, outer: Shape = ()
) -> SearchedVariable | None:
    """Returns the variable with `assumption` added to its box, if a box can express all of it.

    `outer` lists the axes of quantifiers around the assumption.
    """
    moving = moving_with(variable, assumption)
    comparisons = comparisons_of(assumption, moving, outer)
    if not comparisons:
        return None
    for comparison in comparisons:
        box = bounds.solve(comparison.term, comparison.interval(), moving)
        if box is None:
            return None
        lows = [low for low in (variable.lower, box.low) if low]
        highs = [high for high in (variable.upper, box.high) if high]
        variable = replace(
            variable,
            lower=reduce(ops.maximum, lows) if lows else None,
            upper=reduce(ops.minimum, highs) if highs else None,
        )
    return variable
