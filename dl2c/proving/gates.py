"""A claim's formula, as gates over one vector of gaps.

A *gap* is a number that is at most 0 where its atom holds, such as `a - b` for `a <= b`. So a
conjunction's gap is the largest of its parts' gaps, and a disjunction's the least. Upper bounds on
the atoms' gaps bound the formula's. A *gate* is one conjunction or disjunction, and each gap and
each gate has a numbered *slot* for its value.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape
from dl2c.ir.types import BOOL
from dl2c.proving.bounding.rounding_errors import Unbounded
from dl2c.proving.bounding.tensors import MOST_ELEMENTS
from dl2c.proving.claims import connected
from dl2c.recursion import recursive

_TRUE, _FALSE = 0, 1  # the first two slots; the gaps follow, and then the gates


class Gap(NamedTuple):
    """The gap of one atom, with a value for each of its elements.

    For a comparison, it is the first side minus the second. For a bool, it is 1 where that is false
    and 0 elsewhere. `is_reversed` swaps the sides or negates the bool. A strict gap must be below
    0.
    """

    atom: Node
    is_reversed: bool
    is_strict: bool = False
    shape: tuple[int, ...] = ()


class _Row(NamedTuple):
    """Gates of one kind and width, whose slots follow each other."""

    is_conjunction: bool
    inputs: Tensor


class Gates:
    """Call it with bounds on the gaps, along the last axis, for a bound on the formula's gap."""

    def __init__(
        self, formula: Node, sized: Callable[[Shape], tuple[int, ...]], device: torch.device
    ) -> None:
        self._sized, self._count = sized, 2
        self._slots: dict[tuple[Node, bool], np.ndarray] = {}
        self._gaps: dict[Gap, np.ndarray] = {}
        self._gates: list[tuple[bool, np.ndarray, np.ndarray]] = []
        root = self._of(formula, False)
        self.gaps = list(self._gaps)
        self._arrange(int(root.item()), device)

    def values(self, gaps: Tensor) -> Tensor:
        """Returns the gap of each slot, along the last axis."""
        ends = gaps.new_tensor([-torch.inf, torch.inf]).expand(*gaps.shape[:-1], 2)
        values = torch.cat([ends, gaps], -1)
        for is_conjunction, inputs in self._rows:
            parts = values[..., inputs]
            values = torch.cat([values, parts.amax(-1) if is_conjunction else parts.amin(-1)], -1)
        return values

    def __call__(self, gaps: Tensor) -> Tensor:
        return self.values(gaps)[..., self._root]

    def open_gaps(self, gaps: Tensor) -> Tensor:
        """Flags the gaps that are above 0 and that help to keep the formula's gap above 0."""
        is_open = self.values(gaps) > 0
        return self._downward(is_open[:, self._root], lambda row: is_open[:, row.inputs])

    def necessary(self, gaps: Tensor) -> Tensor:
        """Flags the gaps that hold, and whose failure alone would make the formula fail."""
        holds = self.values(gaps) <= 0

        def passed(row: _Row) -> Tensor:
            own = holds[:, row.inputs]
            return own if row.is_conjunction else own & (own.sum(2, keepdim=True) == 1)

        return self._downward(holds[:, self._root], passed)

    def _downward(self, at_root: Tensor, passed: Callable[[_Row], Tensor]) -> Tensor:
        """Flags the gaps that a mark at the root reaches, through the inputs that are `passed`."""
        marks = torch.zeros(len(at_root), self._count, device=at_root.device)
        marks[:, self._root], end = at_root, self._count
        for row in reversed(self._rows):
            own = marks[:, end - len(row.inputs) : end, None] > 0
            marks.index_add_(1, row.inputs.flatten(), (own & passed(row)).flatten(1).float())
            end -= len(row.inputs)
        return marks[:, 2:end] > 0

    def _of(self, node: Node, is_negated: bool) -> np.ndarray:
        if (node, is_negated) not in self._slots:
            self._slots[node, is_negated] = self._built(node, is_negated)
        return self._slots[node, is_negated]

    @recursive
    def _built(self, node: Node, is_negated: bool) -> np.ndarray:
        """Returns slots that hold where the node is true or, if negated, where it is not true."""
        if node.op is ops.compare:
            return self._comparison(node, is_negated)
        if not (operands := connected(node)):
            assert node.dtype is BOOL
            return self._gap(Gap(node, is_negated))
        if node.op in (ops.invert, ops.not_):
            return self._of(operands[0], not is_negated)
        if node.op not in (ops.all_, ops.any_):
            assert node.op in (ops.and_, ops.or_, ops.both, ops.known) or len(operands) == 1
            parts = np.broadcast_arrays(*(self._of(x, is_negated) for x in operands))
            return self._gate((node.op is not ops.or_) != is_negated, np.stack(parts, -1))
        is_all, body = node.op is ops.all_, self._of(operands[0], is_negated)
        if operands[1:]:
            parts = np.broadcast_arrays(body, self._of(operands[1], is_negated != is_all))
            body = self._gate(is_all == is_negated, np.stack(parts, -1))
        outer, inner = self._sized(node.shape), self._sized(node["over"])
        rows = np.broadcast_to(body, outer + inner).reshape(*outer, int(np.prod(inner)))
        return self._gate(is_all != is_negated, rows)

    def _comparison(self, node: Node, is_negated: bool) -> np.ndarray:
        relation = node["relation"]
        if "<" in relation:
            return self._gap(Gap(node, is_negated, (relation == "<") != is_negated))
        is_equality = (relation == "=") != is_negated
        sides = [self._gap(Gap(node, side, not is_equality)) for side in (False, True)]
        return self._gate(is_equality, np.stack(sides, -1))

    def _gap(self, gap: Gap) -> np.ndarray:
        gap = gap._replace(shape=self._sized(gap.atom.shape))
        if gap not in self._gaps:
            self._gaps[gap] = self._fresh(gap.shape)
        return self._gaps[gap]

    def _gate(self, is_conjunction: bool, inputs: np.ndarray) -> np.ndarray:
        if inputs.shape[-1] < 2:
            empty = np.full(inputs.shape[:-1], _TRUE if is_conjunction else _FALSE)
            return inputs[..., 0] if inputs.shape[-1] else empty
        slots = self._fresh(inputs.shape[:-1])
        self._gates.append((is_conjunction, inputs.reshape(-1, inputs.shape[-1]), slots.ravel()))
        return slots

    def _fresh(self, shape: Sequence[int]) -> np.ndarray:
        """Returns an array of new slots."""
        first, self._count = self._count, self._count + int(np.prod(shape))
        if self._count > MOST_ELEMENTS:
            raise Unbounded(f"the formula has over {MOST_ELEMENTS:,} parts for one sample")
        return np.arange(first, self._count).reshape(shape)

    def _arrange(self, root: int, device: torch.device) -> None:
        """Numbers the slots anew, so that gates which can be evaluated together are neighbours."""
        heights = np.zeros(self._count, int)
        rows: Mapping[tuple[int, bool, int], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(
            list
        )
        for is_conjunction, inputs, slots in self._gates:
            height = heights[slots] = 1 + heights[inputs].max(initial=0)
            rows[height, is_conjunction, inputs.shape[1]].append((inputs, slots))
        gates = [slots for key in sorted(rows) for _, slots in rows[key]]
        order = np.concatenate([[_TRUE, _FALSE], *(x.ravel() for x in self._gaps.values()), *gates])
        numbers = np.argsort(order)
        self._root = int(numbers[root])
        self._rows = [
            _Row(
                key[1],
                torch.tensor(numbers[np.concatenate([x for x, _ in rows[key]])], device=device),
            )
            for key in sorted(rows)
        ]
