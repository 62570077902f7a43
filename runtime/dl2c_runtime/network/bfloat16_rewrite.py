"""Rewrites a folded network to do its convolutions and large products in bfloat16 on a CPU.

Its results are rough. `strategies/rough_climb.py` decides where they are good enough for steps.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from dl2c_runtime.network import folding
from dl2c_runtime.network.fx_graphs import SIZES, aten, calls_of, varying
from dl2c_runtime.torch_internals import has_bfloat16_products, onednn_convolution, onednn_weight

_LARGE_MATRIX = 2**17  # elements; a smaller one, such as a last layer, stays exact at little cost
# oneDNN works in tiles along each row of an image, so short rows leave the tiles mostly empty.
# Up to this width, the batch becomes the last axis of one 3D image, which fills them.
_NARROW_IMAGE = 7
# These take bfloat16 as it comes. Every other operation gets float32 again.
_PASSING = (
    *(aten.relu, aten.relu_, aten.hardtanh, aten.leaky_relu, aten.silu, aten.gelu, aten.hardswish),
    *(aten.max_pool2d_with_indices, aten.avg_pool2d, aten.add, aten.cat, aten.reshape, aten.clone),
    *(aten.native_batch_norm, aten._native_batch_norm_legit_no_training),
)


def has_instructions() -> bool:
    """Whether this processor multiplies in bfloat16, and torch lets it."""
    is_allowed = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(is_allowed and is_wide and has_bfloat16_products())


def products(graph: fx.Graph, constants: Sequence[Tensor]) -> float:
    """Counts the multiplications for one sample that `narrow` would speed up, before folding."""
    dtypes = {x.dtype for x in constants} | {node.meta.get("dtype") for node in graph.nodes}
    if any(x and x.is_floating_point and x is not torch.float32 and x.itemsize < 4 for x in dtypes):
        return 0  # the model has chosen its own precisions
    total = 0
    for node in _matrix_products(graph):
        total += math.prod(node.meta["shape"]) * node.args[-1].meta["shape"][0]
    for node in calls_of(graph, aten.convolution):
        weight: Any = node.args[1]
        if len(node.meta["shape"]) == 4 and node.meta["dtype"] is torch.float32:
            shape = weight.meta.get("shape") or constants[weight.args[1]].shape
            total += math.prod(node.meta["shape"]) * math.prod(shape[1:])
    return total / SIZES[0]


def narrow(graph: fx.Graph, growth: float) -> None:
    """Folds the graph, and rewrites it in place to compute in bfloat16.

    The graph will run on batches up to `growth` times the recorded one.
    """
    folding.fold(graph, math.inf)
    matrices, narrowed = set(_matrix_products(graph)), set[fx.Node]()
    for node in graph.nodes:
        operation = getattr(node.target, "overloadpacket", node.target)
        given = [x for x in node.all_input_nodes if x in narrowed]
        with graph.inserting_before(node):
            if operation is folding.convolved and node.meta["dtype"] is torch.float32:
                _narrow_convolution(node, growth)
            elif node in matrices:
                node.args = tuple(graph.call_method("bfloat16", (x,)) for x in node.args)
            elif not (given and (operation in _PASSING or operation is operator.getitem)):
                for x in given:
                    node.replace_input_with(x, graph.call_function(_widened, (x,)))
                continue
        narrowed.add(node)
    for node in calls_of(graph, aten.add):
        if [user.target for user in node.users] == [aten.relu.default]:
            next(iter(node.users)).target = aten.relu_.default


def _matrix_products(graph: fx.Graph) -> list[Any]:
    """Returns the float32 products with a fixed matrix that is large enough to gain."""
    moving, nodes = varying(graph), list[Any](calls_of(graph, aten.mm, aten.addmm))
    fixed = [x for x in nodes if x.args[-1] not in moving and x.meta["dtype"] is torch.float32]
    return [x for x in fixed if math.prod(x.args[-1].meta.get("shape") or ()) >= _LARGE_MATRIX]


def _narrow_convolution(node: Any, growth: float) -> None:
    x, prepared, stride, padding, dilation, _, _, groups = node.args
    settings = [[*own, *own][:2] for own in (padding, stride, dilation)] + [groups]
    shape = node.meta["input"]
    size = shape and [int(shape[0] * growth / 2), *shape[1:]]
    if size and groups == 1 and node.meta["shape"][3] <= _NARROW_IMAGE:
        settings = [*([*own, last] for own, last in zip(settings, (0, 1, 1), strict=False)), groups]
        size = [1, *size[1:], size[0]]
    weights = node.graph.call_function(_packed, (prepared, settings, size))
    has_relu = [user.target for user in node.users] == [aten.relu_.default]
    if has_relu:
        relu = next(iter(node.users))
        relu.replace_all_uses_with(node)
        node.graph.erase_node(relu)
    node.target, node.args = _convolved, (x, weights, settings, has_relu)


def _packed(prepared: Any, settings: list[Any], size: list[int] | None) -> tuple[Any, ...]:
    """Returns the weight and the bias in bfloat16, and the weight again in oneDNN's own layout."""
    weight, bias = prepared[0].bfloat16(), None if prepared[1] is None else prepared[1].bfloat16()
    if len(settings[0]) == 3:
        weight = weight[..., None].contiguous(memory_format=torch.channels_last_3d)
    return weight, bias, onednn_weight(weight, settings, size)


def _convolved(x: Tensor, weights: tuple[Any, ...], *rest: Any) -> Tensor:
    if weights[0].ndim == 4:
        x = x.to(torch.bfloat16, memory_format=torch.channels_last)
        return _Convolution.apply(x, weights, *rest)
    x = x.permute(1, 2, 3, 0)[None].to(torch.bfloat16, memory_format=torch.channels_last_3d)
    return _Convolution.apply(x, weights, *rest).squeeze(0).permute(3, 0, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Any, settings: list[Any], has_relu: bool) -> Tensor:
        ctx.weight, bias, packed = weights
        result = onednn_convolution(x, packed, bias, settings, has_relu)
        ctx.settings = settings
        ctx.save_for_backward(x, result if has_relu else None)
        return result

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (x, result), (padding, stride, dilation, groups) = ctx.saved_tensors, ctx.settings
        slope = slope if result is None else aten.threshold_backward(slope, result, 0)
        settings = stride, padding, dilation, False, [0] * len(stride), groups, [True, False, False]
        return aten.convolution_backward(slope, x, ctx.weight, None, *settings)[0], None, None, None


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype is torch.bfloat16 else x
