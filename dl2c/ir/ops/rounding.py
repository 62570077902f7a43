"""Arithmetic that rounds down, for bounds that must hold in exact arithmetic."""

from collections.abc import Callable

import numpy as np

from dl2c.ir.node import Node, Op
from dl2c.ir.ops.elementwise import add, align, cast, div, joint_type, lt, mul, sign, sub, where
from dl2c.ir.types import REAL, WIDE

# The next float down.
below = Op(
    "below",
    lambda x: x.type,
    torch="torch.nextafter({0}, {0}.new_full([], -torch.inf))",
    triton="tl.below({0})",  # only a loop kernel has it
    numpy=lambda x: np.nextafter(x, -np.inf, dtype=x.dtype),
)
# A constant in the precision of the call. Arithmetic on it is not folded at compile time.
rounded = Op("rounded", lambda x: x.type, torch="{0}", triton="{0}", numpy=np.float32)


def _directed(name: str, nearest: Op, too_high: Callable[[Node, Node, Node], Node]) -> Op:
    """Returns `nearest` as an op that rounds down. `too_high` tells where it rounded up."""

    def expand(a: Node, b: Node) -> Node:
        result = nearest(a, b)
        return where(too_high(result, a, b), below(result), result)

    def evaluate(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        assert nearest.numpy
        result, exact = nearest.numpy(a, b), nearest.numpy(a.astype(float), b)
        return np.where(result > exact, np.nextafter(result, -np.inf, dtype=result.dtype), result)

    return Op(
        name, lambda *args: joint_type(REAL, args), expand=expand, prepare=align, numpy=evaluate
    )


def _sum_too_high(total: Node, a: Node, b: Node) -> Node:
    """Returns where `total` exceeds the exact a + b, by Knuth's two-sum."""
    from_b = sub(total, a)
    return lt(add(sub(a, sub(total, from_b)), sub(b, from_b)), 0)


def _wide(x: Node) -> Node:
    """Converts to float64, in which a product of two float32 values is exact."""
    return cast(x, dtype=WIDE)


add_down = _directed("add_down", add, _sum_too_high)
mul_down = _directed("mul_down", mul, lambda y, a, b: lt(mul(_wide(a), _wide(b)), _wide(y)))
div_down = _directed(
    "div_down",
    div,
    lambda y, a, b: lt(0, mul(sub(mul(_wide(y), _wide(b)), _wide(a)), _wide(sign(b)))),
)
