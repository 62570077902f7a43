"""Turns a data set into numbered batches. Each rank takes whole batches, in turn."""

import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from dl2c.auditing.archive import Archive, Header
from dl2c.auditing.image_fields import is_image
from dl2c.auditing.request import Key, Request
from dl2c.auditing.samples import length

# The batch size where a sample's size is unknown, and else the elements that a batch aims for.
_USUAL, _ELEMENTS = 64, 2**19
_EVERY_SAMPLE = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.DistributedSampler,
)


class Batch(NamedTuple):
    number: int
    indices: Sequence[int]  # in the data set, or in the order of iteration
    fields: Mapping[Key, Any]
    partners: Mapping[Key, Any] = {}  # fields of other samples, one for each of these
    origins: Sequence[str] = ()  # where a person finds each sample, such as its file or row


class Shard(NamedTuple):
    """This process's place among those that share an audit."""

    rank: int
    ranks: int

    def of(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yields the items that are this rank's, each with its number among all of them."""
        return itertools.islice(enumerate(items), self.rank, None, self.ranks)


class BatchSource:
    """Reads any iterable of batches. Subclasses read other kinds of data."""

    count: int | None = None  # of its samples, if that is known

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)
        self._first = list(itertools.islice(self._batches, 1))

    def sample(self) -> Mapping[Key, Any]:
        """Returns the fields of a small batch, which show their names, types and shapes."""
        if not self._first:
            raise ValueError("the data set is empty")
        return _fields(self._first[0])

    def choices(self, request: Request) -> tuple[Mapping[str, Key], Key | Literal[False] | None]:
        """Returns the user's choice of fields and of labels, in terms of this source's keys."""
        return request.fields, request.labels

    def batches(self, keys: Sequence[Key], shard: Shard) -> Iterator[Batch]:
        """Returns this rank's batches, which hold at least the fields under `keys`."""

        def counted() -> Iterator[tuple[range, Mapping[Key, Any]]]:
            start = 0
            for fields in map(_fields, itertools.chain(self._first, self._batches)):
                yield range(start, start := start + length(fields[keys[0]])), fields

        filled = (batch for batch in counted() if batch[0])
        return (Batch(number, *rest) for number, rest in shard.of(filled))


class _Indexed(BatchSource):
    """A data set that can be read in any order, so a rank loads only its own batches."""

    def __init__(self, dataset: Any, indices: Sequence[int], size: int, **loading: Any) -> None:
        self._dataset, self._loading, self.count = dataset, loading, len(indices)
        self._groups = [indices[start : start + size] for start in range(0, len(indices), size)]
        super().__init__(self._loader([indices[:1]] if indices else [], num_workers=0))

    def batches(self, keys: Sequence[Key], shard: Shard) -> Iterator[Batch]:
        own = list(shard.of(self._groups))
        loaded = self._loader([indices for _, indices in own])
        return (
            Batch(n, rows, _fields(batch)) for (n, rows), batch in zip(own, loaded, strict=True)
        )

    def _loader(self, groups: list[Sequence[int]], **changes: Any) -> Iterable[Any]:
        return torch_data.DataLoader(
            self._dataset,
            batch_sampler=[list(group) for group in groups],
            generator=torch.Generator(),  # or it would draw from the caller's
            **(self._loading | changes),
        )


class _Arrays(BatchSource):
    def __init__(self, arrays: Mapping[Key, Any], size: int) -> None:
        self._arrays, self._size = arrays, size

    def sample(self) -> Mapping[Key, Any]:
        return {key: as_field(x[:1]) for key, x in self._arrays.items()}

    def batches(self, keys: Sequence[Key], shard: Shard) -> Iterator[Batch]:
        lengths = {key: len(self._arrays[key]) for key in keys}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the arrays must have one row a sample, but they have {lengths}")
        count = self.count = lengths[keys[0]]
        groups = (range(count)[start : start + self._size] for start in range(0, count, self._size))
        return (
            Batch(
                n, rows, {key: as_field(self._arrays[key][rows.start : rows.stop]) for key in keys}
            )
            for n, rows in shard.of(groups)
        )


class _File(BatchSource):
    def __init__(self, path: Path, size: int) -> None:
        self._archive, self._size = Archive(path), size

    def sample(self) -> Mapping[Key, Any]:
        return dict(self._archive.headers.items())

    def batches(self, keys: Sequence[Key], shard: Shard) -> Iterator[Batch]:
        names = list(map(str, keys))
        everything = range(self._archive.count(names))
        self.count = len(everything)
        return (
            Batch(n, everything[n * self._size :][: self._size], _fields(arrays))
            for n, arrays in shard.of(self._archive.batches(names, self._size))
        )


