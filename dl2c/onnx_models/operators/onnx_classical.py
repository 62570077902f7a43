"""The preprocessing, linear models and support vector machines of the domain `ai.onnx.ml`.

The standard leaves much open for two classes. There these follow onnxruntime.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dl2c.onnx_models.host_values import table
from dl2c.onnx_models.operators.onnx_layers import divided_unless_zero

# libsvm allows 100 rounds, and ends after a few. Here all rounds run, with finished rows masked.
_COUPLING_ROUNDS = 12
_NORM_ORDERS = {"L1": 1, "L2": 2}


def rows_of(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    """Applies a classical model's `post_transform` to its scores."""
    if post_transform == "NONE":
        return scores
    if post_transform == "LOGISTIC":
        return scores.sigmoid()
    if post_transform == "SOFTMAX":
        return scores.softmax(-1)
    raise NotImplementedError(f"the transform {post_transform}")


def both_signs(score: Tensor) -> Tensor:
    """Returns the scores of two classes, given a column with that of the second."""
    return torch.cat([-score, score], -1)


def _scaler(x: Tensor, *, offset: Tensor, scale: Tensor) -> Tensor:
    return ((x - offset) * scale).to(scale.dtype)


def _normalizer(x: Tensor, norm: str = "MAX", *, precision: torch.dtype | None) -> Tensor:
    x = x.to(precision or torch.float32)
    if norm == "MAX":
        return divided_unless_zero(x, x.amax(-1, keepdim=True))
    return divided_unless_zero(x, torch.linalg.vector_norm(x, _NORM_ORDERS[norm], -1, True))


def _binarizer(x: Tensor, threshold: float = 0.0) -> Tensor:
    return (x > threshold).to(x.dtype)


