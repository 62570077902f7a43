"""Calls the user's models, and reads their layers and weights."""

import math
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from dl2c_runtime.env import BATCH, Env, Shape, match_shape
from dl2c_runtime.models.copies import source_of
from dl2c_runtime.models.layers import (
    Site,
    declared_result,
    describe,
    field,
    is_label_and_scores,
    missing,
    named_weight,
    tensor_in,
    watching,
)
from dl2c_runtime.pages import cloned
from dl2c_runtime.probabilities import RangeCheck, refuse_probabilities
from dl2c_runtime.torch_internals import CHILDREN, PARAMETERS

# What torch says when a layer that takes [batch, features] gets [batch].
_LACKS_AN_AXIS = re.compile(
    r"shapes cannot be multiplied|size mismatch|got 1D input|too many indices for tensor of "
    r"dimension 1|Dimension out of range \(expected to be in range of \[-1, 0\]"
)


@dataclass(frozen=True)
class Output:
    """One tensor that a rule reads from a model: its result, a layer, an attention or a weight."""

    key: str
    shape: Shape
    layer: str | None = None  # None is the model's result
    attention: bool = False
    flat: bool = False  # a layer or weight of any shape, read as a vector
    normalised: bool = False  # the rule takes its softmax
    kind: str = "real"  # as the spec declares it
    place: Sequence[int] = ()  # among several declared results: its position, and their number
    by_attribute: bool = False  # the spec writes `.name`, which might mean a layer or a field

    @cached_property
    def site(self) -> Site:
        return Site(self.layer, self.attention, tuple(self.place))


