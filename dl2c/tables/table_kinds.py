"""Recognises each kind of table."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from dl2c.tables import delimited, frames
from dl2c.tables.table import Table
from dl2c_runtime.extras import require

_HUGGING_FACE = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")


def open_table(data: Any, expected: Collection[str], decimal: str | None) -> Table | None:
    """Returns the data as a table, or None for other data. `expected` names help find a header."""
    is_path = isinstance(data, str | os.PathLike)
    if is_path and os.fspath(data).lower().endswith(delimited.SUFFIXES):
        return delimited.DelimitedFile(Path(data), expected, decimal)
    table = _stored(Path(data)) if is_path else _in_memory(data)
    if table:
        table.decimal = decimal
    return table


def _stored(path: Path) -> Table | None:
    if path.suffix.lower() in (".parquet", ".pq"):
        return frames.ParquetFile(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a workbook; save the sheet as CSV")
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return frames.HuggingFaceRows(require("datasets", "datasets").load_from_disk(str(path)))
    return None


def _in_memory(data: Any) -> Table | None:
    if frames.is_instance(data, "datasets", *_HUGGING_FACE):
        return frames.HuggingFaceRows(data)
    if frames.is_instance(data, "pandas", "DataFrame"):
        return frames.PandasFrame(data)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        return frames.ArrowFrame(data)
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    parts = dict(zip("xy", data, strict=True)) if is_pair else data
    if isinstance(parts, Mapping) and any(
        frames.is_instance(part, "pandas", "DataFrame") for part in parts.values()
    ):
        return frames.PandasFrame.joined(parts)
    return None
