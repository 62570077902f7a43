"""Chooses the reader for a data set."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dl2c.auditing import forms
from dl2c.auditing.folders import ImageFolder
from dl2c.auditing.request import Request
from dl2c.auditing.sources import BatchSource, open_source
from dl2c.auditing.table_rows import TableRows, expected_names
from dl2c.tables.table_kinds import open_table
from dl2c_runtime import Input


def opened(data: Any, request: Request) -> BatchSource:
    if table := open_table(data, expected_names(request), request.decimal):
        return TableRows(table, request)
    if isinstance(data, str | os.PathLike) and os.path.isdir(data):
        return ImageFolder(Path(data), request)
    inputs = list(request.inputs.values())
    typed = [own for own in inputs if own.kind != "any"]

    def fit(shapes: Sequence[Sequence[int]]) -> int:
        """Scores how well fields with samples of these shapes suit the spec's inputs."""
        return sum(max([0, *(forms.fit(shape, own) for shape in shapes)]) for own in typed)

    return open_source(data, request.batch_size, _elements(inputs), fit, request.images.collate)


def _elements(inputs: Sequence[Input]) -> int | None:
    """Returns the size of a sample's largest real input, if the spec states every size."""
    if any(own.kind == "any" or str in map(type, own.shape) for own in inputs):
        return None
    reals = [own for own in inputs if own.kind not in ("int", "bool")]
    return max((math.prod(map(int, own.shape)) for own in reals), default=None)
