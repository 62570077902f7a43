"""Learns a Lyapunov function for a pendulum from the rule in pendulum.dl2, and proves the rule."""

from pathlib import Path

import torch
from torch import nn

import dl2c

stable = dl2c.load(Path(__file__).with_suffix(".dl2")).stable


def train(steps: int = 500) -> nn.Module:
    # With no biases, the function is 0 where the pendulum is at rest.
    model = nn.Sequential(nn.Linear(2, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        out = stable(N=model, margin=0.1)  # the margin leaves room for a proof
        if out.satisfied:
            break
        optimiser.zero_grad()
        out.loss.backward()
        optimiser.step()
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    proof = stable.options(timeout=60).prove(N=train())
    print("proved" if proof.proved else f"not proved: {proof.reason or proof.witness}")
