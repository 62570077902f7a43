"""Replays a search's step as a CUDA graph, since launches cost more than its arithmetic."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dl2c_runtime.env import Env

Step = Callable[[Env], None]
_KEPT_GRAPHS = 12  # each holds the activations of one step
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def record(run: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Captures `run`, and returns what replays it."""
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(side):
                run()  # builds kernels, tables and workspaces
                # A failed capture can spoil the stream, so look for a wait beforehand.
                with _waits_forbidden():
                    run()
        finally:
            torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # The outer context puts the stream back even if ending the capture fails.
        # A data loader's threads may go on using CUDA meanwhile.
        with torch.cuda.stream(side), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()
    return graph.replay


@contextmanager
def _waits_forbidden() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the mode announces that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class Replay:
    """A step that works on tensors of its own, at fixed addresses."""

    def __init__(self, step: Step, env: Env, device: torch.device) -> None:
        self._tensors = {key: x.clone() for key, x in env.items() if isinstance(x, Tensor)}
        self._written: set[str] = set()

        def run() -> None:
            own = env.updated(self._tensors)
            step(own)
            for key, tensor in self._tensors.items():
                if own[key].data_ptr() != tensor.data_ptr():
                    tensor.copy_(own[key])
                    self._written.add(key)

        self._replay = record(run, device)

    def __call__(self, env: Env, times: int) -> None:
        for key, tensor in self._tensors.items():
            tensor.copy_(env[key])
        for _ in range(times):
            self._replay()
        env.update({key: self._tensors[key].clone() for key in self._written})


class Replays:
    """The captured steps of one search, by everything that a capture bakes in."""

    def __init__(self) -> None:
        self._replays: OrderedDict[Hashable, Replay | None] = OrderedDict()
        self._seen: OrderedDict[Hashable, None] = OrderedDict()

    def find(self, step: Step, env: Env, settings: Hashable, device: torch.device) -> Replay | None:
        """None if the step must run eagerly."""
        values = tuple((key, _fingerprint(x)) for key, x in env.items())
        if any(mark is None for _, mark in values):
            return None
        key = settings, values, _precision_settings(device)
        if key not in self._replays:
            # Shapes that never come back are not worth a capture.
            if self._seen.pop(key, True):
                _remember(self._seen, key, None, 8 * _KEPT_GRAPHS)
                return None
            try:
                replay = Replay(step, env, device)
            except RuntimeError:  # the model waits or does not compile; others recur eagerly
                replay = None
            _remember(self._replays, key, replay, _KEPT_GRAPHS)
        self._replays.move_to_end(key)
        return self._replays[key]


def _remember(cache: OrderedDict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        cache.popitem(last=False)


def _fingerprint(value: Any) -> Hashable:
    """None for what may change unseen, such as a function's closure or a dict."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if isinstance(value, nn.Module):
        return tuple(_module_fingerprint(module) for module in value.modules())
    return (value,) if isinstance(value, _PLAIN) else None


def _module_fingerprint(module: nn.Module) -> Hashable:
    """Updating a weight in place keeps its address, and a replay reads the new values."""
    return id(module), id(type(module)), _marks(list(vars(module).values()))


def _marks(values: Sequence[Any]) -> tuple[Hashable, ...]:
    marks: list[Hashable] = []
    for value in values:
        if isinstance(value, _PLAIN):
            marks.append(value)
        elif isinstance(value, Tensor):
            # A scalar on the host is baked into the kernels that read it.
            baked = value.item() if value.is_cpu and value.ndim == 0 else None
            marks.append((value.data_ptr(), value.shape, value.stride(), value.dtype, baked))
        elif isinstance(value, dict | list | tuple):
            if value:
                marks.append(_marks(list(value.values()) if isinstance(value, dict) else value))
        else:
            marks.append(id(value))
    return tuple(marks)


def _precision_settings(device: torch.device) -> Hashable:
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return autocast, torch.are_deterministic_algorithms_enabled()
