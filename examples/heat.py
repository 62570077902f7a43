"""Solves the heat equation with a network that sees no data, only the rules in heat.dl2."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import dl2c

spec = dl2c.load(Path(__file__).with_suffix(".dl2"))
# The points are spread evenly, so fewer are needed than if they were drawn independently.
equation, edges = spec.diffuses.options(points=256), spec.edges.options(points=64)


def loss(model: nn.Module) -> Tensor:
    return equation(U=model).loss + edges(U=model).loss


def train(loss: Callable[[nn.Module], Tensor] = loss, steps: int = 1800) -> nn.Module:
    hidden = [nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()]
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *hidden, nn.Linear(32, 1))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model).backward()
        optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def error(model: Callable[[Tensor], Tensor]) -> float:
    """Returns the relative L2 distance from the exact solution, on a grid."""
    points = torch.cartesian_prod(*[torch.linspace(0, 1, 101)] * 2)
    exact = (torch.pi * points[:, 0]).sin() * (-0.4 * torch.pi**2 * points[:, 1]).exp()
    return float((model(points)[:, 0] - exact).norm() / exact.norm())


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"relative error: {error(train()):.2e}")
