"""What a loop kernel is written in: arithmetic on a block of samples, loops and buffers."""

from collections.abc import Iterator
from typing import NamedTuple

from dl2c_runtime.stages.simd import elementary
from dl2c_runtime.stages.simd.memory import BYTES, Buffer, shifted, store
from dl2c_runtime.stages.simd.sample_rows import Row, RowBuffer
from dl2c_runtime.stages.simd.symbolic_numbers import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    LANES,
    Code,
    Operand,
    SymbolicNumber,
)

# A launch is an array of integers: these fields, then the kernel's own arguments.
TAKEN, STATUS, BATCH, SHARE, FIELDS = range(5)
MISMATCH, NO_MEMORY = 1, 2


class Pointer(NamedTuple):
    """A tensor that the kernel is given."""

    address: SymbolicNumber
    size: SymbolicNumber  # in bytes


class Language:
    """Writes the function that each thread runs. It takes blocks of samples until none is left."""

    int1, int32, int64, float32, float64 = BOOL, INT, INT, FLOAT, DOUBLE
    exp, log = staticmethod(elementary.exp), staticmethod(elementary.log)
    expm1, log1m_exp = staticmethod(elementary.expm1), staticmethod(elementary.log1m_exp)

    def __init__(self, code: Code, launch: SymbolicNumber) -> None:
        self.where, self.range, self.constant = code.where, code.range, code.constant
        self.fields = Buffer(launch, INT, 0, False)
        self._copies: list[tuple[str, Pointer, Buffer]] = []
        self._in_place: list[tuple[Pointer, RowBuffer]] = []
        self._first = code.constant(0, INT)  # the sample at which the block starts
        self.helpers: set[str] = set()  # the copying functions that it calls
        self._code, self._batch, self._lanes = code, self.fields[BATCH], code.lanes
        self._offsets: list[tuple[Buffer, SymbolicNumber]] = []
        self._scratch_bytes = code.constant(0, INT)
        self._memory: SymbolicNumber | None = None
        self._fits = code.constant(1, BOOL)  # each tensor has the size that the kernel expects

    # Arithmetic

    def full(self, shape: object, number: float, dtype: str) -> SymbolicNumber:
        return self.constant(number, dtype)

    def zeros_like(self, x: SymbolicNumber) -> SymbolicNumber:
        return self.constant(0, x.dtype)

    def abs(self, x: SymbolicNumber) -> SymbolicNumber:
        return self._code.intrinsic("fabs", x) if x.is_real else self.where(x < 0, -x, x)

    def sqrt(self, x: SymbolicNumber) -> SymbolicNumber:
        return self._code.intrinsic("sqrt", x)

    def floor(self, x: SymbolicNumber) -> SymbolicNumber:
        return self._code.intrinsic("floor", x)

    def sin(self, x: SymbolicNumber) -> SymbolicNumber:
        return self._wave("sin", x)

    def cos(self, x: SymbolicNumber) -> SymbolicNumber:
        return self._wave("cos", x)

    def _wave(self, name: str, x: SymbolicNumber) -> SymbolicNumber:
        """Computes a sine or a cosine.

        Float64 and huge angles go to the C library, which takes one lane at a time.
        """
        code = self._code
        if x.dtype != FLOAT or not x.varies:
            return code.intrinsic(name, x)
        is_huge = self.abs(x) > elementary.LARGEST_ANGLE
        result = self.total(elementary.wave(x, is_cosine=name == "cos"), True)
        has_huge = code.call(f"@llvm.vector.reduce.or.v{self._lanes}i1", [is_huge], BOOL)
        for _ in code.range(has_huge.to(INT)):
            result[0] = self.where(is_huge, code.intrinsic(name, x), result[0])
        return result[0]

    def below(self, x: SymbolicNumber) -> SymbolicNumber:
        """Returns the next float toward minus infinity."""
        bits = self.where(x == 0, -0.0, x).cast("bitcast", "i32" if x.dtype == FLOAT else INT)
        stepped = self.where(x > 0, bits - 1, bits + 1).cast("bitcast", x.dtype)
        return self.where(x > -float("inf"), stepped, x)

    def divide(self, a: SymbolicNumber, b: SymbolicNumber) -> SymbolicNumber:
        return a / b

    def fmod(self, a: SymbolicNumber, b: Operand) -> SymbolicNumber:
        return a % b

    def power(self, a: SymbolicNumber, b: SymbolicNumber) -> SymbolicNumber:
        return self._code.intrinsic("pow", a, b)

    def maximum(self, a: Operand, b: Operand) -> SymbolicNumber:
        a, b = self._code.alike(a, b)
        return self._keeping_nan(self.where(b > a, b, a), b)

    def minimum(self, a: Operand, b: Operand) -> SymbolicNumber:
        a, b = self._code.alike(a, b)
        return self._keeping_nan(self.where(b < a, b, a), b)

    def _keeping_nan(self, chosen: SymbolicNumber, b: SymbolicNumber) -> SymbolicNumber:
        return self.where(b != b, b, chosen) if b.is_real else chosen

    def if_any(self, flag: SymbolicNumber) -> Iterator[SymbolicNumber]:
        return self._code.if_any(flag)

    # Memory. All but a total is declared before `allocate` or `blocks`.

    total = staticmethod(Buffer.of_one)

    def buffer(self, dtype: str, count: Operand, varies: bool) -> Buffer:
        """Declares scratch memory for `count` elements, for each sample if it `varies`."""
        address = SymbolicNumber(self._code, self._code.fresh("%buffer"), "ptr", False)
        buffer = Buffer(address, dtype, count, varies)
        self._offsets.append((buffer, self._scratch_bytes))
        (elements,) = self._code.alike(count)
        self._scratch_bytes += (elements + 1) * (
            BYTES[dtype] * (self._lanes if varies else 1)
        ) + 63 & -64
        return buffer

    def shared(self, tensor: Pointer, dtype: str, count: Operand) -> Buffer:
        """Declares a tensor with no batch axis, which is read where it lies."""
        self._fits &= tensor.size == count * BYTES[dtype]
        return Buffer(tensor.address, dtype, count, False)

    def input(self, tensor: Pointer | None, dtype: str, count: Operand) -> Buffer | None:
        """Declares an operand, which is copied into a buffer at the start of each block."""
        return tensor and self._copied("in", tensor, dtype, count)

    def output(self, tensor: Pointer | None, dtype: str, count: Operand) -> Buffer | None:
        """Declares a result, which is copied out of its buffer at the end of each block."""
        return tensor and self._copied("out", tensor, dtype, count)

    def updated(self, tensor: Pointer, dtype: str, count: Operand) -> Buffer:
        """Declares a tensor that is both an input and an output."""
        self._copies.append(("out", tensor, buffer := self._copied("in", tensor, dtype, count)))
        return buffer

    def _copied(self, direction: str, tensor: Pointer, dtype: str, count: Operand) -> Buffer:
        self._fits &= tensor.size == self._batch * count * BYTES[dtype]
        self._copies.append((direction, tensor, self.buffer(dtype, count, True)))
        return self._copies[-1][2]

    def tensor_rows(self, tensor: Pointer | None, dtype: str, count: Operand) -> RowBuffer | None:
        """Declares an operand or a result that a loop along rows uses in place, with no copy."""
        if not tensor:
            return None
        self._fits &= tensor.size == self._batch * count * BYTES[dtype]
        self._in_place.append((tensor, rows := RowBuffer(tensor.address, dtype, count)))
        return rows

    def buffer_rows(self, dtype: str, count: Operand) -> RowBuffer:
        return RowBuffer(self.buffer(dtype, count, True).address, dtype, count)

    def allocate(self) -> SymbolicNumber:
        """Checks the tensors' sizes, and gives the buffers their memory."""
        code = self._code
        self._stop_unless(self._fits, MISMATCH)
        memory = self._memory = code.call("@malloc", [self._scratch_bytes + 64], "ptr")
        address = memory.cast("ptrtoint", INT)
        self._stop_unless(address != 0, NO_MEMORY)
        aligned = shifted(memory, "i8", -address & 63)
        for buffer, offset in self._offsets:
            code.lines.append(f"{buffer.address.name} = getelementptr i8, {aligned}, {offset}")
        return memory

    def blocks(self) -> Iterator[None]:
        """Writes a loop over this thread's blocks of samples, around the caller's `for`."""
        code, memory = self._code, self._memory or self.allocate()
        share = self.fields[SHARE]
        for _ in code.range(self._batch):
            start = code.let(f"atomicrmw add {self.fields.address}, {share} monotonic", INT)
            code.lines += [f"br {start < self._batch}, label %work, label %done", "work:"]
            samples = self.minimum(share, self._batch - start)
            for block in code.range((samples + self._lanes - 1) // self._lanes):
                first = self._first = start + block * self._lanes
                for tensor, rows in self._in_place:
                    skipped = first * rows.count * BYTES[rows.dtype]
                    rows.address = shifted(tensor.address, "i8", skipped)
                self._copy("in", first)
                yield
                self._copy("out", first)
        code.lines += ["br label %done", "done:"]
        code.call("@free", [memory], "void")

    def rows(self) -> Iterator[Row]:
        """Writes a loop over the samples of the block."""
        samples = self.minimum(self._batch - self._first, self._lanes)
        for sample in self.range(samples):
            yield Row(sample, samples)

    def _copy(self, direction: str, first: SymbolicNumber) -> None:
        for own, tensor, buffer in self._copies:
            if own == direction:
                (count,), width = self._code.alike(buffer.count), BYTES[buffer.dtype]
                start = shifted(tensor.address, "i8", first * count * width)
                arguments = [start, buffer.address, count, self._batch - first]
                sides = [1, self._lanes]  # of the squares that short and long samples are moved in
                if count.is_constant:
                    fitting = (n for n in (self._lanes, LANES) if n <= int(count.name))
                    sides = [next(fitting, 1)] * 2
                names = [f"dl2c.{direction}.{width}.{self._lanes}.{side}" for side in sides]
                self.helpers.update(names)
                short, long = (
                    SymbolicNumber(self._code, f"@{name}", "ptr", False) for name in names
                )
                function = self.where(count < self._lanes, short, long)
                self._code.lines.append(
                    f"call void {function.name}({', '.join(map(str, arguments))})"
                )
                self._code.declarations |= {
                    f"declare void @{name}(ptr, ptr, i64, i64)": None for name in names
                }

    def _stop_unless(self, condition: SymbolicNumber, status: int) -> None:
        code, name = self._code, self._code.fresh("check")
        code.lines += [f"br {condition}, label %{name}, label %{name}.failed", f"{name}.failed:"]
        store(code.constant(status, INT), shifted(self.fields.address, INT, STATUS))
        code.lines += ["ret void", f"{name}:"]
