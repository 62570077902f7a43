"""Decides whether a kernel's results are those of the torch code, but for rounding.

No fixed tolerance can tell: rounding may flip a verdict at a tie, and a difference of large sums
magnifies it. So where the results differ, the torch code runs again in float64, and with other
rounding errors. A difference counts only if it is much larger than any among those runs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dl2c_runtime.env import rows, widened
from dl2c_runtime.stages.precision import has_float64

Results = Sequence[Tensor | None]
Rerun = Callable[[list[Tensor], bool], Results]  # from operands, and whether they are float64
_TOLERANCE = 1e-4  # relative to the largest element of the sample
_RERUNS, _ULPS, _MARGIN = 24, 4, 4
_SLICE = 2**20  # elements that are compared at once, so that the check needs little memory
_LOGS_OF_SUMS = {"log_softmax", "logsumexp"}  # their error does not shrink with their result
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
# Noise would seldom make a tie, so in each rerun these operations take close numbers as equal.
_TYING = frozenset[str](), _COMPARISONS | {"sub", "rsub"}, frozenset[str](), _COMPARISONS
_ROUNDED = {"add", "sub", "rsub", "mul", "div", "pow", "sqrt", "exp", "log", "sigmoid", "tanh"}
_ROUNDED |= {"sin", "cos", "tan", "atan2"}
_ROUNDED |= {"sum", "nansum", "cumsum", "softmax", "matmul", "linalg_vector_norm", *_LOGS_OF_SUMS}


def disagreement(
    names: Sequence[str],
    found: Results,
    expected: Results,
    operands: Sequence[Tensor],
    rerun: Rerun,
) -> str | None:
    """Describes a result that differs by more than rounding, or returns None if none does."""
    gaps = {
        index: gap
        for index, (x, truth) in enumerate(zip(found, expected, strict=True))
        if x is not None and truth is not None and (gap := _gap(x, truth, _TOLERANCE)).any()
    }
    if not gaps:
        return None
    noises = {index: torch.zeros_like(gap) for index, gap in gaps.items()}
    for other in _rounded_otherwise(operands, rerun):
        for index, gap in list(gaps.items()):
            noise = noises[index].maximum(_MARGIN * _gap(other[index], expected[index], 0))
            noises[index], unexplained = noise, gap[gap > noise]
            # A few runs miss some ties, so each sample that varies as much excuses one more.
            if not len(unexplained) or len(unexplained) <= (noise >= unexplained.max()).sum():
                del gaps[index]
        if not gaps:
            return None
    index, gap = next(iter(gaps.items()))
    return f"{names[index]} differs for {int((gap > noises[index]).sum())} of {len(gap)} samples"


def _gap(x: Tensor | None, truth: Tensor | None, tolerance: float) -> Tensor:
    """Returns each sample's largest difference beyond the tolerance. A wrong NaN counts as inf."""
    assert x is not None and truth is not None
    if len(truth) > 1 and truth.numel() > _SLICE:
        halves = zip(x.chunk(2), truth.chunk(2), strict=True)
        return torch.cat([_gap(*half, tolerance) for half in halves])
    x, truth = rows(x.to(truth.dtype)), rows(truth)
    if not truth.is_floating_point() or not truth.numel():
        return (x != truth).any(1).float()
    is_same = (x == truth) | (x.isnan() & truth.isnan())
    gap = (x - truth).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(is_same, 0).amax(1)
    scale = truth.abs().nan_to_num_(0, 0).amax(1)
    # A GPU may flush subnormal numbers to zero.
    return (gap - tolerance * scale - torch.finfo(truth.dtype).tiny).relu()


def _rounded_otherwise(operands: Sequence[Tensor], rerun: Rerun) -> Iterator[Results]:
    """Yields the results of the torch code with other rounding errors, and once in float64."""
    device = operands[0].device
    noisy = _Noisy(torch.Generator(device).manual_seed(0))  # the user's own draws stay as they are
    for index in range(_RERUNS):
        given = [noisy.nudged(widened(x)) for x in operands]
        noisy.tying = _TYING[index % len(_TYING)]
        with noisy:
            results = rerun(given, False)
        yield results
        if index == 1 and has_float64(device):  # not first, since it takes twice the memory
            yield rerun([x.double() if x.is_floating_point() else x for x in operands], True)


class _Noisy(TorchFunctionMode):
    """Moves the result of each operation that rounds by a few units in the last place."""

    tying = frozenset[str]()

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__.strip("_")
        if name in self.tying and isinstance(args[0], Tensor) and args[0].is_floating_point():
            a, b = args
            near = 4 * _ULPS * torch.finfo(a.dtype).eps * a.abs()
            args = torch.where((a - b).abs() < near, b, a), b
        result = function(*args, **(kwargs or {}))
        return self.nudged(result, name in _LOGS_OF_SUMS) if name in _ROUNDED else result

    def nudged(self, x: Tensor, is_log: bool = False) -> Tensor:
        if not x.is_floating_point() or x.is_meta:
            return x
        draws = torch.randn(x.shape, generator=self._generator, dtype=x.dtype, device=x.device)
        error = draws.mul_(_ULPS * torch.finfo(x.dtype).eps)
        return x * (1 + error) + error * is_log
