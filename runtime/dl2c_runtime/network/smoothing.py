"""Rewrites a network so that it has slopes where the model has none."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from dl2c_runtime.network.fx_graphs import aten, calls_of, varying

_STEPPED = (aten.round, aten.floor, aten.ceil, aten.trunc)
# The slopes of these can be infinite or NaN, also in a branch that a `where` then drops.
_SINGULAR = (
    *(aten.sqrt, aten.rsqrt, aten.pow, aten.log, aten.log1p, aten.log2, aten.log10, aten.exp),
    *(aten.div, aten.reciprocal, aten.acos, aten.asin, aten.atanh, aten.atan2),
)
_MONOTONE = (aten.log, aten.clamp, aten.clamp_min)  # as in the logarithm of a probability
_ABOVE, _BELOW = (aten.gt, aten.ge), (aten.lt, aten.le)
_RESHAPES = (
    *(aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.permute),
    *(aten.transpose, aten.select, aten.slice, aten.alias, aten.clone, aten.detach, aten._to_copy),
    *(aten.cat, aten.stack, aten.expand),
)


def smooth(graph: fx.Graph, ranked: Collection[int]) -> None:
    """Rewrites the graph so that flat and saturating steps have a gradient.

    The graph runs with gradients on throughout, which already undoes any `no_grad`. The results at
    the places in `ranked` are only compared among their own elements. So they may be taken before a
    final activation, which keeps their order and hides the size of each gap.
    """
    moving, output = varying(graph), next(iter(reversed(graph.nodes)))
    results: Any = output.args[0]
    for place, result in enumerate(results):
        activations, is_alone = _final_activations(result)
        for node in filter(moving.__contains__, activations):
            is_softmax = node.target is aten._softmax.default
            if place in ranked and is_alone:
                for later in _monotone_steps(result, node):
                    later.target, later.args, later.kwargs = aten.alias.default, later.args[:1], {}
                node.target = aten._log_softmax.default if is_softmax else aten.alias.default
            else:
                _lend_slope(node, _log_odds if is_softmax else aten.alias.default, node.args[:2])
    for node in filter(moving.__contains__, calls_of(graph, aten.detach)):
        node.target = aten.alias.default
    for node in filter(moving.__contains__, calls_of(graph, *_STEPPED)):
        _lend_slope(node, aten.alias.default, node.args[:1])
    for node in filter(moving.__contains__, calls_of(graph, aten.sign, aten.sgn, aten.heaviside)):
        _lend_slope(node, _soft_step, node.args[:1])
    for node in filter(moving.__contains__, calls_of(graph, aten.floor_divide, aten.div)):
        if node.kwargs.get("rounding_mode", node.target.overloadpacket is aten.floor_divide):  # type: ignore[union-attr]
            _lend_slope(node, torch.true_divide, node.args[:2])
    _smooth_integers(graph, moving)
    for node in filter(moving.__contains__, calls_of(graph, *_SINGULAR)):
        with graph.inserting_before(node):
            guard = {
                x: graph.call_function(_finite_slope, (x,))
                for x in node.all_input_nodes
                if x in moving
            }
        node.args = fx.map_arg(node.args, lambda x: guard.get(x, x))  # noqa: B023


def _smooth_integers(graph: fx.Graph, moving: set[fx.Node]) -> None:
    """Gives each integer or truth that comes from reals a real twin, which lends it a slope."""
    twins: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        operator, dtype = getattr(node.target, "overloadpacket", None), node.meta.get("dtype")
        if node not in moving or dtype is None:
            continue
        arguments = fx.map_arg(node.args, lambda x: twins.get(x, x))
        has_twin = any(x in twins for x in node.all_input_nodes)
        is_arithmetic = operator in (aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.clamp)
        with graph.inserting_after(node):
            if dtype.is_floating_point:
                if has_twin and operator is aten._to_copy:
                    _lend_slope(node, aten.alias.default, arguments)
                elif has_twin and is_arithmetic:
                    _lend_slope(node, node.target, arguments, node.kwargs)
                elif operator is aten.where and node.args[0] in twins:
                    _lend_slope(node, _blend, (node.args[0], *arguments))
            elif operator in (*_ABOVE, *_BELOW):
                twins[node] = graph.call_function(
                    _soft_comparison, (*arguments, node, operator in _ABOVE)
                )
            elif operator is aten._to_copy:
                twins[node] = graph.call_function(_with_slope, (node, arguments[0]))
            elif has_twin and (is_arithmetic or operator in _RESHAPES):
                twins[node] = graph.call_function(node.target, arguments, node.kwargs)


def _final_activations(result: fx.Node) -> tuple[list[fx.Node], bool]:
    """Returns the saturating activations that a result comes from.

    It also returns whether the result is one such activation alone, which nothing else reads.
    """
    pending, found, is_alone = [result], [], True
    for node in pending:
        operator = getattr(node.target, "overloadpacket", None)
        is_alone &= len(node.users) == 1
        if operator in (aten._softmax, aten.sigmoid, aten.tanh):
            found.append(node)
        elif operator in (*_RESHAPES, *_MONOTONE, aten.rsub):
            is_alone &= operator not in (aten.rsub, aten.cat, aten.stack)
            pending += [x for x in node.all_input_nodes if x not in pending and x.meta]
    return found, is_alone


def _monotone_steps(result: Any, activation: fx.Node) -> list[fx.Node]:
    """Returns the logarithms and clamps that lie between the activation and the result."""
    steps = []
    while result is not activation:
        steps += [result] * (result.target.overloadpacket in _MONOTONE)
        result = result.args[0]
    return steps


def _log_odds(scores: Tensor, axis: int) -> Tensor:
    """Approximates the log odds of a softmax as each score minus the largest of the others."""
    if scores.shape[axis] < 2:
        return scores
    first, second = scores.topk(2, axis).values.split(1, axis)
    return scores - torch.where(scores == first, second, first)


def _lend_slope(node: fx.Node, function: Any, arguments: Any, keywords: Any = None) -> None:
    """Keeps the node's value, but gives it the gradient of `function(*arguments)`."""
    graph, users = node.graph, list(node.users)
    with graph.inserting_before(node.next):
        lender = graph.call_function(function, tuple(arguments), keywords)
        sloped = graph.call_function(_with_slope, (node, lender))
    for user in users:
        user.replace_input_with(node, sloped)


