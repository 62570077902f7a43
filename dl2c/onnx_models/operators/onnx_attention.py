"""The fused operators of transformers, which torch writes from opset 23 on."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dl2c.onnx_models.operators.onnx_arithmetic import widened


def _heads(x: Tensor, count: int) -> Tensor:
    """Returns `x` with the axes batch, head, position and element."""
    return x if x.ndim == 4 else x.unflatten(-1, (count, -1)).transpose(1, 2)


def _joined(x: Tensor, like: Tensor) -> Tensor:
    return x if like.ndim == 4 else x.transpose(1, 2).flatten(2)


@widened
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Tensor:
    q = _heads(query, q_num_heads)
    k, v = (_heads(x, kv_num_heads) for x in (key, value))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.where(mask, scores.new_zeros(()), -torch.inf)
        scores = scores + F.pad(mask, [0, k.shape[2] - mask.shape[-1]], value=-torch.inf)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -torch.inf)
    if mask is None:
        return _joined(scores.softmax(-1) @ v, query)
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return _joined(weights @ v, query)


def _rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    size = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((y if positions is None else y[positions])[:, None] for y in (cos, sin))
    pair_axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = heads[..., :size].unflatten(-1, pairs).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
    return _joined(torch.cat([turned, heads[..., size:]], -1), x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
}
