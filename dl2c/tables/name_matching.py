"""Matches the names in a spec with those that people give to columns, categories and classes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from dl2c.diagnostics import Source
from dl2c.frontend import parse

_MOST_LISTED = 12


def plain(name: str) -> str:
    """Returns the name without its letter case, and with `_` for spaces, dots and hyphens."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"(?<=\S)[\s_.-]+", "_", folded)


class NameMatcher:
    """Finds a name among others. Case and spacing are ignored only if no name matches exactly."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact, self._loose = dict[str, list[int]](), dict[str, list[int]]()
        for place, name in enumerate(self.names):
            self._exact.setdefault(name.strip(), []).append(place)
            self._loose.setdefault(plain(name), []).append(place)

    def places(self, name: str) -> list[int]:
        return self._exact.get(name.strip()) or self._loose.get(plain(name), [])

    def place(self, name: str) -> int | None:
        """Returns the place of the one name that matches, or None if none or several do."""
        found = self.places(name)
        return found[0] if len(found) == 1 else None


def class_lists(spec: str, models: Iterable[Any] = ()) -> list[list[str]]:
    """Returns the names in each `labels` statement, and then those that the models state."""
    statements = (x for x in parse(Source(spec)) if x.data == "labels")
    found = [[str(name).strip('"') for name in x.children[0].children] for x in statements]
    for model in models:
        if hasattr(model, "classes_"):  # scikit-learn
            found.append([as_text(x) for x in model.classes_])
        elif names := getattr(getattr(model, "config", None), "id2label", None):  # Hugging Face
            found.append([str(names[index]) for index in sorted(names)])
    return found


def is_numeral(name: str) -> bool:
    """Returns whether a name is a whole number, which could be mistaken for an index."""
    return name.lstrip("-").isdecimal()


def as_text(value: Any) -> str:
    """Writes a value as text, with a whole number the same whether it is an integer or a float."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def listed(names: Sequence[Any]) -> str:
    """Returns the names as text for a message, cut short if there are many."""
    rest = len(names) - _MOST_LISTED
    shown = ", ".join(repr(str(name)[:40]) for name in names[:_MOST_LISTED])
    return f"{shown} and {rest} more" if rest > 0 else shown or "none"
