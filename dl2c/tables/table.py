"""What every kind of table offers: named columns, which are read some rows at a time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple


class Chunk(NamedTuple):
    """Some consecutive rows of some of a table's columns."""

    rows: Sequence[Any]  # what a person calls each row: its number, or its label in a DataFrame
    cells: Mapping[int, Any]  # a list or an array for each column, by its place


class Table:
    name: str  # for messages
    columns: list[str]
    count: int | None = None  # of its rows, if that is known
    decimal: str | None = None  # the mark in numbers that are text; None allows only plain ones
    # By the place of a column that holds indices: the name that each stands for.
    index_names: Mapping[int, Sequence[str]] = {}

    def chunks(self, places: Sequence[int], size: int) -> Iterator[Chunk]:
        """Yields these columns from the first row on. It can be called again."""
        raise NotImplementedError

    def settle_decimal(self, places: Sequence[int]) -> None:
        """Finds the decimal mark from these columns, if the table is text and was given none."""

    def fault(self, row: Any, places: Sequence[int], message: str) -> ValueError:
        """Returns an error that names the table, the row and these columns."""
        names = ", ".join(repr(self.columns[place]) for place in places)
        columns = "columns" if len(places) > 1 else "column"
        return ValueError(f"{self.name}, row {row}, {columns} {names}: {message}")
