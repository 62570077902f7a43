"""Formulas. Their values are true, false or unknown, and passes lower them all to numbers.

A formula has one axis for each finite quantifier around it.
"""

from collections.abc import Sequence
from typing import Any

from dl2c.ir.node import Node, Op
from dl2c.ir.ops.elementwise import align, joint_type
from dl2c.ir.ops.movement import MOVES, broadcast_to, concat, expand
from dl2c.ir.ops.reduction import Axes, reduced_type
from dl2c.ir.types import BOOL, INT, REAL, TRUTH, DType, Type


def _truth(*expected: DType | None) -> Any:
    def infer(*args: Node, **_: Any) -> Type:
        wanted = expected or (TRUTH,) * len(args)
        assert all(want in (None, x.dtype) for want, x in zip(wanted, args, strict=True))
        return joint_type(TRUTH, args)

    return infer


# `relation` is one of < <= = !=. Unknown when either side is NaN.
compare = Op("compare", _truth(None, None), prepare=align)
holds = Op("holds", _truth(BOOL))
likely = Op("likely", _truth(REAL))  # a probability as a formula


def _is_class_type(scores: Node, label: Node, kind: str) -> Type:
    assert label.dtype is INT and label.rank == scores.rank and label.shape[-1] == 1
    joint = joint_type(TRUTH, (scores, label))
    return joint._replace(shape=joint.shape[:-1])


# The score at `label`, along the last axis, is strictly the largest.
is_class = Op("is_class", _is_class_type)
# Unknown where the flag is false, as it is for an index out of range.
known = Op("known", _truth(TRUTH, BOOL))

not_ = Op("not", _truth(TRUTH))
and_ = Op("and", _truth(), simplify=lambda *args: args[0] if len(args) == 1 else None)
or_ = Op("or", _truth(), simplify=and_.simplify)
implies = Op("implies", _truth(TRUTH, TRUTH))
iff = Op("iff", _truth(TRUTH, TRUTH))


def _quantified_type(body: Node, *guard: Node, over: tuple[Any, ...], **_: Any) -> Type:
    assert body.dtype is TRUTH and all(x.dtype is BOOL for x in guard)
    joint = joint_type(TRUTH, (body, *guard))
    assert len(joint.shape) == body.rank >= len(over)
    return joint._replace(shape=joint.shape[: body.rank - len(over)])


# (body, optional guard), over the last axes, whose sizes are `over`.
# With `whole=True`, one unknown element makes the result unknown.
all_ = Op("all", _quantified_type)
any_ = Op("any", _quantified_type)


# These ops also move the elements of formulas, as rolling up does to gather a table's operands.
REARRANGEMENTS = (*MOVES, concat)


def rearranged(formula: Node, parts: Sequence[Node]) -> Node:
    """Returns values of the formula's operands, such as their degrees, moved as it moves them."""
    full = [broadcast_to(x, arg.shape) for x, arg in zip(parts, formula.args, strict=False)]
    if formula.op is expand:
        return broadcast_to(full[0], formula.shape, formula.batched)
    return formula.op(*full, *formula.args[len(full) :], **formula.attrs)


def quantified_axes(node: Node) -> Axes:
    return tuple(range(node.rank, node.rank + len(node["over"])))


def _searched_type(body: Node, *variables: Node) -> Type:
    return reduced_type(body, ())._replace(batched=True)


# (body, *variables), over the reals. Extraction moves them into the rule's header.
forall = Op("forall", _searched_type)
exists = Op("exists", _searched_type)

# (for the loss, for the verdict): one formula over a few bindings, and over all that matter.
shortlisted = Op("shortlisted", _truth(TRUTH, TRUTH))

# The formula's degree in the rule's logic. Lower is truer.
# With `signed=True`, it is a smooth distance from the formula's boundary, under any logic.
degree = Op("degree", lambda formula, **_: formula.type._replace(dtype=REAL))
# True where the formula is true, and false where it is false or unknown.
crisp = Op("crisp", lambda formula: formula.type._replace(dtype=BOOL))
