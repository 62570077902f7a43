"""Lowers a property to a query for a counterexample, and a constraint that says there is none."""

from collections.abc import Sequence

from dl2c.diagnostics import Diagnostic, Fault, Source, Span, SpecError
from dl2c.frontend.outside import Bindings
from dl2c.frontend.vnnlib.declarations import DEFAULT_MODEL
from dl2c.frontend.vnnlib.points import Point, between, whole
from dl2c.frontend.vnnlib.reader import Property, read_property
from dl2c.frontend.vnnlib.syntax import span_at
from dl2c.ir import ops
from dl2c.ir.node import Node, located
from dl2c.ir.rule import ConstraintRule, Declaration, Part, QueryRule, Rule, Spec
from dl2c.ir.types import BOOL, INT, REAL, Type

CONSTRAINT = "safe"


def lower_property(source: Source, bindings: Bindings | None = None) -> Spec:
    """With `bindings`, only the query is lowered."""
    read = read_property(source)
    span = span_at(source.text, next(iter(read.names.tensors.values())).start)
    try:
        with located(span):
            models = _model_names(read, bindings)
            rules = [_query(Point(source, read, models, ()), span)]
            if bindings is None:
                boxes = len(read.regions.union)
                point = Point(source, read, models, (boxes,) if boxes else ())
                rules.insert(0, _constraint(point, span))
    except Fault as fault:
        raise SpecError(source, [Diagnostic(fault.message, span, fault.hint)]) from None
    output = Type(REAL, (), True)
    declared = {name: Declaration(name, "model", "real", output, span) for name in models.values()}
    return Spec(source, declared, tuple(rules))


def _model_names(read: Property, bindings: Bindings | None) -> dict[str, str]:
    """A query with one model finds it as `N` too, whatever the file calls it."""
    models = {network.model: network.model for network in read.names.networks.values()}
    if bindings and len(models) == 1:
        (own,) = models
        for name in [name for name in (own, DEFAULT_MODEL) if name in bindings.names()][:1]:
            try:
                bindings.kind(name)  # so that a call with the other name compiles again
            except ValueError as error:
                raise Fault(str(error)) from None
            models[own] = name
    return models


def _query(point: Point, span: Span) -> Rule:
    """Each restart searches one box of a union, which the variable `_region` chooses."""
    parts = [*point.outer_bounds(), *point.conditions()]
    asked = [*point.definitions, *(whole(part.holds) for part in parts)]
    variables = point.variables
    if boxes := len(point.regions.union):
        choice = ops.variable(key="_region*", type=Type(REAL, (1,), True))
        row = ops.cast(ops.minimum(choice, boxes - 1), dtype=INT)
        variables = [choice, *variables]
        asked += [between(choice, *(ops.constant(end, REAL) for end in (0, boxes)))]
        asked += map(whole, [*point.in_boxes(row), *point.in_conditions(row)])
        # The answer is checked against the union as written, whichever box led to it.
        every = ops.iota(size=boxes)
        inside = [ops.all_(x, over=x.shape[1:]) for x in point.in_boxes(every)]
        union = ops.any_(ops.and_(*inside, *point.in_conditions(every)), over=(boxes,))
        parts.append(Part((point.label(*point.regions.union_at),), union, union))
    inputs = [x for x in point.values if x.role == "input"]
    others = [x for x in point.values if x.role != "input"]
    body = ops.forall(ops.not_(_all_of(asked)), *variables)
    parts = parts or [Part(("true",), _true(), _true())]
    return QueryRule(
        name="query",
        span=span,
        body=body,
        parts=tuple(parts),
        names=tuple(tensor.name for tensor in inputs),
        unknowns=tuple(map(point.shaped, inputs)),
        returned=tuple(map(point.shaped, others)),
    )


def _constraint(point: Point, span: Span) -> Rule:
    """It searches one point in each box of a union, and the loss counts them all."""
    lead = point.lead
    domain = [*point.definitions, *(part.holds for part in point.outer_bounds())]
    unsafe = [whole(part.holds, len(lead)) for part in point.conditions()]
    if lead:
        every = ops.iota(size=lead[0])
        domain += map(whole, point.in_boxes(every))
        unsafe = [*unsafe, *point.in_conditions(every)]
        unsafe = [ops.any_(ops.and_(*unsafe), over=lead)] if unsafe else []
    body = ops.forall(ops.not_(_all_of([*domain, *unsafe])), *point.variables)
    parts = (Part(("no counterexample",), body, _true()),)
    return ConstraintRule(name=CONSTRAINT, span=span, body=body, parts=parts)


def _true() -> Node:
    return ops.holds(ops.constant(True, BOOL))


def _all_of(formulas: Sequence[Node]) -> Node:
    return ops.and_(*formulas) if formulas else _true()
