"""From spec text to typed SSA."""

from dl2c.frontend.lower import lower_spec
from dl2c.frontend.outside import Bindings
from dl2c.frontend.parser import parse, parse_logic
from dl2c.frontend.queries import Outline, outline

__all__ = ["Bindings", "Outline", "lower_spec", "outline", "parse", "parse_logic"]
