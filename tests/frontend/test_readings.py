"""Rules as a user of NumPy, PyTorch or a logic textbook would write them.

Each one means what that user expects, or is refused with a hint that keeps the meaning.
"""

import warnings

import numpy as np
import pytest
import torch

import dl2c
from helpers import rule

HEAD = """
    input x, w: real[3]  input M: real[2, 3]  input v: logits[3]  input S: logits[2, 3]
    input p, q: prob[3]  input L: multilabel[3]  input s: logits[1]  input r: prob[1]
    input m: bool[3]  input y: int  input t: int[2]  input a: real
    labels cat, dog, fox
    const parent = [2, 2, 2]  const PETS = [cat, fox]
    def near(z, eps): abs(z) <= eps
"""
pytestmark = pytest.mark.filterwarnings("ignore::dl2c.SpecWarning")


def samples(count=200):
    rng = np.random.default_rng(0)
    shapes = {"x": [3], "w": [3], "M": [2, 3], "v": [3], "S": [2, 3], "L": [3], "s": [1], "a": []}
    data = {name: rng.normal(size=[count, *shape]) for name, shape in shapes.items()}
    data |= {name: rng.random([count, size]) for name, size in {"p": 3, "q": 3, "r": 1}.items()}
    integers = {"y": rng.integers(3, size=count), "t": rng.integers(3, size=[count, 2])}
    return data | integers | {"m": rng.random([count, 3]) < 0.5}


DATA = samples()
NUMPY = vars(np) | {
    "softmax": lambda v: np.exp(v) / np.exp(v).sum(-1, keepdims=True),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "norm": np.linalg.norm,
}

