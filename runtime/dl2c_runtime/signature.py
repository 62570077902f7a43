"""Checks what a caller binds against what the spec declares."""

import difflib
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dl2c_runtime import torch_internals
from dl2c_runtime.env import (
    BATCH,
    FIXED_DTYPES,
    Env,
    Shape,
    is_free_to_read,
    match_shape,
)
from dl2c_runtime.models.layers import Site, declared_result, tensor_in
from dl2c_runtime.probabilities import RangeCheck
from dl2c_runtime.records import Record

_MOST_FORMS = 64  # that a signature remembers
_NUMBERS = {"int": numbers.Integral, "bool": bool}
# What Hugging Face's tokenizers and collators put in a batch, which a spec need not declare.
_TOKENIZER_COLUMNS = frozenset(
    {"input_ids", "attention_mask", "token_type_ids", "position_ids", "special_tokens_mask"}
    | {"offset_mapping", "overflow_to_sample_mapping", "length", "labels"}
    | {"decoder_input_ids", "decoder_attention_mask"}
)


@dataclass(frozen=True)
class Model:
    """A model that a rule takes: a callable, or its outputs if the rule allows that."""

    name: str
    kind: str = "real"
    called_once: bool = False  # so its output can be bound in its place
    # Each declared result that is read: its name, its position, and the number of results.
    results: Sequence[tuple[str, int, int]] = ()
    # The text of each call, if it has several and a dict of their outputs can be bound.
    calls: Sequence[str] = ()
    default = None

    @property
    def output_keys(self) -> list[str]:
        """The keys of the model's outputs, for a caller that binds those in place of the model."""
        return [f"{self.name}.{name}" for name, *_ in self.results] or [*self.calls] or [self.name]

    def bind(self, env: Env, value: Any) -> None:
        if callable(value):
            env[self.name] = value
        elif self.calls:
            self._bind_calls(env, value)
        elif not self.called_once or value is None or isinstance(value, str | numbers.Number):
            hint = (
                "; its output can stand in only where a rule has no search, takes no `grad` "
                "through it, reads no layer, and calls it once or on inputs alone for one result"
            )
            raise TypeError(
                f"model {self.name} must be callable, not {type(value).__name__}"
                + hint * isinstance(value, Tensor | Mapping | tuple)
            )
        elif self.results:
            env[self.name] = {}  # so that `Call` looks under the other keys
            for key, (name, *place) in zip(self.output_keys, self.results, strict=True):
                if isinstance(value, Mapping) and key in value:  # as `project` names it
                    found = value[key]
                else:
                    found = declared_result(self.name, value, Site(name, place=tuple(place)))
                env[key] = tensor_in(found, f"result {name} of model {self.name}")
        else:
            env[self.name] = tensor_in(value, f"the output that stands for model {self.name}")

    def _bind_calls(self, env: Env, outputs: Any) -> None:
        if not isinstance(outputs, Mapping) or outputs.keys() != {*self.calls}:
            form = ", ".join(f'"{key}": ...' for key in self.calls)
            found = f"keys {list(outputs)}" if type(outputs) is dict else type(outputs).__name__
            raise TypeError(
                f"model {self.name} must be callable, or a dict with the output of each of its "
                f"calls, {{{form}}}, not {found}"
            )
        env[self.name] = {}
        for key, output in outputs.items():
            env[key] = tensor_in(output, key)


@dataclass(frozen=True)
class Input:
    """An input that a rule takes: a tensor with a batch axis, or anything if its kind is `any`."""

    name: str
    kind: str
    shape: Shape = ()
    passed_to: Sequence[str] = ()  # the models that take it, if nothing else reads it
    record: Record | None = None  # its fields, if it is a row of a table
    _check_range: RangeCheck = field(default_factory=RangeCheck, compare=False, repr=False)
    default = None

    def bind(self, env: Env, value: Any) -> None:
        if self.kind == "any":
            env.opaque = [*env.opaque, value]
            env[self.name] = value
            return
        if not isinstance(value, Tensor):
            raise TypeError(
                f"input {self.name} must be a tensor with a batch axis, not {type(value).__name__}"
            )
        match_shape(env, f"input {self.name}", value.shape, (BATCH, *self.shape))
        if value.device != env.place(value.device):
            raise ValueError(
                f"input {self.name} is on {value.device}, but the others are on {env.device}"
            )
        env[self.name] = _converted(f"input {self.name}", value, self.kind)
        self._check_range(f"input {self.name}", self.kind, env[self.name])
        if self.record:
            self._check_range.rows(f"input {self.name}", self.record, env[self.name])


