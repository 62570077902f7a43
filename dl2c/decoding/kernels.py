"""Evaluates a circuit on the CPU as machine code in float64, on a vector of samples at a time.

One pass from the leaves serves three semirings. Probabilities are the fastest, and are exact unless
the result nears underflow. Logarithms take over for those samples, and the maximum decodes. `tl` is
the runtime's language for loop kernels, in `dl2c_runtime/stages/simd/`.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c.decoding.circuit import LEAST, WORST, Circuit, CircuitTables
from dl2c.decoding.diagram import FALSE, TRUE
from dl2c_runtime.stages.loops import launch
from dl2c_runtime.stages.threads import BUILDING

_SAFE_LOSS = 600  # below this, whatever underflowed is less than e^-100 of the probability
_LARGE = 1e300


class _Semiring(NamedTuple):
    zero: float
    one: float
    plus: Callable[[Any, Any, Any], Any]  # (tl, a, b)
    times: Callable[[Any, Any], Any]


def _larger(tl: Any, a: Any, b: Any) -> Any:
    return tl.where(b > a, b, a)


def _log_add(tl: Any, a: Any, b: Any) -> Any:
    high = tl.maximum(a, b)
    return tl.where(high == -math.inf, high, high + tl.log(1 + tl.exp(-tl.abs(a - b))))


_PLAIN = _Semiring(0.0, 1.0, lambda tl, a, b: a + b, lambda a, b: a * b)
_LOGS = _Semiring(-math.inf, 0.0, _log_add, lambda a, b: a + b)
_BEST = _Semiring(-math.inf, 0.0, _larger, lambda a, b: a + b)


def count(
    circuit: Circuit, scores: Tensor, digits: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns -log P and its gradient. The loss is NaN where a score that it reads is NaN."""

    def run(semiring: _Semiring, scores: Tensor, digits: Tensor) -> tuple[Tensor, Tensor | None]:
        loss = scores.new_empty(len(scores))
        gradient = torch.empty_like(scores) if with_gradient else None
        _launch(semiring, circuit, scores, digits, loss, gradient)
        return loss, gradient

    loss, gradient = run(_PLAIN, scores, digits)
    if not loss.max().item() <= _SAFE_LOSS:
        small = (loss > _SAFE_LOSS).nonzero()[:, 0]
        loss[small], again = run(_LOGS, scores[small], digits[small])
        if gradient is not None and again is not None:
            gradient[small] = again
    return loss, gradient


