"""`project` against scipy, closed forms and finite differences."""

import importlib
import json
import pickle

import numpy as np
import pytest
import torch
from scipy import optimize
from torch.nn.functional import normalize

import dl2c
from dl2c.projection import closed_forms
from helpers import EXAMPLES, INF, NAN, identity, rule, tensor

DECLARED = """
model N -> real[5]
input x, w: real[5]
input t: real
input m: bool[5]
input k: int
param A: real[3, 5]
"""
SIGNS = np.array(np.meshgrid(*[[-1, 1]] * 5)).reshape(5, -1).T
# Each conjunct, and smooth functions that are at least 0 where it holds.
INEQUALITIES = {
    "N(x) in [-1, 1]": lambda y, **_: [1 - y, y + 1],
    "N(x) > -0.7": lambda y, **_: [y + 0.7],
    "3 * N(x)[1:] - 1 < w[1:]": lambda y, w, **_: [(w + 1 - 3 * y)[1:]],
    "abs(N(x) - w) <= 1.3": lambda y, w, **_: [1.3 - y + w, 1.3 + y - w],
    "A @ N(x) <= t": lambda y, A, t, **_: [t - A @ y],
    "sum(w * N(x)) > t": lambda y, w, t, **_: [w @ y - t],
    "N(x)[:-1] <= N(x)[1:]": lambda y, **_: [np.diff(y)],
    "forall i in range(4) if m[i]: N(x)[i] < N(x)[i + 1]": lambda y, m, **_: [np.diff(y)[m[:4]]],
    "N(x)[m] >= 0.1": lambda y, m, **_: [y[m] - 0.1],
    "N(x)[k] + N(x)[0] / 4 <= -t": lambda y, k, t, **_: [-t - y[k] - y[0] / 4],
    "(t > 0 -> mean(N(x)) <= -0.2)": lambda y, t, **_: [-0.2 - y.mean() if t > 0 else 1],
    "max(N(x)[m]) <= t": lambda y, m, t, **_: [t - y[m]],
    "min(N(x)[0], N(x)[2] * 2) >= N(x)[4]": lambda y, **_: [y[0] - y[4], 2 * y[2] - y[4]],
    "normInf(A @ N(x)) <= 2": lambda y, A, **_: [2 - A @ y, 2 + A @ y],
    "norm1(N(x) - w) <= 2.5": lambda y, w, **_: [2.5 - SIGNS @ (y - w)],
    "sum(relu(N(x))) <= 1": lambda y, **_: [1 - (SIGNS > 0)[1:] @ y],
    "max(N(x)) - min(N(x)) < 1": lambda y, **_: [1 - y[:, None] + y],
    "norm2(N(x) - w) <= 2": lambda y, w, **_: [4 - (y - w) @ (y - w)],
    "norm2(N(x)[:2]) + 2 * abs(N(x)[3]) <= N(x)[4] + 3": lambda y, **_: [
        y[4] + 3 - np.hypot(*y[:2]) + 2 * y[3] * np.array([1, -1])
    ],
    "class(N(x)) = k": lambda y, k, **_: [np.delete(y[k] - y, k)],
}
EQUALITIES = {
    "sum(N(x)) = t": lambda y, t, **_: [y.sum() - t],
    "N(x)[0] = 2 * N(x)[3] - t": lambda y, t, **_: [y[0] - 2 * y[3] + t],
    "(t < 0 -> w @ N(x) = 1)": lambda y, w, t, **_: [w @ y - 1] * int(t < 0),
}


def data(seed, dtype=torch.float32, batch=6):
    torch.manual_seed(seed)
    x, w = torch.randn(2, batch, 5, dtype=dtype)
    others = {"m": torch.rand(batch, 5) < 0.6, "k": torch.randint(5, (batch,))}
    return {
        "x": 2 * x,
        "w": w,
        "t": torch.randn(batch, dtype=dtype),
        "A": torch.randn(3, 5, dtype=dtype),
        **others,
    }


def random_conjuncts(seed):
    rng = np.random.default_rng(seed)
    own = list(INEQUALITIES)[seed % len(INEQUALITIES)]
    others = rng.choice(list(INEQUALITIES), rng.integers(4), replace=False)
    return list(dict.fromkeys([own, *others])), list(rng.choice(list(EQUALITIES), rng.integers(2)))


