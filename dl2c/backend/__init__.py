"""Turns lowered rules into the text of a Python module."""

from dl2c.backend.module_text import BACKENDS, RESERVED_NAMES, write_module

__all__ = ["BACKENDS", "RESERVED_NAMES", "write_module"]
