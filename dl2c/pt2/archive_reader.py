"""Reads the graph and the weights of a .pt2 archive into a module."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dl2c import fixed_batch
from dl2c.pt2.interpreter import ExportedGraph, Resizing, names_in, tagged
from dl2c_runtime.torch_internals import CHILDREN, archive_enums, tree_leaves, tree_map

_SCHEMA = 8
_MOST_INFLATION = 2**30  # in bytes; torch does not compress its archives
_STORED = ("parameter", "buffer", "tensor_constant")


def load(path: Path) -> nn.Module:
    """Returns the archive's model. Raises ValueError if it is damaged or holds a pickle."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(x.file_size for x in archive.infolist()) > path.stat().st_size + _MOST_INFLATION:
                raise ValueError(f"unpacking it adds more than {_MOST_INFLATION:,} bytes")
            root = archive.namelist()[0].partition("/")[0]
            program = json.loads(archive.read(f"{root}/models/model.json"))
            if (version := program["schema_version"]["major"]) != _SCHEMA:
                raise ValueError(f"its schema is version {version}, but dl2c reads {_SCHEMA}")
            return ExportedModel(program["graph_module"], dict(_tensors(archive, root)))
    except (zipfile.BadZipFile, zlib.error, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"this is not a whole archive from torch.export.save of torch 2.9 or later: {error}"
        ) from None


def _tensors(archive: zipfile.ZipFile, root: str) -> Iterator[tuple[str, Tensor]]:
    for part in ("weights", "constants"):
        folder = f"{root}/data/{part}"
        entries = json.loads(archive.read(f"{folder}/model_{part}_config.json"))["config"]
        for name, entry in entries.items():
            if entry["use_pickle"]:
                raise ValueError(
                    f"{name} is a pickle, which can run code; if you trust the archive, "
                    "load it in a Python file and bind file.py:name"
                )
            layout, content = entry["tensor_meta"], archive.read(f"{folder}/{entry['path_name']}")
            dtype = archive_enums()["as_scalar_type"][layout["dtype"]]
            flat = (
                torch.frombuffer(bytearray(content), dtype=dtype)
                if content
                else torch.empty(0, dtype=dtype)
            )
            sizes, strides = ([x["as_int"] for x in layout[key]] for key in ("sizes", "strides"))
            yield name, flat.as_strided(sizes, strides, layout["storage_offset"]["as_int"])


