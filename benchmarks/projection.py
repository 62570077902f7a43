"""`project` with its gradient, beside qpth and beside closed forms written by hand."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from torch import Tensor

import dl2c
from benchmarks.timing import DEVICE, RATIOS, report

BATCH, OUTPUTS = 128, 100
Layer = Callable[[Tensor], Tensor]
SPEC = f"""
model N -> real[{OUTPUTS}]
input x: any
param A: real[50, {OUTPUTS}]
param G: real[50, {OUTPUTS}]
param b: real[50]
param h: real[50]

constraint box: N(x) in [-1, 1]
constraint ordering: N(x)[:-1] <= N(x)[1:]
constraint simplex: N(x) >= 0, sum(N(x)) = 1
constraint linear: A @ N(x) = b, G @ N(x) <= h
"""


def ordering(y: Tensor) -> Tensor:
    """scipy finds the pools of each row, and torch takes their means."""
    blocks = [isotonic_regression(row).blocks for row in y.detach().cpu().numpy()]
    counts = torch.from_numpy(np.concatenate([np.diff(x) for x in blocks])).to(y.device)
    pools = torch.repeat_interleave(counts)
    means = y.new_zeros(len(counts)).scatter_add(0, pools, y.flatten()) / counts
    return means.gather(0, pools).view_as(y)


def simplex(y: Tensor) -> Tensor:
    ranks = torch.arange(1, y.shape[1] + 1, device=y.device)
    levels = (y.sort(descending=True).values.cumsum(1) - 1) / ranks
    return (y - levels.amax(1, keepdim=True)).relu()


def with_qpth(A: Tensor, b: Tensor, G: Tensor, h: Tensor) -> Layer:
    if not find_spec("cvxpy"):  # qpth imports it for a solver that is not used here
        sys.modules["cvxpy"] = ModuleType("cvxpy")
    from qpth.qp import QPFunction

    identity = torch.eye(OUTPUTS, dtype=A.dtype, device=DEVICE)
    return lambda y: QPFunction(verbose=-1)(identity, -y, G, h, A, b)


def compare(rule: Any, peer: str, by_peer: Layer, dtype: torch.dtype, **params: Tensor) -> None:
    y, seed = torch.randn(2, BATCH, OUTPUTS, dtype=dtype, device=DEVICE)
    y.requires_grad_()

    def step(layer: Layer) -> tuple[Tensor, ...]:
        values = layer(y)
        return values, *torch.autograd.grad(values, y, seed)

    def by_dl2c(y: Tensor) -> Tensor:
        return rule.project(N=y, **params).values["N"]

    jobs = {peer: lambda: step(by_peer), "dl2c": lambda: step(by_dl2c)}
    speed_ups = report(f"project and its gradient: {rule.name}, batch {BATCH}", jobs)
    torch.testing.assert_close(by_dl2c(y), by_peer(y), rtol=1e-4, atol=1e-4)
    RATIOS.setdefault("project, beside its peer", {})[rule.name] = speed_ups["dl2c"]


def main() -> None:
    spec = dl2c.compile(SPEC)
    compare(spec.box, "by hand", lambda y: y.clamp(-1, 1), torch.float32)
    compare(spec.ordering, "by hand", ordering, torch.float32)
    compare(spec.simplex, "by hand", simplex, torch.float32)
    if not find_spec("qpth"):
        print("\nFor the linear constraints, run `pip install --no-deps qpth`.")
        return
    A, G = torch.randn(2, 50, OUTPUTS, dtype=torch.float64, device=DEVICE)
    inside = torch.randn_like(A[0])
    params = {"A": A, "b": A @ inside, "G": G, "h": G @ inside + torch.rand_like(A[:, 0])}
    compare(spec.linear, "qpth", with_qpth(**params), torch.float64, **params)
