"""Inputs on which hand-written losses go wrong, each with its right result."""

import pytest
import torch

from helpers import INF, NAN, identity, rule, tensor

XY = "input x, y: real"
VECTOR = "input v: real[n]"


def test_a_long_or_of_small_violations_stays_positive(backend):
    for formula in ("exists t in v: t <= 0", " or ".join(f"v[{i}] <= 0" for i in range(46))):
        out = rule("input v: real[46]", formula, backend)(v=torch.full((1, 46), 0.1))
        assert out.loss > 0 and not out.satisfied


def test_a_true_disjunct_after_many_large_violations_gives_zero(backend):
    v = tensor([10.0] * 39 + [-1.0], grad=True)
    for formula in ("exists t in v: t <= 0", " or ".join(f"v[{i}] <= 0" for i in range(40))):
        out = rule("input v: real[40]", formula, backend)(v=v)
        assert out.loss == 0 and out.satisfied
        assert not torch.autograd.grad(out.loss, v)[0].any()


def test_the_order_of_a_long_or_does_not_matter(backend):
    v = tensor([0.1] * 50 + [10.0] * 50, [10.0] * 50 + [0.1] * 50)
    for formula in ("exists t in v: t <= 0", " or ".join(f"v[{i}] <= 0" for i in range(100))):
        loss = rule("input v: real[100]", formula, backend)(v=v).loss
        assert loss.tolist() == pytest.approx([1, 1], rel=1e-5)


def test_not_a_class_among_a_thousand(backend):
    v = torch.zeros(4, 1000)
    v[:, 7] = tensor(1e-3, 50, 0, -1)
    c = rule("input v: real[1000] input y: int", "class(v) != y", backend)
    out, gradients = c.value_and_grad(v=v, y=torch.full((4,), 7))
    assert out.satisfied.tolist() == (out.loss == 0).tolist() == [False, False, True, True]
    assert out.loss.isfinite().all() and gradients["v"].isfinite().all()
    assert (gradients["v"][:2, 7] > 0).all()


@pytest.mark.parametrize(
    ("formula", "x", "y", "loss"),
    [
        ("not x <= 0", [-1, 0, 1], 0, [1, 1, 0]),
        ("x != y", [2, 1, 3e38], [2, 3, -3e38], [1, 0, 0]),
        ("x = y", [1, INF], [3, INF], [2, 0]),
        ("x <= y", [INF, -INF], [INF, -INF], [0, 0]),
        ("x < y", [INF, 1], [INF, 1], [1, 1]),
        ("x <= 0", [NAN], 0, [NAN]),
        ("not x <= 0", [NAN], 0, [NAN]),
        ("x != y", [NAN], 0, [NAN]),
        ("x <= 0 and y <= 0", [NAN, NAN], [2, -1], [2, NAN]),
        ("x <= 0 or y <= 0", [NAN, NAN], [2, -1], [NAN, 0]),
        ("x <= 1e39", [3e38, INF], 0, [0, 0]),
        ("x <= 0.1", [0.1], 0, [0]),
    ],
)
def test_comparisons(formula, x, y, loss, backend):
    x = tensor(*x)
    out = rule(XY, formula, backend)(x=x, y=tensor(y)[0].expand_as(x))
    torch.testing.assert_close(out.loss, tensor(*loss), equal_nan=True, rtol=0, atol=0)
    assert out.satisfied.tolist() == [value == 0 for value in loss]


def test_xi_is_the_cost_of_a_tie_and_of_a_false_flag(backend):
    formula = "x != y, x < y, k = 1, exists i in range(2) if k > 5: x < 0"
    c = rule(XY + " input k: int", formula, backend, logic="dl2(xi = 0.25)")
    assert c(x=tensor(2), y=tensor(2), k=torch.tensor([4])).loss == 1


