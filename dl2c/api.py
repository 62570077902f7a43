"""Compiling from Python: the same module that `dl2c compile` writes, imported in place."""

import builtins
import hashlib
import importlib
import linecache
import os
import re
import warnings
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from dl2c.diagnostics import Diagnostic, Source, SpecError, SpecWarning
from dl2c.query_forms import LITERAL_PREFIX, Form, form_of

_PROPERTY_PATH = re.compile(r"[^\n;#]{1,4096}\.vnnlib(\.gz)?")


def compile(
    text: str, *, backend: str = "auto", logic: str | None = None, dialect: str | None = None
) -> ModuleType:
    """Compiles the text of a spec. Each constraint is an attribute of the result.

    `logic` serves the constraints that have no `using`. Raises `SpecError` for a faulty spec,
    and gives a `SpecWarning` for a doubtful one.
    """
    return _checked(_with_imports(text), backend=backend, logic=logic, dialect=dialect)


def load(
    path: str | os.PathLike[str],
    *,
    backend: str = "auto",
    logic: str | None = None,
    dialect: str | None = None,
) -> ModuleType:
    """Compiles a spec file, as `compile` does its text."""
    from dl2c import compiler

    return _checked(compiler.read(Path(path)), backend=backend, logic=logic, dialect=dialect)


def query(
    text: str | os.PathLike[str] | Source,
    bindings: Mapping[str, Any] | None = None,
    *,
    dialect: str | None = None,
    **options: Any,
) -> Any:
    """Runs the query in `text`, and returns an `Answer`. Bindings that it does not use are ignored.

    `text` may be VNN-LIB, or the path of a file. The options are `timeout` (120 seconds), `seed`,
    `solver`, `device` and `progress`.
    """
    if isinstance(text, os.PathLike) or (isinstance(text, str) and _PROPERTY_PATH.fullmatch(text)):
        from dl2c import compiler

        text = compiler.read(Path(text))
    source = text if isinstance(text, Source) else _with_imports(text)
    if isinstance(text, str) and (form := form_of(source.text, bindings or {})):
        try:
            return _answer_in_form(form, bindings or {}, dialect, options)
        except (SpecError, ValueError) as error:  # the text itself shows where its fault is
            if not (isinstance(error, SpecError) or LITERAL_PREFIX in str(error)):
                raise
    return _late_query(source, dialect).options(**options)(bindings or {})


def load_onnx(path: str | os.PathLike[str]) -> Any:
    """Returns an ONNX file, plain or gzipped, as a trainable `nn.Module` for any batch size."""
    from dl2c import onnx_models

    return onnx_models.load(Path(path))


def load_pt2(path: str | os.PathLike[str]) -> Any:
    """Returns what `torch.export.save` wrote as an `nn.Module`, and runs no code from the file."""
    from dl2c import pt2

    return pt2.load(Path(path))


def recompile(spec: str, **options: Any) -> dict[str, Any]:
    """Builds a stored module's objects anew. Stored modules call this, so it never changes."""
    options = {"edition": 1, **options}  # modules of the first edition do not record it
    if "extension" in options:  # a constraint wants what only `decode` or `project` needs
        package, name = options.pop("extension")
        return {
            name: importlib.import_module(f"dl2c.{package}").build(_source(spec), name, options)
        }
    module = _build(_source(spec), **options)
    return {name: getattr(module, name) for name in module.__all__}


def _answer_in_form(
    form: Form, bindings: Mapping[str, Any], dialect: str | None, options: Mapping[str, Any]
) -> Any:
    """Runs a query whose literals are lifted, and puts them back in the texts of its failures."""
    shared, answer = _late_query(Source(form.text), dialect).options(**options), None
    try:
        answer = shared({**bindings, **form.bindings})
    except KeyboardInterrupt as interrupt:
        answer = vars(interrupt).get("partial")
        raise
    finally:
        if answer:
            failures = answer.failures
            answer.failures = [x._replace(conjunct=form.restored(x.conjunct)) for x in failures]
    return answer


@lru_cache(maxsize=64)
def _late_query(source: Source, dialect: str | None) -> Any:
    """Returns a query that compiles once a call's bindings give the types of its names."""
    from dl2c.frontend import EDITION
    from dl2c_runtime import LateQuery

    return LateQuery(
        lambda bindings: _build(source, dialect=dialect, bindings=bindings).query,
        dialect,
        lambda: partial(recompile, source.text, dialect=dialect, edition=EDITION),
    )


def _source(text: str) -> Source:
    if not isinstance(text, str):
        raise TypeError(f"expected the text of a spec, not {type(text).__name__}; see dl2c.load")
    return Source(re.sub("\r\n?", "\n", text.removeprefix("\ufeff")))


def _with_imports(text: str) -> Source:
    from dl2c import compiler

    return compiler.with_imports(_source(text))


def _checked(source: Source, **settings: Any) -> ModuleType:
    """Builds the module, and gives a `SpecWarning` for each doubt about the spec."""
    doubts: list[Diagnostic] = []
    module = _build(source, doubts, **settings)
    for doubt in doubts:
        warnings.warn(doubt.render(source), SpecWarning, stacklevel=3)
    return module


def _build(source: Source, doubts: list[Diagnostic] | None = None, **settings: Any) -> ModuleType:
    from dl2c import compiler  # here, so that `dl2c --help` does not wait for it

    try:
        code = compiler.to_python(source, compiler.Settings(**settings), doubts)
    except SpecError as error:
        raise error.with_traceback(None) from None  # the compiler's frames tell users nothing
    return imported(code)


def imported(code: str) -> ModuleType:
    """Runs the text of a generated module, and returns the module."""
    name = f"dl2c_spec_{hashlib.sha256(code.encode()).hexdigest()[:16]}"
    module = ModuleType(name)
    module.__file__ = f"<{name}>.py"
    # Tracebacks, TorchScript and Triton all look up source text here.
    linecache.cache[module.__file__] = (len(code), None, code.splitlines(True), module.__file__)
    exec(builtins.compile(code, module.__file__, "exec", dont_inherit=True), module.__dict__)
    return module
