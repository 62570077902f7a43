"""Rewrites integer arithmetic on searched variables in reals, for bounds and for gradients."""

from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.types import BOOL, INT, REAL

_ARITHMETIC = (
    *(ops.add, ops.sub, ops.mul, ops.neg, ops.abs_, ops.maximum, ops.minimum, ops.mod),
    *(ops.sum_, ops.max_, ops.min_, ops.concat),
)


def as_reals(formula: Node) -> Node:
    """Rewrites integer arithmetic in reals, for matching a region.

    Beyond 2^24 the result may differ from the formula, so the formula stays as a check.
    """
    return _rewritten(formula, keeps_values=False)


def with_slopes(formula: Node) -> Node:
    """Gives each integer the gradient of the same term in reals, and keeps its exact value."""
    return _rewritten(formula, keeps_values=True)


def _rewritten(formula: Node, keeps_values: bool) -> Node:
    if not any(
        node.attrs.get("whole") and node.op is ops.variable for node in graph.walk([formula])
    ):
        return formula
    twins: dict[Node, Node] = {}
    truths: dict[Node, Node] = {}  # the same for formulas, which `count` turns back into numbers

    def twin(node: Node) -> Node:
        return twins.get(node) or ops.cast(node, dtype=REAL)

    def as_real(integer: Node, twin: Node) -> Node:
        exact = ops.cast(integer, dtype=REAL)
        return ops.slopes(exact, twin, ops.constant(True, BOOL)) if keeps_values else twin

    def visit(node: Node) -> Node | None:
        first = node.args[0] if node.args else node
        if first.op is ops.variable and node.op in (ops.cast, ops.ne) and node.dtype in (INT, BOOL):
            is_value = node.op is ops.cast or graph.equal(node.args[1], ops.constant(0, REAL))
            twins.update({node: first} if is_value and first.attrs.get("whole") else {})
        elif node.op is ops.crisp and first in truths:
            twins[node] = truths[first]
        elif twins.keys().isdisjoint(node.args):
            return None
        elif node.op is ops.cast and node.dtype is REAL:
            return as_real(first, twins[first])
        elif node.op is ops.compare and not keeps_values:
            return ops.compare(*map(twin, node.args), **node.attrs)
        elif node.op is ops.compare:
            gap = as_real(ops.sub(*node.args), ops.sub(*map(twin, node.args)))
            return ops.compare(gap, 0, **node.attrs)
        elif node.op is ops.holds:
            is_set = ops.compare(1, as_real(first, twins[first]), relation="<=")
            truths[is_set] = twins[first]
            return is_set
        elif node.op is ops.cast:
            twins[node] = twins[first]
        elif node.op is ops.invert:
            twins[node] = ops.sub(ops.constant(1, REAL), twins[first])
        elif node.op in _ARITHMETIC:
            twins[node] = node.op(*map(twin, node.args), **node.attrs)
        elif node.op in ops.MOVES and first in twins:
            twins[node] = node.op(twins[first], *node.args[1:], **node.attrs)
        return None

    return graph.rewrite([formula], visit)[0]
