"""Takes the tensors out of a search's records, and puts others in their place."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor

from dl2c_runtime.network.recording import Untraceable

_PLAIN = (bool, int, float, str, type(None))


def flattened(tree: Any) -> tuple[list[Tensor], Hashable]:
    """Returns a record's tensors, and a key for everything else in it.

    It raises `Untraceable` for an object that might change without changing the key.
    """
    tensors: list[Tensor] = []
    marks: list[Any] = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            marks.append((leaf.shape, leaf.dtype, leaf.device))
        elif isinstance(leaf, _PLAIN):
            marks.append((type(leaf), leaf))
        else:
            raise Untraceable(f"it reads a {type(leaf).__name__}")
        return leaf

    _mapped(tree, note, marks)
    return tensors, tuple(marks)


def filled(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """Returns a copy with these tensors, and with nothing that the original has cached."""
    rest = iter(tensors)
    return _mapped(tree, lambda leaf: next(rest) if isinstance(leaf, Tensor) else leaf, [])


def _mapped(tree: Any, change: Callable[[Any], Any], marks: list[Any]) -> Any:
    kind = type(tree)
    if kind is dict:
        marks.append(tuple(tree))
        return {key: _mapped(x, change, marks) for key, x in tree.items()}
    if isinstance(tree, tuple | list):
        marks.append((kind, len(tree)))
        items = [_mapped(x, change, marks) for x in tree]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if is_dataclass(kind) and kind.__module__.startswith("dl2c_runtime."):
        marks.append(kind)
        own = {x.name: _mapped(getattr(tree, x.name), change, marks) for x in fields(kind)}
        return replace(tree, **own)
    return change(tree)
