"""Symbolic numbers whose operators write LLVM instructions."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

LANES = 8  # samples in a block, unless a program asks for another number
FLOAT, DOUBLE, INT, BOOL = "float", "double", "i64", "i1"
_MANGLED = {FLOAT: "f32", DOUBLE: "f64", "i8": "i8", INT: "i64"}

Operand: TypeAlias = "SymbolicNumber | float"


class Code:
    """The instructions of one function."""

    def __init__(self, lanes: int = LANES) -> None:
        self.lanes = lanes
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._count = 0

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def let(self, instruction: str, dtype: str, varies: bool = False) -> "SymbolicNumber":
        """Writes an instruction, and returns its result."""
        name = self.fresh("%v")
        self.lines.append(instruction if dtype == "void" else f"{name} = {instruction}")
        return SymbolicNumber(self, name, dtype, varies)

    def constant(self, number: float, dtype: str) -> "SymbolicNumber":
        if dtype not in (FLOAT, DOUBLE):
            return SymbolicNumber(self, str(int(number)), dtype, False)
        with np.errstate(over="ignore"):
            rounded = float(np.float32(number)) if dtype == FLOAT else float(number)
        return SymbolicNumber(self, "0x" + struct.pack(">d", rounded).hex(), dtype, False)

    def alike(self, *operands: Operand) -> list["SymbolicNumber"]:
        """Returns the operands as symbolic numbers, which all vary if one does.

        A plain number takes the dtype of the first symbolic one.
        """
        values = [x for x in operands if isinstance(x, SymbolicNumber)]
        dtype, varies = values[0].dtype if values else INT, any(x.varies for x in values)
        typed = [x if isinstance(x, SymbolicNumber) else self.constant(x, dtype) for x in operands]
        return [x.spread() for x in typed] if varies else typed

    def intrinsic(self, name: str, *operands: Operand) -> "SymbolicNumber":
        first, *_ = values = self.alike(*operands)
        suffix = self.vector_name(first.dtype) if first.varies else _MANGLED[first.dtype]
        return self.call(f"@llvm.{name}.{suffix}", values, first.dtype, first.varies)

    def vector_name(self, dtype: str) -> str:
        """Returns the name of a vector type, as it ends the name of an intrinsic."""
        return f"v{self.lanes}{_MANGLED[dtype]}"

    def lane_numbers(self) -> "SymbolicNumber":
        numbers = ", ".join(f"{INT} {lane}" for lane in range(self.lanes))
        return SymbolicNumber(self, f"<{numbers}>", INT, True)

    def shuffled(
        self, a: "SymbolicNumber", b: "SymbolicNumber", picks: Iterable[int]
    ) -> "SymbolicNumber":
        """Returns the picked lanes. Those of `b` are numbered after those of `a`."""
        mask = f"<{self.lanes} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.let(f"shufflevector {a}, {b}, {mask}", a.dtype, True)

    def call(
        self, function: str, values: list["SymbolicNumber"], dtype: str, varies: bool = False
    ) -> "SymbolicNumber":
        head = f"{self.type_text(dtype, varies)} {function}"
        self.declarations[f"declare {head}({', '.join(x.type for x in values)})"] = None
        return self.let(f"call {head}({', '.join(map(str, values))})", dtype, varies)

    def range(self, count: Operand) -> Iterator["SymbolicNumber"]:
        """Writes a loop around whatever the caller's `for` writes."""
        (stop,), name = self.alike(count), self.fresh("loop")
        index, following = (
            SymbolicNumber(self, f"%{name}.{x}", INT, False) for x in ("index", "next")
        )
        self.lines += [f"br label %{name}.before", f"{name}.before:"]
        self.lines += [f"br {stop > 0}, label %{name}, label %{name}.end", f"{name}:"]
        self.lines += [f"{index.name} = phi i64 [0, %{name}.before], [%{name}.next, %{name}.again]"]
        # Hidden from LLVM's strength reduction, which would be most of the time to build.
        yield self.let(f'call i64 asm "", "=r,0"({index}) nounwind willreturn memory(none)', INT)
        self.lines += [f"br label %{name}.again", f"{name}.again:"]
        self.lines += [f"{following.name} = add nuw nsw {index}, 1"]
        self.lines += [f"br {following != stop}, label %{name}, label %{name}.end", f"{name}.end:"]

    def if_any(self, flag: "SymbolicNumber") -> Iterator["SymbolicNumber"]:
        """Writes a branch around the caller's `for`, which is taken if any lane has the flag."""
        reduction, name = f"@llvm.vector.reduce.or.v{self.lanes}i1", self.fresh("if")
        taken = self.call(reduction, [flag], BOOL) if flag.varies else flag
        self.lines += [f"br {taken}, label %{name}, label %{name}.end", f"{name}:"]
        yield taken
        self.lines += [f"br label %{name}.end", f"{name}.end:"]

    def where(self, condition: "SymbolicNumber", a: Operand, b: Operand) -> "SymbolicNumber":
        a, b = self.alike(a, b)
        if condition.varies:
            a, b = a.spread(), b.spread()
        return self.let(f"select {condition}, {a}, {b}", a.dtype, a.varies)

    def type_text(self, dtype: str, varies: bool) -> str:
        return f"<{self.lanes} x {dtype}>" if varies else dtype


