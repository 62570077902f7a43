"""Lets a search run the caller's models in eval mode, and leave no trace on them.

A module that is bound is never touched: the search runs a copy of its structure that shares its
weights. A module that only shows itself by being called, as behind a plain function, is borrowed
and then put back.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from dl2c_runtime.models.copies import (
    SOURCE,
    Copier,
    InPlaceCopier,
    is_sharded_module,
    keeps_its_state,
)

Outcome = TypeVar("Outcome")


def isolated(
    models: Mapping[str, Any],
    device: torch.device,
    work: Callable[[dict[str, Any]], Outcome],
    copier: Copier | None = None,
) -> Outcome:
    """Calls `work` with stand-ins for the models, by name, and returns what it returns.

    Gradients are off inside, but can be turned on. This is not a context manager, because Ctrl-C
    could interrupt one before its exit had begun, and leave the models in eval mode.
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
                copier = copier or Copier()
                stand_ins = {name: copier.model(model) for name, model in models.items()}
                if copier.may_hide_modules:
                    borrower.watch()
                return work(stand_ins)
        finally:
            borrower.put_back()
    finally:  # again, in case the first attempt was the one interrupted
        borrower.put_back()
        torch.set_grad_enabled(had_gradients)


class _Loan(NamedTuple):
    """The attribute of a borrowed module that was replaced, and the searches that still use it."""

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
        """Restores the borrowed modules. It is safe to call again after an interruption."""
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
        if SOURCE in vars(root) or root in self._modules or threading.get_ident() != self._thread:
            return
        modules = [x for x in root.modules() if x not in self._modules and SOURCE not in vars(x)]
        copier = InPlaceCopier([root])
        is_sharded = any(is_sharded_module(module) for module in modules)
        with _lock:
            states = {
                x: copier.state(x)
                for x in modules
                if not (x in _loans or is_sharded or keeps_its_state(x))
            }
            for module in modules:
                self._modules[module] = None
                if module in _loans:
                    _loans[module].borrowers.add(self)
                elif module not in states:
                    _loans[module] = _Loan("training", module.training, {self})
                    module.training = isinstance(module, nn.RNNBase) and module.training
                else:
                    _loans[module] = _Loan("__dict__", vars(module), {self})
                    module.__dict__ = states[module]
