"""Imports a package that only one of dl2c's extras installs."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports the module, or raises an error that says which extra to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # With dl2c installed, pip takes the extra's packages from its metadata.
        raise ModuleNotFoundError(
            f'this needs the package {error.name}: pip install "dl2c[{extra}]"', name=error.name
        ) from None
