"""Builds the kernel of `whole_climb.py` from a network's loops, a margin's loops and the step."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from dl2c_runtime.network.dense import Layer
from dl2c_runtime.searching.problem import FIXED
from dl2c_runtime.stages.simd.machine import MachineCode, Pointer, widest
from dl2c_runtime.stages.simd.memory import Buffer
from dl2c_runtime.strategies import steering
from dl2c_runtime.strategies.dense_loops import DenseLoops
from dl2c_runtime.strategies.step_loops import LoopStep, any_lane


class MarginKernel(NamedTuple):
    """The generated loop kernel of a margin. A role names a value that the climb computes."""

    source: CodeType
    roles: tuple[str | None, ...]  # of its operands and tables: point, outputs, softness or None
    sloped: tuple[str | None, ...]  # those of the operands for which it can give a gradient
    sizes: int


class Blueprint(NamedTuple):
    """All that decides the machine code of a whole ascent, so that it can key a cache."""

    margin: MarginKernel
    layers: tuple[Layer, ...]
    narrowed: tuple[int, ...]  # the vectors that a product in bfloat16 gives
    size: int  # of the variable
    norm: int  # of the ball, or 0 for a box

    def built(self) -> MachineCode:
        return _program(self)


@lru_cache(64)
def _program(plan: Blueprint) -> MachineCode:
    weights = sum(layer.kind == "weight" for layer in plan.layers) + 2 * len(plan.narrowed)
    roles: list[Any] = [*[Pointer] * 12, *[Pointer if plan.norm else None] * 2]
    roles += [
        *[Pointer] * (weights + plan.margin.roles.count(None)),
        *[int] * (1 + plan.margin.sizes),
    ]
    return MachineCode(partial(_kernel, plan), torch.float32, roles, widest(torch.float32))


def _kernel(plan: Blueprint, tl: Any, tm: Any, *arguments: Any) -> None:
    """Writes the whole ascent. Its tensors come in the order of `WholeClimb.__call__`."""
    given, real, count = iter(arguments), arguments[-1], plan.size
    sizes = count, 1, 1, count, plan.layers[-1].size, count
    best, score, votes, moved, outputs, gradient = (tl.output(next(given), real, n) for n in sizes)
    point, noise, lower, upper = (tl.input(x, real, count) for x in islice(given, 4))
    state = steering.State(*(tl.buffer(real, 1, True) for _ in steering.State._fields))
    numbers, margin = tl.shared(next(given), real, len(state) + 1), tl.buffer(real, 1, True)
    step = LoopStep(tl, tm, plan.norm, count, real, *islice(given, 3))
    network = DenseLoops(tl, tm, plan.layers, plan.narrowed, point, given)
    values = {"point": point, "outputs": network.result, "softness": state.softness}
    slopes = {"point": tl.buffer(real, count, True), "outputs": network.seed}
    operands = [values[role] if role else next(given) for role in plan.margin.roles]
    steps = next(given)

    def copy(target: Buffer, source: Buffer) -> None:
        for i in tl.range(target.count):
            target[i] = source[i]

    def when(flag: Any) -> Iterator[Any]:
        return tl.range(flag.to(tl.int64))

    def vote() -> Any:
        total = tl.total(tl.constant(0, real), True)
        for i in tl.range(count):
            total[0] = total[0] + tl.abs(network.gradient[i]) * (lower[i] < upper[i]).to(real)
        return (tl.abs(margin[0]) < FIXED).to(real) * (1 - 2 * (total[0] > 0).to(real))

    def evaluations() -> Iterator[None]:
        """Writes the code around each evaluation. The margin's own loops go at the `yield`."""
        for _ in tl.blocks():
            copy(best, point)
            for place, buffer in enumerate(state):
                buffer[0] = numbers[place]
            for index in tl.range(steps + 1):
                for _ in when(any_lane((state.score[0] > numbers[len(state)]) == 0)):
                    network.forward(index == 0)
                    yield
                    for _ in when(index < steps):
                        network.backward()
                        if "point" in plan.margin.sloped:
                            network.add_slope(0, slopes["point"].__getitem__)
                        for _ in when(index == 0):
                            votes[0] = vote()
                        rows = moved, point, network.gradient, lower, upper, best, noise
                        step(rows, margin[0], state, tl.constant(1, tl.int64))
                        copy(point, moved)
                    for _ in when(index == steps):
                        for i in tl.range(count):
                            best[i] = tl.where(margin[0] >= state.score[0], point[i], best[i])
                        state.score[0] = tm.maximum(margin[0], state.score[0])
            for pair in (
                (score, state.score),
                (outputs, network.result),
                (gradient, network.gradient),
            ):
                copy(*pair)

    gradients = [slopes.get(role or "") for role in plan.margin.sloped]
    margin_sizes = islice(given, plan.margin.sizes)
    flags = (x is not None for x in gradients)
    source, within = FunctionType(plan.margin.source, {}), _Within(tl, evaluations)
    source(within, *operands, margin, *gradients, *margin_sizes, *flags, real)


class _Within:
    """The `tl` of a kernel that runs inside another one, and finds some tensors in its buffers."""

    def __init__(self, tl: Any, blocks: Callable[[], Iterator[None]]) -> None:
        self._tl, self.blocks = tl, blocks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tl, name)

    def input(self, tensor: Any, *form: Any) -> Any:
        return tensor if isinstance(tensor, Buffer) else self._tl.input(tensor, *form)

    def output(self, buffer: Buffer | None, *_: Any) -> Buffer | None:
        return buffer
