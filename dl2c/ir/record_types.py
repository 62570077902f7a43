"""What a `record` statement declares: the fields of one row of a table."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class FieldType:
    """The compiler's side of `dl2c_runtime.Field`, which explains each part."""

    name: str
    kind: str
    start: int
    width: int = 1
    low: float = -math.inf
    high: float = math.inf
    categories: tuple[str, ...] = ()
    values: tuple[float, ...] = ()

    @property
    def places(self) -> range:
        return range(self.start, self.start + self.width)


@dataclass(frozen=True)
class RecordType:
    name: str
    fields: tuple[FieldType, ...]

    @property
    def width(self) -> int:
        return self.fields[-1].places.stop

    @property
    def of_slopes(self) -> "RecordType":
        """The type of a gradient with respect to a row, whose elements are any reals."""
        slopes = (FieldType(x.name, "real", x.start, x.width) for x in self.fields)
        return RecordType(self.name, tuple(slopes))

    def __repr__(self) -> str:
        return self.name
