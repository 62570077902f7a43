"""Reads image files into tensors, and writes tensors as PNG files."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dl2c_runtime.extras import require

_SHOWN_SIDE = 224


def read(path: Path, shapes: Sequence[tuple[int, ...]], white_level: float) -> Tensor:
    """Reads an image in the first of the shapes that fits it, or else with its channels first."""
    with require("PIL.Image", "files").open(path) as stored:
        image = require("PIL.ImageOps", "files").exif_transpose(stored)
    if image.mode.startswith("I;16"):
        colour = torch.from_numpy(np.asarray(image, np.float32) * white_level / 65535).expand(
            3, -1, -1
        )
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have no fixed range; save it as .npy")
    else:
        pixels = torch.from_numpy(np.array(image.convert("RGBA"))).permute(2, 0, 1)
        if (pixels[3] < 255).any():
            raise ValueError("it has transparent pixels, whose colour depends on the background")
        colour = pixels[:3].float() * white_level / 255
    is_grey = bool((colour == colour[0]).all())
    greys = [colour[:1], colour[0], colour[0, :, :, None], colour[0].flatten()]
    for shape in shapes:
        for layout in [colour, colour.permute(1, 2, 0), *greys * is_grey]:
            if _fits(layout, shape):
                return layout.reshape(shape).contiguous()
    for shape in shapes:  # its three channels would broadcast against the one
        if any(_fits(layout, shape) for layout in greys):
            raise ValueError(
                f"it is in colour, but the shape {list(shape)} is for a grey image; "
                "convert it to grey, or declare its shape in the spec"
            )
    return (colour[:1] if image.mode[0] in "1LI" else colour).contiguous()


def _fits(layout: Tensor, shape: tuple[int, ...]) -> bool:
    return shape in (layout.shape, (1, *layout.shape))


def is_image(tensor: Tensor) -> bool:
    """Whether the tensor has the shape of a grey or RGB image of at least 4 by 4 pixels."""
    pixels = _channels_last(tensor)
    return pixels.ndim == 3 and pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) >= 4


def in_8_bits(tensor: Tensor, white_level: float) -> Tensor:
    """Returns the image as it would be after being saved as a PNG and read again."""
    return (_levels(tensor, white_level) * white_level / 255).to(tensor.dtype)


def encode(tensor: Tensor, white_level: float) -> bytes:
    """Returns the image as the bytes of a PNG file."""
    return _png(_levels(_channels_last(tensor), white_level))


def compare(start: Tensor, answer: Tensor, white_level: float) -> bytes:
    """Returns a PNG of the start, the answer, and their difference stretched around mid-grey."""
    start, answer = _channels_last(start), _channels_last(answer)
    change = answer - start
    stretched = (change / change.abs().max().clamp(min=1e-30) + 1) / 2
    panels = [_levels(start, white_level), _levels(answer, white_level), _levels(stretched, 1)]
    zoom = max(1, _SHOWN_SIDE // max(start.shape[:2]))
    panels = [x.repeat_interleave(zoom, 0).repeat_interleave(zoom, 1) for x in panels]
    border = torch.full_like(panels[0][:, :1], 255).expand(-1, 4, -1)
    return _png(torch.cat([panels[0], border, panels[1], border, panels[2]], 1))


def _channels_last(tensor: Tensor) -> Tensor:
    tensor = tensor[0] if tensor.ndim == 4 and len(tensor) == 1 else tensor
    if tensor.ndim == 2:
        return tensor[:, :, None]
    return tensor.permute(1, 2, 0) if tensor.ndim == 3 and len(tensor) in (1, 3) else tensor


def _levels(tensor: Tensor, white_level: float) -> Tensor:
    return (tensor.float().nan_to_num() * 255 / white_level).round().clamp(0, 255)


def _png(levels: Tensor) -> bytes:
    buffer = io.BytesIO()
    require("PIL.Image", "files").fromarray(levels.squeeze(2).byte().cpu().numpy()).save(
        buffer, "PNG"
    )
    return buffer.getvalue()
