"""Decides when a stage stops running eagerly.

`auto` pays for a compile only once eager calls have cost as much as the compile is expected to.
So no job takes more than about twice as long as it would have with hindsight.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

KERNEL_SECONDS = 1.0  # to import Triton and build one kernel
INDUCTOR_SECONDS = 15.0  # for torch.compile on a CPU, with nothing cached


class TorchFunction:
    """A generated torch function, eager or under `torch.compile`."""

    def __init__(self, eager: Callable[..., Any]) -> None:
        self.eager = eager
        self.compiled: Callable[..., Any] | None = None
        self.spent = 0.0
        self._can_compile = True

    def __call__(self, backend: str, on_cpu: bool, arguments: list[Any]) -> Any:
        if backend == "compile":
            return self._run_compiled(arguments)
        if backend == "auto" and on_cpu and self._can_compile and self.spent > self._price():
            try:
                return self._run_compiled(arguments)
            except torch._dynamo.exc.TorchDynamoException as error:
                self._can_compile = False
                reason = str(error).strip().splitlines()[0]
                warnings.warn(f"dl2c goes on without torch.compile: {reason}", stacklevel=2)
        start = time.perf_counter()
        result = self.eager(*arguments)
        self.spent += time.perf_counter() - start
        return result

    def _price(self) -> float:
        """Inductor's time grows faster than the number of statements."""
        return INDUCTOR_SECONDS * max(1, self.eager.__code__.co_nlocals / 60) ** 1.5

    def _run_compiled(self, arguments: list[Any]) -> Any:
        self.compiled = self.compiled or torch.compile(self.eager, dynamic=True)
        # Detached and without grad mode, every caller meets the same guards.
        with torch.no_grad():
            return self.compiled(
                *[x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
            )
