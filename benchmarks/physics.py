"""The heat equation from examples/heat.py, beside a hand-written PINN and DeepXDE.

All train the same network with the same optimiser. The example takes 1,800 steps on 256 evenly
spread points, and the others 2,000 steps on 1,024 random ones. A step of the example has a larger
fixed cost, so the last rows give each side the other's setting.
"""

import importlib.util
import io
import os
import time
from collections.abc import Callable
from contextlib import redirect_stdout

import torch
from torch import Tensor, nn

from examples import heat

STEPS, INSIDE, ON_EACH_EDGE = 2000, 1024, 64


def by_hand(
    model: nn.Module, size: Callable[[Tensor], Tensor] = torch.square, inside: int = INSIDE
) -> Tensor:
    points = torch.rand(inside, 2, requires_grad=True)
    (first,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
    s = torch.rand(ON_EACH_EDGE, 1)
    zero = torch.zeros_like(s)
    edges = torch.cat([torch.cat(pair, 1) for pair in ((s, zero), (zero, s), (zero + 1, s))])
    wanted = torch.cat([(torch.pi * s).sin(), zero, zero])
    residual = first[:, 1] - 0.4 * second[:, 0]
    return size(residual).mean() + 3 * size(model(edges) - wanted).mean()


def with_deepxde() -> nn.Module:
    import deepxde as dde

    def residual(points: Tensor, u: Tensor) -> Tensor:
        return dde.grad.jacobian(u, points, j=1) - 0.4 * dde.grad.hessian(u, points, i=0, j=0)

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, is_on: is_on),
        dde.icbc.IC(domain, lambda p: torch.tensor(torch.pi * p[:, :1]).sin(), lambda _, on: on),
    ]
    data = dde.data.TimePDE(domain, residual, conditions, INSIDE, 2 * ON_EACH_EDGE, ON_EACH_EDGE)
    model = dde.Model(data, dde.nn.FNN([2, 32, 32, 32, 1], "tanh", "Glorot normal"))
    model.compile("adam", lr=1e-2, decay=("cosine", STEPS, 0), verbose=0)
    with redirect_stdout(io.StringIO()):
        model.train(iterations=STEPS, display_every=STEPS, verbose=0)
    return model.net


def main() -> None:
    jobs: dict[str, Callable[[], nn.Module]] = {
        "by hand, squared errors": lambda: heat.train(by_hand, STEPS),
        "by hand, absolute errors": lambda: heat.train(lambda x: by_hand(x, torch.abs), STEPS),
        "dl2c, as in the example": heat.train,
        "by hand, at the example's sizes": lambda: heat.train(lambda x: by_hand(x, torch.abs, 256)),
        "dl2c, at the others' sizes": lambda: heat.train(
            lambda x: heat.spec.diffuses(U=x).loss + heat.edges(U=x).loss, STEPS
        ),
    }
    if importlib.util.find_spec("deepxde"):
        os.environ["DDE_BACKEND"] = "pytorch"
        importlib.import_module("deepxde")
        jobs["DeepXDE"] = with_deepxde
    heat.train(by_hand, 20)  # so that the first job does not pay for torch's own start
    print(f"\nThe heat equation\n  {'':<34}{'error':>10}{'time':>10}")
    for name, job in jobs.items():
        torch.manual_seed(0)
        start = time.perf_counter()
        model = job()
        seconds = time.perf_counter() - start
        print(f"  {name:<34}{heat.error(model):>10.2e}{seconds:>8.1f} s", flush=True)
