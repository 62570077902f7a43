"""Writes figures as the reports need them: fit for JSON, or as percentages."""

import json
import math
from typing import Any


def without_nan(document: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with None for each NaN or infinity, which JSON cannot hold."""
    return json.loads(json.dumps(document), parse_constant=lambda _: None)


def percent(share: float | None) -> str:
    """Formats a share so that one just above 0 or just below 1 does not look like either."""
    if share is None or math.isnan(share):
        return "-"
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"
