"""Timing and tables that every benchmark shares."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.stage import Stage

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
EXAMPLES = Path(__file__).parent.parent / "examples"
Job = Callable[[], object]
# For the plot: by group and label, how many times as fast as its peer dl2c is.
RATIOS: dict[str, dict[str, float]] = {}


def seconds(job: Job, calls: int = 1) -> float:
    """For one call, with the device's queue empty before and after."""
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    wait()
    return (time.perf_counter() - start) / calls


def last_tier(job: Job, stage: Stage) -> str:
    """Repeats the job until `auto` has chosen for good what runs `stage`, and names that.

    On a GPU, it must be the Triton kernel: no figure for torch code may pass as the kernel's.
    """
    job()
    while stage.tier is tiers.UNPAID:
        job()
    assert not ON_GPU or stage.tier.name == "triton", stage.tier
    return stage.tier.name


def race(
    jobs: Mapping[str, Job],
    rounds: int = 9,
    warm: float = 0,
    stages: Mapping[str, Stage] | None = None,
) -> dict[str, tuple[float, float]]:
    """Each job's first call and its median. Jobs take turns, so that drift hits them alike.

    Each runs for `warm` seconds first. `stages` names the jobs that are meant to time a kernel.
    """
    first = {name: seconds(job) for name, job in jobs.items()}
    timed = {name: last_tier(jobs[name], stage) for name, stage in (stages or {}).items()}
    for job in jobs.values():
        spent = 0.0
        while spent < warm:
            spent += min(seconds(job), warm / 20)  # a compile is no warming up
    calls = {name: max(1, int(0.05 / seconds(job))) for name, job in jobs.items()}
    laps = [{name: seconds(job, calls[name]) for name, job in jobs.items()} for _ in range(rounds)]
    assert timed == {name: stage.tier.name for name, stage in (stages or {}).items()}
    return {name: (first[name], statistics.median(lap[name] for lap in laps)) for name in jobs}


def report(
    title: str,
    jobs: Mapping[str, Job],
    rounds: int = 9,
    warm: float = 0,
    stages: Mapping[str, Stage] | None = None,
) -> dict[str, float]:
    """Prints and returns the speed-ups against the first job."""
    results = race(jobs, rounds, warm, stages)
    base_first, base = next(iter(results.values()))
    print(
        f"\n{title}\n  {'':<30}{'median':>13}{'speed-up':>10}{'first call':>12}{'even after':>14}"
    )
    for name, (first, median) in results.items():
        even = (
            f"{max(1, (first - base_first) / (base - median)):,.0f} calls" if median < base else ""
        )
        print(
            f"  {name:<30}{median * 1e3:>10.3f} ms{base / median:>9.2f}x{first:>10.2f} s{even:>14}",
            flush=True,
        )
    for name, stage in (stages or {}).items():
        print(f"  {name} ran as {stage.tier.name}: {stage.tier.reason}")
    return {name: base / median for name, (_, median) in results.items()}


def held_megabytes(field: str = "VmRSS") -> float:
    """On the CPU, this needs Linux and glibc."""
    if ON_GPU:
        return torch.cuda.memory_allocated() / 2**20
    ctypes.CDLL(None).malloc_trim(0)
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def peak_megabytes(job: Job) -> float:
    """Above what was held before."""
    before = held_megabytes()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        job()
        return torch.cuda.max_memory_allocated() / 2**20 - before
    Path("/proc/self/clear_refs").write_text("5")
    job()
    return held_megabytes("VmHWM") - before
