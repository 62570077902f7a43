"""Rewrites a convolutional network to run faster on a CPU. Only its rounding changes.

Each convolution works channels-last and absorbs the BatchNorm that follows it. A ReLU after that
works in place.
"""

import math

import torch
from torch import Tensor, fx, nn

from dl2c_runtime.network.fx_graphs import aten, calls_of, varying

# Rewriting a weight costs more than it saves on an input this many times smaller.
_SMALL_INPUT = 16


def fold(graph: fx.Graph, growth: float) -> None:
    """Rewrites the graph in place, folding each frozen BatchNorm into the convolution before it.

    The graph must not write to tensors. It will run on batches up to `growth` times the recorded
    one.
    """
    moving = varying(graph)
    for node in calls_of(graph, aten.convolution):
        x, weight, bias, *_, is_transposed, _, _ = node.args
        assert isinstance(x, fx.Node)
        shape = node.meta["shape"]
        if len(shape) != 4 or is_transposed or weight in moving or bias in moving:
            continue
        inputs = growth * math.prod(x.meta.get("shape") or shape)
        norm = _only_norm(node, moving)
        with graph.inserting_before(norm or node):
            statistics = norm and (*norm.args[1:5], norm.args[-1])
            pair = graph.call_function(_prepared, (weight, bias, statistics, _SMALL_INPUT * inputs))
            folded = graph.call_function(convolved, (x, pair, *node.args[3:]))
            folded.meta.update(node.meta, input=x.meta.get("shape"))
        (next(iter(norm.users)) if norm else node).replace_all_uses_with(folded)
        if [user.target for user in folded.users] == [aten.relu.default]:
            next(iter(folded.users)).target = aten.relu_.default
    for node in calls_of(graph, aten.view, aten._unsafe_view):
        if node.target is not aten.view.dtype:  # the strides are not those that were recorded
            node.target = aten.reshape.default
    graph.eliminate_dead_code(lambda node: node.op != "call_function")


def _only_norm(node: fx.Node, moving: set[fx.Node]) -> fx.Node | None:
    """Returns the BatchNorm with fixed statistics that alone reads the node, if there is one."""
    norm, *others = node.users
    is_frozen = norm.target is aten._native_batch_norm_legit_no_training.default or (
        norm.target is aten.native_batch_norm.default and not norm.args[5]
    )
    is_plain = is_frozen and [user.args[1:] for user in norm.users] == [(0,)]
    return norm if is_plain and not others and moving.isdisjoint(norm.args[1:5]) else None


def _prepared(
    weight: Tensor, bias: Tensor | None, statistics: tuple[Tensor, ...] | None, most: float
) -> tuple[Tensor, Tensor | None, tuple[Tensor, ...] | None]:
    """Returns the weight, the bias, and the statistics if they are still to be applied."""
    if weight.numel() > most:
        return weight, bias, statistics
    if statistics:
        scale, shift, mean, variance, eps = statistics
        fused = nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, eps, scale, shift)  # type: ignore[arg-type]
        weight, bias = (x.detach() for x in fused)
    # Not `contiguous`, which leaves a weight with one input channel as it is.
    return torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight), bias, None


def convolved(
    x: Tensor, prepared: tuple[Tensor, Tensor | None, tuple[Tensor, ...] | None], *settings: object
) -> Tensor:
    """Runs a folded convolution, and then its BatchNorm if that was not worth folding."""
    weight, bias, statistics = prepared
    is_plain = weight.stride(-1) == 1 and weight.stride(1) != 1
    result = torch.convolution(x.contiguous() if is_plain else x, weight, bias, *settings)  # type: ignore[arg-type]
    if not statistics:
        return result
    scale, shift, mean, variance, eps = statistics
    return nn.functional.batch_norm(result, mean, variance, scale, shift, eps=eps)  # type: ignore[arg-type]
