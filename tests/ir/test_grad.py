"""`grad`, against `torch.func` on one sample at a time."""

import pytest
import torch
from torch import nn
from torch.func import grad, jacrev

import dl2c
from dl2c_runtime.network.recording import record
from helpers import mlp, rule, tensor

DECLARATIONS = """
model N -> real  model M -> real[3], "1"[16]  model U -> real
input x, y: real[3]  input t: real  param w: real[3] = [1, -2, 3]
"""


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(4, 1)

    def forward(self, x, t):
        return self.layers(torch.cat([x, t[:, None]], 1))[:, 0]


@pytest.fixture
def given():
    models = {"N": mlp(3, 1), "M": mlp(3, 3), "U": Field()}
    data = {"x": torch.randn(4, 3), "y": torch.randn(4, 3), "t": torch.randn(4)}
    return {name: x.double() for name, x in (models | data).items()}


TERMS = {
    "grad(sin(x[0]) * norm1(x) + normInf(x * y) + count(x > 0), x)": "grad(lambda x: x[0].sin() * x.norm(1) + (x * y).abs().max())(x)",
    "grad(U(x, t), t) + grad(U(x, t), x[1:]) * U(x, t)": "grad(U, 1)(x, t) + grad(U)(x, t)[1:] * U(x, t)",
    "grad(grad(U(x, t), x)[0], x) + grad(grad(U(x, t), t), x)": "jacrev(grad(U))(x, t)[0] + grad(grad(U, 1))(x, t)",
    "grad(grad(grad(t * U(x * t, t) ** 2, t), t), t)": "grad(grad(grad(lambda t: t * U(x * t, t) ** 2)))(t)",
    "grad(norm2(grad(N(M(x) * x) * N(x), x)), x)": "grad(lambda x: grad(lambda x: N(M(x) * x) * N(x))(x).norm())(x)",
    'grad(sum(M(x).layer("1")[:3] * M(x)), x)': "grad(lambda x: layer(x)[:3] @ M(x))(x)",
    "grad(dot(grad(N(x) * y[0] ** 2, x), y), y)": "grad(lambda y: grad(N)(x) @ y * y[0] ** 2)(y)",
    "grad(N(x * w), w) + grad(U(x, x[0]), x)": "grad(lambda w: N(x * w))(w) + grad(lambda x: U(x, x[0]))(x)",
    "N(x + 0.1 * sign(grad(N(x), x)))": "N(x + 0.1 * grad(N)(x).sign())",
    "grad(dot(sort(x), cumsum(x)), x)": "grad(lambda x: x.sort()[0] @ x.cumsum(0))(x)",
}


def reference(text, given):
    def single(model):
        return lambda *args: model(*(x[None] for x in args)).squeeze()

    names = {name: single(given[name]) for name in "NMU"}
    names |= {"layer": single(given["M"][:2]), "w": tensor(1, -2, 3).double()}
    names |= {"grad": grad, "jacrev": jacrev, "torch": torch}
    samples = [{name: given[name][i] for name in "xyt"} for i in range(4)]
    return torch.stack([eval(text, names | sample) for sample in samples]).reshape(4, -1)


def assert_trains_alike(formula, expected, given, backend="torch"):
    leaves = [given["x"].requires_grad_(), given["t"].requires_grad_()]
    leaves += [weight for name in "NMU" for weight in given[name].parameters()]
    c, expected = rule(DECLARATIONS, formula, backend), (reference(expected, given) - 0.01).abs()
    loss = c(**given).loss
    torch.testing.assert_close(loss, expected.sum(1))
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), leaves, materialize_grads=True) for x in (loss, expected))
    )
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = c(**given | {"x": given["x"].clone()})
            assert found.rules.satisfied.shape == (4, 1) and not found.loss.requires_grad
        torch.testing.assert_close(found.loss, loss)


@pytest.mark.parametrize("text", TERMS)
def test_value_and_training(text, given):
    assert_trains_alike(f"{text} = 0.01", TERMS[text], given)