@pytest.mark.parametrize(
    ("formula", "slope"), [("x < 0", 1), ("x > 0", -1), ("x <= 0", 0), ("x != 0", 1)]
)
def test_subgradients_at_a_tie(formula, slope, backend):
    assert rule(XY, formula, backend).value_and_grad(x=tensor(0))[1]["x"] == slope


@pytest.mark.parametrize(
    "formula",
    [
        "x <= 0 or log(x) >= -1",
        "x > 0 -> sqrt(x) / x >= 2",
        "x <= 0 or sum(softmax([log(x), 1 / x])) + norm2([x / x, 1]) + max([x / x, 0]) >= 9",
        "x <= 0 or N(log(x)) >= 1",
        "x <= 0 or [x / x, 1] @ [x, x] >= 1 or (x - 1) ** 0.5 >= 1",
    ],
)
def test_nan_in_a_branch_that_does_not_matter_reaches_no_gradient(formula, backend):
    x = tensor(0, -1, grad=True)
    out = rule(XY + " model N -> real", formula, backend)(x=x, N=identity)
    out.loss.sum().backward()
    assert out.loss.tolist() == x.grad.tolist() == [0, 0]


def test_a_tiny_violation_survives_flushed_denormals_and_a_mean(backend):
    x, y = torch.zeros(2, 4096)
    x[0], y[0] = 1.5e-38, 1.4e-38
    torch.set_flush_denormal(True)
    try:
        assert rule(XY, "x <= y", backend)(x=x, y=y).loss.mean() > 0
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("kind", ["int", "real"])
def test_unsigned_integers_do_not_wrap(kind, backend):
    x, y = torch.tensor([[3, 5], [5, 3]], dtype=torch.uint8)
    loss = rule(f"input x, y: {kind}", "x - y <= 0", backend)(x=x, y=y).loss
    assert loss.tolist() == [0, 1 if kind == "int" else 2]


@pytest.mark.parametrize(("dtype", "violation"), [(torch.bfloat16, 1), (torch.float16, 100)])
def test_half_precision_is_widened(dtype, violation, backend):
    v = torch.full((1, 1000), violation, dtype=dtype, requires_grad=True)
    loss = rule(VECTOR, "v <= 0", backend)(v=v).loss
    loss.backward()
    assert loss.dtype == torch.float32 and loss == 1000 * violation
    assert v.grad.dtype == dtype and (v.grad == 1).all()


def test_a_literal_takes_the_precision_of_the_tensor_that_it_meets(backend):
    declarations = XY + " input v: real[2] param e = 0.1 const C = [0.1, 0.1]"
    c = rule(declarations, "x = 0.1, y = 0.1, x = e, y = e, v = C", backend)
    assert c(
        x=tensor(0.1), y=torch.tensor([0.1], dtype=torch.float64), v=tensor([0.1, 0.1])
    ).satisfied


def test_norm2_neither_overflows_nor_vanishes(backend):
    v = tensor([0, 0], [1e-23, 0], [2e19, 0], [5, 12])
    out, gradients = rule(VECTOR, "norm2(v) <= 0", backend).value_and_grad(v=v)
    assert out.loss.tolist() == tensor(0, 1e-23, 2e19, 13).tolist()
    assert gradients["v"][:3].tolist() == [[0, 0], [1, 0], [1, 0]]
    assert not rule(VECTOR, "norm2(v) >= 1", backend).value_and_grad(v=v[:1])[1]["v"].any()


@pytest.mark.parametrize(
    "formula",
    ["log(a.p[1]) >= 0", "a.logp[1] >= 0", "kl(b.p, a.p) <= 0", "cross_entropy(b.p, a.p) <= 0"],
)
def test_logs_of_probabilities_at_a_logit_gap_of_200(formula, backend):
    c = rule("input a, b: logits[2]", formula, backend)
    out, gradients = c.value_and_grad(a=tensor([200, 0]), b=tensor([0, 200]))
    assert out.loss == 200 and gradients["a"].tolist() == [[1, -1]]


