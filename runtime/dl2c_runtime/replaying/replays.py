"""Decides when a step is captured, and replays it on the tensors of the search in hand.

A graph reads only weights, whose addresses are in its key, and static tensors, which are loaded
before it runs. Every other value that it depends on is in its key too.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import per_sample, rows
from dl2c_runtime.network.recording import Untraceable
from dl2c_runtime.replaying import tensor_swaps
from dl2c_runtime.replaying.device import GraphDevice, graph_device
from dl2c_runtime.replaying.networks import RecordedModels
from dl2c_runtime.replaying.rehearsal import Rehearsal
from dl2c_runtime.searching.history import History, remember
from dl2c_runtime.searching.problem import MARGIN, Problem
from dl2c_runtime.stages import tiers
from dl2c_runtime.stages.agreement import disagreement
from dl2c_runtime.stages.constants import is_capturing, scalar

# Takes a problem, a state and what stays fixed. Returns the next state, and other results.
Step = Callable[[Problem, Any, Any], tuple[Any, Sequence[Tensor]]]
# In eager steps: what a capture costs, and how long a refusal stands before the next recording.
CAPTURE_PRICE, REFUSAL_PAUSE = 32, 2000
_KEPT_GRAPHS, _KEPT_ACCOUNTS = 64, 256
_FEWEST_LANES, _SIZE_RATIO = 8, 4
_CHECK_PERIOD = 32  # of a query's evaluations
_log = logging.getLogger("dl2c")


@dataclass
class _CaptureAccount:
    """Counts the steps of one shape, so that captures stay a small share of the work."""

    resume_at: int
    steps: int = 0
    capture_at: int = 0
    captures: int = 0


@dataclass
class _Replay:
    launch: Callable[[], None]
    inputs: list[Tensor]  # the state's tensors come first
    outputs: list[Tensor]  # these start with the same tensors, so a replay updates the state


class Replays:
    """Runs the steps of one search as CUDA graphs. No weight or input may change meanwhile."""

    def __init__(self, history: History, backend: str, is_query: bool) -> None:
        self._history, self._is_query = history, is_query
        self._is_required = backend == "triton"
        # Memory is taken in a rule's first call or never, so a run that has started keeps fitting.
        self._is_first = not history.calls and not is_query
        self._models: dict[int, RecordedModels] = {}  # by the number of lanes
        self._loaded: tuple[_Replay | None, list[Tensor]] = None, []
        self._token, self._evaluations = object(), 0

    def padded(self, problem: Problem) -> Problem:
        """Repeats lanes up to one of a few sizes, so that rounds share their graphs."""
        size = _FEWEST_LANES
        while size < problem.lanes:
            size *= _SIZE_RATIO
        size = min(size, problem.state.samples)
        if size <= problem.lanes:
            return problem
        return problem.take(problem.arange(size) % problem.lanes)

    def run(
        self, step: Step, problem: Problem, points: Tensor, state: Any, fixed: Any, times: int = 1
    ) -> tuple[Any, Sequence[Tensor]] | None:
        """Replays `step` that many times, and returns the new state and the step's results.

        It returns None if the caller must take the steps itself. If there is a state, the results
        are those of one more step, so that the caller can check them.
        """
        history, space = self._history, problem.space
        is_plain = problem.state.slopes == "own" and not (problem.estimator or problem.is_smoothed)
        if history.replay.failure or not is_plain or space.is_chained:
            return None
        if is_capturing(points.device) or torch_internals.is_observed():
            return None
        shape = step, points.shape
        account = history.accounts.get(shape) or _CaptureAccount(
            0 if self._is_first else CAPTURE_PRICE
        )
        remember(history.accounts, shape, account, _KEPT_ACCOUNTS)
        account.steps += times
        if account.steps < account.resume_at:
            return None
        try:
            if problem.lanes not in self._models:
                with _refusing_on_errors():
                    self._models[problem.lanes] = RecordedModels(problem, points)
            job = _Job(step, problem, self._models[problem.lanes], state, fixed)
            device = graph_device(points.device)
            with device.turn():
                replay = device.replays.get(job.key) or self._built(job, device, account)
                if not replay:
                    return None
                remember(device.replays, job.key, replay, _KEPT_GRAPHS)
                return self._replayed(job, replay, device, times)
        except (Untraceable, torch.OutOfMemoryError) as obstacle:
            _log.debug("a search's step is not replayed, since %s", obstacle)
            account.resume_at = account.steps + REFUSAL_PAUSE
            return None

    def evaluated(self, problem: Problem, points: Tensor, has_slopes: bool) -> Any:
        """Returns a query's margins, verdicts and any gradients from a replay, or None.

        Every so often it checks the margins against the models themselves.
        """
        step = _with_slopes if has_slopes else _without_slopes
        if not (self._is_query and (done := self.run(step, problem, points, (), points))):
            return None
        self._evaluations += 1
        if self._evaluations % _CHECK_PERIOD == 1:
            return done[1] if self.confirms(problem, points, done[1][0]) else None
        return done[1]

    def confirms(
        self, problem: Problem, points: Tensor, replayed: Tensor, own: Tensor | None = None
    ) -> bool:
        """Whether the user's own models give the replayed margins. If not, replays end for good."""
        if own is not None and _are_close(replayed, own):
            return True
        # With gradients on, torch picks the kernels that the graph holds.
        unwatched = replace(problem, state=replace(problem.state, watch=None, replays=None))
        if _are_close(replayed, unwatched.slopes(points)[0]):
            return True
        reason = "gives other margins than the model itself"
        self._history.replay.give_up(reason, required=self._is_required)
        return False

    def _built(self, job: "_Job", device: GraphDevice, account: _CaptureAccount) -> _Replay | None:
        if account.steps < account.capture_at:
            account.resume_at = account.capture_at
            return None
        if device.is_spoilt:
            raise Untraceable("a capture has failed on this device")
        account.captures += 1
        account.capture_at = account.steps + CAPTURE_PRICE * 2 ** min(account.captures, 8)
        with _refusing_on_errors(), Rehearsal(device.device) as rehearsal:
            results = job([x.clone() for x in job.tensors])
        if rehearsal.obstacle:
            raise Untraceable(rehearsal.obstacle)
        carried, count = job.carried, len(job.tensors)
        may_grow = self._is_first or self._is_query
        static = device.static([*job.tensors, *results[carried:]], rehearsal.bytes, may_grow)
        if static is None:
            raise Untraceable("it needs more memory than graphs may take")
        inputs, outputs = static[:count], [*static[:carried], *static[count:]]

        def run() -> None:
            _copy(outputs, job(inputs))

        def once(launch: Callable[[], None]) -> list[Tensor]:
            device.loaded = None
            for x in outputs:  # so that a graph which writes nothing is noticed
                x.fill_(1)
            _copy(inputs, job.tensors)
            launch()
            return [x.clone() for x in outputs]

        def captured() -> list[Tensor]:
            replay.launch = device.capture(run)
            return once(replay.launch)

        def compare(found: list[Tensor], expected: list[Tensor]) -> str | None:
            # Both run the same kernels, but some add up in any order, and a slope's last bit can
            # turn a step around. So a state counts only in the lanes whose slopes are the same.
            pairs, again = list(zip(found, expected, strict=True)), once(run)
            is_same = torch.stack([rows(a == b).all(1) for a, b in pairs[carried:]]).all(0)
            found[:carried] = [a.where(per_sample(is_same, a), b) for a, b in pairs[:carried]]
            names = [f"result {place}" for place in range(len(found))]
            return disagreement(names, found, expected, again[:1], lambda *_: again)

        replay, path = _Replay(run, inputs, outputs), self._history.replay
        plain, variant = partial(once, run), object()
        path.attempt(variant, captured, plain, required=self._is_required, compare=compare)
        is_trusted = variant in path.trusted
        path.trusted.discard(variant)
        return replay if is_trusted else None

    def _replayed(
        self, job: "_Job", replay: _Replay, device: GraphDevice, times: int
    ) -> tuple[Any, Sequence[Tensor]]:
        is_loaded = device.loaded is self._token and self._loaded[0] is replay
        device.loaded = None
        for place, (static, x) in enumerate(zip(replay.inputs, job.tensors, strict=True)):
            if not is_loaded or place < job.changing or self._loaded[1][place] is not x:
                static.copy_(x)
        device.loaded, self._loaded = self._token, (replay, job.tensors)
        for _ in range(times):
            replay.launch()
        state = [x.clone() for x in replay.outputs[: job.carried]]
        if state:
            replay.launch()
        for stage in job.stages:  # a replay pays toward a kernel's build, as an eager call does
            stage.work += times
        return tensor_swaps.filled(job.tree[0], state), [
            x.clone() for x in replay.outputs[job.carried :]
        ]


