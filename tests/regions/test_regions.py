"""Each way of writing a region is recognised, and a search reaches the true worst point in it."""

import itertools

import pytest
import torch

import dl2c
from dl2c_runtime import EmptyDomainWarning
from helpers import rule, tensor

DECLARATIONS = """
    input x: real[4]  input w: real[4]
    param rows: real[3, 4] = [[1, 0, 0, 2], [0, 3, 1, 0], [2, 2, 0, 1]]
    const ALLOWED = [0, 1, 3]
"""
X, STEPS = tensor(0, 1, 2, 1), [step / 2 for step in range(-2, 7)]
GRID = torch.tensor(list(itertools.product(STEPS, repeat=4)))
BOX = "z in [0, 3]"
# Each region has its corners on the grid, so the grid holds the worst point of a linear rule.
REGIONS = [
    ("levels", "z[4]", "z in {0, 1}"),
    ("levels", "z[4]", f"{BOX} and z in ALLOWED and z[1] <= 2"),
    ("levels", "z[4]", f"{BOX} and (z[2] = 0 or z[2] = 1)"),
    ("levels", "z[4]", f"{BOX} and (forall i in range(4): z[i] <= 0.5 or z[i] in [2, 2.5])"),
    ("levels", "z[4]", "z * (1 - z) = 0"),
    ("levels", "z[4]", "z * z = z"),
    ("levels", "z[4]", "z ** 2 = 1"),
    ("levels", "z[4]", "abs(z - x) = 1"),
    ("levels", "z[4]", "z in [-1, 0] and abs(z) >= 0.5"),
    ("levels", "z[4]", f"{BOX} and (exists c in ALLOWED: z[0] = c) and z[0] <= 2"),
    ("union", "z[4]", "all(z in [0, 0.5]) or all(z in [2, 2.5])"),
    ("union", "z[4]", f"{BOX} and (z[0] <= 1 and z[1] >= 2 or z[0] >= 2 and z[1] <= 1)"),
    ("union", "z[4]", "normInf(z - x) <= 0.5 or normInf(z - 2) <= 1"),
    ("union", "z[4]", "(exists row in rows: z = row)"),
    ("union", "z[4]", "(exists row in rows: z in [row - 1, row])"),
    ("union", "z[4]", "z in [0, 1] and (exists i in range(4): z[i] = 0)"),
    ("order", "z[4]", f"{BOX} and z[:-1] <= z[1:]"),
    ("order", "z[4]", f"{BOX} and z[0] >= z[1] >= z[2]"),
    ("order", "z[4]", f"{BOX} and z[1:] - z[:-1] >= 0"),
    ("order", "z[4]", f"{BOX} and (forall i in range(3): z[i] >= z[i + 1])"),
    ("order", "z[4]", f"{BOX} and (forall i in range(4), j in range(4) if i < j: z[i] <= z[j])"),
    ("order", "int z[4]", f"{BOX} and z[:3][:-1] < z[1:3]"),
    ("total", "z[4]", "z >= 0 and sum(z) = 1"),
    ("total", "z[4]", "z in [0, 1.5] and sum(z) = sum(x)"),
    ("total", "z[4]", "z in {0, 1} and sum(z) = 2"),
    ("total", "z[4]", "z[0] = x[0] and z[1:] in [0, 1] and sum(z[1:]) = 1 and max(z[1:]) = 1"),
    ("total", "z[4]", "z in {0, 1} and sum(reshape(z, [2, 2]), axis=1) = 1"),
    ("total", "int z[4]", "z >= 0 and sum(z) = 3"),
    ("total", "bool z[4]", "sum(z) = 1"),
    ("integers", "int z[4]", "z in [-0.5, 2.5]"),
    ("integers", "int z[4]", "norm1(z - x) <= 1"),
    ("integers", "int z[4]", f"{BOX} and z[0] + 2 * z[1] <= 4"),
    ("integers", "z[4]", "z in [0.5, 2.5] and z[1:] % 1 = 0"),
    ("sparse", "z[4]", f"{BOX} and sum(z != x) <= 2"),
    ("sparse", "z[4]", f"{BOX} and count(z != x) < 2"),
    ("sparse", "z[4]", f"{BOX} and count(abs(z - x) > 0) <= 1"),
    ("total", "bool z[4]", "sum(z) <= 2"),
    ("ellipsoid", "z[4]", f"{BOX} and norm1((z - x)[1:] / [1, 1, 0.5]) <= 1"),
    ("ellipsoid", "z[4]", "z[2:] = x[2:] and norm1(2 * (x[:2] - z[:2])) <= 2"),
    ("ball", "z[4]", "sum(abs(z - x)) <= 1"),
]


