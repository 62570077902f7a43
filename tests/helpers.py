from functools import cache
from pathlib import Path

import torch
from torch import nn

import dl2c

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"
NAN, INF = float("nan"), float("inf")


@cache
def rule(declarations, formula, backend="torch", logic=None):
    return dl2c.compile(f"{declarations}\nconstraint c: {formula}", backend=backend, logic=logic).c


def tensor(*values, grad=False):
    return torch.tensor(values, dtype=torch.float32, requires_grad=grad)


def identity(x):
    return x


def mlp(inputs, outputs, hidden=16):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs)
    )
