"""Tells a graph's weights from its other constants, such as masks, scales and statistics.

ONNX has no mark for a weight. This goes by how each constant is used, and by what its exporter
has recorded about it.
"""

import re
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from dl2c.onnx_models.evaluation import READS_NO_ELEMENTS
from dl2c.onnx_models.program import Program, Step

_ALL = slice(None)
# Where a layer takes its weights.
_LAYERS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"), _ALL),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), slice(1, 4)),
    **dict.fromkeys(("ai.onnx.ml.LinearClassifier", "ai.onnx.ml.LinearRegressor"), _ALL),
    **{f"{x}Normalization": slice(1, 3) for x in ("Batch", "Group", "Instance", "Layer", "RMS")},
    "Gather": slice(1),
    "PRelu": _ALL,
}
# Their constants may be biases, gains and learned tokens, or else masks and scales.
_COMBINING = ("Add", "Concat", "Mul", "Sum")
# From this input on, an operator's constants are statistics, limits or settings.
_FIRST_FIXED = {
    **dict.fromkeys(("Clip", "DequantizeLinear", "Pow", "QuantizeLinear"), 1),
    "BatchNormalization": 3,
}
_INTEGER_LAYERS = ("ConvInteger", "MatMulInteger")
_MASKED_SCORE = -1e4  # the mildest number in use for hiding a score from a softmax


def weights_of(model: Any, program: Program, literals: Collection[str]) -> set[str]:
    """Returns the names of the weights. `literals` are the constants that were `Constant` nodes."""
    floats = {
        name: constant.host
        for name, constant in program.constants.items()
        if constant.host.is_floating_point() and constant.host.ndim
    }
    recorded = _recorded(model, floats, literals)
    # The constants that each value is made of, for the values that the data does not enter.
    sources = {name: {name} for name in floats if recorded.get(name, True)}
    varying = set(program.inputs) - set(program.constants)
    varying.update(x for step in program.all_steps() for body in step.bodies for x in body.inputs)
    weights: set[str] = set()
    fixed: set[str] = set()
    layer_outputs: set[str] = set()
    weighted: set[str] = set()  # what comes before the first weight is preprocessing
    for step in program.all_steps():
        operands, outputs = _operands(step), [name for name in step.outputs if name]
        first_fixed = _FIRST_FIXED.get(step.operator, len(operands))
        # Exporters store equal tensors once, so an untrained gain of 1 may be a variance as well.
        fixed |= _sources(
            [*operands[first_fixed:], *compress(step.inputs, step.as_numbers)], sources
        )
        if not (varying.intersection(operands) or step.bodies):
            sources |= dict.fromkeys(outputs, _sources(operands[:first_fixed], sources))
            continue
        varying.update(outputs)
        read = [*operands, *(name for body in step.bodies for name in body.outputs)]
        is_weighted = step.operator in _INTEGER_LAYERS or not weighted.isdisjoint(read)
        found = set()
        if step.operator in _LAYERS:
            found = _sources(operands[_LAYERS[step.operator]], sources)
            layer_outputs.update(outputs)
        elif step.operator in _COMBINING:
            is_bias = step.operator == "Add" and not layer_outputs.isdisjoint(operands)
            found = {
                name
                for name in _sources(operands, sources)
                if recorded.get(name) or (is_weighted and _is_learned(floats[name], is_bias))
            }
        weights |= found
        if found or is_weighted:
            # The other outputs of this one are multiplied by the scales of the weights.
            weighted.update(outputs[:1] if step.operator == "DynamicQuantizeLinear" else outputs)
    return weights - fixed


def _operands(step: Step) -> list[str]:
    """Returns the inputs, with an empty name for each one whose elements are not computed with."""
    return [
        "" if as_numbers or position == READS_NO_ELEMENTS.get(step.operator) else name
        for position, (name, as_numbers) in enumerate(
            zip(step.inputs, step.as_numbers, strict=True)
        )
    ]


def _sources(names: Sequence[str], sources: dict[str, set[str]]) -> set[str]:
    return {source for name in names for source in sources.get(name, ())}


def _is_learned(value: Tensor, is_bias: bool) -> bool:
    """Whether a constant that is added or multiplied seems to be learned.

    A single scale is not, nor a mask, nor the sines and cosines that encode positions.
    """
    if value.numel() <= 1:
        return is_bias
    zeros, ones = value == 0, value == 1
    is_binary = zeros.any() and ones.any() and (zeros | ones).all()
    pairs = value.flatten()[: value.numel() // 2 * 2].reshape(-1, 2).float()
    is_sinusoid = ((pairs.square().sum(1) - 1).abs() < 1e-5).all()
    return not (is_binary or is_sinusoid or value.min() <= _MASKED_SCORE)


def _recorded(model: Any, names: Collection[str], literals: Collection[str]) -> dict[str, bool]:
    """Returns whether each constant is a weight, for those that the exporter has marked."""
    if model.producer_name == "skl2onnx":
        kept = {x.name for x in model.graph.initializer}
        return {x: False for x in names if x in kept and not x.startswith(("coef", "intercept"))}
    recorded = dict.fromkeys(literals, False) if model.producer_name == "pytorch" else {}
    signature = _notes(model.graph).get("pkg.torch.export.ExportedProgram.graph_signature", "")
    kinds = {name: kind for kind, name in re.findall(r": (\w+) target='([^']*)'", signature)}
    recorded |= {name: kind == "PARAMETER" for name, kind in kinds.items()}
    parameters = {name for name, kind in kinds.items() if kind == "PARAMETER"}
    for value in model.graph.value_info if kinds else ():
        origins = _notes(value).get("pkg.onnxscript.optimizer.folded_from")
        if origins and value.name not in kinds:
            recorded[value.name] = not parameters.isdisjoint(re.findall(r"'([^']*)'", origins))
    return recorded


def _notes(proto: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}
