"""Plain truth. In negation normal form, reading unknown as false gives Kleene's "true"."""

from dl2c.ir import ops
from dl2c.logics.record import Logic, fold, guarded, holds

BOOLEAN = Logic(
    compare=holds,
    flag=lambda flag: flag,
    conjunction=fold(ops.both),
    disjunction=fold(ops.either),
    forall=lambda body, guard, axes: ops.every(guarded(body, guard, True), axes=axes),
    exists=lambda body, guard, axes: ops.some(guarded(body, guard, False), axes=axes),
    unknown=False,
)
