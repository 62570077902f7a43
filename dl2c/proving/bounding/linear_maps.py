"""Linear functions of flat rows, with their transposes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dl2c_runtime.torch_internals import onednn_product

# A product goes to oneDNN only from this many rows and this many multiplications.
_ROWS_A_SHAPE, _LEAST_FOR_ONEDNN = 64, 2**22


class LinearMap:
    """A linear function of each row, with its transpose. This base class is the identity.

    A map with no weight must have no negative coefficient, since radii go through it as they are.
    """

    weight: Any = None  # a `Quantity`; callers bound it, and pass its values to each method
    fan_in = fan_out = 1  # how many terms one element of the result, or of the transpose, adds up

    def apply(self, rows: Tensor, weight: Any) -> Tensor:
        return rows

    def transposed(self, rows: Tensor, weight: Any) -> Tensor:
        return rows


class Dense(LinearMap):
    """Multiplies by a stack of matrices from the right."""

    def __init__(self, weight: Any, shape: Sequence[int]) -> None:
        self.weight, (self._stack, self.fan_in, self.fan_out) = weight, shape

    def apply(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self._product(rows, weight.view(self._stack, self.fan_in, self.fan_out))

    def transposed(self, rows: Tensor, weight: Tensor) -> Tensor:
        return self._product(rows, weight.view(self._stack, self.fan_in, self.fan_out).mT)

    def channels(self, size: int) -> Tensor | None:
        """Returns the index in a bias for each of `size` results, or None if no bias fits."""
        return (
            torch.arange(size, device="cpu") % self.fan_out if self._stack == 1 and size else None
        )

    def shaped(self, weight: Tensor) -> Tensor:
        """Returns the weight in the form that `with_bias` takes."""
        shape = self.fan_in, self.fan_out
        return weight if weight.shape == shape else weight.reshape(shape)

    def with_bias(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Computes the layer as the model does, from a `shaped` weight. It does not flatten."""
        if values.shape[1:] != (self.fan_in,):
            values = values.reshape(-1, self.fan_in)
        return values @ weight if bias is None else torch.addmm(bias, values, weight)

    def gradients(
        self, slopes: Tensor, values: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """Returns the gradients of the three operands of `with_bias`, or None if not wanted."""
        rows = values if values.shape[1:] == (self.fan_in,) else values.reshape(-1, self.fan_in)
        return (
            (slopes @ weight.T).view(values.shape) if wanted[0] else None,
            (slopes.T @ rows).T if wanted[1] else None,
            slopes.sum(0) if wanted[2] else None,
        )

    def _product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        if self._stack == 1 and rows.shape[1] == matrices.shape[1]:
            return _matrix_product(rows, matrices[0])
        return (rows.reshape(len(rows), self._stack, -1, matrices.shape[1]) @ matrices).flatten(1)


def _suits_onednn(*operands: Tensor) -> bool:
    is_plain = all(x.is_cpu and x.dtype is torch.float32 for x in operands)
    return is_plain and not torch.is_grad_enabled() and torch.backends.mkldnn.is_available()


def _in_usual_count(rows: Tensor, least_step: int) -> Tensor:
    """Pads with rows of zeros, so that oneDNN meets few shapes."""
    step = max(least_step, 1 << max(0, len(rows).bit_length() - 3))
    return (
        functional.pad(rows, (0, 0, 0, -len(rows) % step))
        if len(rows) % step
        else rows.contiguous()
    )


def _matrix_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiplies the rows by the matrix.

    oneDNN can be twice as fast as torch's default, but compiles anew for each shape.
    """
    count = len(rows)
    if (
        count < _ROWS_A_SHAPE
        or count * matrix.numel() < _LEAST_FOR_ONEDNN
        or not _suits_onednn(rows, matrix)
    ):
        return rows @ matrix
    padded = _in_usual_count(rows, _ROWS_A_SHAPE)
    return onednn_product(padded, matrix)[:count]


class Convolution(LinearMap):
    def __init__(
        self, weight: Any, shapes: Sequence[Sequence[int]], settings: Sequence[Any]
    ) -> None:
        """`shapes` are those of the input, the weight and the result."""
        self.weight, self._settings = weight, settings
        self._input, self._kernel, self._result = shapes
        is_transposed, groups = settings[3], settings[5]
        fans = math.prod(self._kernel[1:]), self._kernel[0] // groups * math.prod(self._kernel[2:])
        self.fan_in, self.fan_out = fans[::-1] if is_transposed else fans

    def apply(self, rows: Tensor, weight: Tensor) -> Tensor:
        own = _in_usual_count(rows, 1) if _suits_onednn(rows) else rows
        images, kernel = own.reshape(-1, *self._input[1:]), weight.view(self._kernel)
        found = torch.convolution(images, kernel, None, *self._settings)
        return found.reshape(len(own), -1)[: len(rows)]

    def transposed(self, rows: Tensor, weight: Tensor) -> Tensor:
        images = rows.reshape(-1, *self._result[1:])
        _, _, dilation, is_transposed, _, groups = self._settings
        is_plain = images.ndim == 4 and {*dilation, groups} == {1} and not is_transposed
        if is_plain and _suits_onednn(images, weight):
            own = _in_usual_count(rows, 1)
            found = self._by_phases(own.view(-1, *self._result[1:]), weight.view(self._kernel))
            return found.reshape(len(own), -1)[: len(rows)]
        like = images.new_empty(len(images), *self._input[1:])
        wanted = [True, False, False]
        return torch.ops.aten.convolution_backward(
            images, like, weight.view(self._kernel), None, *self._settings, wanted
        )[0].reshape(len(rows), -1)

    def channels(self, size: int) -> Tensor | None:
        return torch.arange(size, device="cpu") // math.prod(self._result[2:]) % self._result[1]

    def shaped(self, weight: Tensor) -> Tensor:
        """Returns the weight with channels last, so that images need not be reordered."""
        layout = torch.channels_last if len(self._kernel) == 4 else torch.contiguous_format
        return weight.reshape(self._kernel).clone(memory_format=layout)

    def with_bias(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(self._images(values), weight, bias, *self._settings)

    def gradients(
        self, slopes: Tensor, values: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        first, *others = torch.ops.aten.convolution_backward(
            slopes, self._images(values), weight, self._result[1:2], *self._settings, wanted
        )
        return first.reshape(values.shape) if wanted[0] else None, *others

    def _images(self, values: Tensor) -> Tensor:
        if self._input[1] == 1:  # only the strides can say that a lone channel is last
            return values.reshape(-1, *self._input[2:], 1).movedim(-1, 1)
        return values.reshape(-1, *self._input[1:])

    def _by_phases(self, images: Tensor, kernel: Tensor) -> Tensor:
        """Computes the transpose by a faster forward convolution for each offset in a stride."""
        strides, paddings = (list(x) * (2 // len(x)) for x in self._settings[:2])
        taps = [-(-size // stride) for size, stride in zip(kernel.shape[2:], strides, strict=True)]
        extra = [n * s - k for n, s, k in zip(taps, strides, kernel.shape[2:], strict=True)]
        kernel = functional.pad(kernel, (0, extra[1], 0, extra[0]))
        kernel = kernel.unflatten(3, (taps[1], -1)).unflatten(2, (taps[0], -1)).flip(2, 4)
        kernel = kernel.permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
        phases = functional.conv2d(images, kernel, padding=[n - 1 for n in taps])
        phases = phases.unflatten(1, (*strides, -1))
        result = images.new_zeros(len(images), *self._input[1:])
        for row, column in itertools.product(*map(range, strides)):
            (top, a), (left, b) = map(divmod, (row + paddings[0], column + paddings[1]), strides)
            target = result[..., row :: strides[0], column :: strides[1]]
            source = phases[:, a, b, :, top : top + target.shape[2], left : left + target.shape[3]]
            target[..., : source.shape[2], : source.shape[3]] = source
        return result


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


class Transposed(LinearMap):
    """The transpose of another map, as a layer's backward pass applies it."""

    def __init__(self, forward: LinearMap) -> None:
        self._forward, self.weight = forward, forward.weight
        self.fan_in, self.fan_out = forward.fan_out, forward.fan_in

    def apply(self, rows: Tensor, weight: Any) -> Tensor:
        return self._forward.transposed(rows, weight)

    def transposed(self, rows: Tensor, weight: Any) -> Tensor:
        return self._forward.apply(rows, weight)
