"""Records, `like` and `except`, checked against lists of every possible row."""

import itertools
import pickle

import pytest
import torch

import dl2c
from helpers import mlp, rule

APPLICANT = """
record Applicant {
  income: real in [0, 500_000]
  age: int in [18, 100]
  sex: {female, male}
  region: onehot {north, south, west}
}
model N -> logits
input x: Applicant
"""
X = torch.tensor([[3e4, 30, 0, 1, 0, 0], [9e4, 55, 1, 0, 0, 1], [5e5, 18, 1, 0, 1, 0]])
SCALES = torch.tensor([1e5, 20, 1, 1, 1, 1])


def scorer(seed=0):
    torch.manual_seed(seed)
    network = mlp(6, 1)
    return lambda rows: 3 * network(rows / SCALES)[:, 0]


def variants(row):
    """The row with every sex and region."""
    pairs = itertools.product((0.0, 1.0), torch.eye(3).tolist())
    return torch.tensor([[*row[:2].tolist(), sex, *region] for sex, region in pairs])


def record_of(constraint):
    return constraint.records["x"]


@pytest.mark.parametrize("seed", range(3))
def test_categories_are_enumerated(seed):
    fair = rule(APPLICANT, "forall z like x except {sex, region}: N(z) - N(x) <= 0.05")
    model = scorer(seed)
    out = fair(N=model, x=X)
    worst = torch.stack([(model(variants(row)) - model(row[None])).max() for row in X])
    torch.testing.assert_close(out.loss, (worst - 0.05).relu())
    assert torch.equal(out.satisfied, worst <= 0.05) and not out.empty.any()
    assert torch.equal(out.witness["z"][:, :2], X[:, :2])
    assert record_of(fair).misfit(out.witness["z"]) is None


def test_one_free_field_is_a_box():
    rising = rule(APPLICANT, "forall z like x except income: z.income >= x.income -> N(z) >= N(x)")
    assert not rising.variables[0].within
    out = rising(N=lambda rows: -rows[:, 0] / 1e5, x=X)
    assert out.witness["z"][:, 0].tolist() == [5e5] * 3
    assert torch.equal(out.witness["z"][:, 1:], X[:, 1:])
    assert out.satisfied.tolist() == [False, False, True] and not out.empty.any()


@pytest.mark.parametrize(
    ("condition", "admits"),
    [
        ("a.region = north", lambda r: r[3] == 1),
        ("a.region != west and a.sex = male", lambda r: r[5] == 0 and r[2] == 1),
        ('a.region in {south, "west"}, a.sex != male', lambda r: r[3] == 0 and r[2] == 0),
        ("a.region not in {north, west}", lambda r: r[4] == 1),
        ("a.region != x.region and a.age < 21", lambda r: r[3] == 0 and r[1] < 21),
        ("a.sex != x.sex and a.region = x.region", lambda r: r[3] == 1 and r[2] == 1),
    ],
)
def test_a_whole_record_is_searched(condition, admits):
    worst = rule(APPLICANT, f"forall Applicant a: a.income <= 1000 and ({condition}) -> N(a) <= -9")
    weights = torch.tensor([1e-3, 0.01, 0.3, 0.5, -0.2, 0.9])
    corners = [variants(torch.tensor([1000.0, age])) for age in range(18, 101)]
    best = max(float(row @ weights) for row in torch.cat(corners) if admits(row))
    row = worst.options(seed=0, steps=40, restarts=4)(N=lambda a: a @ weights, x=X[:1]).witness["a"]
    assert admits(row[0]) and float(row[0] @ weights) == pytest.approx(best, abs=0.05)
    assert worst.records["a"].misfit(row) is None


def test_two_searched_rows():
    fair = rule(APPLICANT, "forall Applicant a, b like a except sex: N(b) - N(a) <= 0.9")
    out = fair.options(seed=0)(N=lambda rows: rows[:, 2] * rows[:, 0] / 5e5 * rows[:, 4], x=X)
    a, b = (fair.records[name].read(out.witness[name][0]) for name in "ab")
    assert not out.satisfied.any() and a["region"] == "south"
    assert b == a | {"sex": "male"} and a["sex"] == "female"


