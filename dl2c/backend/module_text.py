"""Writes the module: the spec, how to call it, its losses, their kernels, and the objects."""

from collections.abc import Mapping

from dl2c.backend.layout import items, prefixed, render
from dl2c.backend.names import Namer
from dl2c.backend.stage_text import LOCAL_NAMES, Chapter, Module
from dl2c.backend.wiring import RuleWriter
from dl2c.ir.rule import QueryRule, Spec
from dl2c.version import __version__

# Goes up, with `dl2c_runtime.FORMAT`, whenever the runtime's records change.
FORMAT = 3
BACKENDS = ("auto", "torch", "compile", "simd", "triton")
RESERVED_NAMES = frozenset(
    {"torch", "Tensor", "rt", "tl", "tm", "dl2c", "int", "bool", "tuple", "globals"}
    | {"SPEC", "OPTIONS", "FORMAT", "TYPE_CHECKING", "_query_for"}
)

_HEAD = '''\
"""Constraint losses, written by dl2c {version}. To change them, edit the spec and compile it.

Import the names in `__all__` and call them with keywords. The spec comes first, then the keywords
and the plain torch code of each loss. The rest makes them fast, and need not be read.
"""

# Type checkers need only the keywords of each constraint.
# mypy: ignore-errors

from __future__ import annotations

{typing}import torch
from torch import Tensor

import dl2c_runtime as rt
'''
_TRITON_IMPORTS = """
if TYPE_CHECKING:  # the runtime binds these when it first builds a Triton kernel
    import triton.language as tl

    from dl2c_runtime.stages import triton_math as tm
"""
_LATE_QUERY = '''\
def _query_for(bindings):
    """The query takes its types from its bindings, so it is compiled when they are known."""
    import dl2c

    return dl2c.recompile(SPEC, bindings=bindings, **OPTIONS)["query"]'''
_ORIGIN = '''\
def __origin__():
    """What a pickle holds in place of this module's code."""
    import functools

    import dl2c

    return functools.partial(dl2c.recompile, SPEC, **OPTIONS)'''
_TAIL = """\
# The exported objects, which tie the functions above to the runtime.
if FORMAT != rt.FORMAT:  # written for another release of the runtime
    import dl2c

    globals().update(dl2c.recompile(SPEC, **OPTIONS))
else:"""


def kernels_for(backend: object) -> frozenset[str]:
    """Returns the kinds of kernel that a module needs under that backend."""
    return frozenset(kind for kind in ("simd", "triton") if backend in (kind, "auto"))


def write_module(spec: Spec, options: Mapping[str, str | int | None], is_read: bool) -> str:
    """Returns the text of the generated module.

    `is_read` is false for a module that only runs, whose tables need no layout.
    """
    backend = str(options["backend"])
    exported = [rule.name for rule in spec.rules] + ["query"] * spec.has_late_query
    has_kernels = not all(isinstance(rule, QueryRule) for rule in spec.rules)
    kernels = kernels_for(backend) if has_kernels else frozenset()
    module = Module(
        spec.source,
        Namer({*RESERVED_NAMES, *LOCAL_NAMES, *exported}),
        RESERVED_NAMES,
        kernels,
        is_read,
    )
    records = [
        render(prefixed(f"{rule.name} = ", RuleWriter(module, spec, rule).record(backend)), 1)
        for rule in spec.rules
    ]
    records[:0] = [render(prefixed(f"{x} = ", code), 1) for x, code in module.records.values()]
    typing = "from typing import TYPE_CHECKING\n\n" if "triton" in kernels else ""
    stored = ", ".join(f"{items(name)}: {items(value)}" for name, value in options.items())
    if spec.has_late_query:
        module.functions[Chapter.STAGES].append(_LATE_QUERY)
        records.append('    query = rt.LateQuery(_query_for, OPTIONS["dialect"], __origin__)')
    head = [
        _HEAD.format(version=__version__, typing=typing) + _TRITON_IMPORTS * ("triton" in kernels),
        render(prefixed("__all__ = ", items(exported))) + "\n",
        f"FORMAT = {FORMAT}",
        f"OPTIONS = {{{stored}}}",
        f"SPEC = {_long_string(spec.source.text)}",
    ]
    tables = [render(prefixed(f"{name} = ", code)) for name, code in module.tables.values()]
    parts = ["\n".join(head)]
    for chapter in Chapter:
        if chapter is Chapter.LOSSES and tables:
            parts.append("\n".join(["# The constants that the functions below read.", *tables]))
        if functions := module.functions[chapter]:
            parts += [f"# {chapter.value}", *functions]
    return "\n\n\n".join([*parts, _ORIGIN, _TAIL + "\n" + "\n\n".join(records)]) + "\n"


def _long_string(text: str) -> str:
    plain = text.replace("\\", "\\\\").replace('"""', '""\\"')
    shown = plain.translate(
        {ord(c): ascii(c)[1:-1] for c in set(plain) - {"\n"} if not c.isprintable()}
    )
    closing = '\\\n"""' if shown.endswith('"') else '"""'
    return f'"""\\\n{shown}{closing}'
