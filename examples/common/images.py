"""Image data sets: from local files, from torchvision, or generated."""

import argparse
import gzip
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.experiment import DEVICE, Scores, spec

# The name in torchvision, the shape of an image, and the number of classes.
DATASETS = {
    "mnist": ("MNIST", (1, 28, 28), 10),
    "fashion": ("FashionMNIST", (1, 28, 28), 10),
    "cifar10": ("CIFAR10", (3, 32, 32), 10),
    "cifar100": ("CIFAR100", (3, 32, 32), 100),
}


@dataclass(frozen=True)
class Images:
    x: Tensor  # within [0, 1]
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: Tensor | slice) -> "Images":
        return Images(self.x[index], self.y[index])

    def average(self, measure: Callable[["Images"], Mapping[str, Tensor]]) -> Scores:
        """The mean of each score that `measure` gives for each image of a batch."""
        with torch.no_grad():
            parts = [measure(self[start : start + 250]) for start in range(0, len(self), 250)]
        return {key: torch.cat([p[key] for p in parts]).float().mean().item() for key in parts[0]}


def load(
    name: str, arguments: argparse.Namespace, held_out: float = 0.1
) -> tuple[Images, Images, Images]:
    """Training, validation and test images. Under `--tune`, validation stands in for test."""
    if arguments.scale == "smoke":
        train, test = _generated(name, 600), _generated(name, 32)
    elif arguments.data is None:
        train, test = _public(name, train=True), _public(name, train=False)
    elif arguments.data.is_dir():
        train, test = _idx(arguments.data, "train"), _idx(arguments.data, "t10k")
    else:
        with np.load(arguments.data) as file:
            train, test = (_images(file[f"x_{s}"], file[f"y_{s}"]) for s in ("train", "test"))
    if train.x.shape[1:] != DATASETS[name][1]:
        raise SystemExit(f"{arguments.data} does not hold {name}: its images have another shape")
    kept = round(len(train) * (1 - held_out))
    return train[:kept], train[kept:], train[kept:] if arguments.tune else test


def coarse_of_fine() -> Tensor:
    """The coarse class of each of CIFAR-100's fine classes. `groups.dl2` lists them in fives."""
    return spec("groups").GROUPS.flatten().argsort().to(DEVICE) // 5


def _images(pixels: np.ndarray, labels: np.ndarray) -> Images:
    """In a fixed random order, since a file may be sorted or go through the classes in turn."""
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = (torch.from_numpy(part[order]).to(DEVICE) for part in (pixels, labels))
    return Images(x / 255, y.long())


def _idx(folder: Path, split: str) -> Images:
    def read(kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return _images(read("images-idx3", 16).reshape(-1, 1, 28, 28), read("labels-idx1", 8))


def _public(name: str, train: bool) -> Images:
    from torchvision import datasets

    cache = Path.home() / ".cache" / "dl2c"
    found = getattr(datasets, DATASETS[name][0])(cache, train=train, download=True)
    pixels = np.asarray(found.data)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
    return _images(pixels, np.asarray(found.targets))


def _generated(name: str, count: int) -> Images:
    """One coarse pattern for each of ten classes, under noise."""
    channels, height, width = DATASETS[name][1]
    patterns = np.random.default_rng(0).integers(0, 2, (10, channels, 4, 4))
    labels = np.arange(count) % 10
    pixels = 200 * patterns[labels].repeat(height // 4, 2).repeat(width // 4, 3)
    return _images(pixels + np.random.default_rng(count).integers(0, 56, pixels.shape), labels)
