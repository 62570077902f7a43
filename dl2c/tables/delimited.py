"""Reads a CSV file as people save it: with any usual separator, a title, and empty rows."""

import csv
import gzip
import itertools
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dl2c.tables import numerals
from dl2c.tables.name_matching import plain
from dl2c.tables.table import Chunk, Table

SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
_SEPARATORS = "\t;|,"  # of those that fit equally well, the first is least likely to be chance
_FIRST_ROWS = 50  # among which the header is looked for
_SUMMARIES = {"total", "totals", "grand_total", "subtotal", "sum", "average", "mean"}


class _Header(NamedTuple):
    """The best header under one separator. Its first three fields rank the separators."""

    known_names: int
    is_split: bool
    regular_rows: int
    row: int
    cells: list[str]


class DelimitedFile(Table):
    """A CSV or TSV file. Its rows are numbered as a spreadsheet shows them."""

    def __init__(self, path: Path, expected: Collection[str], decimal: str | None) -> None:
        """The header is the row with the most `expected` names, or else the first full one."""
        self.name, self._path, self.decimal = str(path), path, decimal
        names = set(map(plain, expected))
        headers = {separator: self._header(separator, names) for separator in _SEPARATORS}
        self._separator = max(headers, key=lambda separator: headers[separator][:3])
        header = headers[self._separator]
        if not header.cells:
            next(self._filled_rows(","), None)  # raises if the file is damaged
            raise ValueError(f"{path} is empty")
        places = [str(place) for place in range(len(header.cells))]
        is_data = not header.known_names and all(map(numerals.readings, header.cells))
        is_data &= header.cells != places or len(places) == 1  # pandas numbers unnamed columns
        self.columns = places if is_data else [cell.strip() for cell in header.cells]
        self._first_row, self._heading = header.row + (not is_data), [] if is_data else header.cells

    def chunks(self, places: Sequence[int], size: int) -> Iterator[Chunk]:
        rows = self._data_rows()
        while part := list(itertools.islice(rows, size)):
            columns = {place: [cells[place] for _, cells in part] for place in places}
            yield Chunk([row for row, _ in part], columns)

    def settle_decimal(self, places: Sequence[int]) -> None:
        """Takes the mark from the first number that only one mark can read, such as 0,5.

        It raises if all are in doubt, as 1,500 is.
        """
        doubt = None
        for row, cells in self._data_rows() if self.decimal is None else ():
            for place in (x for x in places if "." in cells[x] or "," in cells[x]):
                found = numerals.readings(cells[place])
                if len(found) == 1:
                    (self.decimal,) = found
                    return
                # Where the decimal mark is a comma, commas seldom separate the cells.
                if found and ("," in cells[place] or self._separator != ","):
                    doubt = doubt or (row, place, cells[place], found)
        if doubt:
            row, place, text, found = doubt
            message = (
                f"{text!r} could be {found['.']:g} or {found[',']:g}; give the decimal mark, as in "
                "--decimal . or --decimal , (decimal= in Python)"
            )
            raise self.fault(row, [place], message)
        self.decimal = self.decimal or "."

    def _data_rows(self) -> Iterator[tuple[int, list[str]]]:
        width, last = len(self.columns), None
        for row, cells in self._filled_rows(self._separator):
            if row < self._first_row or cells == self._heading:
                continue
            if any(cell.strip() for cell in cells[width:]):
                raise ValueError(
                    f"{self.name}, row {row}: it has {len(cells)} cells, but the header has "
                    f"{width}; a value that holds {self._separator!r} must be in quotes"
                )
            last = row, cells + [""] * (width - len(cells))
            yield last
        if last and plain(last[1][0]).rstrip(":") in _SUMMARIES and not self._is_usual(*last):
            raise self.fault(last[0], [0], f"{last[1][0]!r} seems to be no sample; delete the row")

    def _is_usual(self, last: int, cells: list[str]) -> bool:
        """Returns whether an earlier row starts as the last does, which is then no summary."""
        earlier = (own for row, own in self._filled_rows(self._separator) if row < last)
        return any(own[0] == cells[0] for own in earlier)

    def _filled_rows(self, separator: str) -> Iterator[tuple[int, list[str]]]:
        opener = gzip.open if self._path.suffix.lower() == ".gz" else open
        row = 0
        with opener(self._path, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
            try:
                rows = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
                for row, cells in enumerate(rows, 1):
                    if "".join(cells).strip():
                        yield row, cells
            except (csv.Error, EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise ValueError(f"{self.name}, row {row + 1}: it is not CSV: {error}") from None

    def _header(self, separator: str, expected: set[str]) -> _Header:
        rows: list[tuple[int, list[str]]] = []
        with suppress(ValueError):  # it recurs if this separator is the right one
            rows.extend(itertools.islice(self._filled_rows(separator), _FIRST_ROWS))
        if not rows:
            return _Header(0, False, -1, 0, [])
        if any("\0" in cell for _, cells in rows for cell in cells):
            raise ValueError(f"{self.name} is not UTF-8 text; save it as CSV in UTF-8")
        widths = Counter(len(cells) for _, cells in rows)
        usual = max(widths, key=lambda width: (widths[width], width))

        def merit(numbered: tuple[int, list[str]]) -> tuple[int, bool]:
            filled = sum(bool(cell.strip()) for cell in numbered[1])
            known = len(expected.intersection(map(plain, numbered[1])))
            return known, filled > usual / 2 or 1 < filled == usual - 1

        first_full = next((x for x in rows if merit(x)[1]), rows[-1])
        # A known name among numbers, such as a y for yes, does not make a row the header.
        worded = (x for x in rows if x <= first_full or not _has_numbers(x[1]))
        row, cells = max(worded, key=merit)
        regular = sum(len(own) == len(cells) for number, own in rows if number >= row)
        return _Header(merit((row, cells))[0], len(cells) > 1, regular, row, cells)


def _has_numbers(cells: Sequence[str]) -> bool:
    return any(map(numerals.readings, cells))
