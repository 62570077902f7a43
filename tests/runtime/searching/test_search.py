"""The adversary finds counterexamples, reports only real ones, and leaves no trace."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import dl2c
from helpers import EXAMPLES, identity, mlp, rule, tensor

X = "input x: real"
CLASSIFIER = "model N -> logits[3] input x: real[8] input y: int"
ROBUST = "forall z[8]: normInf(z - x) <= 0.1 -> class(N(z)) = y"


def batch(size=6):
    return {"x": torch.rand(size, 8), "y": torch.randint(0, 3, [size])}


@pytest.mark.parametrize(
    ("variable", "condition"),
    [
        ("z[]", "z < 0"),
        ("z[]", "z in [0, 1] and z != 0"),
        ("z[]", "z in [0, 1] and relu(z - 0.8) > 0"),
        ("z[]", "z in [-1, 1] and sqrt(z) > 0.9"),
        ("z[]", "z in [0, 1] and (z - 0.3) ** 2 < 1e-4"),
        ("z[]", "z * abs(z) > 1e9"),
        ("z[]", "z >= 5 and tanh(z / 100) > 0.5"),
        ("z[4]", "norm2(z) >= 0.5"),
        ("z[4]", "z in [-1, 1] and normInf(z) > 0.99"),
        ("z[50]", "1000 < sum(z) < 1100"),
        ("z[4]", "norm2(z) <= 1 and sum(z) > 1.99"),
        ("z[4]", "norm1(z) <= 1 and z in [0, 0.6] and z @ [1, 4, 2, 3] > 3.59"),
        ("z[1000]", "z in [0, 1] and class(z) = 7"),
    ],
)
def test_a_counterexample_is_found_and_is_real(variable, condition, backend):
    c = rule(X, f"forall {variable}: {condition} -> x > 0", backend).options(steps=30)
    out = c(x=torch.zeros(4))
    assert not out.satisfied.any() and (out.loss > 0).all()
    declaration = f"input z: real{variable[1:]}"
    assert rule(declaration, condition, backend)(z=out.witness["z"]).satisfied.all()


def test_what_does_not_exist_is_never_found():
    c = rule(X, "forall z[]: not (z >= 1 or z <= -1, z in [-0.5, 0.5]) or x > 0")
    assert c.options(restarts=3)(x=torch.zeros(50)).satisfied.all()


def test_the_search_goes_on_to_the_worst_violation(backend):
    out = rule(X, "forall t[]: t in [0, 5] -> t * x <= 1", backend)(x=tensor(1, 2, -1))
    assert out.loss.tolist() == [4, 9, 0] and out.witness["t"][:2].tolist() == [5, 5]


def test_a_point_where_the_formula_is_unknown_is_not_satisfied():
    out = rule(X, "forall t[]: t in [-1, 1] -> sqrt(t) <= x")(x=tensor(2, 2, 2))
    assert out.loss.isnan().all() and (out.witness["t"] < 0).all()


def test_restarts_keep_the_best_for_each_sample():
    c, x = rule(X, "forall t[]: t in [0, 1] -> t <= x").options(steps=0, seed=0), -torch.ones(200)
    one, many = c(x=x).loss, c.options(restarts=40)(x=x).loss
    assert (many >= one).all() and many.min() > 1.75 > one.median()


def test_an_equality_is_substituted(backend):
    formula = "forall t[], z[2]: t in [0, 1] and z = t * a + (1 - t) * b -> z[0] <= 1"
    a, b = tensor([3, 1], [0, 0], grad=True), tensor([0, 0], [2, 5])
    out = rule("input a, b: real[2]", formula, backend)(a=a, b=b)
    assert out.witness["t"].tolist() == [1, 0] and out.witness["z"].tolist() == [[3, 1], [2, 5]]
    assert out.loss.tolist() == [2, 1]
    assert torch.autograd.grad(out.loss.sum(), a)[0].tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize(
    ("formula", "loss", "witness"),
    [
        (
            "(forall t[]: t in [0, 1] -> t <= x), forall t[]: t in [-3, 0] -> t >= x",
            4,
            {"t": 1, "t_2": -3},
        ),
        (
            "(forall s[]: s in [0, 2] -> s <= x) or forall t[]: t in [-3, 0] -> t >= x",
            6,
            {"s": 2, "t": -3},
        ),
        ("not exists t[]: t in [0, 2] and t > x", 2, {"t": 2}),
        ("x < 3 -> forall t[]: t in [0, 2] -> t <= x", 6, {"t": 2}),
        (
            "forall s[]: s in [0, 1] -> forall t[]: abs(t - s) <= 1 -> s + t <= x",
            3,
            {"s": 1, "t": 2},
        ),
        (
            "forall s[]: s in [1, 2] -> (s <= 9, forall t[]: t in [0, 1] -> s * t <= x)",
            2,
            {"s": 2, "t": 1},
        ),
        ("forall s[], t[]: s in [0, 2] and t <= s -> s + t <= x", 4, {"s": 2, "t": 2}),
        ("forall t[]: t = x + 2 -> t <= 0", 2, {"t": 2}),
        (
            "forall d[], t[]: t = d + 1 and abs(d) <= 1 and t <= 1.5 -> t <= x",
            1.5,
            {"d": 0.5, "t": 1.5},
        ),
    ],
)
def test_where_a_searched_forall_may_stand(formula, loss, witness, backend):
    out = rule(X, formula, backend)(x=tensor(0))
    assert out.loss == loss and {name: x.item() for name, x in out.witness.items()} == witness


def test_a_variable_that_only_bounds_another_is_searched_too():
    c = rule(X, "forall s[], t[]: s in [0, 2] and t in [s - 0.1, s] -> t <= x").options(steps=30)
    assert not c(x=torch.full([20], 1.7)).satisfied.any()


def test_samples_whose_antecedent_is_false_are_not_searched():
    sizes = []

    def model(z):
        sizes.append(len(z))
        return z

    c = rule(X + " model N -> real", "forall t[]: x > 0 and t in [0, x + 5] -> N(t) <= x")
    assert c.options(steps=3)(N=model, x=tensor(1, -1, -2, 2)).satisfied.tolist() == [
        False,
        True,
        True,
        False,
    ]
    assert sizes == [2, 2, 2, 2, 4]


def test_what_the_variable_cannot_change_is_computed_once_for_the_search():
    x, calls = torch.rand(4, 8), []

    def model(z):
        calls.append(torch.equal(z, x))
        return z[:, :3]

    rule(CLASSIFIER, "forall z[8]: z in [0, 1] -> class(N(x)) = class(N(z))")(N=model, x=x)
    assert sum(calls) == 2  # and once more for the loss


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
        self.register_buffer("calls", torch.zeros(()))
        self.modes = []

    def forward(self, x):
        self.calls += 1
        self.modes.append(self.training)
        return self.body(x)


@pytest.mark.parametrize(
    "wrap", [identity, lambda net: lambda x: net(x)], ids=["module", "closure"]
)
def test_a_search_leaves_no_trace(wrap):
    net, given, modes = Stateful(), batch(), []
    net.register_forward_hook(lambda module, *_: modes.append(module.training))
    net.body[2].eval()
    net.body[0].bias.requires_grad_(False)
    net.body[0].weight.grad = torch.ones(8, 8)
    twin = copy.deepcopy(net)
    random_state = torch.get_rng_state()
    out = rule(CLASSIFIER, ROBUST).options(steps=3, seed=1)(N=wrap(net), **given)

    assert modes == [False] * 4 + [True] and net.modes == [True]
    twin(out.witness["z"])
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert [m.training for m in net.modules()] == [m.training for m in twin.modules()]
    assert [p.requires_grad for p in net.parameters()] == [
        p.requires_grad for p in twin.parameters()
    ]
    assert [p.grad is None for p in net.parameters()] == [False] + [True] * 5
    assert (net.body[0].weight.grad == 1).all() and torch.equal(torch.get_rng_state(), random_state)


def test_an_error_in_the_model_leaves_no_trace():
    net = nn.Sequential(nn.Linear(9, 3))
    with pytest.raises(RuntimeError):
        rule(CLASSIFIER, ROBUST)(N=net, **batch())
    assert net.training and net[0].weight.requires_grad


def test_randomness_follows_the_global_generator_unless_seeded():
    c, net, given = rule(CLASSIFIER, ROBUST).options(steps=0), mlp(8, 3), batch()

    def witness(constraint, global_seed):
        torch.manual_seed(global_seed)
        return constraint(N=net, **given).witness["z"]

    assert torch.equal(witness(c, 1), witness(c, 1)) and not torch.equal(
        witness(c, 1), witness(c, 2)
    )
    assert torch.equal(witness(c.options(seed=0), 1), witness(c.options(seed=0), 2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_searches_with_gradients_off(mode, backend):
    c, net, given = rule(CLASSIFIER, ROBUST, backend).options(seed=0), mlp(8, 3), batch()
    with mode():
        inside = {name: x.clone() for name, x in given.items()}
        out, (again, _) = c(N=net, **inside), c.value_and_grad(N=net, **inside)
    expected = c(N=net, **given).loss
    expected.sum().backward()
    assert torch.equal(out.loss, expected) and torch.equal(again.loss, expected)
    assert not out.loss.requires_grad and not again.loss.requires_grad


def test_it_follows_autocast_and_weights_still_get_gradients():
    net, seen = mlp(8, 3), set()
    net.register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        loss = rule(CLASSIFIER, ROBUST)(N=net, **batch()).loss
    loss.sum().backward()
    assert seen == {torch.bfloat16} and loss.dtype == torch.float32
    assert all(weight.grad.any() for weight in net.parameters())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_variable_takes_the_precision_of_the_model(dtype):
    c = rule(CLASSIFIER, "forall z[8]: norm2(z) <= 3 -> class(N(z / 2)) = y")
    out = c(N=mlp(8, 3).to(dtype), y=batch()["y"])
    assert out.witness["z"].dtype == dtype and out.witness["z"].double().norm(dim=1).max() <= 3


@pytest.mark.parametrize(
    "domain", ["normInf(z - x) <= 1", "norm2(z - x) <= 1 and z >= 0", "norm1(z) <= 1", "z >= x"]
)
def test_off_the_host_nothing_waits_for_a_value(domain):
    with torch.device("meta"):  # reading any value of a meta tensor raises
        out = rule(CLASSIFIER, f"forall z[8]: y > 0 and {domain} -> class(N(z)) = y").options(
            steps=2
        )(N=mlp(8, 3), **batch())
    assert out.witness["z"].shape == (6, 8)


def margin_pgd(net, x, y, eps, steps, step_size):
    lower, upper = (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)
    z, found = lower + (upper - lower) * torch.rand_like(x), torch.zeros(len(x), dtype=torch.bool)
    for _ in range(steps + 1):
        logits = net(z.requires_grad_())
        margin = logits.scatter(1, y[:, None], -1e9).amax(1) - logits.gather(1, y[:, None])[:, 0]
        found |= margin >= 0
        z = (z.detach() + step_size * torch.autograd.grad(margin.sum(), z)[0].sign()).clamp(
            lower, upper
        )
    return found.sum()


def test_it_finds_at_least_what_a_margin_pgd_finds():
    digits = load_digits()
    x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    net = mlp(64, 10, hidden=64)
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x[:1300]), y[:1300]).backward()
        optimiser.step()
    robust, x, y = dl2c.load(EXAMPLES / "digits.dl2").robust, x[1300:], y[1300:]
    for steps in (2, 5, 10, 50):
        found = ~robust.options(steps=steps)(N=net, x=x, y=y).satisfied
        assert found.sum() >= max(
            margin_pgd(net, x, y, 0.1, steps, size) for size in (0.25 / steps, 0.025, 0.1)
        )


def test_a_size_that_only_the_searched_call_gives(backend):
    declarations = "model N -> logits[K] input x: real[2] input y: int"
    c = rule(declarations, "forall z[2]: normInf(z - x) <= 0.1 -> class(N(z)) = y", backend)
    x, y = tensor([0.5, 0.4], [0.9, 0.1]), torch.tensor([0, 0])
    assert c(N=identity, x=x, y=y).satisfied.tolist() == [False, True]
    near = "forall z[2]: normInf(z - x) <= 0.1"
    for formula in (
        f"{near} -> class(N(z)) = class(N(x))",
        f"N(x)[y] > 0 -> {near} -> class(N(z)) = y",
    ):
        c = rule(declarations, formula, backend)
        assert c(N=identity, x=x, y=y).satisfied.tolist() == [False, True]
