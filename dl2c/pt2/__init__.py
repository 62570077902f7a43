"""Opens a model that `torch.export.save` wrote, and runs no code from it.

`torch.export.load` unpickles parts of an archive, and evaluates its names, sizes and guards as
Python. So this package reads only the graph's JSON and the raw weights, and interprets the graph.
"""

from dl2c.pt2.archive_reader import load

__all__ = ["load"]
