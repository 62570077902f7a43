"""Reads the arrays of a .npz file a batch at a time, so that its size does not matter."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                self.headers = {name[:-4]: _header(archive.open(name)) for name in names}
        except (zipfile.BadZipFile, zlib.error):
            raise ValueError(
                f"{path} is not a whole .npz file; write one with numpy.savez, "
                "or give a file that ends in .csv or .parquet"
            ) from None

    def count(self, keys: Sequence[str]) -> int:
        """Returns the number of samples. Raises if these arrays are pickled or differ in length."""
        for key in keys:
            if self.headers[key].dtype.hasobject:
                raise ValueError(f"{key} in {self.path} is a pickle, which can run code")
        lengths = {key: self.headers[key].shape[:1] for key in keys}
        if len(set(lengths.values())) > 1 or () in lengths.values():
            shapes = ", ".join(f"{key} {list(self.headers[key].shape)}" for key in keys)
            raise ValueError(f"the arrays in {self.path} must have one row a sample: {shapes}")
        return next(iter(lengths.values()))[0]

    def batches(self, keys: Sequence[str], size: int) -> Iterator[Mapping[str, np.ndarray]]:
        with zipfile.ZipFile(self.path) as archive, ExitStack() as files:
            streams = [_rows(files.enter_context(archive.open(f"{key}.npy")), size) for key in keys]
            try:
                for arrays in zip(*streams, strict=True):
                    yield dict(zip(keys, arrays, strict=True))
            except (zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"{self.path} is damaged: {error}") from None


def _header(file: IO[bytes]) -> Header:
    is_first = npy.read_magic(file) == (1, 0)
    return Header(*(npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file))


def _rows(file: IO[bytes], size: int) -> Iterator[np.ndarray]:
    (count, *sample), is_fortran, dtype = _header(file)
    native = dtype.newbyteorder("=")
    if is_fortran:  # a sample is spread over the whole array
        whole = np.frombuffer(file.read(), dtype).reshape(count, *sample, order="F")
    for start in range(0, count, size):
        rows = min(size, count - start)
        if is_fortran:
            yield whole[start : start + rows].astype(native, order="C")
        else:
            data = file.read(rows * math.prod(sample) * dtype.itemsize)
            yield np.frombuffer(data, dtype).reshape(rows, *sample).astype(native)
