"""Draws the worst counterexamples side by side, for a slide or a chat where a page cannot go."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from dl2c import images
from dl2c.auditing.exhibits import Exhibit
from dl2c_runtime.extras import require

_SIDE, _GAP, _LINE = 160, 16, 14  # in pixels
_MOST_COLUMNS, _MOST_LINES, _LINE_CHARACTERS = 12, 16, 28


def draw(exhibits: Mapping[str, Sequence[Exhibit]]) -> bytes:
    """Returns a PNG with a row for each constraint, and a column for each counterexample."""
    rows = {name: [_column(x) for x in own[:_MOST_COLUMNS]] for name, own in exhibits.items()}
    heights = [2 * _GAP + max((x.height for x in own), default=0) for own in rows.values()]
    width = _GAP + (_SIDE + _GAP) * max(2, *map(len, rows.values()))
    sheet, pen = _blank(width, _GAP + sum(heights))
    top = _GAP
    for (name, columns), height in zip(rows.items(), heights, strict=True):
        pen.text((_GAP, top), name if columns else f"{name}: no counterexample", "black")
        for place, column in enumerate(columns):
            sheet.paste(column, (_GAP + place * (_SIDE + _GAP), top + _GAP))
        top += height
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()


def _column(exhibit: Exhibit) -> Any:
    pillow, shown = require("PIL.Image", "files"), exhibit.images
    texts = [
        exhibit.title,
        *(f"{x.name}: {x.before} to {x.after}" for x in exhibit.changes),
        *(f"{name} = {value}" for name, value in exhibit.searched.items()),
        *(f"{view.call}: {answer}" for view, answer in exhibit.outputs),
        *(f"{name} = {value}" for name, value in exhibit.values.items()),
    ]
    lines = [line for text in texts for line in textwrap.wrap(text, _LINE_CHARACTERS)][:_MOST_LINES]
    column, pen = _blank(_SIDE, len(shown) * (_SIDE + _LINE) + (len(lines) + 1) * _LINE)
    for place, (caption, pixels) in enumerate(shown):
        image, top = pillow.open(io.BytesIO(images.encode(pixels, 1))), place * (_SIDE + _LINE)
        fitted = require("PIL.ImageOps", "files").contain(image, (_SIDE, _SIDE), pillow.NEAREST)
        pen.text((0, top), caption, "gray")
        column.paste(fitted, (0, top + _LINE))
    for place, line in enumerate(lines):
        pen.text((0, len(shown) * (_SIDE + _LINE) + place * _LINE), line, "black")
    return column


def _blank(width: int, height: int) -> tuple[Any, Any]:
    image = require("PIL.Image", "files").new("RGB", (width, height), "white")
    return image, require("PIL.ImageDraw", "files").Draw(image)
