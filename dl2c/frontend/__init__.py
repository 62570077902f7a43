"""Turns the text of a spec into typed SSA."""

from dl2c.frontend.bound_names import Bindings
from dl2c.frontend.lower import lower_spec
from dl2c.frontend.parser import parse, parse_logic
from dl2c.frontend.queries import Outline, outline
from dl2c.frontend.readings import EDITION, Reader

__all__ = [
    "EDITION",
    "Bindings",
    "Outline",
    "Reader",
    "lower_spec",
    "outline",
    "parse",
    "parse_logic",
]
