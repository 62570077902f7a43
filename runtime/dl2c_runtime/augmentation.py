"""Rules that change a model's pre-activations as it runs."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from dl2c_runtime.env import Env
from dl2c_runtime.exported import Exported, Origin
from dl2c_runtime.models.calls import Call
from dl2c_runtime.models.layers import Site, describe, missing, submodules, watching
from dl2c_runtime.plan import Plan
from dl2c_runtime.signature import Input, Signature

# The attribute of a model that holds its attachments, so that they are copied and pickled with it.
_HOST = "_dl2c_host"
_ACTIVATIONS = (nn.Sigmoid, nn.Softmax, nn.LogSoftmax, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU)


@dataclass(frozen=True)
class Edit:
    """One change to a layer: the plan `addend` computes what is added to the output `target`."""

    target: str
    reads: Sequence[str]  # the model's own values that the addend depends on
    addend: Plan


@dataclass(repr=False)
class Augmentation(Exported):
    """The object that a generated module exports for each `augment`."""

    name: str
    signature: Signature
    host: Call
    edits: Sequence[Edit]
    backend: str
    origin: Origin

    def attach(self, model: nn.Module | None = None, /, **bindings: Any) -> "Attachment":
        """Puts the rule into the model's forward pass, until the result's `remove`.

        The model may also be given by its name in the spec. The other bindings are whatever the
        rule needs besides the model's own arguments; `update` changes them.
        """
        name = self.host.model
        model = bindings.pop(name, None) if model is None else model
        if not isinstance(model, nn.Module):
            raise TypeError(f"model {name} must be an nn.Module, not {type(model).__name__}")
        targets = {edit.target for edit in self.edits}
        for output in self.host.outputs:
            layer = submodules(model).get(output.site.module)
            if layer is None:
                raise missing(name, model, output.site)
            if output.key in targets and not output.attention and isinstance(layer, _ACTIVATIONS):
                raise ValueError(
                    f"{describe(output.site)} of model {name} is an activation; "
                    "a rule changes pre-activations, so name the layer before it"
                )
        return Attachment(self, model, bindings)

    @cached_property
    def sites_read_later(self) -> set[Site]:
        """The layers that an edit of another layer reads, whose values must therefore be kept."""
        sites = {output.key: output.site for output in self.host.outputs}
        return {sites[key] for x in self.edits for key in x.reads if sites[key] != sites[x.target]}

    def __repr__(self) -> str:
        return f"<augment {self.name}({self.signature})>"


class Attachment:
    """One augmentation on one model. In a `with` block, it is removed at the end."""

    def __init__(
        self, augmentation: Augmentation, model: nn.Module, bindings: dict[str, Any]
    ) -> None:
        self._rule, self._model = augmentation, model
        self._bindings: dict[str, Any] = {}
        self._env: Env | None = None  # set only while a forward pass runs
        self.update(**bindings)
        self._host = vars(model).get(_HOST) or _Host()
        self._host.rehook(model, [*self._host.attachments, self])

    def update(self, /, **bindings: Any) -> None:
        """Sets inputs, params and other models for the passes that follow."""
        self._rule.signature.check_names(self._rule.name, bindings)
        self._bindings |= bindings

    def remove(self) -> None:
        """Takes the rule out of the model's forward pass. A second call does nothing."""
        if self in self._host.attachments:
            self._host.rehook(self._model, [x for x in self._host.attachments if x is not self])

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _begin(self, model: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Binds the rule to the arguments of a forward pass that is about to start."""
        rule = self._rule
        opaque = {
            x.name for x in rule.signature.bindings if isinstance(x, Input) and x.kind == "any"
        }
        given = dict.fromkeys(opaque.intersection(rule.host.arguments)) | self._bindings
        keywords = rule.host.keywords
        first = len(rule.host.arguments) - len(keywords)
        own = list(inspect.signature(model.forward).parameters) if kwargs or keywords else []
        by_name = dict(zip(own, args, strict=False)) | kwargs
        by_place = dict(enumerate(args))
        by_place |= {place: kwargs[name] for place, name in enumerate(own) if name in kwargs}
        for place, name in enumerate(rule.host.arguments[:first]):
            # A keyword counts by its name in the spec, or else by its place in `forward`.
            if name in kwargs and name not in keywords:
                given[name] = kwargs[name]
            elif place in by_place:
                given[name] = by_place[place]
        for keyword, name in zip(keywords, rule.host.arguments[first:], strict=True):
            if keyword in by_name:
                given[name] = by_name[keyword]
        self._env = rule.signature.bind(rule.name, given | {rule.host.model: model})
        self._env.backend = rule.backend

    def _addends(self, site: Site, value: Tensor) -> list[Tensor]:
        """Returns what this rule adds to a layer that has just given `value`."""
        rule, env = self._rule, self._env
        outputs = {output.key: output for output in rule.host.outputs}
        if not any(output.site == site for output in outputs.values()):
            return []
        if env is None:
            raise RuntimeError(
                f"{rule.name} needs a call of the whole model, as in model(x), "
                f"but {describe(site)} ran outside one"
            )
        if any(key in env for key, output in outputs.items() if output.site == site):
            raise ValueError(f"{describe(site)} of model {rule.host.model} runs more than once")
        # An in-place activation may overwrite it next.
        self._record(site, value.clone() if site in rule.sites_read_later else value)
        addends = []
        for edit in rule.edits:
            if outputs[edit.target].site == site:
                for late in (outputs[key].site for key in edit.reads if key not in env):
                    raise ValueError(
                        f"{rule.name} is cyclic: it changes {describe(site)}, "
                        f"but reads {describe(late)}, which comes after it"
                    )
                edit.addend(env)
                addends.append(env["#addend"].reshape(value.shape).to(value.dtype))
        return addends

    def _record(self, site: Site, value: Tensor) -> None:
        for output in self._rule.host.outputs:
            if output.site == site and self._env is not None:
                self._env[output.key] = self._rule.host.checked(self._env, output, value)

    def _end(self, model: nn.Module, succeeded: bool) -> None:
        env, self._env = self._env, None
        for output in self._rule.host.outputs:
            if succeeded and env is not None and output.key not in env:
                raise missing(self._rule.host.model, model, output.site)


class _Host:
    """Hooks a model for all its attachments.

    Rules that edit the same layer then see the same value, and their addends are summed.
    """

    _layers: Mapping[Site, Tensor] = {}  # the edited values of the pass that is running

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []
        self._hooks = ExitStack()

    def rehook(self, model: nn.Module, attachments: list[Attachment]) -> None:
        self._hooks.close()
        self.attachments = attachments
        vars(model)[_HOST] = self
        if not attachments:
            del vars(model)[_HOST]
            return
        outputs = [(x._rule, output) for x in attachments for output in x._rule.host.outputs]
        edited = {x.site for rule, x in outputs if any(x.key == e.target for e in rule.edits)}
        # A model gives all its results at once, so those that are only read must be seen first.
        sites = sorted(dict.fromkeys(x.site for _, x in outputs), key=edited.__contains__)
        self._hooks.enter_context(model.register_forward_pre_hook(self._before, with_kwargs=True))
        self._hooks.enter_context(watching(model, sites, self._visit, edits=True))
        doubtful = {x.site for _, x in outputs if x.by_attribute}
        self._hooks.enter_context(watching(model, doubtful, self._keep))
        self._hooks.enter_context(model.register_forward_hook(self._after, always_call=True))

    def _before(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        for attachment in self.attachments:
            attachment._begin(model, args, kwargs)

    def _after(self, model: nn.Module, args: Any, result: Any) -> None:
        layers, self._layers = self._layers, {}
        for attachment in self.attachments:
            attachment._end(model, succeeded=result is not None)
        for attachment in self.attachments:
            attachment._rule.host.check_attributes(result, layers)

    def _keep(self, site: Site, value: Tensor) -> None:
        self._layers = {**self._layers, site: value}

    def _visit(self, site: Site, value: Tensor) -> Tensor | None:
        addends = [x for attachment in self.attachments for x in attachment._addends(site, value)]
        if not addends:
            return None
        total = sum(addends[1:], addends[0])
        for attachment in self.attachments:  # later layers' rules read the constrained value
            if site in attachment._rule.sites_read_later:
                attachment._record(site, value + total)
        return total