class _Stream(torch_data.IterableDataset[Any]):
    def __init__(self, samples: Iterable[Any]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        return iter(self._samples)


# Scores how well the spec's inputs fit fields whose samples have these shapes.
Fit = Callable[[list[tuple[int, ...]]], int]


def open_source(
    data: Any, size: int | None, elements: int | None, fit: Fit, collate: Callable[[list[Any]], Any]
) -> BatchSource:
    """Returns the data as batches. A `DataLoader` keeps its own batch size unless `size` is given.

    `elements` is the size of a sample's largest real input, if the spec states it.
    """
    usual = size or (_size_for(elements) if elements else None)
    if isinstance(data, torch_data.DataLoader):
        indices = _indices(data)
        if indices is None or not data.batch_size:
            return BatchSource(data)
        loading = {
            name: getattr(data, name) for name in ("collate_fn", "num_workers", "worker_init_fn")
        }
        return _Indexed(data.dataset, indices, size or data.batch_size, **loading)
    is_nested = isinstance(data, tuple) and all(isinstance(x, tuple | Mapping) for x in data)
    if (isinstance(data, list) or is_nested) and data and _batch_evidence(data[0], fit) > 0:
        return BatchSource(data)
    if not isinstance(data, torch_data.IterableDataset) and (
        source := _in_batches(data, usual or 1, collate)
    ):
        return (
            source
            if usual
            else open_source(data, default_size(source.sample()), None, fit, collate)
        )
    if isinstance(data, Iterable):
        items = iter(data)
        first = list(itertools.islice(items, 1))
        evidence = _batch_evidence(first[0], fit) if first else 1
        whole = itertools.chain(first, items)
        if evidence > 0 or not (evidence or isinstance(data, torch_data.IterableDataset)):
            return BatchSource(whole)
        loader = torch_data.DataLoader(
            _Stream(whole), usual or _USUAL, collate_fn=collate, generator=torch.Generator()
        )
        return BatchSource(loader)
    raise TypeError(
        f"data must be a path, a table, a Dataset or a DataLoader, not {type(data).__name__}"
    )


def _batch_evidence(item: Any, fit: Fit) -> int:
    """Returns a number above 0 if the item fits the spec better as a batch than as a sample."""
    values = _by_key(item).values()
    if any(map(is_image, values)):
        return -1
    shapes = [
        tuple(np.shape(x)) for x in values if isinstance(x, Tensor | np.ndarray | int | float)
    ]
    return fit([shape[1:] for shape in shapes if shape]) - fit(shapes)


def _in_batches(data: Any, size: int, collate: Callable[[list[Any]], Any]) -> BatchSource | None:
    """Returns a source for data whose samples can be counted, and otherwise None."""
    if isinstance(data, str | os.PathLike):
        return _File(Path(data), size)
    if isinstance(data, Mapping | Tensor | np.ndarray | tuple):
        return _Arrays(_by_key(data), size)
    if isinstance(data, Sized) and hasattr(data, "__getitem__"):
        return _Indexed(data, range(len(data)), size, collate_fn=collate)
    return None


def default_size(sample: Mapping[Key, Any]) -> int:
    """Chooses a batch size from a sample's largest field of floats or bytes.

    The size of an image or a vector predicts a model's memory, but that of text or ids does not.
    """
    counts = [
        math.prod(x.shape[1:])
        for x in sample.values()
        if isinstance(x, Tensor | Header) and re.search("float|uint8", str(x.dtype))
    ]
    return _size_for(max(counts)) if counts else _USUAL


def _size_for(elements: int) -> int:
    return min(1024, max(8, _ELEMENTS // max(1, elements)))


def _indices(loader: torch_data.DataLoader[Any]) -> Sequence[int] | None:
    """Lists each sample once and in order, whatever the loader would shuffle, repeat or drop.

    It returns None for a sampler whose samples are not known.
    """
    if type(loader.sampler) is torch_data.SubsetRandomSampler:
        return sorted(map(int, loader.sampler.indices))
    is_whole = type(loader.sampler) is torch_data.DistributedSampler or (
        type(loader.sampler) in _EVERY_SAMPLE and len(loader.sampler) == len(loader.dataset)  # type: ignore[arg-type]
    )
    return range(len(loader.dataset)) if is_whole else None  # type: ignore[arg-type]


def _by_key(batch: Any) -> Mapping[Key, Any]:
    if isinstance(batch, Mapping) or hasattr(batch, "_asdict"):
        return dict(batch if isinstance(batch, Mapping) else batch._asdict())
    is_several = isinstance(batch, list | tuple) and not isinstance(batch[0], str)
    return dict(enumerate(batch if is_several else [batch]))


def _fields(batch: Any) -> Mapping[Key, Any]:
    return {key: as_field(value) for key, value in _by_key(batch).items()}


def as_field(value: Any) -> Any:
    """Returns a numpy array as a tensor, or as a list if it holds no numbers."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "biuf":
        return value.tolist()
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
