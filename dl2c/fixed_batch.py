"""Frees a graph from the batch size that it was exported with, where that changes no result.

Padding each call to that size would multiply the work of every small search and every proof. The
size usually stands only at the head of a few shapes. A reader rewrites those, and checks the
result here.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dl2c_runtime.network.runners import is_close

Run = Callable[[list[Tensor]], Sequence[Tensor]]  # from inputs to outputs, all with a batch axis
_SAMPLES, _TOLERANCE = 3, 1e-4


def rescaled(shape: Sequence[int], exported: int, batch: int) -> list[int]:
    """Returns a shape of the exported graph as it would be for another batch size."""
    has_batch = bool(shape) and shape[0] > 0 and shape[0] % exported == 0
    return [shape[0] // exported * batch, *shape[1:]] if has_batch else list(shape)


def gives_the_same(free: Run, padded: Run, likes: Sequence[Tensor], largest: int = 0) -> bool:
    """Whether both agree on random samples, and no sample's result depends on the others.

    `likes` have the shape of a sample, the type and the device of each input. `free` is also tried
    on a batch of `largest` samples, since a slice such as `x[:4]` changes no smaller one.
    """
    generator = torch.Generator().manual_seed(0)

    def drawn(like: Tensor) -> Tensor:
        values = torch.rand(_SAMPLES, *like.shape, generator=generator, device="cpu")
        return (values if like.is_floating_point() else values < 0.5).to(like)

    inputs = [drawn(like) for like in likes]
    repeated = [row % _SAMPLES for row in range(max(largest, _SAMPLES))]
    try:
        with torch.no_grad():
            expected = padded(inputs)
            return all(
                bool(truth.isfinite().all()) and is_close(found, truth[rows], _TOLERANCE)
                for rows in (repeated, slice(1), slice(-1, None))
                for found, truth in zip(free([x[rows] for x in inputs]), expected, strict=True)
            )
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError):
        return False  # the size is used in some other way, or an output is no batch of tensors
