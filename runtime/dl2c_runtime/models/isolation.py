"""Lets a search run the caller's models in eval mode, and leave no trace on them.

A module that is bound is never touched: the search runs a copy of its structure that shares its
weights. A module that only shows itself by being called, as behind a plain function, is borrowed
and then put back.
"""

import copy
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.lazy import LazyModuleMixin

Outcome = TypeVar("Outcome")
_SOURCE = "_dl2c_source"  # the attribute of a copy that holds the module it was made from
_UNCHANGING = {bool, int, float, str, type(None)}
_DICTS, _BLANKS = {dict, OrderedDict, defaultdict}, {dict, OrderedDict, set}


def isolated(
    models: Mapping[str, Any], device: torch.device, work: Callable[[dict[str, Any]], Outcome]
) -> Outcome:
    """Calls `work` with stand-ins for the models, by name, and returns what it returns.

    Gradients are off inside, but can be turned on. This is no context manager, because Ctrl-C can
    strike before one's exit has begun.
    """
    borrower, had_gradients = _Borrower(), torch.is_grad_enabled()
    try:
        try:
            with ExitStack() as modes:
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.no_grad())
                if device.type != "meta" and torch.is_autocast_enabled(device.type):
                    # A cast that autocast cached here would have no gradient in the caller's pass.
                    dtype = torch.get_autocast_dtype(device.type)
                    modes.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
                copier = _Copier()
                stand_ins = {name: copier.model(model) for name, model in models.items()}
                if copier.may_hide_modules:
                    borrower.watch()
                return work(stand_ins)
        finally:
            borrower.put_back()
    finally:  # again, in case the first attempt was the one interrupted
        borrower.put_back()
        torch.set_grad_enabled(had_gradients)


def source_of(model: Any) -> Any:
    """The caller's own model, given its stand-in."""
    return vars(model).get(_SOURCE, model) if isinstance(model, nn.Module) else model


def local_model(model: Any) -> Any:
    """The model without the wrapper that would make each pass talk to other processes."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the id of the original
        self.may_hide_modules = False

    def model(self, model: Any) -> Any:
        model = local_model(model)
        owner = model.__self__ if isinstance(model, MethodType) else model
        if isinstance(owner, nn.Module) and _SOURCE in vars(owner):
            return model
        if not isinstance(owner, nn.Module) or is_sharded_module(owner):
            self.may_hide_modules = True
            return model
        return self.value(model)

    def value(self, value: Any) -> Any:
        """A value that a forward pass may change, with nothing of the caller's changing too."""
        kind = type(value)
        if kind in _UNCHANGING:
            return value
        if kind in _DICTS or kind is set:
            twin = value.copy()
            if twin and kind is not set:
                twin.update([(key, self.value(item)) for key, item in twin.items()])
            return twin
        if kind is list or kind is tuple:
            return kind([self.value(item) for item in value])
        if kind is MethodType and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self.value(value.__self__))
        if kind is partial:
            return partial(self.value(value.func), *self.value(value.args), **value.keywords)
        if id(value) not in self._copies:
            if isinstance(value, nn.Module):
                self._module(value)
            elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                is_weight = isinstance(value, nn.Parameter)
                self._copies[id(value)] = value.detach() if is_weight else value.detach().clone()
            else:
                self.may_hide_modules |= callable(value)
        return self._copies.get(id(value), value)

    def state(self, module: nn.Module) -> dict[str, Any]:
        """The attributes of a copy in eval mode."""
        # The flag is set directly, since an overridden train() may do more, such as merge weights.
        changes: dict[str, Any] = {"training": False}
        if isinstance(module, _NormBase):  # it writes no buffer in eval mode
            self._copies |= {id(x): x for x in module._buffers.values()}
        elif isinstance(module, nn.RNNBase):  # cuDNN differentiates it only in training mode
            self._copies |= {id(x): x for x in module._parameters.values()}
            changes = {"training": True, "dropout": 0.0}
        state = vars(module).copy()
        for name, value in state.items():  # most are plain, or hold no hooks yet
            if (kind := type(value)) not in _UNCHANGING:
                state[name] = kind() if kind in _BLANKS and not value else self.value(value)
        # A wrapper would talk to other processes, or run compiled code that holds the original.
        if isinstance(module, nn.parallel.DistributedDataParallel):
            changes["forward"] = state["_modules"]["module"].__call__
            # A call that is already under way has the wrapper's own `forward`.
            changes |= {"require_backward_grad_sync": False, "require_forward_param_sync": False}
        elif "_orig_mod" in state["_modules"]:
            changes["forward"] = state["_modules"]["_orig_mod"].__call__
        state.pop("_compiled_call_impl", None)
        return state | changes

    def _module(self, module: nn.Module) -> None:
        self.may_hide_modules |= not type(module).__module__.startswith("torch.nn.")
        if isinstance(module, torch.jit.ScriptModule):  # its state is not in Python
            twin: nn.Module = copy.deepcopy(module).eval()
            self._copies[id(module)] = twin
        elif _keeps_its_state(module):
            self.may_hide_modules = True
            return
        else:
            twin = self._copies[id(module)] = object.__new__(type(module))
            vars(twin).update(self.state(module))
        vars(twin)[_SOURCE] = module


def _keeps_its_state(module: nn.Module) -> bool:
    """Whether what a forward pass does to it must last, or happens outside its attributes."""
    is_special = isinstance(module, LazyModuleMixin | torch.jit.ScriptModule)
    return is_special or is_sharded_module(module)


def is_sharded_module(module: nn.Module) -> bool:
    is_loaded = "torch.distributed.fsdp" in sys.modules
    return is_loaded and any(".fsdp." in base.__module__ for base in type(module).__mro__)


class _Loan(NamedTuple):
    attribute: str
    value: Any  # to put back
    borrowers: set["_Borrower"]


_loans: dict[nn.Module, _Loan] = {}
_lock = threading.RLock()


class _Borrower:
    """Puts each module that this thread calls in eval mode. Threads may share a loan."""

    def __init__(self) -> None:
        self._thread, self._modules = threading.get_ident(), dict[nn.Module, None]()
        self._hook: Any = None

    def watch(self) -> None:
        self._hook = nn.modules.module.register_module_forward_pre_hook(self._borrow)

    def put_back(self) -> None:
        """It may be called again, wherever it was interrupted."""
        self._thread = 0
        if self._hook:
            self._hook.remove()
        with _lock:
            for module in self._modules:
                if loan := _loans.get(module):
                    loan.borrowers.discard(self)
                    if not loan.borrowers:
                        setattr(module, loan.attribute, loan.value)
                        del _loans[module]

    def _borrow(self, root: nn.Module, _: Any) -> None:
        if _SOURCE in vars(root) or root in self._modules or threading.get_ident() != self._thread:
            return
        modules = [x for x in root.modules() if x not in self._modules and _SOURCE not in vars(x)]
        copier = _InPlaceCopier()
        is_sharded = any(is_sharded_module(module) for module in modules)
        with _lock:
            for module in modules:
                self._modules[module] = None
                if module in _loans:
                    _loans[module].borrowers.add(self)
                elif is_sharded or _keeps_its_state(module):
                    _loans[module] = _Loan("training", module.training, {self})
                    module.training = isinstance(module, nn.RNNBase) and module.training
                else:
                    _loans[module] = _Loan("__dict__", vars(module), {self})
                    module.__dict__ = copier.state(module)


class _InPlaceCopier(_Copier):
    """Keeps modules and weights, which another thread may be training meanwhile."""

    def value(self, value: Any) -> Any:
        return value if isinstance(value, nn.Module | nn.Parameter) else super().value(value)