def by_scipy(inequalities, equalities, sample):
    """Returns the nearest point, and by how much it breaks the conjuncts."""

    def of(table, texts):
        return lambda y: np.concatenate(
            [np.ravel(part) for text in texts for part in table[text](y, **sample)] + [[]]
        )

    def above(y):  # with a little room, or a strict cycle would pass
        return of(INEQUALITIES, inequalities)(y) - 1e-5

    zero, x = of(EQUALITIES, equalities), sample["x"]
    kinds = [{"type": "ineq", "fun": above}, {"type": "eq", "fun": zero}]
    y = optimize.minimize(
        lambda y: (y - x) @ (y - x) / 2,
        x,
        jac=lambda y: y - x,
        constraints=[kind for kind in kinds if len(kind["fun"](x))],
        method="SLSQP",
        tol=1e-11,
    ).x
    return y, max(0, *-above(y), *abs(zero(y)), 0)


def check_against_scipy(inequalities, equalities, given):
    text = ", ".join(inequalities + equalities)
    out = rule(DECLARED, text).project(N=identity, **given)
    values = out.values["N"]
    assert values.isfinite().all() and values.dtype == given["x"].dtype
    holds = rule(DECLARED, ", ".join(inequalities))(N=lambda _: values, **given).satisfied
    assert holds[out.satisfied].all(), text
    for i, found in enumerate(values.double().numpy()):
        sample = {name: (x if name == "A" else x[i]).numpy() for name, x in given.items()}
        sample = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in sample.items()}
        expected, violation = by_scipy(inequalities, equalities, sample)
        if violation < 1e-6:
            assert out.satisfied[i], (text, i)
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=5e-4, err_msg=text)
        elif out.satisfied[i]:  # scipy has failed, and the constraint has vouched for the rest
            assert all(abs(x) < 1e-4 for e in equalities for x in EQUALITIES[e](found, **sample))
        else:
            assert torch.equal(values[i], given["x"][i])
    again = rule(DECLARED, text).project(N=lambda _: values, **given)
    assert torch.equal(again.values["N"], values) and torch.equal(again.satisfied, out.satisfied)
    return out


@pytest.mark.parametrize("seed", [*range(40), 62, 179])
def test_random_convex_formulas_agree_with_scipy(seed):
    dtype = torch.float64 if seed % 4 == 3 else torch.float32
    check_against_scipy(*random_conjuncts(seed), data(seed, dtype))


@pytest.mark.parametrize("text", INEQUALITIES)
def test_each_form_alone_and_with_a_total(text):
    assert check_against_scipy([text], [], data(1)).satisfied.all()
    check_against_scipy([text], ["sum(N(x)) = t"], data(2))


def check_gradients(text, seed):
    given = data(seed, torch.float64, batch=4)
    names, seeds = ["x", "w", "t", "A"], torch.randn(4, 5, dtype=torch.float64)

    def loss(**changed):
        out = rule(DECLARED, text).project(N=identity, **given | changed)
        return (out.values["N"] * seeds).sum()

    leaves = {name: given[name].clone().requires_grad_() for name in names}
    found = torch.autograd.grad(loss(**leaves), list(leaves.values()), materialize_grads=True)
    for name, gradient in zip(names, found, strict=True):
        step = 1e-5 * torch.randn_like(gradient)
        change = (loss(**{name: given[name] + step}) - loss(**{name: given[name] - step})) / 2
        assert (gradient * step).sum().item() == pytest.approx(change.item(), 2e-3, 1e-8), name


@pytest.mark.parametrize("seed", range(20))
def test_gradients_agree_with_finite_differences(seed):
    check_gradients(", ".join(text for texts in random_conjuncts(seed) for text in texts), seed)