MEANT = [
    # Element by element.
    ("all(x > 0)", "all(x > 0)"),
    ("any(x > 1)", "any(x > 1)"),
    ("not any(x > 1)", "not any(x > 1)"),
    ("all(x > 0 -> x > 0.9)", "all((x <= 0) | (x > 0.9))"),
    ("all(x > 0) -> all(w > 0)", "not all(x > 0) or all(w > 0)"),
    ("all(x > 0 or w > 0)", "all((x > 0) | (w > 0))"),
    ("any(x > 0 and w > 0)", "any((x > 0) & (w > 0))"),
    ("all(x > 0 <-> m)", "all((x > 0) == m)"),
    ("all(p -> p[parent])", "all((p <= 0.5) | (p[2] > 0.5))"),
    ("all(not p)", "all(p <= 0.5)"),
    ("not all(p)", "not all(p > 0.5)"),
    ("all(t != 0)", "all(t != 0)"),
    ("all(class(S) != cat)", "all(S.argmax(1) != 0)"),
    ("any(class(S) = t)", "any(S.argmax(1) == t)"),
    ("all(class(S) = dog -> t = dog)", "all((S.argmax(1) != 1) | (t == 1))"),
    ("all(m -> M > -1)", "all(~m | (M > -1))"),
    ("all(t[:, None] = 0 -> M > 0)", "all((t[:, None] != 0) | (M > 0))"),
    ("all(a > 0 -> x > -1)", "a <= 0 or all(x > -1)"),
    ("all(any(M > 0, axis=0))", "(M > 0).any(0).all()"),
    ("any(all(M > 0, axis=1))", "(M > 0).all(1).any()"),
    ("any(M > 0, dim=-1)", "(M > 0).any(1).all()"),
    ("all(any(M > 0, 0) -> m)", "all(~(M > 0).any(0) | m)"),
    (
        "any(all(class(S)[:, None] = [0, 1, 2] or M > 0, axis=0))",
        "((S.argmax(1)[:, None] == [0, 1, 2]) | (M > 0)).all(0).any()",
    ),
    ("class(S)[t > 0] = t[t > 0]", "all(S.argmax(1)[t > 0] == t[t > 0])"),
    ("class(S)[t > 0] = (t - 1)[t > 0]", "all(S.argmax(1)[t > 0] == t[t > 0] - 1)"),
    ("class(S)[t > 0] = class(M)[t > 0]", "all((S.argmax(1) == M.argmax(1))[t > 0])"),
    ("class(S)[t > 0] in {cat, dog}", "all(S.argmax(1)[t > 0] < 2)"),
    ("class(S)[..., :y] = dog", "all(S.argmax(1)[:y] == 1)"),
    ("all(t > 0 -> class(S) = t - 1)", "all((t == 0) | (S.argmax(1) == t - 1))"),
    ("count(class(S)[t > 0] != cat) = 1", "sum(S.argmax(1)[t > 0] != 0) == 1"),
    ("all(class(S)[:-1] = cat -> class(S)[1:] != fox)", "list(S.argmax(1)) != [0, 2]"),
    ("forall r in {[-9, 0], [-1, 9]}: a in r", "-1 <= a <= 0"),
    ("any(x[m] > 0)", "any(x[m] > 0)"),
    ("all(x[m] > 0 or w[m] > 0)", "all((x[m] > 0) | (w[m] > 0))"),
    ("any(-0.3 < x < 0.3)", "any(abs(x) < 0.3)"),
    ("any(x in [0, 0.5])", "any((0 <= x) & (x <= 0.5))"),
    ("any(near(x, 0.3))", "any(abs(x) <= 0.3)"),
    ("all([a > 0, y != 1, p[0]])", "a > 0 and y != 1 and p[0] > 0.5"),
    ("any([a > 1, y = 1 and m[0]])", "a > 1 or (y == 1 and m[0])"),
    ("all(m -> exists i in range(2): M[i, 0] > 1)", "not any(m) or any(M[:, 0] > 1)"),
    ("forall i in range(2): any(M[i] > x)", "(M > x).any(1).all()"),
    ("forall i in range(2): all(i < 1 -> M[i + 1] > -1)", "all(M[1] > -1)"),
    ("sum(x[any(M > 0, axis=0)]) > 0", "x[(M > 0).any(0)].sum() > 0"),
    ("all(x > 0) + any(w > 1) = 1", "all(x > 0) != any(w > 1)"),
    # Counting.
    ("count(p) <= 1", "sum(p > 0.5) <= 1"),
    ("count(m) = y", "sum(m) == y"),
    ("count(x > 0) >= 2", "sum(x > 0) >= 2"),
    ("count(x > 0 and not m) = 1", "sum((x > 0) & ~m) == 1"),
    ("count(p) > count(q)", "sum(p > 0.5) > sum(q > 0.5)"),
    ("count(p) % 2 = 0", "sum(p > 0.5) % 2 == 0"),
    ("count(p) in {0, 3}", "sum(p > 0.5) in (0, 3)"),
    ("count(M > 0, axis=1) <= 2", "all((M > 0).sum(1) <= 2)"),
    ("count(x[m] > 0) = 1", "sum(x[m] > 0) == 1"),
    ("count(class(S) = dog) = 1", "sum(S.argmax(1) == 1) == 1"),
    ("count([a > 0, p[0], y = 1]) = 1", "sum([a > 0, p[0] > 0.5, y == 1]) == 1"),
    ("class(v) = count(M[:, 0] > 0)", "v.argmax() == sum(M[:, 0] > 0)"),
    ("forall i in range(2): count(M[i] > 0) > i", "all((M > 0).sum(1) > [0, 1])"),
    ("count(L) >= 2", "sum(L > 0) >= 2"),
    # A textbook's connectives.
    ("p[0] xor p[1]", "(p[0] > 0.5) != (p[1] > 0.5)"),
    ("xor(a > 0, y = 1)", "(a > 0) != (y == 1)"),
    ("m[0] ⊕ m[1] ⊕ m[2]", "sum(m) % 2 == 1"),
    ("m[0] or m[1] xor m[2] and a > 0", "m[0] | m[1] ^ m[2] & (a > 0)"),
    ("all(p xor m)", "all((p > 0.5) != m)"),
    ("sum(m xor x > 0) = 1", "sum(m != (x > 0)) == 1"),
    ("not a > 0 -> y = 1", "a > 0 or y == 1"),
    ("∀ i ∈ {0, 2}: ∃ j ∈ {0, 1}: M[j, i] ≥ 0", "(M[:, [0, 2]] >= 0).any(0).all()"),
    ("y ∉ {cat, fox}", "y == 1"),
    ("class(v) not in {cat, dog}", "v.argmax() == 2"),
    ("all(t not in {cat})", "all(t != 0)"),
    ("class(v) in [0, 1]", "v.argmax() <= 1"),
    ("x > 0 -> a > 0", "not all(x > 0) or a > 0"),
    ("y = 1 -> x > 0", "y != 1 or all(x > 0)"),
    # One logit, and independent ones.
    ("s.p >= 0.7", "sigmoid(s[0]) >= 0.7"),
    ("s.logp[0] >= -1", "log(sigmoid(s[0])) >= -1"),
    ("class(s) = 1", "s[0] > 0"),
    ("class(s) = y % 2", "(s[0] > 0) == y % 2"),
    ("class(r) = 0", "r[0] <= 0.5"),
    ("class(s) = class(r)", "(s[0] > 0) == (r[0] > 0.5)"),
    ("class(s) + y = 2", "(s[0] > 0) + y == 2"),
    ("not s.p", "s[0] <= 0"),
    ("sum(L.p) <= 1.5", "sigmoid(L).sum() <= 1.5"),
    ("L[0] -> L[1]", "L[0] <= 0 or L[1] > 0"),
    # Arithmetic.
    ("sum(max(x, 0.0)) <= 1", "maximum(x, 0).sum() <= 1"),
    ("sum(max(0, x)) <= 1", "maximum(x, 0).sum() <= 1"),
    ("sum(max(M, axis=0)) <= 1", "M.max(0).sum() <= 1"),
    ("max(a, 0) <= 0.5", "a <= 0.5"),
    ("min(x, w) <= 0", "all(minimum(x, w) <= 0)"),
    ("max([a, x[0]]) <= 0", "a <= 0 and x[0] <= 0"),
    ("-a ** 2 >= -1", "-a ** 2 >= -1"),
    ("2 ** -y >= 0.5", "y <= 1"),
    ("y / 2 = 0.5", "y == 1"),
    ("(y - 2) % 3 = 1", "(y - 2) % 3 == 1"),
    ("mean(M, 0) <= 0.5", "all(M.mean(0) <= 0.5)"),
    ("mean(x > 0) >= 0.5", "mean(x > 0) >= 0.5"),
    ("norm2(M) <= 2", "norm(M) <= 2"),
    ("||x - w||_1 <= 3", "norm(x - w, 1) <= 3"),
    ("x @ w > 0", "x @ w > 0"),
    ("M @ x > 0", "all(M @ x > 0)"),
    ("argmax(M) < 3", "M.argmax() < 3"),
    ("softmax(M, dim=0)[0] > 0.4", "all(softmax(M.T)[:, 0] > 0.4)"),
    ("v.p[y] > 0.3", "softmax(v)[y] > 0.3"),
    ("S.p[:, 0] > 0.2", "all(softmax(S)[:, 0] > 0.2)"),
    ("x[1:] >= x[:-1]", "all(diff(x) >= 0)"),
    ("x[::-1][0] > x[-2]", "x[2] > x[1]"),
    ("M[[0, 1], t] > 0", "all(M[[0, 1], t] > 0)"),
    ("M[..., y] > 0", "all(M[..., y] > 0)"),
    ("x[not m] > 0", "all(x[~m] > 0)"),
    ("sum(concat([x, w], 0)) > 0", "sum(x + w) > 0"),
    ("clamp(x, 0, 1) >= 0.1", "all(x >= 0.1)"),
]


