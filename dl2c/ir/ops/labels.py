"""A formula over predicted labels, which the semantic loss counts and `decode` solves."""

from dataclasses import dataclass
from typing import NamedTuple

from dl2c.ir.node import Node, Op
from dl2c.ir.types import BOOL, INT, Type


class Scored(NamedTuple):
    """A tensor that labels are drawn from. The integers are places among the operands."""

    tensor: Node
    kind: str  # as it is declared, or real if it is computed
    draw: int | None  # the log weight of each element in a row under `class`
    on: int | None  # the log weight of each element as a coin that comes up true
    off: int | None  # and false; without it, that is 0


@dataclass(frozen=True, eq=False)
class LabelFormula:
    """A graph of its own, in negation normal form, whose leaves are the ops below."""

    root: Node
    sources: tuple[Scored, ...]

    def __str__(self) -> str:
        return f"<a formula over {len(self.sources)} tensors of scores>"


# An operand of `counted` that no label changes.
operand = Op("operand", lambda place, type: type)
# A number for each element of a source. The complement of a number names a coin's false side.
elements = Op("elements", lambda source, shape: Type(INT, shape))
# The label that is drawn from each row of elements.
drawn = Op("drawn", lambda rows: Type(INT, rows.shape[:-1], True))
# Whether each element comes up true.
tossed = Op("tossed", lambda numbers: Type(BOOL, numbers.shape, True))
