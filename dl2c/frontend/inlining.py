"""Inlines definitions. One that is used twice on the same arguments is lowered once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from lark import Tree

from dl2c.diagnostics import Fault
from dl2c.frontend.arguments import keyword
from dl2c.frontend.builtins import CONSTANTS
from dl2c.frontend.context import Argument, Context, Definition, Reported, Symbol
from dl2c.frontend.tensor_formulas import TensorFormula
from dl2c.frontend.values import Value
from dl2c.frontend.visiting import TooLarge
from dl2c.ir import ops
from dl2c.ir.node import Node

MAX_INLINED = 10_000

Result = TypeVar("Result", Value, Node, TensorFormula)


def named_symbol(context: Context, tree: Tree) -> Symbol | None:
    """Returns what `tree` stands for, if it is a name that is in scope."""
    return context.lookup(tree.children[0]) if tree.data == "name" else None  # type: ignore[arg-type]


def called_builtin(context: Context, tree: Tree) -> str | None:
    """Returns the name that `tree` calls, unless the spec gives that name a meaning of its own."""
    callee = tree.children[0] if tree.data == "call" else None
    is_free = callee and callee.data == "name" and not named_symbol(context, callee)
    return str(callee.children[0]) if callee and is_free else None


def inline(
    context: Context, tree: Tree, lower: Callable[[Context, Tree], Result], is_formula: bool
) -> Result | None:
    """Lowers a use of a definition or of its argument. Returns None for any other tree."""
    callee, *arguments = tree.children if tree.data == "call" else [tree]
    symbol = named_symbol(context, callee) or _constraint(context, tree)
    if isinstance(symbol, Argument) and tree.data == "name":
        inner = replace(context, names=symbol.names, inlining=symbol.inlining)
        return _memoised(inner, lower, symbol.tree, (symbol,), is_formula)
    if not isinstance(symbol, Definition):
        return None
    if len(arguments) != len(symbol.parameters):
        usage = f"{symbol.name}({', '.join(symbol.parameters)})"
        raise Fault(f"`{usage}` takes {len(symbol.parameters)} arguments, not {len(arguments)}")
    for argument in arguments:
        if (found := keyword(argument)) and found[0] in symbol.parameters:
            context.statement.reader.refuse(
                f"`{found[0]}=` looks like a keyword, but a `def` takes its arguments in order",
                f"leave out `{found[0]}=`; to pass a comparison, put it in brackets",
                argument,
            )
    if symbol in context.inlining:
        raise Fault(f"`{symbol.name}` is defined in terms of itself", "use a quantifier to repeat")
    bound: list[Symbol] = [
        named_symbol(context, tree) or Argument(tree, context.names, context.inlining)
        for tree in arguments
    ]
    context.statement.inlined += 1
    if context.statement.inlined > MAX_INLINED:
        hint = "use a quantifier or a tensor in place of repeated definitions"
        raise TooLarge(f"this inlines definitions more than {MAX_INLINED:,} times", hint)
    names = dict(zip(symbol.parameters, bound, strict=True))
    inner = replace(context, names=names, inlining=(*context.inlining, symbol))
    result: Any = _memoised(inner, lower, symbol.body, (symbol, *bound), is_formula)
    if isinstance(result, Value) and result.node.op not in (ops.output, ops.call):
        result = replace(result, node=result.node.named(symbol.name))
    return result


def _constraint(context: Context, tree: Any) -> Definition | None:
    """Returns the constraint that `tree` names, unless a constant or a label has that name."""
    name, statement = tree.children[0] if tree.data == "name" else None, context.statement
    is_taken = name in CONSTANTS or name in statement.choices
    return None if is_taken else statement.constraints.get(str(name or ""))


def _memoised(
    context: Context,
    lower: Callable[[Context, Tree], Result],
    tree: Tree,
    symbols: tuple[Any, ...],
    is_formula: bool,
) -> Result:
    # A formula has an axis for each quantifier around it, so it is shared only within one.
    key = lower, symbols, context.axes if is_formula else None
    memo = context.statement.memo
    if key not in memo:
        memo[key] = None  # stays None after a fault, which is then reported once
        memo[key] = lower(context, tree)
    if memo[key] is None:
        raise Reported
    return memo[key]