class ExportedModel(nn.Module):
    """The model in a .pt2 archive.

    It has the original's weights under their own names, and takes any batch size.
    """

    def __init__(self, module: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._graph = ExportedGraph(module["graph"])
        self._paths: dict[str, str] = {}  # of the stored tensors, by their names in the graph
        self._shapes: dict[str, list[int | None]] = {}  # of the inputs; None is any size
        for kind, spec in map(tagged, module["signature"]["input_specs"]):
            if kind in _STORED:
                path = self._paths[spec["arg"]["name"]] = spec[f"{kind}_name"]
                self._store(path, tensors[path], kind == "parameter")
            elif kind == "user_input" and "as_tensor" in spec["arg"]:
                (name,) = names_in(spec["arg"])
                sizes = module["graph"]["tensor_values"][name]["sizes"]
                self._shapes[str(name)] = [size.get("as_int") for size in sizes]
        self._returned = ["user_output" in x for x in module["signature"]["output_specs"]]
        _, self._structure = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])
        first = next(iter(self._shapes.values()), [])
        self._batch = first[0] if first else None  # the exported batch size, if it is fixed
        self._is_free = self._runs_on_any_batch(module["graph"]["tensor_values"])

    def forward(self, *positional: Tensor, **named: Tensor) -> Any:
        inputs = dict(zip(self._shapes, positional, strict=False))
        inputs |= {name.lower(): value for name, value in named.items()}
        if inputs.keys() != self._shapes.keys() or len(positional) + len(named) != len(inputs):
            raise TypeError(f"the exported model takes the tensors {', '.join(self._shapes)}")
        for name, shape in self._shapes.items():
            given = list(inputs[name].shape)
            pairs = zip(shape[1:], given[1:], strict=False)
            if len(given) != len(shape) or any(own not in (None, size) for own, size in pairs):
                raise ValueError(f"{name} was exported with shape {shape}, but it has {given}")
        ordered = [inputs[name] for name in self._shapes]
        if self._is_free or self._batch in (None, len(ordered[0])):
            return self._run(ordered)
        return self._padded(ordered)

    def _runs_on_any_batch(self, tensors: Mapping[str, Any]) -> bool:
        """Whether a graph with a fixed batch size needs no padding."""
        shapes: Any = self._shapes.values()
        if not self._batch or any(None in x for x in shapes):
            return False
        dtypes = (archive_enums()["as_scalar_type"][tensors[x]["dtype"]] for x in self._shapes)
        likes = [torch.empty(x[1:], dtype=dtype) for x, dtype in zip(shapes, dtypes, strict=True)]
        return fixed_batch.gives_the_same(
            lambda x: tree_leaves(self._run(x, tensors)),
            lambda x: tree_leaves(self._padded(x)),
            likes,
            largest=self._batch + 1,
        )

    def _padded(self, inputs: Sequence[Tensor]) -> Any:
        """Runs the graph on pieces of the exported size, and fills the last one with repeats."""
        assert self._batch
        batch, count = self._batch, len(inputs[0])
        padded = torch.arange(-(-count // batch) * batch, device=inputs[0].device)
        pieces = padded.clamp(max=count - 1).split(batch)
        results = (self._run([x[rows] for x in inputs]) for rows in pieces)
        return tree_map(_joined(count, batch), *results)

    def _run(self, ordered: Sequence[Tensor], described: Mapping[str, Any] | None = None) -> Any:
        """Runs the graph once. With `described`, the run is a trial of another batch size."""
        inputs, count = dict(zip(self._shapes, ordered, strict=True)), len(ordered[0])
        stored = dict(self.named_parameters(remove_duplicate=False))
        stored |= self.named_buffers(remove_duplicate=False)  # type: ignore[arg-type]
        values = {name: stored[path] for name, path in self._paths.items()} | dict(inputs)
        exported = self._batch or count
        resizing = Resizing(inputs, exported, count, described) if exported != count else None
        outputs = self._graph.run(values, ordered[0].device, resizing)
        pairs = zip(outputs, self._returned, strict=True)
        return _nested(self._structure, (value for value, is_returned in pairs if is_returned))

    def _store(self, path: str, tensor: Tensor, is_weight: bool) -> None:
        owner: nn.Module = self
        *parents, name = path.split(".")
        for parent in parents:
            if parent not in getattr(owner, CHILDREN):
                owner.add_module(parent, nn.Module())
            owner = owner.get_submodule(parent)
        if is_weight:
            owner.register_parameter(name, nn.Parameter(tensor, tensor.is_floating_point()))
        else:
            owner.register_buffer(name, tensor)


def _joined(count: int, batch: int) -> Any:
    """Returns a function that joins the results of the pieces, and drops their padding."""

    def join(*parts: Any) -> Any:
        if not isinstance(parts[0], Tensor):
            return None
        if batch == 1 and parts[0].shape[:1] != (1,):  # the model has squeezed the batch axis away
            return torch.stack(parts)
        return torch.cat(parts)[:count] if parts[0].ndim else None

    return join


def _nested(structure: Mapping[str, Any], leaves: Iterator[Any]) -> Any:
    """Returns the results as dicts and tuples, so that no class is imported for them."""
    if structure["type"] is None:
        return next(leaves)
    parts = tuple(_nested(child, leaves) for child in structure["children_spec"])
    context = structure["context"]
    keys = json.loads(context) if isinstance(context, str) and context.startswith("[") else []
    keys = keys[0] if keys and isinstance(keys[0], list) else keys  # a dataclass lists two groups
    return dict(zip(keys, parts, strict=True)) if keys else parts
