"""Tables whose cells have types: DataFrames, Parquet files, and Hugging Face data sets."""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dl2c.tables.table import Chunk, Table
from dl2c_runtime.extras import require


def is_instance(value: Any, package: str, *classes: str) -> bool:
    """Tests for these classes without importing their package, which any instance has done."""
    module = sys.modules.get(package)
    return isinstance(value, tuple(getattr(module, x) for x in classes if hasattr(module, x)))


class PandasFrame(Table):
    """A pandas DataFrame. A row goes by its label in the index, and empty rows are left out."""

    name = "the DataFrame"

    def __init__(self, frame: Any) -> None:
        self._frame, self.columns = frame, [str(name) for name in frame.columns]
        self._rows = np.arange(len(frame))
        for place in range(len(self.columns)):  # this keeps the rows that are empty in every column
            self._rows = self._rows[frame.iloc[self._rows, place].isna().to_numpy()]
        self._rows = np.delete(np.arange(len(frame)), self._rows if len(self.columns) > 1 else [])
        self.count = len(self._rows)

    @classmethod
    def joined(cls, parts: Mapping[str, Any]) -> "PandasFrame":
        """Puts columns beside DataFrames, row by row, as scikit-learn pairs `X` with `y`."""
        frames = {k: x for k, x in parts.items() if is_instance(x, "pandas", "DataFrame")}
        whole = next(iter(frames.values()))
        if len({len(x) for x in parts.values()}) > 1:
            lengths = {name: len(x) for name, x in parts.items()}
            raise ValueError(f"the parts must have one row a sample, but they have {lengths}")
        others = {k: x for k, x in parts.items() if x is not whole}
        arrays = {name: np.asarray(x) for name, x in others.items()}
        for name in arrays.keys() & set(whole.columns):
            if not np.array_equal(whole[name], arrays[name]):
                raise ValueError(
                    f"the DataFrame has a column {name} already; join the parts yourself"
                )
        flat = {name: x.reshape(len(x), -1) for name, x in arrays.items()}
        return cls(
            whole.assign(
                **{k: x[:, 0] if x.shape[1] == 1 else list(arrays[k]) for k, x in flat.items()}
            )
        )

    def chunks(self, places: Sequence[int], size: int) -> Iterator[Chunk]:
        columns = {place: self._frame.iloc[:, place] for place in places}
        for start in range(0, len(self._rows), size):
            rows = self._rows[start : start + size]
            cells = {place: _array(column.iloc[rows]) for place, column in columns.items()}
            yield Chunk(self._frame.index[rows].tolist(), cells)


def _array(series: Any) -> np.ndarray:
    is_plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf"
    return series.to_numpy() if is_plain else series.astype(object).to_numpy(na_value=None)


class _ArrowTable(Table):
    """A table that is read as Arrow batches. Its rows count from 0."""

    def chunks(self, places: Sequence[int], size: int) -> Iterator[Chunk]:
        types, start = require("pyarrow.types", "tables"), 0
        for batch in self._batches([self.columns[place] for place in places], size):
            columns = {place: batch.column(self.columns[place]) for place in places}
            cells = {
                place: x.to_numpy(zero_copy_only=False)
                if types.is_integer(x.type) or types.is_floating(x.type)
                else x.to_pylist()
                for place, x in columns.items()
            }
            if len(batch):
                yield Chunk(range(start, start := start + len(batch)), cells)

    def _batches(self, names: list[str], size: int) -> Iterator[Any]:
        raise NotImplementedError


class ArrowFrame(_ArrowTable):
    """A table that offers itself as Arrow data, as a Polars DataFrame does."""

    name = "the table"

    def __init__(self, frame: Any) -> None:
        self._table = require("pyarrow", "tables").table(frame)
        self.columns, self.count = self._table.column_names, len(self._table)

    def _batches(self, names: list[str], size: int) -> Iterator[Any]:
        return (self._table.slice(start, size) for start in range(0, len(self._table), size))


class ParquetFile(_ArrowTable):
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        with self._opened() as file:
            self.columns, self.count = file.schema_arrow.names, file.metadata.num_rows

    def _batches(self, names: list[str], size: int) -> Iterator[Any]:
        with self._opened() as file:
            yield from file.iter_batches(size, columns=names)

    def _opened(self) -> Any:
        parquet = require("pyarrow.parquet", "tables")
        try:
            return parquet.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False)
        except ValueError as error:
            raise ValueError(f"{self.name} is not a whole Parquet file: {error}") from None


class HuggingFaceRows(Table):
    """A Hugging Face data set. Its rows count from 0."""

    name = "the data set"

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, Mapping):
            raise ValueError(f"the data set has the splits {', '.join(dataset)}; choose one")
        self._dataset, self.count = dataset, getattr(dataset, "num_rows", None)
        # A transform may give other columns than the stored ones.
        self.columns = [name for row in itertools.islice(dataset.iter(1), 1) for name in row]
        if not self.columns:
            raise ValueError("the data set is empty")
        features: list[Any] = [(dataset.features or {}).get(name) for name in self.columns]
        self.index_names = {i: x.names for i, x in enumerate(features) if hasattr(x, "names")}

    def chunks(self, places: Sequence[int], size: int) -> Iterator[Chunk]:
        start = 0
        for batch in self._dataset.iter(size):
            cells = {place: batch[self.columns[place]] for place in places}
            yield Chunk(range(start, start := start + len(cells[places[0]])), cells)
