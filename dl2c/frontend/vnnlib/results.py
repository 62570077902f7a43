"""Writes the result file of VNN-COMP, the competition of neural network verifiers."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from dl2c.diagnostics import Source
from dl2c.frontend.vnnlib.reader import read_property


def result_file(source: Source, answer: Any, interrupted: bool = False) -> str:
    """Returns the text of a result file.

    It says `unsat` only after a proof, or if no real number meets the bounds.
    """
    read = read_property(source)
    if not answer.found:
        gave_up = interrupted or answer.status == "unsatisfiable"
        is_proved = answer.proved or read.regions.outer.is_empty
        return "unsat\n" if is_proved else "unknown\n" if gave_up else "timeout\n"
    tensors = [tensor for tensor in read.names.tensors.values() if not tensor.is_initialized]
    outputs = [tensor.name for tensor in tensors if tensor.role != "input"]
    found = answer.values | dict(zip(outputs, answer.returned, strict=True))
    lines = []
    for tensor in sorted(tensors, key=lambda x: x.name) if read.names.version == 1 else tensors:
        numbers = _decimals(found[tensor.name].flatten().tolist(), tensor.is_whole)
        if read.names.version == 1:
            names = ("_".join(map(str, (tensor.name, *i))) for i in np.ndindex(tensor.shape))
            lines += [f"({name} {number})" for name, number in zip(names, numbers, strict=True)]
        else:
            lines += [f"{tensor.name} {tensor.kind} [{','.join(map(str, tensor.shape))}]", *numbers]
    text = "\n".join(lines)
    return f"sat\n({text})\n" if read.names.version == 1 else f"sat\n{text}\n"


def _decimals(values: Sequence[float], are_whole: bool) -> list[str]:
    """Writes every digit and no exponent, since a shorter decimal could pass a bound."""
    texts = [f"{Decimal.from_float(x):f}" for x in values]
    return [x if are_whole or not x.lstrip("-").isdigit() else f"{x}.0" for x in texts]
