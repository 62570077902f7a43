"""Whole proofs, beside grids, closed forms and traps. A false proof is the worst fault."""

import pickle
import random

import pytest
import torch
from torch import nn

import dl2c
import proof_cases
from proof_cases import bounds_alone

ROBUST = """model N -> logits[3]  input x: real[{size}]  input y: int  param eps = 0.1
    constraint c: forall z[{size}]: {norm}(z - x) <= eps and z in [0, 1] -> class(N(z)) = y"""


def proof(text, timeout=20, **bindings):
    return dl2c.compile(text).c.options(timeout=timeout, seed=0).prove(**bindings)


def network(size, activation=nn.ReLU, outputs=3, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(size, 16), activation(), nn.Linear(16, 16), activation()]
    model = nn.Sequential(*layers, nn.Linear(16, outputs))
    for layer in model[::2]:
        layer.weight.data *= 3
    return model.eval()


def grid(count):
    axis = torch.linspace(-1, 1, count)
    return torch.cartesian_prod(axis, axis)


REGIONS = {
    "normInf(z - x) <= 0.3": lambda d: d.abs().amax(-1) <= 0.3,
    "norm2(z - x) <= 0.3": lambda d: d.norm(dim=-1) <= 0.3,
    "norm1(z - x) < 0.3": lambda d: d.abs().sum(-1) < 0.3,
    "abs(2 * (z - x)) <= 0.6 and z[0] - x[0] <= z[1] - x[1]": lambda d: d[..., 0] <= d[..., 1],
    "(z - x in [0.1, 0.3] or x - z in [0.2, 0.3])": lambda d: (
        (d >= 0.1).all(-1) | (d <= -0.2).all(-1)
    ),
}
CONCLUSIONS = {
    "class(N(z)) = class(N(x))": lambda a, b: a.argmax(-1) == b.argmax(-1),
    "abs(N(z).p[0] - N(x).p[0]) <= 0.05": lambda a, b: (
        (a.softmax(-1) - b.softmax(-1))[..., 0].abs() <= 0.05
    ),
    "N(z)[0] < N(x)[0] + 0.2 or N(z)[1] * N(z)[2] > 0.1": lambda a, b: (
        (a[..., 0] < b[..., 0] + 0.2) | (a[..., 1] * a[..., 2] > 0.1)
    ),
    "norm2(N(z) - N(x)) <= 0.6": lambda a, b: (a - b).norm(dim=-1) <= 0.6,
}


@pytest.mark.parametrize("seed", range(10))
def test_proofs_agree_with_a_dense_grid(seed):
    region, conclusion = list(REGIONS)[seed % 5], list(CONCLUSIONS)[seed % 4]
    model = network(2, [nn.ReLU, nn.Tanh, nn.SiLU][seed % 3], seed=seed)
    x, steps = torch.randn(24, 2), grid(81) * 0.2999
    with torch.no_grad():
        holds = CONCLUSIONS[conclusion](model(x[:, None] + steps), model(x)[:, None])
    truth = (holds | ~REGIONS[region](steps)).all(1)
    text = (
        f"model N -> logits[3] input x: real[2] constraint c: forall z[2]: {region} -> {conclusion}"
    )
    proved = bounds_alone(text, N=model, x=x)
    assert not (proved & ~truth).any()
    assert proved.sum() >= truth.sum() - 2


@pytest.mark.parametrize("norm, eps", [("normInf", 0.04), ("norm2", 0.2), ("norm1", 0.6)])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_splits_of_neurons_prove_only_what_no_search_breaks(norm, eps, activation):
    model, x = network(24, activation), torch.rand(16, 24)
    given = {"N": model, "x": x, "y": model(x).argmax(1), "eps": eps}
    text = ROBUST.format(size=24, norm=norm)
    holds = dl2c.compile(text).c.options(steps=50, restarts=4, seed=0)(**given).satisfied
    proved = bounds_alone(text, 1.0, **given)
    assert not (proved & ~holds).any()
    assert 0 < holds.sum() < 16 and proved.sum() >= holds.sum() - (
        1 if activation is nn.ReLU else 4
    )