@pytest.mark.parametrize("index", [2, 4])
def test_on_each_backend(index, backend, given):
    text = list(TERMS)[index]
    assert_trains_alike(f"{text} = 0.01", TERMS[text], given, backend)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("forall i in range(3): grad(M(x)[i], x) = 0.01", "jacrev(M)(x)"),
        ("forall i in range(3): grad(grad(N(x), x[i]), x[i]) = 0.01", "jacrev(grad(N))(x).diag()"),
        (
            "forall j in range(2), s in {1, 3}: grad(N(s * x), x[j]) = 0.01",
            "torch.stack([grad(N)(x), 3 * grad(N)(3 * x)])[:, :2]",
        ),
    ],
)
def test_each_binding_of_a_quantifier_has_its_own(formula, expected, given):
    assert_trains_alike(formula, expected, given)


def test_by_the_angle_of_an_image():
    x, a = torch.rand(2, 2, 4, 5).double(), torch.tensor([11.0, -23]).double().requires_grad_()
    declarations, term = "input x: real[2, 4, 5] input a: real", "norm2(rotate(x, a))"
    (slope,) = torch.autograd.grad(rule(declarations, f"{term} <= 0")(x=x, a=a).loss.sum(), a)
    c = rule(declarations, f"grad({term}, a) <= -9")
    torch.testing.assert_close(c(x=x, a=a).loss, slope + 9)
    assert torch.autograd.gradcheck(lambda a: c(x=x, a=a).loss, [a])


def test_a_second_derivative_does_no_more_model_work_than_by_hand(given):
    model, x, t = given["U"], given["x"], given["t"]
    c = rule(DECLARATIONS, "grad(U(x, t), t) = grad(grad(U(x, t), x[0]), x[0])")

    def by_hand():
        own = x.clone().requires_grad_(), t.clone().requires_grad_()
        by_x, by_t = torch.autograd.grad(model(*own).sum(), own, create_graph=True)
        (second,) = torch.autograd.grad(by_x[:, 0].sum(), own[0], create_graph=True)
        return (by_t - second[:, 0]).abs()

    def products(loss):
        recording, _ = record(lambda _: loss().sum().backward() or [], [])
        return sum("mm" in str(step.function) for step in recording.operations)

    assert products(lambda: c(U=model, x=x, t=t).loss) == products(by_hand) > 0


def test_a_search_climbs_a_derivative():
    c = rule("model N -> real input x: real", "forall z[] in [0, 3]: grad(N(z), z) * x <= 0")
    with torch.inference_mode():
        found = c.options(steps=40)(N=lambda z: (z - 1).tanh(), x=tensor(1, 2))
    torch.testing.assert_close(found.loss, tensor(1, 2), atol=1e-3, rtol=0)
    # The call stays the same at every step here, but its backward pass does not.
    c = rule("model N -> real input x: real", "forall z[] in [-1, 2]: grad(sin(N(x) * z), x) <= 0")
    torch.testing.assert_close(c(N=lambda x: 3 * x, x=tensor(0)).loss, tensor(6))
    # An equality puts a term in the variable's place.
    c = rule("model N -> real input x: real", "forall z[]: z = 2 * x -> grad(N(z), z) <= 0")
    assert c(N=torch.square, x=tensor(1)).loss.tolist() == [4]


class SineWithOneDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, seed):
        slope = ctx.saved_tensors[0].cos() * seed
        if slope.requires_grad:
            slope.register_hook(lambda _: torch.empty(-1))  # which raises a RuntimeError
        return slope


