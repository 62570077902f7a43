"""Each ONNX operator as a torch function.

A function takes the node's inputs in order and its attributes by name, so one parameter serves a
value that newer opsets moved from an attribute to an input. A value arrives as a list or a number
unless its parameter is a `Tensor`. These are passed if the function names them: `opset`, `outputs`
(a count), `has_levels` (the first input holds quantised integers as floats), `precision` (the type
of all floats, after a call such as `.double()`) and `scope`.

A function runs under `torch.vmap`, so it never reads a tensor's elements in Python. It makes a
tensor from an array with `host_values.table`, which copies to a device only once.
"""

from collections.abc import Callable
from typing import Any

from dl2c.onnx_models.operators import (
    onnx_arithmetic,
    onnx_attention,
    onnx_classical,
    onnx_control,
    onnx_layers,
    onnx_movement,
    onnx_quantised,
    onnx_recurrent,
    onnx_resizing,
    onnx_sequences,
    onnx_trees,
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **onnx_arithmetic.OPERATORS,
    **onnx_attention.OPERATORS,
    **onnx_classical.OPERATORS,
    **onnx_control.OPERATORS,
    **onnx_layers.OPERATORS,
    **onnx_movement.OPERATORS,
    **onnx_quantised.OPERATORS,
    **onnx_recurrent.OPERATORS,
    **onnx_resizing.OPERATORS,
    **onnx_sequences.OPERATORS,
    **onnx_trees.OPERATORS,
}
# These turn a node's attributes into the ones that its function takes, when the file is read.
TABULATED: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    **onnx_classical.TABULATED,
    **onnx_trees.TABULATED,
}