def _with_slope(value: Tensor, lender: Tensor) -> Tensor:
    """Returns the value as a real, whose gradient is that of `lender`."""
    dtype = value.dtype if value.is_floating_point() else torch.float32
    zero = (lender - lender.detach()).nan_to_num(0.0) if lender.is_floating_point() else 0
    return (value.detach().to(dtype) + zero).to(dtype)


def _soft_step(x: Tensor) -> Tensor:
    """Returns a ramp as wide as a sample's typical distance from the step."""
    sizes = x.detach().abs()
    axes = tuple(range(1, x.ndim)) if x.shape[1:].numel() > 1 else None
    return torch.tanh(x / sizes.mean(axes, keepdim=True).clamp(min=1e-12))


def _soft_comparison(a: Tensor, b: Tensor | float, truth: Tensor, is_above: bool) -> Tensor:
    gap = (a.float() - b) * (1 if is_above else -1)
    return _with_slope(truth, _soft_step(gap.nan_to_num(0.0)) / 2)


def _blend(truth: Tensor, soft: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Returns a `where` whose slope includes the jump between its branches."""
    return torch.where(truth, a, b) + soft * (a - b).detach().nan_to_num(0.0, 0.0, 0.0)


def _finite_slope(x: Any) -> Any:
    if isinstance(x, Tensor) and x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda slope: slope.nan_to_num(0.0, 0.0, 0.0))
    return x
