"""What a search runs for each model call: the model, or a checked rewrite of its graph.

Each search records the model afresh on two samples. That shows every tensor and number that it
reads now, so a graph that was built for an equal recording cannot be stale.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from dl2c_runtime.env import HALVES
from dl2c_runtime.models.calls import Call
from dl2c_runtime.models.copies import is_sharded_module
from dl2c_runtime.network import folding, smoothing
from dl2c_runtime.network.graph import SIZES, Network, compiled, copied, graph_of, is_functional
from dl2c_runtime.network.recording import Recording, Untraceable, record

Forward = Callable[[Sequence[Any]], Sequence[Tensor]]
_KEPT_TRACES = 8


@dataclass
class _Trace:
    graph: fx.Graph | None  # None if the recordings do not make one
    # By the kind of rewrite. None if it has failed its check against the model.
    networks: dict[Hashable, Network | None] = field(default_factory=dict)


class Traces(OrderedDict[Recording, _Trace]):
    """The graphs that one search has built in its calls so far. They hold no tensor."""


class Networks:
    """It lives for one search, during which no weight changes. Each method is an `Env.runner`."""

    def __init__(self, traces: Traces, folds: bool, ranked: Collection[str] = ()) -> None:
        """`ranked` has the keys of the outputs of which only the order matters."""
        self._traces, self._folds, self._ranked = traces, folds, ranked
        self._forwards: dict[tuple[Call, str], Forward | None] = {}
        self.leaves_torch = False  # a model has been seen to compute with something else

    def fastest(self, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        if not self._folds:
            return call.forward(model, arguments)
        return self._run("folded", call, model, arguments)

    def smoothed(self, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        return self._run("smoothed", call, model, arguments)

    def without_gradients(
        self, call: Call, model: Any, arguments: Sequence[Any]
    ) -> Sequence[Tensor]:
        with torch.no_grad():
            return [x.detach() for x in call.forward(model, arguments)]

    def _run(self, kind: str, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        if (call, kind) not in self._forwards:
            is_wanted = kind != "folded" or _has_convolutions(model)
            self._forwards[call, kind] = (
                self._built(kind, call, model, arguments) if is_wanted else None
            )
        if forward := self._forwards[call, kind]:
            try:
                return forward(arguments)
            except (RuntimeError, IndexError):  # a fault of the model's own recurs below
                self._forwards[call, kind] = None
        return call.forward(model, arguments)

    def _built(self, kind: str, call: Call, model: Any, arguments: Sequence[Any]) -> Forward | None:
        if not all(isinstance(x, Tensor) and x.ndim and len(x) for x in arguments):
            return None
        try:
            trace, constants = self._traced(partial(call.forward, model), arguments)
        except Untraceable as obstacle:
            self.leaves_torch |= obstacle.leaves_torch
            return None
        except Exception:  # it may refuse two samples, or gradients; any other fault recurs
            return None
        growth = 2 ** len(arguments[0]).bit_length() / SIZES[0]
        key = kind, growth if kind == "folded" else call
        if trace.graph and key not in trace.networks:
            new, own = _rewritten(trace.graph, kind, growth), partial(call.forward, model)
            is_right = new and agrees(new, constants, own, arguments, kind == "folded")
            ranked = [place for place, x in enumerate(call.outputs) if x.key in self._ranked]
            if is_right and ranked and trace.graph and kind == "smoothed":
                new = _rewritten(trace.graph, kind, growth, ranked)  # which has other values
            trace.networks[key] = new if is_right else None
        network = trace.networks.get(key)
        return network(constants) if network else None

    def _traced(self, forward: Forward, arguments: Sequence[Tensor]) -> tuple[_Trace, list[Tensor]]:
        def recorded(size: int) -> tuple[Recording, list[Tensor]]:
            rows = torch.arange(size, device=arguments[0].device) % len(arguments[0])
            with torch.enable_grad():  # or torch may pick kernels that have no derivative
                return record(forward, leaves([x[rows.to(x.device)] for x in arguments]))

        first, constants = recorded(SIZES[0])
        trace = self._traces.pop(first, None)
        if trace is None:
            try:
                trace = _Trace(graph_of(first, recorded(SIZES[1])[0]))
            except Untraceable:
                trace = _Trace(None)
        self._traces[first] = trace
        if len(self._traces) > _KEPT_TRACES:
            self._traces.popitem(last=False)
        return trace, constants


def may_communicate(model: Any) -> bool:
    """Whether a pass that only this process makes might leave it waiting for the others."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return not isinstance(model, nn.Module) or any(map(is_sharded_module, model.modules()))


def _has_convolutions(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(x, nn.Conv2d) for x in model.modules())


def _rewritten(
    graph: fx.Graph, kind: str, growth: float, ranked: Collection[int] = ()
) -> Network | None:
    graph, can_move = copied(graph), is_functional(graph)
    if kind == "smoothed":
        smoothing.smooth(graph, ranked)
    elif can_move:
        folding.fold(graph, growth)
    else:
        return None
    return compiled(graph, hoists=can_move)


def leaves(arguments: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]


def agrees(
    network: Network,
    constants: Sequence[Tensor],
    model: Forward,
    arguments: Sequence[Tensor],
    in_slopes: bool,
) -> bool:
    """Whether both give the same on the search's own arguments, up to rounding."""

    def results(forward: Forward) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        with torch.set_grad_enabled(in_slopes):
            outputs = forward(own := leaves(arguments))
            if not in_slopes:
                return outputs, ()
            total = sum(x.float().sin().sum() for x in outputs)
            reals = [x for x in own if x.requires_grad]
            return outputs, torch.autograd.grad(total, reals, materialize_grads=True)  # type: ignore[arg-type]

    def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
        tolerance = max(tolerance, 0.05 * (expected.dtype in HALVES))
        found, expected = (x.detach().float().nan_to_num(0.0, 1e9, -1e9) for x in (found, expected))
        return found.shape == expected.shape and bool(
            (found - expected).norm() <= tolerance * expected.norm()
        )

    try:
        (found, found_slopes), (expected, expected_slopes) = (
            results(network(constants)),
            results(model),
        )
    except Exception:  # the model then runs as it is, and any fault of its own recurs
        return False
    # A kink that rounding puts on the other side changes a slope far more than a value.
    return all(is_close(*pair, 1e-4) for pair in zip(found, expected, strict=True)) and all(
        is_close(*pair, 0.1) for pair in zip(found_slopes, expected_slopes, strict=True)
    )
