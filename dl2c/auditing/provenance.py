"""What an audit was run on, so that a reviewer can repeat it or tell that something changed."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dl2c.auditing.as_written import spec_of
from dl2c.auditing.samples import sample_at
from dl2c.outputs import sha256_of
from dl2c.tables.estimators import EstimatorModel
from dl2c.version import __version__
from dl2c_runtime import Constraint, Param
from dl2c_runtime.extras import require
from dl2c_runtime.models.copies import is_sharded_module
from dl2c_runtime.models.placement import held_by

_DEPTH = 5  # how deep a hash looks into what a function holds
_MOST_SHOWN = 16  # elements of a param, beyond which it is hashed


@dataclass(frozen=True)
class DataHash:
    """A hash of the data. It adds up the samples' hashes, so batches and ranks do not change it."""

    total: int = 0

    @classmethod
    def of(cls, values: Sequence[Any], indices: Sequence[int]) -> "DataHash":
        count = len(indices)
        tensors = [x for x in values if isinstance(x, Tensor) and x.shape[:1] == (count,)]
        others = [x for x in values if not isinstance(x, Tensor)]
        places = np.array(indices, "<i8").view(np.uint8).reshape(count, 8)
        rows = np.hstack([places, *(_bytes(x).reshape(count, -1) for x in tensors)])
        total = 0
        for place, row in enumerate(rows):
            digest = hashlib.sha256(row)
            for value in others:
                for part in _parts(sample_at(value, place, count), _DEPTH, set()):
                    digest.update(part)
            total += int.from_bytes(digest.digest())
        return cls(total % 2**256)

    def __add__(self, other: "DataHash") -> "DataHash":
        return DataHash((self.total + other.total) % 2**256)

    def __str__(self) -> str:
        return f"{self.total:064x}"


def describe(
    constraints: Sequence[Constraint], bindings: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the parts of the JSON report that say what was audited, except the data."""
    models = dict.fromkeys(x for own in constraints for x in own.signature.models if x in bindings)
    declared = (x for own in constraints for x in own.signature.bindings if isinstance(x, Param))
    params = {x.name: bindings.get(x.name, x.default) for x in declared}
    recipe: Any = constraints[0].origin()
    return {
        "version": __version__,
        "torch": str(torch.__version__),
        "spec": "\n".join(dict.fromkeys(map(spec_of, constraints))),
        "seed": int(options["seed"]),
        "options": {name: _plain(x) for name, x in options.items() if name != "seed"}
        | {"logic": recipe.keywords.get("logic")},
        "models": {name: _model(bindings[name]) for name in models},
        "params": {name: _param(value) for name, value in params.items() if value is not None},
    }


def describe_source(data: Any) -> dict[str, Any]:
    """Returns the data's path or type, and its file's hash if it is one file."""
    if not isinstance(data, str | os.PathLike):
        return {"source": None if data is None else type(data).__name__, "file_sha256": None}
    digest = sha256_of(Path(data)) if os.path.isfile(data) else None
    return {"source": os.fspath(data), "file_sha256": digest}


def _plain(option: Any) -> Any:
    return str(option) if isinstance(option, torch.device) else np.asarray(option).tolist()


def _model(model: Any) -> dict[str, Any]:
    own = model.estimator if isinstance(model, EstimatorModel) else model
    return {"type": getattr(own, "__name__", type(own).__name__), "sha256": _sha256(own)}


def _param(value: Any) -> Any:
    elements = value if isinstance(value, Tensor) else np.asarray(value)
    is_small = np.prod(elements.shape) <= _MOST_SHOWN
    return elements.tolist() if is_small else {"sha256": _sha256(elements)}


def _sha256(value: Any) -> str | None:
    """Returns a hash of a model or a param, or None if its weights cannot all be read here."""
    digest = hashlib.sha256()
    try:
        for part in _parts(value, _DEPTH, set()):
            digest.update(part)
    except Exception:  # a model can hold anything, and its audit must not depend on this
        return None
    return digest.hexdigest()


def _parts(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Yields bytes that cover a module's layers and weights, or a function's code and values."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic | torch.dtype):
        yield repr(value).encode()
    elif isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        yield _bytes(value)
    elif isinstance(value, np.ndarray):
        yield repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    elif hasattr(value, "get_params") and hasattr(value, "fit") and not isinstance(value, type):
        yield require("joblib", "tables").hash(value, "sha1").encode()
    elif depth and id(value) not in seen:
        seen.add(id(value))
        for part in _contents(value):
            yield from _parts(part, depth - (not isinstance(value, nn.Module)), seen)


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, nn.Module):
        for name, module in value.named_modules():
            if is_sharded_module(module):
                raise ValueError("other processes hold part of its weights")
            # A setting such as a scale is a plain attribute, and so is an ONNX file's graph.
            plain = (x for key, x in vars(module).items() if _is_setting(key, x))
            yield from (name, type(module).__name__, *plain)
        yield from (part for item in value.state_dict().items() for part in item)
    elif isinstance(value, CodeType):
        yield from (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, Mapping | list | tuple):
        yield from value.values() if isinstance(value, Mapping) else value
    else:
        yield from [value.__code__] if isinstance(value, FunctionType) else ()
        yield from held_by(value)


def _is_setting(key: str, value: Any) -> bool:
    is_public = key != "training" and not key.startswith("_")
    kinds = str, int, float, tuple, Tensor
    return isinstance(value, bytes) or (is_public and isinstance(value, kinds))


def _bytes(tensor: Tensor) -> np.ndarray:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = dense.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()
