"""The op table: one record for each op, in files by family."""

from dl2c.ir.ops.elementwise import *  # noqa: F403
from dl2c.ir.ops.formula import *  # noqa: F403
from dl2c.ir.ops.labels import *  # noqa: F403
from dl2c.ir.ops.leaves import *  # noqa: F403
from dl2c.ir.ops.movement import *  # noqa: F403
from dl2c.ir.ops.ordering import *  # noqa: F403
from dl2c.ir.ops.reduction import *  # noqa: F403
from dl2c.ir.ops.resampling import *  # noqa: F403
from dl2c.ir.ops.rounding import *  # noqa: F403
from dl2c.ir.ops.selection import *  # noqa: F403
