"""Proofs, by bounds and by branch and bound. docs/proofs.md has the method and its assumptions.

These files define the terms that the package uses: `claims.py` a *claim*, `gates.py` a *gap*,
`frontier.py` a *branch*, `narrowing.py` *narrowing*, `tuning.py` a *knob* and a *pull*,
`bounding/quantities.py` a *quantity*, a *lane* and a *row*, `bounding/exact_values.py` a *level*,
and `dl2c/nominal_work.py` *work*.
"""

from collections.abc import Callable, Mapping
from typing import Any

from dl2c.diagnostics import Source
from dl2c.proving.claims import claims_of
from dl2c.proving.prover import Proof, Prover
from dl2c_runtime import Constraint

__all__ = ["Proof", "bound", "build"]


def build(source: Source, name: str, options: Mapping[str, Any]) -> Prover:
    """Returns what `Constraint.prove` and a query call."""
    return Prover(claims_of(source, name, options))


def bound(
    constraint: Constraint,
    bindings: Mapping[str, Any],
    seconds: float | None = None,
    work: float | None = None,
    progress: Callable[[int, int], None] | None = None,
    points: int = 0,
    is_brief: bool = False,
) -> Proof:
    """Works as `prove` does, but searches only from the points that its bounds suggest.

    It stops after `seconds`, or before its counted work would pass `work`. `Proof.work` says how
    much it used. A step that would pass the budget is not begun, so a model that is far too large
    costs only its tracing. The budget grows by the work of evaluating the rule at `points` points,
    which is known only once the models are traced.

    If `is_brief` is set, it ends after one pass of linear bounds, unless few elements are searched.
    """
    prover: Prover = constraint.extension("proving")
    return prover.prove(
        constraint,
        bindings,
        seconds,
        work,
        progress,
        searches=False,
        points=points,
        is_brief=is_brief,
    )
