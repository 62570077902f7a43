"""How far a float can be from the real number that it stands for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c_runtime.regions.box import Box

# The relative error of an operand of a matrix product, when torch shortens it to each format.
_SHORT_FORMATS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


class Unbounded(Exception):
    """Something has no bounds. The message says what, for `Proof.reason`."""


def unit(dtype: torch.dtype) -> float:
    """Returns the largest relative error of one correctly rounded operation."""
    if not dtype.is_floating_point:
        return 0.0
    if dtype.itemsize < 4:
        raise Unbounded(f"part of the rule is computed in {dtype}, which rounds too coarsely")
    return torch.finfo(dtype).eps / 2


def compounded(share: float) -> float:
    """Returns the relative error of a chain of roundings whose own errors add up to `share`."""
    return share / (1 - share) if share < 0.5 else torch.inf


def shortening(operation: str, device: torch.device) -> float:
    """Returns the relative error of each product in a float32 `matmul` or `conv`.

    It is 0 unless torch's present settings let that operation run in TF32 or bfloat16.
    """
    backends = torch.backends
    on_gpu = backends.cuda.matmul if operation == "matmul" else backends.cudnn.conv  # type: ignore[attr-defined]
    settings = on_gpu if device.type == "cuda" else getattr(backends.mkldnn, operation)
    return 2 * _SHORT_FORMATS.get(settings.fp32_precision, 0.0)


@dataclass(frozen=True)
class Arithmetic:
    """The floats in which the prover computes its own bounds, and how much they round."""

    dtype: torch.dtype
    device: torch.device
    coarsest: torch.dtype  # of the floats that the rule and its models use
    steps: int = 0  # how many partial results one bound can add up

    def error(self, terms: int) -> float:
        """Returns the relative error of its own sum of that many products."""
        return compounded((terms + 8) * unit(self.dtype))

    def total_error(self, terms: int) -> float:
        """Returns the relative error of a sum that becomes part of a bound's constant."""
        return self.error(terms + self.steps)

    @property
    def floor(self) -> float:
        """More than one operation can lose by underflow, even if denormals are flushed."""
        return 1e-30 if torch.float32 in (self.dtype, self.coarsest) else 1e-290

    def unless_overflowing(self, values: Tensor, sizes: Tensor) -> Tensor:
        """Returns the values, with NaN where `sizes` are so large that a sum might overflow."""
        return values.where(sizes < 1 / self.floor, torch.nan)

    def enclosing(self, values: Tensor) -> Box:
        """Returns bounds in its own dtype on any values. If exact, both ends are one tensor."""
        own = values.to(self.dtype)
        if values.dtype.itemsize < self.dtype.itemsize or values.dtype is self.dtype:
            return Box(own, own)
        is_exact = own.to(values.dtype) == values
        if not values.is_floating_point():
            is_exact &= own.abs() < 2.0**62
        if is_exact.all():
            return Box(own, own)
        return Box(*(own.where(is_exact, end) for end in next_outward(Box(own, own))))


def next_outward(box: Box) -> Box:
    """Moves each end outward to the next float."""
    far = box.lower.new_full((), torch.inf)
    return Box(torch.nextafter(box.lower, -far), torch.nextafter(box.upper, far))


def halves(box: Box) -> tuple[Tensor, Tensor]:
    """Returns the centre and the radius, each to within one rounding."""
    centre = (box.lower + box.upper) * 0.5
    return centre, box.upper - centre


def magnitude(box: Box) -> Tensor:
    """Returns the largest absolute value in each interval."""
    return box.lower.abs() if box.lower is box.upper else torch.maximum(-box.lower, box.upper)


def without_nan(box: Box) -> Box:
    """Replaces NaN ends with infinite ones. Both say that nothing is known."""
    inf = torch.inf
    return Box(box.lower.nan_to_num(-inf, inf, -inf), box.upper.nan_to_num(inf, inf, -inf))
