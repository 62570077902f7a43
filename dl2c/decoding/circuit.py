"""A diagram as tables of integers, which the CPU kernels and the torch code both read.

A *slot* holds the weight of one value of one variable. The labels' slots come first, and then the
readings'. An edge carries a set of slots, and its weight is the sum of theirs.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dl2c.decoding.diagram import Diagram
from dl2c.decoding.terms import LabelVariable, Reading

NO_COLUMN = -1  # for a value that no column scores, so its score is 0
# In decoding, no label costs more than this, so that one with no probability can still be chosen.
WORST = 1e9
# And every label but the first of the best costs at least this, so that a tie changes no label.
LEAST = 1e-300


class CircuitTables(NamedTuple):
    """Item i of a table of starts owns the entries from `starts[i]` up to `starts[i + 1]`."""

    label_starts: Tensor  # among the slots
    columns: Tensor  # of the scores, for each slot of a label
    reading_starts: Tensor  # among the slots
    set_starts: Tensor  # among the members
    members: Tensor  # slots
    node_starts: Tensor  # among the edges
    node_labels: Tensor  # the label that a node decides, or the number of labels if it is none
    edge_sets: Tensor
    edge_children: Tensor


class Circuit:
    """`columns` has, for each value of each label, the column of the scores that it reads."""

    def __init__(
        self,
        diagram: Diagram,
        labels: Sequence[LabelVariable],
        columns: Mapping[LabelVariable, list[int]],
    ) -> None:
        self.readings: list[Reading] = sorted({v.reading for v, _ in diagram.nodes if v.reading})
        slotted: list[LabelVariable | Reading] = [*labels, *self.readings]
        starts = list(accumulate((x.size for x in slotted), initial=0))
        first = dict(zip(slotted, starts, strict=False))
        places = {variable: place for place, variable in enumerate(labels)}
        sets: dict[tuple[int, int], int] = {}
        edge_sets, children, node_starts, heights = [], [], [0, 0, 0], [0, 0]
        for variable, edges in diagram.nodes:
            start = first[variable.reading or variable]
            edge_sets += [sets.setdefault((start, mask), len(sets)) for _, mask in edges]
            children += [child for child, _ in edges]
            node_starts.append(len(children))
            heights.append(1 + max([heights[child] for child, _ in edges]))
        members = [
            [start + k for k, bit in enumerate(f"{mask:b}"[::-1]) if bit == "1"]
            for start, mask in sets
        ]
        decided = [places.get(variable, len(labels)) for variable, _ in diagram.nodes]
        tables = (
            starts[: len(labels) + 1],
            [column for variable in labels for column in columns[variable]],
            starts[len(labels) :],
            list(accumulate(map(len, members), initial=0)),
            [slot for own in members for slot in own],
            node_starts,
            [len(labels), len(labels), *decided],
            edge_sets,
            children,
        )
        self.tables = CircuitTables(*(torch.from_numpy(np.array(x, np.int64)) for x in tables))
        self.root, self.heights, self.slots = diagram.root, heights, starts[-1]
        self.label_count, self.depth = len(labels), heights[diagram.root]
