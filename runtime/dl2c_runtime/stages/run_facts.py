"""What kernels and torch code may read of the stage, and of the call, that they run for."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from dl2c_runtime.stages.constants import Tables


class StageFacts(Protocol):
    outputs: Sequence[str]
    differentiable: Sequence[int]
    shared: Sequence[int]
    kernel_sizes: int
    tables: Tables


class RunFacts(Protocol):
    backend: str
    batch: int
    device: torch.device
    dtype: torch.dtype
    footprint: int
    operands: list[Tensor]
    sizes: list[int]
    launch: Any  # a loop kernel leaves its `Launch` here, for later calls of the same form

    @property
    def stage(self) -> StageFacts: ...
