"""Linear functions of flat rows, with their transposes."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from dl2c.proving.bounding.quantities import Quantity


class LinearMap:
    """As it stands, it is the identity. A map with no weight has no negative coefficient."""

    weight: "Quantity | None" = None
    fan_in = fan_out = 1  # how many terms one element of the result, or of the transpose, adds up

    def apply(self, rows: Tensor, weight: Any) -> Tensor:
        return rows

    def transposed(self, rows: Tensor, weight: Any) -> Tensor:
        return rows


class Dense(LinearMap):
    """Multiplies by a stack of matrices from the right."""

    def __init__(self, weight: "Quantity", shape: Sequence[int]) -> None:
        self.weight, (self._stack, self.fan_in, self.fan_out) = weight, shape

    def apply(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self._product(rows, weight.view(self._stack, self.fan_in, self.fan_out))

    def transposed(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self._product(rows, weight.view(self._stack, self.fan_in, self.fan_out).mT)

    def channels(self, size: int) -> Tensor | None:
        """The element of a bias that each of the `size` results would get, if it can have one."""
        return (
            torch.arange(size, device="cpu") % self.fan_out if self._stack == 1 and size else None
        )

    def shaped(self, weight: Tensor) -> Tensor:
        shape = self.fan_in, self.fan_out
        return weight if weight.shape == shape else weight.reshape(shape)

    def with_bias(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As the layer itself computes it, with a `shaped` weight. The result is not flattened."""
        if values.shape[1:] != (self.fan_in,):
            values = values.reshape(-1, self.fan_in)
        return values @ weight if bias is None else torch.addmm(bias, values, weight)

    def _product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        if self._stack == 1 and rows.shape[1] == matrices.shape[1]:
            return rows @ matrices[0]
        return (rows.reshape(len(rows), self._stack, -1, matrices.shape[1]) @ matrices).flatten(1)


class Convolution(LinearMap):
    def __init__(
        self, weight: "Quantity", shapes: Sequence[Sequence[int]], settings: Sequence[Any]
    ) -> None:
        """`shapes` are those of the input, the weight and the result."""
        self.weight, self._settings = weight, settings
        self._input, self._kernel, self._result = shapes
        is_transposed, groups = settings[3], settings[5]
        fans = math.prod(self._kernel[1:]), self._kernel[0] // groups * math.prod(self._kernel[2:])
        self.fan_in, self.fan_out = fans[::-1] if is_transposed else fans

    def apply(self, rows: Tensor, weight: Tensor) -> Tensor:
        images, kernel = rows.reshape(-1, *self._input[1:]), weight.view(self._kernel)
        return torch.convolution(images, kernel, None, *self._settings).reshape(len(rows), -1)

    def transposed(self, rows: Tensor, weight: Tensor) -> Tensor:
        images = rows.reshape(-1, *self._result[1:])
        like = images.new_empty(len(images), *self._input[1:])
        wanted = [True, False, False]
        return torch.ops.aten.convolution_backward(
            images, like, weight.view(self._kernel), None, *self._settings, wanted
        )[0].reshape(len(rows), -1)

    def channels(self, size: int) -> Tensor | None:
        return torch.arange(size, device="cpu") // math.prod(self._result[2:]) % self._result[1]

    def shaped(self, weight: Tensor) -> Tensor:
        """With channels last, which the images then follow, a convolution need not reorder them."""
        layout = torch.channels_last if len(self._kernel) == 4 else torch.contiguous_format
        return weight.reshape(self._kernel).clone(memory_format=layout)

    def with_bias(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if values.shape[1:] != self._input[1:]:
            values = values.reshape(-1, *self._input[1:])
        return torch.convolution(values, weight, bias, *self._settings)


class Summing(LinearMap):
    """Adds up each run of `count` elements."""

    def __init__(self, count: int) -> None:
        self.fan_in = count

    def apply(self, rows: Tensor, weight: None) -> Tensor:
        return rows.unflatten(1, (-1, self.fan_in)).sum(2)

    def transposed(self, rows: Tensor, weight: None) -> Tensor:
        return rows.repeat_interleave(self.fan_in, 1)


class Averaging(LinearMap):
    """Any linear function with no negative coefficient, whose first axis is a batch."""

    def __init__(self, function: Callable[[Tensor], Tensor], shape: Sequence[int], fan: int):
        self._function, self._shape, self.fan_in, self.fan_out = function, shape, fan, fan

    def apply(self, rows: Tensor, weight: None) -> Tensor:
        return self._function(rows.reshape(-1, *self._shape[1:])).reshape(len(rows), -1)

    def transposed(self, rows: Tensor, weight: None) -> Tensor:
        is_trained = rows.requires_grad
        with torch.enable_grad():
            zeros = rows.new_zeros(len(rows), math.prod(self._shape), requires_grad=True)
            result = self.apply(zeros, None)
            return torch.autograd.grad(result, zeros, rows, create_graph=is_trained)[0]
