"""Evaluates a circuit in torch, on any device, in logarithms and with no wait for the device.

The nodes of one height are one operation, so the number of launches grows with the depth.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from dl2c.decoding.circuit import LEAST, WORST, Circuit
from dl2c.decoding.diagram import FALSE, TRUE


class Sweeps:
    """A circuit's tables on one device. Ragged rows are padded with an entry that is `false`."""

    def __init__(self, circuit: Circuit, device: torch.device) -> None:
        tables, self._circuit = circuit.tables, circuit
        slots = _padded(tables.label_starts)
        self._is_slot = (slots >= 0).to(device)
        self._columns = _appended(tables.columns, -1)[slots].to(device)
        self._slots = (slots >= 0).flatten().nonzero()[:, 0].to(device)
        sizes = tables.reading_starts.diff()
        readings = torch.arange(len(sizes), device="cpu").repeat_interleave(sizes)
        digits = torch.arange(len(readings), device="cpu") + len(tables.columns)
        self._readings, self._digits = (
            readings.to(device),
            (digits - tables.reading_starts[readings]).to(device),
        )
        self._members = _appended(tables.members, circuit.slots)[_padded(tables.set_starts)].to(
            device
        )
        self._starts, self._node_labels = (
            tables.label_starts.to(device),
            tables.node_labels.to(device),
        )
        by_height = defaultdict(list)
        for node, height in enumerate(circuit.heights):
            by_height[height].append(node)
        sets, children = _appended(tables.edge_sets, 0), _appended(tables.edge_children, FALSE)
        self._levels = []
        for height in sorted(by_height)[1:]:
            nodes = torch.tensor(by_height[height], device="cpu")
            edges = _padded(tables.node_starts, nodes)
            self._levels.append([x.to(device) for x in (nodes, sets[edges], children[edges])])

    def count(self, scores: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns -log P and its gradient."""
        rows = self._rows(scores)
        # A row that holds NaN gets uneven weights, so that it has a gradient if it matters at all.
        is_unknown = ~(rows.amax(-1, keepdim=True) > -math.inf)
        uneven = torch.arange(rows.shape[-1], device=rows.device).sqrt() / 4
        rows = torch.where(is_unknown & self._is_slot, uneven, rows).log_softmax(-1)
        members = self._weights(rows, digits)[:, self._members]
        sets = members.logsumexp(-1)
        values = self._leaves(rows)
        for nodes, carried, children in self._levels:
            values[:, nodes] = (sets[:, carried] + values[:, children]).logsumexp(-1)

        # How likely the walk from the root is to pass each node, given that the formula holds.
        at_nodes, at_sets = torch.zeros_like(values), torch.zeros_like(sets)
        at_nodes[:, self._circuit.root] = 1
        for nodes, carried, children in reversed(self._levels):
            shares = _shares(sets[:, carried] + values[:, children], values[:, nodes])
            flows = (shares * at_nodes[:, nodes, None]).flatten(1)
            at_nodes.index_add_(1, children.flatten(), flows)
            at_sets.index_add_(1, carried.flatten(), flows)
        at_slots = rows.new_zeros(len(rows), self._circuit.slots + 1)
        at_slots.index_add_(
            1, self._members.flatten(), (_shares(members, sets) * at_sets[..., None]).flatten(1)
        )
        posterior = rows.new_zeros(rows.shape).flatten(1)
        posterior[:, self._slots] = at_slots[:, : len(self._slots)]
        posterior = posterior.view(rows.shape)
        slopes = rows.exp() * posterior.sum(-1, keepdim=True) - posterior

        matters = (is_unknown & (slopes.abs() > 1e-12)).flatten(1).any(1)
        loss = torch.where(matters, math.nan, 0 - values[:, self._circuit.root])
        gradient = rows.new_zeros(len(rows), scores.shape[1] + 1)
        gradient[:, self._columns] = slopes.masked_fill(is_unknown, 0)
        return loss.to(scores.dtype), gradient[:, :-1].to(scores.dtype)

    def costs(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns how far each value of each label scores below its best, and that best value."""
        rows = self._rows(scores)
        peak, first = rows.masked_fill(rows.isnan(), -math.inf).max(-1, keepdim=True)
        gaps = (peak - rows).nan_to_num(WORST).clamp(LEAST, WORST).scatter(-1, first, 0.0)
        return gaps.flatten(1)[:, self._slots], first[..., 0]

    def best(self, scores: Tensor, digits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the most probable value of each label, and whether they satisfy the formula."""
        costs, labels = self.costs(scores)
        sets, winners = self._with_readings(-costs, digits)[:, self._members].max(-1)
        best_slots = self._members.expand(len(sets), -1, -1).gather(2, winners[..., None])[..., 0]
        values = self._leaves(costs)
        following = torch.full_like(values, TRUE, dtype=torch.int64)
        slots = torch.zeros_like(following)
        for nodes, carried, children in self._levels:
            values[:, nodes], edges = (sets[:, carried] + values[:, children]).max(-1)
            own = torch.arange(len(nodes), device=nodes.device)
            following[:, nodes] = children[own, edges]
            slots[:, nodes] = best_slots.gather(1, carried[own, edges])
        found = values[:, self._circuit.root] > -math.inf
        node = torch.where(found, self._circuit.root, TRUE)[:, None]
        labels = torch.nn.functional.pad(labels, (0, 1))  # the spare takes what is no label
        for _ in range(self._circuit.depth):
            label = self._node_labels[node]
            labels.scatter_(1, label, slots.gather(1, node) - self._starts[label])
            node = following.gather(1, node)
        return labels[:, :-1], found

    def _rows(self, scores: Tensor) -> Tensor:
        """Returns the scores with the axes sample, label and value, padded with -inf."""
        padded = torch.nn.functional.pad(scores.double().clamp(max=1e300), (0, 1))
        return torch.where(self._is_slot, padded[:, self._columns], -math.inf)

    def _weights(self, rows: Tensor, digits: Tensor) -> Tensor:
        return self._with_readings(rows.flatten(1)[:, self._slots], digits)

    def _with_readings(self, weights: Tensor, digits: Tensor) -> Tensor:
        read = (digits[:, self._readings] == self._digits).double().log()
        return torch.nn.functional.pad(torch.cat([weights, read], 1), (0, 1), value=-math.inf)

    def _leaves(self, like: Tensor) -> Tensor:
        values = like.new_zeros(len(like), len(self._circuit.heights))
        values[:, FALSE] = -math.inf
        return values


def _shares(parts: Tensor, whole: Tensor) -> Tensor:
    return (parts - whole[..., None]).exp().nan_to_num(0.0)


def _appended(table: Tensor, last: int) -> Tensor:
    return torch.nn.functional.pad(table, (0, 1), value=last)


def _padded(starts: Tensor, items: Tensor | slice = slice(None)) -> Tensor:
    """Returns the entries that each item owns in a table of starts, as rows padded with -1."""
    first, last = starts[:-1][items, None], starts[1:][items, None]
    places = first + torch.arange(max((last - first).flatten().tolist(), default=1), device="cpu")
    return torch.where(places < last, places, -1)
