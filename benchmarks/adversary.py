"""The adversary in an L∞ ball, at equal steps: its time, and the counterexamples that it finds."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import dl2c
from benchmarks.timing import DEVICE, EXAMPLES, FUSED, report

SPEC = """
model N -> logits[10]  input x: real[C, H, W]  input y: int  param eps
constraint robust: forall z[C, H, W]: normInf(z - x) <= eps and z in [0, 1] -> class(N(z)) = y
"""


def paper_cnn() -> nn.Module:
    """Six convolutions with BatchNorm, for 28x28 images."""
    layers: list[nn.Module] = []
    for index, (before, after) in enumerate(
        [(1, 32), (32, 32), (32, 64), (64, 64), (64, 128), (128, 128)]
    ):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * (index % 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 9, 10))


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def margin(logits: Tensor, y: Tensor) -> Tensor:
    return logits.scatter(1, y[:, None], -1e9).amax(1) - logits.gather(1, y[:, None])[:, 0]


def margin_pgd(
    model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, eps: float, steps: int, size: float
) -> Tensor:
    """Like dl2c, it keeps each sample's best point and evaluates the model there."""
    lower, upper = (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)
    z = best = torch.lerp(lower, upper, torch.rand_like(x))
    score = torch.full_like(y, -torch.inf, dtype=x.dtype)
    for step in range(steps + 1):
        with torch.set_grad_enabled(step < steps):
            value = margin(model(z.requires_grad_(step < steps)), y)
        best = torch.where((value > score)[:, None, None, None], z.detach(), best.detach())
        score = torch.maximum(score, value.detach())
        if step < steps:
            (slope,) = torch.autograd.grad(value.sum(), z)
            z = (z.detach() + size * slope.sign()).clamp(lower, upper)
    return margin(model(best), y)


def time_it(name: str, model: nn.Module, shape: list[int], steps: int) -> None:
    model = model.to(DEVICE).eval()
    x, y = torch.rand(128, *shape, device=DEVICE), torch.randint(0, 10, [128], device=DEVICE)
    compiled = torch.compile(model)
    jobs = {
        "by hand, eager": lambda: margin_pgd(model, x, y, 0.1, steps, 0.025),
        "by hand, torch.compile": lambda: margin_pgd(compiled, x, y, 0.1, steps, 0.025),
    }
    for backend in ("torch", FUSED):
        rule = dl2c.compile(SPEC, backend=backend).robust.options(steps=steps)
        jobs[f"dl2c {backend}"] = lambda rule=rule: rule(N=model, x=x, y=y, eps=0.1)
    report(f"Adversary: {name}, {steps} steps, batch 128", jobs, rounds=5)


def count_counterexamples() -> None:
    digits = load_digits()
    x = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=DEVICE)
    y, model = torch.tensor(digits.target, device=DEVICE), small_mlp().to(DEVICE)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        optimiser.zero_grad()
        F.cross_entropy(model(x[:1300]), y[:1300]).backward()
        optimiser.step()
    x, y, rule = x[1300:], y[1300:], dl2c.load(EXAMPLES / "digits.dl2").robust
    print(f"\nCounterexamples on {len(x)} digits at eps 0.1")
    print("  steps  by hand (best of 3 step sizes)  dl2c")
    for steps in (1, 3, 10, 50):
        sizes = (0.25 / steps, 0.025, 0.1)
        by_hand = max(int((margin_pgd(model, x, y, 0.1, steps, size) >= 0).sum()) for size in sizes)
        found = ~rule.options(steps=steps)(N=model, x=x.flatten(1), y=y).satisfied
        print(f"  {steps:>5}{by_hand:>32}{int(found.sum()):>6}")


def main() -> None:
    time_it("the paper's CNN", paper_cnn(), [1, 28, 28], 50 if DEVICE.type == "cuda" else 5)
    time_it("a small MLP", small_mlp(), [1, 8, 8], 10)
    count_counterexamples()