def inside(variable, region, points):
    kind = variable.split()[0] if " " in variable else "real"
    whole = {"int": points % 1 == 0, "bool": (points == 0) | (points == 1)}.get(
        kind, points == points
    )
    plain = rule(f"{DECLARATIONS} input z: real[4]", region)
    return plain(z=points, x=X.expand_as(points)).satisfied & whole.all(1)


@pytest.mark.parametrize(("kind", "variable", "region"), REGIONS, ids=[row[2] for row in REGIONS])
def test_the_worst_point_of_a_region_is_reached(kind, variable, region):
    c = rule(DECLARATIONS, f"forall {variable}: {region} -> w @ z <= -100")
    assert kind in [own.kind for own in c.variables[0].within]
    w = torch.randn(24, 4)
    out = c.options(steps=40, restarts=2, seed=0)(x=X.expand(24, 4), w=w)
    found = out.witness["z"].float()
    assert not out.satisfied.any() and inside(variable, region, found).all()
    worst = (w @ GRID[inside(variable, region, GRID)].T).amax(1)
    torch.testing.assert_close((w * found).sum(1), worst, atol=0.1, rtol=0)


@pytest.mark.parametrize(("variable", "region"), [row[1:] for row in REGIONS])
def test_a_query_knows_the_same_regions(variable, region):
    w = tensor(0.9, -1.3, 0.4, -0.2)
    aim = (GRID[inside(variable, region, GRID)] @ w).max().item() - 0.05
    text = f"{DECLARATIONS} find {variable} where {region}, w @ z >= {aim}"
    answer = dl2c.query(text, {"x": X, "w": w}, timeout=20, seed=0)
    assert answer.found and inside(variable, region, answer.values["z"][None].float())


@pytest.mark.parametrize(
    "length", ["sum((z - x) ** 2) <= 4", "sqrt(sum((x - z) ** 2)) <= 2", "norm2(z - x) ** 2 < 4"]
)
def test_spellings_of_a_euclidean_ball(length):
    w = torch.randn(8, 4)
    out = rule(DECLARATIONS, f"forall z[4]: {length} -> w @ z <= -100")(x=X.expand(8, 4), w=w)
    torch.testing.assert_close(out.loss, 100 + w @ X + 2 * w.norm(dim=1), atol=0.02, rtol=0)


