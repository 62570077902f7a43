"""Each logic against its table, and what each promises."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dl2c
import formulas as f
from helpers import NAN, mlp, rule, tensor
from truths import LOGICS, T_NORMS, assert_same_loss

ATOMS = "input p, q, r: prob input w: prob[3] input m: bool[3] input v: logits[4] input x: real input k: int"
# Each formula, and the truths of its outermost conjuncts for one sample.
FORMULAS = {
    "p and (q or not r)": lambda t, p, q, r, **_: [p, t.either(q, 1 - r)],
    "p or q and r or w[0]": lambda t, p, q, r, w, **_: [t.any([p, t.both(q, r), w[0]])],
    "p and q -> r": lambda t, p, q, r, **_: [t.implies(t.both(p, q), r)],
    "p <-> not (q or r)": lambda t, p, q, r, **_: [
        t.implies(p, 1 - t.either(q, r)),
        t.implies(1 - t.either(q, r), p),
    ],
    "(p -> q) -> r": lambda t, p, q, r, **_: [t.implies(t.implies(p, q), r)],
    "r or not (p -> q)": lambda t, p, q, r, **_: [t.either(r, 1 - t.implies(p, q))],
    "forall i in range(3) if m[i]: w[i] -> p": lambda t, w, m, p, **_: [
        t.implies(x, p) for x in w[m]
    ],
    "p -> forall i in range(3) if m[i]: w[i]": lambda t, w, m, p, **_: [t.implies(p, t.all(w[m]))],
    "(exists i in range(3) if m[i]: w[i]) or p": lambda t, w, m, p, **_: [t.any([*w[m], p])],
    "(exists t in w: not t) -> p": lambda t, w, p, **_: [t.implies(t.any(1 - w), p)],
    "class(v) = k -> class(v) != 0": lambda t, v, k, **_: [
        t.implies(v.softmax(0)[k], 1 - v.softmax(0)[0])
    ],
    "not v.p[1] and not sigmoid(x)": lambda t, v, x, **_: [1 - v.softmax(0)[1], 1 - x.sigmoid()],
    "x <= 0 -> p, not x <= 1": lambda t, x, p, **_: [
        t.implies((-x.relu()).exp(), p),
        (-(1 - x).relu()).exp(),
    ],
    "k = 1 or p, m[0] -> q": lambda t, k, p, q, m, **_: [
        t.either((k == 1).double(), p),
        t.implies(m[0].double(), q),
    ],
}


def atoms(batch=12):
    data = {name: torch.rand(batch) * 0.9 + 0.05 for name in "pqr"}
    data |= {
        "w": torch.rand(batch, 3) * 0.9 + 0.05,
        "v": torch.randn(batch, 4) * 2,
        "x": torch.randn(batch),
    }
    leaves = [x.requires_grad_() for x in data.values()]
    return data | {"m": torch.rand(batch, 3) < 0.5, "k": torch.randint(0, 4, [batch])}, leaves


def each_sample(data):
    for index in range(len(data["p"])):
        yield {
            name: x[index].double() if x.is_floating_point() else x[index]
            for name, x in data.items()
        }


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("logic", T_NORMS)
def test_a_t_norm_matches_its_table(logic, formula, backend):
    (data, leaves), t = atoms(), T_NORMS[logic]
    expected = torch.stack([t.total(FORMULAS[formula](t, **s)).double() for s in each_sample(data)])
    assert_same_loss(rule(ATOMS, formula, backend, logic)(**data).loss, expected, leaves)


def soft(sign, *parts):
    return sign * (sign * 5 * torch.stack(parts)).logsumexp(0) / 5


@pytest.mark.parametrize(
    ("logic", "formula", "reference"),
    [
        ("qll", "x <= p and (x > 1 or x = q)", lambda x, p, q, **_: soft(1, x - p, soft(-1, 1 - x, (x - q).abs()))),
        ("qll", "x != p -> not class(v) = 0", lambda x, p, v, **_: soft(-1, (x - p).abs(), *(v[0] - v[1:]))),
        ("qll", "forall i in range(3) if m[i] or i = 0: w[i] < x", lambda w, m, x, **_: soft(1, w[0] - x, *(w[1:][m[1:]] - x))),
        ("qll", "normInf(v) <= 1", lambda v, **_: v.abs().max() - 1),
        ("dl2(or = min)", "x >= 1 or p = q, v <= 0", lambda x, p, q, v, **_: (1 - x).relu().minimum((p - q).abs()) + v.relu().sum()),
        ("dl2(or = min)", "exists i in range(3) if m[i]: w[i] <= x", lambda w, m, x, **_: (w[m] - x).relu().min() if m.any() else x * 0 + 1),
    ],
)  # fmt: skip
def test_logics_of_real_terms_match_their_definitions(logic, formula, reference, backend):
    data, leaves = atoms()
    expected = torch.stack([reference(**sample) for sample in each_sample(data)])
    assert_same_loss(rule(ATOMS, formula, backend, logic)(**data).loss, expected, leaves)


@pytest.mark.parametrize("logic", LOGICS)
def test_every_logic_is_boolean_on_truths_of_0_and_1(logic, backend):
    table = dict(zip("pqr", torch.cartesian_prod(*[tensor(0, 1)] * 3).T, strict=True))
    for formula in (
        "p and not q or r",
        "p and q -> r",
        "(p <-> q) <-> r",
        "not (p -> q) or r",
        "p -> p",
    ):
        for kind, values in (("prob", table), ("bool", {name: x > 0 for name, x in table.items()})):
            out, gradients = rule(f"input p, q, r: {kind}", formula, backend, logic).value_and_grad(
                **values
            )
            assert torch.equal(out.loss <= 0, out.satisfied), formula
            assert out.loss.isfinite().all() and all(x.isfinite().all() for x in gradients.values())
            if logic in T_NORMS:
                assert ((out.loss == 0) | (out.loss >= 1)).all()


@pytest.mark.parametrize("logic", LOGICS)
@settings(max_examples=15)
@given(formula=f.formulas, seed=st.integers(0, 2**16))
def test_satisfied_is_exact_under_every_logic(logic, formula, seed):
    data = f.inputs(seed, f.EXTREMES + f.NOT_FINITE)
    out, expected = (
        rule(f.DECLARATIONS, formula.text, logic=logic)(**f.tensors(data)),
        formula(data),
    )
    np.testing.assert_array_equal(out.satisfied, expected.true)
    if logic == "dl2(or = min)":
        np.testing.assert_array_equal(out.loss == 0, expected.true)
        np.testing.assert_array_equal(out.loss > 0, expected.false)


def test_a_class_under_product_is_cross_entropy(backend):
    v, y = tensor([200, 0, 3], [0, 200, -200], [1, 2, 3], grad=True), torch.tensor([1, 1, 0])
    loss = rule("input v: logits[3] input y: int", "class(v) = y", backend, "product")(
        v=v, y=y
    ).loss
    assert_same_loss(loss, torch.nn.functional.cross_entropy(v.double(), y, reduction="none"), [v])


@pytest.mark.parametrize(
    ("logic", "formula", "loss"),
    [
        ("product", "class(v) != 0", 200),
        ("product", "not v.p[0]", 200),
        ("product", "class(v) = 1 or class(v) = 1", 200 - math.log(2)),
        ("product", "exists i in range(2): class(v) = 1", 200 - math.log(2)),
        ("s_product", "class(v) = 0 -> class(v) = 1", 200 - math.log(2)),
        ("product", "forall i in range(1000): half", 693.147),
        ("godel", "not rare", 1e-8),
        ("lukasiewicz", "not rare or false", 1e-8),
        ("product", "not rare", 1e-8),
    ],
)
def test_precision_near_0_and_1(logic, formula, loss, backend):
    c = rule("input v: logits[2] input half, rare: prob", formula, backend, logic)
    out, gradients = c.value_and_grad(v=tensor([200, 0]), half=tensor(0.5), rare=tensor(1e-8))
    assert out.loss.item() == pytest.approx(loss, rel=1e-5)
    assert all(x.isfinite().all() and x.any() for x in gradients.values())


@pytest.mark.parametrize(
    ("formula", "means"),
    [("p or not p", [0.83, 0.75, 1, 0.83]), ("p or p -> p", [0.75, 0.75, 0.75, 0.69])],
)
def test_no_boolean_rewrite_is_made(formula, means):
    p, found = torch.linspace(0.001, 0.999, 999), []
    for logic in ("s_product", "s_godel", "lukasiewicz", "product"):
        loss = rule("input p: prob", formula, logic=logic)(p=p).loss
        found.append(((-loss).exp() if "product" in logic else 1 - loss).mean().item())
    assert found == pytest.approx(means, abs=0.006)


@pytest.mark.parametrize("logic", LOGICS)
def test_padding_cannot_leak(logic, backend):
    formula = "forall i in range(T) if m[i]: class(v[i]) = 0 -> exists j in range(T) if m[j]: class(v[j]) = 1"
    c, v = (
        rule("input v: logits[T, 3] input m: bool[T]", formula, backend, logic),
        torch.randn(4, 3, 3),
    )
    padded = torch.cat([v, torch.full((4, 2, 3), NAN)], 1)
    (plain, slopes), (out, gradients) = (
        c.value_and_grad(v=x, m=x[..., 0].isfinite()) for x in (v, padded)
    )
    torch.testing.assert_close((out.loss, out.satisfied), (plain.loss, plain.satisfied))
    torch.testing.assert_close(gradients["v"], torch.cat([slopes["v"], torch.zeros(4, 2, 3)], 1))


@pytest.mark.parametrize("logic", LOGICS)
def test_a_searched_forall_uses_the_logic_at_the_witness(logic, backend):
    declarations = "model N -> logits[3] input x, w: real[8] input y: int"
    rest = "N({0}).p[0] -> class(N({0})) = y"
    searched = rule(
        declarations, f"forall z[8]: normInf(z - x) <= 3 and {rest.format('z')}", backend, logic
    )
    given = {"N": mlp(8, 3), "x": torch.rand(6, 8), "y": torch.randint(1, 3, [6])}
    out = searched(**given)
    at_witness = rule(declarations, rest.format("w"), backend, logic)(w=out.witness["z"], **given)
    torch.testing.assert_close((out.loss, out.satisfied), (at_witness.loss, at_witness.satisfied))
    assert not out.satisfied.all()


def test_using_wins_over_the_default_logic():
    both = dl2c.compile(
        "input p: prob constraint own using godel: p constraint other: p", logic="product"
    )
    assert both.own(p=tensor(0.25)).loss == 0.75
    assert both.other(p=tensor(0.25)).loss.item() == pytest.approx(math.log(4))


def test_logics_under_torch_compile():
    # Inductor's time grows steeply with the number of connectives, so this one stays short.
    (data, leaves), formula = atoms(), "class(v) = k -> p, x <= 0"
    for logic in ("s_product", "qll"):
        eager, compiled = (
            rule(ATOMS, formula, name, logic)(**data) for name in ("torch", "compile")
        )
        assert torch.equal(compiled.satisfied, eager.satisfied)
        assert_same_loss(compiled.loss, eager.loss.double(), leaves)


@pytest.mark.parametrize("logic", ["dl2", *LOGICS])
@pytest.mark.parametrize(
    ("formula", "direction"),
    [
        ("count(v) <= 1", 1),
        ("count(v.p > 0.2) = 1", 1),
        ("count(v < 0 or v > 99) >= 2", 1),
        ("count(v > 50) > 1", -1),
    ],
)
def test_count_has_a_gradient_under_every_logic(logic, formula, direction):
    v = tensor([0.5, 2, 30], grad=True)
    out = rule("input v: multilabel[3]", formula, logic=logic)(v=v)
    out.loss.backward()
    assert not out.satisfied and (v.grad.sign() == direction).all()


def test_count_is_unknown_with_nan_and_can_be_searched(backend):
    c = rule("input v: real[3] input m: bool[3]", "count(m and v > 0) <= 1", backend)
    v, m = tensor([1, torch.nan, -1], [1, torch.nan, -1]), torch.tensor([[1, 1, 1], [1, 0, 1]])
    assert c(v=v, m=m).satisfied.tolist() == [False, True]
    searched = rule("input v: real[9]", "forall z[9] in [v - 1, v + 1]: count(z > 0) < 9", backend)
    assert searched(v=tensor([-0.9] * 9, [-1.1] * 9)).satisfied.tolist() == [False, True]


@pytest.mark.parametrize("logic", T_NORMS)
def test_a_condition_on_integer_data_acts_as_a_guard(logic):
    head, pairs = "input a, b: logits[4] input s: int", "exists i in range(4), j in range(4)"
    given = {"a": torch.randn(7, 4), "b": torch.randn(7, 4), "s": torch.arange(7)}
    joined = rule(head, f"{pairs}: class(a) = i and class(b) = j and i + j = s", logic=logic)
    guarded = rule(head, f"{pairs} if i + j = s: class(a) = i and class(b) = j", logic=logic)
    torch.testing.assert_close(joined(**given).loss, guarded(**given).loss)
    assert rule(head, "argmax(a) = s + 4", logic=logic)(**given).loss.max() <= 1


@pytest.mark.parametrize("logic", ["product", "s_product", "godel", "lukasiewicz"])
@pytest.mark.parametrize("given", ["class(v) = 1", "v[0] < 0.2"])
@pytest.mark.parametrize(
    "then",
    [
        "k > 0 and v.p[0]",
        "v.p[0] and not (k = 0 or k > 5)",
        "exists i in range(1) if i < k: v.p[i]",
    ],
)
def test_what_implies_a_plain_falsehood_is_denied(logic, given, then):
    def run(formula, k):
        v = tensor([0.1, 0.7, -1], grad=True)
        c = rule("input v: logits[3] input k: int", formula, logic=logic)
        loss = c(v=v, k=torch.tensor([k])).loss
        return loss, torch.autograd.grad(loss, v)[0]

    torch.testing.assert_close(run(f"{given} -> {then}", 0), run(f"not {given}", 0))
    torch.testing.assert_close(run(f"{given} -> {then}", 1), run(f"{given} -> v.p[0]", 1))