@dataclass(frozen=True)
class Param:
    """A param that a rule takes: a number or a tensor, which all the samples share."""

    name: str
    kind: str
    shape: Shape = ()
    default: Any = None
    record: Record | None = None
    _default_tensor: list[Tensor] = field(default_factory=list, compare=False, repr=False)
    _check_range: RangeCheck = field(default_factory=RangeCheck, compare=False, repr=False)

    def bind(self, env: Env, value: Any) -> None:
        label = f"param {self.name}"
        if not self.shape and (type(value) is float or isinstance(value, numbers.Real)):
            if self.kind in _NUMBERS and not isinstance(value, _NUMBERS[self.kind]):
                raise TypeError(f"{label} must be {self.kind}, not {value!r}")
            if self.kind in ("prob", "logprob"):
                self._check_range(label, self.kind, torch.tensor(float(value), device="cpu"))
            env[self.name] = value
            return
        if value is self.default and self._default_tensor:
            value = self._default_tensor[0]
        elif not isinstance(value, Tensor):
            is_default, value = value is self.default, self._tensor(label, value)
            self._default_tensor.extend([value] * is_default)
        match_shape(env, label, value.shape, self.shape)
        env[self.name] = _converted(label, value, self.kind)
        self._check_range(label, self.kind, env[self.name])
        if self.record:
            self._check_range.rows(label, self.record, env[self.name])

    def _tensor(self, label: str, value: Any) -> Tensor:
        try:
            with torch.inference_mode(False):
                exact = None if self.kind in _NUMBERS else torch.float64
                return torch.as_tensor(value, dtype=exact)
        except (TypeError, ValueError, RuntimeError):
            kind = type(value).__name__
            raise TypeError(f"{label} must be a number or a tensor, not {kind}") from None


def _converted(label: str, value: Tensor, kind: str) -> Tensor:
    is_float = value.dtype.is_floating_point
    if value.dtype.is_complex or (is_float and kind in _NUMBERS and value.numel()):
        raise TypeError(f"{label} must be {kind}, not {value.dtype}")
    if kind in _NUMBERS:
        dtype = FIXED_DTYPES[kind]
        return value if value.dtype is dtype else value.to(dtype)
    return value if is_float else value.float()


def _is_spared(binding: Model | Input | Param, given: Mapping[str, Any]) -> bool:
    """Whether an input is needless, since only models whose outputs are bound would take it."""
    models = binding.passed_to if isinstance(binding, Input) else ()
    return bool(models) and all(model in given and not callable(given[model]) for model in models)


def _form(given: Mapping[str, Any]) -> tuple[Any, ...]:
    form: list[Any] = [*given]
    for x in given.values():
        has_shape = type(x) in torch_internals.ORDINARY_TYPES and not x.is_nested
        form += (x.shape, x.dtype, x.device) if has_shape else [type(x)]
    return tuple(form)


def _is_settled(binding: Model | Input | Param, value: Any) -> bool:
    """Whether every other value of the same form would be bound in the same way."""
    if isinstance(binding, Model):
        return True
    reads_values = binding.kind in ("any", "prob", "logprob") or binding.record
    return not reads_values and type(value) in (*torch_internals.ORDINARY_TYPES, float, int, bool)


