"""Turns a loop kernel into machine code, and runs it on torch's threads."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import torch

from dl2c_runtime.stages import element_math
from dl2c_runtime.stages.simd import memory
from dl2c_runtime.stages.simd.language import FIELDS, MISMATCH, STATUS, Language, Pointer
from dl2c_runtime.stages.simd.symbolic_numbers import (
    DOUBLE,
    FLOAT,
    INT,
    LANES,
    Code,
    SymbolicNumber,
)
from dl2c_runtime.stages.threads import BUILDING, team

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_SHARES = 4  # for each thread, so that a slow one holds up little


class MachineCode:
    """A loop kernel, built into machine code.

    `kernel` takes `tl` and `tm`, an argument for each role, and the type of its reals. A role is
    `Pointer`, `int`, or the constant that the parameter gets.
    """

    def __init__(
        self,
        kernel: Callable[..., None],
        dtype: torch.dtype,
        roles: Sequence[Any],
        lanes: int = LANES,
    ) -> None:
        code, self._lanes = Code(lanes), lanes
        launch = SymbolicNumber(code, "%launch", "ptr", False)
        language, places = Language(code, launch), iter(range(FIELDS, FIELDS + 2 * len(roles)))

        def argument(role: Any) -> Any:
            if role is not Pointer and role is not int:
                return role
            first = language.fields[next(places)]
            if role is int:
                return first
            return Pointer(first.cast("inttoptr", "ptr"), language.fields[next(places)])

        own = ("maximum", "minimum", "divide", "fmod", "sqrt", "power", "expm1", "log1m_exp")
        primitives = {name: getattr(language, name) for name in own}
        functions = element_math.bound({"tl": language, "INF": float("inf"), **primitives})
        vars(language).update(functions)  # a generated kernel finds all that it calls in one place
        real = DOUBLE if dtype is torch.float64 else FLOAT
        kernel(language, SimpleNamespace(**functions), *map(argument, roles), real)
        with BUILDING:
            for name in language.helpers:
                _helper(name)
            self._engine, self._address = _compiled(code, [launch])
        self._entry = _Entry(self._address)

    def __call__(self, batch: int, threads: int, arguments: list[int]) -> None:
        start = team() if threads > 1 else None
        share = self._lanes * -(-batch // (self._lanes * _SHARES * threads)) if start else batch
        launch = array("q", [0, 0, batch, share, *arguments])
        if start:
            start(self._address, launch.buffer_info()[0], 0, 0)
        else:
            self._entry(launch.buffer_info()[0])
        if launch[STATUS] == MISMATCH:
            raise ValueError("a tensor has another shape or dtype than the rule declares")
        if launch[STATUS]:
            raise MemoryError("there is no memory for the values of one sample")


@cache
def widest(dtype: torch.dtype) -> int:
    """Returns the number of samples that fill a vector of this processor, and at least `LANES`."""
    has_512_bits = llvm.get_host_cpu_features().get("avx512bw")
    return 2 * LANES if has_512_bits and dtype is torch.float32 else LANES


@cache
def _helper(name: str) -> Any:
    """Builds the copying function of that name, and returns the engine that keeps it alive."""
    direction, *numbers = name.split(".")[1:]
    width, lanes, side = map(int, numbers)
    code, copy = Code(side), memory.copy_squares if side > 1 else memory.copy_elements
    types = {"%tensor": "ptr", "%buffer": "ptr", "%count": INT, "%samples": INT}
    parameters = [SymbolicNumber(code, name, dtype, False) for name, dtype in types.items()]
    copy(direction == "in", memory.MOVED[width], lanes, *parameters)
    engine, address = _compiled(code, parameters)
    llvm.add_symbol(name, address)
    return engine


def _compiled(code: Code, parameters: Sequence[SymbolicNumber]) -> tuple[Any, int]:
    """Returns the engine that keeps the function alive, and the function's address."""
    head = f"define void @run({', '.join(map(str, parameters))}) nounwind {{"
    text = "\n".join([*code.declarations, head, *code.lines, "ret void", "}"])
    module, machine = llvm.parse_assembly(text), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The loops are already fused and vectorised, so the full pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, engine.get_function_address("run")


def _machine() -> Any:
    """Returns a new target machine. Each engine needs its own, since it takes ownership."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
