"""Reads from a constraint's spec what its generated code no longer shows."""

from typing import Any

from dl2c import compiler
from dl2c.diagnostics import Source
from dl2c.ir import graph, ops
from dl2c.ir.rule import ConstraintRule
from dl2c_runtime import Constraint


def spec_of(constraint: Constraint) -> str:
    """Returns the text of the spec that the constraint was compiled from."""
    recipe: Any = constraint.origin()
    return recipe.args[0]


def rule_of(constraint: Constraint) -> ConstraintRule:
    """Returns the constraint's IR before any pass."""
    recipe: Any = constraint.origin()
    settings = compiler.Settings(**recipe.keywords | {"only": constraint.name})
    (rule,) = compiler.optimise(Source(spec_of(constraint)), settings, "frontend").rules
    assert isinstance(rule, ConstraintRule)
    return rule


def unsearched_rules(constraint: Constraint) -> frozenset[str]:
    """Returns the text of each comma-separated rule that has no searched variable."""
    if len(constraint.rules) == 1 or not constraint.variables:
        return frozenset(() if constraint.variables else constraint.rules)
    parts = rule_of(constraint).parts
    searched = [x for x in parts if any(own.op is ops.variable for own in graph.walk([x.holds]))]
    every, others = ({text for x in own for text in x.texts} for own in (parts, searched))
    return frozenset(every - others)