@pytest.mark.parametrize("backend", ["torch", "simd"])
def test_fields_of_an_input(backend):
    declarations = f"{APPLICANT} const RATE = [1, 2, 3]  def lives(r): x.region = r  param male = 7"
    for formula, expected in {
        "RATE[x.region] = 3": [False, True, False],
        "lives(south) or x.sex = female": [True, False, True],
        "grad(x.income * x[1], x).age > 1e5": [False, False, True],
        "x.sex = male": [False, True, True],
        "exists r in {north, south}: x.region = r": [True, False, True],
        "x.income / x.age > RATE[west] * 500": [False, True, True],
    }.items():
        assert rule(declarations, formula, backend)(x=X).satisfied.tolist() == expected


def test_any_text_names_a_field_or_a_category():
    declarations = """
        record record { in: real, "mean # radius": real in [0, 0.3]  p: {true, false}
          model: onehot {OR, not, "a\\b'", max}  if: bool  term: int in {36, 60} }
        input like: record
    """
    c = rule(
        declarations,
        """forall except like like except {term, if, "model"}: like.p = false and like.in < 1
        and like."mean # radius" >= 0 and except.model = max and except.if -> except.term < 50""",
    )
    out = c(like=torch.tensor([[0, 0.3, 1, 1, 0, 0, 0, 0, 36]]))
    read = c.records["except"].read(out.witness["except"][0])
    assert list(read.values())[2:] == ["false", "max", True, 60] and not out.satisfied
    assert '"mean # radius"' in c.rules[0]
    assert pickle.loads(pickle.dumps(c)).records == c.records


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, -1, r"row 1 of input x, field `income` .* \[0, 500000\], but it holds -1"),
        (0, torch.nan, "`income`.* holds nan"),
        (1, 30.5, "`age` of Applicant must be a whole number"),
        (2, 2, r"0 \(female\) or 1 \(male\), but it holds 2"),
        (3, 1, "`region`.* holds 1, 0, 1"),
        (5, 0, "`region`.* holds 0, 0, 0"),
    ],
)
def test_an_impossible_row_is_an_error(place, value, message):
    rows = X.clone()
    rows[1, place] = value
    with pytest.raises(ValueError, match=message):
        rule(APPLICANT, "forall z like x except age: N(z) > 0")(N=scorer(), x=rows)


def test_like_copies_any_type():
    declarations = "input k: int[T]  input p: prob[2]"
    c = rule(declarations, "forall j like k in [0, 2], q like p: sum(j) + sum(q) <= 0")
    out = c(k=torch.zeros(1, 3, dtype=torch.long), p=torch.zeros(1, 2))
    assert out.witness["j"].tolist() == [[2, 2, 2]] and out.witness["j"].dtype == torch.int64
    assert out.witness["q"].tolist() == [[1, 1]]


@pytest.mark.parametrize("unknown", ["Applicant z", "z like x except {age, region}"])
def test_find_a_row(unknown):
    text = f"{APPLICANT} find {unknown} where N(z) > 0, z.region != north, z.age <= 41"
    answer = dl2c.query(text, {"N": lambda z: z[:, 1] - 40.2 - z[:, 4], "x": X[0]}, seed=0)
    row = answer.records["z"].read(answer.values["z"])
    assert answer.found and (row["age"], row["region"]) == (41, "west")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("constraint c: x.incme > 0", "did you mean `income`"),
        ("constraint c: x.region = male", "`male` is not a category of this field"),
        ("constraint c: x.region = nort", "did you mean `north`"),
        ("constraint c: x.region = x.sex", "different categories"),
        ("constraint c: x.region in [north, west]", "a pair after `in` is an interval"),
        ("constraint c: forall z like x except sex, region: N(z) > 0", "except {sex, age}"),
        ("input v: real[2] constraint c: forall z like v except a: z > 0", "fields of a record"),
        ("record R { a: {1, 2} }", "its value or its position"),
        ("record R { a: int in [0.2, 0.8] }", "holds no value"),
        ("record R { a: real  a: int }", "declares `a` twice"),
        ("record R { a: {Self-emp} }", "goes in quotes"),
        ("record R { a: float }", "did you mean `real`"),
        ("record R { a: {west, north} } constraint c: x[north] > 0", "different positions"),
    ],
)
def test_faults(text, message):
    with pytest.raises(dl2c.SpecError, match=message):
        dl2c.compile(f"{APPLICANT}\n{text}")