@pytest.mark.parametrize("norm, dual", [("normInf", 1), ("norm2", 2), ("norm1", torch.inf)])
def test_a_linear_model_is_decided_as_its_dual_norm_says(norm, dual):
    torch.manual_seed(0)
    model, x = nn.Linear(30, 1), torch.randn(200, 30)
    text = f"model N -> real input x: real[30] constraint c: forall z[30]: {norm}(z - x) <= 0.2 -> N(z) > 0"
    found = proof(text, N=model, x=x)
    least = model(x)[:, 0] - 0.2 * model.weight.norm(dual)
    assert torch.equal(found.proved, least > 0) and torch.equal(found.refuted, least <= 0)
    assert found.reason is None and (model(found.witness["z"])[found.refuted] <= 0).all()


def needle(at, width):
    return lambda z: (1 - (z - at).abs().sum(1) / width).relu()


@pytest.mark.parametrize("size", [1, 3, 20])
def test_a_needle_is_never_proved_away_and_the_open_boxes_lead_to_it(size):
    at = torch.rand(size, generator=torch.Generator().manual_seed(0))
    text = f"model N -> real constraint c: forall z[{size}] in [0, 1]: N(z) < 0.5"
    assert not bounds_alone(text, N=needle(at, 1e-4)).any()
    if size < 20:
        assert proof(text, N=needle(at, 1e-4)).refuted.all()


def test_a_violation_that_only_float32_has():
    text = "model N -> real constraint c: forall z[] in [0, 1]: abs(N(z) - z) <= 0.001"
    assert not bounds_alone(text, N=lambda z: (z + 1e5) - 1e5).any()
    assert bounds_alone(text, N=lambda z: (z + 10) - 10).all()


def test_a_violation_that_only_real_arithmetic_has():
    text = "model N -> real constraint c: forall z[] in [1, 2]: N(z) <= 0"
    assert not bounds_alone(text, N=lambda z: (z + 1e9) - 1e9).any()


@pytest.mark.parametrize(
    "model",
    [
        lambda z: (z * 1e30 * 1e30 - z * 1e30 * 1e30).tanh(),
        lambda z: (z * 200).exp().mul(0).sigmoid(),
        lambda z: (z - 0.5).sqrt().clamp(0, 1),
        lambda z: (1 / z * 0).relu(),
        lambda z: z.log().sin(),
    ],
)
def test_a_possible_overflow_or_nan_is_no_proof(model):
    assert not bounds_alone(
        "model N -> real constraint c: forall z[] in [0, 1]: N(z) <= 2", N=model
    ).any()


def test_the_floats_at_the_edge_of_a_domain():
    x, outside = torch.tensor([-0.1]), torch.tensor([1e-9])
    assert (outside - x).abs() <= 0.1  # though the exact end of the ball is 0
    text = "input x: real constraint c: forall z[]: abs(z - x) <= 0.1 -> z * 1e9 <= {}"
    assert not bounds_alone(text.format(0.5), x=x).any()
    assert bounds_alone(text.format(1000), x=x).all()
    assert bounds_alone(
        "constraint c: forall z[] in [0, 1]: sqrt(z) >= 0 and clamp(2 * z, 0, 1) <= 1"
    ).all()
    assert not bounds_alone("constraint c: forall z[] in [0, 1]: relu(z) < 1").any()


def test_the_denormals_beside_a_strict_bound_of_0():
    assert not bounds_alone("constraint c: forall z[]: 0 < z < 1e-20 -> z * 1e38 >= 1").any()


@pytest.mark.parametrize("bound", ["x * k", "x / k", "x * k + 1e-3"])
def test_a_computed_bound_keeps_the_float_that_it_rounds_to(bound):
    x = torch.rand(500, generator=torch.Generator().manual_seed(0)) - 0.5
    k = torch.tensor([-0.7, 0.3]).repeat(250)
    given = {"x": x, "k": k, "edge": eval(bound)}
    text = f"input x, k, edge: real constraint c: forall z[] in [-9, {bound}]: z * z < 99 and z < edge {{}}"
    assert not bounds_alone(text.format(""), 0.05, **given).any()
    assert bounds_alone(text.format("+ 1e-4"), **given).all()


