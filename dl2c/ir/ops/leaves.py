"""Where values come from: bindings, constants and model calls."""

from typing import Any

import numpy as np

from dl2c.ir import sizes
from dl2c.ir.lanes import Lane, Lanes, Position
from dl2c.ir.node import Node, Op
from dl2c.ir.types import ANY, BOOL, INT, REAL, WIDE, DType, Type

_STORAGE = {BOOL: np.bool_, INT: np.int64, REAL: np.float64, WIDE: np.float64}


class Literal:
    """A constant array, compared by its bits so that 0.0 and -0.0 stay apart and NaN equals NaN."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._bits = array.shape, array.dtype.kind, array.tobytes()

    def __hash__(self) -> int:
        return hash(self._bits)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._bits == other._bits

    def __str__(self) -> str:
        return " ".join(np.array2string(self.array, separator=", ", threshold=12).split())


def _binding(name: str) -> Op:
    return Op(name, lambda key, type, **_: type)


input_ = _binding("input")
param = _binding("param")
weight = _binding("weight")
variable = _binding("variable")  # searched, and always real; with `whole=True`, over whole numbers
local = _binding("local")  # set by the runtime, or by an earlier step
const = Op("const", lambda value, dtype: Type(dtype, value.array.shape))


def constant(value: Any, dtype: DType, name: str | None = None) -> Node:
    node = const(value=Literal(np.asarray(value, _STORAGE[dtype])), dtype=dtype)
    return Node(const, (), node.attrs, node.type, node.span, name) if name else node


def value_of(node: Node) -> np.ndarray | None:
    return node["value"].array if node.op is const else None


def size_text(size: sizes.Size) -> str:
    """Writes `size` for a torch template. The emitter names each size and each long expression."""
    if sizes.is_clipped(size):
        return f"{{sizes[={sizes.text(size, lambda name: f'<{name}>')}]}}"
    return sizes.text(size, lambda name: f"{{sizes[{name}]}}")


def _read_iota(lanes: Lanes, node: Node, position: Position) -> Lane:
    return lanes.let("{0}.to(tl.int64)", lanes.tile(position[0]))


iota = Op(
    "iota",
    lambda size: Type(INT, (size,)),
    torch=lambda node: f"torch.arange({size_text(node['size'])}, device={{device}})",
    read=_read_iota,
)
size = Op(
    "size",
    lambda size: Type(INT),
    torch=lambda node: (
        f"torch.full([], {size_text(node['size'])}, dtype=torch.int64, device={{device}})"
    ),
    read=lambda lanes, node, _: _read_iota(lanes, node, (lanes.size(node["size"]),)),
    simplify=lambda size: constant(size, INT) if sizes.is_static(size) else None,
)

# `lead` lists the quantifier axes that the runtime folds into the batch for the call.
# `keywords` names the last arguments.
call = Op("call", lambda *args, model, lead, keywords=(): Type(ANY, (), True))
# `layer` is None for the model's result. `flat` reads a layer of any shape as a vector.
# With `attention`, it is the scores that enter the first softmax inside that layer.
# One of several declared results has its name as `layer`, a `kind`, and a `place`: its position and
# their number. A layer that is read `by_attribute` must not also be a field of the result.
output = Op("output", lambda call, shape, **_: Type(REAL, call["lead"] + shape, True))
# A backward pass through a call, from pairs of a result and its seed. The results are outputs of
# the call, or they are all what one earlier pass `pulled`.
pullback = Op("pullback", lambda call, *pairs: Type(ANY, (), True))
# The gradient that a pass gives for operand `place` of the call, or of an earlier pass.
pulled = Op("pulled", lambda pullback, step, place: step.args[place].type)
# Computed by a stage of its own, so that the stages that read it can still be one kernel.
stored = Op("stored", lambda x: x.type)
# -log P(formula), of a `LabelFormula`. It is a step between two stages, as a model call is.
counted = Op("counted", lambda *operands, formula: Type(REAL, (), True))

BINDINGS = (input_, param, weight, variable, local)
FROM_STEPS = (output, pulled, stored, counted)


def is_result(node: Node) -> bool:
    """Whether `node` is something that a model returns, as opposed to a layer inside it."""
    return node.op is output and (node["layer"] is None or "place" in node.attrs)


def is_given(node: Node) -> bool:
    """Whether a fused function receives `node`, as opposed to computing it."""
    return node.op in BINDINGS or node.op in FROM_STEPS
