"""Decides which inputs hold pixels from 0 to 255, and their *white*: what 255 is scaled to."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c.auditing.as_written import rule_of
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c_runtime import Constraint

_CHOICES = (
    "give the value of 255 with --pixel-max, or pixel_max= in Python: "
    "1 to scale them to [0, 1], or 255 to keep them as they are"
)


def scales(
    reals: Mapping[str, Tensor], constraints: Sequence[Constraint], pixel_max: float | None
) -> dict[str, float]:
    """Returns the white of each input that holds pixels, given a batch of the inputs."""
    arrays = {name: x for name, x in reals.items() if math.prod(x.shape[1:]) > 1}
    whole = {name: x for name, x in (arrays or reals).items() if is_integer(x)}
    if pixel_max is not None:
        images = {name for name, x in arrays.items() if x.ndim > 2 or x.dtype is torch.uint8}
        chosen = [name for name in whole if name in images or not images]
        for name, value in arrays.items() if not chosen else ():
            if (top := _largest(value)) > pixel_max:
                raise ValueError(
                    f"input {name} holds reals up to {top:g}, but pixel_max is {pixel_max:g} and "
                    "scales only integers; store them as uint8, or scale them yourself"
                )
        return dict.fromkeys(chosen, pixel_max)
    stated, found = stated_whites(constraints) if whole else {}, {}
    for name, value in whole.items():
        white_level, top = stated.get(name), _largest(value)
        if value.dtype is torch.uint8 and name in arrays:
            if white_level is None or (white_level == 1 and top == 1):
                raise ValueError(f"the bytes of input {name} may be pixels or counts; {_CHOICES}")
            found[name] = white_level
        elif white_level == 1 and top > 1 and name in arrays:
            raise ValueError(
                f"input {name} holds integers up to {top:g}, but the spec keeps it in [0, 1]; "
                f"if they are pixels, {_CHOICES}"
            )
    return found


def scaled(name: str, levels: Tensor, white_level: float, precision: torch.dtype) -> Tensor:
    values = levels.to(torch.promote_types(precision, torch.float32))
    if white_level == 255:
        return values.to(precision)
    if levels.dtype is not torch.uint8 and ((values < 0) | (values > 255)).any():
        raise ValueError(f"input {name} is scaled as pixels, but it has values outside 0 to 255")
    return (values * white_level / 255).to(precision)


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def stated_whites(constraints: Sequence[Constraint]) -> dict[str, float]:
    """Returns 1 or 255 for each input or param that the spec keeps in [0, 1] or [0, 255]."""
    bounds: dict[str, set[float]] = defaultdict(set)
    for constraint in constraints:
        for name, bound in _bounds(constraint):
            bounds[name].add(bound)
    return {
        name: max(own)
        for name, own in bounds.items()
        if min(own) == 0 and own & {1, 255} == {max(own)}
    }


def _bounds(constraint: Constraint) -> Iterator[tuple[str, float]]:
    """Yields each constant that bounds a binding, a point near it, or its sum with a variable."""
    nodes = graph.walk(rule_of(constraint).roots)
    sums = {
        node: given["key"]
        for node in nodes
        if node.op is ops.add
        for given, other in (node.args, node.args[::-1])
        if given.op is ops.input_ and other.op is ops.variable
    }
    added = {part["key"] for node in sums for part in node.args}
    anchors = {x.key: x.anchor for x in constraint.variables if x.key not in added}

    def subject(node: Node) -> str | None:
        if node.op in (ops.at_least, ops.at_most):
            return subject(node.args[0])
        if node.op is ops.variable:
            return anchors.get(node["key"])
        return node["key"] if node.op in (ops.input_, ops.param) else sums.get(node)

    for node in nodes:
        if node.op in (ops.compare, ops.at_least, ops.at_most):
            for term, other in (node.args, node.args[::-1]):
                bound = ops.value_of(other)
                if bound is not None and bound.size == 1 and (name := subject(term)):
                    yield name, float(bound.item())


def _largest(value: Tensor) -> float:
    return float(value.double().max()) if value.numel() else 0
