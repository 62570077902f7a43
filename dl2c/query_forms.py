"""Lifts a query's literals into params, so that texts which differ only in those share a compile.

It works on the tokens, since parsing would cost as much as a short search. It lifts a number only
where a bound name means the same: as a whole side of an inequality, an end of an interval, a term
added to a tensor, a class, or an index into a model's output.
"""

import re
from collections.abc import Container
from typing import NamedTuple

LITERAL_PREFIX = "literal__"  # starts the name of each lifted literal
_LONGEST, _MOST_LIFTED = 4000, 24  # a long rule rolls up, which needs its numbers
_TOKEN = re.compile(
    r"""#[^\n]*|"[^"\n]*"|'[^'\n]*'|[sS]\.[tT]\.|<->|->|[<>=!]=|\*\*"""
    r"|\.?[0-9](?:[eE][-+]|[\w.])*|\w+|\S"
)
_NUMBER = re.compile(r"-?([0-9]{1,7}(\.[0-9]*)?|\.[0-9]+)([eE]-[0-2]?[0-9])?")
_ORDERS = {"<", "<=", ">", ">=", "≤", "≥"}
_JOINS = {",", "and", "or", "->", "∧", "∨", *_ORDERS}
_BEFORE = {"(", "where", "s.t.", "st", "that", *_JOINS}
_AFTER = {")", "", "init", "initialize", "return", *_JOINS}
# With these, the compiler may compute with a number, or the query may not end the text.
_UNSUITABLE = {"const", "forall", "exists", "∀", "∃", "import", "constraint", "augment"}


class Form(NamedTuple):
    """A query's text with names in place of its literals, and the literals that they stand for."""

    text: str
    literals: dict[str, str]  # as they were written, by the name that stands for each

    @property
    def bindings(self) -> dict[str, float]:
        return {
            name: int(text) if text.lstrip("-").isdigit() else float(text)
            for name, text in self.literals.items()
        }

    def restored(self, part: str) -> str:
        """Returns a part of the form's text as the query wrote it."""
        return re.sub(rf"{LITERAL_PREFIX}\d+", lambda name: self.literals[name[0]], part)


def form_of(text: str, bound: Container[str]) -> Form | None:
    """Returns the query with its literals lifted, or None if it must compile as it stands.

    `bound` holds the names that the caller has bound.
    """
    if len(text) > _LONGEST or LITERAL_PREFIX in text:
        return None
    found = list(_TOKEN.finditer(text))
    tokens = [x for x in found if x[0][0] != "#"]
    words = [x[0].lower() for x in tokens] + [""] * 6
    if "find" not in words or words[0] in "(;" or not _UNSUITABLE.isdisjoint(words):
        return None
    models = {x[0].lower() for x in tokens if x[0] in bound}
    cuts = [(*x.span(), "") for x in found if x[0][0] == "#"]
    names: dict[str | int, str] = {}
    literals: dict[str, str] = {}
    for last in range(words.index("find") + 3, len(tokens)):
        if words[last][-1].isdigit() and not words[last][0].isalpha():
            first = last - (words[last - 1] == "-" and words[last - 2] in (*_BEFORE, "["))
            start, end = tokens[first].start(), tokens[last].end()
            is_class = text[start:end].isdigit() and _is_class(words, last, models)
            if _NUMBER.fullmatch(text, start, end) and (is_class or _is_bound(words, first, last)):
                # A class that comes twice is one param, so the two uses still share their work.
                name = names.setdefault(
                    words[last] if is_class else last, f"{LITERAL_PREFIX}{len(names)}"
                )
                literals[name] = text[start:end]
                cuts.append((start, end, f" {name}"[not text[start - 1].isalnum() :]))
    if len(literals) > _MOST_LIFTED:
        return None
    for start, end, replacement in sorted(cuts, reverse=True):
        text = text[:start] + replacement + text[end:]
    return Form(text.strip(), literals)


def _is_class(words: list[str], place: int, models: Container[str]) -> bool:
    """Whether the integer at `place` is compared with a `class`, or indexes a model's output."""
    before, after = words[place - 1], words[place + 1]
    if before == "[" and after == "]":
        is_share = words[place - 3] == "." and words[place - 2] in ("p", "logp")
        return is_share or words[_callee(words, place - 2)] in models
    callee = _callee(words, place - 2)
    is_whole = after in _AFTER and words[callee - 1] in _BEFORE
    return before in ("=", "==", "!=") and words[callee] == "class" and is_whole


def _callee(words: list[str], end: int) -> int:
    """Returns the place of the function whose call ends there, or -1 if no call does."""
    depth = 0
    for place in range(end, 0, -1) if words[end] == ")" else ():
        depth += (words[place] == ")") - (words[place] == "(")
        if not depth:
            return place - 1
    return -1


def _is_bound(words: list[str], first: int, last: int) -> bool:
    """Whether the number from `first` to `last` is a bound or an offset that can be lifted."""
    before, after = words[first - 1], words[last + 1]
    # The compiler knows levels and categories by 0 and 1, and finds a logit near 1 in float64.
    if (size := float(words[last])) == 0 or abs(size - 1) < 1e-4:
        return False
    if words[first - 2 : first] == ["in", "["] or after == "]":
        return _is_in_interval(words, first) or _is_added(words, first, last)
    if before in _BEFORE and after in _AFTER and not _ORDERS.isdisjoint((before, after)):
        return not (before in _ORDERS and _NUMBER.fullmatch(words[first - 2])) and not (
            after in _ORDERS and _NUMBER.fullmatch(words[last + 2])
        )
    return after in _AFTER and _is_added(words, first, last)


def _is_added(words: list[str], first: int, last: int) -> bool:
    """Whether a real is added to an element or a named value, or taken from it."""
    other = words[first - 2]
    is_value = other == "]" or (other.isidentifier() and other not in ("pi", "inf", *_BEFORE))
    return words[first - 1] in ("+", "-") and is_value and not words[last].isdigit()


def _is_in_interval(words: list[str], place: int) -> bool:
    """Whether the number is an end in `in [a, b]`, where both are numbers and a is less."""
    opening = next((i for i in range(place - 1, place - 5, -1) if words[i] == "["), 0)
    low, _, rest = "".join(words[opening + 1 : opening + 7]).partition(",")
    ends = low, rest.partition("]")[0]
    is_interval = words[opening - 1] == "in" and all(map(_NUMBER.fullmatch, ends))
    return is_interval and words[opening - 2] != ")" and float(ends[0]) < float(ends[1])
