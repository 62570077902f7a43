"""Picks the worst samples of a batch, and at the end searches them for worse witnesses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dl2c.auditing.counterexample import Counterexample
from dl2c.auditing.samples import each_tensor, form, sample_at, stacked
from dl2c_runtime import Result


def counterexamples(
    result: Result,
    inputs: Mapping[str, Any],
    indices: Sequence[int],
    most: int,
    origins: Sequence[str] = (),
) -> list[Counterexample]:
    """Returns up to `most` of the batch's violating samples, with the highest loss first."""

    def copied(value: Any, row: int) -> Any:  # so that it does not keep its batch alive
        return each_tensor(lambda x: x.to("cpu", copy=True), sample_at(value, row, len(indices)))

    violated = (~result.satisfied).nonzero()[:, 0]
    rows = violated[result.loss[violated].argsort(descending=True, stable=True)[:most]]
    return [
        Counterexample(
            indices[row],
            float(result.loss[row]),
            copied(inputs, row),
            copied(result.witness, row),
            origins[row] if origins else None,
        )
        for row in rows.tolist()
    ]


def searched_on(
    found: Sequence[Counterexample], search: Callable[[dict[str, Any]], Result], batch_size: int
) -> list[Counterexample]:
    """Returns the same samples, each with the worse of its witness and that of a second search."""
    worst, groups = {own.index: own for own in found}, dict[Any, list[Counterexample]]()
    for own in found:
        if shapes := form(own.inputs):
            groups.setdefault(shapes, []).append(own)
    for group in groups.values():
        for start in range(0, len(group), batch_size):
            part = group[start : start + batch_size]
            inputs, indices = stacked([own.inputs for own in part]), [own.index for own in part]
            for new in counterexamples(search(inputs), inputs, indices, len(part)):
                if new.rank < worst[new.index].rank:
                    worst[new.index] = replace(new, origin=worst[new.index].origin)
    return sorted(worst.values(), key=lambda own: own.rank)