@pytest.mark.parametrize(("formula", "meaning"), MEANT, ids=[formula for formula, _ in MEANT])
def test_a_rule_means_what_its_writer_expects(formula, meaning):
    rows = [dict(zip(DATA, row, strict=True)) for row in zip(*DATA.values(), strict=True)]
    expected = [bool(eval(meaning, NUMPY | row)) for row in rows]
    assert len(set(expected)) == 2
    given = {name: torch.tensor(value) for name, value in DATA.items()}
    for logic in ("dl2", "product"):
        assert rule(HEAD, formula, logic=logic)(**given).satisfied.tolist() == expected


@pytest.mark.parametrize(
    ("formula", "offers"),
    [
        ("forall d in [0, 500]: a <= d", ["`d in {0, 500}`", "`d[] in [0, 500]`"]),
        ("exists z in [x - 1, x + 1]: z <= w", ["`z[3] in [x - 1, x + 1]`"]),
        ("class(v) in [cat, fox]", ["`{cat, fox}`"]),
        ("y in [cat, fox]", ["`{cat, fox}`"]),
        ("class(v) in PETS", ["`{PETS[0], PETS[1]}`"]),
        ("sum(max(x, 0)) <= 1", ["`max(x, axis=0)`", "`max(x, 0.0)`"]),
        ("min(M, 1) <= 1", ["`min(M, axis=1)`", "`min(M, 1.0)`"]),
        ("x > 0 -> x > 0.9", ["`all(A -> B)`", "`all(A) -> all(B)`"]),
        ("p -> p[parent]", ["`all(A -> B)`"]),
        ("m and a > 0 -> (y = 1 -> near(x, 1))", ["`all(A -> B)`"]),
        ("t[:, None] = 0 -> M > 0", ["`all(A -> B)`"]),
        ("x > 0 or a > 0 or w > 0", ["`all(A or B)`", "`all(A) or all(B)`"]),
        ("x in [0, 1] <-> m", ["`all(A <-> B)`"]),
        ("p xor q", ["`all(A xor B)`"]),
        ("forall i in range(2) if M[i] > 0 or m: a > i", ["`all(A or B)`"]),
        ("forall d[] in [0, 1]: sigmoid(x + d) -> sigmoid(w + d)", ["`all(A -> B)`"]),
        ("not p", ["`all(not A)`", "`not all(A)`"]),
        ("not (m and L)", ["`all(not A)`"]),
        ("not class(S) = cat", ["`all(not A)`"]),
        ("t not in {cat}", ["`all(not A)`"]),
        ("class(S) != cat", ["`all(a != b)`", "`any(a != b)`"]),
        ("class(S)[t > 0] != cat", ["`all(a != b)`"]),
        ("y != {cat, dog}", ["`t not in {a, b}`"]),
        ("x in {w, -w}", ["`all(t = a or t = b)`"]),
        ("near(x, eps=1)", ["put it in brackets"]),
        ("class(L) = 0", ["independent"]),
        ("class(x[:1]) = 0", ["`logits[1]`"]),
        ("class(v[0]) = 0", ["needs a vector"]),
        ("cross_entropy(v.p, y) <= 1", ["`-v.logp[y]`"]),
        ("a in (0, 1)", ["`[low, high]`"]),
        ("clamp(x, min=0, max=1) <= w", ["`clamp(x, low, high)`"]),
        ("sum(M, keepdims=true) <= 1", ["`sum(x, axis)`"]),
        ("argmin(x) = y", ["`argmax(-x)`"]),
        ("log2(a) <= 1", ["`log(x) / log(2)`"]),
        ("norm(x) <= 1", ["`norm2`"]),
        ("x.sum() <= 1", ["`sum(...)`"]),
        ("x.shape[0] > 1", ["`real[T]`"]),
        ("torch.relu(x) <= 1", ["no prefix"]),
        ("sigmod(a) <= 0.5", ["`sigmoid`"]),
        ("sqtr(a) <= 0.5", ["`sqrt`"]),
        ("m[0] nor m[1]", ["`not (A or B)`"]),
        ("m[0] implies m[1]", ["`->`"]),
        ("y mod 2 = 0", ["`%`"]),
        ("all(x[i] > 0 for i in range(3))", ["`forall i in range(n): ...`"]),
        ("any(m[0], m[1])", ["`any([a > 0, b > 0])`"]),
        ("|a| <= 1", ["`abs(x)`"]),
        ("y // 2 = 0", ["quotient"]),
    ],
)
def test_a_doubtful_rule_is_refused_with_its_readings(formula, offers):
    with pytest.raises(dl2c.SpecError) as caught:
        rule(HEAD, formula)
    assert [offer for offer in offers if offer not in str(caught.value)] == []


