"""Lowers expression trees: checks names, types and shapes, and builds their nodes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

from lark import Tree

from dl2c.diagnostics import Fault, nearest
from dl2c.frontend import (
    arithmetic,
    atoms,
    builtins,
    indexing,
    membership,
    models,
    quantifiers,
    shortlist,
)
from dl2c.frontend.builtins import BUILTINS, CONSTANTS
from dl2c.frontend.context import Context, Model, as_size
from dl2c.frontend.inlining import inline, named_symbol
from dl2c.frontend.parser import number, span_of
from dl2c.frontend.truths import closed
from dl2c.frontend.values import Value, apply, as_number, describe, literal
from dl2c.frontend.visiting import TooLarge, each, visiting
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape
from dl2c.ir.types import ANY, BOOL, INT, REAL

MAX_ELEMENTS = 2**31 - 1


def formula(context: Context, tree: Tree) -> Node:
    """`tree` as a formula, with one axis for each quantifier around it."""
    with visiting(context, tree):
        if inlined := inline(context, tree, formula, is_formula=True):
            return inlined
        if (
            tree.data == "call"
            and len(tree.children) == 3
            and _is_builtin(context, tree.children[0], "class")
        ):
            scores, label = each(context, term, tree.children[1:])  # as the original DL2 writes it
            return atoms.compare(context, "=", BUILTINS["class"](scores), label)
        if tree.data in _FORMULAS:
            return _FORMULAS[tree.data](context, *tree.children)
        return closed(context, atoms.as_truths(context, term(context, tree)))


def term(context: Context, tree: Tree) -> Value:
    with visiting(context, tree):
        value = inline(context, tree, term, is_formula=False) or _TERMS[tree.data](
            context, *tree.children
        )
        value = value.read() if isinstance(value, models.Inner) else value
        count = sizes.count(size for size in value.node.shape if sizes.is_static(size))
        if count > MAX_ELEMENTS:
            raise TooLarge(f"this term has {count:,} elements a sample; at most 2^31 - 1 fit")
        return value


def shape(context: Context, tree: Tree) -> Shape:
    result = []
    for item in tree.children:
        with visiting(context, item):
            result.append(as_size(term(context, item), "a size"))
            if sizes.at_most(result[-1], -1):
                raise Fault("a size cannot be negative", "name a size that varies, as in `[T, 3]`")
    return tuple(result)


# Formulas


def _operands(context: Context, trees: Sequence[Tree]) -> list[Node]:
    return each(replace(context, conditional=True), formula, trees)


def _rules(context: Context, *trees: Tree) -> Node:
    node = ops.and_(*each(context, formula, trees))
    context.statement.listed[node] = list(trees)
    return node


def _negation(context: Context, tree: Tree) -> Node:
    return ops.not_(*_operands(context, [tree]))


def _implication(context: Context, *trees: Tree) -> Node:
    return reduce(lambda then, given: ops.implies(given, then), _operands(context, trees)[::-1])


def _equivalence(context: Context, *trees: Tree) -> Node:
    return reduce(lambda a, b: ops.iff(a, b), _operands(context, trees))


def _chain(context: Context, children: Sequence[Any]) -> list[tuple[str, Value, Value]]:
    sides = pairwise(each(context, term, children[::2]))
    return [(str(relation), *pair) for relation, pair in zip(children[1::2], sides, strict=True)]


def _collection(context: Context, value: Value, tree: Tree) -> membership.Collection:
    """What stands after `in`, where `value` stands before it."""
    with visiting(context, tree):
        if tree.data == "set":
            return membership.of_items(each(context, term, tree.children))
        if tree.data == "list" and len(tree.children) == 2:
            return membership.Interval(*each(context, term, tree.children))
        if tree.data == "call" and _is_builtin(context, tree.children[0], "range"):
            return membership.of_range(context, value, each(context, term, tree.children[1:]))
        return membership.of_tensor(context, term(context, tree))


def _member(context: Context, inside: Tree, collection: Tree) -> Node:
    value = term(context, inside)
    return _collection(context, value, collection).formula(context, value)


def _member_mask(context: Context, inside: Tree, collection: Tree) -> Value:
    value = term(context, inside)
    return _collection(context, value, collection).mask(context, value)


def searched(context: Context, binder: Any) -> tuple[str, quantifiers.Searched]:
    """The name and variable of a binder such as `int k[3] in [0, 5]`, with its bounds."""
    kind, name, *sizes, bound = binder.children
    with visiting(context, binder):
        own = shape(context, *sizes) if sizes else ()
        variable = quantifiers.searched(context, str(name), own, str(kind or "real"))
        if bound:
            written = _collection(context, variable.value, bound).formula(context, variable.value)
            variable.assumed.append(written)
    return str(name), variable


def _comparisons(context: Context, chain: list[tuple[str, Value, Value]]) -> Node:
    return ops.and_(*(atoms.compare(context, *link) for link in chain))


def _quantifier(
    context: Context, word: Any, top: Tree | None, binders: Tree, guard: Tree | None, body: Tree
) -> Node:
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
            value = variable.value
            variables.append(variable.node)
            bounds += variable.assumed
        else:
            name = str(binder.children[0])
            with visiting(context, binder):
                context, value, more = _finite_variable(context, binder.children[1])
            limits += more
            finite.add(name)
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
        names = [str(binder.children[0]) for binder in binders.children]
        return _shortlisted(outer, context, names, limits, guard, body, _count(outer, top))
    result, *mask = _guarded(context, limits, guard, body)
    if over:
        result = (ops.all_ if universal else ops.any_)(result, *mask, over=over)
    if bounds:
        result = ops.implies(ops.and_(*bounds), result) if universal else ops.and_(*bounds, result)
    return (ops.forall if universal else ops.exists)(result, *variables) if variables else result


def _guarded(context: Context, limits: list[Value], guard: Tree | None, body: Tree) -> list[Node]:
    """The body, then the mask of admitted bindings if there is one."""
    parts = each(context, formula, [guard, body] if guard else [body])
    flags = [ops.to_rank(flag.at(context.axes), len(context.axes)) for flag in limits]
    flags += [ops.crisp(parts[0])] if guard else []
    return [parts[-1], reduce(ops.both, flags)] if flags else [parts[-1]]


def _count(context: Context, tree: Tree) -> int:
    count = term(context, tree).size
    if not isinstance(count, int) or count < 1:
        raise Fault("the number after `top` must be a constant of at least 1", span=span_of(tree))
    return count


def _shortlisted(
    outer: Context,
    context: Context,
    names: list[str],
    limits: list[Value],
    guard: Tree | None,
    body: Tree,
    count: int,
) -> Node:
    antecedent, *mask = _guarded(context, limits, guard, body.children[0])
    inner, versions = context.axes[len(outer.axes) :], []
    for chosen, select, flag in shortlist.choices(
        outer, inner, antecedent, next(iter(mask), None), count
    ):
        selected = {name: select(_name(context, name)) for name in names}
        chosen = replace(chosen, names={**chosen.names, **selected}, conditional=True)
        parts = _guarded(chosen, [flag, *map(select, limits)], guard, body)
        versions.append(ops.all_(*parts, over=(chosen.axes[-1].size,)))
    # An unknown antecedent ranks first in the loss's list, so that list joins the verdict.
    return ops.shortlisted(versions[0], ops.and_(*versions))


def _finite_variable(context: Context, domain: Tree) -> tuple[Context, Value, list[Value]]:
    callee, *arguments = domain.children if domain.data == "call" else [domain]
    if domain.data == "call" and _is_builtin(context, callee, "range"):
        value, guards = quantifiers.over_range(context, each(context, term, arguments))
        axis = value.axes[0]
    else:
        value, axis, guards = quantifiers.over_tensor(context, term(context, domain))
    return replace(context, axes=(*context.axes, axis)), value, guards


_FORMULAS: dict[str, Callable[..., Node]] = {
    "formula": _rules,
    "conjunction": lambda context, *trees: ops.and_(*_operands(context, trees)),
    "disjunction": lambda context, *trees: ops.or_(*_operands(context, trees)),
    "implication": _implication,
    "iff": _equivalence,
    "not_": _negation,
    "comparison": lambda context, *children: _comparisons(context, _chain(context, children)),
    "interval": _member,
    "quantifier": _quantifier,
}


# Terms


def _is_builtin(context: Context, tree: Tree | None, name: str) -> bool:
    return bool(tree and tree.data == "name" and tree.children == [name]) and not context.lookup(
        name
    )


def _name(context: Context, name: str) -> Value:
    symbol = context.lookup(name)
    if isinstance(symbol, Value):
        return symbol
    if symbol or name in BUILTINS:
        raise Fault(f"`{name}` must be called", f"write `{name}(...)`")
    if name in CONSTANTS:
        return CONSTANTS[name]()
    if name == "range":
        raise Fault("`range` can only follow `in` in a quantifier")
    hint = nearest(name, {*context.names, *context.statement.known_names()}, BUILTINS)
    if (bound := context.statement.bound) is not None:
        hint = f"{hint or 'bind it;'} what is bound is {', '.join(bound) or 'nothing'}"
    raise Fault(f"unknown name `{name}`", hint or "declare it as a `model`, `input` or `param`")


def _number(context: Context, token: str) -> Value:
    fits = token.isdigit() and len(token) < 20 and int(token) < 2**63
    return literal(int(token), INT) if fits else literal(number(token), REAL)


def _string(context: Context, token: str) -> Value:
    raise Fault("a string can only name a layer or a weight")


def _operators(context: Context, *children: Any) -> Value:
    result, *others = each(context, term, children[::2])
    for operator, other in zip(children[1::2], others, strict=True):
        result = arithmetic.OPERATORS[operator.type](result, other)
    return result


def _call(context: Context, callee: Tree, *arguments: Tree) -> Value | models.Inner:
    if callee.data == "attribute" and callee.children[1] in ("layer", "weight", "attention"):
        if [tree.data for tree in arguments] != ["string"]:
            raise Fault(f'`.{callee.children[1]}` takes a name in quotes, such as "features.3"')
        owner, what = callee.children
        return _inner(context, owner, str(what), str(arguments[0].children[0])[1:-1])
    symbol = named_symbol(context, callee)
    if isinstance(symbol, Model):
        return models.call(symbol, each(context, term, arguments), context.statement.dialect)
    name = str(callee.children[0])
    if symbol or callee.data != "name" or name not in BUILTINS:
        raise Fault(
            f"a term of type {describe(term(context, callee))} cannot be called",
            "index with square brackets, and multiply with `*`",
        )
    return _call_builtin(context, name, list(arguments))


def _call_builtin(context: Context, name: str, arguments: list[Tree]) -> Value:
    keywords = {}
    last = arguments[-1].children if arguments and arguments[-1].data == "comparison" else []
    if last[1:2] == ["="] and len(last) == 3 and last[0].children in (["axis"], ["dim"]):
        keywords["axis"] = term(context, arguments.pop().children[2])
    spread = {"reshape": 1, "concat": 0}.get(name)  # these also take their items as one list
    if spread is not None and arguments[spread:] and arguments[spread].data == "list":
        if (
            name == "concat"
            and len(arguments) == 2
            and term(context, arguments[1]).size is not None
        ):
            keywords["axis"] = term(context, arguments.pop())
        if len(arguments) == spread + 1:
            arguments[spread:] = arguments[spread].children
    values = each(context, term, arguments)
    signature = inspect.signature(BUILTINS[name])
    try:
        signature.bind(*values, **keywords)
    except TypeError:
        usage = ", ".join(str(p).split(":")[0].split("=")[0] for p in signature.parameters.values())
        raise Fault(f"wrong arguments for `{name}`", f"write `{name}({usage})`") from None
    for value in values:
        if value.dtype is ANY:
            as_number(value)
    return BUILTINS[name](*values, **keywords)


def _attribute(context: Context, owner: Tree, name: str) -> Value | models.Inner:
    if name in ("p", "logp"):
        convert = builtins.probabilities if name == "p" else builtins.log_probabilities
        return convert(term(context, owner))
    inner = _inner(context, owner, "layer", str(name))
    if name not in inner.model.parts["layer"] and not inner.model.bindings:
        raise Fault(
            f"`{inner.model.declaration.name}` declares no layer `{name}`",
            nearest(name, ["p", "logp", *inner.model.parts["layer"]])
            or f'declare it after the model, as in `, {name}[32]`, or write `.layer("{name}")`',
        )
    return inner


def _inner(context: Context, owner: Tree, what: str, name: str) -> models.Inner:
    symbol = named_symbol(context, owner)
    if what == "weight":
        if not isinstance(symbol, Model):
            raise Fault("only a model has weights", 'write `N.weight("fc.weight")`')
        return models.Inner(symbol, what, name, None)
    result = term(context, owner)
    if not result.call:
        raise Fault("only the result of a model has layers", "a term has `.p` and `.logp`")
    model = context.statement.lookup(result.call["model"])
    assert isinstance(model, Model)
    return models.Inner(model, what, name, result, context.statement.dialect)


def _index(context: Context, base: Tree, *subscripts: Tree) -> Value:
    items = each(context, _subscript, subscripts)
    if base.data == "call" and base.children[0].data == "attribute":
        with visiting(context, base):
            value = _call(context, *base.children)
    else:
        value = term(context, base)
    if isinstance(value, models.Inner):
        value = value.read(indexing.consumed_axes(items))
    return indexing.index(context, value if value.dtype is not ANY else as_number(value), items)


def _subscript(context: Context, tree: Tree) -> indexing.Item:
    if tree.data == "slice":
        return indexing.Slice(*(term(context, end) if end else None for end in tree.children))
    if tree.data == "ellipsis":
        return Ellipsis
    return None if _is_builtin(context, tree, "None") else term(context, tree)


def _norm(context: Context, inside: Tree, close: str) -> Value:
    name = {"∞": "normInf", "f": "normInf", "1": "norm1", "₁": "norm1"}.get(close[-1], "norm2")
    return BUILTINS[name](term(context, inside))


def _flag(context: Context, tree: Tree) -> Value:
    value = term(context, tree)
    if value.dtype is BOOL:
        return value
    if value.kind != "prob":
        atoms.as_truths(context, value)
    return apply(lambda p: ops.lt(0.5, p), value)


def _connective(join: Callable[[Node, Node], Node], order: int = 1) -> Callable[..., Value]:
    return lambda context, *trees: reduce(
        lambda a, b: apply(join, a, b), each(context, _flag, trees)[::order]
    )


def _masks(chain: list[tuple[str, Value, Value]]) -> Value:
    links = [atoms.compare_elements(*link) for link in chain]
    return reduce(lambda a, b: apply(ops.both, a, b), links)


def _quantifier_flag(context: Context, *children: Any) -> Value:
    flag = ops.crisp(_quantifier(context, *children))
    varying = [index for index, size in enumerate(flag.shape) if size != 1]
    return Value(ops.view(flag, axes=tuple(varying)), tuple(context.axes[i] for i in varying))


# Where a number or a mask is wanted, comparisons and connectives act element by element.
_TERMS: dict[str, Callable[..., Value | models.Inner]] = {
    "name": _name,
    "number": _number,
    "string": _string,
    "boolean": lambda context, token: literal(token.lower() == "true", BOOL),
    "list": lambda context, *trees: builtins.stack(each(context, term, trees)),
    "set": lambda context, *trees: replace(builtins.stack(each(context, term, trees)), is_set=True),
    "sum": _operators,
    "product": _operators,
    "negative": lambda context, _, tree: arithmetic.negate(term(context, tree)),
    "positive": lambda context, _, tree: as_number(term(context, tree)),
    "power": lambda context, *trees: arithmetic.power(*each(context, term, trees)),
    "call": _call,
    "attribute": _attribute,
    "index": _index,
    "norm": _norm,
    "formula": _connective(ops.both),
    "conjunction": _connective(ops.both),
    "disjunction": _connective(ops.either),
    "implication": _connective(lambda then, given: ops.either(ops.invert(given), then), order=-1),
    "iff": _connective(ops.eq),
    "not_": lambda context, tree: apply(ops.invert, _flag(context, tree)),
    "comparison": lambda context, *children: _masks(_chain(context, children)),
    "interval": _member_mask,
    "quantifier": _quantifier_flag,
}
