"""The derivative that `grad` means: the true one, through models, and as a term like any other.

The arithmetic around a model is differentiated here, so it fuses with the rest of its stage. Only
the model itself is left to autograd, by a `pullback`.
"""

from collections.abc import Sequence

from dl2c.ir import graph, ops
from dl2c.ir.derivatives import Cotangents, gradients
from dl2c.ir.node import Node

_STEPS = (ops.call, ops.pullback)


def total_derivative(seed: Node, term: Node, source: Node) -> Node | None:
    """Returns the cotangent of `source`, given that of `term`. None means that it is zero."""
    (found,) = gradients({term: seed}, [source], _ThroughModels())
    if found is None:
        return None
    # `finite` would turn a NaN that a model's gradient holds into a slope of 0.
    pulled = graph.dependents([found], lambda node: node.op is ops.pulled)
    new: dict[Node, Node] = {}
    for node in graph.walk([found]):
        if node in pulled:
            args = [new.get(arg, arg) for arg in node.args]
            new[node] = args[0] if node.op is ops.finite else node.with_args(args)
    return new.get(found, found)


class _ThroughModels:
    """The chain rule of `grad`, which also passes through model calls.

    It holds back the cotangents of a step's results, so that one backward pass takes them all.
    """

    def __init__(self) -> None:
        self._waiting: dict[Node, list[Node]] = {}

    def passes(self, node: Node) -> bool:
        if node.op in (*_STEPS, ops.output, ops.pulled):
            return True
        return node.dtype.is_float and bool(node.op.derivative or node.op.expand)

    def __call__(self, node: Node, cotangent: Node | None) -> Cotangents:
        if node.op in _STEPS:
            return _pulled_back(node, self._waiting.pop(node, []))
        if cotangent is None:
            return []
        if node.op in (ops.output, ops.pulled):
            self._waiting.setdefault(node.args[0], []).extend([node, cotangent])
            return []
        if node.op is ops.slopes:  # whose own slope is made up, for training
            return [(node.args[0], cotangent)]
        if node.op.derivative and node.op is not ops.resample:
            return zip(node.args, node.op.derivative(cotangent, node, *node.args), strict=True)
        return _through_expansion(node, cotangent)


def _pulled_back(step: Node, pairs: Sequence[Node]) -> Cotangents:
    """Returns the cotangents of a step's operands, given its results and their cotangents.

    The results depend on the call's arguments, and on the seed of each earlier backward pass.
    """
    if not pairs:
        return []
    call = step if step.op is ops.call else step.args[0]
    pullback = ops.pullback(call, *pairs)
    places = [(call, place) for place in range(len(call.args))]
    while step.op is ops.pullback:
        places += [(step, place) for place in range(2, len(step.args), 2)]
        step = step.args[1].args[0]  # whose results it pulled back
    return [(x.args[place], ops.pulled(pullback, x, place=place)) for x, place in places]


def _through_expansion(node: Node, cotangent: Node) -> Cotangents:
    # A view of a view is built past its operand, so the expansion gets operands of its own.
    stand_ins = [ops.local(key=f"#{i}", type=arg.type) for i, arg in enumerate(node.args)]
    expand = ops.resample_by_gathers if node.op is ops.resample else node.op.expand
    assert expand
    parts = gradients({expand(*stand_ins, **node.attrs): cotangent}, stand_ins, _ThroughModels())
    given = dict(zip(stand_ins, node.args, strict=True))
    return [
        (arg, graph.substitute([part], given)[0])
        for arg, part in zip(node.args, parts, strict=True)
        if part
    ]
