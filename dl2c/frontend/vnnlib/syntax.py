"""Reads S-expressions one command at a time, so that a million bounds never stand as one tree."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from dl2c.diagnostics import Diagnostic, Source, Span

_SUFFIXES = (".vnnlib", ".vnnlib.gz")
MAX_CHARACTERS = 100_000_000
MAX_DEPTH = 500
MAX_TOKENS = 8_000_000  # in one command

# A word takes the index or the shape that follows it, as in `X[0, 1]` and `float32 [3]`.
_TOKEN = re.compile(
    r"""[()] | [^\s();"|\[]++ (?:\s*+ \[ [^\[\]()]*+ \])? | (?:;[^\r\n]*+\s*+)++
    | "(?:[^"\\]++|\\.)*+"? | \|[^|]*+\| | \S""",
    re.VERBOSE,
)
_OPENING = re.compile(r"\s*+[(;]")


def is_vnnlib(source: Source) -> bool:
    """Whether the text starts with a bracket or a semicolon, which no dl2 statement does."""
    return bool(_OPENING.match(source.text)) or source.name.lower().endswith(_SUFFIXES)


class Bracketed(list[Any]):
    """The words and forms between two brackets."""

    __slots__ = ("start",)
    start: int


class Misread(Exception):
    """A fault at an offset in the text or, given `item`, at that item of the form there."""

    def __init__(
        self, message: str, start: int, item: int | None = None, hint: str | None = None
    ) -> None:
        super().__init__(message)
        self._message, self._start, self._item, self._hint = message, start, item, hint

    def located(self, text: str) -> Diagnostic:
        token = _TOKEN.match(text, self._start)
        if self._item is not None:
            token = next(islice(_items(text, self._start), self._item, None), token)
        start, end = token.span() if token else (self._start, self._start + 1)
        span = span_at(text, start)._replace(length=end - start)
        return Diagnostic(self._message, span, self._hint)


def span_at(text: str, offset: int) -> Span:
    return Span(text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))


def quoted(item: Any) -> str:
    if isinstance(item, Bracketed):
        return "this list"
    return f"`{item}`" if len(item) <= 40 else f"`{item[:37]}...`"


def commands(text: str) -> Iterator[tuple[Bracketed, int]]:
    """Yields each outermost form, and the offset of its end."""
    if len(text) > MAX_CHARACTERS:
        raise Misread(f"the property is longer than {MAX_CHARACTERS:,} characters", 0)
    unclosed: list[Bracketed] = []
    last = MAX_TOKENS
    for count, match in enumerate(_TOKEN.finditer(text)):
        token = match[0]
        if token == "(":
            form = Bracketed()
            form.start = match.start()
            if len(unclosed) >= MAX_DEPTH:
                raise Misread(f"this is nested more than {MAX_DEPTH} levels deep", form.start)
            unclosed.append(form)
        elif token[0] == ";":
            continue
        elif not unclosed:
            problem = "closes nothing" if token == ")" else "stands outside any command"
            raise Misread(f"{quoted(token)} {problem}", match.start())
        elif count > last:
            raise Misread(f"this command has more than {MAX_TOKENS:,} tokens", unclosed[0].start)
        elif token != ")":
            unclosed[-1].append(token)
        elif len(unclosed) > 1:
            form = unclosed.pop()
            unclosed[-1].append(form)
        else:
            last = count + MAX_TOKENS
            yield unclosed.pop(), match.end()
    if unclosed:
        raise Misread("this bracket is never closed", unclosed[0].start)


def _items(text: str, start: int) -> Iterator[re.Match[str]]:
    """Yields the first token of each item of the form at `start`."""
    depth = 0
    for match in _TOKEN.finditer(text, start + 1):
        if depth == 0 and match[0][0] != ";":
            yield match
        depth += (match[0] == "(") - (match[0] == ")")
