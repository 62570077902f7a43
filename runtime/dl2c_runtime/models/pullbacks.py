"""The steps of `grad`: a model call that keeps its graph, and backward passes through that graph.

The compiler differentiates all the arithmetic around a model. So each pass here must give partial
derivatives, of one call alone, with its other arguments and its seeds held fixed.
"""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel

from dl2c_runtime.env import Env
from dl2c_runtime.models.calls import Call, Output
from dl2c_runtime.torch_internals import backward_of


@dataclass
class _Gate:
    """Stops gradients from flowing back through a seed while a pullback runs."""

    is_shut: bool = False


@dataclass
class _Tape:
    """The graph of one call, and of the pullbacks through it."""

    trains: bool  # if so, results keep their graphs for the caller's own backward pass
    # The tensors that a pullback may differentiate by, keyed by a step and an operand's place.
    sources: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    results: dict[str, Tensor] = field(default_factory=dict)
    gate: _Gate = field(default_factory=_Gate)

    def publish(self, env: Env, key: str, result: Tensor) -> None:
        self.results[key] = result
        env[key] = result if self.trains else result.detach()


class TapedCall(Call):
    """A model call that keeps its graph under the key `tape`.

    Later steps may differentiate its outputs with respect to the arguments at `places`.
    """

    def __init__(
        self,
        model: str,
        arguments: Sequence[str],
        outputs: Sequence[Output],
        *,
        tape: str,
        places: Sequence[int],
        **others: Any,
    ) -> None:
        super().__init__(model, arguments, outputs, **others)
        self.tape, self.places = tape, places

    def __call__(self, env: Env) -> None:
        tape = _Tape(torch.is_grad_enabled() and env.wants_slopes)
        with _recording(), _PLAIN_ATTENTION:
            arguments = [env[key] for key in self.arguments]
            for place in self.places:
                x = arguments[place]
                x = x.view_as(x) if tape.trains and x.requires_grad else _leaf(x)
                arguments[place] = tape.sources[self.tape, place] = x
            # A search's rewrite of the model may have other slopes, so the model itself runs.
            self.run(env, arguments, None)
        for output in self.outputs:
            tape.publish(env, output.key, env[output.key])
        env[self.tape] = tape


@dataclass(frozen=True)
class Pullback:
    """One backward pass through a `TapedCall`, from its outputs or from earlier gradients."""

    model: str
    tape: str
    key: str
    seeds: Sequence[tuple[str, str | None]]  # the key of each result, and of its seed; None is 1
    gradients: Sequence[tuple[str, str, int]]  # the key of each, then its key in `_Tape.sources`
    places: Sequence[int] = ()  # of the seeds that a later pass differentiates by
    is_first: bool = False  # it starts from the model's outputs
    is_nested: bool = False  # a later pass starts from its gradients

    def __call__(self, env: Env) -> None:
        tape: _Tape = env[self.tape]
        with _recording():
            results = [tape.results[key] for key, _ in self.seeds]
            seeds = [self._seed(env, tape, place, result) for place, result in enumerate(results)]
            sources = [tape.sources[owner, place] for _, owner, place in self.gradients]
            if self.is_first and not all(result.requires_grad for result in results):
                raise self._no_gradient("its result")
            found = self._pass(tape, results, seeds, sources)
        for (key, _, place), source, gradient in zip(self.gradients, sources, found, strict=True):
            if gradient is None and self.is_first:
                raise self._no_gradient(f"its argument {place + 1}")
            tape.publish(env, key, torch.zeros_like(source) if gradient is None else gradient)
        if self.is_first and self.is_nested:
            self._check_second_derivatives(results, sources)

    def _pass(
        self, tape: _Tape, results: list[Tensor], seeds: list[Tensor], sources: list[Tensor]
    ) -> Sequence[Tensor | None]:
        live = [pair for pair in zip(results, seeds, strict=True) if pair[0].requires_grad]
        if not live:  # the gradient of a linear model is a constant
            return [None] * len(sources)
        outputs, cotangents = zip(*live, strict=True)
        keeps = tape.trains or self.is_nested
        tape.gate.is_shut = True
        try:
            return torch.autograd.grad(
                outputs,
                sources,
                cotangents,
                retain_graph=True,
                create_graph=keeps,
                allow_unused=True,
            )
        finally:
            tape.gate.is_shut = False

    def _seed(self, env: Env, tape: _Tape, place: int, result: Tensor) -> Tensor:
        key = self.seeds[place][1]
        if key is None:
            return torch.ones_like(result)
        seed = env[key]
        if tape.trains and seed.requires_grad:
            seed = _Gated.apply(seed, tape.gate) if self.is_nested else seed
        else:
            seed = _leaf(seed).requires_grad_(place in self.places)
        tape.sources[self.key, place] = seed
        return seed.to(result.dtype)

    def _no_gradient(self, part: str) -> ValueError:
        return ValueError(
            f"`grad` needs the gradient of model {self.model}, but autograd finds none for {part}; "
            "the model must compute with torch, outside `no_grad` and with no `detach`, "
            "and must use each argument that the variable enters"
        )

    def _check_second_derivatives(self, results: list[Tensor], sources: list[Tensor]) -> None:
        """Refuses a `once_differentiable` function, whose second derivative would silently be 0."""
        pending: list[Any] = [x.grad_fn for x in results]
        seen = {None, *(x.grad_fn for x in sources)}
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if isinstance(node, BackwardCFunction) and _is_once_differentiable(node):
                raise ValueError(
                    f"`grad` needs a second derivative of model {self.model}, "
                    f"but {type(node).__name__} can be differentiated only once"
                )
            pending += [following for following, _ in node.next_functions]


def _is_once_differentiable(node: Any) -> bool:
    code = backward_of(node).__code__
    return code.co_qualname.startswith("once_differentiable")


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seed: Tensor, gate: _Gate) -> Tensor:
        ctx.gate = gate
        return seed.view_as(seed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        return None if ctx.gate.is_shut else gradient, None


class _PlainAttention:
    """Turns off attention's fused kernels, which have no second derivative.

    The setting belongs to the process, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._setting = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._setting.enter_context(sdpa_kernel(SDPBackend.MATH))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._setting.close()


_PLAIN_ATTENTION = _PlainAttention()


def _recording() -> AbstractContextManager[Any]:
    # Leaving inference mode turns gradients on too.
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad()


def _leaf(x: Tensor) -> Tensor:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()
