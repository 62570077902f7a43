"""Turns a property in VNN-LIB 1.0 or 2.0 into the same SSA as a spec.

text  --syntax-->  lists  --reader-->  scalar IR  --regions-->  boxes and the rest  --lower-->  SSA
"""

from dl2c.frontend.vnnlib.lower_property import lower_property
from dl2c.frontend.vnnlib.reader import read_property
from dl2c.frontend.vnnlib.results import result_file
from dl2c.frontend.vnnlib.syntax import MAX_CHARACTERS, is_vnnlib

__all__ = ["MAX_CHARACTERS", "is_vnnlib", "lower_property", "read_property", "result_file"]
