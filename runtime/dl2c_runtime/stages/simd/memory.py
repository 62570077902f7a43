"""Buffers, which keep the samples of a block side by side, and the copies that fill them."""

from collections.abc import Iterator

from dl2c_runtime.stages.simd.symbolic_numbers import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    Operand,
    SymbolicNumber,
)

BYTES = {BOOL: 1, "i8": 1, FLOAT: 4, DOUBLE: 8, INT: 8}
# The type in which elements of each width are moved.
MOVED = {1: "i8", 4: FLOAT, 8: DOUBLE}


class Buffer:
    """The elements of a value. If it `varies`, each is a vector over the samples of a block."""

    start: SymbolicNumber  # the first value of a total

    def __init__(self, address: SymbolicNumber, dtype: str, count: Operand, varies: bool) -> None:
        self.address, self.dtype, self.count, self.varies = address, dtype, count, varies
        self._code, self._stored = address.code, "i8" if dtype == BOOL else dtype

    @classmethod
    def of_one(cls, start: SymbolicNumber, varies: bool) -> "Buffer":
        """Declares one element that a loop updates. It ends up in a register."""
        code = start.code
        address = SymbolicNumber(code, code.fresh("%total"), "ptr", False)
        code.lines.insert(0, f"{address.name} = alloca [{code.lanes} x i64]")
        total = cls(address, start.dtype, 1, varies)
        total[0] = total.start = start
        return total

    def __getitem__(self, index: Operand) -> SymbolicNumber:
        code, (index,) = self._code, self._code.alike(index)
        if not index.varies:
            return load(self._place(index), self._stored, self.varies).to(self.dtype)
        value = code.constant(0, self._stored).spread()
        for lane, place in enumerate(self._places(index)):
            element = load(place, self._stored, False)
            value = code.let(f"insertelement {value}, {element}, i32 {lane}", self._stored, True)
        return value.to(self.dtype)

    def __setitem__(self, index: Operand, value: SymbolicNumber) -> None:
        code, (index,), value = self._code, self._code.alike(index), value.to(self._stored)
        value = value.spread() if self.varies else value
        if not index.varies:
            store(value, self._place(index))
            return
        for lane, place in enumerate(self._places(index)):
            store(code.let(f"extractelement {value}, i32 {lane}", self._stored), place)

    def add(self, index: Operand, value: SymbolicNumber) -> None:
        code, (index,) = self._code, self._code.alike(index)
        if not index.varies:
            self[index] += value
            return
        # Each lane has a place of its own, which is slow, and a gradient is often zero in them all.
        for _ in code.if_any(value != 0):
            self[index] += value

    def from_element(self, index: SymbolicNumber) -> "Buffer":
        """Returns the buffer that starts at this element."""
        return Buffer(self._place(index), self.dtype, self.count - index, self.varies)

    def within(self, index: Operand) -> SymbolicNumber:
        """Clamps an index into the buffer, since a masked-out element may hold any index."""
        return self._code.intrinsic("umin", index, self._code.intrinsic("smax", self.count - 1, 0))

    def _place(self, index: SymbolicNumber) -> SymbolicNumber:
        return shifted(self.address, self._code.type_text(self._stored, self.varies), index)

    def _places(self, index: SymbolicNumber) -> Iterator[SymbolicNumber]:
        lanes = self._code.lanes
        for lane in range(lanes):
            own = self._code.let(f"extractelement {index}, i32 {lane}", INT)
            yield shifted(self.address, self._stored, own * lanes + lane if self.varies else own)


def shifted(address: SymbolicNumber, type: str, elements: Operand) -> SymbolicNumber:
    (offset,) = address.code.alike(elements)
    return address.code.let(f"getelementptr {type}, {address}, {offset}", "ptr")


def load(place: SymbolicNumber, dtype: str, varies: bool = False) -> SymbolicNumber:
    return place.code.let(
        f"load {place.code.type_text(dtype, varies)}, {place}, align 1", dtype, varies
    )


def store(value: SymbolicNumber, place: SymbolicNumber) -> None:
    place.code.lines.append(f"store {value}, {place}, align 1")


def copy_elements(
    inward: bool,
    dtype: str,
    lanes: int,
    tensor: SymbolicNumber,
    buffer: SymbolicNumber,
    count: SymbolicNumber,
    samples: SymbolicNumber,
) -> None:
    """Copies a block from a tensor to a buffer, or back. Spare lanes repeat the last sample."""
    code = tensor.code
    for lane in code.range(lanes):
        row = _row(tensor, dtype, count, lane, samples)
        for index in code.range(count):
            ends = shifted(row, dtype, index), shifted(buffer, dtype, index * lanes + lane)
            store(load(ends[not inward], dtype), ends[inward])


def copy_squares(
    inward: bool,
    dtype: str,
    lanes: int,
    tensor: SymbolicNumber,
    buffer: SymbolicNumber,
    count: SymbolicNumber,
    samples: SymbolicNumber,
) -> None:
    """Does what `copy_elements` does, but faster, by transposing square tiles.

    Each sample must be at least as long as the code's vectors.
    """
    code, side = tensor.code, tensor.code.lanes
    for group in code.range(lanes // side):
        first = group * side
        rows = [_row(tensor, dtype, count, first + lane, samples) for lane in range(side)]
        for square in code.range((count + side - 1) // side):
            start = code.intrinsic("smin", square * side, count - side)  # the last square overlaps
            corner = shifted(buffer, dtype, start * lanes + first)
            sides = (
                [shifted(row, dtype, start) for row in rows],
                [shifted(corner, dtype, lane * lanes) for lane in range(side)],
            )
            vectors = _transposed([load(place, dtype, True) for place in sides[not inward]])
            for vector, place in zip(vectors, sides[inward], strict=True):
                store(vector, place)


def _row(
    tensor: SymbolicNumber,
    dtype: str,
    count: SymbolicNumber,
    lane: Operand,
    samples: SymbolicNumber,
) -> SymbolicNumber:
    return shifted(tensor, dtype, tensor.code.intrinsic("smin", lane, samples - 1) * count)


def _transposed(vectors: list[SymbolicNumber]) -> list[SymbolicNumber]:
    """Transposes a square of vectors, by swapping ever larger blocks across the diagonal."""
    code, side, step = vectors[0].code, len(vectors), 1
    while step < side:
        swapped = []
        for row in range(side):
            a, b = vectors[row & ~step], vectors[row | step]
            picks = (j & ~step | row & step | side * bool(j & step) for j in range(side))
            swapped.append(code.shuffled(a, b, picks))
        vectors, step = swapped, 2 * step
    return vectors
