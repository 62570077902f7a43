"""CPU kernels among threads and across a fork. A fault would kill the process, so it is its own."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, sys, threading, time, warnings
from concurrent.futures import ThreadPoolExecutor
import torch, dl2c
from dl2c_runtime.stages import loops, threads

warnings.simplefilter("error", RuntimeWarning)
torch.set_num_threads(2)
sys.setswitchinterval(1e-5)
rules = [dl2c.compile(f"input x: real[T] constraint c: sum(x) <= {n}").c for n in range(4)]
x, together = torch.randint(2, [4000, 20]).float(), threading.Barrier(6)

def check(n):
    assert torch.equal(rules[n](x=x).loss, (x.sum(1) - n).relu())
    assert rules[n].plan.stages[0].tier.name == "simd"

def first_call(n):
    together.wait()
    check(n % 3)

with ThreadPoolExecutor(6) as pool:
    list(pool.map(first_call, range(6)))

def hold_a_build():
    with threads.BUILDING:
        time.sleep(0.3)

check(0)
threading.Thread(target=hold_a_build).start()
child = multiprocessing.get_context("fork").Process(target=lambda: (check(0), check(3)))
child.start()
child.join(30)
child.kill()
assert child.exitcode == 0, child.exitcode
check(3)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_first_calls_from_many_threads_and_calls_after_a_fork():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
