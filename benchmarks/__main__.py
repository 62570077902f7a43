"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all of them."""

import importlib
import sys

import torch

from benchmarks.timing import DEVICE

NAMES = ["losses", "logics", "adversary", "compiling"]

if __name__ == "__main__":
    hardware = (
        torch.cuda.get_device_name()
        if DEVICE.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"torch {torch.__version__} on {hardware}")
    for name in sys.argv[1:] or NAMES:
        if name not in NAMES:
            sys.exit(f"there is no benchmark {name}; there are {', '.join(NAMES)}")
        torch.manual_seed(0)
        importlib.import_module(f"benchmarks.{name}").main()
