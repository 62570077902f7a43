"""Fits a batch of samples to the shapes that a graph was exported with, and its results back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dl2c import fixed_batch
from dl2c.onnx_models.host_values import Constant
from dl2c.onnx_models.operators.onnx_arithmetic import DTYPES
from dl2c.onnx_models.program import Program


@dataclass(frozen=True)
class GraphInput:
    """An input of the graph, as the file declares it."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | None, ...] | None  # a size is None where the file leaves it open
    batch_axis: int  # the first, unless another is named as the batch

    @classmethod
    def of(cls, value: Any) -> "GraphInput":
        tensor = value.type.tensor_type
        if tensor.elem_type not in DTYPES:
            raise ValueError(f"the ONNX input {value.name} has an unsupported type")
        axes = tensor.shape.dim
        sizes = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in axes)
        named = (i for i, axis in enumerate(axes) if "batch" in axis.dim_param.lower())
        shape = sizes if tensor.HasField("shape") else None
        return cls(value.name, DTYPES[tensor.elem_type], shape, next(named, 0))

    def group(self, x: Tensor) -> int:
        """Returns how many samples one run takes: 1, unless the file fixes a larger batch."""
        first, *rest = self.shape or (1,)
        size = math.prod(size or 0 for size in rest)
        is_batch = rest and self.batch_axis == 0 and math.prod(x.shape[1:]) == size
        return (first or 1) if is_batch else 1

    def for_one(self) -> "GraphInput":
        """Returns the input as it would be, had the graph been exported for one sample."""
        return replace(self, shape=self.shape and (1, *self.shape[1:]))

    def fitted(self, x: Tensor, group: int) -> Tensor:
        """Returns the batch cut into runs of `group` samples, each in the declared shape."""
        if self.shape is None:
            return x[:, None]
        sizes = self._sizes(self.shape, x.shape[1:], group)
        if spare := -len(x) % group:
            x = torch.cat([x, x[-1:].expand(spare, *x.shape[1:])])
        return x.reshape(len(x) // group, *sizes)

    def _sizes(self, shape: Sequence[int | None], given: Sequence[int], group: int) -> list[int]:
        """Returns the shape that the graph wants.

        A sample may lack the batch axis, have every axis, or just have the right size.
        """
        axes = [self.batch_axis, *range(len(shape))]
        readings = [[*given[:axis], group, *given[axis:]] for axis in axes]
        for sizes in [*readings, list(given), [size or 1 for size in shape]]:
            fits = len(sizes) == len(shape) and all(
                size in (None, own) for size, own in zip(shape, sizes, strict=True)
            )
            if fits and math.prod(sizes) == math.prod(given) * group:
                return sizes
        written = ", ".join(str(size or "?") for size in shape)
        raise ValueError(
            f"the ONNX input {self.name} has shape [{written}], which samples of shape "
            f"{list(given)} do not fit"
        )


def shapes_for_one(program: Program, group: int) -> dict[str, Constant]:
    """Returns the graph's constant shapes as they would be for one sample in place of `group`."""
    steps = (x for x in program.steps if x.operator in ("Reshape", "Expand"))
    names = {name for step in steps for name in step.inputs[1:] if name in program.constants}
    shapes = {x: fixed_batch.rescaled(program.constants[x].numbers, group, 1) for x in names}
    return {name: Constant(torch.tensor(x, dtype=torch.int64)) for name, x in shapes.items()}


def per_sample(results: Tensor, group: int) -> Tensor:
    """Returns the results of all runs without the batch axis that the graph has of its own."""
    has_batch_axis = results.ndim > 1 + (group == 1) and results.shape[1] == group
    if group > 1 and not has_batch_axis:
        raise ValueError(f"the ONNX model takes a batch of {group}, but an output does not keep it")
    return results.flatten(0, 1) if has_batch_axis else results
