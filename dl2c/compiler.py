"""The driver.

spec text  --frontend-->  formulas as SSA  --passes-->  losses as SSA  --backend-->  Python
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from dl2c import logics
from dl2c.backend import BACKENDS, RESERVED_NAMES, write_module
from dl2c.diagnostics import Diagnostic, Fault, Source, Span, SpecError
from dl2c.frontend import lower_spec, parse_logic
from dl2c.ir.node import Node
from dl2c.ir.printer import show
from dl2c.ir.rule import LogicChoice, Rule, Spec
from dl2c.ir.verify import verify
from dl2c.logics import Logic
from dl2c.passes.cse import cse
from dl2c.passes.desugar import desugar
from dl2c.passes.expand_linf import expand_linf
from dl2c.passes.extract_domains import extract_domains
from dl2c.passes.lint import lint
from dl2c.passes.lower_augment import lower_augment
from dl2c.passes.lower_logic import lower_logic
from dl2c.passes.nnf import nnf

Pass = Callable[[Rule, Logic], Rule]


def _on_graph(rewrite: Callable[[list[Node], Logic], list[Node]]) -> Pass:
    return lambda rule, logic: rule.transform(lambda roots: rewrite(roots, logic))


PASSES: dict[str, Pass] = {
    "frontend": lambda rule, _: rule,
    "desugar": _on_graph(desugar),
    "nnf": _on_graph(nnf),
    "extract-domains": extract_domains,
    "expand-linf": _on_graph(expand_linf),
    "lower-logic": lambda rule, logic: (lower_augment if rule.is_augment else lower_logic)(
        rule, logic
    ),
    "cse": lambda rule, _: rule.transform(cse),
}


def read(path: Path) -> Source:
    try:
        return Source(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode("utf-8-sig").split("\n")
        source = Source(error.object.decode("utf-8-sig", "replace"), str(path))
        span = Span(len(before), len(before[-1]) + 1)
        hint = "save the file with the encoding UTF-8"
        raise SpecError(source, [Diagnostic("this is not UTF-8 text", span, hint)]) from None


def optimise(source: Source, logic: str | None = None, until: str = "cse") -> Spec:
    """The spec after pass `until`. `logic` serves the constraints that name none."""
    if until not in PASSES:
        raise ValueError(f"there is no pass {until!r}; the passes are {', '.join(PASSES)}")
    default, spec = _logic_option(logic), _frontend(source)
    rules, faults = [], []
    for rule in spec.rules:
        try:
            chosen = logics.distance() if rule.is_augment else logics.resolve(rule.logic or default)
            for name, run in PASSES.items():
                rule = run(rule, chosen)
                verify(rule)
                if name == until:
                    break
            rules.append(rule)
        except Fault as fault:
            faults.append(replace(fault.diagnostic, span=fault.span or rule.span))
    if faults:
        raise SpecError(source, faults)
    return replace(spec, rules=tuple(rules))


def check(source: Source, logic: str | None = None) -> list[Diagnostic]:
    """The warnings about a spec. Raises `SpecError` if it has errors."""
    spec = optimise(source, logic, until="extract-domains")
    if any(rule.is_augment for rule in spec.rules):
        optimise(source, logic, until="lower-logic")  # which finds the faults of an `augment`
    return [warning for rule in spec.rules for warning in lint(rule)]


def to_ir(source: Source, logic: str | None = None, until: str = "cse") -> str:
    return "\n".join(show(rule) for rule in optimise(source, logic, until).rules)


def to_python(source: Source, backend: str = "auto", logic: str | None = None) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    spec = optimise(source, logic)
    with _deep_recursion():
        return write_module(spec, backend, logic, simplify=cse)


@lru_cache(maxsize=1)  # a command checks a spec, then compiles it
def _frontend(source: Source) -> Spec:
    with _deep_recursion():
        return lower_spec(source, RESERVED_NAMES)


def _logic_option(text: str | None) -> LogicChoice:
    choice = logics.DEFAULT if text is None else parse_logic(text)
    try:
        logics.resolve(choice)
    except Fault as fault:
        raise ValueError("; ".join(filter(None, [fault.message, fault.hint]))) from None
    return choice


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """Room for the deepest nesting that the frontend accepts."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 10_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
