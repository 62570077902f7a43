"""Writes a dense network's forward and backward passes into a loop kernel."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Any

from dl2c_runtime.network.dense import Layer
from dl2c_runtime.stages.simd.memory import Buffer
from dl2c_runtime.stages.simd.symbolic_numbers import FLOAT, SymbolicNumber
from dl2c_runtime.strategies.product_loops import Elements, MatrixProduct, NarrowProduct

_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)  # Hastings' fit


class DenseLoops:
    """Writes the loops of a dense network, and declares their buffers when it is made.

    Vectors are numbered as `Layer` says.
    """

    def __init__(
        self,
        tl: Any,
        tm: Any,
        layers: Sequence[Layer],
        narrowed: Collection[int],
        point: Buffer,
        tensors: Iterator[Any],
    ) -> None:
        """`tensors` yields each weight, then the two paired matrices of each narrowed layer."""
        self._tl, self._functions = tl, _elementwise(tl, tm)
        self._layers = dict(enumerate(layers, 1))
        self._values, self._slopes = {0: point}, {0: tl.buffer(FLOAT, point.count, True)}
        for index, (kind, size, _) in self._layers.items():
            if kind == "weight":
                self._values[index] = tl.shared(next(tensors), FLOAT, size)
            else:
                self._values[index] = tl.buffer(FLOAT, size, True)
                self._slopes[index] = tl.buffer(FLOAT, size, True)
        self._products: dict[int, MatrixProduct] = {}
        for index, (kind, size, operands) in self._layers.items():
            if kind == "product":
                form = tl, self._values[operands[1]], self._layers[operands[1]].size // size, size
                self._products[index] = (
                    NarrowProduct(*form, list(islice(tensors, 2)))
                    if index in narrowed
                    else MatrixProduct(*form)
                )
        self.result, self.seed = self._values[len(layers)], self._slopes[len(layers)]
        self.gradient = self._slopes[0]
        self._sloped: set[int] = set()  # the vectors whose slope has its first term

    def forward(self, is_first: SymbolicNumber) -> None:
        """Writes the loops that compute `result`. `is_first` is true at the start of an ascent."""
        for index, (kind, size, operands) in self._layers.items():
            if kind != "weight":
                element = self._element(index, [self._values[x] for x in operands], is_first)
                for i in self._tl.range(size):
                    self._values[index][i] = element(i)

    def backward(self) -> None:
        """Turns `seed`, the slope of the result, into `gradient`."""
        for index, (kind, _, operands) in reversed(self._layers.items()):
            for place, operand in enumerate(operands):
                if operand in self._slopes:
                    term = self._term(index, kind, place, [self._values[x] for x in operands])
                    self.add_slope(operand, term)

    def add_slope(self, vector: int, term: Elements) -> None:
        """Writes a loop that adds `term` to the slope of that vector."""
        slope = self._slopes[vector]
        for i in self._tl.range(slope.count):
            slope[i] = slope[i] + term(i) if vector in self._sloped else term(i)
        self._sloped.add(vector)

    def _element(self, index: int, given: list[Buffer], is_first: SymbolicNumber) -> Elements:
        tl, x, kind = self._tl, given[0], self._layers[index].kind
        if kind == "product":
            sums = self._products[index].forward(x, is_first)
            return lambda i: sums(i) + given[2][i]
        if kind == "standardised":
            mean, spread = self._moments(*given)
            return lambda i: (x[i] - mean) / spread
        if kind in ("_softmax", "_log_softmax"):
            top = self._reduced(x, x.__getitem__, tl.maximum, -math.inf)
            total = tl.log(self._reduced(x, lambda i: tl.exp(x[i] - top)))
            outer = tl.exp if kind == "_softmax" else lambda value: value
            return lambda i: outer(x[i] - top - total)
        return lambda i: self._functions[kind][0](*(own[i] for own in given))

    def _term(self, index: int, kind: str, place: int, given: list[Buffer]) -> Elements:
        """Returns what a layer adds to the slope of the operand at that place."""
        tl, y, slope = self._tl, self._values[index], self._slopes[index]
        if kind == "product":
            return slope.__getitem__ if place else self._products[index].backward(slope)
        if kind in self._functions:
            rule = self._functions[kind][1 + place]
            return lambda i: rule(slope[i], y[i], *(own[i] for own in given))
        total = self._reduced(y, slope.__getitem__)
        along = self._reduced(y, lambda i: slope[i] * y[i])
        if kind == "_softmax":
            return lambda i: (slope[i] - along) * y[i]
        if kind == "_log_softmax":
            return lambda i: slope[i] - tl.exp(y[i]) * total
        spread = self._moments(*given)[1]
        return lambda i: (slope[i] - (total + y[i] * along) / y.count) / spread

    def _moments(self, x: Buffer, eps: Buffer) -> tuple[SymbolicNumber, SymbolicNumber]:
        mean = self._reduced(x, x.__getitem__) / x.count
        variance = self._reduced(x, lambda i: (x[i] - mean) * (x[i] - mean)) / x.count
        return mean, self._tl.sqrt(variance + eps[0])

    def _reduced(
        self,
        like: Buffer,
        term: Elements,
        join: Any = SymbolicNumber.__add__,
        start: float = 0,
    ) -> SymbolicNumber:
        total = self._tl.total(self._tl.constant(start, FLOAT), True)
        for i in self._tl.range(like.count):
            total[0] = join(total[0], term(i))
        return total[0]


def _elementwise(tl: Any, tm: Any) -> dict[str, tuple[Callable[..., Any], ...]]:
    """Returns, for each kind of layer, its function and its derivative for each operand.

    A derivative takes the slope `g` of the result, the result `y`, and the operands.
    """

    def density(x: Any) -> Any:
        return tl.exp(-0.5 * x * x)

    def normal(x: Any) -> Any:
        t, series = tl.constant(1, FLOAT) / (1 + 0.3275911 / math.sqrt(2) * tl.abs(x)), 0.0
        for coefficient in _ERF:
            series = (series + coefficient) * t
        tail = 0.5 * series * density(x)
        return tl.where(x < 0, tail, 1 - tail)

    def gate(x: Any) -> Any:
        return tm.sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x))

    return {
        "add": (lambda a, b: a + b, lambda g, *_: g, lambda g, *_: g),
        "sub": (lambda a, b: a - b, lambda g, *_: g, lambda g, *_: -g),
        "mul": (lambda a, b: a * b, lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
        "div": (lambda a, b: a / b, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
        "neg": (lambda x: -x, lambda g, *_: -g),
        "affine": (lambda x, a, b: x * a + b, lambda g, y, x, a, b: g * a),
        "relu": (lambda x: tl.where(x < 0, 0, x), lambda g, y, x: tl.where(y <= 0, 0, g)),
        "tanh": (tm.tanh, lambda g, y, x: g * (1 - y * y)),
        "sigmoid": (tm.sigmoid, lambda g, y, x: g * y * (1 - y)),
        "silu": (lambda x: x * tm.sigmoid(x), lambda g, y, x: g * (y + tm.sigmoid(x) * (1 - y))),
        "gelu_none": (
            lambda x: x * normal(x),
            lambda g, y, x: g * (normal(x) + x * density(x) / math.sqrt(2 * math.pi)),
        ),
        "gelu_tanh": (
            lambda x: x * gate(x),
            lambda g, y, x: g * (gate(x) + y * (1 - gate(x)) * (1.5957691 + 0.2140644 * x * x)),
        ),
        "leaky_relu": (
            lambda x, leak: tl.where(x > 0, x, x * leak),
            lambda g, y, x, leak: tl.where(x > 0, g, g * leak),
        ),
        "hardtanh": (
            lambda x, low, high: tl.minimum(tl.maximum(x, low), high),
            lambda g, y, x, low, high: tl.where((x <= low) | (x >= high), 0, g),
        ),
        "elu": (
            lambda x, a, outer, inner: outer * tl.where(x > 0, x, a * tm.expm1(x * inner)),
            lambda g, y, x, a, outer, inner: g * tl.where(x > 0, outer, inner * (y + a * outer)),
        ),
    }
