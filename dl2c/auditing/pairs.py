"""Gives each sample a partner, for an input such as `x2` that the data does not have.

Partners are drawn within windows of consecutive samples. So they depend on neither the batch size
nor the container, and a stream is still read in bounded memory.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dl2c.auditing.request import Key
from dl2c.auditing.samples import form, sample_at, stacked
from dl2c.auditing.sources import Batch
from dl2c_runtime.torch_internals import tree_leaves

# A window holds about this many elements, and between these numbers of samples.
_ELEMENTS, _NARROWEST, _WIDEST = 2**24, 64, 2**16


def with_partners(batches: Iterable[Batch], keys: Sequence[Key], seed: int) -> Iterator[Batch]:
    """Yields the same batches, with the partners' values of these fields."""
    generator, width = np.random.default_rng(seed), 0
    waiting, partners, window = deque[Batch](), deque[Any](), list[Any]()

    def release(count: int) -> Iterator[Batch]:
        partners.extend(_shuffled(window[:count], generator))
        del window[:count]
        while waiting and len(waiting[0].indices) <= len(partners):
            batch = waiting.popleft()
            own, drawn = _samples(batch, keys), [partners.popleft() for _ in batch.indices]
            if any(form(x) != form(own[0]) for x in drawn):  # each batch has its own padding
                drawn = _shuffled(own, generator)
            yield batch._replace(partners=stacked(drawn))

    for batch in batches:
        waiting.append(batch)
        window += _samples(batch, keys)
        width = width or _width(window[0])
        while len(window) >= width + 2:  # the last window needs two samples too
            yield from release(width)
    if window:
        yield from release(len(window))


def _samples(batch: Batch, keys: Sequence[Key]) -> list[Any]:
    fields, count = {key: batch.fields[key] for key in keys}, len(batch.indices)
    found = [sample_at(fields, row, count) for row in range(count)]
    if form(found[0]) is None:
        raise ValueError("a field has no entry for each sample, so samples cannot be paired")
    return found


def _width(sample: Mapping[Key, Any]) -> int:
    elements = sum(math.prod(getattr(x, "shape", ())) for x in tree_leaves(sample))
    return min(_WIDEST, max(_NARROWEST, _ELEMENTS // max(1, elements)))


def _shuffled(samples: Sequence[Any], generator: np.random.Generator) -> list[Any]:
    """Returns a partner for each sample. They form one cycle, so none is its own partner."""
    if len(samples) < 2:
        raise ValueError(
            "the rule compares two samples, but one has no other of its shape to pair with; "
            "give the second input a field of its own, or use larger batches"
        )
    cycle = generator.permutation(len(samples))
    return [samples[row] for row in np.roll(cycle, 1)[np.argsort(cycle)]]
