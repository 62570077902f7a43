"""Product logics: and is ab, or is a + b - ab, and the loss is -log(truth)."""

from dataclasses import replace

from dl2c.ir import ops
from dl2c.logics import t_norms
from dl2c.logics.record import Logic, fold, sum_over


def product() -> Logic:
    """Returns product logic, in which a -> b is min(1, b / a)."""
    return t_norms.t_norm(
        conjunction=fold(ops.add),
        disjunction=t_norms.probabilistic_sum,
        forall=sum_over,
        exists=t_norms.probabilistic_sum_over,
        implies=t_norms.quotient,
        loss=t_norms.capped,
    )


def s_product() -> Logic:
    """Returns product logic in which a -> b is 1 - a + ab."""
    return replace(product(), implies=None)
