"""Writes loops along one sample at a time, whose vectors hold neighbouring elements."""

from collections.abc import Iterator
from typing import NamedTuple

from dl2c_runtime.stages.simd.memory import Buffer, load, shifted, store
from dl2c_runtime.stages.simd.symbolic_numbers import BOOL, Operand, SymbolicNumber


class RowSpan(NamedTuple):
    """The elements of a sample that one vector holds."""

    sample: SymbolicNumber  # within its block
    start: SymbolicNumber
    mask: SymbolicNumber | None  # the lanes that count, in a last vector that is not full


class RowBuffer:
    """A value whose samples lie one after another, as they do in a tensor."""

    def __init__(self, address: SymbolicNumber, dtype: str, count: Operand) -> None:
        self.address, self.dtype, self.count = address, dtype, count
        self._code, self._stored = address.code, "i8" if dtype == BOOL else dtype

    def __getitem__(self, span: RowSpan) -> SymbolicNumber:
        code, place = self._code, self._place(span)
        if span.mask is None:
            return load(place, self._stored, True).to(self.dtype)
        zeros = code.constant(0, self._stored).spread()
        return self._masked("load", [place, span.mask, zeros], self._stored).to(self.dtype)

    def __setitem__(self, span: RowSpan, value: SymbolicNumber) -> None:
        value, place = value.to(self._stored).spread(), self._place(span)
        if span.mask is None:
            store(value, place)
        else:
            self._masked("store", [value, place, span.mask], "void")

    def _place(self, span: RowSpan) -> SymbolicNumber:
        return shifted(self.address, self._stored, span.sample * self.count + span.start)

    def _masked(self, action: str, operands: list[SymbolicNumber], dtype: str) -> SymbolicNumber:
        code = self._code
        operands.insert(1 + (action == "store"), code.constant(1, "i32"))  # the alignment
        name = f"@llvm.masked.{action}.{code.vector_name(self._stored)}.p0"
        return code.call(name, operands, dtype, dtype != "void")


class Row:
    """One sample of a block."""

    def __init__(self, sample: SymbolicNumber, samples: SymbolicNumber) -> None:
        code = self._code = sample.code
        self._sample = sample
        # In a block that is not full, the spare lanes repeat the last sample.
        self._own_lanes = code.intrinsic("smin", code.lane_numbers(), samples - 1) == sample
        self.mask: SymbolicNumber | None = None  # of the span that is being written

    def own(self, value: SymbolicNumber) -> SymbolicNumber:
        """Returns this sample's lane of the value."""
        if not value.varies:
            return value
        return self._code.let(f"extractelement {value}, {self._sample}", value.dtype)

    def part(self, total: Buffer) -> "RowTotal":
        """Returns a running total for this sample, which starts at its lane of `total`."""
        return RowTotal(self, total.start)

    def range(self, count: Operand) -> Iterator[RowSpan]:
        """Writes the caller's loop for the full vectors, and again for the rest."""
        code, lanes = self._code, self._code.lanes
        (stop,) = code.alike(count)
        for index in code.range(stop // lanes):
            yield RowSpan(self._sample, index * lanes, None)
        if isinstance(count, int) and count % lanes == 0:
            return
        rest = stop % lanes
        for _ in code.if_any(rest > 0):
            self.mask = code.lane_numbers() < rest
            yield RowSpan(self._sample, stop - rest, self.mask)
        self.mask = None

    def joining(self, total: Buffer, part: "RowTotal") -> Iterator[SymbolicNumber]:
        """Reduces the lanes of `part` to one value, and stores that in this sample's `total`.

        The caller's `for` must combine each vector that this yields with `part`.
        """
        code = self._code
        for power in range(code.lanes.bit_length() - 1):
            yield code.shuffled(part[0], part[0], [j ^ 1 << power for j in range(code.lanes)])
        total[0] = code.where(self._own_lanes, part[0], total[0])


class RowTotal:
    """A total with a lane for each lane of a span. The lanes past the end keep their values."""

    def __init__(self, row: Row, start: SymbolicNumber) -> None:
        self._row, self._lanes = row, Buffer.of_one(start, True)

    def __getitem__(self, _: int) -> SymbolicNumber:
        return self._lanes[0]

    def __setitem__(self, _: int, value: SymbolicNumber) -> None:
        mask = self._row.mask
        self._lanes[0] = value if mask is None else value.code.where(mask, value, self[0])
