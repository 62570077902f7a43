"""Times dl2c beside its peers, on the GPU if there is one."""

import argparse
import importlib
from pathlib import Path

import torch

from benchmarks import plot
from benchmarks.timing import ON_GPU, RATIOS

NAMES = [
    "losses",
    "clauses",
    "overlap",
    "sweep",
    "adversary",
    "certified",
    "audits",
    "logics",
    "memory",
    "compiling",
    "weighting",
    "projection",
    "physics",
    "features",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)}")
    parser.add_argument("--plot", type=Path, help="a PNG file for the ratios")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {name}")
    device = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(hardware := f"torch {torch.__version__} on {device}")
    for name in arguments.names or NAMES:
        torch.manual_seed(0)
        importlib.import_module(f"benchmarks.{name}").main()
    if arguments.plot:
        plot.draw(RATIOS, hardware, arguments.plot)
