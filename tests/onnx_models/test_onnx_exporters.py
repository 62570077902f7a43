"""What torch's exporters, onnxruntime's quantiser and skl2onnx write, against onnxruntime."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxruntime import quantization
from sklearn import ensemble, linear_model, neighbors, neural_network, preprocessing, svm
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from torch import nn

import dl2c
from onnx_graphs import assert_agrees

pytestmark = pytest.mark.filterwarnings("ignore")


class Vision(nn.Module):
    shape = (3, 6, 6)

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(3, 1, 1))
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = F.max_pool2d(self.first(x * self.gain).relu(), 2)
        x = torch.cat([x + F.silu(self.second(x)), F.leaky_relu(F.avg_pool2d(x, 3, 1, 1))], 1)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1)).softmax(1)


class Recurrent(nn.Module):
    shape = (4, 3)

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(8, 5, batch_first=True), nn.Linear(5, 1)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[1][-1])


class Transformer(nn.Module):
    shape = (4, 6)

    def __init__(self):
        super().__init__()
        angles = torch.arange(4.0)[:, None] / torch.tensor([1, 10, 100])
        self.register_buffer("positions", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.project, self.norm = nn.Linear(6, 6), nn.LayerNorm(6)
        self.gain = nn.Parameter(torch.rand(6))

    def forward(self, x):
        q = self.norm(self.project(x) + self.positions)[:, None]
        y = F.scaled_dot_product_attention(q, q, q, is_causal=True)[:, 0] * self.gain
        y[:, 0] = 1
        return y.nan_to_num()


def exported(kind, folder, dynamo=False, is_open=False):
    torch.manual_seed(0)
    model, x, path = kind().eval(), torch.randn(5, *kind.shape), folder / "net.onnx"
    options = {"dynamic_axes": {"x": {0: "batch"}}} if is_open else {}
    if dynamo:
        pytest.importorskip("onnxscript")
        options = {"dynamic_shapes": ({0: "batch"},)} if is_open else {}
    torch.onnx.export(model, (x[: 1 + is_open],), path, input_names=["x"], dynamo=dynamo, **options)
    return model, x, path


def size_of(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(
    ("kind", "dynamo", "is_open"),
    [
        *[(kind, False, x) for kind in (Vision, Recurrent, Transformer) for x in (False, True)],
        (Recurrent, True, False),
        (Transformer, True, True),
    ],
)
def test_an_export_from_torch_agrees_and_trains_just_its_weights(kind, dynamo, is_open, tmp_path):
    model, x, path = exported(kind, tmp_path, dynamo, is_open)
    net = assert_agrees(path, x)
    assert size_of(net) == size_of(model)
    x.requires_grad_()
    own, wanted = (torch.autograd.grad(f(x)[..., 0].sum(), x) for f in (net, model))
    torch.testing.assert_close(own, wanted)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.rows = ({"x": row[None].numpy()} for row in x)

    def get_next(self):
        return next(self.rows, None)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", [Vision, Recurrent])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_quantised_model_agrees_and_has_a_slope(kind, form, per_channel, tmp_path):
    _, x, path = exported(kind, tmp_path)
    # With seven bits, processors without VNNI do not saturate in onnxruntime's products.
    output, options = tmp_path / "small.onnx", {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(path, output, **options)
    else:
        options["quant_format"] = quantization.QuantFormat[form]
        quantization.quantize_static(path, output, Calibration(x), **options)
    # onnxruntime fuses this Softmax into one that is up to a level below the standard's.
    net = assert_agrees(output, x, atol=1 / 255 if (kind, form) == (Vision, "QDQ") else 2e-5)
    assert not any("scale" in name for name, _ in net.named_parameters())
    (slope,) = torch.autograd.grad(net(x.requires_grad_())[:, 0].sum(), x)
    assert slope.isfinite().all() and slope.any()


RANDOM = np.random.default_rng(0)
TABLE = np.c_[RANDOM.normal(size=(200, 3)), RANDOM.integers(0, 3, 200)].astype(np.float32)
TARGET = TABLE[:, 0] + TABLE[:, 1] ** 2 + RANDOM.normal(size=200)


def classes(count):
    return 2 * np.digitize(TARGET, np.quantile(TARGET, np.arange(1, count) / count)) + 1


def converted(estimator, target, folder, **options):
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    np.random.seed(0)
    estimator.fit(TABLE[:140], target[:140])
    model = to_onnx(estimator, None if options else TABLE[:1], **options)
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    return folder / "net.onnx"


def encoded(*others):
    return ColumnTransformer([*others, ("kind", preprocessing.OneHotEncoder(), [3])])


CLASSIFIERS = {
    "pipeline": make_pipeline(
        encoded(("numbers", preprocessing.StandardScaler(), [0, 1])),
        linear_model.LogisticRegression(),
    ),
    "network": make_pipeline(SimpleImputer(), neural_network.MLPClassifier(5, max_iter=20)),
    "forest": ensemble.RandomForestClassifier(10),
    "boosting": ensemble.GradientBoostingClassifier(n_estimators=5),
    "svm": svm.SVC(kernel="poly"),
    "svm with probabilities": svm.SVC(probability=True),
    "neighbours": neighbors.KNeighborsClassifier(),
}
REGRESSORS = {
    "linear": make_pipeline(preprocessing.Normalizer("max"), linear_model.Ridge()),
    "forest": ensemble.RandomForestRegressor(3),
    "boosting": ensemble.HistGradientBoostingRegressor(max_iter=5),
    "svm": svm.SVR(),
}


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_its_label_and_its_scores(name, count, tmp_path):
    assert_agrees(converted(CLASSIFIERS[name], classes(count), tmp_path), TABLE[170:])


@pytest.mark.parametrize("name", REGRESSORS)
def test_a_regressor_agrees_also_on_missing_values(name, tmp_path):
    rows = TABLE[180:].copy()
    rows[0, 0] = np.nan if name == "boosting" else 0
    assert_agrees(converted(REGRESSORS[name], TARGET, tmp_path), rows)


@pytest.mark.parametrize("name", ["pipeline", "network", "forest", "svm"])
def test_a_named_class_becomes_its_position(name, tmp_path):
    estimator, names = CLASSIFIERS[name], np.array(["cat", "ant", "bee"])[classes(3) // 2]
    net = dl2c.load_onnx(converted(estimator, names, tmp_path))
    for own in (net, net.dl2c_reference()):
        positions = own(torch.tensor(TABLE[180:]))[0].long().flatten()
        assert list(estimator.classes_[positions]) == list(estimator.predict(TABLE[180:]))


def test_a_named_category_is_given_by_its_position(tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx")
    towns = np.array([["Oslo"], ["Bern"], ["Rome"]])
    estimator = make_pipeline(preprocessing.OneHotEncoder(), linear_model.LinearRegression())
    types = [("town", skl2onnx.common.data_types.StringTensorType([None, 1]))]
    model = skl2onnx.to_onnx(estimator.fit(towns, [1, 2, 3]), initial_types=types)
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    net = dl2c.load_onnx(tmp_path / "net.onnx")
    for own in (net, net.dl2c_reference()):
        torch.testing.assert_close(own(torch.arange(3)), torch.tensor([[2.0], [1], [3]]))


def test_a_linear_model_trains_but_its_scaler_does_not(tmp_path):
    net = dl2c.load_onnx(converted(CLASSIFIERS["pipeline"], classes(3), tmp_path))
    assert size_of(net) == 3 * 5 + 3
    x, optimiser = torch.tensor(TABLE[:8]), torch.optim.SGD(net.parameters(), 1)
    for _ in range(30):
        optimiser.zero_grad()
        net(x)[1][:, 0].log().mean().neg().backward()
        optimiser.step()
    assert net.dl2c_reference()(x)[0].flatten().tolist() == [1] * 8


def test_a_query_searches_a_forest(tmp_path):
    forest = CLASSIFIERS["forest"]
    net = dl2c.load_onnx(converted(forest, classes(2), tmp_path))
    text = "find z[4] where z in [-2, 2], N(z).scores[1] >= 0.75 return z"
    (z,) = dl2c.query(text, {"N": net}, seed=0, timeout=20).returned
    assert forest.predict_proba(z[None])[0, 1] >= 0.75