class Signature:
    """The bindings of one rule. `bind` checks them, and puts them in a new `Env`."""

    def __init__(
        self,
        bindings: Sequence[Model | Input | Param],
        unused: Sequence[str] = (),
        columns: Sequence[tuple[str, str]] = (),
        least_sizes: Sequence[tuple[str, int]] = (),
        indices: Sequence[tuple[str, int | str, bool, bool]] = (),
    ) -> None:
        self.bindings = bindings
        self.models = [binding.name for binding in bindings if isinstance(binding, Model)]
        self.outputs = [key for x in bindings if isinstance(x, Model) for key in x.output_keys]
        self.inputs = [binding.name for binding in bindings if isinstance(binding, Input)]
        self.columns = columns  # the name and kind of each input of the spec, used or not
        self.known = {*(binding.name for binding in bindings), *unused}
        self._least_sizes, self._indices = least_sizes, indices
        # For each form of call: what its settled bindings gave, and the bindings that are left.
        self._forms: dict[tuple[Any, ...], tuple[Env, list[str], list[Model | Input | Param]]] = {}

    def check_names(self, rule: str, given: Mapping[str, Any]) -> None:
        """Raises for a name that the spec does not declare, unless it is a tokenizer's column."""
        if self.known.issuperset(given):
            return
        # Ignoring a column would hide a misspelling only of a name that has a default.
        optional = [x.name for x in self.bindings if x.default is not None and x.name not in given]
        for name in (name for name in given if name not in self.known):
            is_column = isinstance(given[name], Tensor | list)
            close = difflib.get_close_matches(name, optional, n=1, cutoff=0.8)
            if is_column and name in _TOKENIZER_COLUMNS and not close:
                continue
            close = close or difflib.get_close_matches(name, sorted(self.known), n=1)
            hint = f"did you mean {close[0]}?" if close else f"it takes {self}"
            if is_column and not close:
                hint += f". To pass it and have it ignored, declare `input {name}: any`"
            raise TypeError(f"{rule} has no binding named {name}; {hint}")

    def bind(self, rule: str, given: Mapping[str, Any]) -> Env:
        """Checks the bindings. What their types and shapes decide is checked once for each form."""
        if torch_internals.is_observed():
            return self._bind_all(rule, given)
        form = _form(given)
        if form not in self._forms:
            env = self._bind_all(rule, given)
            self._remember(form, given, env)
            return env
        settled, names, rest = self._forms[form]
        env = settled.holding(settled)
        for name in names:
            env[name] = given[name]
        for binding in rest:
            binding.bind(env, given.get(binding.name, binding.default))
        if self._least_sizes:
            self._check_sizes(rule, env)
        return env

    def is_settled(self, given: Mapping[str, Any]) -> bool:
        """Whether this form has been bound, and its inputs and params need no further check."""
        known = self._forms.get(_form(given))
        return known is not None and all(
            isinstance(x, Model) or x.kind == "any" or x.name not in given for x in known[2]
        )

    def _remember(self, form: tuple[Any, ...], given: Mapping[str, Any], bound: Env) -> None:
        settled, names, rest = Env(), [], []
        for binding in self.bindings:
            value = given.get(binding.name, binding.default)
            if binding.name not in bound:
                continue
            if bound[binding.name] is not value or not _is_settled(binding, value):
                rest.append(binding)
                continue
            binding.bind(settled, value)
            if binding.name in given:
                names.append(binding.name)
                del settled[binding.name]  # so that the caller's tensors and models can be freed
        if len(self._forms) >= _MOST_FORMS:
            self._forms = {}
        self._forms[form] = settled, names, rest

    def _bind_all(self, rule: str, given: Mapping[str, Any]) -> Env:
        self.check_names(rule, given)
        env = Env()
        for binding in self.bindings:
            if binding.name in given or binding.default is not None:
                binding.bind(env, given.get(binding.name, binding.default))
            elif not _is_spared(binding, given):
                absent = [x for x in self.bindings if x.name not in given and x.default is None]
                missing = [x.name for x in absent if not _is_spared(x, given)]
                raise TypeError(f"{rule} is missing {', '.join(missing)}; it takes {self}")
        self._check_sizes(rule, env)
        return env

    def _check_sizes(self, rule: str, env: Env) -> None:
        for size, least in self._least_sizes:
            if env.get(size, least) < least:
                raise ValueError(
                    f"{rule} indexes size {size}, so it must be at least {least}, not {env[size]}"
                )

    def check_indices(self, env: Env, loss: Tensor) -> None:
        """Raises for an index that is out of range where the rule uses it.

        On a GPU the check would wait, so it is skipped, and such a sample's loss is NaN.
        """
        for name, length, from_end, always in (
            self._indices if self._indices and is_free_to_read(loss) else ()
        ):
            size = env.get(length) if isinstance(length, str) else length
            values = env[name] if isinstance(env[name], Tensor) else torch.as_tensor(env[name])
            if size is None or not values.numel():
                continue
            least, (low, high) = -size if from_end else 0, values.aminmax()
            if least <= low.item() and high.item() < size:
                continue
            role = "input" if name in self.inputs else "param"
            if not always:
                values = values[loss.isnan() if role == "input" else loss.isnan().any()]
            for value in values[(values < least) | (values >= size)][:1].tolist():
                raise ValueError(
                    f"{role} {name} must be from 0 to {size - 1}, but it holds {value}"
                )

    def __str__(self) -> str:
        return ", ".join(
            binding.name if binding.default is None else f"{binding.name}={binding.default}"
            for binding in self.bindings
        )
