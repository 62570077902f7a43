"""Reads a folder of images. Its subfolders, if it has any, are the classes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dl2c.auditing.image_fields import same_size
from dl2c.auditing.request import Key, Request
from dl2c.auditing.sources import Batch, BatchSource, Shard, default_size
from dl2c.tables.name_matching import NameMatcher, listed
from dl2c_runtime.extras import require

_NETPBM = (".ppm", ".pgm", ".pbm")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", *_NETPBM)
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


class ImageFolder(BatchSource):
    """A folder of images as a data set. Field 0 is the image, and field 1 its class."""

    def __init__(self, root: Path, request: Request) -> None:
        self._root, self._request = root, request
        found = list(_files(root))
        self._files = [name for name in found if name.lower().endswith(_SUFFIXES)]
        self.count = len(self._files)
        if not self._files:
            raise ValueError(f"{root} holds no images; they must end in {', '.join(_SUFFIXES)}")
        if others := sorted({*found} - {*self._files}):
            request.notes[f"files that are no images are left out: {listed(others)}"] = None
        if not request.images.shapes:
            raise ValueError(
                f"{root} is a folder of images, but no input has the shape of one; "
                "declare one such as `input x: real[3, 224, 224]`"
            )
        self._classes = {} if request.labels is False else self._numbered_classes()

    def sample(self) -> Mapping[Key, Any]:
        return self._fields(self._files[:1])

    def batches(self, keys: Sequence[Key], shard: Shard) -> Iterator[Batch]:
        shape, indices = self._request.images.shape(), range(len(self._files))
        usual = default_size(self.sample()) if shape.height and shape.width else 1
        size = self._request.batch_size or usual
        for number, start in shard.of(indices[::size]):
            names = self._files[start : start + size]
            yield Batch(number, indices[start : start + size], self._fields(names), origins=names)

    def _fields(self, names: Sequence[str]) -> dict[Key, Tensor]:
        fields: dict[Key, Tensor] = {0: same_size([self._pixels(name) for name in names])}
        if self._classes:
            fields[1] = torch.tensor([self._classes[name.split("/")[0]] for name in names])
        return fields

    def _pixels(self, name: str) -> Tensor:
        pillow, path = require("PIL.Image", "files"), self._root / name
        try:
            with pillow.open(path) as image:
                return self._request.images.pixels(image)
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {path}: {error}") from None

    def _numbered_classes(self) -> dict[str, int]:
        """Returns the class of each subfolder, or nothing if the folder does not settle them."""
        loose = [name for name in self._files if "/" not in name]
        if len(loose) == len(self._files):
            return {}
        names = sorted(x.name for x in self._root.iterdir() if x.is_dir() and _is_shown(x.name))
        if loose:
            raise ValueError(
                f"{self._root} has subfolders, but {loose[0]} is in none, so it has no class; "
                "move it, or say that there are no labels with --no-labels or labels=False"
            )
        for known in map(NameMatcher, self._request.class_lists):
            places = {name: place for name in names if (place := known.place(name)) is not None}
            if len(places) == len(names):
                return places
        if {name.lower() for name in names} <= _SPLITS:
            raise ValueError(f"{self._root} holds the splits {listed(names)}; name one of them")

        counts, in_order = self._request.class_counts, {x: i for i, x in enumerate(names)}
        is_whole = len(names) in counts or (not counts and len(names) > 1)
        numbers = {name: int(name) for name in names if name.isdecimal()}
        if len(numbers) == len(names) and (numbers == in_order or not is_whole):
            return numbers
        if is_whole and len(numbers) < len(names):
            self._request.notes[f"the classes are the subfolders, from 0: {listed(names)}"] = None
            return in_order
        doubt = (
            f"the subfolders {listed(names)} do not show which of the model's classes each is; "
            'list the classes in the spec, in the order of its outputs, as in `labels "a", "b"`'
        )
        if any(x.kind in ("int", "bool") and not x.shape for x in self._request.inputs.values()):
            raise ValueError(doubt)
        self._request.notes[f"no accuracy: {doubt}"] = None
        return {}


def _files(root: Path) -> Iterator[str]:
    """Yields the path of each file from the root, in the same order on every system."""

    def refuse(error: OSError) -> None:
        raise error

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = {x.resolve() for x in (here, *here.parents)}  # to which a link may lead back
        subfolders[:] = sorted(
            x for x in subfolders if _is_shown(x) and (here / x).resolve() not in above
        )
        yield from ((here / x).relative_to(root).as_posix() for x in sorted(names) if _is_shown(x))


def _is_shown(name: str) -> bool:
    """Returns false for hidden files, and for those that an operating system leaves behind."""
    return not name.startswith((".", "__MACOSX")) and name not in ("Thumbs.db", "desktop.ini")
