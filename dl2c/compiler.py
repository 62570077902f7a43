"""The driver, which takes a spec through the frontend, each pass and the backend.

spec text  --frontend-->  formulas as SSA  --passes-->  losses as SSA  --backend-->  Python
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dl2c import logics
from dl2c.backend import BACKENDS, RESERVED_NAMES, write_module
from dl2c.diagnostics import Diagnostic, Fault, Source, SpecError
from dl2c.frontend import (
    EDITION,
    Bindings,
    Outline,
    Reader,
    lower_spec,
    outline,
    parse,
    parse_logic,
    vnnlib,
)
from dl2c.frontend.imports import read as read
from dl2c.frontend.imports import with_imports as with_imports
from dl2c.ir import graph
from dl2c.ir.node import Node
from dl2c.ir.printer import show
from dl2c.ir.rule import (
    AugmentRule,
    CheckedRule,
    ConstraintRule,
    LogicChoice,
    QueryRule,
    Rule,
    Spec,
)
from dl2c.ir.verify import verify
from dl2c.lint import lint
from dl2c.logics import Logic
from dl2c.passes.desugar import desugar
from dl2c.passes.expand_linf import expand_linf
from dl2c.passes.extract_domains import extract_domains
from dl2c.passes.lower_augment import lower_augment
from dl2c.passes.lower_logic import lower_logic, lower_query
from dl2c.passes.nnf import nnf
from dl2c.passes.roll_up import roll_up_comparisons, roll_up_formulas
from dl2c.passes.share_operands import share_operands

Pass = Callable[[Rule, Logic], Rule]


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    logic: str | None = None  # for the constraints that name none
    dialect: str | None = None
    bindings: Bindings | None = None  # for a query; with them, nothing else is compiled
    overrides: bool = False  # `logic` also replaces each constraint's own `using`
    edition: int = EDITION  # of the language; only stored specs are in an earlier one
    only: str | None = None  # the name of the one rule to compile
    decodes: bool = False  # lowers for `decode`, which needs labels but no loss

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {self.backend!r}")
        if self.dialect not in (None, "dl2lib"):
            raise ValueError(f"the only dialect is 'dl2lib', not {self.dialect!r}")
        if self.edition > EDITION:
            raise ValueError("this spec was stored by a later release of dl2c; upgrade dl2c")


DEFAULTS = Settings()
_TOO_DEEP = Diagnostic(
    "this is nested too deeply to compile", None, "use a quantifier or a tensor in place of a chain"
)


def _on_graph(rewrite: Callable[[list[Node], Logic], list[Node]]) -> Pass:
    """Makes a pass from a function that rewrites a list of roots."""
    return lambda rule, logic: rule.transform(lambda roots: rewrite(roots, logic))


def _lower(rule: Rule, logic: Logic) -> Rule:
    if isinstance(rule, ConstraintRule):
        return lower_logic(rule, logic)
    if isinstance(rule, QueryRule):
        return lower_query(rule, logic)
    assert isinstance(rule, AugmentRule)
    return lower_augment(rule, logic)


def _extract(rule: Rule, logic: Logic) -> Rule:
    return extract_domains(rule, logic) if isinstance(rule, CheckedRule) else rule


PASSES: dict[str, Pass] = {
    "frontend": lambda rule, _: rule,
    "desugar": _on_graph(desugar),
    "nnf": _on_graph(nnf),
    "roll-up": roll_up_comparisons,
    "extract-domains": _extract,
    "roll-up-formulas": roll_up_formulas,
    "share-operands": lambda rule, _: rule.transform(share_operands),
    "expand-linf": _on_graph(expand_linf),
    "lower-logic": _lower,
    "cse": lambda rule, _: rule.transform(graph.merged),
}


def optimise(
    source: Source,
    settings: Settings = DEFAULTS,
    until: str = "cse",
    warnings: list[Diagnostic] | None = None,
) -> Spec:
    """Returns the spec after pass `until`. If `warnings` is given, any are added to it."""
    if until not in PASSES:
        raise ValueError(f"there is no pass {until!r}; the passes are {', '.join(PASSES)}")
    default = _logic_option(settings.logic)
    reader = Reader(source, settings.edition, [] if warnings is None else warnings)
    spec = lower_spec(reader, RESERVED_NAMES, settings.bindings, settings.dialect, settings.only)
    rules, faults = [], []
    for rule in spec.rules:
        if settings.only not in (None, rule.name):
            continue
        if settings.decodes and isinstance(rule, ConstraintRule):
            rule = replace(rule, decodes=True)
        try:
            logic = _logic_of(rule, default, settings.overrides)
            for name, run in PASSES.items():
                before, rule = rule, run(rule, logic)
                if settings.bindings:  # a call is waiting for this query, so only the end counts
                    is_due = name == until
                else:
                    is_due = name == "frontend" or rule.roots != before.roots
                if is_due:
                    verify(rule)
                if name == "extract-domains" and warnings is not None:
                    warnings += lint(rule, logic)
                if name == until:
                    break
            rules.append(rule)
        except Fault as fault:
            faults.append(replace(fault.diagnostic, span=fault.span or rule.span))
        except RecursionError:
            faults.append(replace(_TOO_DEEP, span=rule.span))
    if faults:
        raise SpecError(source, faults)
    return replace(spec, rules=tuple(rules))


def check(source: Source, settings: Settings = DEFAULTS) -> list[Diagnostic]:
    """Returns the warnings about a spec. Raises `SpecError` if it has errors."""
    warnings: list[Diagnostic] = []
    optimise(source, settings, "lower-logic", warnings)
    return warnings


def to_ir(source: Source, settings: Settings = DEFAULTS, until: str = "cse") -> str:
    return "\n".join(show(rule) for rule in optimise(source, settings, until).rules)


def to_python(
    source: Source, settings: Settings = DEFAULTS, warnings: list[Diagnostic] | None = None
) -> str:
    return module_text(optimise(source, settings, warnings=warnings), settings)


def module_text(spec: Spec, settings: Settings) -> str:
    """Returns the Python module for a spec that `optimise` has lowered."""
    stored: dict[str, str | int | None] = {
        "backend": settings.backend,
        "logic": settings.logic,
        "dialect": settings.dialect,
        "edition": settings.edition,
    }
    stored |= {"overrides": True} if settings.overrides else {}
    stored |= {"only": settings.only} if settings.only else {}
    try:
        return write_module(spec, stored, is_read=not settings.bindings)
    except Fault as fault:  # derivatives can pass a limit that the rule itself keeps
        raise SpecError(spec.source, [fault.diagnostic]) from None
    except RecursionError:
        raise SpecError(spec.source, [_TOO_DEEP]) from None


def query_outline(source: Source) -> Outline:
    """Returns the shapes and bounds that a query's text shows before anything is bound."""
    return outline([] if vnnlib.is_vnnlib(source) else parse(source))


def logic_of(rule: Rule, settings: Settings) -> Logic:
    """Returns the logic in which the rule is lowered under these settings."""
    return _logic_of(rule, _logic_option(settings.logic), settings.overrides)


def _logic_of(rule: Rule, default: LogicChoice, overrides: bool) -> Logic:
    if isinstance(rule, QueryRule):  # its logic only measures by how much a conjunct fails
        return logics.dl2(or_="min")
    if not isinstance(rule, ConstraintRule):
        return logics.distance()
    return logics.resolve(default if overrides else rule.logic or default)


def _logic_option(text: str | None) -> LogicChoice:
    choice = logics.DEFAULT if text is None else parse_logic(text)
    try:
        logics.resolve(choice)
    except Fault as fault:
        raise ValueError("; ".join(filter(None, [fault.message, fault.hint]))) from None
    return choice
