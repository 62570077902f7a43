"""Turns the cells of one column into numbers. Each fault names its row and its column."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dl2c.tables import numerals
from dl2c.tables.name_matching import NameMatcher, as_text, is_numeral, listed
from dl2c.tables.table import Chunk, Table

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-"}
_IS_MISSING = "the value is missing"


class Cells:
    """The cells of the column at `place` in one chunk of a table."""

    def __init__(self, table: Table, chunk: Chunk, place: int) -> None:
        self._table, self._rows, self._place = table, chunk.rows, place
        self.raw = chunk.cells[place]

    def numbers(self) -> np.ndarray:
        """Returns a finite number for each cell, or an array of them if the cells hold lists."""
        values = self._at_once()
        if values is None:
            values = self._each(self._number)
        elif not np.isfinite(values).all():
            self._each(self._number)  # raises at the first fault
        return values

    def indices(self, categories: Sequence[str]) -> np.ndarray:
        """Returns the place of each cell's category, given its name or that place itself."""
        lookup = NameMatcher(categories)
        takes_indices = not any(is_numeral(name) for name in categories)

        def index(cell: Any) -> int:
            text = self._name(cell, [lookup])
            if (place := lookup.place(text)) is not None:
                return place
            value = numerals.number(text, self._table.decimal) if text[:1].isdecimal() else None
            if takes_indices and value is not None and value in range(len(categories)):
                return int(value)
            places = f", or their indices 0 to {len(categories) - 1}" * takes_indices
            raise _fault(cell, f"is none of the categories {listed(categories)}{places}")

        return self._each(index)

    def classes(self, class_lists: Sequence[Sequence[str]]) -> np.ndarray:
        """Returns a whole number for each cell, given that number or a name from these lists."""
        lookups = [NameMatcher(names) for names in class_lists]
        numbered = [x for x in class_lists if all(is_numeral(name) for name in x)]
        first = self.raw[0]
        if not lookups or (not isinstance(first, str) and np.ndim(first)):
            return self.whole_numbers()

        def index(cell: Any) -> Any:
            text = self._name(cell, lookups)
            places = {place for lookup in lookups for place in lookup.places(text)}
            if len(places) > 1:
                raise _fault(cell, f"could be class {' or '.join(map(str, sorted(places)))}")
            if not places and (numbered or not numerals.readings(text)):
                raise _fault(cell, f"is none of the classes {listed((numbered or class_lists)[0])}")
            return places.pop() if places else self._whole_number(cell)

        return self._each(index)

    def whole_numbers(self) -> np.ndarray:
        """Returns an int64 for each cell, or an array of them if the cells hold lists."""
        values = self._at_once()
        is_exact = values is not None and (np.abs(values) < 2**53).all() and not (values % 1).any()
        return (
            values.astype(np.int64)
            if values is not None and is_exact
            else self._each(self._whole_number)
        )

    def objects(self) -> Any:
        """Returns the cells as they are. Raises if one is missing."""
        for row, cell in zip(self._rows, self.raw, strict=True):
            is_nan = isinstance(cell, float) and math.isnan(cell)
            if cell is None or is_nan or (isinstance(cell, str) and not cell):
                raise self._table.fault(row, [self._place], _IS_MISSING)
        return self.raw

    def _at_once(self) -> np.ndarray | None:
        """Converts all the cells in one call, or returns None if numpy could misread them."""
        if isinstance(self.raw[0], str):
            with suppress(TypeError, ValueError):
                text = "".join(self.raw)
                if "_" not in text and not (self._table.decimal == "," and "." in text):
                    pointed = self._table.decimal != ","
                    cells = self.raw if pointed else [x.replace(",", ".") for x in self.raw]
                    return np.array(cells, np.float64)
            return None
        with suppress(ValueError):  # lists of different lengths
            values = np.asarray(self.raw)
            if values.dtype.kind in "biuf":
                return values.astype(np.int64) if values.dtype.kind == "b" else values
        return None

    def _each(self, read: Callable[[Any], Any]) -> np.ndarray:
        """Reads the cells one by one, and adds the row and the column to any error."""
        values: list[Any] = []
        known: dict[Any, Any] = {}  # a column of names repeats them
        for row, cell in zip(self._rows, self.raw, strict=True):
            try:
                if not isinstance(cell, str):
                    values.append(read(cell))
                else:
                    values.append(
                        known[cell] if cell in known else known.setdefault(cell, read(cell))
                    )
                shapes = [list(getattr(x, "shape", ())) for x in (values[-1], values[0])]
                if shapes[0] != shapes[1]:
                    raise ValueError(
                        "it has the shape {}, but an earlier row has {}; pad the rows, or audit "
                        "them one at a time with --batch-size 1 or batch_size=1".format(*shapes)
                    )
            except ValueError as error:
                raise self._table.fault(row, [self._place], str(error)) from None
        return np.array(values)

    def _number(self, cell: Any) -> Any:
        if not isinstance(cell, str):
            try:
                value = np.asarray(cell)
                value = value if value.dtype.kind in "iu" else value.astype(np.float64)
            except (TypeError, ValueError):
                raise _fault(cell, "is not a number") from None
        elif (found := numerals.number(cell, self._table.decimal)) is not None:
            value = np.asarray(found)
        elif numerals.readings(cell):
            mark = numerals.MARKS[self._table.decimal or "."]
            raise _fault(cell, f"is not a number with a decimal {mark}, as the others are")
        else:
            raise _fault(cell, "is not a number")
        if not np.isfinite(value).all():
            raise ValueError(_IS_MISSING if np.isnan(value).any() else "the value is infinite")
        return value

    def _whole_number(self, cell: Any) -> Any:
        if isinstance(cell, str) and not numerals.readings(cell):
            advice = 'if it names a class, list the classes in the spec, as in `labels "a", "b"`'
            raise _fault(cell, f"is not a number; {advice}")
        value = self._number(cell)
        if (value % 1).any():
            raise _fault(cell, "is not a whole number, as a class label or an `int` must be")
        if (np.abs(value) >= 2**63).any():
            raise _fault(cell, "is not a whole number of 64 bits")
        return value.astype(np.int64)

    def _name(self, cell: Any, known: Sequence[NameMatcher]) -> str:
        """Returns the text of a cell, or the name that it stands for in the table's own list.

        The table's list may have another order than the spec's, so a `known` name counts.
        """
        text = "" if cell is None else as_text(cell.item() if hasattr(cell, "item") else cell)
        own = self._table.index_names.get(self._place, ())
        is_index = text.isdecimal() and int(text) < len(own)
        return own[int(text)] if is_index and any(x.places(own[int(text)]) for x in known) else text


def _fault(cell: Any, problem: str) -> ValueError:
    if cell is None or str(cell).strip().lower() in _MISSING:
        return ValueError(_IS_MISSING)
    advice = "; save the file as UTF-8" if "\ufffd" in str(cell) else ""
    return ValueError(f"{str(cell)[:60]!r} {problem}{advice}")
