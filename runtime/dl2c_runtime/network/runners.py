"""Chooses what a search runs for each model call: the model, or a checked rewrite of its graph.

Each search watches the model afresh on two samples, or reads the settings of torch's own layers.
That shows every tensor and number that the model reads now, so a reused graph cannot be stale.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from dl2c_runtime.env import HALVES
from dl2c_runtime.models.calls import Call
from dl2c_runtime.models.copies import is_sharded_module, source_of
from dl2c_runtime.network import bfloat16_rewrite, folding, smoothing
from dl2c_runtime.network.dense import MOST_WEIGHTS, DenseForm, dense_form
from dl2c_runtime.network.fx_graphs import SIZES, Network, compiled, copied, graph_of, is_functional
from dl2c_runtime.network.recording import Recording, Untraceable, outline, record
from dl2c_runtime.network.standard_layers import description

Forward = Callable[[Sequence[Any]], Sequence[Tensor]]
_KEPT_TRACES = 8
_FEWEST_NARROWED = 2**27  # multiplications in one pass, from which bfloat16 wins back its costs
# The errors that a rewrite may have, as shares of the model's values and of its slopes. A kink that
# rounding puts on the other side changes a slope far more than a value.
ROUNDING = 1e-4, 0.1
_TOLERANCES = {"folded": ROUNDING, "smoothed": (1e-4, None), "narrowed": (0.05, 0.35)}


@dataclass
class _Trace:
    graph: fx.Graph | None  # None if the recordings do not make one
    # By the kind of rewrite. None if it has failed its check against the model.
    networks: dict[Hashable, Network | None] = field(default_factory=dict)
    checks: dict[Hashable, bool] = field(default_factory=dict)  # of kernels for its dense form

    @cached_property
    def dense(self) -> DenseForm | None:
        return dense_form(self.graph) if self.graph and is_functional(self.graph) else None


class DenseNetwork(NamedTuple):
    form: DenseForm
    weights: Sequence[Tensor]
    checks: dict[Hashable, bool]  # whether each kernel agreed with the model, kept between searches
    size_class: float  # of the search's first batch


class Traces(OrderedDict[Recording, _Trace]):
    """The graphs that a search has built in its calls so far, by recording. They hold no tensor."""

    def __init__(self) -> None:
        super().__init__()
        # For each call: its last outline, that trace, and where the outline has each constant.
        # It is None if an outline has missed a constant.
        self.outlines: dict[Call, tuple[list[Any], _Trace, list[int]] | None] = {}
        # Whether each module had a dense form. One that had none is not recorded for it again.
        self.were_dense: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class Networks:
    """Runs the models of one search, during which no weight may change.

    `fastest`, `roughest`, `smoothed` and `without_gradients` can each serve as `Env.runner`.
    """

    def __init__(self, traces: Traces, folds: bool, ranked: Collection[str] = ()) -> None:
        """`ranked` has the keys of the outputs of which only the order matters."""
        self._traces, self._folds, self._ranked = traces, folds, ranked
        self._forwards: dict[tuple[Call, str], Forward | None] = {}
        self._recorded: dict[Call, tuple[_Trace, list[Tensor]]] = {}
        self._dense: dict[Call, DenseNetwork | None] = {}
        self.has_narrowed = False  # a network has run in bfloat16
        self.leaves_torch = False  # a model has been seen to compute with something else

    def fastest(self, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        """Runs the folded graph where there is one. Only its rounding differs from the model's."""
        if not self._folds:
            return call.forward(model, arguments)
        return self._run("folded", call, model, arguments)

    def roughest(self, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        """Runs the graph in bfloat16 where that pays, and otherwise as `fastest` does."""
        return self._run("narrowed", call, model, arguments)

    def smoothed(self, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        """Runs a graph that has slopes where the model is flat, if the model can be recorded."""
        return self._run("smoothed", call, model, arguments)

    def without_gradients(
        self, call: Call, model: Any, arguments: Sequence[Any]
    ) -> Sequence[Tensor]:
        with torch.no_grad():
            return [x.detach() for x in call.forward(model, arguments)]

    def dense(self, call: Call, model: Any, argument: Tensor) -> DenseNetwork | None:
        """Returns the model as dense layers with its current weights, or None if it cannot."""
        if call not in self._dense:
            self._dense[call], known = None, self._traces.were_dense
            source: Any = source_of(model)
            if not (self._folds and isinstance(model, nn.Module) and isinstance(model, Hashable)):
                return None
            if known[source] if source in known else _may_be_dense(model):
                trace, constants = self._trace(call, model, [argument])
                if trace.dense:
                    weights = trace.dense.weights(constants)
                    own = DenseNetwork(trace.dense, weights, trace.checks, _growth(argument))
                    self._dense[call] = own
            known[source] = bool(self._dense[call])
        return self._dense[call]

    def _run(self, kind: str, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        if (call, kind) not in self._forwards:
            suits = {"folded": _has_convolutions, "narrowed": may_gain_from_bfloat16}.get(kind)
            is_wanted = not suits or suits(model)
            self._forwards[call, kind] = (
                self._built(kind, call, model, arguments) if is_wanted else None
            )
        if forward := self._forwards[call, kind]:
            try:
                self.has_narrowed |= kind == "narrowed"
                return forward(arguments)
            except (RuntimeError, IndexError):  # a fault of the model's own recurs below
                self._forwards[call, kind] = None
        if kind == "narrowed":
            return self.fastest(call, model, arguments)
        return call.forward(model, arguments)

    def _built(self, kind: str, call: Call, model: Any, arguments: Sequence[Any]) -> Forward | None:
        if not all(isinstance(x, Tensor) and x.ndim and len(x) for x in arguments):
            return None
        (trace, constants), growth = self._trace(call, model, arguments), _growth(arguments[0])
        key = kind, call if kind == "smoothed" else growth
        if trace.graph and key not in trace.networks:
            new, own = (
                _rewritten(trace.graph, kind, growth, constants),
                partial(call.forward, model),
            )
            is_right = new and agrees(new, constants, own, arguments, *_TOLERANCES[kind])
            ranked = [place for place, x in enumerate(call.outputs) if x.key in self._ranked]
            if is_right and ranked and trace.graph and kind == "smoothed":
                new = _rewritten(trace.graph, kind, growth, constants, ranked)  # changes values
            trace.networks[key] = new if is_right else None
        network = trace.networks.get(key)
        return network(constants) if network else None

    def _trace(
        self, call: Call, model: Any, arguments: Sequence[Tensor]
    ) -> tuple[_Trace, list[Tensor]]:
        if call not in self._recorded:
            try:
                self._recorded[call] = self._outlined(call, model, arguments)
            except Exception as error:  # the model then runs as it is, and raises any real fault
                self.leaves_torch |= isinstance(error, Untraceable) and error.leaves_torch
                self._recorded[call] = _Trace(None), []
        return self._recorded[call]

    def _outlined(
        self, call: Call, model: Any, arguments: Sequence[Tensor]
    ) -> tuple[_Trace, list[Tensor]]:
        """Returns what `_traced` would, but skips the recording if the outline has not changed."""
        known, forward = self._traces.outlines.get(call, ()), partial(call.forward, model)
        if known is None or not self._folds:
            return self._traced(forward, arguments)
        described = description(model, arguments)
        steps, shown = described or _on_a_few(outline, forward, arguments, SIZES[0])
        if known and known[0] == steps:
            return known[1], [shown[place] for place in known[2]]
        self._traces.outlines[call] = None
        trace, constants = self._traced(forward, arguments)
        places = {id(x): place for place, x in enumerate(shown)}
        read = set(map(id, constants))
        if trace.graph and (places.keys() >= read if described else places.keys() == read):
            self._traces.outlines[call] = steps, trace, [places[id(x)] for x in constants]
        return trace, constants

    def _traced(self, forward: Forward, arguments: Sequence[Tensor]) -> tuple[_Trace, list[Tensor]]:
        """Records the model, and returns its graph and the constants that the graph reads."""
        recorded = partial(_on_a_few, record, forward, arguments)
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


def _on_a_few(watch: Any, forward: Forward, arguments: Sequence[Tensor], size: int) -> Any:
    """Calls `watch`, which is `record` or `outline`, on a batch of `size` samples."""
    few = [(x if len(x) >= size else torch.cat([x] * size))[:size].contiguous() for x in arguments]
    with torch.enable_grad():  # or torch may pick kernels that have no derivative
        return watch(forward, leaves(few))


def may_communicate(model: Any) -> bool:
    """Whether a pass that only this process makes might leave it waiting for the others."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return not isinstance(model, nn.Module) or any(map(is_sharded_module, model.modules()))


def may_gain_from_bfloat16(model: Any) -> bool:
    if not (isinstance(model, nn.Module) and bfloat16_rewrite.has_instructions()):
        return False
    return _has_convolutions(model) or (
        sum(x.weight.numel() for x in model.modules() if type(x) is nn.Linear) > MOST_WEIGHTS
        and not may_communicate(model)
    )


def _growth(argument: Tensor) -> float:
    """Returns how many times the recorded batch this one is, rounded up to a power of two."""
    return 2 ** len(argument).bit_length() / SIZES[0]


def _may_be_dense(model: nn.Module) -> bool:
    weights = [x for x in model.parameters() if not nn.parameter.is_lazy(x)]
    is_small = sum(x.numel() for x in weights) <= MOST_WEIGHTS
    return is_small and all(x.ndim <= 2 for x in weights) and not may_communicate(model)


def _has_convolutions(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(x, nn.Conv2d) for x in model.modules())


def _rewritten(
    graph: fx.Graph,
    kind: str,
    growth: float,
    constants: Sequence[Tensor],
    ranked: Collection[int] = (),
) -> Network | None:
    graph, can_move = copied(graph), is_functional(graph)
    if kind == "smoothed":
        smoothing.smooth(graph, ranked)
    elif can_move and kind == "folded":
        folding.fold(graph, growth)
    elif (
        can_move
        and bfloat16_rewrite.products(graph, constants) * growth * SIZES[0] >= _FEWEST_NARROWED
    ):
        bfloat16_rewrite.narrow(graph, growth)
    else:
        return None
    return compiled(graph, hoists=can_move)


def leaves(arguments: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether the difference is at most that share of the whole, in the L2 norm."""
    tolerance = max(tolerance, 0.05 * (expected.dtype in HALVES))
    found, expected = (x.detach().float().nan_to_num(0.0, 1e9, -1e9) for x in (found, expected))
    return found.shape == expected.shape and bool(
        (found - expected).norm() <= tolerance * expected.norm()
    )


def agrees(
    network: Network,
    constants: Sequence[Tensor],
    model: Forward,
    arguments: Sequence[Tensor],
    tolerance: float,
    slope_tolerance: float | None,
) -> bool:
    """Whether the network and the model give close values and slopes on these arguments.

    Slopes are not compared if `slope_tolerance` is None.
    """
    in_slopes = slope_tolerance is not None

    def results(forward: Forward) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        with torch.set_grad_enabled(in_slopes):
            outputs = forward(own := leaves(arguments))
            if not in_slopes:
                return outputs, ()
            total = sum(x.float().sin().sum() for x in outputs)
            reals = [x for x in own if x.requires_grad]
            return outputs, torch.autograd.grad(total, reals, materialize_grads=True)  # type: ignore[arg-type]

    try:
        (found, found_slopes), (expected, expected_slopes) = (
            results(network(constants)),
            results(model),
        )
    except Exception:  # the model then runs as it is, and any fault of its own recurs
        return False
    return all(is_close(*pair, tolerance) for pair in zip(found, expected, strict=True)) and all(
        is_close(*pair, slope_tolerance or 0)
        for pair in zip(found_slopes, expected_slopes, strict=True)
    )
