"""Copies the structure of a module, in eval mode, so that the copy shares its weights."""

import copy
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from dl2c_runtime.torch_internals import (
    BUFFERS,
    CHILDREN,
    COMPILED_CALL,
    COMPILED_CHILD,
    PARAMETERS,
    NormLayer,
)

SOURCE = "_dl2c_source"  # the attribute of a copy that holds the module it was made from
UNCHANGING = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, OrderedDict, defaultdict, list, set}
_REGISTERS = frozenset(vars(nn.Module()))  # the attributes that every module has


def source_of(model: Any) -> Any:
    """Returns the caller's own module, given a copy of it. Anything else is returned as it is."""
    return vars(model).get(SOURCE, model) if isinstance(model, nn.Module) else model


def local_model(model: Any) -> Any:
    """Returns the model without the wrapper that would make each pass talk to other processes."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


class Copier:
    """Copies models so that a forward pass cannot change the originals. Weights are shared.

    `may_hide_modules` becomes true if a copy might still call a module that was not copied.
    """

    def __init__(self, roots: Sequence[nn.Module] = ()) -> None:
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._roots = list(roots)
        self._owned: set[int] | None = None  # the ids of their modules and attributes, on demand
        self.may_hide_modules = False

    def model(self, model: Any) -> Any:
        """Returns a copy of a module or of its method. Any other callable is returned as it is."""
        model = local_model(model)
        owner = model.__self__ if isinstance(model, MethodType) else model
        if isinstance(owner, nn.Module) and SOURCE in vars(owner):
            return model
        if not isinstance(owner, nn.Module) or is_sharded_module(owner):
            self.may_hide_modules = True
            return model
        self._roots, self._owned = [*self._roots, owner], None
        return self.value(model)

    def value(self, value: Any) -> Any:
        """Returns a copy that a forward pass may change without changing the original."""
        kind = type(value)
        if kind in UNCHANGING:
            return value
        if id(value) in self._copies:  # what two attributes share, their copies share too
            return self._copies[id(value)]
        if kind in _CONTAINERS:
            twin = self._copies[id(value)] = value.copy()
            for key, item in list(
                enumerate(twin) if kind is list else () if kind is set else twin.items()
            ):
                if type(item) not in UNCHANGING:
                    twin[key] = self.value(item)
        elif isinstance(value, nn.Module):
            self._module(value)
        elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            is_weight = isinstance(value, nn.Parameter)
            self._copies[id(value)] = value.detach() if is_weight else value.detach().clone()
        elif kind is tuple:
            return tuple([self.value(item) for item in value])
        elif callable(value):
            self.may_hide_modules = True
            return self._function(value)
        return self._copies.get(id(value), value)

    def _function(self, function: Any) -> Any:
        """Copies a hook, so that whatever it writes goes to the model's copy, which reads it."""
        if type(function) is MethodType and isinstance(function.__self__, nn.Module):
            return MethodType(function.__func__, self.value(function.__self__))
        if type(function) is partial:
            keywords = {name: self._if_owned(x) for name, x in function.keywords.items()}
            return partial(
                self.value(function.func), *map(self._if_owned, function.args), **keywords
            )
        if type(function) is not FunctionType or not function.__closure__:
            return function
        cells = list(function.__closure__)
        for place, cell in enumerate(cells):
            with suppress(ValueError):  # its variable has no value yet
                # A hook from outside the model that names it wants to see the model itself.
                held, name = cell.cell_contents, function.__code__.co_freevars[place]
                is_outside = isinstance(held, nn.Module) and name != "self"
                if not is_outside and (own := self._if_owned(held)) is not held:
                    cells[place] = CellType(own)
        twin = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
        )
        twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
        return twin

    def _if_owned(self, value: Any) -> Any:
        """Returns the copy, if the value is a module of the model or an attribute of one."""
        if self._owned is None:
            modules = [module for root in self._roots for module in root.modules()]
            self._owned = {id(x) for module in modules for x in (module, *vars(module).values())}
        is_owned = id(value) in self._owned and (
            isinstance(value, nn.Module) or not callable(value)
        )
        return self.value(value) if is_owned else value

    def state(self, module: nn.Module) -> dict[str, Any]:
        """Returns the attributes of a copy in eval mode."""
        # The flag is set directly, since an overridden train() may do more, such as merge weights.
        changes: dict[str, Any] = {"training": False}
        if isinstance(module, NormLayer):  # it writes no buffer in eval mode
            self._copies |= {id(x): x for x in getattr(module, BUFFERS).values()}
        elif isinstance(module, nn.RNNBase):  # cuDNN differentiates it only in training mode
            self._copies |= {id(x): x for x in getattr(module, PARAMETERS).values()}
            changes = {"training": True, "dropout": 0.0}
        state = vars(module).copy()
        for name, value in state.items():  # most are plain, or hold no hooks yet
            if (kind := type(value)) not in UNCHANGING:
                state[name] = kind() if name in _REGISTERS and not value else self.value(value)
        # A wrapper would talk to other processes, or run compiled code that holds the original.
        if isinstance(module, nn.parallel.DistributedDataParallel):
            changes["forward"] = state[CHILDREN]["module"].__call__
            # A call that is already under way has the wrapper's own `forward`.
            changes |= {"require_backward_grad_sync": False, "require_forward_param_sync": False}
        elif COMPILED_CHILD in state[CHILDREN]:
            changes["forward"] = state[CHILDREN][COMPILED_CHILD].__call__
        state.pop(COMPILED_CALL, None)
        return state | changes

    def _module(self, module: nn.Module) -> None:
        self.may_hide_modules |= not type(module).__module__.startswith("torch.nn.")
        if isinstance(module, torch.jit.ScriptModule):  # its state is not in Python
            twin: nn.Module = copy.deepcopy(module).eval()
            self._copies[id(module)] = twin
        elif keeps_its_state(module):
            self.may_hide_modules = True
            return
        else:
            twin = self._copies[id(module)] = object.__new__(type(module))
            vars(twin).update(self.state(module))
        vars(twin)[SOURCE] = module


def keeps_its_state(module: nn.Module) -> bool:
    """Whether the module's attributes cannot be swapped: it is lazy, scripted or sharded."""
    is_special = isinstance(module, LazyModuleMixin | torch.jit.ScriptModule)
    return is_special or is_sharded_module(module)


def is_sharded_module(module: nn.Module) -> bool:
    """Whether FSDP manages the module."""
    is_loaded = "torch.distributed.fsdp" in sys.modules
    return is_loaded and any(".fsdp." in base.__module__ for base in type(module).__mro__)


class InPlaceCopier(Copier):
    """Copies only plain attributes, since another thread may be training the modules meanwhile."""

    def value(self, value: Any) -> Any:
        return value if isinstance(value, nn.Module | nn.Parameter) else super().value(value)