def test_a_ball_in_other_units():
    w, std = torch.randn(8, 4), tensor(0.01, 1, 3, 500)
    c = rule(
        f"{DECLARATIONS} param std: real[4]",
        "forall z[4]: norm2((z - x) / std) <= 2 -> w @ z <= -100",
    )
    out = c(x=X.expand(8, 4), w=w, std=std)
    torch.testing.assert_close(out.loss, 100 + w @ X + 2 * (w * std).norm(dim=1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("region", ["bool m[60]: count(m) <= 3", "int m[60] in [0, 1]: sum(m) < 4"])
def test_the_best_few_of_many(region):
    w = torch.randn(8, 60)
    c = rule("input w: real[60]", f"forall {region} -> w @ m <= -9")
    found = c.options(steps=30)(w=w).witness["m"].float()
    assert (found.sum(1) <= 3).all() and ((w * found).sum(1) > 0.5 * w.topk(3).values.sum(1)).all()


def test_alternatives_over_two_variables():
    c = rule("input x: real", "forall a[], b[]: a = 0 and b = 3 or a = 2 and b = 0 -> a + b <= x")
    assert c(x=tensor(2.5, 3)).satisfied.tolist() == [False, True]


@pytest.mark.parametrize("length", [0, 1, 40])
@pytest.mark.parametrize("region", ["z[:-1] <= z[1:]", "count(z != x) <= 1", "z in {0, 1}"])
def test_a_region_of_any_length(region, length):
    c = rule("input x: real[T]", f"forall z[T] in [0, 1]: {region} -> sum(z) <= -1")
    assert not c(x=torch.rand(3, length)).satisfied.any()


def test_a_small_discrete_region_is_enumerated():
    needle = "forall int k[3] in [0, 5], bool b[]: sum(abs(k - x[:3])) + b > 0"
    x = torch.randint(-1, 7, [64, 4]).float()
    out = rule(DECLARATIONS, needle).options(restarts=2)(x=x)
    is_inside = ((x[:, :3] >= 0) & (x[:, :3] <= 5)).all(1)
    assert torch.equal(out.satisfied, ~is_inside)
    assert torch.equal(out.witness["k"][is_inside], x[is_inside, :3].long())
    assert out.witness["b"].dtype is torch.bool and not out.witness["b"][is_inside].any()


def test_a_searched_integer_can_index_and_reach_an_embedding():
    table = torch.nn.Embedding(30, 1)
    c = rule("model E -> real input x: real[30]", "forall int k[] in [0, 29]: E(k) <= x[k]")
    x = table.weight.detach().T + 0.1 - 0.2 * torch.eye(30)
    assert c(E=table, x=x).witness["k"].tolist() == list(range(30))


def test_a_dense_layer_gets_searched_integers_as_reals():
    net = torch.nn.Linear(3, 1)
    out = rule("model N -> real", "forall int k[3] in [0, 4]: N(k) <= -9")(N=net)
    assert torch.equal(out.witness["k"], 4 * (net.weight > 0))


def test_a_large_discrete_region_follows_slopes():
    c = rule(
        "input w: real[200]", "forall z[200] in {-1, 1}, int k[200] in [0, 9]: w @ (z + k) <= 0"
    )
    w = torch.randn(5, 200)
    torch.testing.assert_close(c(w=w).loss, w.abs().sum(1) + 9 * w.relu().sum(1))


def test_one_token_for_each_position():
    c = rule(
        "input w: real[12, 50]", "forall z[12, 50] in {0, 1}: sum(z, axis=1) = 1 -> sum(w * z) <= 0"
    )
    w = torch.rand(4, 12, 50) ** 4
    assert torch.equal(c.options(steps=20)(w=w).witness["z"].argmax(2), w.argmax(2))


def test_a_long_strict_ordering():
    c = rule("input x: real", "forall z[32]: z in [0, 1] and z[:-1] < z[1:] -> sum(z) <= x")
    out = c(x=torch.full([16], 31.0))
    assert not out.satisfied.any() and (out.witness["z"].diff() > 0).all()


def test_bounds_under_a_finite_quantifier_are_a_region():
    c = rule(DECLARATIONS, "forall s in {-1, 1}, z[4]: norm2(z - x) <= 1 -> s * (w @ z) <= 0")
    w = torch.randn(8, 4)
    torch.testing.assert_close(
        c.options(restarts=12)(x=X.expand(8, 4), w=w).loss,
        (w @ X).abs() + w.norm(dim=1),
        atol=0.02,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("variable", "region"),
    [
        ("int z[4]", "z in [0.2, 0.8]"),
        ("z[4]", "z in {0, 1} and z[0] >= 2"),
        ("z[4]", "(z in [0, 1] or z in [3, 4]) and z[0] = 0 and z[1] = 4"),
        ("z[4]", "z in [0, 1] and sum(z) = 5"),
        ("z[4]", "z[:-1] <= z[1:] and z[0] >= 1 and z[3] <= 0"),
    ],
)
def test_an_empty_region_is_reported(variable, region):
    with pytest.warns(EmptyDomainWarning):
        out = rule(DECLARATIONS, f"forall {variable}: {region} -> w @ z <= -100")(w=X[None])
    assert out.empty and out.satisfied


def test_a_point_outside_the_region_never_counts():
    cycle = "z in [0, 1] and z[0] < z[1] and z[1] < z[0]"
    out = rule(DECLARATIONS, f"forall z[4]: {cycle} -> w @ z <= -100")(w=torch.rand(9, 4))
    assert out.satisfied.all() and not out.rules.fired.any()


@pytest.mark.parametrize("scale", [1e-5, 1e-2, 10, 1e4, 1e7])
@pytest.mark.parametrize("side", ["d >= 0", "d <= 1e9 * 1e9 * 1e9 * 1e9 * 1e9"])
def test_an_open_side_is_searched_at_every_scale(scale, side):
    c = rule("model N -> real input x: real", f"forall d[]: {side} -> N(d / x) >= 0")
    x = scale * (1 + torch.rand(40))
    found = dl2c.audit(c, (x,), N=lambda v: 1 - 2 * ((v - 1).abs() < 0.2).float())
    assert found["c"].satisfied == 0


@pytest.mark.parametrize(
    ("condition", "worst"),
    [
        ("z[0] + z[1] <= 0.5", 2.5),
        ("z[0] + 2 * z[1] = 1", 3),
        ("norm2(z[:2]) <= 0.1", 2.1414),
        ("1e-6 * sum(z * z * z) <= 1e-6 * 0.004", 0.4),
        ("M(z) >= 0.99", 2.0066),
    ],
)
def test_a_condition_is_met_before_the_consequent_is_attacked(condition, worst):
    c = rule(
        "model M -> real input x: real",
        f"forall z[4] in [0, 1]: {condition} -> 1e3 * sum(z) <= 1e3 * x",
    )
    c, x = c.options(adaptive=True), tensor(*[worst - 0.03] * 8, *[worst + 0.01] * 8)
    out = c(x=x, M=lambda z: torch.exp(-3 * z[:, :2].sum(1) / 2))
    assert out.satisfied.tolist() == [False] * 8 + [True] * 8 and out.rules.fired.all()
