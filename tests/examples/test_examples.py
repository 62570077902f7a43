"""The example specs give the values of their formulas written by hand, on every backend."""

import subprocess
import sys
from functools import cache

import pytest
import torch

import dl2c
from helpers import EXAMPLES, identity, mlp


@pytest.fixture(params=["torch", "triton", "compile"])
def load(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield lambda name: loaded(name, request.param)


@cache
def loaded(name, backend):
    return dl2c.load(EXAMPLES / f"{name}.dl2", backend=backend)


def assert_same(out, expected, leaves):
    torch.testing.assert_close(out.loss, expected, rtol=1e-4, atol=1e-5)
    assert torch.equal(out.satisfied, expected == 0) and not out.satisfied.all()
    found, wanted = (torch.autograd.grad(loss.sum(), leaves) for loss in (out.loss, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def test_groups(load):
    logits = (torch.randn(9, 100) * 10).requires_grad_()
    mass = logits.softmax(1)[:, load("groups").GROUPS.view(20, 5)].sum(2)
    expected = ((mass - 0.05).relu() * (0.95 - mass).relu()).sum(1)
    assert_same(load("groups").one_group(N=identity, x=logits), expected, [logits])


def test_shortest_paths(load):
    for vertices in (4, 7):
        edge = torch.rand(3, vertices, vertices) < 0.5
        d = torch.randn(3, vertices, requires_grad=True)
        gap = d[:, None, :] - d[:, :, None] - 1
        expected = d[:, 0].abs() + (-d).relu().sum(1) + (gap.relu() * edge).sum((1, 2))
        expected += torch.where(edge, gap.abs(), 1).prod(1)[:, 1:].sum(1)
        assert_same(
            load("shortest_paths").shortest_paths(D=lambda _, d=d: d, edge=edge), expected, [d]
        )


def test_flux(load):
    net, x = mlp(64, 64), torch.rand(5, 8, 8)
    out = load("flux").conserved(G=lambda x: net(x).view_as(x), x=x)
    assert_same(out, (x.sum((1, 2)) - net(x).sum(1)).abs(), list(net.parameters()))


def lipschitz(net, a, b):
    return ((net(a) - net(b)).norm(dim=1) - 1e-3 * (a - b).flatten(1).norm(dim=1)).relu()


def similar(logits, y):
    like, unlike = torch.tensor([[8, 9, 0, 5, 7, 3], [6, 5, 0, 1, 8, 9]])[:, y, None]
    return (logits.gather(1, unlike) + 0.5 - logits.gather(1, like))[:, 0].relu() * (y != 2)


SUPERVISED = {
    "robustness_t": lambda net, x, x2, **_: (
        (25 - (x - x2).flatten(1).norm(dim=1))
        * (
            (net(x).softmax(1) * (net(x).log_softmax(1) - net(x2).log_softmax(1))).sum(1) - 1e-3
        ).relu()
    ),
    "robustness_g": lambda net, z, y, **_: (
        -0.653926 - net(z).log_softmax(1).gather(1, y[:, None])
    )[:, 0],
    "lipschitz_t": lambda net, x, x2, **_: lipschitz(net, x, x2),
    "lipschitz_g": lambda net, z, z2, **_: lipschitz(net, z, z2),
    "similarity_t": lambda net, x, y, **_: similar(net(x), y),
    "similarity_g": lambda net, z, y, **_: similar(net(z), y),
    "segment_g": lambda net, x, x2, t, z, **_: (
        (25 - (x - x2).flatten(1).norm(dim=1))
        * (
            -(
                torch.lerp(net(x2).softmax(1), net(x).softmax(1), t[:, None])
                * net(z).log_softmax(1)
            ).sum(1)
            - 1.5
        )
    ),
}


@pytest.mark.parametrize("name", SUPERVISED)
def test_supervised(name, load):
    net, (x, x2), y = mlp(3072, 10), torch.rand(2, 6, 3, 32, 32), torch.arange(6)
    params = {"L": 1e-3, "eps1": 25, "eps2": 1e-3, "reach": 25, "margin": 0.5}
    out = getattr(load("supervised"), name).options(steps=2)(
        N=net, x=x, x2=x2, y=y, y2=y + 1, **params
    )
    assert_same(
        out, SUPERVISED[name](net=net, x=x, x2=x2, y=y, **out.witness), list(net.parameters())
    )
    if name in ("robustness_g", "lipschitz_g", "similarity_g"):
        assert (out.witness["z"] - x).abs().max() <= 0.03 and out.witness["z"].min() >= 0


def test_the_demo_raises_robust_accuracy():
    done = subprocess.run([sys.executable, EXAMPLES / "digits.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shares = [float(word[:-1]) for word in done.stdout.split() if word.endswith("%")]
    _, plain, _, ruled, _, certified, proved, refuted = shares
    assert ruled >= plain + 8
    assert 72 <= proved <= certified and proved + refuted >= 98
