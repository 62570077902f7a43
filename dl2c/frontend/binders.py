"""Lowers quantifiers, their variables, and whatever follows an `in`."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

from lark import Token, Tree

from dl2c.diagnostics import Fault
from dl2c.frontend import (
    expressions,
    fields,
    indexing,
    membership,
    quantifiers,
    shortlist,
)
from dl2c.frontend.context import Context
from dl2c.frontend.inlining import called_builtin
from dl2c.frontend.parser import span_of, unquoted
from dl2c.frontend.values import Value, as_number, describe, of_size, unmasked
from dl2c.frontend.visiting import each, visiting
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.record_types import RecordType
from dl2c.ir.types import INT, REAL

_LowerFormula = Callable[[Context, Tree], Node]


def collection(context: Context, value: Value, tree: Tree) -> membership.Collection:
    """Lowers the set, range or tensor after `in`. `value` is what stands before it."""
    reader = context.statement.reader
    with visiting(context, tree):
        if tree.data == "set":
            return membership.of_items(expressions.compared(context, tree.children, value))
        if tree.data == "formula":
            hint = "write `[low, high]` for a closed interval, `{a, b}` for a set, or `a < t < b`"
            raise Fault("round brackets make neither an interval nor a set", hint)
        if called_builtin(context, tree) == "range":
            ends = each(context, expressions.term, tree.children[1:])
            return membership.of_range(context, value, ends)
        is_written = tree.data == "list" and len(tree.children) == 2
        found = (
            membership.IntervalSet(*expressions.compared(context, tree.children, value))
            if is_written
            else membership.of_tensor(context, expressions.term(context, tree))
        )
        if not found.ends or any((x.integer or x).dtype is not INT for x in (value, *found.ends)):
            return found
        a, b = map(reader.text, tree.children) if is_written else _ends(reader.text(tree))
        message = "a pair after `in` is an interval, which also holds all that lies between"
        hint = f"write `{{{a}, {b}}}` for these two alone, or `{a} <= t <= {b}` for the interval"
        if all(end.is_label for end in found.ends) or (value.scores and not is_written):
            reader.refuse(message, hint)
        elif not is_written:
            reader.warn(message, hint, tree)
        return found


def _ends(pair: str) -> tuple[str, str]:
    return f"{pair}[0]", f"{pair}[1]"


def searched(context: Context, binder: Any) -> tuple[str, quantifiers.Searched]:
    """Returns the name and variable of a binder such as `int k[3] in [0, 5]`, with its bounds."""
    (name,), (*parts, bound) = names_of(binder), binder.children
    with visiting(context, binder):
        variable = (_like if binder.data == "searched_like" else _typed)(context, *parts)
        if bound:
            written = collection(context, variable.value, bound).formula(context, variable.value)
            variable.assumed.append(written)
    return name, variable


def names_of(binder: Any) -> list[str]:
    """Returns the variables that a binder brings in."""
    head = binder.children[binder.data in ("searched", "searched_scalar")]
    return [str(name) for name in ([head] if isinstance(head, Token) else head.children)]


def _typed(
    context: Context, kind: Token | None, name: Token, sizes: Tree | None = None
) -> quantifiers.Searched:
    is_declared = kind and kind in context.statement.known_names()
    record = context.statement.lookup(kind) if kind and is_declared else None
    if not isinstance(record, RecordType):
        shape = expressions.shape(context, sizes) if sizes else ()
        return quantifiers.searched(context, str(name), shape, str(kind or "real"))
    if sizes:
        raise Fault("a record is one row, so it takes no shape", f"write `{kind} {name}`")
    variable = quantifiers.searched(context, str(name), (record.width,), record=record)
    return variable._replace(assumed=fields.possible(context, variable.value, record.fields, None))


def _like(context: Context, name: Token, tree: Tree, excepted: Any) -> quantifiers.Searched:
    """Returns the variable of `z like x except ...`, with the formulas that restrict it."""
    base = unmasked(expressions.term(context, tree), "copied by `like`")
    as_number(base)  # which refuses `any`
    kind = str(base.dtype) if base.dtype is not REAL or base.kind != "prob" else "prob"
    variable = quantifiers.searched(context, str(name), base.shape, kind, base.record)
    row = replace(variable.value, kind=base.kind)
    if not base.record:
        if excepted:
            raise Fault(
                f"`except` names fields of a record, but this is {describe(base)}",
                "declare a `record`, or fix elements, as in `z[1:] = x[1:] -> ...`",
            )
        return variable._replace(value=row)
    free = base.record.fields
    if excepted:
        names = dict.fromkeys(map(unquoted, excepted.children))
        free = tuple(fields.named(base.record, name) for name in names)
    return variable._replace(assumed=fields.possible(context, row, free, excepted and base))


def quantified(
    context: Context,
    formula: _LowerFormula,
    word: Any,
    top: Tree | None,
    binders: Tree,
    guard: Tree | None,
    body: Tree,
) -> Node:
    """Lowers a `forall` or an `exists`, whose variables may be finite, searched or both.

    `formula` lowers the guard and the body. The other arguments are the parts of the parse tree.
    """
    universal, outer = word.type == "FORALL", context
    variables: list[Node] = []
    limits: list[Value] = []
    bounds: list[Node] = []
    finite: set[str] = set()
    for binder in binders.children:
        if binder.data != "finite":
            for use in binder.find_data("name"):
                if use.children[0] in finite:
                    raise Fault(
                        f"a searched variable's bound cannot depend on `{use.children[0]}`",
                        "give the variable one more axis, and a bound for each index",
                        span_of(use),
                    )
            name, variable = searched(replace(context, axes=outer.axes), binder)
            values = {name: variable.value}
            variables.append(variable.node)
            bounds += variable.assumed
        else:
            with visiting(context, binder):
                context, values, more = _finite_variables(context, binder)
            limits += more
            finite.update(values)
        for name, value in values.items():
            context = context.bind(name, replace(value, node=value.node.named(name)))

    over = tuple(axis.size for axis in context.axes[len(outer.axes) :])
    if guard and not over:
        raise Fault(
            "a searched variable takes no guard",
            "write the condition as an implication: `forall z[...]: condition -> ...`",
            span_of(guard),
        )
    if guard or limits or bounds or not universal:
        context = replace(context, conditional=True)
    if top:
        if variables or not universal or body.data != "implication":
            hint = "write `forall top 4 i in range(T): antecedent -> conclusion`"
            raise Fault("`top` needs a finite `forall` whose body is an implication", hint)
        names = [name for binder in binders.children for name in names_of(binder)]
        return _shortlisted(outer, context, formula, names, limits, guard, body, _count(outer, top))
    result, *mask = _guarded(context, formula, limits, guard, body)
    if over:
        result = (ops.all_ if universal else ops.any_)(result, *mask, over=over)
    if bounds:
        result = ops.implies(ops.and_(*bounds), result) if universal else ops.and_(*bounds, result)
    return (ops.forall if universal else ops.exists)(result, *variables) if variables else result


def _guarded(
    context: Context, formula: _LowerFormula, limits: list[Value], guard: Tree | None, body: Tree
) -> list[Node]:
    """Returns the body, then the mask of admitted bindings if there is one."""
    parts = each(context, formula, [guard, body] if guard else [body])
    flags = [ops.to_rank(flag.at(context.axes), len(context.axes)) for flag in limits]
    flags += [ops.crisp(parts[0])] if guard else []
    return [parts[-1], reduce(ops.both, flags)] if flags else [parts[-1]]


def _count(context: Context, tree: Tree) -> int:
    count = expressions.term(context, tree).size
    if not isinstance(count, int) or count < 1:
        raise Fault("the number after `top` must be a constant of at least 1", span=span_of(tree))
    return count


def _shortlisted(
    outer: Context,
    context: Context,
    formula: _LowerFormula,
    names: list[str],
    limits: list[Value],
    guard: Tree | None,
    body: Tree,
    count: int,
) -> Node:
    """Lowers `forall top k`, once for the loss and once for the verdict."""
    antecedent, *mask = _guarded(context, formula, limits, guard, body.children[0])
    inner, versions = context.axes[len(outer.axes) :], []
    for chosen, select, flag in shortlist.choices(
        outer, inner, antecedent, next(iter(mask), None), count
    ):
        selected = {name: select(expressions.named(context, name)) for name in names}
        chosen = replace(chosen, names={**chosen.names, **selected}, conditional=True)
        parts = _guarded(chosen, formula, [flag, *map(select, limits)], guard, body)
        versions.append(ops.all_(*parts, over=(chosen.axes[-1].size,)))
    # An unknown antecedent ranks first in the loss's list, so that list joins the verdict.
    return ops.shortlisted(versions[0], ops.and_(*versions))


def _finite_variables(
    context: Context, binder: Any
) -> tuple[Context, dict[str, Value], list[Value]]:
    """Returns the context with a new axis, the binder's variables, and their guards."""
    (head, domain), names = binder.children, names_of(binder)
    is_row = not isinstance(head, Token)
    context, value, guards = _finite_variable(context, None if is_row else names[0], domain)
    if not is_row:
        return context, {names[0]: value}, guards
    if len(set(names)) < len(names):
        raise Fault("two of these variables have one name")
    if value.shape[:1] != (len(names),):
        raise Fault(
            f"{len(names)} variables cannot unpack a row of type {describe(value)}",
            f"range over a tensor of shape [n, {len(names)}], such as `[[0, 1], [1, 2]]` for pairs",
        )
    items = {x: indexing.index(context, value, [of_size(i)]) for i, x in enumerate(names)}
    return context, items, guards


def _finite_variable(
    context: Context, name: str | None, domain: Tree
) -> tuple[Context, Value, list[Value]]:
    if called_builtin(context, domain) == "range":
        ends = each(context, expressions.term, domain.children[1:])
        value, guards = quantifiers.over_range(context, ends)
        return replace(context, axes=(*context.axes, value.axes[0])), value, guards
    value, axis, guards = quantifiers.over_tensor(context, expressions.term(context, domain))
    if name and domain.data == "list" and len(domain.children) == 2:
        pair = ", ".join(map(context.statement.reader.text, domain.children))
        context.statement.reader.refuse(
            f"`{name} in [{pair}]` can mean two values or an interval",
            f"write `{name} in {{{pair}}}` for the two values, "
            f"or `{name}{sizes.show(value.shape)} in [{pair}]` to search the interval",
        )
    return replace(context, axes=(*context.axes, axis)), value, guards
