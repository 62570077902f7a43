"""Reads a graph as dense layers over one vector for each sample, which a CPU kernel can run."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from dl2c_runtime.network.fx_graphs import SIZES, varying
from dl2c_runtime.torch_internals import argument_names

MOST_WEIGHTS = 2**20  # each block of samples reads them twice in a step, so they must fit a cache
_MOST_LAYERS = 48  # so that the kernel's build is quick
_SAME_ELEMENTS = {"view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias", "detach"}
_ACTIVATIONS = {"relu", "tanh", "sigmoid", "silu", "gelu", "neg", "leaky_relu", "hardtanh", "elu"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_FROZEN_NORMS = {"native_batch_norm", "_native_batch_norm_legit_no_training"}


class Layer(NamedTuple):
    """One step of a dense network.

    Vector 0 is the network's argument, and each layer adds the next vector.
    """

    kind: str  # "weight" takes the next of the weights; `strategies/dense_loops.py` has the others
    size: int
    operands: tuple[int, ...] = ()


class DenseForm(NamedTuple):
    layers: tuple[Layer, ...]  # the last one gives the result
    shape: tuple[int, ...]  # of one sample's result
    weights: Callable[[Sequence[Tensor]], Sequence[Tensor]]  # from the recording's constants


class _NotDense(Exception):
    pass


def dense_form(graph: fx.Graph) -> DenseForm | None:
    """Returns the graph as dense layers, or None if a kernel cannot run it.

    The graph must take one tensor, give one, and be small enough.
    """
    results: Any = next(iter(reversed(graph.nodes))).args[0]
    reader = _Reader(graph)
    try:
        last = reader.vector(results[0])
    except (_NotDense, RecursionError):
        return None
    layers = tuple(reader.layers)
    count = sum(layer.size for layer in layers if layer.kind == "weight")
    if len(results) > 1 or not 0 < last == len(layers) <= _MOST_LAYERS or count > MOST_WEIGHTS:
        return None
    reader.weights.output(reader.taken)
    prepare = fx.GraphModule(nn.Module(), reader.weights).forward
    return DenseForm(layers, _shape(results[0])[1:], prepare)


class _Reader:
    def __init__(self, graph: fx.Graph) -> None:
        self.layers: list[Layer] = []
        self.weights, self.taken = fx.Graph(), list[fx.Node]()  # it computes the weights
        self._moving, self._vectors = varying(graph), dict[fx.Node, int]()
        self._copies: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            if node not in self._moving:
                self._copies[node] = self.weights.node_copy(node, self._copies.__getitem__)

    def vector(self, node: Any) -> int:
        """Returns the number of the vector that holds the node's value, adding layers as needed."""
        if node not in self._moving:
            raise _NotDense
        if node not in self._vectors:
            self._vectors[node] = self._read(node)
        return self._vectors[node]

    def _read(self, node: Any) -> int:
        if node.target is operator.getitem:
            source, item = node.args
            if item or source.op == "placeholder":
                return self._argument(item)
            return self._norm(source)
        name, given = _call(node)
        x, shape = node.args[0], _shape(node)
        size = math.prod(shape[1:])
        if node.meta["dtype"] is not torch.float32 or shape[:1] != SIZES[:1] or not size:
            raise _NotDense
        if name in _SAME_ELEMENTS:
            return self.vector(x)
        if name in ("mm", "addmm") and given.get("alpha", 1) == given.get("beta", 1) == 1:
            return self._product(node.args[-2], node.args[-1], x if name == "addmm" else 0.0, shape)
        if name in _ARITHMETIC and given.get("alpha", 1) == 1 and not given.get("rounding_mode"):
            return self._elementwise(name, shape, *node.args[:2])
        if name in ("_softmax", "_log_softmax") and shape[given["dim"]] == size and given["dim"]:
            return self._added(name, size, self.vector(x))
        if name not in _ACTIVATIONS:
            raise _NotDense
        if name == "gelu":
            return self._elementwise(f"gelu_{given['approximate']}", shape, x)
        return self._elementwise(name, shape, *given.values())

    def _argument(self, place: int) -> int:
        if place:
            raise _NotDense
        return 0

    def _product(self, x: fx.Node, matrix: Any, bias: Any, shape: tuple[int, ...]) -> int:
        """Adds a layer that multiplies by a matrix, and returns its vector's number.

        Its weight has a row for each output.
        """
        vector = self.vector(x)
        rows = self.weights.call_method("t", (self._fixed(matrix),))
        weight = self._weight(rows, (shape[1], _shape(x)[1]))
        return self._added("product", shape[1], vector, weight, self._operand(bias, shape))

    def _norm(self, node: Any) -> int:
        name, given = _call(node)
        x, shape = self.vector(node.args[0]), _shape(node.args[0])
        size, scale, shift = math.prod(shape[1:]), given.get("weight"), given.get("bias")
        if name == "native_layer_norm" and tuple(given["normalized_shape"]) == shape[1:]:
            x = self._added("standardised", size, x, self._operand(given["eps"], shape))
            factors = [1.0 if scale is None else scale, 0.0 if shift is None else shift]
            scale, shift = (self._operand(own, shape) for own in factors)
        elif name in _FROZEN_NORMS and len(shape) == 2 and not given.get("training"):
            parts = given["running_mean"], given["running_var"], given["eps"], scale, shift
            pair = self.weights.call_function(_scale_and_shift, tuple(map(self._fixed, parts)))
            ends = (self.weights.call_function(operator.getitem, (pair, i)) for i in (0, 1))
            scale, shift = (self._weight(end, shape[1:]) for end in ends)
        else:
            raise _NotDense
        return self._added("affine", size, x, scale, shift)

    def _elementwise(self, kind: str, shape: tuple[int, ...], *operands: Any) -> int:
        return self._added(kind, math.prod(shape[1:]), *(self._operand(x, shape) for x in operands))

    def _operand(self, value: Any, shape: tuple[int, ...]) -> int:
        if value not in self._moving:  # a number is a weight too, so that a new one needs no build
            return self._weight(self._fixed(value), (1, *shape[1:]))
        if _shape(value) != shape:
            raise _NotDense
        return self.vector(value)

    def _fixed(self, value: Any) -> Any:
        if value in self._moving:
            raise _NotDense
        return self._copies.get(value, value)

    def _weight(self, value: Any, shape: tuple[int, ...]) -> int:
        self.taken.append(self.weights.call_function(_written_out, (value, shape)))
        return self._added("weight", math.prod(shape))

    def _added(self, kind: str, size: int, *operands: int) -> int:
        self.layers.append(Layer(kind, size, operands))
        return len(self.layers)


def _call(node: Any) -> tuple[str, dict[str, Any]]:
    """Returns the name of the node's ATen operation, and each of its arguments by name."""
    if getattr(node.target, "namespace", None) != "aten":
        raise _NotDense
    defaults = argument_names(node.target)
    given = defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
    return node.target.overloadpacket.__name__, given


def _shape(node: Any) -> tuple[int, ...]:
    if node.target is operator.getitem and node.args[0].op != "placeholder":
        return _shape(node.args[0].args[0])  # a norm's result is like its operand
    if node.meta.get("shape") is None:
        raise _NotDense
    return node.meta["shape"]


def _written_out(value: Tensor | float, shape: tuple[int, ...]) -> Tensor:
    """Returns a weight or a number as a contiguous float32 tensor with that many elements."""
    if not isinstance(value, Tensor):
        return torch.full(shape, value, dtype=torch.float32, device="cpu")
    if value.numel() != math.prod(shape):
        value = value.expand(shape)
    return (value if value.dtype is torch.float32 else value.float()).contiguous()


def _scale_and_shift(
    mean: Tensor, variance: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale
