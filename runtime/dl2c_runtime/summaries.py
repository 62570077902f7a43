"""The short texts that results print as, in place of whole tensors."""

from collections.abc import Mapping

from torch import Tensor

from dl2c_runtime import torch_internals

_MOST_SHOWN = 8  # elements of one tensor


def summary(result: object, *parts: str) -> str:
    return f"<{type(result).__name__}: {'; '.join(filter(None, parts))}>"


def tally(flags: Tensor, word: str) -> str:
    """Counts the true flags, in a text such as "5 of 8 satisfied"."""
    return (
        f"{int(flags.sum())} of {flags.numel()} {word}"
        if is_readable(flags)
        else f"{flags.numel()} samples"
    )


def shapes(label: str, tensors: Mapping[str, Tensor]) -> str:
    """Lists the tensors' shapes, in a text such as "witness z [8, 64]"."""
    listed = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
    return listed and f"{label} {listed}"


def brief(x: Tensor) -> str:
    """Returns the elements of a small tensor, and the shape and range of a large one."""
    if not is_readable(x):
        return f"{list(x.shape)} elements"
    if x.numel() > _MOST_SHOWN:
        return f"{list(x.shape)} elements from {brief(x.min())} to {brief(x.max())}"
    if x.ndim:
        return f"[{', '.join(map(brief, x))}]"
    return f"{x.item():.6g}" if x.is_floating_point() else str(x.item())


def is_readable(x: Tensor) -> bool:
    return not x.is_meta and (torch_internals.is_plain(x) or not x.numel())