def test_kl_takes_zero_times_log_zero_as_zero(backend):
    c = rule("input p, q: prob[3]", "kl(p, q) <= 0", backend)
    out, gradients = c.value_and_grad(p=tensor([1, 0, 0]), q=tensor([0.5, 0.5, 0]))
    assert out.loss.item() == pytest.approx(0.693147) and gradients["q"].tolist() == [[-2, 0, 0]]


def test_batched_equals_looped(backend):
    c, v = rule(VECTOR, "exists t in v: t <= -2 or max(v) < 0", backend), torch.randn(5, 4)
    assert torch.equal(c(v=v).loss, torch.cat([c(v=row[None]).loss for row in v]))


def test_a_param_as_a_number_and_as_a_tensor(backend):
    c, x = rule(XY + " param e = 0.3", "x <= 1 - e", backend), torch.randn(50)
    e = torch.tensor(0.05, requires_grad=True)
    loss = c(x=x, e=e).loss
    assert torch.equal(loss, c(x=x, e=0.05).loss) and not torch.equal(loss, c(x=x).loss)
    assert torch.autograd.grad(loss.sum(), e)[0] == (x > 0.95).sum()


@pytest.mark.parametrize("length", [0, 3])
def test_a_guard_that_admits_nothing(length, backend):
    given = {"v": torch.full((2, length), NAN), "m": torch.zeros(2, length, dtype=torch.bool)}
    for word, loss in (("forall", 0), ("exists", 1)):
        c = rule(VECTOR + " input m: bool[n]", f"{word} i in range(n) if m[i]: v[i] <= 0", backend)
        out, gradients = c.value_and_grad(**given)
        assert out.loss.tolist() == [loss] * 2 and not gradients["v"].any()


def test_a_guard_excludes_an_index_past_the_end(backend):
    c = rule(VECTOR, "forall i in range(n) if i + 1 < n: v[i] <= v[i + 1]", backend)
    out, gradients = c.value_and_grad(v=tensor([3, 1, 2], [1, 2, 3]))
    assert out.loss.tolist() == [2, 0] and gradients["v"].tolist() == [[1, -1, 0], [0, 0, 0]]


def test_an_index_out_of_range_is_unknown_unless_it_does_not_matter(backend):
    declarations = "input v: real[2] input tags: int[2] input k: int"
    given = {
        "v": tensor([1, 0], [1, 0]),
        "tags": torch.tensor([[0, 0]] * 2),
        "k": torch.tensor([0, 5]),
    }
    for formula in ("v[k + 1] <= 0", "not tags[k + 1] = 1"):
        out = rule(declarations, formula, backend)(**given)
        assert out.loss[0] == 0 and out.loss[1].isnan() and not out.satisfied[1]
    assert rule(declarations, "k < 2 -> class(v) = k", backend)(**given).satisfied.all()


def test_weight_zero_gives_zero_gradients(backend):
    x = tensor(NAN, 3e38, 0, grad=True)
    (0 * rule(XY, "log(x) <= -3e38 or x * x < 0", backend)(x=x).loss).sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_an_upper_bound_on_norm_inf_has_a_hinge_for_each_element(backend):
    out, gradients = rule(VECTOR, "normInf(v) <= 1", backend).value_and_grad(v=tensor([3, -2, 0.5]))
    assert out.loss == 3 and gradients["v"].tolist() == [[1, -1, 0]]


def test_an_empty_batch(backend):
    out, gradients = rule(VECTOR, "max(softmax(v)) <= 0", backend).value_and_grad(
        v=torch.ones(0, 3)
    )
    assert out.loss.shape == (0,) and gradients["v"].shape == (0, 3)


def test_a_gradient_can_be_differentiated_again(backend):
    x = tensor(2, grad=True)
    (slope,) = torch.autograd.grad(rule(XY, "x ** 3 <= 0", backend)(x=x).loss, x, create_graph=True)
    assert slope == 12 and torch.autograd.grad(slope, x)[0] == 12
