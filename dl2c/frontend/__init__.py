"""From spec text to typed SSA."""

from dl2c.frontend.lower import lower_spec
from dl2c.frontend.parser import parse_logic

__all__ = ["lower_spec", "parse_logic"]