class Call:
    """The step of a plan that runs a model once, and checks the outputs that the rule reads."""

    def __init__(
        self,
        model: str,
        arguments: Sequence[str],
        outputs: Sequence[Output],
        lead: int = 0,
        keywords: Sequence[str] = (),
    ) -> None:
        """`lead` counts the quantifier axes after the batch axis. The model sees them as batch.

        The last arguments are passed by name, one for each of the `keywords`. The keyword "" passes
        its argument by position, and "-" passes None in its place.
        """
        self.keywords = keywords
        self.model, self.arguments, self.outputs, self.lead = model, arguments, outputs, lead
        self._sites = {output.site for output in outputs if output.layer is not None}
        self._labels = {x.key: f"{describe(x.site)} of model {model}" for x in outputs}
        self._computed = any(key.startswith("%") for key in arguments)
        self._gave_logits: dict[str, object] = {}  # the last model that passed, for each output
        self._range_checks = {output.key: RangeCheck() for output in outputs}

    def __call__(self, env: Env) -> None:
        model = env[self.model]
        if not callable(model):  # the caller has made this call already
            for output in self.outputs:
                env[output.key] = self.checked(env, output, self._bound_output(env, output))
            return
        self.run(env, [env[key] for key in self.arguments], env.runner)

    @property
    def is_simple(self) -> bool:
        """Whether the rule reads one output, whose shape and dtype are all that is checked."""
        output, *others = self.outputs
        return not (others or self.lead or output.flat or output.kind in ("prob", "logprob"))

    def unchecked(self, env: Env) -> Tensor:
        """Puts the output of a simple call in `env` and returns it. The caller must check it."""
        model, output = env[self.model], self.outputs[0]
        if callable(model):
            (value,) = self.forward(model, [*map(env.__getitem__, self.arguments)])
        else:
            value = self._bound_output(env, output)
        if not output.shape and value.shape[1:] == (1,):  # as `checked` does, for the next model
            value = value.squeeze(1)
        env[output.key] = value
        return value

    def _bound_output(self, env: Env, output: Output) -> Tensor:
        if isinstance(bound := env[self.model], Tensor):
            return bound
        return env[f"{self.model}.{output.layer}" if output.place else output.key]

    def run(self, env: Env, arguments: Sequence[Any], runner: Callable[..., Any] | None) -> None:
        """Calls the model, or `runner` in its place, and puts the outputs in `env`."""
        model = env[self.model]
        if self._computed:
            arguments = [
                _in_precision_of(model, value) if key.startswith("%") else value
                for key, value in zip(self.arguments, arguments, strict=True)
            ]
        if narrow := env.model_dtypes:
            pairs = zip(self.arguments, arguments, strict=True)
            arguments = [x.to(narrow[key]) if key in narrow else x for key, x in pairs]
        lead = arguments[0].shape[: 1 + self.lead] if self.lead else ()
        if lead:
            arguments = [argument.flatten(0, self.lead) for argument in arguments]
        values = runner(self, model, arguments) if runner else self.forward(model, arguments)
        for output, value in zip(self.outputs, values, strict=True):
            env[output.key] = self.checked(env, output, value, lead)

    def forward(self, model: Any, arguments: Sequence[Any]) -> list[Tensor]:
        """Runs the model, and returns a tensor for each of the outputs."""
        layers: dict[Site, Any] = {}
        if self._sites:
            result = self._with_layers(model, arguments, layers)
        elif isinstance(result := self._result(model, arguments), Tensor):
            return [result] * len(self.outputs)
        values = [result if x.layer is None else layers[x.site] for x in self.outputs]
        return [tensor_in(x, label) for x, label in zip(values, self._labels.values(), strict=True)]

    def _result(self, model: Any, arguments: Sequence[Any]) -> Any:
        # A model may write to its arguments, which the rule and the caller go on using.
        own = [cloned(x) if isinstance(x, Tensor) else x for x in arguments]
        try:
            return called(model, own, self.keywords)
        except (RuntimeError, IndexError, ValueError) as error:
            hint = scalar_hint(self.model, arguments, error) or _type_hint(model, arguments, error)
            if not hint:
                raise
            shapes = " and ".join(str(list(x.shape)) for x in arguments if isinstance(x, Tensor))
            message = f"model {self.model} fails on an input of shape {shapes}: {error}{hint}"
            raise type(error)(message) from error

    def _with_layers(self, model: Any, arguments: Sequence[Any], found: dict[Site, Any]) -> Any:
        """Runs the model and collects its layers.

        A layer is the output of the submodule of that name, or else a field of the result.
        """
        thread, originals = threading.get_ident(), dict[Site, Tensor]()

        def keep(site: Site, value: Tensor) -> None:
            if threading.get_ident() != thread:  # another thread is running the same model
                return
            if site in found:
                raise ValueError(f"{describe(site)} of model {self.model} runs more than once")
            originals[site] = value
            found[site] = value.clone()  # an in-place activation may overwrite it next

        with watching(model, self._sites, keep):
            result = self._result(model, arguments)
        if is_label_and_scores(result):  # `.label` is the result, even if a node shares the name
            for site in (x.site for x in self.outputs if x.by_attribute):
                if site.layer in result._fields:
                    found[site] = originals[site] = getattr(result, site.layer or "")
        self.check_attributes(result, originals)
        for site in self._sites:
            if site.place:
                found[site] = declared_result(self.model, result, site)
            elif site not in found:
                found[site] = field(result, site.layer or "")
            if found[site] is None:
                raise missing(self.model, model, site)
        return result

    def check_attributes(self, result: Any, layers: Mapping[Site, Tensor]) -> None:
        """Refuses `.name` where a submodule and a field of the result give different tensors."""
        for output in self.outputs:
            name = output.layer or ""
            other = field(result, name) if output.by_attribute and output.site in layers else None
            if other is not None and other is not layers[output.site]:
                raise ValueError(
                    f"`.{name}` has two readings, since model {self.model} has both a submodule "
                    f'and a result of that name; write `.layer("{name}")` for the submodule, '
                    f"or declare the results, as in `model {self.model} -> (..., {name}: real)`"
                )

    def checked(self, env: Env, output: Output, tensor: Tensor, lead: Sequence[int] = ()) -> Tensor:
        """Returns the tensor in the output's declared shape, or raises if it does not fit."""
        label = self._labels[output.key]
        if not tensor.dtype.is_floating_point:
            raise TypeError(f"{label} must be a float tensor, not {tensor.dtype}")
        if tensor.ndim <= len(output.shape) and env.get(BATCH) == math.prod(lead) == 1:
            tensor = _with_squeezed_axes(tensor, output.shape)
        if output.flat or (not output.shape and tensor.shape[1:] == (1,)):
            tensor = tensor.reshape(len(tensor), *[math.prod(tensor.shape[1:])] * output.flat)
        match_shape(env, label, tensor.shape, (math.prod(lead) if lead else BATCH, *output.shape))
        env.place(tensor.device)
        # This check waits for the device, so it runs only once for each module or function.
        if output.normalised:
            source = identity(env[self.model])
            if source != self._gave_logits.get(output.key) and refuse_probabilities(
                self.model, tensor
            ):
                self._gave_logits[output.key] = source
        if output.kind in ("prob", "logprob") and not env.runner:  # a search's steps skip it
            self._range_checks[output.key](label, output.kind, tensor, identity(env[self.model]))
        return tensor.unflatten(0, lead) if lead else tensor


