"""Chooses what runs a call of a stage: its torch code, its CPU kernel or its Triton kernel.

Under `auto`, a slow build waits until torch code has done about as much work as the build costs.
Work is counted and never timed, so a seeded run changes over at the same call on every machine. A
quick build is made at once, so that a resumed run also repeats one that was never stopped.
"""

import warnings
from typing import NamedTuple, Protocol

import torch

from dl2c_runtime import torch_internals
from dl2c_runtime.env import CPU
from dl2c_runtime.fast_path import FallbackWarning
from dl2c_runtime.stages.kernel import Kernel, check_triton_runs, has_triton
from dl2c_runtime.stages.loops import Loops, has_llvm
from dl2c_runtime.stages.run_facts import RunFacts


class Tier(NamedTuple):
    """What runs a stage, and why."""

    name: str  # the backend that would always choose it: torch, compile, simd or triton
    reason: str

    @property
    def is_kernel(self) -> bool:
        return self.name in ("simd", "triton")


# Work is counted in small calls. A call's time and a build's both grow with the length of the
# rule, so one price serves every rule.
LOOPS_PRICE, TRITON_PRICE = 500, 2000
_CPU_CALL, _DEVICE_CALL = 2**14, 2**21  # elements that take as long again as a small call
QUICK_BUILD = 33_000  # bytes of a CPU kernel's bytecode that build in about half a second
# A block of samples keeps its values in memory, and only whole blocks are shared among threads.
_SMALL_SAMPLE, _LARGEST_SAMPLE = 2**12, 2**25

NOT_RUN = Tier("torch", "the stage has not run yet")
UNPAID = Tier("torch", "torch code has not yet done as much work as the kernel's build costs")
NOT_PLAIN = Tier("torch", "a tensor is empty, is not plain memory, or is on another device")
NOT_IN_KERNEL = Tier("torch", "no kernel gives the gradient that was asked for")
TOO_LONG = Tier("torch", "the rule has too many parts that differ in form to be one kernel")
UNCHECKED = Tier("torch", "a kernel's first launch cannot be checked during a graph's capture")
_ASKED = {name: Tier(name, "the backend asks for it") for name in ("torch", "compile", "triton")}
_SIMD, _TRITON = (Tier(name, "the kernel suits this call") for name in ("simd", "triton"))
_NO_KERNEL = Tier("torch", "no kernel runs on this device")
_WATCHED = Tier("torch", "a transform or a tracer cannot see into a kernel")
_MIXED = Tier("torch", "the operands mix float64 with another precision")
_TOO_LARGE = Tier("torch", "a sample is too large for the kernel")
_TOO_FEW = Tier("torch", "these few large samples would leave most of the device idle")
_DETERMINISTIC = Tier("torch", "a deterministic run never changes over to a kernel")

Choice = tuple[Kernel | Loops | None, Tier]


class Candidates(Protocol):
    """The kernels of a stage, and what the choice among them remembers between calls."""

    name: str
    kernel: Kernel | None
    loops: Loops | None
    no_kernel: Tier
    owes_warning: bool
    work: float


def choose(stage: Candidates, run: RunFacts, is_observed: bool, is_mixed: bool) -> Choice:
    """Returns the kernel that runs this call, or None for torch code, and the reason.

    `is_mixed` says that the operands mix float64 with another precision.
    """
    backend, device = run.backend, run.device
    if backend == "triton":
        check_triton_runs(device)
    elif backend in _ASKED:
        return None, _ASKED[backend]
    if is_observed:
        return None, _WATCHED
    if is_mixed:
        return None, _MIXED
    choice: Choice = None, _NO_KERNEL
    if backend != "triton" and device == CPU:
        choice = _on_cpu(stage, run)
    elif backend == "triton" or (backend == "auto" and device.type == "cuda"):
        choice = _in_triton(stage, run)
    if kernel := choice[0]:
        if kernel.path.failure and backend == "auto":
            return None, Tier("torch", kernel.path.failure)
        if not (run.batch and run.operands and torch_internals.are_plain(run.operands, device)):
            return None, NOT_PLAIN
    return choice


def _on_cpu(stage: Candidates, run: RunFacts) -> Choice:
    loops, is_auto = stage.loops, run.backend == "auto"
    if not loops:
        return _without_kernel(stage)
    if run.footprint > _SMALL_SAMPLE:
        if loops.elements(run) > _LARGEST_SAMPLE:
            return None, _TOO_LARGE
        if is_auto and run.batch < max(4, 2 * torch.get_num_threads()):
            return None, _TOO_FEW
    if is_auto and not has_llvm():
        return None, Tier("torch", "llvmlite is not installed")
    if (
        is_auto
        and loops.length > QUICK_BUILD
        and (wait := _wait(stage, run, LOOPS_PRICE, _CPU_CALL))
    ):
        return None, wait
    return loops, _SIMD


def _in_triton(stage: Candidates, run: RunFacts) -> Choice:
    kernel, is_auto = stage.kernel, run.backend == "auto"
    if not kernel:
        return _without_kernel(stage)
    layout = kernel.layout(run)
    if not layout.fits:
        return None, _TOO_LARGE
    if is_auto and not layout.wins:
        return None, _TOO_FEW
    if is_auto and not has_triton():
        return None, Tier("torch", "Triton is not installed")
    if is_auto and (wait := _wait(stage, run, TRITON_PRICE, _DEVICE_CALL)):
        return None, wait
    return kernel, _TRITON


def _without_kernel(stage: Candidates) -> Choice:
    if stage.owes_warning:
        stage.owes_warning = False
        hint = "Parts that differ only in indices and numbers count once."
        message = f"{stage.name} runs as torch code, since {TOO_LONG.reason}. {hint}"
        warnings.warn(message, FallbackWarning, 2)
    return None, stage.no_kernel


def _wait(stage: Candidates, run: RunFacts, price: float, elements: int) -> Tier | None:
    """Counts this call's work. Returns why the build must still wait, or None if it need not."""
    if torch.are_deterministic_algorithms_enabled():
        return _DETERMINISTIC  # changing over to a kernel would change the rounding
    if stage.work >= price:
        return None
    stage.work += 1 + run.batch * run.footprint / elements
    return UNPAID
