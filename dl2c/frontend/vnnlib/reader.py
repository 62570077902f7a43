"""Reads the commands of a property, and collects their faults."""

import re
from dataclasses import dataclass
from functools import lru_cache

from dl2c.diagnostics import Source, SpecError, nearest
from dl2c.frontend.vnnlib.declared_tensors import DeclaredTensors
from dl2c.frontend.vnnlib.property_tables import PropertyTables
from dl2c.frontend.vnnlib.regions import Assertion, Regions
from dl2c.frontend.vnnlib.scalar_formulas import AssertionReader
from dl2c.frontend.vnnlib.syntax import Bracketed, Misread, commands, quoted
from dl2c.ir.node import Node

_MOST_FAULTS = 20
_VERSION = re.compile(r"<?[12]\.[0-9]+>?")
_COMMANDS = ("assert", "declare-const", "declare-network", "vnnlib-version")
# SMT-LIB commands that say nothing about the property.
_IGNORED = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "get-value", "exit")


@dataclass(frozen=True)
class Property:
    names: DeclaredTensors
    regions: Regions
    tables: PropertyTables


class _Unreadable(Exception):
    """A text has faults, which are this exception's arguments."""


def read_property(source: Source) -> Property:
    """Reads a property into exact bounds and conditions. Raises `SpecError` for its faults."""
    try:
        return _read(source.text)
    except _Unreadable as error:
        raise SpecError(source, [fault.located(source.text) for fault in error.args]) from None


@lru_cache(maxsize=1)  # the command and the prover read the same text again, under other names
def _read(text: str) -> Property:
    names, assertions, faults = DeclaredTensors(), list[Assertion](), list[Misread]()
    try:
        for form, end in commands(text):
            try:
                assertions += [(part, form.start, end) for part in _command(names, form)]
            except Misread as fault:
                faults.append(fault)
                # What follows a bad declaration would only repeat its fault.
                if form[:1] != ["assert"] or len(faults) >= _MOST_FAULTS:
                    break
    except Misread as fault:
        faults.append(fault)
    if not faults and not any(tensor.role == "input" for tensor in names.tensors.values()):
        hint = "declare one, as in `(declare-const X_0 Real)`"
        faults.append(Misread("the property has no input", 0, hint=hint))
    if faults:
        raise _Unreadable(*faults)
    regions = Regions(assertions)
    return Property(names, regions, PropertyTables(regions))


def _command(names: DeclaredTensors, form: Bracketed) -> tuple[Node, ...]:
    """Returns the formulas that it asserts."""
    head = form[0] if form and type(form[0]) is str else None
    if head == "assert":
        if len(form) != 2:
            raise Misread("`assert` takes one formula", form.start, 0)
        return AssertionReader(names, form).conjuncts()
    if head in ("declare-const", "declare-fun"):
        names.declare_constant(form)
    elif head == "declare-network":
        names.declare_network(form)
    elif head == "vnnlib-version":
        if len(form) != 2 or type(form[1]) is not str or not _VERSION.fullmatch(form[1]):
            raise Misread("only versions 1 and 2 of VNN-LIB are supported", form.start, 1)
    elif head is None:
        raise Misread("expected a command, such as `assert`", form.start, 0)
    elif head not in _IGNORED:
        message = f"the command {quoted(head)} is not supported"
        raise Misread(message, form.start, 0, nearest(head, _COMMANDS))
    return ()
