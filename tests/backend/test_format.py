"""The records that generated modules fill in cannot change unless `FORMAT` does.

After a release, a failure here means: raise `FORMAT`, and write the new file with UPDATE_GOLDEN=1.
"""

import importlib
import inspect
import os
import pkgutil
import re

import dl2c_runtime as rt
from dl2c import compiler
from dl2c.backend import module_text
from dl2c.diagnostics import Source
from dl2c_runtime import regions
from helpers import TESTS

STORED = TESTS / "stored"
SPEC = """
    model N -> logits[3], hidden[2], weight "w"[2]  input x: real[T]  input y: int  param eps = 0.1
    constraint searched: forall z[T], int k[] in [0, 2]: norm2(z - x) <= eps and z[0] * z[1] <= k
        -> class(N(z)) = y
    constraint plain: N(x).hidden <= N.weight("w"), y > 0 -> N(x).p[0] < 0.5
    constraint ranked: forall top 2 i in range(T): x[i] > 0 -> x[i] < 1
    augment lift strength 2: x[0] > 0 -> class(N(x)) = 1
    find u[2] where u in [0, 1], sum(u * u) > 1 init u = 0.5
"""


def parameters(function):
    own = inspect.signature(function).parameters.values()
    return ", ".join(x.name + "=" * (x.default is not x.empty) for x in own if x.name[0] != "_")


def described():
    """What the runtime accepts, then the wiring that the compiler writes for a broad spec."""
    code = compiler.to_python(Source(SPEC))
    made_by_users = {
        "Answer",
        "Attachment",
        "AutoWeight",
        "EmptyDomainWarning",
        "FallbackWarning",
        "FORMAT",
        "Result",
        "Violations",
    }
    lines = [f"{x}({parameters(getattr(rt, x))})" for x in rt.__all__ if x not in made_by_users]
    for kind in pkgutil.iter_modules(regions.__path__):
        if build := getattr(
            importlib.import_module(f"{regions.__name__}.{kind.name}"), "build", None
        ):
            lines.append(f"{kind.name}({parameters(build)})")
    return "\n".join([*lines, re.split(r"(?m)^else:$", code)[-1]])


def test_the_records_are_those_of_this_format():
    assert module_text.FORMAT == rt.FORMAT
    path = STORED / f"records_{rt.FORMAT}.txt"
    if os.environ.get("UPDATE_GOLDEN") and not path.exists():
        path.write_text(described(), encoding="utf-8")
    assert described() == path.read_text(encoding="utf-8")
