"""Turns a long run of comparisons of single elements into one comparison of two gathers."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node, located
from dl2c.ir.rule import CheckedRule, ConstraintRule, Part, QueryRule, Rule
from dl2c.ir.types import INT, REAL

_LEAST_RUN = 6


class _Element(NamedTuple):
    tensor: Node | None  # None for a number
    place: float  # in the flattened tensor, or the number itself


def roll_up(rule: Rule) -> Rule:
    if not any(len(node.args) >= _LEAST_RUN for node in graph.walk([rule.body])):
        return rule
    rule = rule.transform(lambda roots: graph.rewrite(roots, _roll_connective))
    if not isinstance(rule, CheckedRule):
        return rule
    # Each rule is reported, so rolled comparisons stay vectors there.
    groups, parts = _runs([part.holds for part in rule.parts]), []
    for members, rolled in groups:
        texts = tuple(text for i in members for text in rule.parts[i].texts)
        fires = rolled if isinstance(rule, QueryRule) else rule.parts[members[0]].fires
        parts.append(Part(texts, rolled, fires))
    order = np.argsort([index for members, _ in groups for index in members]).tolist()
    if isinstance(rule, ConstraintRule) and order != sorted(order):
        rule = replace(rule, part_order=tuple(order))
    return replace(rule, parts=tuple(parts))


def _roll_connective(node: Node) -> Node | None:
    if node.op not in (ops.and_, ops.or_) or len(node.args) < _LEAST_RUN or node.rank:
        return None
    quantifier = ops.all_ if node.op is ops.and_ else ops.any_
    return node.op(*(quantifier(x, over=x.shape) if x.rank else x for _, x in _runs(node.args)))


def _runs(formulas: Sequence[Node]) -> list[tuple[list[int], Node]]:
    """Each run's members and its vector of comparisons. Other formulas stand alone."""
    sides = [
        [_element(side) for side in node.args] if node.op is ops.compare and not node.rank else []
        for node in formulas
    ]
    numbers = graph.numbering(x.tensor for pair in sides for x in pair if x.tensor)
    groups: dict[Hashable, list[int]] = {}
    for index, (node, pair) in enumerate(zip(formulas, sides, strict=True)):
        rollable = any(x.tensor for x in pair) and node.args[0].dtype is REAL
        key = (
            (node["relation"], *(x.tensor and numbers[x.tensor] for x in pair))
            if rollable
            else index
        )
        groups.setdefault(key, []).append(index)

    runs: list[tuple[list[int], Node]] = []
    for members in groups.values():
        first = formulas[members[0]]
        if len(members) < _LEAST_RUN:
            runs += [([index], formulas[index]) for index in members]
            continue
        with located(first.span):
            vectors = (_gathered([sides[index][side] for index in members]) for side in (0, 1))
            runs.append((members, ops.compare(*vectors, **first.attrs)))
    return sorted(runs, key=lambda run: run[0][0])


def _element(scalar: Node) -> _Element:
    value = ops.value_of(scalar)
    if value is not None:
        return _Element(None, value.item())
    tensor, position = scalar, list[int]()
    while tensor.op in (ops.view, ops.slice_):
        source = tensor.args[0]
        if not all(map(sizes.is_static, source.shape)):
            break
        if tensor.op is ops.view:
            axes = tensor["axes"]
            position = [position[axes.index(a)] if a in axes else 0 for a in range(source.rank)]
        else:
            position[tensor["axis"]] = tensor["start"] + tensor["step"] * position[tensor["axis"]]
        tensor = source
    return _Element(tensor, int(np.ravel_multi_index(position, tensor.shape)) if position else 0)


def _gathered(elements: list[_Element]) -> Node:
    tensor, places = elements[0].tensor, [element.place for element in elements]
    if tensor is None:
        return ops.constant(places, REAL, "bounds")
    return ops.take(ops.flatten(tensor), ops.constant(places, INT, "places"), axis=0)
