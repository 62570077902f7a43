"""Reaches attention scores, which are seldom the output of a module."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Takes scores, and returns what to add to them, if anything.
Visit = Callable[[Tensor], Tensor | None]

_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax)
_FUSED_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


class FirstSoftmax(TorchFunctionMode):
    """While it is active, it passes the input of the first softmax through `visit`."""

    def __init__(self, visit: Visit) -> None:
        super().__init__()
        self._visit, self._done = visit, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, done = kwargs or {}, self._done
        self._done = True
        if not done and func in _SOFTMAXES and args:
            addend = self._visit(args[0])
            return func(args[0] if addend is None else args[0] + addend, *args[1:], **kwargs)
        if not done and func is F.scaled_dot_product_attention:
            given = dict(zip(_FUSED_PARAMETERS, args, strict=False)) | kwargs
            return func(**given | self._fused(**given))
        if not done and func is F.multi_head_attention_forward:
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            return func(**given | self._multi_head(func, given))
        self._done = done
        return func(*args, **kwargs)

    def _fused(self, query: Tensor, key: Tensor, **given: Any) -> dict[str, Any]:
        """Returns the arguments to replace so that fused attention adds what `visit` returns."""
        if given.get("enable_gqa"):
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        scores = query @ key.mT * (given.get("scale") or 1 / math.sqrt(query.shape[-1]))
        mask = given.get("attn_mask")
        if given.get("is_causal"):
            mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if mask is not None and mask.dtype is torch.bool:
            mask = torch.zeros_like(mask, dtype=scores.dtype).masked_fill(~mask, -math.inf)
        return self._masked(self._visit(scores if mask is None else scores + mask), mask)

    def _multi_head(self, func: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Does what `_fused` does, for torch's multi-head attention.

        That function shows only its weights, whose logarithms are the scores up to a constant.
        """
        asked = {"need_weights": True, "average_attn_weights": False, "dropout_p": 0.0}
        weights = func(**given | asked)[1]
        addend = self._visit(weights.clamp(min=torch.finfo(weights.dtype).tiny).log())
        return self._masked(
            None if addend is None else addend.flatten(0, 1), given.get("attn_mask")
        )

    def _masked(self, addend: Tensor | None, mask: Tensor | None) -> dict[str, Any]:
        if addend is None:
            return {}
        return {"attn_mask": addend if mask is None else addend + mask, "is_causal": False}
