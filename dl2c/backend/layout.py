"""Lays out nested calls and lists, on one line where they fit."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from dl2c.backend import names

WIDTH = 100
INDENT = "    "


@dataclass(frozen=True)
class Group:
    """Parts between brackets, which `render` puts on one line if they fit."""

    opening: str
    parts: Sequence["Code"]
    closing: str
    filled: bool = False  # as many parts on a line as fit

    def __bool__(self) -> bool:
        return bool(self.parts)

    @cached_property
    def flat(self) -> str:
        parts = (part.flat if isinstance(part, Group) else part for part in self.parts)
        return self.opening + ", ".join(parts) + self.closing


Code: TypeAlias = str | Group


def prefixed(prefix: str, code: Code) -> Code:
    if isinstance(code, str):
        return prefix + code
    return Group(prefix + code.opening, code.parts, code.closing, code.filled)


def call(function: str, *arguments: Code, **keywords: Code | None) -> Group:
    """Returns the code of a call. A keyword whose code is None is left out."""
    named = [prefixed(f"{name}=", code) for name, code in keywords.items() if code is not None]
    return Group(f"{function}(", [*arguments, *named], ")")


def items(value: Any, raw: bool = False) -> Code:
    """Writes a Python value as code. With `raw`, a list's items are code already."""
    if isinstance(value, list | tuple):
        parts = list(value) if raw else [items(item) for item in value]
        brackets = "()" if isinstance(value, tuple) and len(value) > 1 else "[]"
        numbers = all(isinstance(item, int | float) for item in value)
        return Group(brackets[0], parts, brackets[1], filled=numbers)
    return names.string(value) if isinstance(value, str) else names.literal(value)


def render(code: Code, depth: int = 0) -> str:
    margin = INDENT * depth
    if isinstance(code, str):
        return margin + code
    if len(margin + code.flat) < WIDTH:
        return margin + code.flat
    if code.filled:
        inner = margin + INDENT
        text = ", ".join(map(str, code.parts)) + ","
        lines = textwrap.wrap(
            text, WIDTH, initial_indent=inner, subsequent_indent=inner, break_on_hyphens=False
        )
    else:
        lines = [render(part, depth + 1) + "," for part in code.parts]
    return "\n".join([margin + code.opening, *lines, margin + code.closing])


def definition(name: str, parameters: list[str], body: list[str], result: str = "") -> str:
    """Returns the text of a `def`, with `result` as its return annotation."""
    head = Group(f"def {name}(", parameters, f") -> {result}:" if result else "):")
    return "\n".join([render(head), *(INDENT + line for line in body)])
