"""A compiler from logical constraints on neural networks to fast, exact losses."""

import importlib
from typing import TYPE_CHECKING, Any

from dl2c.api import compile, load, load_onnx, load_pt2, query, recompile
from dl2c.diagnostics import SpecError, SpecWarning
from dl2c.version import __version__

if TYPE_CHECKING:
    from dl2c.auditing import audit
    from dl2c_runtime import AutoWeight

__all__ = [
    "AutoWeight",
    "SpecError",
    "SpecWarning",
    "__version__",
    "audit",
    "compile",
    "load",
    "load_onnx",
    "load_pt2",
    "query",
    "recompile",
]
# These need torch, which compiling does not wait for.
_LAZY = {"AutoWeight": "dl2c_runtime", "audit": "dl2c.auditing"}


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dl2c' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
