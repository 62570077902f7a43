"""Makes a document fit for JSON."""

import json
from typing import Any


def without_nan(document: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with None for each NaN or infinity, which JSON cannot hold."""
    return json.loads(json.dumps(document), parse_constant=lambda _: None)
