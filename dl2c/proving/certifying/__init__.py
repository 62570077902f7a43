"""Training on interval bounds, as the option `certify` asks. See docs/proofs.md."""

from collections.abc import Mapping
from typing import Any

from dl2c.diagnostics import Source
from dl2c.proving.certifying.certifier import Certifier
from dl2c.proving.certifying.worst_case import WorstCase


def build(source: Source, name: str, options: Mapping[str, Any]) -> Certifier:
    """Returns what a constraint calls when `certify` is above 0."""
    return Certifier(WorstCase(source, name, options))
