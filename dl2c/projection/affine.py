"""Works out the coefficients and the constant of an affine term, as float64 tensors.

Every tensor here starts with a batch axis, of length 1 if all samples share it.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape
from dl2c.projection.convex import operands

Lengths = Callable[[Shape], list[int]]  # gives named sizes their values


class Slope(NamedTuple):
    """Each element of a term is the sum along the last axis of `weights * variables[places]`."""

    places: Tensor
    weights: Tensor

    def dense(self, count: int) -> Tensor:
        """Returns a weight for each of `count` variables."""
        places, weights = torch.broadcast_tensors(*self)
        return weights.new_zeros(*weights.shape[:-1], count).scatter_add(-1, places, weights)


class AffineTerms:
    """Evaluates affine `roots`. `moving` has the nodes that depend on a variable."""

    def __init__(self, roots: Sequence[Node], moving: Container[Node]) -> None:
        self._roots, self._moving = roots, moving
        found = graph.walk(roots, lambda x: x not in moving or x.op in (ops.output, ops.local))
        self._nodes = [x for x in found if x in moving and x.op not in (ops.output, ops.local)]
        # The fixed terms that the coefficients are made of. `addends` enter only the constants.
        self.factors = list(dict.fromkeys(x for n in self._nodes for x in self._factors_of(n)))
        read = [*roots, *(x for node in self._nodes for x in self._addends_of(node))]
        self.addends = list(dict.fromkeys(x for x in read if x not in moving))

    def slopes(
        self, variables: Mapping[Node, Tensor], given: Mapping[Node, Tensor], lengths: Lengths
    ) -> list[Slope]:
        """Returns each root's coefficients.

        `variables` numbers the elements of each output and extra variable, and `given` has the
        values of the factors.
        """
        count = sum(x.numel() for x in variables.values())
        first = next(iter(variables.values()))
        found = {
            node: Slope(x[..., None], x.new_ones((), dtype=torch.float64).expand(*x.shape, 1))
            for node, x in variables.items()
        }

        def slope(node: Node, shape: Sequence[int]) -> Slope:
            empty = first.new_zeros(1, 0)
            own = found.get(node) or Slope(empty, empty.double())
            return Slope(*(spread(x, [*shape, x.shape[-1]]) for x in own))

        for node in self._nodes:
            own = self._slope(node, slope, given, lengths)
            if own.places.shape[-1] > count:  # a product of matrices repeats variables
                weights = own.dense(count)
                places = torch.arange(count, device=first.device)[None]
                own = Slope(spread(places, weights.shape[1:]), weights)
            found[node] = own
        return [slope(root, lengths(root.shape)) for root in self._roots]

    def offsets(
        self, given: Mapping[Node, Tensor], lengths: Lengths, absolute: bool = False
    ) -> list[Tensor | None]:
        """Returns each root's value where all variables are 0, or None if that is 0.

        With `absolute`, it adds up magnitudes, so that nothing cancels.
        """
        found = {x: v.abs() if absolute and x.dtype.is_float else v for x, v in given.items()}
        for node in self._nodes:
            if any(x in found for x in self._addends_of(node)):
                found[node] = _offset(node, found, lengths, absolute)
        return [found.get(root) for root in self._roots]

    def _factors_of(self, node: Node) -> list[Node]:
        scales = node.op in (ops.mul, ops.div, ops.matmul, ops.take)
        fixed = [x for x in node.args if x not in self._moving]
        return fixed if scales else fixed[: node.op is ops.where]

    def _addends_of(self, node: Node) -> list[Node]:
        factors = self._factors_of(node)
        return [x for x in operands(node) if x not in factors]

    def _slope(
        self,
        node: Node,
        slope: Callable[[Node, Sequence[int]], Slope],
        given: Mapping[Node, Tensor],
        lengths: Lengths,
    ) -> Slope:
        shape, args = lengths(node.shape), self._addends_of(node)
        factors = [given[x] for x in self._factors_of(node)]
        if node.op in (ops.add, ops.sub, ops.where):
            (places, weights), (more, others) = (slope(x, shape) for x in args)
            if factors:
                flag = spread(factors[0], shape)[..., None]
                weights, others = weights.where(flag, 0), others.where(~flag, 0)
            others = -others if node.op is ops.sub else others
            return Slope(joined([places, more], -1), joined([weights, others], -1))
        if node.op in (ops.mul, ops.div):
            (places, weights), factor = slope(args[0], shape), spread(factors[0], shape)[..., None]
            return Slope(places, weights * factor if node.op is ops.mul else weights / factor)
        parts = [slope(x, lengths(x.shape)) for x in args]
        if node.op is ops.concat:
            width = max(x.places.shape[-1] for x in parts)
            padded = ([F.pad(x, (0, width - x.shape[-1])) for x in part] for part in parts)
            return Slope(*(joined(x, node["axis"] + 1) for x in zip(*padded, strict=True)))
        places, weights = parts[0]
        if node.op is ops.matmul:
            is_left = node.args[0] is args[0]
            places, weights = (x.unsqueeze(-2 if is_left else -4) for x in (places, weights))
            weights = weights * factors[0].unsqueeze(-3 if is_left else -1)[..., None]
            places = spread(places, weights.shape[1:])
            return Slope(*(_summed(x, [node.rank - 1]) for x in (places, weights)))
        if node.op is ops.sum_:
            return Slope(*(_summed(x, node["axes"]) for x in (places, weights)))
        if node.op is ops.neg:
            return Slope(places, -weights)
        return Slope(*(_moved(node, x, factors, lengths) for x in (places, weights)))


def _offset(node: Node, found: Mapping[Node, Tensor], lengths: Lengths, absolute: bool) -> Tensor:
    shape, known = lengths(node.shape), [found.get(x) for x in operands(node)]
    present = [x for x in known if x is not None]
    negated = (lambda x: x) if absolute else torch.neg
    if node.op in (ops.add, ops.sub):
        if node.op is ops.sub and known[1] is not None:
            present[-1] = negated(present[-1])
        return reduce(torch.add, [spread(x, shape) for x in present])
    parts = [
        present[-1].new_zeros(1, *lengths(arg.shape), dtype=torch.float64) if x is None else x
        for x, arg in zip(known, node.args, strict=False)
    ]
    elementwise = {ops.mul: torch.mul, ops.div: torch.div, ops.where: torch.where, ops.neg: negated}
    if node.op in elementwise:
        return elementwise[node.op](*(spread(x, shape) for x in parts))  # type: ignore[operator]
    if node.op is ops.matmul:
        return parts[0] @ parts[1]
    if node.op is ops.concat:
        return joined(parts, node["axis"] + 1)
    if node.op is ops.sum_:
        return parts[0].sum([axis + 1 for axis in node["axes"]])
    return _moved(node, parts[0][..., None], parts[1:], lengths)[..., 0]


def _moved(node: Node, x: Tensor, index: Sequence[Tensor], lengths: Lengths) -> Tensor:
    """Applies an op that only moves elements to a tensor that has one more axis at its end."""
    shape = [*lengths(node.shape), x.shape[-1]]
    if node.op is ops.view:
        kept = [axis + 1 for axis in node["axes"] if axis is not None]
        x = x.movedim(kept, list(range(1, len(kept) + 1))) if kept else x
    elif node.op is ops.slice_:
        start, count = lengths((node["start"], node["count"]))
        chosen = start + node["step"] * torch.arange(count, device=x.device)
        return x.index_select(node["axis"] + 1, chosen)
    elif node.op is ops.take:
        sizes = [n if axis == node["axis"] else 1 for axis, n in enumerate(shape)]
        return x.take_along_dim(index[0].reshape(len(index[0]), *sizes), node["axis"] + 1)
    return spread(x, shape) if node.op is ops.expand else x.reshape(len(x), *shape)


def _summed(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Makes these axes part of the last one."""
    first = x.ndim - 1 - len(axes)
    return x.movedim([a + 1 for a in axes], list(range(first, x.ndim - 1))).flatten(first)


def spread(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcasts the axes after the batch to this shape."""
    if list(x.shape[1:]) == list(shape):
        return x
    return x[(slice(None), *[None] * (len(shape) + 1 - x.ndim))].expand(len(x), *shape)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenates tensors, and repeats those that all samples share."""
    (batch,) = torch.broadcast_shapes(*(x.shape[:1] for x in parts))
    return torch.cat([x.expand(batch, *x.shape[1:]) for x in parts], axis)
