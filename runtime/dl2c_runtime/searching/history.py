"""What a search remembers from call to call. It counts work, never seconds, and holds no tensor."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from dl2c_runtime.fast_path import FastPath

# How many steps, and evaluations of queries, each tier has run in this process. The tiers are
# "torch", "fused", "whole", "replayed" and "replayed and fused".
TIERS = Counter[str]()


@dataclass
class History:
    calls: int = 0
    steps: int = 0
    # The work of its strategies, whichever tier ran them. An audit gives its proofs as much.
    evaluations: int = 0  # of a batch of points
    points: int = 0  # in those batches, where one with a slope counts twice
    replay: FastPath = field(default_factory=lambda: FastPath("dl2c's CUDA graph of a search"))
    # These two serve `replays.py`. The first is by shape, and the second by recording.
    accounts: OrderedDict[Hashable, Any] = field(default_factory=OrderedDict)
    networks: OrderedDict[Hashable, Any] = field(default_factory=OrderedDict)

    def count(self, evaluations: int, lanes: int) -> None:
        """Adds that many evaluations, each of a batch with that many lanes."""
        self.evaluations += evaluations
        self.points += evaluations * lanes


def remember(cache: OrderedDict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    """Stores the value, and drops the oldest entries beyond `most`."""
    cache[key] = value
    cache.move_to_end(key)
    while len(cache) > most:
        cache.popitem(last=False)