def _imputer(
    x: Tensor,
    imputed_value_floats: Tensor | None = None,
    imputed_value_int64s: Tensor | None = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if imputed_value_floats is not None:
        missing = x.isnan() if np.isnan(replaced_value_float) else x == replaced_value_float
        return torch.where(missing, imputed_value_floats, x)
    if imputed_value_int64s is None:
        raise ValueError("it has no values to impute")
    return torch.where(x == replaced_value_int64, imputed_value_int64s, x)


def _array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return rows_of(x).index_select(-1, indices.flatten())


def _feature_vectorizer(
    *parts: Tensor, inputdimensions: list[int], precision: torch.dtype | None
) -> Tensor:
    rows = [rows_of(x).flatten(1).to(precision or torch.float32) for x in parts]
    if [x.shape[1] for x in rows] != inputdimensions:
        raise NotImplementedError("inputs of other sizes than it lists")
    return torch.cat(rows, 1)


def _one_hot_encoder(
    x: Tensor, cats_int64s: Tensor, zeros: int = 1, *, precision: torch.dtype | None
) -> Tensor:
    """Encodes categories. A forbidden one gives NaN, since raising would wait for a device."""
    is_hot = x.long()[..., None] == cats_int64s
    encoded = is_hot.to(precision or torch.float32)
    return encoded if zeros else torch.where(is_hot.any(-1, keepdim=True), encoded, torch.nan)


def _label_tables(attributes: dict[str, Any]) -> dict[str, Any]:
    found = {name.partition("_")[0]: name for name in attributes}
    kind = found["values"].partition("_")[2].removesuffix("s")
    if kind == "string":
        raise ValueError("it gives text")
    default = attributes.get(f"default_{kind}", {"float": -0.0, "int64": -1}.get(kind))
    values = attributes[found["values"]]
    if default is None:
        default = torch.tensor(-0.0 if values.is_floating_point() else -1, dtype=values.dtype)
    return {"keys": attributes[found["keys"]], "values": values, "default": default}


def _label_encoder(x: Tensor, keys: Tensor, values: Tensor, default: Tensor) -> Tensor:
    matches = (x[..., None] == keys) | (x[..., None].isnan() & keys.isnan())
    found = values.index_select(0, matches.byte().argmax(-1).flatten()).reshape(x.shape)
    return torch.where(matches.any(-1), found, default.reshape(()))


def _linear_regressor(
    x: Tensor,
    coefficients: Tensor,
    intercepts: Tensor | None = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    scores = rows_of(x).to(coefficients.dtype) @ coefficients.reshape(-1, x.shape[-1]).mT
    if post_transform != "NONE" and targets == 1:
        raise NotImplementedError(f"the transform {post_transform} of one target")
    return transformed(scores if intercepts is None else scores + intercepts, post_transform)


def _linear_classifier(
    x: Tensor,
    coefficients: Tensor,
    intercepts: Tensor | None = None,
    *,
    classlabels_ints: Tensor,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Tensor]:
    scores = _linear_regressor(x, coefficients, intercepts)
    if scores.shape[-1] != len(classlabels_ints) or scores.shape[-1] == 1:
        raise NotImplementedError("other than one score for each of several classes")
    return [classlabels_ints[scores.argmax(-1)], transformed(scores, post_transform)]


def _kernel(x: Tensor, vectors: Tensor, kernel_type: str, kernel_params: list[float]) -> Tensor:
    x, vectors = rows_of(x).to(vectors.dtype), vectors.reshape(-1, x.shape[-1])
    gamma, offset, degree = kernel_params
    if kernel_type == "RBF":
        # Distances come from one product. Centring keeps its terms from cancelling.
        centre = vectors.mean(0)
        a, b = (x - centre).double(), (vectors - centre).double()
        squares = a.square().sum(-1, keepdim=True) - 2 * a @ b.mT + b.square().sum(-1)
        return (-gamma * squares).exp().to(x.dtype)
    products = x @ vectors.mT
    if kernel_type == "POLY":
        return (gamma * products + offset) ** degree
    return (gamma * products + offset).tanh() if kernel_type == "SIGMOID" else products


def _svm_regressor(
    x: Tensor,
    *,
    coefficients: Tensor,
    rho: Tensor,
    support_vectors: Tensor | None = None,
    kernel_params: Any = (0, 0, 0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    if n_supports and support_vectors is not None:
        x = _kernel(x, support_vectors, kernel_type, kernel_params)
    scores = _linear_regressor(x, coefficients, rho, post_transform)
    return torch.where(scores > 0, 1, -1).to(scores.dtype) if one_class else scores


def _pair_tables(attributes: dict[str, Any]) -> dict[str, Any]:
    """Gives each pair of classes a row of coefficients, with zeros for other classes' vectors."""
    counts = attributes.pop("vectors_per_class")
    owner = np.repeat(np.arange(len(counts)), counts)
    packed = np.reshape(attributes["coefficients"], (len(counts) - 1, len(owner)))
    rows = [
        packed[j - 1] * (owner == i) + packed[i] * (owner == j)
        for i, j in combinations(range(len(counts)), 2)
    ]
    return attributes | {"coefficients": np.array(rows, np.float32)}


def _svm_classifier(
    x: Tensor,
    *,
    classlabels_ints: Tensor,
    coefficients: Tensor,
    rho: Tensor,
    support_vectors: Tensor,
    kernel_params: Any = (0, 0, 0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Tensor | None = None,
    prob_b: Tensor | None = None,
) -> list[Tensor]:
    count = len(classlabels_ints)
    scores = _kernel(x, support_vectors, kernel_type, kernel_params) @ coefficients.mT + rho
    votes = _against_each_other((scores > 0).to(scores.dtype), count).sum(-1)
    if prob_a is not None and prob_b is not None:
        wins = (-(scores * prob_a + prob_b)).sigmoid().clamp(1e-7, 1 - 1e-7)
        scores = _coupled(_against_each_other(wins, count))
    elif count == 2:
        if post_transform != "NONE":
            raise NotImplementedError(f"the transform {post_transform} of two classes")
        scores = both_signs(scores)
    return [classlabels_ints[votes.argmax(-1)], transformed(scores, post_transform)]


def _against_each_other(wins: Tensor, count: int) -> Tensor:
    """Returns how far class i beats class j at [i, j], given that for each pair with i < j."""
    pairs = wins.shape[-1]
    places = np.full((count, count), 2 * pairs)
    first, second = np.triu_indices(count, 1)
    places[first, second], places[second, first] = np.arange(2 * pairs).reshape(2, -1)
    return torch.cat([wins, 1 - wins, torch.zeros_like(wins[:, :1])], -1)[:, table(places, wins)]


def _coupled(wins: Tensor) -> Tensor:
    """Returns the probability of each class, by the iteration of Wu, Lin and Weng in libsvm.

    It stops where libsvm does, since the exact solution differs in the third digit.
    """
    count = wins.shape[-1]
    unit = torch.eye(count, dtype=wins.dtype, device=wins.device)
    q = unit * wins.square().sum(-2, keepdim=True) - wins * wins.mT
    p = torch.full_like(wins[:, 0], 1 / count)

    def residuals(p: Tensor) -> Tensor:
        qp = (q * p[:, None]).sum(-1)
        return (p * qp).sum(-1, keepdim=True) - qp

    for _ in range(_COUPLING_ROUNDS):
        is_done, moved = residuals(p).abs().amax(-1, keepdim=True) < 0.005 / count, p
        for i in range(count):
            change = (residuals(moved)[:, i] / q[:, i, i])[:, None]
            moved = (moved + change * unit[i]) / (1 + change)
        p = torch.where(is_done, p, moved)
    return p


OPERATORS: dict[str, Callable[..., Any]] = {
    "ai.onnx.ml.ArrayFeatureExtractor": _array_feature_extractor,
    "ai.onnx.ml.Binarizer": _binarizer,
    "ai.onnx.ml.FeatureVectorizer": _feature_vectorizer,
    "ai.onnx.ml.Imputer": _imputer,
    "ai.onnx.ml.LabelEncoder": _label_encoder,
    "ai.onnx.ml.LinearClassifier": _linear_classifier,
    "ai.onnx.ml.LinearRegressor": _linear_regressor,
    "ai.onnx.ml.Normalizer": _normalizer,
    "ai.onnx.ml.OneHotEncoder": _one_hot_encoder,
    "ai.onnx.ml.SVMClassifier": _svm_classifier,
    "ai.onnx.ml.SVMRegressor": _svm_regressor,
    "ai.onnx.ml.Scaler": _scaler,
}
TABULATED = {"ai.onnx.ml.LabelEncoder": _label_tables, "ai.onnx.ml.SVMClassifier": _pair_tables}
