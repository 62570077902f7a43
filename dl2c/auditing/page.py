"""The report as one HTML page, which loads nothing and runs no script."""

import base64
import importlib.util
from collections.abc import Mapping
from functools import cache
from typing import Any, Protocol

import jinja2
from torch import Tensor

from dl2c import images
from dl2c.auditing.documents import percent

_DOCUMENT = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>dl2c audit</title>
</head>
<body>
{}
</body>
</html>
"""
_LONGEST_SIDE = 512  # in pixels, beyond which an image is thinned


class Reportable(Protocol):
    """An `Audit`. The template, `page.html`, reads the rest of it."""

    @property
    def provenance(self) -> Mapping[str, Any] | None: ...


def fragment(report: Reportable) -> str:
    """Returns the report as HTML whose styles apply only inside it, as a notebook needs."""
    can_draw = importlib.util.find_spec("PIL") is not None
    return _template().render(report=report, about=report.provenance or {}, can_draw=can_draw)


def document(report: Reportable) -> str:
    return _DOCUMENT.format(fragment(report))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dl2c.auditing", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "png": _png}
    return environment.get_template("page.html")


def _png(pixels: Tensor) -> str:
    step = -(-max(pixels.shape) // _LONGEST_SIDE)
    thinned = pixels[tuple(slice(None, None, step if size > 3 else 1) for size in pixels.shape)]
    return f"data:image/png;base64,{base64.b64encode(images.encode(thinned, 1)).decode()}"
