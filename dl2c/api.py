"""Compiling from Python: the same module that `dl2c compile` writes, imported in place."""

import builtins
import hashlib
import linecache
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from dl2c.diagnostics import Source, SpecError


def compile(text: str, *, backend: str = "auto", logic: str | None = None) -> ModuleType:
    """Compiles the text of a spec. Each constraint is an attribute of the result.

    `logic` serves the constraints that have no `using`. Raises `SpecError` for a faulty spec.
    """
    if not isinstance(text, str):
        raise TypeError(
            f"dl2c.compile takes a spec's text, not {type(text).__name__}; see dl2c.load"
        )
    return _build(Source(text.removeprefix("\ufeff")), backend, logic)


def load(
    path: str | os.PathLike[str], *, backend: str = "auto", logic: str | None = None
) -> ModuleType:
    """Compiles a spec file, as `compile` does its text."""
    from dl2c import compiler

    return _build(compiler.read(Path(path)), backend, logic)


def recompile(spec: str, **options: Any) -> dict[str, Any]:
    """Rebuilds a module from another release. Stored modules call this, so it never changes."""
    module = compile(spec, **options)
    return {name: getattr(module, name) for name in module.__all__}


def _build(source: Source, backend: str, logic: str | None) -> ModuleType:
    from dl2c import compiler  # here, so that `dl2c --help` does not wait for sympy

    try:
        code = compiler.to_python(source, backend, logic)
    except SpecError as error:
        raise error.with_traceback(None) from None  # the compiler's frames tell users nothing
    name = f"dl2c_spec_{hashlib.sha256(code.encode()).hexdigest()[:16]}"
    module = ModuleType(name)
    module.__file__ = f"<{name}>.py"
    # Tracebacks, TorchScript and Triton all look up source text here.
    linecache.cache[module.__file__] = (len(code), None, code.splitlines(True), module.__file__)
    exec(builtins.compile(code, module.__file__, "exec", dont_inherit=True), module.__dict__)
    return module
