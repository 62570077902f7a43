"""Timing and tables that every benchmark shares."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EXAMPLES = Path(__file__).parent.parent / "examples"
# What `auto` turns into once a job has run long enough.
FUSED = "triton" if DEVICE.type == "cuda" else "compile"
Job = Callable[[], object]


def seconds(job: Job, calls: int = 1) -> float:
    """For one call, with the device's queue empty before and after."""
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    wait()
    return (time.perf_counter() - start) / calls


def race(jobs: Mapping[str, Job], rounds: int = 9) -> dict[str, tuple[float, float]]:
    """Each job's first call and its median. Jobs take turns, so that drift hits them alike."""
    first = {name: seconds(job) for name, job in jobs.items()}
    calls = {name: max(1, int(0.05 / seconds(job, 2))) for name, job in jobs.items()}
    laps = [{name: seconds(job, calls[name]) for name, job in jobs.items()} for _ in range(rounds)]
    return {name: (first[name], statistics.median(lap[name] for lap in laps)) for name in jobs}


def report(title: str, jobs: Mapping[str, Job], rounds: int = 9) -> None:
    """Speed-ups are against the first job."""
    results = race(jobs, rounds)
    base = next(iter(results.values()))[1]
    print(f"\n{title}\n  {'':<34}{'median':>12}{'speed-up':>10}{'first call':>12}")
    for name, (first, median) in results.items():
        print(
            f"  {name:<34}{median * 1e3:>9.3f} ms{base / median:>9.2f}x{first:>10.2f} s", flush=True
        )
