"""Decides which columns of a table each input reads, and reads them in batches."""

import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dl2c.auditing.columns import LABELS, is_partner, spellings_of
from dl2c.auditing.image_fields import is_image
from dl2c.auditing.request import Key, Request
from dl2c.auditing.sources import Batch, BatchSource, Shard, as_field, default_size
from dl2c.tables.cells import Cells
from dl2c.tables.delimited import DelimitedFile
from dl2c.tables.name_matching import NameMatcher, is_numeral, listed, plain
from dl2c.tables.record_columns import FieldColumns, only_place, read_rows
from dl2c.tables.table import Chunk, Table
from dl2c_runtime import Input, Record
from dl2c_runtime.extras import require

_LABELS_KEY = "(the labels)"  # which no input can be named
_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")  # as pandas saves an index
_CHECKED_CELLS = 2**16  # at a time


class _Reading(NamedTuple):
    """The columns that one field needs, and the function that reads it from a chunk."""

    places: Sequence[int]
    read: Callable[[Chunk], Any]


def expected_names(request: Request) -> list[str]:
    """Returns names that the header of a table may have."""
    fields = [x for own in request.inputs.values() if own.record for x in own.record.fields]
    flags = [f"{field.name}_{category}" for field in fields for category in field.categories]
    chosen = [x for x in (*request.fields.values(), request.labels) if isinstance(x, str)]
    return [*request.inputs, *(x.name for x in fields), *flags, *chosen, *LABELS]


