"""Reads from a constraint's spec what its generated code no longer shows."""

from typing import Any

from dl2c import compiler
from dl2c.diagnostics import Source
from dl2c.ir import graph, ops
from dl2c.ir.rule import ConstraintRule
from dl2c_runtime import Constraint


def spec_of(constraint: Constraint) -> str:
    recipe: Any = constraint.origin()
    return recipe.args[0]


def rule_of(constraint: Constraint) -> ConstraintRule:
    """Returns its IR before any pass."""
    recipe: Any = constraint.origin()
    settings = compiler.Settings(**recipe.keywords | {"only": constraint.name})
    (rule,) = compiler.optimise(Source(spec_of(constraint)), settings, "frontend").rules
    assert isinstance(rule, ConstraintRule)
    return rule


def searched_rules(constraint: Constraint) -> frozenset[str]:
    """Returns the text of each comma-separated rule that has a searched variable."""
    if len(constraint.rules) == 1 or not constraint.variables:
        return frozenset(constraint.rules if constraint.variables else ())
    return frozenset(
        text
        for part in rule_of(constraint).parts
        for text in part.texts
        if any(node.op is ops.variable for node in graph.walk([part.holds]))
    )
