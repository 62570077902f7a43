"""Times the overlap rule of `srl.dl2`, which is the slowest example, beside another checkout.

    python benchmarks/overlap.py [CHECKOUT]

It imports no other benchmark, so that it can run itself on the other checkout's dl2c.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import dl2c

ROOT = Path(dl2c.__file__).parent.parent


def case() -> tuple[Any, dict[str, torch.Tensor]]:
    """Returns the rule, and bindings for 32 sentences of 100 tokens, 8 verbs and 60 roles."""
    given = {"SRL": (torch.randn(32, 8, 100, 121) * 3).requires_grad_()}
    given |= {"verb": torch.ones(32, 8).bool(), "token": torch.ones(32, 100).bool()}
    given |= {"B": torch.arange(1, 121, 2), "I": torch.arange(2, 121, 2)}
    return dl2c.load(ROOT / "examples/srl.dl2").overlap, given


def timed() -> float:
    torch.manual_seed(0)
    (rule, given), times = case(), []
    for _ in range(5):
        start = time.perf_counter()
        rule(**given).loss.sum().backward()
        times.append(time.perf_counter() - start)
    median = statistics.median(times[2:])
    print(
        f"{ROOT}: the first calls take {times[0]:.1f} s and {times[1]:.1f} s, then {median:.3f} s"
    )
    return median


def main(checkout: str | None = None) -> None:
    own = timed()
    if checkout:
        path = os.pathsep.join([checkout, str(Path(checkout, "runtime"))])
        command, environment = [sys.executable, "-P", __file__], os.environ | {"PYTHONPATH": path}
        report = subprocess.check_output(command, env=environment, text=True)
        print(f"{report}{float(report.split()[-2]) / own:.1f}x as fast as that checkout")


if __name__ == "__main__":
    main(*sys.argv[1:])
