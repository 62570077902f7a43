"""Reads numbers as people and spreadsheets write them."""

import re

MARKS = {".": "point", ",": "comma"}
_SPACERS = " '’\u00a0\u202f"  # that may stand between thousands, beside the other mark
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def _grammar(mark: str, spacers: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{spacers}]\d{{3}})+|" if spacers else ""
    return re.compile(rf"[-+]?(?:(?:{grouped}\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_GRAMMARS = {
    None: _grammar(".", ""),
    ".": _grammar(".", f",{_SPACERS}"),
    ",": _grammar(",", f".{_SPACERS}"),
}
_TO_PYTHON = {
    None: {},
    ".": str.maketrans("", "", f",{_SPACERS}"),
    ",": str.maketrans(",", ".", f".{_SPACERS}"),
}


def number(text: str, decimal: str | None) -> float | int | None:
    """Returns the text's value under that decimal mark, or None. True and false are 1 and 0."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if not _GRAMMARS[decimal].fullmatch(text):
        return _TRUTHS.get(text.lower())
    digits = text.translate(_TO_PYTHON[decimal])
    return int(digits) if digits.isdecimal() and len(digits) < 19 else float(digits)


def readings(text: str) -> dict[str, float]:
    """Returns the text's value under each decimal mark with which it is a number."""
    return {mark: value for mark in MARKS if (value := number(text, mark)) is not None}
