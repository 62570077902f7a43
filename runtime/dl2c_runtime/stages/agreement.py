"""Decides whether a kernel's results are those of the torch code, but for rounding.

No fixed tolerance can tell: rounding may flip a verdict at a tie, and a difference of large sums
magnifies it. So where the results differ, the torch code runs again on operands that are moved by
a few units in the last place. A difference counts only if the torch code itself stays put.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from dl2c_runtime.env import rows, widened
from dl2c_runtime.stages.precision import has_float64

Results = Sequence[Tensor | None]
_TOLERANCE = 1e-4  # relative to the largest element of the sample
_NUDGES = 24


def disagreement(
    names: Sequence[str],
    found: Results,
    expected: Results,
    operands: Sequence[Tensor],
    rerun: Callable[[list[Tensor], bool], Results],
) -> str | None:
    """Names a result that is wrong. `rerun` takes operands, and whether they are all float64."""
    differing = {
        index: wrong
        for index, (x, truth) in enumerate(zip(found, expected, strict=True))
        if x is not None and truth is not None and (wrong := _differs(x, truth, _TOLERANCE)).any()
    }
    if not differing:
        return None
    unstable = {index: torch.zeros_like(wrong) for index, wrong in differing.items()}
    for nudged in _nudged(operands):
        other = rerun(*nudged)
        for index, wrong in list(differing.items()):
            unstable[index] |= _differs(other[index], expected[index], _TOLERANCE / 4)
            # A few nudges miss some of the ties, so each tie that they find excuses one more.
            if (wrong & ~unstable[index]).sum() <= unstable[index].sum():
                del differing[index]
        if not differing:
            return None
    index, wrong = next(iter(differing.items()))
    return f"{names[index]} differs for {int(wrong.sum())} of {len(wrong)} samples"


def _differs(x: Tensor | None, truth: Tensor | None, tolerance: float) -> Tensor:
    """Whether some element differs, for each sample."""
    assert x is not None and truth is not None
    x, truth = rows(x.to(truth.dtype)), rows(truth)
    if not truth.is_floating_point() or not truth.numel():
        return (x != truth).any(1)
    scale = truth.abs().nan_to_num(0, 0).amax(1, keepdim=True)
    # A GPU may flush subnormal numbers to zero.
    is_close = (x - truth).abs() <= tolerance * scale + torch.finfo(truth.dtype).tiny
    return ~(is_close | (x == truth) | (x.isnan() & truth.isnan())).all(1)


def _nudged(operands: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], bool]]:
    device = operands[0].device
    if has_float64(device):
        yield [x.double() if x.is_floating_point() else x for x in operands], True
    generator = torch.Generator(device).manual_seed(0)  # the user's random numbers stay as they are

    def nudge(x: Tensor) -> Tensor:
        # Errors of their own cancel in a long sum, so the elements also share one.
        own, shared = (
            torch.randn(shape, generator=generator, dtype=x.dtype, device=device)
            for shape in (x.shape, ())
        )
        return x * (1 + 4 * torch.finfo(x.dtype).eps * (own + shared))

    for _ in range(_NUDGES):
        yield [nudge(widened(x)) if x.is_floating_point() else x for x in operands], False
