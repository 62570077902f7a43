"""Evaluates IR for one sample in NumPy. A formula is 1 if true, 0 if false and 0.5 if unknown."""

import numpy as np

from dl2c.ir import graph, ops
from dl2c.ir.types import BOOL, INT, REAL, WIDE

DTYPES = {BOOL: bool, INT: np.int64, REAL: np.float32, WIDE: np.float64}
RELATIONS = {"<": np.less, "<=": np.less_equal, "=": np.equal, "!=": np.not_equal}


def evaluate(root, bindings):
    values = {}
    with np.errstate(all="ignore"):
        for node in graph.walk([root]):
            value = _value(node, [values[arg] for arg in node.args], bindings)
            values[node] = np.broadcast_to(np.asarray(value, DTYPES.get(node.dtype)), node.shape)
    return values[root]


def _compare(a, relation, b):
    return np.where(np.isnan(a) | np.isnan(b), 0.5, RELATIONS[relation](a, b))


def _quantify(node, body, guard=True):
    neutral = node.op is ops.all_
    body = np.broadcast_to(np.where(guard, body, neutral), node.shape + node["over"])
    axes = ops.quantified_axes(node)
    truth = body.min(axes, initial=1) if neutral else body.max(axes, initial=0)
    return np.where((body == 0.5).any(axes), 0.5, truth) if node.attrs.get("whole") else truth


def _is_class(scores, label):
    own = np.arange(scores.shape[-1]) == label
    best = np.where(own, scores, 0).sum(-1, keepdims=True)
    return np.where(own, 1, _compare(scores, "<", best)).min(-1)


def _view(node, x):
    kept = [axis for axis in node["axes"] if axis is not None]
    return x.transpose(kept + [axis for axis in range(x.ndim) if axis not in kept]).reshape(
        node.shape
    )


def _value(node, args, bindings):
    if node.op in ops.BINDINGS:
        return bindings[node["key"]]
    if node.op.numpy:
        return node.op.numpy(*args)
    rules = {
        "const": lambda: node["value"].array,
        "iota": lambda: np.arange(node["size"]),
        "cast": lambda x: x,
        "expand": lambda x: np.broadcast_to(x, node.shape),
        "like": lambda x, _: x,
        "view": lambda x: _view(node, x),
        "reshape": lambda x: x.reshape(node.shape),
        "slice": lambda x: x.take(
            node["start"] + node["step"] * np.arange(node["count"]), node["axis"]
        ),
        "take": lambda x, index: x.take(index, node["axis"]),
        "scatter_min": lambda x, index: np.array(
            [x[index == i].min(initial=np.inf) for i in range(node["size"])]
        ),
        "concat": lambda *parts: np.concatenate(parts, node["axis"]),
        "sum": lambda x: x.sum(node["axes"]),
        "max": lambda x: x.max(node["axes"]),
        "every": lambda x: x.all(node["axes"]),
        "norm_inf": lambda x: abs(x).max(node["axes"]),
        "norm2": lambda x: np.sqrt((x.astype(float) ** 2).sum(node["axes"])),
        "compare": lambda a, b: _compare(a, node["relation"], b),
        "holds": lambda flag: flag * 1.0,
        "is_class": _is_class,
        "known": lambda truth, ok: np.where(ok, truth, 0.5),
        "crisp": lambda truth: truth == 1,
        "not": lambda truth: 1 - truth,
        "and": lambda *parts: np.min(np.broadcast_arrays(*parts), 0),
        "or": lambda *parts: np.max(np.broadcast_arrays(*parts), 0),
        "implies": lambda a, b: np.maximum(1 - a, b),
        "iff": lambda a, b: np.minimum(np.maximum(1 - a, b), np.maximum(1 - b, a)),
        "all": lambda *parts: _quantify(node, *parts),
        "any": lambda *parts: _quantify(node, *parts),
    }
    return rules[node.op.name](*args)
