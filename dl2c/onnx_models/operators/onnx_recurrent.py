"""RNN, GRU and LSTM, step by step. torch's fused layers lack ONNX's options, and fail `vmap`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dl2c.onnx_models.operators import onnx_arithmetic

Function = Callable[[Tensor], Tensor]
# Multiplies by the weights of one direction, or by some of their rows.
Product = Callable[[Tensor, int, slice], Tensor]
# Takes the direction, the product of one input with its weights, and the state. Gives the next.
Cell = Callable[[int, Tensor, Sequence[Tensor]], list[Tensor]]

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_PLAIN_ACTIVATIONS = ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")
_ACTIVATION_PARAMETERS = {"Elu": 1, "HardSigmoid": 2, "LeakyRelu": 1, "ThresholdedRelu": 1}
_ALL = slice(None)


class Recurrence:
    """What the three layers share: their attributes, and the walk along the sequence."""

    def __init__(
        self,
        default_activations: list[str],
        hidden_size: int,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: list[str] | None = None,
        clip: float | None = None,
        direction: str = "forward",
        layout: int = 0,
    ) -> None:
        self.size, self._clip, self._layout = hidden_size, clip, layout
        self._is_backward = _DIRECTIONS[direction]
        self._count = len(default_activations)
        lists = iter(activation_alpha), iter(activation_beta)
        self._functions: list[Function] = []
        for name in activations or default_activations * 2:
            if name not in (*_PLAIN_ACTIVATIONS, *_ACTIVATION_PARAMETERS):
                raise NotImplementedError(f"the activation {name}")
            own = zip(("alpha", "beta"), lists[: _ACTIVATION_PARAMETERS.get(name, 0)], strict=False)
            given = {key: x for key, values in own if (x := next(values, None)) is not None}
            self._functions.append(partial(onnx_arithmetic.OPERATORS[name], **given))

    def activated(self, x: Tensor, direction: int, which: int, clipped: bool = True) -> Tensor:
        x = x.clamp(-self._clip, self._clip) if clipped and self._clip is not None else x
        return self._functions[direction * self._count + which](x)

    def run(
        self, x: Tensor, product: Product, cell: Cell, lengths: Tensor | None, *first: Tensor | None
    ) -> list[Tensor]:
        """Returns the outputs at all times, and then each part of the last state."""
        x = x.transpose(0, 1) if self._layout else x
        zeros = x.new_zeros(len(self._is_backward), x.shape[1], self.size)
        starts = [zeros if s is None else s.transpose(0, self._layout) for s in first]
        outputs, ends = [], []
        for direction, is_backward in enumerate(self._is_backward):
            state, row = [start[direction] for start in starts], {}
            inputs = list(enumerate(product(x, direction, _ALL).unbind()))
            for time, projected in reversed(inputs) if is_backward else inputs:
                after = cell(direction, projected, state)
                row[time] = after[0]
                if lengths is not None:
                    inside = (time < lengths)[:, None]
                    row[time] = torch.where(inside, after[0], 0)
                    after = [torch.where(inside, *pair) for pair in zip(after, state, strict=True)]
                state = after
            outputs.append(torch.stack([row[time] for time in range(len(x))]))
            if lengths is not None:
                state = [torch.where(lengths[:, None] > 0, part, 0) for part in state]
            ends.append(state)
        y = torch.stack(outputs, 1)
        last = [torch.stack(parts, self._layout) for parts in zip(*ends, strict=True)]
        return [y.movedim(2, 0) if self._layout else y, *last]


def _plain(weight: Tensor) -> Product:
    return lambda x, direction, rows: x @ weight[direction, rows].mT


def _with_biases(products: Sequence[Product], bias: Tensor | None) -> Sequence[Product]:
    """Adds the first half of the bias to the input's product, and the second to the state's."""

    def biased(product: Product, own: Tensor) -> Product:
        return lambda x, direction, rows: product(x, direction, rows) + own[direction, rows]

    return products if bias is None else list(map(biased, products, bias.chunk(2, -1)))


def _rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    layer = Recurrence(["Tanh"], **{"hidden_size": r.shape[-1], **attributes})
    of_input, of_state = _with_biases([_plain(w), _plain(r)], bias)

    def cell(direction: int, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        return [layer.activated(projected + of_state(state[0], direction, _ALL), direction, 0)]

    return layer.run(x, of_input, cell, lengths, first_h)


def _gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    layer = Recurrence(["Sigmoid", "Tanh"], **{"hidden_size": r.shape[-1], **attributes})
    of_input, of_state = _with_biases([_plain(w), _plain(r)], bias)
    gates, candidate = slice(2 * layer.size), slice(2 * layer.size, None)

    def cell(direction: int, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        (h,) = state
        scores = projected[:, gates] + of_state(h, direction, gates)
        update, reset = layer.activated(scores, direction, 0).chunk(2, -1)
        if linear_before_reset:
            recalled = reset * of_state(h, direction, candidate)
        else:
            recalled = of_state(reset * h, direction, candidate)
        new = layer.activated(projected[:, candidate] + recalled, direction, 1)
        return [(1 - update) * new + update * h]

    return layer.run(x, of_input, cell, lengths, first_h)


def lstm_with(
    products: Sequence[Product],
    x: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    first_h: Tensor | None,
    first_c: Tensor | None,
    peepholes: Tensor | None,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    """Runs an LSTM, given how to multiply its input and its state by their weights."""
    layer = Recurrence(["Sigmoid", "Tanh", "Tanh"], **attributes)
    of_input, of_state = _with_biases(products, bias)

    def cell(direction: int, projected: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        h, c = state
        *scores, candidate = (projected + of_state(h, direction, _ALL)).chunk(4, -1)

        def gate(which: int, c: Tensor) -> Tensor:
            score = scores[which]
            if peepholes is not None:
                score = score + peepholes[direction].chunk(3)[which] * c
            return layer.activated(score, direction, 0)

        admitted = gate(0, c)
        kept = 1 - admitted if input_forget else gate(2, c)
        c = kept * c + admitted * layer.activated(candidate, direction, 1)
        return [gate(1, c) * layer.activated(c, direction, 2, clipped=False), c]

    return layer.run(x, of_input, cell, lengths, first_h, first_c)


def _lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    first_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    products, attributes = [_plain(w), _plain(r)], {"hidden_size": r.shape[-1], **attributes}
    return lstm_with(products, x, bias, lengths, first_h, first_c, peepholes, **attributes)


OPERATORS: dict[str, Callable[..., Any]] = {"GRU": _gru, "LSTM": _lstm, "RNN": _rnn}
