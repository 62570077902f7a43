"""`project`: the nearest outputs that satisfy a convex rule. docs/methods.md has the method."""

from collections.abc import Mapping
from typing import Any

from dl2c.diagnostics import Source
from dl2c.projection.projection_plans import compile_rule
from dl2c.projection.projector import Projection, Projector

__all__ = ["Projection", "build"]


def build(source: Source, name: str, options: Mapping[str, Any]) -> Projector:
    """Returns what `Constraint.project` calls. Raises `SpecError` if the rule is not convex."""
    return Projector(compile_rule(source, name, options))