class _Job:
    """A step as a function from a list of tensors to a list of tensors."""

    def __init__(
        self, step: Step, problem: Problem, models: RecordedModels, state: Any, fixed: Any
    ) -> None:
        self._step, self._problem, self._models = step, problem, models
        env, plans = problem.space.env, (problem.state.margin, problem.state.condition)
        self.stages = [stage for plan in plans if plan for stage in plan.stages]
        # Stages and recorded models read nothing else.
        values: dict[str, Any] = {
            key: x for key, x in env.items() if isinstance(x, Tensor | Number)
        }
        for key in {key for stage in self.stages for key, _ in stage.params}:
            if type(env[key]) is float:  # so that a schedule needs no new capture
                values[key] = scalar(env[key], torch.float64, env.device)
        self.tree = state, fixed, problem.space.regions, values, models.copied
        self.tensors, marks = tensor_swaps.flattened(self.tree)
        if not torch_internals.are_plain(self.tensors, problem.space.box.lower.device):
            raise Untraceable("a tensor is empty, is not plain memory, or is on another device")
        self.carried = len(tensor_swaps.flattened(state)[0])
        self.changing = self.carried + len(tensor_swaps.flattened(fixed)[0])
        are_paid = tuple(stage.work >= tiers.TRITON_PRICE for stage in self.stages)
        settings = env.backend, env.dtype, are_paid, _torch_settings(env.device.type)
        self.key = step, plans, marks, models.marks, settings

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        state, fixed, regions, values, copies = tensor_swaps.filled(self.tree, tensors)
        given = self._problem
        space = replace(given.space, regions=regions, env=given.space.env.updated(values))
        shared = replace(
            given.state, networks=self._models.networks(copies), watch=None, replays=None
        )
        state, results = self._step(Problem(space, shared), state, fixed)
        return [*tensor_swaps.flattened(state)[0], *results]


