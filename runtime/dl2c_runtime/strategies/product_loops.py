"""Writes the product of a matrix and each sample's vector into a loop kernel."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dl2c_runtime.stages.simd.memory import Buffer
from dl2c_runtime.stages.simd.symbolic_numbers import FLOAT, LANES, SymbolicNumber

Elements = Callable[[SymbolicNumber], SymbolicNumber]  # of a vector, by index


class MatrixProduct:
    """Writes a float32 product with a matrix that has a row for each output."""

    def __init__(self, tl: Any, matrix: Buffer, inputs: int, outputs: int) -> None:
        self._tl, self._matrix, self._inputs, self._outputs = tl, matrix, inputs, outputs
        self._results, self._slopes = (tl.buffer(FLOAT, n, True) for n in (outputs, inputs))

    def forward(self, x: Buffer, is_first: SymbolicNumber) -> Elements:
        """Writes the product with `x`. `is_first` is true at the start of an ascent."""
        _multiply(self._tl, self._results, x, self._matrix, (1, self._inputs), _added_product)
        return self._results.__getitem__

    def backward(self, slope: Buffer) -> Elements:
        """Writes the product of the transposed matrix and `slope`."""
        _multiply(self._tl, self._slopes, slope, self._matrix, (self._inputs, 1), _added_product)
        return self._slopes.__getitem__


class NarrowProduct(MatrixProduct):
    """Writes the product in bfloat16, where one instruction adds two terms.

    The product at the start is exact, and only the change since then is rounded. So the error is a
    share of what the steps have gained, however small the region is.
    """

    def __init__(
        self, tl: Any, matrix: Buffer, inputs: int, outputs: int, paired: list[Any]
    ) -> None:
        """`paired` are the two tensors of `paired_matrices`."""
        super().__init__(tl, matrix, inputs, outputs)
        halves = math.ceil(inputs / 2), math.ceil(outputs / 2)
        self._by_inputs = tl.shared(paired[0], FLOAT, outputs * halves[0])
        self._by_outputs = tl.shared(paired[1], FLOAT, halves[1] * inputs)
        self._start, self._changes = (tl.buffer(FLOAT, n, True) for n in (inputs, outputs))
        self._input_pairs, self._slope_pairs = (tl.buffer(FLOAT, n, True) for n in halves)

    def forward(self, x: Buffer, is_first: SymbolicNumber) -> Elements:
        tl, pairs = self._tl, self._input_pairs
        for _ in tl.range(is_first.to(tl.int64)):
            super().forward(x, is_first)
            for i in tl.range(self._inputs):
                self._start[i] = x[i]
        for _ in tl.range((is_first == 0).to(tl.int64)):
            self._pair(pairs, lambda i: x[i] - self._start[i], self._inputs)
            _multiply(tl, self._changes, pairs, self._by_inputs, (1, pairs.count), _added_pairs)
        return lambda i: self._results[i] + tl.where(is_first, 0, self._changes[i])

    def backward(self, slope: Buffer) -> Elements:
        pairs, strides = self._slope_pairs, (self._inputs, 1)
        self._pair(pairs, slope.__getitem__, self._outputs)
        _multiply(self._tl, self._slopes, pairs, self._by_outputs, strides, _added_pairs)
        return self._slopes.__getitem__

    def _pair(self, pairs: Buffer, element: Elements, count: int) -> None:
        """Rounds the elements to bfloat16, and stores each two in the bits of one float."""
        for i in self._tl.range(pairs.count):
            # An odd count repeats the last element, which is then multiplied by a weight of 0.
            places = 2 * i, self._tl.minimum(2 * i + 1, count - 1)
            low, high = (element(k).cast("bitcast", "i32") + 0x8000 for k in places)
            pairs[i] = (low >> 16 & 0xFFFF | high & -0x10000).cast("bitcast", FLOAT)


def paired_matrices(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix in bfloat16 with neighbouring columns in pairs, and with rows in pairs."""
    (outputs, inputs), narrow = matrix.shape, matrix.bfloat16()
    by_inputs = F.pad(narrow, (0, 1)) if inputs % 2 else narrow
    bits = (F.pad(narrow, (0, 0, 0, 1)) if outputs % 2 else narrow).view(torch.uint16).int()
    return by_inputs, bits[0::2].add(bits[1::2], alpha=2**16)


def _multiply(
    tl: Any,
    sums: Buffer,
    x: Buffer,
    matrix: Buffer,
    strides: tuple[Any, Any],
    added: Callable[..., SymbolicNumber],
) -> None:
    """Writes the loops that fill `sums`, in tiles whose totals stay in registers.

    `strides` are those of the matrix along `x`, and along the sums.
    """
    outputs: Any = sums.count
    # A processor with wider vectors also has twice as many registers.
    tiles = math.ceil(outputs / (12 if x.address.code.lanes == LANES else 16))
    width = math.ceil(outputs / tiles)
    for tile in tl.range(tiles):
        first = tl.minimum(tile * width, outputs - width)  # the last tile overlaps
        totals = [tl.total(tl.constant(0, FLOAT), True) for _ in range(width)]
        for k in tl.range(x.count):
            element, row = x[k], matrix.from_element(k * strides[0] + first * strides[1])
            for j, total in enumerate(totals):
                total[0] = added(total[0], element, row[j * strides[1]])
        for j, total in enumerate(totals):
            sums[first + j] = total[0]


def _added_product(total: SymbolicNumber, a: SymbolicNumber, b: SymbolicNumber) -> SymbolicNumber:
    return total.code.intrinsic("fmuladd", a, b, total)


def _added_pairs(total: SymbolicNumber, a: SymbolicNumber, b: SymbolicNumber) -> SymbolicNumber:
    code, halves = total.code, "<32 x bfloat>"
    pairs = [code.let(f"bitcast {x.spread()} to {halves}", halves) for x in (a, b)]
    return code.call("@llvm.x86.avx512bf16.dpbf16ps.512", [total, *pairs], FLOAT, True)