@pytest.mark.parametrize("kind", [nn.Tanh, nn.ReLU, None])
def test_an_audit_finds_the_slopes_that_a_grid_does(kind):
    layers = nn.Sequential(nn.Linear(2, 16), (kind or nn.Identity)(), nn.Linear(16, 1))
    model = layers if kind else lambda z: layers[2](SineWithOneDerivative.apply(layers[0](z)))
    x, grid = 2 * torch.randn(24, 2), torch.cartesian_prod(*[torch.linspace(-0.5, 0.5, 21)] * 2)
    points = (x[:, None] + grid).requires_grad_()
    steepest = torch.autograd.grad(model(points).sum(), points)[0][..., 0].amax(1)
    c = rule(
        "model N -> real input x: real[2] param most = 0.0",
        "forall z[2]: normInf(z - x) <= 0.5 -> grad(N(z), z[0]) <= most",
    )
    most = steepest.median().item() - 1e-3
    found = c.options(adaptive=True)(N=model, x=x, most=most)
    assert not found.satisfied[steepest > most].any() and found.satisfied.any()


def test_in_a_query_and_an_audit():
    bindings = {"N": lambda z: (z**3).sum(1), "at": tensor(1, 2)}
    answer = dl2c.query("find z[2] where z in [0, 9], abs(grad(N(z), z) - 12) <= 0.01", bindings)
    torch.testing.assert_close(answer.values["z"], tensor(2, 2), atol=1e-3, rtol=0)
    assert dl2c.query("eval grad(N(at), at)", bindings).returned[0].tolist() == [3, 12]
    c = rule("model N -> real input x: real[1]", "forall d[] in [0, 1]: grad(N(x + d), x) >= 0")
    data = {"x": torch.tensor([[0.0], [0.5], [0.7], [2]])}  # the cosine is negative from 1.57
    assert dl2c.audit(c, data, N=torch.sin)["c"].satisfied == 0.5


def test_attention_has_second_derivatives():
    def attend(x):
        x = x.view(-1, 1, 3, 1)
        return nn.functional.scaled_dot_product_attention(x, x, x).sum([1, 2, 3])

    def plain(x):
        return ((x[:, :, None] * x[:, None]).softmax(2) * x[:, None]).sum([1, 2])

    c, x = rule(DECLARATIONS, "grad(grad(N(x), x[0]), x) = 0"), torch.randn(2, 3)
    torch.testing.assert_close(c(N=attend, x=x).loss, c(N=plain, x=x).loss)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, seed):
        return 3 * ctx.saved_tensors[0] ** 2 * seed


def test_a_missing_gradient_is_an_error_and_a_zero_is_not():
    x, linear = torch.randn(2, 3), nn.Linear(3, 1)
    first = rule(DECLARATIONS, "forall z[3] in [0, 1]: grad(N(x + z), x) >= 0")
    for model in (
        lambda x: linear(x.detach()),
        torch.no_grad()(linear),
        lambda x: (x[:, 0] > 0) * 1.0,
    ):
        with pytest.raises(ValueError, match="needs the gradient of model N"):
            first(N=model, x=x)
    second = rule(DECLARATIONS, "grad(grad(N(x), x)[0], x) = 0")
    assert second(N=linear, x=x).satisfied.all()
    assert second(N=linear.requires_grad_(False), x=x).satisfied.all()
    with pytest.raises(ValueError, match="only once"):
        second(N=lambda x: linear(Cube.apply(x)), x=x)


def test_a_nan_is_never_a_slope_of_zero():
    c = rule(DECLARATIONS, "grad(sqrt(t), t) >= 0")
    assert c(t=tensor(1, -1)).satisfied.tolist() == [True, False]
    c = rule(DECLARATIONS, "grad(N(t * t), t) >= 0")
    found = c(N=lambda v: (v - 2).sqrt().where(v > 2, 0), t=tensor(2, 1))
    assert found.satisfied.tolist() == [True, False]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("grad(M(x), x) > 0", "takes a scalar first"),
        ("grad(N(x), 2 * x) > 0", "differentiates by a real input"),
        ("grad(N(x), y) > 0", "does not mention `y`"),
        ("forall i in range(999): grad(N(x * i), x) > 0", "at most 128"),
    ],
)
def test_misuse_is_explained(formula, message):
    with pytest.raises(dl2c.SpecError, match=message):
        rule(DECLARATIONS, formula)