def test_a_count_may_reach_its_limit():
    text = "input x: real[3] constraint c: forall z[3]: abs(z - x) <= 0.1 -> count(z > 0) <= 1"
    x = torch.tensor([[1.0, -1, -1], [1, -0.05, -1], [0.05, -1, -1]])
    assert bounds_alone(text, x=x).tolist() == [True, False, True]


def branching(z):
    return z + 1 if z.max() > 0.999999 else z


@pytest.mark.parametrize(
    "model, why",
    [
        (branching, "cannot be traced"),
        (lambda z: torch.from_numpy(z.detach().numpy() * 0.5), "cannot be traced"),
        (lambda z: (z - z.mean(0)) / 10, "rest of its batch"),
        (lambda z: z * random.random(), "chance"),
        (lambda z: z * torch.rand_like(z), "random numbers"),
        (lambda z: z.lgamma().tanh(), "lgamma"),
        (lambda z: z.bfloat16().float(), "bfloat16"),
        (lambda z: z[z < 2], "depends on the data"),
    ],
)
def test_what_cannot_be_bounded_is_undecided_and_named(model, why):
    found = proof("model N -> real constraint c: forall z[] in [0.1, 0.9]: N(z) <= 1.5", N=model)
    assert found.undecided.all() and why in found.reason


def test_an_open_side_and_autocast_are_undecided():
    assert "open side" in proof("constraint c: forall z[]: z >= 0 -> tanh(z) <= 2").reason
    model, x = network(4), torch.rand(3, 4)
    with torch.autocast("cpu"):
        found = proof(
            ROBUST.format(size=4, norm="normInf"), N=model, x=x, y=model(x).argmax(1), eps=1e-4
        )
    assert not found.proved.any() and "autocast" in found.reason


def test_short_matrix_products_get_their_own_allowance():
    model, text = (
        nn.Linear(1, 1, bias=False),
        "model N -> real constraint c: forall z[1] in [0, 1]: N(z) <= 1.001",
    )
    model.weight.data.fill_(1)
    assert bounds_alone(text, N=model).all()
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert not bounds_alone(text, N=model).any()
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_a_small_discrete_domain_is_proved_whatever_the_model():
    def model(z):
        return torch.from_numpy(z.detach().numpy().prod(1)).float()

    text = "model N -> real input x: real constraint c: forall int k[3] in [0, 5]: k[0] < 5 -> N(k) < x"
    found = proof(text, N=model, x=torch.tensor([100.0, 100.5, 3]))
    assert found.proved.tolist() == [False, True, False] and not found.undecided.any()


def test_a_strict_condition_leaves_a_domain_discrete():
    text = """record Row { size: real  garden: bool }  model N -> real  input x: Row
        constraint c: forall z like x except garden: z.garden -> N(z) >= N(x)"""
    x = torch.tensor([[0.3, 0], [7.1, 1]])
    assert proof(text, N=lambda z: torch.tensor(z.sum(1).tolist()), x=x).proved.all()


def test_records_and_several_claims():
    text = """record Row { a: real in [0, 10]  b: int in [0, 3]  c: onehot {u, v, w} }
        model N -> real  input x: Row
        constraint c: forall z like x except a: z.a >= x.a -> N(z) >= N(x) - 0.001,
            forall w like x except {b, c}: abs(N(w) - N(x)) <= 1, x.a < 9"""
    x = torch.tensor([[1.0, 0, 1, 0, 0], [5, 2, 0, 0, 1], [6, 1, 0, 1, 0], [9.5, 1, 1, 0, 0]])
    found = proof(text, N=lambda z: (z[:, 0] - 3).abs() + 0.3 * z[:, 1] - 0.3 * z[:, 3], x=x)
    assert found.proved.tolist() == [False, True, True, False] and not found.undecided.any()