def best(circuit: Circuit, scores: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the most probable value of each label, and whether they satisfy the formula."""
    labels = digits.new_empty(len(scores), circuit.label_count + 1)
    found = digits.new_empty(len(scores), dtype=torch.bool)
    _launch(_BEST, circuit, scores, digits, found, labels)
    return labels[:, :-1], found


def _launch(
    semiring: _Semiring, circuit: Circuit, scores: Tensor, digits: Tensor, *results: Tensor | None
) -> None:
    if len(scores):
        program = _program(semiring, scores.dtype, results[1] is not None)
        sizes = [
            *map(len, circuit.tables),
            scores.shape[1],
            circuit.slots,
            circuit.root,
            circuit.depth,
        ]
        tensors = [*circuit.tables, scores, digits, *results]
        launch(program, tensors, sizes, len(scores), len(circuit.tables.edge_sets))


@cache
def _program(semiring: _Semiring, dtype: torch.dtype, has_second_result: bool) -> Any:
    with BUILDING:
        from dl2c_runtime.stages.simd import machine

        tables = len(CircuitTables._fields)
        roles = [machine.Pointer] * (tables + 3) + [machine.Pointer if has_second_result else None]
        kernel = _decoding if semiring is _BEST else _counting
        return machine.MachineCode(
            partial(kernel, semiring), dtype, [*roles, *[int] * (tables + 4)]
        )


class _Pass:
    """The buffers and loops that counting and decoding share."""

    def __init__(self, semiring: _Semiring, tl: Any, arguments: tuple[Any, ...]) -> None:
        tables = len(CircuitTables._fields)
        scores, digits, *self.results = arguments[tables : tables + 4]
        *lengths, self.width, self.slots, self.root, self.depth, self.real = arguments[tables + 4 :]
        self.tl, self.semiring = tl, semiring
        buffers = map(tl.shared, arguments, [tl.int64] * tables, lengths)
        self.tables = SimpleNamespace(**dict(zip(CircuitTables._fields, buffers, strict=True)))
        self.labels = self.tables.label_starts.count - 1
        self.sets, self.nodes = self.tables.set_starts.count - 1, self.tables.node_labels.count
        self.scores = tl.input(scores, self.real, self.width)
        self.digits = tl.input(digits, tl.int64, self.tables.reading_starts.count - 1)
        self.weights, self.set_weights, self.values = self.buffers(tl.float64)
        self.best_slots, self.best_edges = (
            tl.buffer(tl.int64, n, True) if semiring is _BEST else None
            for n in (self.sets, self.nodes)
        )

    def buffers(self, dtype: str) -> list[Any]:
        """Declares three buffers: for the slots, for the sets and for the nodes."""
        return [self.tl.buffer(dtype, n, True) for n in (self.slots, self.sets, self.nodes)]

    def number(self, value: float) -> Any:
        return self.tl.constant(value, self.tl.float64)

    def total(self, start: float) -> Any:
        return self.tl.total(self.number(start), True)

    def index(self) -> Any:
        return self.tl.total(self.tl.constant(0, self.tl.int64), True)

    def span(self, starts: Any, item: Any) -> Iterator[Any]:
        """Loops over the entries that an item owns in a table of starts."""
        start = starts[item]
        for offset in self.tl.range(starts[item + 1] - start):
            yield start + offset

    def load(self, label: Any) -> Any:
        """Puts a label's scores in its slots, and returns the largest."""
        tl, peak = self.tl, self.total(-math.inf)
        for slot in self.span(self.tables.label_starts, label):
            column = self.tables.columns[slot]
            score = tl.where(column < 0, 0, self.scores[self.scores.within(column)]).to(tl.float64)
            score = self.weights[slot] = tl.where(score > _LARGE, _LARGE, score)
            peak[0] = _larger(tl, peak[0], score)
        return peak[0]

    def upward(self) -> Any:
        """Returns the value of the root, given the weights of the labels."""
        tl, tables, (zero, one, *_) = self.tl, self.tables, self.semiring
        for reading in tl.range(self.digits.count):
            chosen = self.digits[reading] + tables.reading_starts[reading]
            for slot in self.span(tables.reading_starts, reading):
                self.weights[slot] = tl.where(chosen == slot, self.number(one), zero)
        for own in tl.range(self.sets):
            slots = (tables.members[member] for member in self.span(tables.set_starts, own))
            self._add_up(slots, self.weights.__getitem__, self.set_weights, own, self.best_slots)
        self.values[FALSE], self.values[TRUE] = self.number(zero), self.number(one)
        for inner in tl.range(self.nodes - 2):
            node = inner + 2
            edges = self.span(tables.node_starts, node)
            self._add_up(edges, self.along, self.values, node, self.best_edges)
        return self.values[self.root]

    def _add_up(
        self,
        items: Iterator[Any],
        weight: Callable[[Any], Any],
        totals: Any,
        place: Any,
        winners: Any,
    ) -> None:
        """Writes the sum of the items' weights, and when decoding, which item gave it."""
        tl, total, winner = self.tl, self.total(self.semiring.zero), self.index()
        for item in items:
            own = weight(item)
            if winners:
                winner[0] = tl.where(own > total[0], item, winner[0])
            total[0] = self.semiring.plus(tl, total[0], own)
        totals[place] = total[0]
        if winners:
            winners[place] = winner[0]

    def along(self, edge: Any) -> Any:
        """Returns an edge's weight times its child's value."""
        weight = self.set_weights[self.tables.edge_sets[edge]]
        return self.semiring.times(weight, self.values[self.tables.edge_children[edge]])


def _counting(semiring: _Semiring, tl: Any, tm: Any, *arguments: Any) -> None:
    """The kernel that writes the loss and, if there is a tensor for it, the gradient."""
    own, in_logs = _Pass(semiring, tl, arguments), semiring is _LOGS
    loss, gradient = (
        tl.output(own.results[0], own.real, 1),
        tl.output(own.results[1], own.real, own.width),
    )
    slopes = own.buffers(tl.float64) if gradient else []
    starts, weights = own.tables.label_starts, own.weights
    for _ in tl.blocks():
        for label in tl.range(own.labels):
            peak, total = own.load(label), own.total(0)
            for slot in own.span(starts, label):
                raised = tl.exp(weights[slot] - peak)
                weights[slot] = weights[slot] - peak if in_logs else raised
                total[0] += raised
            scale = -tl.log(total[0]) if in_logs else own.number(1) / total[0]
            for slot in own.span(starts, label):
                weights[slot] = semiring.times(weights[slot], scale)
        whole = own.upward()
        loss[0] = 0 - (whole if in_logs else tl.log(whole))  # a minus sign would give -0
        if gradient:
            _downward(own, whole, *slopes)
            _write_gradient(own, slopes[0], gradient)


def _downward(own: _Pass, whole: Any, of_slots: Any, of_sets: Any, of_nodes: Any) -> None:
    """Finds the slope of log P with respect to the probability in each slot."""
    tl, tables, (zero, _, plus, times) = own.tl, own.tables, own.semiring
    for buffer in (of_slots, of_sets, of_nodes):
        for index in tl.range(buffer.count):
            buffer[index] = own.number(zero)
    inverse = -whole if own.semiring is _LOGS else own.number(1) / whole
    of_nodes[own.root] = tl.where(whole == zero, zero, inverse)
    for step in tl.range(own.nodes - 2):
        node = own.nodes - 1 - step
        slope = of_nodes[node]
        for edge in own.span(tables.node_starts, node):
            carried, child = tables.edge_sets[edge], tables.edge_children[edge]
            of_nodes[child] = plus(tl, of_nodes[child], times(slope, own.set_weights[carried]))
            of_sets[carried] = plus(tl, of_sets[carried], times(slope, own.values[child]))
    for carried in tl.range(own.sets):
        for member in own.span(tables.set_starts, carried):
            slot = tables.members[member]
            of_slots[slot] = plus(tl, of_slots[slot], of_sets[carried])


def _write_gradient(own: _Pass, slopes: Any, gradient: Any) -> None:
    """Writes the gradient of the scores, which is the prior minus the posterior."""
    tl, starts = own.tl, own.tables.label_starts
    plain = tl.exp if own.semiring is _LOGS else lambda x: x
    for column in tl.range(own.width):
        gradient[column] = own.number(0)
    for label in tl.range(own.labels):
        total = own.total(0)
        for slot in own.span(starts, label):
            slopes[slot] = plain(own.semiring.times(slopes[slot], own.weights[slot]))
            total[0] += slopes[slot]
        for slot in own.span(starts, label):
            column = own.tables.columns[slot]
            # A slot with no column goes to the spare element that every buffer ends with.
            slope = plain(own.weights[slot]) * total[0] - slopes[slot]
            gradient[tl.where(column < 0, own.width, column)] = slope


def _decoding(semiring: _Semiring, tl: Any, tm: Any, *arguments: Any) -> None:
    """The kernel that writes the best labels, and whether they satisfy the formula."""
    own = _Pass(semiring, tl, arguments)
    tables, weights = own.tables, own.weights
    found, labels = (
        tl.output(own.results[0], tl.int1, 1),
        tl.output(own.results[1], tl.int64, own.labels + 1),
    )
    best_slots, best_edges = own.best_slots, own.best_edges
    assert best_slots and best_edges
    for _ in tl.blocks():
        for label in tl.range(own.labels):
            peak, first, start = own.load(label), own.index(), tables.label_starts[label]
            is_open = tl.total(tl.constant(1, tl.int1), True)
            for slot in own.span(tables.label_starts, label):
                is_first = is_open[0] & ((weights[slot] == peak) | (peak == -math.inf))
                gap = _larger(tl, own.number(-WORST), weights[slot] - peak)
                weights[slot] = tl.where(is_first, 0, tl.minimum(gap, -LEAST))
                first[0], is_open[0] = (
                    tl.where(is_first, slot - start, first[0]),
                    is_open[0] & (is_first == 0),
                )
            labels[label] = first[0]
        is_found = found[0] = own.upward() > -math.inf
        # Each sample walks down from the root. Those that have arrived write to the spare label.
        node = tl.total(tl.where(is_found, own.root, TRUE), True)
        for _ in tl.range(own.depth):
            is_inner, label = node[0] > TRUE, tables.node_labels[node[0]]
            edge = tl.where(is_inner, best_edges[node[0]], 0)
            labels[label] = best_slots[tables.edge_sets[edge]] - tables.label_starts[label]
            node[0] = tl.where(is_inner, tables.edge_children[edge], TRUE)
