"""Decision trees, forests and boosted trees. All trees go down one level at a time, together."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dl2c.onnx_models.operators.onnx_classical import both_signs, rows_of, transformed

# Whether a node takes its true branch for a feature below, at or above its threshold, or NaN.
_TAKES_TRUE_BRANCH = {
    "BRANCH_LT": (1, 0, 0, 0),
    "BRANCH_LEQ": (1, 1, 0, 0),
    "BRANCH_EQ": (0, 1, 0, 0),
    "BRANCH_NEQ": (1, 0, 1, 1),
    "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0),
    "LEAF": (0, 0, 0, 0),
}


def _floats(attributes: dict[str, Any], name: str) -> np.ndarray:
    if f"{name}_as_tensor" in attributes:
        return attributes[f"{name}_as_tensor"].numpy()
    return np.array(attributes.get(name, []), np.float32)


def _tables(attributes: dict[str, Any], prefix: str, columns: int) -> dict[str, Any]:
    """Numbers the nodes of all trees in one sequence. A leaf is its own child."""
    trees, modes = attributes["nodes_treeids"], attributes["nodes_modes"]
    place = {x: i for i, x in enumerate(zip(trees, attributes["nodes_nodeids"], strict=True))}
    is_leaf = np.array(modes) == "LEAF"
    true, false = (
        np.array(
            [i if is_leaf[i] else place[x] for i, x in enumerate(zip(trees, ids, strict=True))]
        )
        for ids in (attributes["nodes_truenodeids"], attributes["nodes_falsenodeids"])
    )
    takes_true = np.array([_TAKES_TRUE_BRANCH[mode] for mode in modes], bool)
    takes_true[:, 3] |= np.array(attributes.get("nodes_missing_value_tracks_true", 0), bool)
    roots = np.sort(np.unique(trees, return_index=True)[1])

    depth, reached = 0, roots
    while len(reached := reached[~is_leaf[reached]]):
        depth, reached = depth + 1, np.union1d(true[reached], false[reached])
        if depth > len(trees):
            raise ValueError("its branches form a cycle")

    weights = _floats(attributes, f"{prefix}_weights")
    leaves = zip(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"], strict=True)
    scores = np.zeros((len(trees), columns), weights.dtype)
    np.add.at(scores, ([place[leaf] for leaf in leaves], attributes[f"{prefix}_ids"]), weights)
    base = _floats(attributes, "base_values")
    return {
        "roots": roots,
        "features": np.where(is_leaf, 0, attributes["nodes_featureids"]),
        "thresholds": _floats(attributes, "nodes_values"),
        "children": np.where(takes_true, true[:, None], false[:, None]).ravel(),
        "depth": depth,
        "scores": scores,
        "base": base if len(base) else np.zeros(1, weights.dtype),
        "post_transform": attributes.get("post_transform", "NONE"),
    }


def _regressor_tables(attributes: dict[str, Any]) -> dict[str, Any]:
    aggregate = attributes.get("aggregate_function", "SUM")
    if aggregate not in ("SUM", "AVERAGE"):
        raise ValueError(f"it takes the {aggregate} of its trees")
    tables = _tables(attributes, "target", attributes["n_targets"])
    return tables | {"divisor": len(tables["roots"]) if aggregate == "AVERAGE" else 1}


def _classifier_tables(attributes: dict[str, Any]) -> dict[str, Any]:
    labels = attributes["classlabels_int64s"]
    tables = _tables(attributes, "class", len(labels))
    kind = "each class"
    if len(labels) == 2 and len(set(attributes["class_ids"])) == 1:
        # One column serves both classes. onnxruntime reads its meaning from the weights' signs.
        kind = "probability" if tables["scores"].min() >= 0 else "margin"
        tables |= {"scores": tables["scores"].sum(1, keepdims=True), "base": tables["base"][-1:]}
    return tables | {"labels": labels, "kind": kind}


def _regressor(
    x: Tensor,
    *,
    roots: Tensor,
    features: Tensor,
    thresholds: Tensor,
    children: Tensor,
    depth: int,
    scores: Tensor,
    base: Tensor,
    post_transform: str,
    precision: torch.dtype | None,
    divisor: int = 1,
) -> Tensor:
    x = rows_of(x)
    nodes = roots.expand(len(x), -1)
    for _ in range(depth):
        value, threshold = x.gather(1, features[nodes]), thresholds[nodes]
        outcome = (value >= threshold).long() + (value > threshold) + 3 * value.isnan()
        nodes = children[4 * nodes + outcome]
    # The trees are added in order, as onnxruntime does, because rounding decides a tied vote.
    leaves = scores[nodes].to(torch.promote_types(x.dtype, scores.dtype))
    total = reduce(torch.add, leaves.unbind(1)) / divisor + base
    return transformed(total, post_transform).to(precision or torch.float32)


def _classifier(
    x: Tensor,
    *,
    labels: Tensor,
    kind: str,
    post_transform: str,
    precision: torch.dtype | None,
    **tables: Any,
) -> list[Tensor]:
    total = _regressor(x, post_transform="NONE", precision=precision, **tables)
    if kind == "each class":
        return [labels[total.argmax(-1)], transformed(total, post_transform)]
    label = labels[(total[:, 0] > (0.5 if kind == "probability" else 0)).long()]
    if kind == "probability":
        return [label, torch.cat([1 - total, total], -1)]
    both = both_signs(total)
    return [label, both.sigmoid() if post_transform == "LOGISTIC" else both]


OPERATORS: dict[str, Callable[..., Any]] = {
    "ai.onnx.ml.TreeEnsembleClassifier": _classifier,
    "ai.onnx.ml.TreeEnsembleRegressor": _regressor,
}
TABULATED = {
    "ai.onnx.ml.TreeEnsembleClassifier": _classifier_tables,
    "ai.onnx.ml.TreeEnsembleRegressor": _regressor_tables,
}
