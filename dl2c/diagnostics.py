"""Faults and warnings about a spec, and how they are shown."""

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

_SHOWN_COLUMNS = 100


class Span(NamedTuple):
    """A stretch of source text. Lines and columns count from 1."""

    line: int
    column: int
    length: int = 1


class Imported(NamedTuple):
    """A file whose text has been joined to that of a spec."""

    name: str
    offset: int  # the number of lines before it


@dataclass(frozen=True)
class Source:
    """The text of a spec, with the names of the files that it came from."""

    text: str
    name: str = "<spec>"
    imported: tuple[Imported, ...] = ()

    @property
    def paths(self) -> list[Path]:
        """The files that it was read from."""
        return [Path(name) for name in (self.name, *(file.name for file in self.imported))]

    def place(self, line: int) -> tuple[str, int]:
        """Returns the file that a line of the text came from, and its number there."""
        files = (file for file in reversed(self.imported) if file.offset < line)
        name, offset = next(files, (self.name, 0))
        return name, line - offset

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")


@dataclass(frozen=True)
class Diagnostic:
    """An error or a warning about one place in a spec."""

    message: str
    span: Span | None
    hint: str | None = None
    severity: Literal["error", "warning"] = "error"

    def render(self, source: Source) -> str:
        """Returns the message as a user sees it, with the source line, a caret and the hint."""
        line, column, length = self.span or Span(1, 1)
        text = source.lines[line - 1]
        first = max(0, column - 1 - _SHOWN_COLUMNS // 2) if len(text) > _SHOWN_COLUMNS else 0
        shown = printable(text[first : first + _SHOWN_COLUMNS])
        start = column - 1 - first
        caret = " " * _width(shown[:start]) + "^" * max(1, _width(shown[start : start + length]))
        name, line = source.place(line)
        parts = [f"{printable(name)}:{line}:{column}: {self.severity}: {printable(self.message)}"]
        parts += [f"    {shown}", f"    {caret}"]
        if self.hint:
            parts.append(f"    hint: {printable(self.hint)}")
        return "\n".join(parts)


class Fault(Exception):
    """One fault, raised inside the compiler. Without a span, it takes that of the current term."""

    def __init__(self, message: str, hint: str | None = None, span: Span | None = None) -> None:
        super().__init__(message)
        self.message, self.hint, self.span = message, hint, span

    @property
    def diagnostic(self) -> Diagnostic:
        return Diagnostic(self.message, self.span, self.hint)


class SpecError(Exception):
    """A spec cannot be compiled. `diagnostics` lists every fault found."""

    def __init__(self, source: Source, diagnostics: Iterable[Diagnostic]) -> None:
        self.source = source
        self.diagnostics = sorted(dict.fromkeys(diagnostics), key=lambda d: d.span or (0, 0, 0))
        super().__init__(source, self.diagnostics)

    def __str__(self) -> str:
        return "\n".join(diagnostic.render(self.source) for diagnostic in self.diagnostics)


class SpecWarning(UserWarning):
    """A spec compiles, but part of it cannot do what it seems to."""


def nearest(name: str, *known: Iterable[str]) -> str | None:
    """Returns a hint with the known name most like `name`, if any is close.

    Earlier groups win ties.
    """
    candidates = [other for group in known for other in sorted(group)]

    def likeness(other: str) -> float:
        return difflib.SequenceMatcher(None, name[:80].lower(), other[:80].lower()).ratio()

    best = max(candidates, key=likeness, default="")
    return f"did you mean `{best}`?" if likeness(best) >= 0.6 else None


def printable(text: str) -> str:
    """Returns `text` on one line, with a space for each character that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text)


def _width(text: str) -> int:
    """Returns the number of terminal columns that the text takes."""
    return sum(
        1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c)
    )
