"""The runtime of the modules that dl2c generates. It never imports the compiler.

Users meet `Constraint`, `Result`, `Violations`, `AutoWeight`, `Augmentation`, `Attachment`,
`Query`, `Answer` and the two warnings. The other names are records that generated modules fill
in, and they change with `FORMAT`.
"""

from dl2c_runtime import typed as typed
from dl2c_runtime.augmentation import Attachment, Augmentation, Edit
from dl2c_runtime.constraint import Constraint, EmptyDomainWarning
from dl2c_runtime.fast_path import FallbackWarning
from dl2c_runtime.models.calls import Call, Output, Weight
from dl2c_runtime.models.pullbacks import Pullback, TapedCall
from dl2c_runtime.plan import Count, Measure, Plan
from dl2c_runtime.query import Answer, LateQuery, Query
from dl2c_runtime.records import Field, Record
from dl2c_runtime.result import Result
from dl2c_runtime.searching.search import Search
from dl2c_runtime.searching.variable import Variable, Within
from dl2c_runtime.signature import Input, Model, Param, Signature
from dl2c_runtime.stages.kernel import Kernel
from dl2c_runtime.stages.loops import Loops
from dl2c_runtime.stages.stage import Stage
from dl2c_runtime.violations import Violations
from dl2c_runtime.weighting import AutoWeight

FORMAT = 3

__all__ = [
    "FORMAT",
    "Answer",
    "Attachment",
    "Augmentation",
    "AutoWeight",
    "Call",
    "Constraint",
    "Count",
    "Edit",
    "EmptyDomainWarning",
    "FallbackWarning",
    "Field",
    "Input",
    "Kernel",
    "LateQuery",
    "Loops",
    "Measure",
    "Model",
    "Output",
    "Param",
    "Plan",
    "Pullback",
    "Query",
    "Record",
    "Result",
    "Search",
    "Signature",
    "Stage",
    "TapedCall",
    "Variable",
    "Violations",
    "Weight",
    "Within",
]
