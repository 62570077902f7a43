"""Reads a spec's file, and joins to it the files that it imports.

The joined text imports nothing, so a generated module or a pickle needs no other file.
"""

import io
import re
from pathlib import Path
from typing import Any

from dl2c.diagnostics import Diagnostic, Imported, Source, Span, SpecError, printable
from dl2c.files import read_bytes
from dl2c.frontend import vnnlib
from dl2c.frontend.parser import MAX_CHARACTERS, parse, span_of, unquoted

MAX_FILES = 100


def read(path: Path) -> Source:
    """Returns the text of a spec with its imports, or of a VNN-LIB property, gzipped or not."""
    return with_imports(_read_alone(path), path)


def with_imports(source: Source, path: Path | None = None) -> Source:
    """Joins the imported files to the text.

    `path` is the file that holds `source`. With none, imports start from the current folder.
    """
    if not re.search(r"(?i)import\b", source.text) or vnnlib.is_vnnlib(source):
        return source
    joiner = _Joiner()
    joiner.add(source, [path] if path else [])
    return Source(joiner.text, source.name, tuple(joiner.imported))


class _Joiner:
    def __init__(self) -> None:
        self.text = ""
        self.imported: list[Imported] = []

    def add(self, source: Source, chain: list[Path]) -> None:
        """Adds a file and its imports.

        `chain` ends with the file of `source`, after the files that led to it.
        """
        statements: list[Any] = [x for x in parse(source) if x.data == "import_"]
        text = source.text
        for statement in statements:  # blanks keep the line and the column of all that follows
            start, end = statement.meta.start_pos, statement.meta.end_pos
            text = text[:start] + re.sub(".", " ", text[start:end]) + text[end:]
        self.text += text
        for (name,) in (statement.children for statement in statements):
            path = (chain[-1].parent if chain else Path()) / unquoted(name)
            try:
                imported = self._opened(path, chain)
            except (OSError, ValueError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                fault = Diagnostic(f"cannot import {path}: {reason}", span_of(name))
                raise SpecError(source, [fault]) from None
            if imported:
                self.text += f"\n# Imported as {printable(name)}:\n"
                self.imported.append(Imported(str(path), self.text.count("\n")))
                self.add(imported, [*chain, path])

    def _opened(self, path: Path, chain: list[Path]) -> Source | None:
        """Returns the text of an imported file, or None if it has been joined already."""
        for place, earlier in enumerate(chain):
            if path.samefile(earlier):
                circle = " imports ".join(str(x) for x in (*chain[place:], path))
                raise ValueError(f"the imports form a cycle, since {circle}")
        if any(path.samefile(earlier.name) for earlier in self.imported):
            return None
        if len(self.imported) >= MAX_FILES:
            raise ValueError(f"a spec can import at most {MAX_FILES} files")
        if path.exists() and not path.is_file():
            raise ValueError("it is not a file")
        source = _read_alone(path)
        if len(self.text) + len(source.text) > MAX_CHARACTERS:
            raise ValueError(f"with it, the spec is longer than {MAX_CHARACTERS:,} characters")
        return source


def _read_alone(path: Path) -> Source:
    try:
        content = io.BytesIO(read_bytes(path, vnnlib.MAX_CHARACTERS))
    except ValueError as error:
        raise SpecError(Source("", str(path)), [Diagnostic(str(error), None)]) from None
    try:
        return Source(io.TextIOWrapper(content, "utf-8-sig").read(), str(path))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode("utf-8-sig").split("\n")
        source = Source(error.object.decode("utf-8-sig", "replace"), str(path))
        span = Span(len(before), len(before[-1]) + 1)
        hint = "save the file with the encoding UTF-8"
        raise SpecError(source, [Diagnostic("this is not UTF-8 text", span, hint)]) from None
