"""Formulas about the elements of tensors, before `all` or `any` makes one truth of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from dl2c.frontend.context import Context
from dl2c.frontend.values import Value, joint_defined, joint_mask
from dl2c.ir import ops
from dl2c.ir.node import Node, Op
from dl2c.ir.sizes import Shape
from dl2c.ir.types import broadcast


@dataclass(frozen=True, eq=False)
class Truths:
    """One formula for each element of `shape`.

    No op moves the axes of a formula, so its node is built once the final rank is known.
    """

    shape: Shape
    at_rank: Callable[[int], Node]  # has the quantifiers' axes, then this many more
    sides: tuple[Value, ...] = ()  # the terms whose masks and bad indices apply to it


def laid_out(context: Context, value: Value, rank: int) -> Node:
    """Returns the node of `value` with an axis for each quantifier, and `rank` more."""
    return ops.to_rank(value.at(context.axes, rank), len(context.axes) + rank)


def joined(connective: Callable[..., Node], parts: Sequence[Truths]) -> Truths:
    """Applies a connective element by element. The parts broadcast as in NumPy."""
    return Truths(
        broadcast(*(part.shape for part in parts)),
        cache(lambda rank: connective(*(part.at_rank(rank) for part in parts))),
        tuple(dict.fromkeys(side for part in parts for side in part.sides)),
    )


def mask_of(truths: Truths) -> Value | None:
    """Returns which elements exist, if a term was indexed by a mask."""
    rank = len(truths.shape)
    return joint_mask([side for side in truths.sides if side.rank <= rank]) if rank else None


def closed(context: Context, truths: Truths, quantifier: Op = ops.all_) -> Node:
    """Returns the formula that says that every element holds, or with `ops.any_` that one does."""
    rank, mask = len(truths.shape), mask_of(truths)
    node = truths.at_rank(rank)
    if rank:
        guard = [laid_out(context, mask, rank)] if mask else []
        node = quantifier(node, *guard, over=truths.shape)
    defined = joint_defined(truths.sides)
    return ops.known(node, laid_out(context, defined, 0)) if defined else node