def test_an_empty_region_excuses_only_its_own_part():
    text = "input x: real constraint c: ((forall z[] in [1, x]: z * z > 9) and x > -5) or x > 100"
    with pytest.warns(match="vacuously"):
        dl2c.compile(text).c(x=torch.tensor([0.0]))
    assert bounds_alone(text, x=torch.tensor([0.0, -6, 2])).tolist() == [True, False, False]


def test_a_variable_that_follows_another():
    text = "model N -> real constraint c: forall a[] in [0, 1], b[]: abs(b - a) <= 0.1 -> N(b) - N(a) <= {}"
    assert bounds_alone(text.format(0.101), N=torch.sin).all()
    assert not bounds_alone(text.format(0.099), N=torch.sin).any()


def test_derivatives_and_images():
    text = "model N -> real constraint c: forall z[] in [-1, 1]: grad(N(z) * z, z) < {}"
    assert bounds_alone(text.format(1.21), N=torch.tanh).all()  # it reaches 1.1815
    assert not bounds_alone(text.format(1.18), N=torch.tanh).any()
    text = "input x: real[1, 6, 6] input t: real constraint c: forall a[] in [-30, 30]: sum(rotate(x, a)[0, :2]) < t"
    x = torch.rand(1, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    out = dl2c.compile(text).c.options(steps=50, restarts=8, seed=0)(x=x, t=torch.zeros(1))
    limits = out.loss + torch.tensor([0.1, -0.01])
    assert bounds_alone(text, x=x.expand(2, -1, -1, -1), t=limits).tolist() == [True, False]


def test_a_rule_with_no_variable_is_proved_where_it_holds():
    found = proof("model N -> real input x: real constraint c: N(x) > 0", N=torch.tensor([1.0, -1]))
    assert found.proved.tolist() == [True, False] and found.refuted.tolist() == [False, True]


def test_progress_ctrl_c_and_a_timeout():
    model, x = network(24), torch.rand(8, 24)
    given = {"N": model, "x": x, "y": model(x).argmax(1), "eps": 0.01}
    rule = dl2c.compile(ROBUST.format(size=24, norm="normInf")).c

    def interrupt(proved, refuted):
        if proved:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        rule.options(progress=interrupt).prove(**given)
    assert caught.value.partial.proved.any()
    assert rule.options(timeout=1e-9).prove(**given).reason == "the time ran out"
    assert (
        pickle.loads(pickle.dumps(rule.options(progress=interrupt, timeout=3))).budget.timeout == 3
    )


def test_a_query_with_no_answer_is_unsatisfiable():
    model = network(2, outputs=1)
    with torch.no_grad():
        top = float(model(grid(201)).max())
    text = "find z[2] where z in [-1, 1], N(z)[0] > {}"
    answer = dl2c.query(text.format(top + 0.05), {"N": model}, seed=0, timeout=20)
    assert answer.status == "unsatisfiable" and answer.proved
    assert dl2c.query(text.format(top - 1e-3), {"N": model}, seed=0, timeout=20).found
    assert dl2c.query("find int k[2] where k in [0, 9], k[0] * k[1] = 11").status == "unsatisfiable"


@pytest.mark.parametrize("draw", [proof_cases.of_a_formula, proof_cases.of_an_audit_case])
def test_random_rules_are_proved_only_where_a_grid_finds_nothing(draw):
    proved, fails = map(torch.cat, zip(*(draw(seed)[1:] for seed in range(16)), strict=True))
    assert not (proved & fails).any() and proved.sum() >= 0.25 * (~fails).sum() > 0


@pytest.mark.parametrize("size", [2, 24])
def test_every_tensor_is_made_on_the_device_of_the_call(size):
    model, x = network(size), torch.rand(4, size)
    given = {"N": model, "x": x, "y": model(x).argmax(1), "eps": 0.02}
    rule = dl2c.compile(ROBUST.format(size=size, norm="norm2")).c
    attempt = proof_cases.Attempt(rule.extension("proving").claims, rule.bound(given), {"z*": x})
    with torch.device("meta"):
        for _ in attempt.work():
            pass
    assert attempt.proved.any() and not attempt.reasons