def _with_slopes(problem: Problem, state: Any, points: Tensor) -> tuple[Any, Sequence[Tensor]]:
    env, gradient = problem.differentiated(problem.state.margin, points)
    return state, (env[MARGIN], env["#satisfied"], gradient)


def _without_slopes(problem: Problem, state: Any, points: Tensor) -> tuple[Any, Sequence[Tensor]]:
    env = problem.evaluated(points)
    return state, (env[MARGIN], env["#satisfied"])


@contextmanager
def _refusing_on_errors() -> Iterator[None]:
    """Turns any error into `Untraceable`. The plain step then raises a model's own error again."""
    try:
        yield
    except Exception as error:
        raise Untraceable(str(error)) from None


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not source:
            target.copy_(source)


def _are_close(found: Tensor, expected: Tensor) -> bool:
    """Whether the margins agree up to rounding.

    Margins are near 0 at a boundary, so the tolerance also counts the size of a typical one.
    """
    size = expected.abs().nan_to_num(0.0, 0.0)
    is_near = (found - expected).abs() <= 1e-2 * (size + size.median()) + 1e-5
    return bool((is_near | (found == expected) | (found.isnan() & expected.isnan())).all())


def _torch_settings(kind: str) -> Hashable:
    """Returns the global settings that decide which kernels torch runs."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        (torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.enabled),
        (matmul.fp32_precision, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
    )
