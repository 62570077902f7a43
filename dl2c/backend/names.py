"""Python names and literals for text that comes from a spec."""

import keyword
import re
import unicodedata
from collections.abc import Iterable

from dl2c.diagnostics import Source, printable
from dl2c.ir.node import Node


class Namer:
    """Hands out distinct identifiers that resemble the names asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        """Returns an unused identifier that is as close to `hint` as Python allows."""
        plain = unicodedata.normalize("NFKD", hint).encode("ascii", "ignore").decode()
        stem = re.sub(r"[\W_]+", "_", plain).strip("_")[:48]
        stem = stem if stem.isidentifier() else f"v{stem}"
        name = stem
        while name in self.taken or keyword.iskeyword(name):
            self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}_{self._counts[stem]}"
        self.taken.add(name)
        return name

    def numbered(self, prefix: str) -> str:
        """Returns the next unused name of the form `prefix1`, `prefix2` and so on."""
        while True:
            self._counts[prefix] = self._counts.get(prefix, 0) + 1
            if (name := f"{prefix}{self._counts[prefix]}") not in self.taken:
                self.taken.add(name)
                return name


def literal(value: object, infinity: str = "torch.inf", nan: str = "torch.nan") -> str:
    """Writes a number, or nested lists of numbers, as Python."""
    return re.sub("inf|nan", lambda word: infinity if word[0] == "inf" else nan, repr(value))


def string(text: str | None) -> str:
    """Writes the text as a Python literal, in double quotes where it has none itself."""
    quoted = repr(text)
    return f'"{quoted[1:-1]}"' if text is not None and '"' not in text else quoted


def source_comment(source: Source, node: Node) -> str | None:
    """Returns a comment that quotes the node's line of the spec, if it has one."""
    if node.span is None:
        return None
    text = printable(source.lines[node.span.line - 1][:1000]).strip()
    return f"# line {node.span.line}: {text if len(text) <= 80 else text[:77] + '...'}"
