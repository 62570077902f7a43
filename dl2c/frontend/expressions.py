"""Lowers terms: checks names, types and shapes, and builds their nodes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lark import Tree

from dl2c.diagnostics import Fault, nearest
from dl2c.frontend import (
    arguments,
    arithmetic,
    builtins,
    categories,
    fields,
    hints,
    indexing,
    models,
)
from dl2c.frontend.builtins import BUILTINS, CONSTANTS, FUNCTIONS
from dl2c.frontend.context import Context, ModelSymbol, as_size
from dl2c.frontend.inlining import called_builtin, inline, named_symbol
from dl2c.frontend.parser import number, unquoted
from dl2c.frontend.values import Value, as_number, describe, literal
from dl2c.frontend.visiting import TooLarge, each, visiting
from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.record_types import RecordType
from dl2c.ir.sizes import Shape
from dl2c.ir.types import ANY, BOOL, INT, REAL
from dl2c.recursion import recursive

MAX_ELEMENTS = 2**31 - 1
# NumPy and PyTorch have these, but after the first argument they would read as comparisons.
_FOREIGN_KEYWORDS = ("min", "max", "low", "high", "keepdim", "keepdims", "ord", "p", "shape")


@recursive
def term(context: Context, tree: Tree) -> Value:
    """Lowers `tree` as a term."""
    with visiting(context, tree):
        value = inline(context, tree, term, is_formula=False) or _lower(context, tree)
        value = value.read() if isinstance(value, models.Inner) else value
        count = sizes.count(size for size in value.node.shape if sizes.is_static(size))
        if count > MAX_ELEMENTS:
            raise TooLarge(f"this term has {count:,} elements a sample; at most 2^31 - 1 fit")
        return value


def _lower(context: Context, tree: Tree) -> Value | models.Inner:
    if tree.data == "attribute":
        return _attribute(context, tree)
    if tree.data not in _TERMS or called_builtin(context, tree) in ("all", "any", "count", "xor"):
        return context.statement.formula_as_term(context, tree)
    return _TERMS[tree.data](context, *tree.children)


def shape(context: Context, tree: Tree) -> Shape:
    result = []
    for item in tree.children:
        with visiting(context, item):
            result.append(as_size(term(context, item), "a size"))
            if sizes.at_most(result[-1], -1):
                raise Fault("a size cannot be negative", "name a size that varies, as in `[T, 3]`")
    return tuple(result)


def named(context: Context, name: str) -> Value:
    """Returns the value that a name stands for, or raises a fault with a hint."""
    symbol = context.lookup(name)
    if isinstance(symbol, Value):
        return symbol
    if isinstance(symbol, RecordType):
        advice = f"declare a row, as in `input x: {name}` or `forall {name} a: ...`"
        raise Fault(f"`{name}` is a record, which is a type", advice)
    if not symbol and name not in CONSTANTS and (choice := categories.alone(context, name)):
        return choice
    if symbol or name in FUNCTIONS:
        raise Fault(f"`{name}` must be called", f"write `{name}(...)`")
    if name in CONSTANTS:
        return CONSTANTS[name]()
    if name == "range":
        raise Fault("`range` can only follow `in`")
    statement = context.statement
    known = {*context.names, *statement.known_names(), *statement.choices, *statement.constraints}
    hint = hints.for_name(name, known, FUNCTIONS)
    if (bound := context.statement.bound) is not None:
        hint = f"{hint or 'bind it;'} what is bound is {', '.join(bound) or 'nothing'}"
    raise Fault(f"unknown name `{name}`", hint or "declare it as a `model`, `input` or `param`")


def _number(context: Context, token: str) -> Value:
    token = token.replace("_", "")
    fits = token.isdigit() and len(token) < 20 and int(token) < 2**63
    return literal(int(token), INT) if fits else literal(number(token), REAL)


def _string(context: Context, token: str) -> Value:
    if choice := categories.alone(context, unquoted(token)):
        return choice
    hint = nearest(unquoted(token), context.statement.choices)
    raise Fault(
        f"{token} is not a label or a category", hint or f"declare it, as in `labels {token}`"
    )


def compared(context: Context, trees: Sequence[Tree], field: Value | None = None) -> list[Value]:
    """Lowers terms that are compared with each other, or with `field`.

    If one of them is a field, a word among the others may name one of its categories.
    """
    lowered: dict[int, Value] = {}
    if context.statement.choices:
        others = [tree for tree in trees if not categories.may_be_one(context, tree)]
        lowered = dict(zip(map(id, others), each(context, term, others), strict=True))
    known = [value.categories for value in (field, *lowered.values()) if value and value.categories]

    def lower(context: Context, tree: Tree) -> Value:
        own = lowered.get(id(tree)) or (known and categories.beside(context, known[0], tree))
        return own or term(context, tree)

    return each(context, lower, trees)


def _set(context: Context, *trees: Tree) -> Value:
    listed = each(context, term, trees)
    items = builtins.stack(listed)
    if len(shared := {item.categories for item in listed}) == 1:
        items = replace(items, categories=shared.pop())
    return replace(items, is_set=True) if items.rank == 1 else items


def _operators(context: Context, *children: Any) -> Value:
    result, *others = each(context, term, children[::2])
    for operator, other in zip(children[1::2], others, strict=True):
        result = arithmetic.OPERATORS[operator.type](result, other)
    return result


def _call(context: Context, callee: Tree, *given: Tree) -> Value | models.Inner:
    if callee.data == "attribute" and callee.children[1] in ("layer", "weight", "attention"):
        if [tree.data for tree in given] != ["string"]:
            raise Fault(f'`.{callee.children[1]}` takes a name in quotes, such as "features.3"')
        owner, what = callee.children
        return _inner(context, owner, str(what), str(given[0].children[0])[1:-1])
    symbol = named_symbol(context, callee)
    if isinstance(symbol, ModelSymbol):
        return _call_model(context, symbol, given)
    name = str(callee.children[0]) if callee.data == "name" else ""
    if symbol or name not in BUILTINS:
        raise Fault(
            f"a term of type {describe(term(context, callee))} cannot be called",
            "index with square brackets, and multiply with `*`",
        )
    return _call_builtin(context, name, given)


def _call_model(context: Context, model: ModelSymbol, given: tuple[Tree, ...]) -> Value:
    positional, by_name = arguments.split(given, context.statement.reader)
    # Calls that differ only in the order of their keywords must be one evaluation.
    keywords = context.statement.memo.setdefault(frozenset(by_name), tuple(by_name))
    values = each(context, term, [*positional, *(by_name[name] for name in keywords)])
    return models.call(model, values, keywords, context.statement.dialect)


def _call_builtin(context: Context, name: str, given: tuple[Tree, ...]) -> Value:
    trees, axis = arguments.without_axis(given)
    signature = inspect.signature(BUILTINS[name])
    usage = ", ".join(str(p).split(":")[0].split("=")[0] for p in signature.parameters.values())
    misuse = Fault(f"wrong arguments for `{name}`", f"write `{name}({usage})`")
    for found in map(arguments.keyword, trees[1:]):
        if found and found[0] in _FOREIGN_KEYWORDS and not context.lookup(found[0]):
            raise misuse
    keywords = {"axis": term(context, axis)} if axis else {}
    spread = {"reshape": 1, "concat": 0}.get(name)  # these also take their items as one list
    if spread is not None and trees[spread:] and trees[spread].data == "list":
        if name == "concat" and len(trees) == 2 and term(context, trees[1]).size is not None:
            keywords["axis"] = term(context, trees.pop())
        if len(trees) == spread + 1:
            trees[spread:] = trees[spread].children
    values = each(replace(context, conditional=True) if name == "where" else context, term, trees)
    try:
        signature.bind(*values, **keywords)
    except TypeError:
        raise misuse from None
    for value in values:
        if value.dtype is ANY:
            as_number(value)
    reader = context.statement.reader
    is_pair = len(values) == 2 and not axis and values[0].rank
    if name in ("min", "max") and is_pair and isinstance(n := values[1].size, int):
        x = reader.text(trees[0])
        reader.refuse(
            f"`{name}` of a tensor and an integer has two readings",
            f"write `{name}({x}, axis={n})` to reduce along that axis, "
            f"or `{name}({x}, {n}.0)` to compare each element with {n}",
        )
        keywords["axis"] = values.pop()
    if name in ("kl", "cross_entropy"):
        _check_distributions(context, name, *values[:2])
    if name == "class":
        _check_scores(context, values[0])
    return BUILTINS[name](*values, **keywords)


def _check_distributions(context: Context, function: str, p: Value, q: Value) -> None:
    if any(a.dtype is INT and not a.weak and a.rank < b.rank for a, b in ((p, q), (q, p))):
        context.statement.reader.refuse(
            f"`{function}` takes two distributions, but one of these is a label",
            "for the cross-entropy with a label `y`, write `-v.logp[y]`",
        )


def _check_scores(context: Context, scores: Value) -> None:
    if scores.kind == "multilabel" and scores.shape[-1:] not in ((), (1,)):
        hint = "write `v[c]` if label c must be on, or `argmax(v)` for the likeliest label"
        raise Fault("the labels of a `multilabel` are independent, so it has no one class", hint)
    if scores.kind == "real" and scores.shape[-1:] == (1,):
        hint = "declare it as `logits[1]` or `prob[1]`, or compare it with its threshold"
        context.statement.reader.refuse("the class of a single real score would always be 0", hint)


def _attribute(context: Context, tree: Any) -> Value | models.Inner:
    owner, name = tree.children[0], unquoted(tree.children[1])
    value, reader = term(context, owner), context.statement.reader
    if value.record:
        return fields.read(value, fields.named(value.record, name))
    model = _model_of(context, value) if value.call else None
    if model and value.dtype is ANY and name in model.results:
        return models.result(model, name, value, context.statement.dialect)
    if name in ("p", "logp"):
        value = as_number(value) if value.dtype is ANY else value
        if value.kind == "logits" and not value.rank and _is_from_a_row(value.node):
            reader.warn(
                "this takes the sigmoid of one logit out of several",
                "write `v.p[k]` for its share of the softmax, or declare it `multilabel`",
                tree,
            )
        return (builtins.probabilities if name == "p" else builtins.log_probabilities)(value)
    if name == "T" and value.dtype is not ANY:
        is_layer = model and (name in model.parts["layer"] or (model.bindings and value.rank < 2))
        if not is_layer:
            return builtins.transpose(value)
    hint = hints.for_attribute(name, FUNCTIONS)
    if not model:
        raise Fault(f"a term has no `.{name}`", hint or "it has `.p` and `.logp`")
    if name not in model.parts["layer"] and not model.bindings:
        raise Fault(
            f"`{model.declaration.name}` declares no layer or result `{name}`",
            nearest(name, [*model.parts["layer"], *model.results])
            or hint
            or f'declare it after the model, as in `, {name}[32]`, or write `.layer("{name}")`',
        )
    dialect = context.statement.dialect
    return models.Inner(model, "layer", name, value, dialect, by_attribute=reader.edition > 1)


def _is_from_a_row(logit: Node) -> bool:
    """Whether a scalar logit was picked out of several."""
    while logit.op in (*ops.MOVES, ops.max_, ops.min_):
        logit = logit.args[0]
    return sizes.count(logit["shape"] if logit.op is ops.output else logit.shape) != 1


def _inner(context: Context, owner: Tree, what: str, name: str) -> models.Inner:
    """Lowers `owner.layer("name")`, `owner.attention("name")` or `owner.weight("name")`."""
    symbol = named_symbol(context, owner)
    if what == "weight":
        if not isinstance(symbol, ModelSymbol):
            raise Fault("only a model has weights", 'write `N.weight("fc.weight")`')
        return models.Inner(symbol, what, name, None)
    result = term(context, owner)
    return models.Inner(_model_of(context, result), what, name, result, context.statement.dialect)


def _model_of(context: Context, result: Value) -> ModelSymbol:
    if not result.call:
        raise Fault("only the result of a model has layers", "a term has `.p` and `.logp`")
    model = context.statement.lookup(result.call["model"])
    assert isinstance(model, ModelSymbol)
    return model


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
    return (
        None
        if tree.children == ["None"] and not named_symbol(context, tree)
        else term(context, tree)
    )


def _norm(context: Context, inside: Tree, close: str) -> Value:
    name = {"∞": "normInf", "f": "normInf", "1": "norm1", "₁": "norm1"}.get(close[-1], "norm2")
    return BUILTINS[name](term(context, inside))


_TERMS: dict[str, Callable[..., Value | models.Inner]] = {
    "name": named,
    "number": _number,
    "string": _string,
    "boolean": lambda context, token: literal(token.lower() == "true", BOOL),
    "list": lambda context, *trees: builtins.stack(each(context, term, trees)),
    "set": _set,
    "sum": _operators,
    "product": _operators,
    "negative": lambda context, _, tree: arithmetic.negate(term(context, tree)),
    "positive": lambda context, _, tree: as_number(term(context, tree)),
    "power": lambda context, *trees: arithmetic.power(*each(context, term, trees)),
    "call": _call,
    "index": _index,
    "norm": _norm,
}
