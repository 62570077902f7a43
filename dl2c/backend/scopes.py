"""Builds the tree of a loop kernel, with each value in the outermost loop that can compute it."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

from dl2c.backend import loop_ir
from dl2c.backend.elements import Elements, masks_of, text_of
from dl2c.backend.loop_ir import ALIAS, PRODUCT, SUM, Block, Let, Store
from dl2c.backend.names import Namer
from dl2c.ir import sizes
from dl2c.ir.lanes import Coordinate, Lane, Position
from dl2c.ir.sizes import Shape, Size

Digits = list[tuple[Coordinate, Size]]  # of a flat index, each with its base


class ScopedElements(Elements):
    """Puts each value in the outermost open block that can compute it.

    It remembers how each flat index was made, so that a reshape seldom needs a division.
    """

    def __init__(self, namer: Namer, size_names: Mapping[str, str]) -> None:
        super().__init__(namer, size_names)
        self.declarations = Block("")
        self._open = [Block("")]  # from the outermost inward
        self._floor = self._open[0]  # no value moves out of it
        self._homes: dict[str, Block] = {}
        self._known: dict[Hashable, Lane] = {}
        self._digits: dict[str, Digits] = {}
        self._halves: dict[tuple[Coordinate, Coordinate, Size], Coordinate] = {}  # of a division
        self._loops: dict[str, tuple[Block, Size]] = {}

    @property
    def body(self) -> list[loop_ir.Statement]:
        """The statements of the innermost open block."""
        return self._open[-1].body

    def recall(self, key: Hashable) -> Lane | None:
        """Returns the value that was remembered under `key`, if its block is still open."""
        lane = self._known.get(key)
        is_usable = lane and self._homes.get(lane.text, self._floor) in self._open
        return lane if is_usable else None

    def remember(self, key: Hashable, lane: Lane) -> Lane:
        self._known[key] = lane
        return lane

    def let(self, template: str, *operands: Coordinate, hint: str | None = None) -> Lane:
        if template == "{0}.to(tl.int32)":  # every index has 64 bits here
            return self.tile(operands[0])
        texts = tuple(map(text_of, operands))
        if not (lane := self.recall((template, texts))):
            homes = {self._floor, *map(self._homes.get, texts)}
            home = next(block for block in reversed(self._open) if block in homes)
            name = self.namer.fresh(hint) if hint else self.namer.numbered("v")
            lane = self._define(Let(name, in_simd_terms(template), texts, bool(hint)), home)
            self.remember((template, texts), lane)
        return Lane(lane.text, masks_of(*operands))

    def variable(self, hint: str, template: str, *operands: Coordinate) -> Lane:
        """Defines a value that stays in the innermost block, because it reads a changing total."""
        texts = tuple(map(text_of, operands))
        let = Let(self.namer.numbered(hint), template, texts, is_named=hint != "v")
        return self._define(let, self._open[-1])

    def store(self, template: str, *operands: Coordinate) -> None:
        self.count_statement()
        self.body.append(Store(in_simd_terms(template), tuple(map(text_of, operands))))

    def hoisted(self, text: str, hint: str) -> str:
        if text not in self._known:
            self._known[text] = Lane(self.namer.numbered(hint))
            self.declarations.body.append(
                Let(self._known[text].text, in_simd_terms(text), (), True)
            )
        return self._known[text].text

    @contextmanager
    def section(self, block: Block) -> Iterator[None]:
        """Opens a block that no value moves out of."""
        with self._closing():
            self._open.append(block)
            outer, self._floor = self._floor, block
            yield
            self._floor = outer

    @contextmanager
    def loops(self, shape: Shape) -> Iterator[Position]:
        """Opens a loop for each axis that is longer than 1, and yields the position."""
        with self._closing():
            yield tuple(0 if n == 1 else self._open_loop(n, len(self._open)) for n in shape)

    def flatten(self, position: Position, shape: Shape) -> Coordinate:
        digits: Digits = []
        for coordinate, size in zip(position, shape, strict=True):
            for digit, base in self._digits_of(coordinate, size) if size != 1 else []:
                whole = self._halves.get((digits[-1][0], digit, base)) if digits else None
                digits.append(
                    (whole, sizes.count((digits.pop()[1], base))) if whole else (digit, base)
                )
        flat: Coordinate = 0
        for coordinate, size in digits:
            flat = self.affine_sum(flat, self.size(size), coordinate)
        # With leading zeros, the same variable would stand for digits in other bases.
        if isinstance(flat, Lane) and all(text_of(x) != flat.text for x, _ in digits):
            self._digits[flat.text] = digits
        return flat

    def unflatten(self, flat: Coordinate, shape: Shape) -> Position:
        pending, position = self._digits_of(flat, sizes.count(shape))[::-1], list[Coordinate]()
        for axis, size in enumerate(shape):
            own: Digits = []
            while size != 1:
                coordinate, base = pending.pop()
                if (rest := sizes.quotient(size, base)) is not None:
                    own.append((coordinate, base))
                    size = rest
                elif (rest := sizes.quotient(base, size)) is not None:
                    pending += self._split(coordinate, size, rest)[::-1]
                else:  # the digits straddle the axes, so all that are left are divided anew
                    left = [*own, (coordinate, base), *pending[::-1]]
                    joined = self._joined(left)
                    return (*position, *self.divided(joined, shape[axis:]))
            position.append(self._joined(own))
        return tuple(position)

    def _joined(self, digits: Digits) -> Coordinate:
        return self.flatten(tuple(x for x, _ in digits), tuple(base for _, base in digits))

    def _digits_of(self, coordinate: Coordinate, size: Size) -> Digits:
        digits = self._digits.get(text_of(coordinate))
        if not digits or sizes.count(base for _, base in digits) != size:
            return [(coordinate, size)]
        return [own for digit in digits for own in self._digits_of(*digit)]

    def _split(self, coordinate: Coordinate, high: Size, low: Size) -> Digits:
        """Returns a coordinate as two digits. The index of a loop becomes those of two loops."""
        name = text_of(coordinate)
        block, count = self._loops.get(name, (None, None))
        if not block or block.index != name or count != sizes.count((high, low)):
            above, below = self.divided(coordinate, (high, low))
            self._halves[above, below, low] = coordinate
            return [(above, high), (below, low)]
        outer = self._open_loop(high, self._open.index(block))
        inner, stride = Lane(self.namer.numbered("i")), text_of(self.size(low))
        block.index, block.operands = inner.text, (stride,)
        self._homes[inner.text], self._loops[inner.text] = block, (block, low)
        row = self.let(PRODUCT, outer, self.size(low))
        flat = self.let(SUM, row, inner)
        block.body[:] = [block.body[-1], Let(name, ALIAS, (flat.text,)), *block.body[:-1]]
        self._digits[name] = self._digits[flat.text] = [(outer, high), (inner, low)]
        return self._digits[name]

    def _open_loop(self, count: Size, depth: int) -> Lane:
        block = loop_ir.loop(self.namer.numbered("i"), text_of(self.size(count)))
        self._open.insert(depth, block)
        self._homes[block.index], self._loops[block.index] = block, (block, count)
        return Lane(block.index)

    @contextmanager
    def _closing(self) -> Iterator[None]:
        """Closes the blocks that were opened inside the `with`.

        A block joins its parent only now, so that it follows the values that moved out of it.
        """
        around = self._open[-1]
        yield
        while self._open[-1] is not around:
            closed = self._open.pop()
            self.body.append(closed)

    def _define(self, let: Let, home: Block) -> Lane:
        self.count_statement()
        home.body.append(let)
        self._homes[let.name] = home
        return Lane(let.name)


def in_simd_terms(text: str) -> str:
    """Rewrites an op's Triton text to call the functions of a loop kernel."""
    return text.replace("tl.", "simd.").replace("tm.", "simd.")
