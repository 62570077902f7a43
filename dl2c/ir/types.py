"""The type of an IR value."""

from enum import StrEnum
from typing import NamedTuple

from dl2c.diagnostics import Fault
from dl2c.ir import sizes
from dl2c.ir.sizes import Shape


class DType(StrEnum):
    BOOL = "bool"
    INT = "int"
    REAL = "real"  # float32, or float64 when the bindings are
    WIDE = "wide"  # always float64
    TRUTH = "truth"  # a formula: true, false or unknown
    ANY = "any"  # only models can read it

    @property
    def is_float(self) -> bool:
        return self in (DType.REAL, DType.WIDE)


BOOL, INT, REAL, WIDE, TRUTH, ANY = DType


class Type(NamedTuple):
    """A dtype, the shape of one sample, and whether there is a batch axis in front of it."""

    dtype: DType
    shape: Shape = ()
    batched: bool = False

    def __str__(self) -> str:
        shape = sizes.show(self.shape) if self.shape else ""
        return f"{'' if self.batched else 'shared '}{self.dtype}{shape}"


def broadcast(*shapes: Shape) -> Shape:
    """Broadcasts shapes by NumPy's rule. A named size matches only itself and 1."""
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(sizes.show(shape) for shape in shapes if shape)
                raise Fault(
                    f"shapes {listed} do not broadcast",
                    "sizes must match from the right, or be 1; a shape leaves out the batch axis",
                )
    return tuple(result)
