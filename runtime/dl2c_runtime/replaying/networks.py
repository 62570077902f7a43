"""Records the user's models as networks that a CUDA graph can hold in place of their Python.

Each search records its models afresh, at the batch size that it will replay. Equal recordings are
one program, and the recording lists every tensor that the program reads.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from dl2c_runtime import torch_internals
from dl2c_runtime.models.calls import Call
from dl2c_runtime.models.copies import source_of
from dl2c_runtime.network.fx_graphs import Network, compiled, graph_of
from dl2c_runtime.network.recording import Untraceable, record
from dl2c_runtime.network.runners import ROUNDING, Networks, Traces, agrees, leaves, may_communicate
from dl2c_runtime.searching.history import remember
from dl2c_runtime.searching.problem import Problem
from dl2c_runtime.stages.stage import Stage

_KEPT_NETWORKS = 32


class RecordedModels:
    """The recordings of a problem's models, and the tensors that those read."""

    def __init__(self, problem: Problem, points: Tensor) -> None:
        """Runs each model once, or raises `Untraceable`."""
        self._known = problem.state.history.networks
        # A constant is a weight, which is read where it lies, or its place in `copied`.
        self._calls: dict[Call, tuple[Network, list[Tensor | int]]] = {}
        self.copied: list[Tensor] = []
        self.marks: tuple[Hashable, ...] = ()  # the models' part of a graph's key
        plans = list(filter(None, (problem.state.margin, problem.state.condition)))
        if not all(isinstance(step, Stage | Call) for plan in plans for step in plan.steps):
            raise Untraceable("a size depends on the data")
        if any(map(may_communicate, problem.models.values())):
            raise Untraceable("a model may talk to other processes")
        for plan in plans:
            env = problem.space.placed(points)
            env.runner = self._recorded
            for step in plan.steps[:-1]:
                step(env)

    def networks(self, copies: Sequence[Tensor]) -> Networks:
        """Returns the runner of the recorded programs, given a copy of each tensor in `copied`."""
        return _GivenNetworks(
            {
                call: network([copies[x] if isinstance(x, int) else x for x in constants])
                for call, (network, constants) in self._calls.items()
            }
        )

    def _recorded(self, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        if not all(isinstance(x, Tensor) for x in arguments):
            raise Untraceable("a model takes something that is no tensor")
        arguments, outputs = [x.contiguous() for x in arguments], list[Tensor]()

        def forward(given: Sequence[Tensor]) -> Sequence[Tensor]:
            outputs.extend(call.forward(model, given))
            return outputs

        with torch.enable_grad():  # or torch may pick kernels that have no derivative
            recording, constants = record(forward, leaves(arguments))
        if not all(map(torch_internals.is_plain, constants)):
            raise Untraceable("a model reads a tensor that is empty or is not plain memory")
        weights = _weight_addresses(model)
        is_weight = [isinstance(x, nn.Parameter) or x.data_ptr() in weights for x in constants]
        constants = [x.detach() for x in constants]
        key = call, recording
        if (network := self._known.get(key, False)) is False:
            network = partial(_without_autocast, compiled(graph_of(recording, recording), False))
            if not agrees(network, constants, partial(call.forward, model), arguments, *ROUNDING):
                network = None
        remember(self._known, key, network, _KEPT_NETWORKS)
        if network is None:
            raise Untraceable("a model's recording has other values or slopes than the model")

        places: list[Tensor | int] = []
        for x, stays in zip(constants, is_weight, strict=True):
            places.append(x if stays else len(self.copied))
            self.copied += [] if stays else [x]
            self.marks += ((stays and x.data_ptr(), x.shape, x.stride(), x.dtype, x.device),)
        self.marks += (network,)
        self._calls[call] = network, places
        return [x.detach() for x in outputs]


class _GivenNetworks(Networks):
    def __init__(self, forwards: Mapping[Call, Any]) -> None:
        super().__init__(Traces(), folds=False)
        self._given = forwards

    def fastest(self, call: Call, model: Any, arguments: Sequence[Any]) -> Sequence[Tensor]:
        return self._given[call]([x.contiguous() for x in arguments])


def _without_autocast(network: Network, constants: Sequence[Tensor]) -> Any:
    """Turns autocast off for a network, since its recording already holds the casts."""
    forward = network(constants)

    def run(arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        kind = arguments[0].device.type
        is_on = torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False) if is_on else nullcontext():
            return forward(arguments)

    return run


def _weight_addresses(model: Any) -> set[int]:
    """Returns the addresses of the tensors that the model keeps between searches."""
    source = source_of(model)
    own = chain(source.parameters(), source.buffers()) if isinstance(source, nn.Module) else ()
    return {x.data_ptr() for x in own if torch_internals.is_plain(x)}
