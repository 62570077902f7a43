"""Reads what `--bind` names. Only Python source, or a pickle that is trusted, can run code."""

import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch

from dl2c import api, images
from dl2c.diagnostics import nearest
from dl2c_runtime.extras import require

_TORCH_PICKLES = (".pt", ".pth", ".ckpt", ".bin")
_PICKLES = (".joblib", ".pkl", ".pickle")
_FORMS = (
    "file.py:name, package.module:name, a .onnx, .pt2, .npy or .safetensors file, an image, "
    "or a number"
)


class Loader:
    """Turns the sources that a command names into models, tensors and numbers."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        white_level: Callable[[], float],
        trusts_pickles: bool = False,
    ) -> None:
        """`shapes` has the declared shapes by name, and an image is laid out to fit one.

        `white_level` is called only if there is an image.
        """
        self._shapes, self._white_level = shapes, white_level
        self._trusts_pickles = trusts_pickles
        self._files: dict[Path, Any] = {}  # each is run once, whatever number of models it has

    def bindings(self, pairs: Sequence[str]) -> dict[str, Any]:
        """Returns the value for each `NAME=SOURCE`."""
        bindings: dict[str, Any] = {}
        for pair in pairs:
            name, equals, source = pair.partition("=")
            if not (equals and name.isidentifier()) or name in bindings:
                raise ValueError(f"--bind takes NAME=SOURCE, once for each name, not {pair!r}")
            wanted = [self._shapes[name]] if name in self._shapes else list(self._shapes.values())
            try:
                bindings[name] = self.load(source, wanted)
            except ValueError as error:
                raise ValueError(f"cannot bind {name} to {source}: {error}") from error
        return bindings

    def load(self, source: str, shapes: Sequence[tuple[int, ...]] = ()) -> Any:
        for read in (int, float, json.loads):
            try:
                return read(source)
            except ValueError:
                pass
        path, member = _place(source)
        suffix = path.suffix.lower()
        if suffix in _PICKLES:
            if not self._trusts_pickles:
                raise ValueError(
                    "a pickle can run code; if this one is a scikit-learn model from someone "
                    "you trust, add --trust-pickles"
                )
            return require("joblib", "tables").load(path)
        if suffix in _TORCH_PICKLES:
            raise ValueError(
                "a pickle can run code; save tensors as .npy and models with torch.export"
            )
        if suffix == ".npy":
            with path.open("rb") as file:
                try:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                except (ValueError, TokenError) as error:
                    raise ValueError(f"it is not a whole .npy file of numbers: {error}") from None
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
        if suffix == ".safetensors":
            tensors = require("safetensors.torch", "files").load(path.read_bytes())
            return (
                next(iter(tensors.values()))
                if len(tensors) == 1 and not member
                else _member(tensors, member)
            )
        if path.name.lower().endswith((".onnx", ".onnx.gz")):
            self._files[path] = self._files.get(path) or api.load_onnx(path)
            return self._files[path]
        if suffix == ".pt2":
            return api.load_pt2(path)
        if suffix == ".py":
            sys.path.insert(0, str(path.resolve().parent))
            self._files[path] = self._files.get(path) or runpy.run_path(
                str(path), run_name=path.stem
            )
            return _member(self._files[path], member)
        if member:
            sys.path.insert(0, str(Path.cwd()))
            return _member(vars(importlib.import_module(str(path))), member)
        if not path.suffix:
            raise ValueError(f"expected {_FORMS}")
        return images.read(path, shapes, self._white_level())


def files_in(pairs: Sequence[str]) -> list[Path]:
    """Returns the paths that these values of `--bind` may read."""
    return [_place(pair.partition("=")[2])[0] for pair in pairs]


def _place(source: str) -> tuple[Path, str]:
    """Splits `file:member`, unless the colon is part of the file's name."""
    place, _, member = (source, "", "") if os.path.exists(source) else source.rpartition(":")
    return (Path(place), member) if place else (Path(source), "")


def _member(namespace: Mapping[str, Any], name: str) -> Any:
    public = [own for own in namespace if not own.startswith("_")]
    if name not in namespace:
        raise ValueError(nearest(name, public) or f"after a colon, name one of {', '.join(public)}")
    if isinstance(namespace[name], type):
        raise ValueError(f"{name} is a class; name an instance that has its weights")
    return namespace[name]
