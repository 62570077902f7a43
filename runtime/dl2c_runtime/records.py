"""The fields of a row of a table, as a spec's `record` declares them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime.env import CPU


@dataclass(frozen=True)
class Field:
    """One column of a record. A one-hot column takes several elements of the row."""

    name: str
    kind: str  # real, int, bool, category (the index of one) or onehot (a flag for each)
    start: int  # the place of its first element in the row
    width: int = 1  # more only for a one-hot field
    low: float = -math.inf  # the range of each element, with both ends included
    high: float = math.inf
    categories: Sequence[str] = ()
    values: Sequence[float] = ()  # the only numbers that it can hold, if they are listed

    def elements(self, rows: Tensor) -> Tensor:
        return rows[..., self.start : self.start + self.width]

    def read(self, row: Tensor) -> Any:
        """Returns its value in one row: a number, a Boolean or the name of a category."""
        elements = self.elements(row)
        if self.kind == "onehot":
            return self.categories[int(elements.argmax())]
        number = elements.item()
        if self.kind == "real" or not self.low <= number <= self.high or number % 1:
            return number
        if self.kind == "category":
            return self.categories[int(number)]
        return bool(number) if self.kind == "bool" else int(number)

    def _allowed(self) -> str:
        if self.kind == "onehot":
            return f"one 1 and otherwise 0, for {', '.join(self.categories)}"
        if self.kind == "category":
            return " or ".join(f"{index} ({name})" for index, name in enumerate(self.categories))
        if self.values:
            return " or ".join(f"{value:.15g}" for value in self.values)
        number = "a finite number" if self.kind == "real" else "a whole number"
        return f"{number} in [{self.low:.15g}, {self.high:.15g}]"


@dataclass(frozen=True)
class Record:
    """The layout of a table's row. Use `read` or `text` to see a witness field by field."""

    name: str
    fields: Sequence[Field]

    @property
    def width(self) -> int:
        return sum(field.width for field in self.fields)

    def read(self, row: Tensor) -> dict[str, Any]:
        """Returns the value of each field of one row, such as a witness."""
        row = row.detach().cpu()
        return {field.name: field.read(row) for field in self.fields}

    def text(self, row: Tensor) -> str:
        """Returns one row as in `Applicant(income=1200.5, sex=female)`."""
        pairs = self.read(row).items()
        listed = (f"{name}={x:.7g}" if type(x) is float else f"{name}={x}" for name, x in pairs)
        return f"{self.name}({', '.join(listed)})"

    def misfit(self, rows: Tensor) -> tuple[int, Field, str] | None:
        """Returns the first impossible row's index, its faulty field and the fault, or None."""
        rows = rows.detach().reshape(-1, self.width)
        # The ends are rounded as the data was, so that 0.3 is in [0, 0.3] at any precision.
        low, high, step = self._limits.to(rows)
        fits = (rows.clamp(low, high) == rows) & ((rows * step).frac() == 0)
        for field in self.fields:
            if field.kind == "onehot":
                fits[:, field.start] &= field.elements(rows).sum(1) == 1
            elif field.values:
                fits[:, field.start] &= (field.elements(rows) == rows.new(field.values)).any(1)
        if fits.all():
            return None
        row, place = (~fits).nonzero()[0].tolist()
        field = next(x for x in self.fields if place < x.start + x.width)
        held = ", ".join(f"{x:.8g}" for x in field.elements(rows[row]).tolist())
        return row, field, f"must be {field._allowed()}, but it holds {held}"

    @cached_property
    def _limits(self) -> Tensor:
        """Returns, for each element, the ends of its range, and 1 if it is an integer."""
        each = [(x.low, x.high, x.kind != "real") for x in self.fields for _ in range(x.width)]
        return torch.tensor(each, dtype=torch.float64, device=CPU).T


def records_of(declared: Iterable[Any]) -> dict[str, Record]:
    """Returns the record of each binding or searched variable that has one, by its name."""
    return {x.name: x.record for x in declared if getattr(x, "record", None)}