@dataclass(frozen=True)
class Weight:
    """The step of a plan that reads one of a model's parameters."""

    model: str
    output: Output

    def __call__(self, env: Env) -> None:
        model, output = env[self.model], self.output
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model {self.model} must be an nn.Module, since the rule reads its weights"
            )
        weight = named_weight(self.model, model, output.layer)
        weight = weight.flatten() if output.flat else weight
        match_shape(env, f"weight {output.layer} of model {self.model}", weight.shape, output.shape)
        env.place(weight.device)
        env[output.key] = weight


def called(model: Any, arguments: Sequence[Any], keywords: Sequence[str]) -> Any:
    """Returns the model's result, with the last arguments passed under these names.

    If the model refuses an integer tensor, it is called again with that tensor as reals.
    """
    try:
        if not keywords:
            return model(*arguments)
        pairs = list(
            zip([""] * (len(arguments) - len(keywords)) + [*keywords], arguments, strict=True)
        )
        placed = [None if key else x for key, x in pairs if key in ("", "-")]
        return model(*placed, **{key: x for key, x in pairs if key not in ("", "-")})
    except RuntimeError as error:
        # An embedding wants integers as they are, and a dense layer wants them as reals.
        if not (re.search(r"(?i)\blong", str(error)) and any(map(_is_whole, arguments))):
            raise
    reals = [_in_precision_of(model, x.float()) if _is_whole(x) else x for x in arguments]
    return called(model, reals, keywords)


def _with_squeezed_axes(tensor: Tensor, shape: Shape) -> Tensor:
    """Undoes a model's `squeeze()`, which also drops the batch axis of a single sample."""
    squeezed = [size for size in shape if size != 1]
    sizes = [size for size in shape if isinstance(size, int)]
    return tensor.reshape(1, *sizes) if [*tensor.shape] == squeezed else tensor


def scalar_hint(model: str, arguments: Sequence[Any], error: Exception) -> str:
    """Returns the remedy if the error says that a model wants a vector for a scalar, or else ""."""
    has_scalar = any(isinstance(x, Tensor) and x.ndim == 1 for x in arguments)
    is_torchs = type(error) in (RuntimeError, IndexError, ValueError)
    if not (has_scalar and is_torchs and _LACKS_AN_AXIS.search(str(error))):
        return ""
    return (
        "; a scalar reaches a model with shape [batch], so if it needs [batch, 1], "
        f"write `{model}([t])` in place of `{model}(t)`"
    )


def _type_hint(model: Any, arguments: Sequence[Any], error: Exception) -> str:
    """Returns the remedy if the error comes from reals of another type than the model's, or ""."""
    weight = first_weight(model)
    if weight is None or type(error) is not RuntimeError or "type" not in str(error):
        return ""
    reals = (x.dtype for x in arguments if isinstance(x, Tensor) and x.is_floating_point())
    other = next((dtype for dtype in reals if dtype is not weight.dtype), None)
    return f"; it got {other}, so convert the data with `.to({weight.dtype})`" if other else ""


def _is_whole(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.dtype is torch.int64


def first_weight(model: Any) -> Tensor | None:
    """Returns a module's first floating-point parameter, or None if it has none or is no module."""
    if not isinstance(model, nn.Module):
        return None
    # It is asked several times in a call, and `parameters()` is slow to start.
    for module in (model, next(iter(getattr(model, CHILDREN).values()), None)):
        for weight in getattr(module, PARAMETERS).values() if module is not None else ():
            if weight is not None and weight.is_floating_point():
                return weight
    return next((weight for weight in model.parameters() if weight.is_floating_point()), None)


def input_dtypes(model: Any, arguments: int) -> Sequence[torch.dtype] | None:
    """Returns the types to which a model casts its arguments, or None if it does not say.

    An ONNX model says so. `arguments` is the number of arguments that it is called with.
    """
    return model.dl2c_input_dtypes(arguments) if _casts(model) else None


def _casts(model: Any) -> bool:
    return hasattr(type(model), "dl2c_input_dtypes")


def _in_precision_of(model: Any, value: Tensor) -> Tensor:
    """Casts a real tensor to the type of the model's weights, unless the model casts for itself."""
    weight = first_weight(model) if value.is_floating_point() and not _casts(model) else None
    return value if weight is None else value.to(weight.dtype)


def identity(model: Any) -> object:
    """Returns a key that recognises the model in later calls, and does not keep it alive."""
    if type(model) in (FunctionType, MethodType):
        return model.__code__
    return (id(source_of(model)), type(model)) if callable(model) else Tensor
