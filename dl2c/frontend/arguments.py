"""Recognises the arguments that are passed by name."""

from collections.abc import Sequence

from lark import Tree

from dl2c.frontend.readings import Reader, is_bracketed

_INFIX = ("conjunction", "disjunction", "implication", "iff", "xor")


def keyword(tree: Tree) -> tuple[str, Tree] | None:
    """Returns the name and the value of `name=value`, which is parsed as a comparison."""
    if is_bracketed(tree):
        return None
    first, *rest = tree.children or [None]
    if tree.data in _INFIX and (found := keyword(first)):
        return found[0], Tree(tree.data, [found[1], *rest], tree.meta)
    if tree.data != "comparison" or rest[0] != "=" or first.data != "name" or is_bracketed(first):
        return None
    return str(first.children[0]), Tree(tree.data, rest[1:], tree.meta) if rest[2:] else rest[1]


def split(trees: Sequence[Tree], reader: Reader) -> tuple[list[Tree], dict[str, Tree]]:
    """Returns the positional arguments of a model call, and the others by name."""
    positional, named = [], dict[str, Tree]()
    for tree in trees:
        found = keyword(tree)
        if found and found[0] not in named:
            named[found[0]] = found[1]
        elif named:
            fault = "is given twice" if found else "has no name, but follows one that has"
            hint = "to pass a comparison, put it in brackets, as in `N((a = b), x)`"
            reader.refuse(f"this argument {fault}", hint, tree)
            return list(trees), {}
        else:
            positional.append(tree)
    return positional, named


def without_axis(trees: Sequence[Tree]) -> tuple[list[Tree], Tree | None]:
    """Returns the arguments of a built-in, and apart from them a last `axis=` or `dim=`."""
    found = keyword(trees[-1]) if trees else None
    return (
        (list(trees[:-1]), found[1]) if found and found[0] in ("axis", "dim") else ([*trees], None)
    )
