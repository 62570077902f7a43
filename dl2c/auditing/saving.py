"""Writes an audit's report into a folder."""

import importlib.util
import json
import tempfile
from pathlib import Path

from dl2c.auditing.findings import Audit
from dl2c.auditing.violation_log import ARRAYS, TABLE, ViolationLog
from dl2c.outputs import OutputFolder

_FIGURES, _PAGE, _PICTURE = "audit.json", "audit.html", "counterexamples.png"
FILES = (_FIGURES, _PAGE, _PICTURE, TABLE, ARRAYS)


def save(report: Audit, log: ViolationLog, folder: OutputFolder) -> None:
    files = {
        _FIGURES: json.dumps(report.to_dict(), indent=2).encode(),
        _PAGE: report.html().encode(errors="backslashreplace"),
    }
    if importlib.util.find_spec("PIL"):
        files[_PICTURE] = report.picture()
    with tempfile.TemporaryDirectory(dir=folder.path) as drafts:
        folder.write({**files, **log.write(Path(drafts))})
