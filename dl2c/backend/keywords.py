"""Writes the function that shows editors and type checkers which keywords a constraint takes."""

import keyword
import unicodedata
from typing import NamedTuple

from dl2c.backend import names
from dl2c.backend.layout import definition
from dl2c.ir.rule import Declaration

_SCALARS = {"int": "IntScalar", "bool": "BoolScalar"}


class Keyword(NamedTuple):
    name: str
    type: str = "rt.typed.Unchecked"
    default: str | None = "..."  # None if it must be given


def for_binding(declaration: Declaration, is_spared: bool, takes_output: bool) -> Keyword:
    """Returns the keyword for a model, an input or a param.

    An input `is_spared` if binding its models' outputs makes it needless.
    """
    name, kind, default = declaration.name, declaration.kind, declaration.default
    if declaration.role == "model":
        return Keyword(
            name, f"rt.typed.{'ModelOrOutput' if takes_output else 'ModelFunction'}", None
        )
    if declaration.role == "input":
        type = "rt.typed.Unchecked" if kind == "any" else "Tensor"
        return Keyword(name, type, "..." if is_spared else None)
    if declaration.type.shape:
        return Keyword(name, "rt.typed.TensorLike", None if default is None else "...")
    type = f"rt.typed.{_SCALARS.get(kind, 'RealScalar')}"
    return Keyword(name, type, None if default is None else names.literal(default))


def stub(name: str, keywords: list[Keyword]) -> str:
    """Returns the text of a function that has these keywords and no body."""
    spelled = [own for own in keywords if _is_python_name(own.name)]
    parameters = [
        f"{own.name}: {own.type}" + ("" if own.default is None else f" = {own.default}")
        for own in spelled
    ]
    parameters = ["*", *parameters] if parameters else []
    if len(spelled) < len(keywords):  # a name such as `lambda` can only come from a dict
        others = names.Namer(own.name for own in spelled).fresh("others")
        parameters.append(f"**{others}: rt.typed.Unchecked")
    return definition(name, parameters, ['"""The keywords that the constraint takes."""'], "None")


def _is_python_name(name: str) -> bool:
    is_kept = unicodedata.normalize("NFKC", name) == name and not name.startswith("__")
    return name.isidentifier() and is_kept and not keyword.iskeyword(name)
