"""Holds the values and settings of one call of a rule, with small helpers for batched tensors."""

from collections.abc import Callable, Mapping, Sequence, Sized
from types import MappingProxyType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from dl2c_runtime.torch_internals import CPU as CPU
from dl2c_runtime.torch_internals import is_functorch_active

Shape: TypeAlias = Sequence[int | str]

BATCH = "#batch"  # the name of the batch size, among the other sizes
HALVES = (torch.float16, torch.bfloat16)
# The kinds whose dtype does not follow the precision of the call.
FIXED_DTYPES = {"bool": torch.bool, "int": torch.int64, "wide": torch.float64}


class Env(dict[str, Any]):
    """The values that the steps of a plan read and write, by key.

    Bindings and sizes go by their names in the spec. Every other key holds a character that no
    such name can: `z*` is a searched variable, `N(x)` a model's output, `%risk` a value that one
    step computes for another, and `#loss` one that the runtime itself reads or gives. Only the
    compiler chooses what follows a `#`.
    """

    backend = "torch"
    device = CPU
    dtype: torch.dtype | None = None  # a search's precision, for stages that read no real input
    # Some values are held in `widest`. This has, by key, the narrower type that models get them in.
    model_dtypes: Mapping[str, torch.dtype] = MappingProxyType({})
    widest = torch.float32
    opaque: Sequence[Any] = ()  # the inputs of kind `any`, which are not checked
    wants_slopes = True  # false once a search has found that the models give no gradient
    # A search may set this, to run something else for a model: (call, model, arguments) -> outputs.
    runner: Callable[[Any, Any, Sequence[Any]], Sequence[Any]] | None = None

    @property
    def batch(self) -> int:
        """The batch size. Until a tensor gives it, it is the length of an opaque input, or 1."""
        if BATCH not in self:
            sized = [
                x for x in self.opaque if isinstance(x, Sized) and not isinstance(x, str | dict)
            ]
            return len(sized[0]) if sized else 1
        return self[BATCH]

    @property
    def is_placed(self) -> bool:
        return "device" in self.__dict__

    def place(self, device: torch.device) -> torch.device:
        """Sets the device of the call unless it is already set, and returns the call's device."""
        return self.__dict__.setdefault("device", device)

    def holding(self, values: Mapping[str, Any]) -> "Env":
        """Returns an env for the same call, with only these values."""
        twin = Env(values)
        twin.__dict__.update(self.__dict__)
        return twin

    def updated(self, values: Mapping[str, Any]) -> "Env":
        """Returns a copy, with these values added or replaced."""
        return self.holding(self | dict(values))


def match_shape(env: Env, name: str, shape: Sequence[int], expected: Shape) -> None:
    """Checks a shape, and records each size that it is the first to give."""
    if len(shape) == len(expected):
        for size, wanted in zip(shape, expected, strict=True):
            if size != (wanted if type(wanted) is int else env.setdefault(wanted, size)):  # type: ignore[arg-type]
                break
        else:
            return
    named = [size for size in expected if isinstance(size, str) and size in env]
    known = " and ".join(f"{size} = {env[size]}" for size in dict.fromkeys(named))
    wanted_text = f"[{', '.join(map(str, expected))}]" + (f" with {known}" if known else "")
    hint = (
        "; the batch axis comes first"
        if len(shape) == len(expected) - 1 and BATCH in expected
        else ""
    )
    raise ValueError(
        f"{name} must have shape {wanted_text.replace(BATCH, 'batch')}, not {list(shape)}{hint}"
    )


def seeded(seed: int | None, device: torch.device) -> torch.Generator | None:
    """Returns a generator with this seed, or None, which stands for torch's global one."""
    return None if seed is None else torch.Generator(device).manual_seed(seed)


def widened(tensor: Tensor) -> Tensor:
    """Returns a half-precision tensor as float32, and any other as it is."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshapes a vector of one value for each sample, so that it broadcasts against `like`."""
    return values.view(values.shape + (1,) * (like.ndim - 1))


def rows(tensor: Tensor) -> Tensor:
    """Returns the tensor as a matrix, with each sample's elements in one row."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None]


def taken(tensor: Tensor, chosen: Tensor) -> Tensor:
    """Returns the chosen rows. A tensor that only repeats one row is expanded, not copied."""
    if len(tensor) == 1 or tensor.stride(0) == 0:
        return tensor[:1].expand(len(chosen), *tensor.shape[1:])
    return tensor.index_select(0, chosen)


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python can branch on the tensor's values: it is on the CPU, and outside `vmap`."""
    return tensor.is_cpu and not is_functorch_active()