ORDER, TOTAL = "N(x)[:-1] <= N(x)[1:]", "sum(N(x)) = t"
CLOSED_FORMS = [
    (["N(x) > -0.7"], [TOTAL]),
    (["N(x) in [-1, 1]"], [TOTAL]),
    ([ORDER], [TOTAL]),
    (["norm2(N(x) - w) <= 2"], []),
    ([ORDER, "N(x) in [-1, 1]"], []),
    ([ORDER, "N(x) > -0.7"], [TOTAL]),
    ([ORDER, "N(x)[m] >= 0.1"], []),
    (["abs(N(x) - w) <= 1.3"], [TOTAL]),
]


@pytest.mark.parametrize(("inequalities", "equalities"), CLOSED_FORMS, ids=str)
def test_closed_forms(inequalities, equalities):
    check_against_scipy(inequalities, equalities, data(3, batch=12))
    check_gradients(", ".join(inequalities + equalities), 4)


def test_pools_are_the_same_on_any_device():
    rows = torch.randn(7, 40, dtype=torch.float64)
    assert torch.equal(closed_forms._pools_in_torch(rows), closed_forms._pools_in_scipy(rows))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("N(x) >= 0.1, N(x) <= 0.1", lambda x: torch.full_like(x, 0.1)),
        ("N(x) >= 0, sum(N(x)) <= 0", torch.zeros_like),
        ("norm2(N(x)) <= 0", torch.zeros_like),
        ("norm1(N(x)) <= 0", torch.zeros_like),
        (f"{ORDER}, N(x)[4] <= N(x)[0]", lambda x: x.mean(1, keepdim=True).expand_as(x)),
        ("sum(N(x)) <= 1, sum(N(x)) >= 1", lambda x: x + 0.2 - x.mean(1, keepdim=True)),
        ("sum(N(x)) = 1, 2 * sum(N(x)) = 2", lambda x: x + 0.2 - x.mean(1, keepdim=True)),
        ("N(x) - N(x) <= 0, sum(0 * N(x)) <= 0", identity),
        ("N(x) <= inf, sum(N(x)) >= -inf", identity),
        ("N(x) + 1000 < 1000.5", lambda x: x.clamp(max=0.5)),
        (
            "forall i in range(5), j in range(5): N(x)[i] <= N(x)[j]",
            lambda x: x.mean(1, keepdim=True).expand_as(x),
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_degenerate_rules(text, expected):
    x = data(0, batch=32)["x"].requires_grad_()
    out = rule(DECLARED, text).project(N=identity, x=x)
    assert out.satisfied.all()
    torch.testing.assert_close(out.values["N"], expected(x), rtol=0, atol=2e-4)
    assert " = " in text or rule(DECLARED, text)(N=identity, x=out.values["N"]).satisfied.all()
    assert torch.autograd.grad(out.values["N"].sum(), x)[0].abs().max() < 1.001


@pytest.mark.parametrize(
    "text",
    [
        "N(x) in [0, t]",
        "N(x) >= 0, sum(N(x)) = t",
        "N(x) >= 0, sum(2 * N(x)) <= t",
        "norm2(N(x)) <= t",
        "t > 0, A @ N(x) <= 1",
    ],
)
def test_a_bad_sample_has_no_effect_on_the_others(text):
    given, good = data(0), torch.tensor([True, False, False, False, True, True])
    x, t = given["x"], tensor(1, -1, NAN, 1, 2, 3, grad=True)
    x[3, 1], A = NAN, given["A"].requires_grad_()
    out = rule(DECLARED, text).project(N=identity, x=x.requires_grad_(), t=t, A=A)
    alone = rule(DECLARED, text).project(N=identity, x=x[good], t=t[good], A=A)
    assert torch.equal(out.satisfied, good) and torch.equal(out.values["N"][1:3], x[1:3])
    torch.testing.assert_close(out.values["N"][good], alone.values["N"])
    found, expected = (
        torch.autograd.grad(y.square().sum(), [x, t, A], materialize_grads=True)
        for y in (out.values["N"][good], alone.values["N"])
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_hundred_outputs_hold_their_inequalities_exactly(scale, backend):
    declared = """model N -> real[100] input x: real[100]
    param A: real[50, 100] param G: real[50, 100] param h: real[50]"""
    given = {"A": torch.randn(50, 100), "G": torch.randn(50, 100), "h": torch.rand(50) * scale}
    x = torch.randn(16, 100) * scale
    out = rule(declared, "A @ N(x) = h, G @ N(x) < h", backend).project(N=x, **given)
    y = out.values["N"]
    assert out.satisfied.all() and rule(declared, "G @ N(x) < h")(N=y, **given).satisfied.all()
    assert (y @ given["A"].T - given["h"]).abs().max() < 1e-4 * scale


def test_solutions_at_and_near_zero():
    declared, x = "model N -> real[60] input x: any param G: real[200, 60]", torch.randn(16, 60)
    out = rule(declared, "G @ N(x) <= 0").project(N=x, G=torch.randn(200, 60))
    assert out.satisfied.all() and not out.values["N"].any()
    out = rule(declared, "N(x)[0] = 1, N(x)[1:] = N(x)[:-1] / 2").project(N=x)
    assert out.satisfied.all()
    torch.testing.assert_close(out.values["N"], (0.5 ** torch.arange(60)).expand_as(x))


def test_a_point_far_from_the_outputs_holds_in_any_order_of_summation():
    declared = "model N -> real[40] input x: any param G: real[30, 40]"
    G, x = torch.randn(30, 40), 1e-6 * torch.randn(64, 40)
    out = rule(declared, "N(x)[:3] >= 1, G @ N(x) <= 0").project(N=x, G=G)
    terms = out.values["N"][:, None] * G
    assert out.satisfied.all() and (terms.double().sum(2) <= 0).all() and (terms.sum(2) <= 0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_strict_order_on_all_pairs(dtype):
    text = "forall i in range(T), j in range(i + 1, T) if m[i] and m[j]: N(x)[i] < N(x)[j]"
    x, m = torch.randn(16, 20, dtype=dtype), torch.rand(16, 20) < 0.7
    out = rule("model N -> real[T] input x: any input m: bool[T]", text).project(N=x, m=m)
    for given, found, kept in zip(x, out.values["N"], m, strict=True):
        assert (found[kept].diff() > 0).all() and torch.equal(found[~kept], given[~kept])
        expected = optimize.isotonic_regression(given[kept].numpy()).x
        np.testing.assert_allclose(found[kept], expected, atol=1e-4)


def test_named_sizes_and_padding():
    declared = "model N -> real[T] input x: real[T] input m: bool[T]"
    shares = rule(declared, "N(x)[m] >= 0, sum(N(x)[m]) = 1")
    x = torch.tensor([[0.75, 0.75, NAN], [-3, 2, INF], [1, 1, 1]])
    out = shares.project(N=x, m=torch.tensor([[1, 1, 0], [1, 1, 0], [0, 0, 0]]).bool())
    expected = torch.tensor([[0.5, 0.5, NAN], [0, 1, INF], [1, 1, 1]])
    torch.testing.assert_close(out.values["N"], expected, equal_nan=True)
    assert out.satisfied.tolist() == [True, True, False]
    rising = rule(declared, "forall i in range(T - 1): N(x)[i] < N(x)[i + 1]")
    for batch, length in [(3, 0), (3, 1), (0, 4), (3, 2), (2, 5000)]:
        out = rising.project(N=torch.randn(batch, length))
        assert out.satisfied.all() and (out.values["N"].diff() > 0).all()
    scaled = rule("model N -> real input x: real[T]", "N(x) <= T")
    for length in (2, 3):
        assert scaled.project(N=lambda _: tensor(9), x=torch.ones(1, length)).values["N"] == length
    x, y = 100 * torch.randn(2, 3, 5000)
    near = rule(declared, "norm2(N(x) - x) < 2")
    out = near.project(N=y, x=x)
    assert out.satisfied.all() and near(N=out.values["N"], x=x).satisfied.all()
    torch.testing.assert_close(out.values["N"], x + 2 * normalize(y - x), rtol=0, atol=1e-3)
    with pytest.raises(ValueError, match="too large to project"):
        rule(declared, "norm1(N(x)) <= 1").project(N=torch.randn(1, 5000))


def test_rows_and_columns_of_a_matrix():
    declared, x = "model N -> real[2, 3] input x: any", torch.randn(4, 2, 3)
    y = rule(declared, "sum(N(x), axis=0) = 1").project(N=x).values["N"]
    torch.testing.assert_close(y, x + 0.5 - x.mean(1, keepdim=True))
    y = rule(declared, "norm2(N(x), axis=1) <= [1, 0.5]").project(N=x).values["N"]
    torch.testing.assert_close(y, x / (x.norm(dim=2) / tensor(1, 0.5)).clamp(min=1)[..., None])
    text = "concat(N(x) @ [1, 0, 0], [1, 0] @ N(x)) <= 0"
    bounded = torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()
    y = rule(declared, text).project(N=x).values["N"]
    torch.testing.assert_close(y, x.clamp(max=0).where(bounded, x))


def test_several_models_calls_and_results():
    declared = "model N, M -> real model P -> (low: real, high: real) input a, b: real"
    ordered = rule(declared, "N(a) <= N(b), M(a) = 2 * a, P(a).low <= P(a).high")
    out = ordered.project(N=identity, M=identity, P=lambda a: (a, -a), a=tensor(3), b=tensor(1))
    expected = {"N(a)": 2, "N(b)": 2, "M": 6, "P.low": 0, "P.high": 0}
    assert {key: x.item() for key, x in out.values.items()} == pytest.approx(expected, abs=1e-5)
    out = rule(declared, "forall s in {-1, 1}: N(s * a) <= 1").project(N=identity, a=tensor(3))
    assert out.values["N"].tolist() == [[-3, 1]]


def test_probabilities_stay_in_their_range():
    sure = rule("model N -> prob[3] input x: any", "N(x)[0] >= 0.9, sum(N(x)) = 1")
    out = sure.project(N=tensor(0.1, 0.8, 0.1)[None])
    torch.testing.assert_close(out.values["N"][0], tensor(0.9, 0.1, 0))
    above = rule("model N -> logprob input x: real", "N(x) >= x")
    assert above.project(N=tensor(-3, -3), x=tensor(-1, 1)).satisfied.tolist() == [True, False]


def test_a_param_that_changes_is_read_again():
    capped = pickle.loads(
        pickle.dumps(rule("model N -> real[2] input x: any param c: real[2]", "N(x) <= c"))
    )
    c, y = tensor(1, 2), torch.full((1, 2), 9.0, requires_grad=True)
    with torch.inference_mode():
        assert capped.project(N=y, c=c).values["N"].tolist() == [[1, 2]]
    capped.project(N=y, c=c).values["N"].sum().backward()
    c.data[0] = 5
    assert capped.project(N=y, c=c).values["N"].tolist() == [[5, 2]]
    assert capped.project(N=y.half(), c=c).values["N"].dtype == torch.float32


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("N(x)[0] * N(x)[1] <= 1", "not linear"),
        ("exp(N(x)) <= 2", "not linear"),
        ("N(N(x)) <= 2", "not linear"),
        ("abs(N(x)) >= 1", "from below"),
        ("norm2(N(x)) = 1", "equates"),
        ("t * abs(N(x)[0]) <= 1", "unknown sign"),
        ("N(x)[0] > 0 -> N(x)[1] > 0", "choice"),
        ("N(x)[0] != 0", "choice"),
        ("N(x)[N(x) > 0] <= 1", "guard"),
        ("forall z[5] in [0, 1]: N(z) <= 1", "searched"),
    ],
)
def test_any_other_conjunct_is_named(text, reason):
    with pytest.raises(dl2c.SpecError, match=reason) as error:
        rule(DECLARED, f"N(x) >= -9, {text}").project(N=identity, **data(0))
    assert f"`{text}`" in str(error.value)


def test_the_example_obeys_its_rule(tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.syspath_prepend(EXAMPLES)
    path = tmp_path / "report.json"
    arguments = ["--scale", "smoke", "--seeds", "1", "--report", str(path)]
    importlib.import_module("quantiles").main(arguments)
    scores = {name: runs[0]["test"] for name, runs in json.loads(path.read_text()).items()}
    plain, projected = scores["baseline"], scores["trained_through"]
    assert plain["ordered_and_bounded"] < projected["ordered_and_bounded"] == 1
    assert projected["total_error"] < 1e-6 and projected["mse"] <= plain["mse"]
