"""The transforms of `torch.func` agree with plain autograd, and so with each rule's own slopes."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx

import dl2c
from helpers import rule

DECLARATIONS = "model N -> logits[3] input x: real[4] param w: real[4] const C = [3, 0, 0, 1]"
RULES = [
    ("dl2", "N(x * x + w).p[0] <= 0.01, norm2(x[C] * w) <= 0.1 or max(N(x)) < -9"),
    ("product", "N(x).p[0] -> N(tanh(x[::-1] * w)).p[1]"),
]


@pytest.fixture(params=RULES, ids=lambda pair: pair[0])
def loss(request):
    logic, formula = request.param
    c, model = rule(DECLARATIONS, formula, "auto", logic), torch.nn.Linear(4, 3).double()
    return lambda x, w: c(N=model, x=x, w=w).loss * 1


@pytest.fixture
def point():
    return torch.randn(5, 4, dtype=torch.float64), torch.randn(4, dtype=torch.float64)


def test_first_derivatives(loss, point):
    truth = functional.jacobian(loss, point)
    assert truth[0].any() and truth[1].any()
    for found in (
        func.jacrev(loss, (0, 1))(*point),
        func.jacfwd(loss, (0, 1))(*point),
        functional.jacobian(loss, point, vectorize=True),
        functional.jacobian(loss, point, vectorize=True, strategy="forward-mode"),
    ):
        torch.testing.assert_close(found, truth)
    total = func.grad(lambda *given: loss(*given).sum(), (0, 1))(*point)
    torch.testing.assert_close(total, (truth[0].sum(0), truth[1].sum(0)))


def test_forward_mode_is_the_slope_of_the_loss(loss, point):
    (x, w), direction = point, torch.randn_like(point[0])
    slope = (loss(x + 1e-6 * direction, w) - loss(x - 1e-6 * direction, w)) / 2e-6
    torch.testing.assert_close(func.jvp(lambda x: loss(x, w), (x,), (direction,))[1], slope)
    with forward_ad.dual_level():
        dual = loss(forward_ad.make_dual(x, direction), w)
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, slope)


def test_second_derivatives(loss, point):
    def total(x):
        return loss(x, point[1]).sum()

    x, gradient = point[0], func.grad(total)
    steps = 1e-6 * torch.eye(20, dtype=x.dtype).view(20, 5, 4)
    truth = torch.stack([gradient(x + d) - gradient(x - d) for d in steps]).view(5, 4, 5, 4) / 2e-6
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            torch.testing.assert_close(outer(inner(total))(x), truth, rtol=1e-5, atol=1e-6)
    found = functional.hessian(total, x, vectorize=True)
    torch.testing.assert_close(found, truth, rtol=1e-5, atol=1e-6)


def test_vmap_inside_and_outside_a_gradient(loss, point):
    x, w = point
    truth = functional.jacobian(loss, point)[1]
    each = func.vmap(func.grad(lambda w, row: loss(row[None], w)[0]), (None, 0))(w, x)
    torch.testing.assert_close(each, truth)
    mapped = func.vmap(lambda w, row: loss(row[None], w), (None, 0))
    torch.testing.assert_close(func.grad(lambda w: mapped(w, x).sum())(w), truth.sum(0))
    mapped(w.requires_grad_(), x).sum().backward()
    torch.testing.assert_close(w.grad, truth.sum(0))


def test_a_transform_keeps_the_slope_at_a_kink_and_leaves_nothing_behind():
    c = rule("input x: real[2] param r = 0.375", "norm2(x * [1, 2]) >= r, x[0] <= -1", "auto")
    x = torch.zeros(1, 2)
    for transform in (func.jacrev, func.jacfwd):
        assert transform(lambda x: c(x=x).loss)(x).tolist() == [[[1, 0]]]
    assert c(x=x).loss == 1.375 and c.plan.stages[0].tier.name == "simd"


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_records_the_arithmetic(pre_dispatch):
    c = rule("input x: real[2]", "x <= 0", "auto")
    c(x=torch.ones(1, 2))
    traced = make_fx(lambda x: c(x=x).loss, pre_dispatch=pre_dispatch)(torch.ones(1, 2))
    assert traced(torch.tensor([[3.0, 4]])) == 7


def test_gradients_for_each_sample_with_integer_labels():
    c = dl2c.compile("input v: logits[3] input y: int constraint c: v.p[y] >= 1").c
    v, y = torch.randn(5, 3, requires_grad=True), torch.randint(3, [5])
    each = func.vmap(func.grad(lambda row, label: c(v=row[None], y=label[None]).loss[0]))(v, y)
    torch.testing.assert_close(each, torch.autograd.grad(c(v=v, y=y).loss.sum(), v)[0])