class TableRows(BatchSource):
    """The rows of a table as a data set, whose fields have the names of the inputs."""

    def __init__(self, table: Table, request: Request) -> None:
        self._table, self._request, self._columns = table, request, NameMatcher(table.columns)
        self._declared = {x for own in request.constraints for x, _ in own.signature.columns}
        first = next(table.chunks(range(len(table.columns)), 1), None)
        if first is None:
            raise ValueError(f"{table.name} has no rows")
        self._first_row = first
        self._check_choices()
        self._readings: dict[Key, _Reading] = {}
        # An input with no column of its own may take those that are left, so it comes last.
        for own in sorted(request.inputs.values(), key=lambda x: bool(x.shape and not x.record)):
            if reading := self._reading(own):
                self._readings[own.name] = reading
        self._add_labels()
        texts = {x.name for x in request.inputs.values() if x.kind == "any"}
        table.settle_decimal(self._places([key for key in self._readings if key not in texts]))
        self.count = self._checked_count() if isinstance(table, DelimitedFile) else table.count

    def choices(self, request: Request) -> tuple[Mapping[str, Key], Key | Literal[False] | None]:
        is_named = _LABELS_KEY in self._readings
        return {}, _LABELS_KEY if is_named else False if request.labels is False else None

    def sample(self) -> Mapping[Key, Any]:
        return {key: own.read(self._first_row) for key, own in self._readings.items()}

    def batches(self, keys: Sequence[Key], shard: Shard) -> Iterator[Batch]:
        size, start = self._request.batch_size or default_size(self.sample()), 0
        for number, chunk in enumerate(self._table.chunks(self._places(keys), size)):
            indices = range(start, start := start + len(chunk.rows))
            if number % shard.ranks == shard.rank:
                fields = {key: self._readings[key].read(chunk) for key in keys}
                yield Batch(number, indices, fields, origins=[f"row {x}" for x in chunk.rows])

    def _checked_count(self) -> int:
        """Reads a text file once before the audit, so that a fault in it wastes no search."""
        places, count = self._places(list(self._readings)), 0
        for chunk in self._table.chunks(places, max(1, _CHECKED_CELLS // len(self._table.columns))):
            count += len(chunk.rows)
            for own in self._readings.values():
                own.read(chunk)
        return count

    def _places(self, keys: Sequence[Key]) -> list[int]:
        return sorted({place for key in keys for place in self._readings[key].places})

    def _check_choices(self) -> None:
        records = [(x.name, x.record) for x in self._request.inputs.values() if x.record]
        known = {f"{name}.{x.name}" for name, record in records for x in record.fields}
        for name in self._request.fields:
            whole, is_part, _ = name.partition(".")
            is_used = whole in self._request.inputs
            if whole not in self._declared or (is_part and is_used and name not in known):
                names = sorted({*self._declared, *known})
                raise ValueError(f"the spec has no input or field {name}; it has {listed(names)}")

    def _chosen(self, name: str, key: Any) -> list[int]:
        """Returns the places of the columns that the user gave: a name, a place, or several."""
        if not isinstance(key, str | int):
            return [place for own in key for place in self._chosen(name, own)]
        if (place := only_place(str(key), self._columns)) is not None:
            return [place]
        if isinstance(key, int) and 0 <= key < len(self._table.columns):
            return [key]
        if "," in str(key):
            return self._chosen(name, str(key).split(","))
        raise self._absent(f"no column {key!r} for {name}", "")

    def _absent(self, what: str, advice: str) -> ValueError:
        table = self._table
        return ValueError(f"{table.name} has {what}; it has {listed(table.columns)}{advice}")

    def _reading(self, own: Input) -> _Reading | None:
        """Finds an input's columns. Returns None if another sample must supply it, as for `x2`."""
        name, chosen = own.name, self._request.fields.get(own.name)
        is_second = is_partner(name, self._request.inputs)
        places = self._named(name) if chosen is None else self._chosen(name, chosen)
        if own.record and not (places and np.ndim(self._first_cell(places[0]))):
            return self._record_reading(name, own.record, places if chosen else [], is_second)
        if not places and name in LABELS:
            places = self._label_places()
        if not places and own.shape:
            places = self._numbered(name) or ([] if is_second else self._unclaimed(own))
        if not places and is_second:
            return None
        if not places:
            raise self._absent(f"no column for input {name}", _choose(name))
        names = [self._table.columns[place] for place in places]
        if list(map(plain, names)) != [plain(name)]:
            self._request.notes[f"{name} is read from {listed(names)}"] = None
        return _Reading(places, partial(self._values, own, places))

    def _named(self, name: str) -> list[int]:
        for own in spellings_of(name):
            if (place := only_place(own, self._columns)) is not None:
                return [place]
        return []

    def _first_cell(self, place: int) -> Any:
        return self._first_row.cells[place][0]

    def _record_reading(
        self, name: str, record: Record, in_order: Sequence[int], is_second: bool
    ) -> _Reading | None:
        """Finds a column for each field of a record, by name unless they are given `in_order`."""
        if in_order and len(in_order) != len(record.fields):
            raise ValueError(
                f"input {name} has {len(record.fields)} fields, so give that many columns, or "
                f"one for one field, as in --field {name}.{record.fields[0].name}=COLUMN"
            )

        def found(pattern: str) -> list[FieldColumns | None]:
            chosen = self._request.fields
            return [
                FieldColumns(field, self._chosen(key, chosen[key])[0], {})
                if (key := f"{name}.{field.name}") in chosen
                else FieldColumns.find(field, pattern.format(field.name), self._columns)
                for field in record.fields
            ]

        patterns = [f"{name}_{{}}", f"{{}}_{name}", *(["{}2", "{}_2"] if is_second else ["{}"])]
        given = [FieldColumns(x, i, {}) for x, i in zip(record.fields, in_order, strict=False)]
        for fields in [given] if given else map(found, patterns):
            whole = [own for own in fields if own and own.is_whole]
            if len(whole) == len(record.fields):
                break
        else:
            if is_second:
                return None
            absent = next(x for x in record.fields if x not in [own.field for own in whole])
            raise self._absent(
                f"no column for field `{absent.name}`", _choose(f"{name}.{absent.name}")
            )
        places = [place for own in whole for place in own.places]
        for other in (key for key, own in self._readings.items() if own.places == places):
            field = record.fields[0].name
            raise ValueError(
                f"inputs {other} and {name} would read the same columns; name the columns as "
                f"{other}_{field} and {name}_{field}, or name the input {other}2 to pair the rows"
            )
        return _Reading(places, partial(read_rows, record, whole, self._table))

    def _label_places(self) -> list[int]:
        named = self._request.labels
        if named is not None and named is not False:
            return self._chosen("labels", named)
        places = [place for name in LABELS for place in self._named(name)]
        # A record's own field, such as the coordinate y, is no label.
        taken = self._places([x for x in self._readings if x not in LABELS])
        places = [place for place in places if place not in taken]
        if len(places) > 1 and self._table.columns[places[0]] not in self._request.inputs:
            names = " or ".join(repr(self._table.columns[place]) for place in places)
            raise ValueError(
                f"the labels could be column {names}. Choose one with --labels COLUMN or labels="
            )
        return places[:1]

    def _numbered(self, name: str) -> list[int]:
        """Returns the places of columns such as x0, x1 and x2, in the order of their numbers."""
        pattern = re.compile(rf"{re.escape(plain(name))}[_\[]?(\d+)\]?")
        matches = [pattern.fullmatch(plain(column)) for column in self._table.columns]
        return [place for _, place in sorted((int(x[1]), i) for i, x in enumerate(matches) if x)]

    def _unclaimed(self, own: Input) -> list[int]:
        """Returns the columns for an input that none is named after.

        They are the one column of images, or those that an estimator was fitted on, or all that no
        other input reads.
        """
        table = self._table
        claimed = {*self._places(list(self._readings))}
        claimed.update(place for x in (*self._declared, *LABELS) for place in self._named(x))
        claimed.update(self._label_places() if self._request.labels is not False else ())
        left = [
            i for i, x in enumerate(table.columns) if not (i in claimed or _UNNAMED.fullmatch(x))
        ]
        images = [place for place in left if _holds_image(self._first_cell(place))]
        if len(images) == 1 and own.name in self._request.images.shapes:
            return images
        sizes = [size for size in own.shape if isinstance(size, int)]
        count = math.prod(sizes) if len(sizes) == len(own.shape) else len(left)
        for model in self._request.models:
            names = getattr(getattr(model, "estimator", None), "feature_names_in_", ())
            if len(names) == count:
                return self._chosen(f"the estimator that reads {own.name}", list(names))
        if len(left) != count:
            raise self._absent(
                f"{len(left)} columns left for the {count} values of input {own.name}",
                f". Declare a `record`, or list them as in --field {own.name}=a,b,c or "
                f"fields={{{own.name!r}: ['a', 'b', 'c']}}",
            )
        return left

    def _values(self, own: Input, places: Sequence[int], chunk: Chunk) -> Any:
        columns = [Cells(self._table, chunk, place) for place in places]
        if _holds_image(self._first_cell(places[0])) and own.kind != "any":
            return self._request.images.stacked(list(map(_image, columns[0].objects())), own.name)
        if own.kind == "any":
            if len(columns) > 1:
                raise ValueError(f"input {own.name} is `any`, so it reads one column")
            return as_field(columns[0].objects())
        if own.kind == "int":
            parts = [x.classes(self._class_lists(own.name.removesuffix("2"))) for x in columns]
        else:
            parts = [x.whole_numbers() if own.kind == "bool" else x.numbers() for x in columns]
        values = np.stack(parts, 1) if len(parts) > 1 else parts[0]
        if own.kind not in ("int", "bool") and (len(parts) > 1 or not own.shape):
            # Whole numbers stay so, as in an array, since they may be pixels.
            is_bytes = len(parts) > 1 and (values == values.clip(0, 255).round()).all()
            values = values.astype(np.int64 if is_bytes else np.float64)
        if len(parts) > 1 and str not in map(type, own.shape):
            if len(parts) != math.prod(map(int, own.shape)):
                raise ValueError(
                    f"input {own.name} has the shape {list(own.shape)}, but {len(parts)} columns"
                )
            values = values.reshape(len(values), *map(int, own.shape))
        return as_field(values)

    def _class_lists(self, name: str) -> list[list[str]]:
        """Returns the lists of names that an integer input's cells may come from.

        Names that are numbers, as an estimator's classes can be, count only for the labels.
        """
        lists = self._request.class_lists
        return lists if name in LABELS else [x for x in lists if not is_numeral(x[0])]

    def _add_labels(self) -> None:
        request = self._request
        stated = next((name for name in LABELS[:3] if name in self._readings), None)
        if request.labels is False or (request.labels is None and stated):
            return
        places = (
            self._label_places() if request.labels is not None or request.has_classifier else []
        )
        if not places:
            return

        def read(chunk: Chunk) -> Any:
            parts = [Cells(self._table, chunk, x).classes(request.class_lists) for x in places]
            return torch.from_numpy(np.stack(parts, 1) if len(parts) > 1 else parts[0])

        if request.labels is None:
            try:
                read(self._first_row)
            except ValueError as error:
                request.notes[f"no accuracy: {error}"] = None
                return
        # Labels that nobody named are only used where they fit the model's output.
        self._readings["label" if request.labels is None else _LABELS_KEY] = _Reading(places, read)


def _holds_image(cell: Any) -> bool:
    """Returns whether a cell is an image, or a file's bytes as Hugging Face stores one."""
    return is_image(cell) or (isinstance(cell, Mapping) and isinstance(cell.get("bytes"), bytes))


def _image(cell: Any) -> Any:
    return cell if is_image(cell) else require("PIL.Image", "files").open(io.BytesIO(cell["bytes"]))


def _choose(name: str) -> str:
    return f". Choose one with --field {name}=COLUMN, or fields={{{name!r}: COLUMN}} in Python"
