"""Branches and loops. Their inputs arrive as the scope holds them, so constants stay constants."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

MAX_ITERATIONS = 100_000


class Subgraph(Protocol):
    """A branch, or the body of a loop. It is a `Program`."""

    @property
    def inputs(self) -> tuple[str, ...]: ...

    @property
    def outputs(self) -> tuple[str, ...]: ...

    @property
    def steps(self) -> Sequence[Any]: ...


class Evaluator(Protocol):
    """What these operators ask of the `Scope` that runs them."""

    def call(self, body: Subgraph, inputs: Sequence[Any], is_mapped: bool = False) -> list[Any]: ...

    def tensor(self, value: Any) -> Any: ...

    def numbers(self, value: Any) -> Any: ...

    def constant(self, number: int) -> Any: ...


class DataDecides(Exception):
    """A sample's elements decide a shape or a branch, so `vmap` cannot run this graph."""


def _number(scope: Evaluator, value: Any) -> Any:
    return np.asarray(scope.numbers(value)).item()


def _if(
    condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, scope: Evaluator
) -> list[Any]:
    return scope.call(then_branch if _number(scope, condition) else else_branch, [])


def _loop(*inputs: Tensor, body: Subgraph, scope: Evaluator) -> list[Any]:
    limit, condition, *state = [*inputs, None][: max(2, len(inputs))]
    count = np.inf if limit is None else _number(scope, limit)
    going = scope.constant(True) if condition is None else condition
    rows: list[list[Any]] = []
    while len(rows) < count and _number(scope, going):
        if len(rows) == MAX_ITERATIONS:
            raise NotImplementedError(f"more than {MAX_ITERATIONS:,} iterations")
        going, *results = scope.call(body, [scope.constant(len(rows)), going, *state])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *_stacked(scope, rows, len(body.outputs) - 1 - len(state))]


def _stacked(scope: Evaluator, rows: Sequence[Sequence[Any]], count: int) -> list[Tensor]:
    if count and not rows:
        raise NotImplementedError("no iterations to collect results from")
    return [torch.stack([scope.tensor(row[i]) for row in rows]) for i in range(count)]


def _scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
    scope: Evaluator,
) -> list[Any]:
    if opset < 9:
        raise NotImplementedError("the batch axis of opset 8")
    state: list[Any] = list(inputs[:-num_scan_inputs])
    kept = len(state)
    series = [scope.tensor(x) for x in inputs[kept:]]
    for i, axis in enumerate(scan_input_axes):
        series[i] = series[i].movedim(axis, 0)
    for i in np.flatnonzero(scan_input_directions).tolist():
        series[i] = series[i].flip(0)

    def independent(*items: Tensor) -> list[Tensor]:
        return [scope.tensor(x) for x in scope.call(body, [*state, *items], True)[kept:]]

    results = None
    copies = {(step.inputs, step.outputs) for step in body.steps if step.operator == "Identity"}
    if all(((body.inputs[i],), (body.outputs[i],)) in copies for i in range(kept)):
        # The state never changes. This is how skl2onnx measures the distance to each known row.
        with suppress(DataDecides):
            results = torch.vmap(independent)(*series)
    if results is None:
        rows = []
        for items in zip(*series, strict=True):
            row = scope.call(body, [*state, *items])
            state = row[:kept]
            rows.append(row[kept:])
        results = _stacked(scope, rows, len(body.outputs) - kept)
    for i in np.flatnonzero(scan_output_directions).tolist():
        results[i] = results[i].flip(0)
    for i, axis in enumerate(scan_output_axes):
        results[i] = results[i].movedim(0, axis)
    return [*state, *results]


OPERATORS: dict[str, Callable[..., Any]] = {"If": _if, "Loop": _loop, "Scan": _scan}
