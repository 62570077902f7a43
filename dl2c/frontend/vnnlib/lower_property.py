"""Lowers a property to a query for a counterexample, and a constraint that says there is none."""

from collections.abc import Sequence

from dl2c.diagnostics import Diagnostic, Fault, Source, Span, SpecError
from dl2c.frontend.bound_names import Bindings
from dl2c.frontend.vnnlib.declared_tensors import DEFAULT_MODEL
from dl2c.frontend.vnnlib.points import Point, between, whole
from dl2c.frontend.vnnlib.reader import Property, read_property
from dl2c.frontend.vnnlib.syntax import span_at
from dl2c.ir import ops
from dl2c.ir.node import Node, located
from dl2c.ir.rule import ConstraintRule, Declaration, Part, QueryRule, Rule, Spec
from dl2c.ir.types import BOOL, INT, REAL, Type

CONSTRAINT = "safe"
# Each step of a search reads every end of a `union` region, for each of its restarts.
_MOST_UNION_ENDS = 2**14


def lower_property(
    source: Source, bindings: Bindings | None = None, only: str | None = None
) -> Spec:
    """Returns the property's constraint and its query.

    With `bindings`, only the query is lowered. With `only`, just the rule of that name is.
    """
    read = read_property(source)
    span = span_at(source.text, next(iter(read.names.tensors.values())).start)
    try:
        with located(span):
            models = _model_names(read, bindings)
            rules = [_query(Point(source, read, models, ()), span)] if only != CONSTRAINT else []
            if bindings is None and only in (None, CONSTRAINT):
                boxes = len(read.regions.union)
                point = Point(source, read, models, (boxes,) if boxes else ())
                rules.insert(0, _constraint(point, span))
    except Fault as fault:
        raise SpecError(source, [Diagnostic(fault.message, span, fault.hint)]) from None
    output = Type(REAL, (), True)
    declared = {name: Declaration(name, "model", "real", output, span) for name in models.values()}
    return Spec(source, declared, tuple(rules))


def _model_names(read: Property, bindings: Bindings | None) -> dict[str, str]:
    """Returns the name under which each model is bound. A lone one may be bound as `N`."""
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
    conditions = list(point.conditions())
    parts = [*point.outer_bounds(as_checks=True), *conditions]
    asked = [*point.definitions, *(whole(x.holds) for x in (*point.outer_bounds(), *conditions))]
    variables = point.variables
    if boxes := len(point.regions.union):
        over, own = (boxes,), point.in_conditions(ops.iota(size=boxes))
        inside, checked = (
            ops.and_(*(whole(x, 1) for x in point.in_boxes(as_checks=as_checks)))
            for as_checks in (False, True)
        )
        union = ops.any_(ops.and_(checked, *own), over=over)
        parts.append(Part((point.label(*point.regions.union_at),), union, union))
        tensor, *more = point.union_inputs
        if more or boxes * tensor.size > _MOST_UNION_ENDS:
            choice, chosen = _one_box(point, boxes)
            variables, asked = [choice, *variables], asked + chosen
        else:  # the region keeps a point in a box, so only that box's conditions should steer it
            asked.append(ops.any_(inside, over=over))
            asked += [ops.any_(ops.and_(ops.holds(ops.crisp(inside)), x), over=over) for x in own]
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


def _one_box(point: Point, boxes: int) -> tuple[Node, list[Node]]:
    """Returns a variable that chooses a box, and the formulas that keep the point in that box.

    This serves a union that is too large to be a region, or that spans several inputs.
    """
    choice = ops.variable(key="_box*", type=Type(REAL, (1,), True))
    row = ops.cast(ops.minimum(choice, boxes - 1), dtype=INT)
    in_range = between(choice, *(ops.constant(end, REAL) for end in (0, boxes)))
    return choice, [in_range, *map(whole, [*point.in_boxes(row), *point.in_conditions(row)])]


def _constraint(point: Point, span: Span) -> Rule:
    """Returns the constraint. It searches one point in each box, and its loss counts them all."""
    lead = point.lead
    domain = [*point.definitions, *(part.holds for part in point.outer_bounds())]
    unsafe = [whole(part.holds, len(lead)) for part in point.conditions()]
    if lead:
        every = ops.iota(size=lead[0])
        domain += map(whole, point.in_boxes())
        unsafe = [*unsafe, *point.in_conditions(every)]
        unsafe = [ops.any_(ops.and_(*unsafe), over=lead)] if unsafe else []
    body = ops.forall(ops.not_(_all_of([*domain, *unsafe])), *point.variables)
    parts = (Part(("no counterexample",), body, _true()),)
    return ConstraintRule(name=CONSTRAINT, span=span, body=body, parts=parts)


def _true() -> Node:
    return ops.holds(ops.constant(True, BOOL))


def _all_of(formulas: Sequence[Node]) -> Node:
    return ops.and_(*formulas) if formulas else _true()
