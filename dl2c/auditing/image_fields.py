"""Brings images of any size and mode to the shape that an input declares, as bytes."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from dl2c_runtime import Input
from dl2c_runtime.extras import require

RESIZES = ("crop", "stretch")


class ImageShape(NamedTuple):
    """The layout of an image input. A size that the spec leaves open is None."""

    channels: int | None = None
    height: int | None = None
    width: int | None = None
    has_channels_last: bool = False
    has_channels: bool = True

    @classmethod
    def of(cls, binding: Input) -> "ImageShape | None":
        """Returns the layout that an input declares, or None if it could not be an image."""
        sizes = [x if isinstance(x, int) else None for x in binding.shape]
        if binding.kind not in ("real", "prob", "int"):
            return None
        if len(sizes) == 3 and sizes[0] in (1, 3, None):
            return cls(sizes[0], sizes[1], sizes[2])
        if len(sizes) == 3 and sizes[2] in (1, 3):
            return cls(sizes[2], sizes[0], sizes[1], has_channels_last=True)
        if len(sizes) == 1 and sizes[0] and math.isqrt(sizes[0]) ** 2 == sizes[0] >= 16:
            sizes = [math.isqrt(sizes[0])] * 2
        return cls(1, sizes[0], sizes[1], has_channels=False) if len(sizes) == 2 else None


class ImageReader:
    """Turns images into tensors, and adds to `notes` each change that could alter a figure."""

    def __init__(self, inputs: Iterable[Input], resize: str, notes: dict[str, None]) -> None:
        shapes = {x.name: shape for x in inputs if (shape := ImageShape.of(x))}
        with_channels = {name: x for name, x in shapes.items() if x.has_channels}
        self.shapes, self._resize, self._notes = with_channels or shapes, resize, notes

    def shape(self, name: str | None = None) -> ImageShape:
        """Returns that input's shape, or else the one that all image inputs have."""
        if name in self.shapes:
            return self.shapes[name]
        shared = set(self.shapes.values())
        return shared.pop() if len(shared) == 1 else ImageShape()

    def pixels(self, stored: Any, name: str | None = None) -> Tensor:
        """Returns a Pillow image as a tensor of bytes, in the named input's shape."""
        shape = self.shape(name)
        image = self._resized(self._in_mode(stored, shape.channels), shape)
        levels = torch.from_numpy(np.atleast_3d(np.array(image)))
        if not shape.has_channels:
            return levels[:, :, 0]
        return levels if shape.has_channels_last else levels.permute(2, 0, 1)

    def stacked(self, images: Sequence[Any], name: str | None = None) -> Tensor:
        return same_size([self.pixels(image, name) for image in images])

    def collate(self, samples: list[Any]) -> Any:
        """Collates as torch does, and also samples that hold Pillow images."""
        first = samples[0]
        if is_image(first):
            return self.stacked(samples)
        is_mapping = isinstance(first, Mapping)
        parts = first.items() if is_mapping else enumerate(first) if type(first) is tuple else ()
        are_images = {key: is_image(part) for key, part in parts}
        if not any(are_images.values()):
            return default_collate(samples)
        fields = {key: [own[key] for own in samples] for key in are_images}
        return {
            key: self.stacked(own, str(key)) if are_images[key] else default_collate(own)
            for key, own in fields.items()
        }

    def _in_mode(self, stored: Any, channels: int | None) -> Any:
        image = require("PIL.ImageOps", "files").exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Pillow would clip it at 255
            levels = (np.asarray(image) / 257).round().astype(np.uint8)
            image = require("PIL.Image", "files").fromarray(levels)
            self._notes["images of 16 bits are rounded to 8"] = None
        elif image.mode in ("I", "F"):
            raise ValueError("its pixels have no fixed range; save the images as a .npz file")
        if image.has_transparency_data:
            image = image.convert("RGBA")
            if image.getextrema()[3][0] < 255:
                self._notes["transparent pixels keep their stored colour"] = None
        return image.convert("L" if channels == 1 else "RGB")

    def _resized(self, image: Any, shape: ImageShape) -> Any:
        width, height = shape.width or image.width, shape.height or image.height
        if image.size == (width, height):
            return image
        bilinear = require("PIL.Image", "files").Resampling.BILINEAR
        if self._resize == "stretch":
            self._notes[f"images are stretched to {height} by {width}"] = None
            return image.resize((width, height), bilinear)
        self._notes[f"images are scaled to cover {height} by {width}, and cropped to it"] = None
        # These round as torchvision's Resize and CenterCrop do.
        wide = max(width, height * image.width // image.height)
        high = max(height, width * image.height // image.width)
        left, top = round((wide - width) / 2), round((high - height) / 2)
        return image.resize((wide, high), bilinear).crop((left, top, left + width, top + height))


def same_size(images: list[Tensor]) -> Tensor:
    """Stacks the images, which must have one size."""
    if len({x.shape for x in images}) > 1:
        raise ValueError(
            "the images differ in size; declare one, as in `input x: real[3, 224, 224]`, "
            "or audit them one at a time with --batch-size 1 or batch_size=1"
        )
    return torch.stack(images)


def is_image(value: Any) -> bool:
    """Returns whether the value is a Pillow image, without importing Pillow."""
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)