def _operator(
    of_reals: str, of_integers: str, reflected: bool = False
) -> Callable[["SymbolicNumber", Operand], "SymbolicNumber"]:
    def apply(own: "SymbolicNumber", other: Operand) -> "SymbolicNumber":
        a, b = own.code.alike(*((other, own) if reflected else (own, other)))
        name = of_reals if a.is_real else of_integers
        if name in ("sdiv", "srem"):  # the processor would trap
            b = own.code.where((b == 0) | (b == -1), 1, b)
        name = name.replace("icmp s", "icmp u") if a.dtype == BOOL else name
        return own.code.let(f"{name} {a}, {b.name}", BOOL if "cmp" in name else a.dtype, a.varies)

    return apply


class SymbolicNumber:
    """One number for each sample of a block if it `varies`, and otherwise one for them all."""

    __slots__ = ("code", "dtype", "name", "varies")

    def __init__(self, code: Code, name: str, dtype: str, varies: bool) -> None:
        self.code, self.name, self.dtype, self.varies = code, name, dtype, varies

    @property
    def type(self) -> str:
        return self.code.type_text(self.dtype, self.varies)

    @property
    def is_real(self) -> bool:
        return self.dtype in (FLOAT, DOUBLE)

    @property
    def is_constant(self) -> bool:
        return self.name[0] != "%"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def spread(self) -> "SymbolicNumber":
        """Returns the number as a vector, with the same value in each lane if it does not vary."""
        if self.varies:
            return self
        if self.is_constant:
            return SymbolicNumber(self.code, f"splat ({self})", self.dtype, True)
        vector = self.code.type_text(self.dtype, True)
        first = self.code.let(f"insertelement {vector} poison, {self}, i32 0", self.dtype, True)
        shuffle = (
            f"shufflevector {first}, {vector} poison, <{self.code.lanes} x i32> zeroinitializer"
        )
        return self.code.let(shuffle, self.dtype, True)

    def to(self, dtype: str) -> "SymbolicNumber":
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        if self.dtype == BOOL:
            return self.code.where(self, self.code.constant(1, dtype), 0)
        if dtype == INT:
            return self.code.let(f"freeze {self.cast('fptosi', INT)}", INT, self.varies)
        widening = "fpext" if dtype == DOUBLE else "fptrunc"
        return self.cast(widening if self.is_real else "sitofp", dtype)

    def cast(self, instruction: str, dtype: str) -> "SymbolicNumber":
        text = f"{instruction} {self} to {self.code.type_text(dtype, self.varies)}"
        return self.code.let(text, dtype, self.varies)

    def __neg__(self) -> "SymbolicNumber":
        return self.code.let(f"fneg {self}", self.dtype, self.varies) if self.is_real else 0 - self

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__ = _operator("fdiv", "")
    __floordiv__ = _operator("", "sdiv")
    __mod__ = _operator("frem", "srem")  # with the sign of the dividend, as in Triton
    __and__, __or__ = _operator("", "and"), _operator("", "or")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    __eq__ = _operator("fcmp oeq", "icmp eq")  # type: ignore[assignment]
    __ne__ = _operator("fcmp une", "icmp ne")  # type: ignore[assignment]