@pytest.mark.parametrize(
    "name", ["median", "gelu", "sinh", "cumprod", "log1p", "logsumexp", "norm3"]
)
def test_another_function_is_not_taken_for_a_slip(name):
    with pytest.raises(dl2c.SpecError, match="unknown") as caught:
        rule(HEAD, f"{name}(x) <= 1")
    assert "did you mean" not in str(caught.value)


@pytest.mark.parametrize(
    ("formula", "warning"),
    [
        ("p[0] -> p[1], sum(p > 0.5) <= 2", "this part of `c` gives no gradient"),
        ("forall i in range(2): p[i] and argmax(M[i]) = 0", "this part of `c` gives no gradient"),
        ("argmax(v) = y", "`c` gives no gradient"),
        ("x != 0", "as soon as one element differs"),
        ("not x > 0", "as soon as one element fails"),
        ("p -> q[0]", "only if all of it is"),
        ("v[0].p > 0.5", "sigmoid of one logit"),
        ("max(v).p > 0.5", "sigmoid of one logit"),
        ("s[0].p > 0.5, L[0].p > 0.5, class(S)[t > 0] = cat", None),
        ("y in t -> a > 0", "is an interval"),
        ("p[0] -> p[1], count(p) <= 2", None),
        ("y = 1 -> x != w", None),
        ("forall z[3]: z in [0, 1] and abs(z - x) <= 1 -> sigmoid(z) >= q", None),
        ("forall z[3]: z <= 0 or z >= 1 or tanh(z) > w", None),
    ],
)
def test_compiling_warns(formula, warning):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dl2c.compile(f"{HEAD} constraint c: {formula}", backend="torch")
    assert [warning in str(own.message) for own in caught] == [True] * bool(warning)
    assert all(own.category is dl2c.SpecWarning and own.filename == __file__ for own in caught)
