"""Watches places inside a model as it runs, without editing it."""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

from dl2c_runtime.models.attention import FirstSoftmax


class Site(NamedTuple):
    """A place in a model that gives a tensor: its result, a layer, or attention scores."""

    layer: str | None  # None is the model's result
    attention: bool = False
    place: tuple[int, ...] = ()  # of one of several results: its position, and their number

    @property
    def module(self) -> str:
        """The name of the submodule that gives it, which is empty for the model itself."""
        return "" if self.place else self.layer or ""


# Takes the value at a site, and returns what to add to it, if anything.
Visit = Callable[[Site, Tensor], Tensor | None]


def describe(site: Site) -> str:
    kind = "attention" if site.attention else "result" if site.place else "layer"
    return "the output" if site.layer is None else f"{kind} {site.layer}"


def submodules(model: Any) -> dict[str, nn.Module]:
    return dict(model.named_modules(remove_duplicate=False)) if isinstance(model, nn.Module) else {}


def named_weight(name: str, model: Any, path: str | None) -> Tensor:
    weights = (
        dict(model.named_parameters(remove_duplicate=False)) if isinstance(model, nn.Module) else {}
    )
    if path not in weights:
        raise ValueError(
            f"model {name} has no weight {path}; it has {', '.join(weights) or 'none'}"
        )
    return weights[path]


def missing(name: str, model: Any, site: Site) -> ValueError:
    """Returns the error for a site that the model lacks, or that never ran."""
    known = submodules(model)
    if site.layer in known:
        return ValueError(
            f"{describe(site)} of model {name} never ran" + " a softmax" * site.attention
        )
    listed = ", ".join(filter(None, known)) or "none"
    return ValueError(f"model {name} has no layer {site.layer}; its layers are {listed}")


def watching(model: Any, sites: Iterable[Site], visit: Visit, edits: bool = False) -> ExitStack:
    """Calls `visit` at each site that the model has, until the returned stack is closed.

    `edits` says that `visit` may change values. A visit that only reads sees the edited ones.
    """
    sites = [site for site in sites if not site.module.startswith("[")]  # items of the result
    known, hooks = submodules(model) if sites else {}, ExitStack()
    for site in sites:
        module = known.get(site.module)
        if module is not None and (edits or not site.place):
            _Hook(site, visit).register(module, hooks, edits)
    return hooks


class _Hook:
    """Passes a site's value to `visit`. Unlike a closure, it can be pickled with the model."""

    def __init__(self, site: Site, visit: Visit) -> None:
        self._site, self._visit, self._active = site, visit, ExitStack()

    def register(self, module: nn.Module, hooks: ExitStack, edits: bool) -> None:
        if not self._site.attention:
            hooks.enter_context(module.register_forward_hook(self.on_output))
            return
        # The mode that is entered last sees a softmax first, and must be the first to end.
        hooks.enter_context(module.register_forward_pre_hook(self.on_entry, prepend=not edits))
        hooks.enter_context(
            module.register_forward_hook(self.on_exit, prepend=edits, always_call=True)
        )

    def on_output(self, module: nn.Module, inputs: Any, result: Any) -> Any:
        site = self._site
        own = declared_result(type(module).__name__, result, site) if site.place else result
        value = tensor_in(own, describe(site))
        addend = self._visit(site, value)
        if addend is None:
            return None
        if site.place:
            return _with_tensor(result, value + addend, site.layer or "", site.place[0])
        return _with_tensor(result, value + addend, _main_field(result))

    def on_entry(self, *_: Any) -> None:
        self._active.enter_context(FirstSoftmax(lambda scores: self._visit(self._site, scores)))

    def on_exit(self, *_: Any) -> None:
        self._active.close()


def field(result: Any, name: str) -> Any:
    """Returns the item or attribute of a model's result with that name, or None."""
    if isinstance(result, tuple | list) and name.startswith("["):  # as in `[1]`
        return next((x for place, x in enumerate(result) if name == f"[{place}]"), None)
    if name == "[0]":  # a lone result is the first
        return result
    if isinstance(result, Mapping):
        return result.get(name)
    return None if isinstance(result, Tensor) else getattr(result, name, None)


def declared_result(model: str, result: Any, site: Site) -> Any:
    """Returns one of several results: by name from a dict or an object, or else by position."""
    name, (position, count) = site.layer or "", site.place
    if isinstance(result, Tensor | tuple | list) and name not in getattr(result, "_fields", ()):
        items = [result] if isinstance(result, Tensor) else result
        if len(items) != count:
            raise ValueError(f"model {model} declares {count} results, but it gives {len(items)}")
        return items[position]
    found = field(result, name)
    if found is None:
        known = f"; it gives {', '.join(map(str, result))}" if isinstance(result, Mapping) else ""
        raise ValueError(f"model {model} gives no result named {name}{known}")
    return found


def tensor_in(result: Any, label: str) -> Tensor:
    """Returns the result itself, its `logits`, the scores beside a label, or its first item."""
    found = result if isinstance(result, Tensor) else field(result, _main_field(result))
    if found is None and isinstance(result, tuple) and result:
        found = result[0]
    if not isinstance(found, Tensor):
        raise TypeError(f"{label} must be a tensor or have `logits`, not {type(result).__name__}")
    return found


def is_label_and_scores(result: Any) -> bool:
    """Whether it is the pair that a classical ONNX classifier gives."""
    return isinstance(result, tuple) and getattr(result, "_fields", ()) == ("label", "scores")


def _main_field(result: Any) -> str:
    return "scores" if is_label_and_scores(result) else "logits"


def _with_tensor(result: Any, value: Tensor, name: str, position: int = 0) -> Any:
    """Returns `result`, with `value` under that name or at that position."""
    if isinstance(result, Tensor):
        return value
    if isinstance(result, tuple | list):
        names = getattr(result, "_fields", ())
        place = names.index(name) if name in names else position
        items = (*result[:place], value, *result[place + 1 :])
        return type(result)(*items) if names else items
    result = copy.copy(result)
    if isinstance(result, MutableMapping):
        result[name] = value
    else:
        object.__setattr__(result, name, value)
    return result
