"""Lowers `count`, whose value is exact and whose gradient is that of a smooth count."""

from collections.abc import Sequence
from dataclasses import replace

from dl2c.diagnostics import Fault
from dl2c.frontend.context import Context
from dl2c.frontend.tensor_formulas import (
    Layout,
    TensorFormula,
    as_term,
    atom,
    joined,
    laid_out,
    stand_in,
)
from dl2c.frontend.values import (
    Value,
    apply,
    as_number,
    everywhere,
    fill_masked,
    joint_defined,
    reduction,
    unmasked,
)
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.types import REAL, TRUTH


def count(context: Context, elements: TensorFormula, axes: list[int] | None) -> Value:
    """Returns how many elements hold. It is unknown if any of them is."""
    formula = elements.node

    def term(node: Node) -> Value:
        value = as_term(context, node, elements.shape)
        mask = elements.mask
        return replace(apply(lambda x, _: x, value, mask), mask=mask) if mask else value

    holds = ops.crisp(formula)
    is_known = term(ops.either(holds, ops.crisp(ops.not_(formula))))
    atoms = graph.walk([formula], lambda node: node.dtype is not TRUTH)
    has_reals = any(node.dtype is REAL for node in atoms)
    may_be_unknown = has_reals or any(node.op is ops.known for node in atoms)
    flags = [everywhere(fill_masked(is_known, True))] * may_be_unknown
    defined = joint_defined(elements.sides, *flags)
    exact = reduction(ops.sum_, fill_masked(as_number(term(holds)), 0), axes)
    exact = replace(exact, defined=defined)
    if not has_reals:
        return exact
    # The elements that are nearest to changing pull hardest, and the far ones still pull.
    margin = ops.degree(formula, signed=True)
    distance = ops.add(ops.abs_(margin), 1)
    ones = ops.slopes(ops.cast(holds, dtype=REAL), margin, ops.div(-1, ops.mul(distance, distance)))
    total = reduction(ops.sum_, fill_masked(term(ones), 0), axes)
    return replace(total, defined=defined, integer=exact)


def stacked(context: Context, parts: Sequence[TensorFormula]) -> TensorFormula:
    """Returns the parts along a new first axis."""
    if not parts:
        raise Fault("this list needs at least one formula")
    for side in (side for part in parts for side in part.sides):
        unmasked(side, "an item of a list")
    inner = joined(ops.and_, parts).shape
    shape = (len(parts), *inner)
    places = Value(ops.restore_axes(ops.iota(size=len(parts)), range(1, len(shape))))

    def build(layout: Layout) -> Node:
        # A formula has no `concat`, so each part is guarded by its own place on the new axis.
        place = laid_out(context, places, layout)
        return ops.and_(
            *(
                ops.all_(part.build(layout), ops.eq(place, index), over=())
                for index, part in enumerate(parts)
            )
        )

    return atom(shape, build, stand_in(shape, None))
