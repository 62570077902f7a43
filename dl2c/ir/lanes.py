"""Says what an op's kernel rules may ask of the kernel that is being written."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from dl2c.ir.sizes import Shape, Size

_Node = TypeVar("_Node", contravariant=True)  # always `Node`, whose own file imports this one


class Lane(NamedTuple):
    """A tile-valued variable of a kernel, and the masks outside which it holds garbage."""

    text: str
    masks: frozenset[str] = frozenset()


Coordinate: TypeAlias = Lane | int
Position: TypeAlias = tuple[Coordinate, ...]


class Lanes(Protocol[_Node]):
    """The kernel writer, as an op's `read` rule sees it."""

    def read(self, node: _Node, position: Position) -> Lane:
        """Returns the elements of `node` at `position`."""

    def let(self, template: str, *operands: Coordinate) -> Lane:
        """Returns a variable that holds the filled-in template."""

    def size(self, size: Size) -> Coordinate: ...

    def tile(self, coordinate: Coordinate) -> Lane:
        """Returns `coordinate` as a variable, even if it is a constant."""

    def affine(self, coordinate: Coordinate, scale: Size, offset: Size) -> Coordinate: ...

    def flatten(self, position: Position, shape: Shape) -> Coordinate: ...

    def unflatten(self, flat: Coordinate, shape: Shape) -> Position: ...


ReadRule: TypeAlias = Callable[[Lanes[_Node], _Node, Position], Lane]


class Combine(NamedTuple):
    """How a kernel computes a reduction."""

    neutral: float
    pair: str  # joins two tiles
    tile: str  # reduces tile {0} along axis {1}, and keeps the axis
