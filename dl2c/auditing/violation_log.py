"""Keeps every violating sample on disk as an audit goes, and writes them as a CSV file."""

import csv
import pickle
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from dl2c.auditing.samples import sample_at
from dl2c_runtime import Constraint, Record, Result
from dl2c_runtime.env import widened

TABLE, ARRAYS = "violations.csv", "witnesses.npz"
# Their spaces keep them apart from the names in a spec.
_FIRST_COLUMNS = ("constraint name", "sample index", "sample origin", "sample loss", "broken rules")
_MOST_ELEMENTS = 100  # a tensor with at most this many gets a column for each element
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class _Block(NamedTuple):
    """The violations of one constraint in one batch."""

    columns: dict[str, Sequence[str]]
    arrays: dict[str, np.ndarray]  # the witnesses that are too large for columns


class ViolationLog:
    """Call `note` for each constraint and `commit` for each batch, and `write` at the end."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._count = 0  # of the whole entries in the file; Ctrl-C may leave part of another
        self._names = dict.fromkeys(_FIRST_COLUMNS)
        self._pending: list[_Block] = []

    def note(
        self,
        constraint: Constraint,
        result: Result,
        inputs: Mapping[str, Any],
        indices: Sequence[int],
        origins: Sequence[str],
    ) -> None:
        """Holds the violations of a batch until `commit`."""
        violated = (~result.satisfied).nonzero()[:, 0]
        rows = violated.tolist()
        if not rows:
            return
        broken = [
            "; ".join(text for text, holds in zip(constraint.rules, own, strict=True) if not holds)
            for own in result.rules.satisfied[violated].tolist()
        ]
        first = (
            [as_cell(constraint.name)] * len(rows),
            [str(indices[row]) for row in rows],
            [as_cell(origins[row]) if origins else "" for row in rows],
            _numbers(result.loss[violated]),
            list(map(as_cell, broken)),
        )
        block = _Block(dict(zip(_FIRST_COLUMNS, first, strict=True)), {})
        for name, value in (*inputs.items(), *result.witness.items()):
            if not isinstance(value, Tensor) or value.shape[:1] != (len(indices),):
                own = [sample_at(value, row, len(indices)) for row in rows]
                if all(isinstance(x, str | int | float) for x in own):
                    block.columns[name] = [
                        as_cell(x) if isinstance(x, str) else str(x) for x in own
                    ]
            elif value[0].numel() <= _MOST_ELEMENTS or name in constraint.records:
                block.columns.update(_columns(name, value[rows], constraint.records.get(name)))
            elif name in result.witness:
                keys = [f"{constraint.name}/{indices[row]}/{name}" for row in rows]
                block.columns[name] = [f"{ARRAYS}:{key}" for key in keys]
                block.arrays.update(zip(keys, widened(value[rows]).cpu().numpy(), strict=True))
        self._pending.append(block)

    def commit(self) -> None:
        """Stores what was noted, once every constraint has been measured on the batch."""
        blocks, self._pending = self._pending, []
        self._names |= dict.fromkeys(name for block in blocks for name in block.columns)
        pickle.dump(blocks, self._file)
        self._count += 1

    def gathered(self) -> "ViolationLog":
        """Returns a log with the batches of all ranks, in order. Only that of rank 0 is filled."""
        whole, own = ViolationLog(self._folder), self._entries()
        while True:
            parts: list[Any] = [None] * distributed.get_world_size()
            distributed.all_gather_object(parts, next(own, None))
            if all(part is None for part in parts):
                self.close()
                return whole
            if not distributed.get_rank():
                whole._pending = [block for part in parts for block in part or ()]
                whole.commit()

    def write(self, folder: Path) -> dict[str, Path]:
        """Writes the files into the folder, and returns their paths by name."""
        paths, archive = {TABLE: folder / TABLE}, None
        with ExitStack() as files:
            table = paths[TABLE].open("w", encoding="utf-8", errors="backslashreplace", newline="")
            writer = csv.writer(files.enter_context(table))
            writer.writerow(self._names)
            for block in (block for entry in self._entries() for block in entry):
                blank = [""] * len(block.columns[_FIRST_COLUMNS[0]])
                columns = [block.columns.get(name, blank) for name in self._names]
                writer.writerows(zip(*columns, strict=True))
                for key, array in block.arrays.items():
                    path = paths.setdefault(ARRAYS, folder / ARRAYS)
                    archive = archive or files.enter_context(zipfile.ZipFile(path, "w"))
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array)
        return paths

    def close(self) -> None:
        self._file.close()

    def _entries(self) -> Iterator[list[_Block]]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


def as_cell(text: str) -> str:
    """Puts a quote before text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) else text


def _columns(name: str, rows: Tensor, record: Record | None) -> Iterator[tuple[str, Sequence[str]]]:
    if record is None:
        for index in np.ndindex(*rows.shape[1:]):
            yield f"{name}{list(index) or ''}", _numbers(rows[:, *index])
        return
    for field in record.fields:
        elements = field.elements(rows)
        values = elements.argmax(1) if field.kind == "onehot" else elements[:, 0]
        if field.categories:
            cells = [as_cell(field.categories[index]) for index in values.long().tolist()]
        else:
            cells = _numbers(values if field.kind == "real" else values.to(torch.int64))
        yield f"{name}.{field.name}", cells


def _numbers(values: Tensor) -> list[str]:
    """Returns the shortest texts that give the same numbers in the tensor's own precision."""
    return widened(values).detach().cpu().numpy().astype(str).tolist()
