"""Finds the columns that hold a record's fields, and reads rows from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dl2c.tables.cells import Cells
from dl2c.tables.name_matching import NameMatcher
from dl2c.tables.table import Chunk, Table
from dl2c_runtime import Field, Record


@dataclass(frozen=True)
class FieldColumns:
    """A field is one column, or a column of flags for each category, such as `region_north`."""

    field: Field
    place: int | None
    flags: Mapping[int, int]  # the place of a column, by the index of its category

    @classmethod
    def find(cls, field: Field, name: str, columns: NameMatcher) -> "FieldColumns | None":
        """Returns the field's column or flags under this name, or None if there are none."""
        if (place := only_place(name, columns)) is not None:
            return cls(field, place, {})
        flags = {
            index: place
            for index, category in enumerate(field.categories)
            if (place := only_place(f"{name}_{category}", columns)) is not None
        }
        return cls(field, None, flags) if flags else None

    @property
    def places(self) -> list[int]:
        return list(self.flags.values()) if self.place is None else [self.place]

    @property
    def is_whole(self) -> bool:
        """Whether its columns suffice. One flag may be absent, as `drop_first=True` leaves it."""
        return self.place is not None or len(self.flags) >= len(self.field.categories) - 1

    def read(self, table: Table, chunk: Chunk) -> np.ndarray:
        """Returns the field's elements, with a row for each of the chunk's."""
        field = self.field
        if self.place is None:
            values = self._flagged(table, chunk)
        elif field.categories:
            values = Cells(table, chunk, self.place).indices(field.categories)
        else:
            values = Cells(table, chunk, self.place).numbers()
        if values.ndim > 1:
            raise table.fault(chunk.rows[0], self.places, "it holds a list, not one value")
        return (
            values[:, None] == np.arange(field.width) if field.kind == "onehot" else values[:, None]
        )

    def _flagged(self, table: Table, chunk: Chunk) -> np.ndarray:
        flags = np.zeros((len(chunk.rows), len(self.field.categories)))
        for index, place in self.flags.items():
            flags[:, index] = Cells(table, chunk, place).numbers()
        for index in set(range(flags.shape[1])) - self.flags.keys():
            flags[:, index] = ~flags.any(1)
        for row in np.flatnonzero((flags.sum(1) != 1) | ((flags != 0).sum(1) != 1))[:1]:
            held = ", ".join(f"{flags[row, index]:g}" for index in self.flags)
            message = f"one must be 1 and the others 0, but they hold {held}"
            raise table.fault(chunk.rows[row], self.places, message)
        return flags.argmax(1)


def read_rows(record: Record, fields: Sequence[FieldColumns], table: Table, chunk: Chunk) -> Tensor:
    """Returns the chunk as rows of the record. Raises if a value lies outside its field."""
    parts = [own.read(table, chunk) for own in fields]
    rows = torch.from_numpy(np.hstack(parts, dtype=np.float64))
    for own, part in zip(fields, parts, strict=True):
        if part.dtype == np.float32:  # in which 0.3 is a little more than 0.3
            for end in (own.field.low, own.field.high, *own.field.values):
                own.field.elements(rows)[torch.from_numpy(part == np.float32(end))] = end
    if misfit := record.misfit(rows):
        row, field, fault = misfit
        places = next(own.places for own in fields if own.field is field)
        raise table.fault(chunk.rows[row], places, f"field `{field.name}` {fault}")
    return rows


def only_place(name: str, columns: NameMatcher) -> int | None:
    """Returns the place of the column of that name, if there is one. Raises if there are more."""
    places = columns.places(name)
    if len(places) > 1:
        rivals = " and ".join(f"{place + 1} ({columns.names[place]!r})" for place in places)
        raise ValueError(f"columns {rivals} could each be {name!r}; rename or delete one")
    return places[0] if places else None
