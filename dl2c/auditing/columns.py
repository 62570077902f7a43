"""Decides which field of the data set each input reads, and which may hold the labels."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from dl2c.auditing.forms import as_tensor, fit
from dl2c.auditing.pixels import is_integer
from dl2c.auditing.request import Key
from dl2c_runtime import Input

LABELS = ("y", "label", "labels", "target", "targets")


@dataclass
class Columns:
    """The fields of the data that an audit reads."""

    keys: dict[str, Key] = field(default_factory=dict)  # by input
    # It maps x2 to x, where x2 is the x of another sample.
    partners: dict[str, str] = field(default_factory=dict)
    labels: list[Key] = field(default_factory=list)  # the fields that may hold the labels

    @property
    def read(self) -> list[Key]:
        return list(dict.fromkeys([*self.keys.values(), *self.labels]))


def match(
    declared: Sequence[tuple[str, str]],
    needed: Mapping[str, Input],
    sample: Mapping[Key, Any],
    chosen: Mapping[str, Key],
    labels: Key | Literal[False] | None,
) -> Columns:
    """Finds the field of the data for each input.

    `declared` has the name and kind of each input of the spec, and `needed` those that a rule
    reads. `sample` is a batch of the data, and `chosen` has the fields that the user named.
    """
    names, listed = [name for name, _ in declared], ", ".join(map(str, sample))
    named = None if labels is False else labels
    for name, key in (*chosen.items(), ("labels", named)):
        if key is not None and key not in sample:
            raise ValueError(f"the data has no field {key} for {name}; it has {listed}")
    for name in chosen.keys() - names:
        raise ValueError(f"the spec has no input {name}; it has {', '.join(names)}")
    seconds = {name for name in names if is_partner(name, names)}
    if all(isinstance(key, int) for key in sample):
        is_paired = len(sample) >= len(names)
        placed = [x for x in declared if is_paired or x[0] not in seconds]
        keys = _by_place(
            placed, needed, {k: as_tensor(x) for k, x in sample.items()}, chosen, named
        )
        # An input that no rule reads has not been checked for rivals.
        unsure = [x for x in LABELS if not {x, f"{x}2"} & {*needed, *chosen}]
        keys = {name: key for name, key in keys.items() if name not in unsure}
        spare = [key for key in sample if key not in keys.values()]
    else:
        spelt = {name: _spellings(name, sample) for name in names if name not in chosen}
        for name in needed:
            if len(spelt.get(name, ())) > 1:
                raise _undecided(name, spelt[name])
        keys = {name: own[0] for name, own in spelt.items() if own} | dict(chosen)
        spare = [key for name in LABELS for key in _spellings(name, sample)]

    if labels is None:  # the spec's own `y` comes first, but a target may be another class
        stated = [keys[name] for name in LABELS[:3] if name in keys]
        targets = [keys[name] for name in LABELS[3:] if name in keys]
        columns = Columns(labels=stated or list(dict.fromkeys(targets + spare)))
    else:
        columns = Columns(labels=[] if labels is False else [labels])
    for name in needed:
        source = name[:-1] if name not in keys and name in seconds else name
        given_second = next((x for x in needed if x in seconds and x in keys), None)
        if source not in keys or (source != name and given_second):
            absent = name if source in keys else source
            raise ValueError(
                f"no field of the data is for input {absent}; it has {listed}. {_choose(absent)}"
            )
        columns.keys[source] = keys[source]
        if source != name:
            columns.partners[name] = source
    return columns


def is_partner(name: str, inputs: Container[str]) -> bool:
    """Returns whether the input is named as `x2` is after `x`, so another sample may supply it."""
    return name.endswith("2") and name[:-1] in inputs


def spellings_of(name: str) -> list[str]:
    """Returns the names under which a data set may hold an input."""
    patterns = "{}", "{}_test", "test_{}"
    return list(dict.fromkeys(x.format(own) for own in (name, name.upper()) for x in patterns))


def _spellings(name: str, sample: Mapping[Key, Any]) -> list[Key]:
    return [name] if name in sample else [key for key in spellings_of(name) if key in sample]


def _by_place(
    declared: Sequence[tuple[str, str]],
    needed: Mapping[str, Input],
    sample: Mapping[Key, Any],
    chosen: Mapping[str, Key],
    labels: Key | None,
) -> dict[str, Key]:
    """Matches inputs with fields that have no names, as in a tuple.

    Each input gets the first field that suits it best. It raises if a spare one suits as well.
    """
    keys, kinds = dict(chosen), dict(declared)

    def suits(name: str, key: Key) -> tuple[bool, bool]:
        """Returns whether the field has the input's shape, and whether it has its kind."""
        value, kind = sample[key], kinds[name]
        if kind == "any" or not isinstance(value, Tensor):
            return kind == "any", kind == "any"
        is_image = value.dtype is torch.uint8 and value.ndim > 2
        is_of_kind = (is_integer(value) and not is_image) == (kind in ("int", "bool"))
        return bool(
            fit(value.shape[1:], needed[name])
        ) if name in needed else is_of_kind, is_of_kind

    if labels is not None and labels not in keys.values():
        takers = [x for x in LABELS[:3] if kinds.get(x) in ("int", "bool") and x not in keys]
        keys |= dict.fromkeys(takers[:1], labels)
    for name in [name for name in kinds if name not in keys]:
        free = [key for key in sample if key not in keys.values()]
        is_optional = is_partner(name, kinds)
        if is_optional and name[:-1] in keys:
            free = [
                key
                for key in free
                if _sort_of_values(sample[key]) == _sort_of_values(sample[keys[name[:-1]]])
            ]
        best = max(free, key=lambda key: suits(name, key), default=None)
        if best is not None and (all if is_optional else any)(suits(name, best)):
            keys[name] = best
    left = [key for key in sample if key not in keys.values() and key != labels]
    for name in [x for x in needed if x in keys and x not in chosen and keys[x] != labels]:
        own = keys[name]
        if own == 0 and kinds[name] not in ("int", "bool") and f"{name}2" not in needed:
            continue  # the model's input comes first, even if its target has the same shape
        if kinds[name] == "any":
            rivals = [
                key for key in left if _sort_of_values(sample[key]) == _sort_of_values(sample[own])
            ]
        else:
            rivals = [key for key in left if suits(name, key) >= suits(name, own)]
        if rivals:
            raise _undecided(name, [own, *rivals])
    return keys


def _sort_of_values(value: Any) -> Any:
    """Returns a key that is equal for two fields that could hold the same thing."""
    return (is_integer(value), value.ndim) if isinstance(value, Tensor) else type(value)


def _undecided(name: str, keys: Sequence[Key]) -> ValueError:
    return ValueError(f"input {name} could be field {' or '.join(map(str, keys))}. {_choose(name)}")


def _choose(name: str) -> str:
    return f"Choose one with --field {name}=KEY, or fields={{{name!r}: KEY}} in Python"
