"""`dl2c compile`, as a whole process."""

import subprocess
import sys

from benchmarks.timing import EXAMPLES, race


def main() -> None:
    print("\ndl2c compile, whole process")
    for name in ("digits", "supervised"):
        command = [sys.executable, "-m", "dl2c", "compile", str(EXAMPLES / f"{name}.dl2")]
        job = {name: lambda command=command: subprocess.check_output(command)}
        print(f"  {name + '.dl2':<34}{race(job, rounds=5)[name][1]:>10.2f} s")
