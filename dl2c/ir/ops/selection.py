"""Ops that choose a few bindings of a quantifier, as `forall top k` does."""

from dl2c.ir.node import Node, Op
from dl2c.ir.ops.leaves import size_text
from dl2c.ir.sizes import Size
from dl2c.ir.types import INT, Type


def _top_type(scores: Node, *measured: Node, size: Size) -> Type:
    return Type(INT, (*scores.shape[:-1], size), scores.batched)


# The places of the `size` largest scores along the last axis. NaN counts as the largest.
# A `measure` operand only says that the size must be known first.
top = Op(
    "top",
    _top_type,
    torch=lambda node: f"{{0}}.topk({size_text(node['size'])}, -1, sorted=False)[1]",
)
# Sets the size called `name` to the largest value of its operand in the batch.
measure = Op("measure", lambda count, name: Type(INT))
