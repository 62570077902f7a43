"""Resolves the names of categories and labels in a formula, which may be words or strings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dl2c.diagnostics import Fault, nearest
from dl2c.frontend.context import Argument, Context
from dl2c.frontend.parser import span_of, unquoted
from dl2c.frontend.values import Value, of_size


def beside(context: Context, categories: Sequence[str], tree: Any) -> Value | None:
    """Returns the category that `tree` names, where it is compared with a field that has these."""
    name = _word(context, tree)
    if name is None:
        return None
    if name in categories:
        return _category(tuple(categories), name)
    if name in context.statement.known_names() and name not in context.statement.choices:
        return None
    hint = nearest(name, categories) or f"it has {', '.join(categories[:20])}"
    raise Fault(f"`{name}` is not a category of this field", hint, span_of(tree))


def may_be_one(context: Context, tree: Any) -> bool:
    """Whether `tree` is a word or a string that only a field could give its meaning."""
    name, statement = _word(context, tree), context.statement
    if name is None:
        return False
    return tree.data != "name" or name in statement.choices or not statement.lookup(name)


def alone(context: Context, name: str) -> Value | None:
    """Returns the label or the category of that name, where no field says which is meant."""
    choices = context.statement.choices.get(name, [])
    if len({choice.size for choice in choices}) > 1:
        raise Fault(
            f"`{name}` has different positions in two lists of labels or categories",
            f"compare it with its field directly, as in `x.field = {name}`",
        )
    if len({choice.categories for choice in choices}) > 1:
        return replace(choices[0], categories=())
    return choices[0] if choices else None


def of_field(categories: tuple[str, ...]) -> dict[str, Value]:
    """Returns the value of each category of a field, by its name."""
    return {name: _category(categories, name) for name in categories}


def _word(context: Context, tree: Any) -> str | None:
    """Returns the text of a string or a word, unless the word names a variable."""
    names = context.names
    while tree.data == "name" and isinstance(argument := names.get(tree.children[0]), Argument):
        tree, names = argument.tree, argument.names
    if tree.data not in ("name", "string", "boolean"):
        return None
    is_bound = tree.children[0] in names or tree.children[0] in context.statement.unknowns
    return None if is_bound else unquoted(tree.children[0])


def _category(categories: tuple[str, ...], name: str) -> Value:
    return replace(of_size(categories.index(name)), is_label=True, categories=categories)
