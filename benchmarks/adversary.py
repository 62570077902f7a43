"""The adversary beside torchattacks' PGD at equal steps, and in a ball beside itself in a box.

The networks are briefly trained on digits, which are enlarged to the size that each one takes.
"""

from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn

import dl2c
from benchmarks.search_tiers import FASTEST, timing_tier, warmed
from benchmarks.timing import DEVICE, ON_GPU, RATIOS, Job, report
from dl2c_runtime import Constraint
from examples.common.networks import resnet18
from examples.common.small_digits import digit_sets

DECLARED = "model N -> logits[10]  input x: real[C, H, W]  input y: int  param eps = 0.1\n"
SPEC = f"""{DECLARED}
def near(z): normInf(z - x) <= eps and z in [0, 1]
constraint robust: forall z[C, H, W]: near(z) -> class(N(z)) = y
constraint robust_l1: forall z[C, H, W]: norm1(z - x) <= 2 and z in [0, 1] -> class(N(z)) = y
constraint robust_l2: forall z[C, H, W]: norm2(z - x) <= 0.5 and z in [0, 1] -> class(N(z)) = y
constraint robustness_g: forall z[C, H, W]: near(z) -> N(z).logp[y] > log(0.52)
"""


def new_rule(name: str) -> Constraint:
    """Each race gets its own, since a rule takes memory for graphs only in its first call."""
    return getattr(dl2c.compile(SPEC), name)


def paper_cnn() -> nn.Module:
    """Six convolutions with BatchNorm, for 28x28 images."""
    layers: list[nn.Module] = []
    widths = [1, 32, 32, 64, 64, 128, 128]
    for index, (before, after) in enumerate(pairwise(widths)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * (index % 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 9, 10))


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def wide_mlp() -> nn.Module:
    hidden = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, 10))


class Case(NamedTuple):
    model: nn.Module
    x: Tensor
    y: Tensor


def _batch(shape: list[int], size: int, is_test: bool = True) -> tuple[Tensor, Tensor]:
    x, y = _digits()[is_test].tensors
    rows = torch.randperm(len(x))[:size]
    images = F.interpolate(x[rows].view(-1, 1, 8, 8), shape[1:], mode="bilinear")
    return images.expand(-1, *shape).contiguous().to(DEVICE), y[rows].to(DEVICE)


_digits = cache(digit_sets)


def case(model: nn.Module, shape: list[int], updates: int, size: int = 128) -> Case:
    optimiser = torch.optim.Adam(model.to(DEVICE).parameters(), 1e-3)
    for _ in range(updates):
        x, y = _batch(shape, 32, is_test=False)
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    torch.optim.swa_utils.update_bn([_batch(shape, 64, is_test=False)], model)
    return Case(model.eval(), *_batch(shape, size))


def search(given: Case, steps: int, name: str = "robust", eps: float = 0.1) -> Job:
    """dl2c also keeps each sample's best point, and gives the loss and the verdict there."""
    rule, (model, x, y) = new_rule(name).options(steps=steps), given
    return torch.no_grad()(lambda: rule(N=model, x=x, y=y, eps=eps).witness["z"])


def attacks(given: Case, steps: int, eps: float = 0.1, l2: bool = False) -> dict[str, Job]:
    kind, eps = (torchattacks.PGDL2, 0.5) if l2 else (torchattacks.PGD, eps)
    peer = kind(given.model, eps, eps / 4, steps)
    return {
        "torchattacks": lambda: peer(given.x, given.y),
        "dl2c": search(given, steps, "robust_l2" if l2 else "robust", eps),
    }


def regions(given: Case, steps: int) -> dict[str, Job]:
    names = {"in a box": "robust", "in an L1 ball": "robust_l1", "in an L2 ball": "robust_l2"}
    return {label: search(given, steps, name) for label, name in names.items()}


def race(title: str, given: Case, jobs: dict[str, Job], rounds: int) -> dict[str, float]:
    for job in (job for name, job in jobs.items() if name != "torchattacks"):
        warmed(job)
    with timing_tier(FASTEST, 0.8):  # each search's first step is eager
        ratios = report(f"Adversary: {title}", jobs, rounds)
    found = {
        name: int((given.model(job()).argmax(1) != given.y).sum()) for name, job in jobs.items()
    }
    print(f"  counterexamples among {len(given.x)}: {found}")
    return ratios


def training_steps(steps: int) -> dict[str, Job]:
    model, (x, y) = paper_cnn().to(DEVICE), _batch([1, 28, 28], 128)
    optimiser = torch.optim.Adam(model.parameters())
    rule = new_rule("robustness_g").options(steps=steps)

    def by_hand() -> Tensor:
        lower, upper = (x - 0.1).clamp(0, 1), (x + 0.1).clamp(0, 1)
        z = torch.lerp(lower, upper, torch.rand_like(x))
        model.eval()
        for _ in range(steps):
            (slope,) = torch.autograd.grad(F.cross_entropy(model(z.requires_grad_()), y), z)
            z = (z.detach() + 0.025 * slope.sign()).clamp(lower, upper)
        return (F.cross_entropy(model.train()(z), y, reduction="none") - 0.654).relu()

    def step(violations: Tensor) -> None:
        optimiser.zero_grad()
        (F.cross_entropy(model(x), y) + violations.mean()).backward()
        optimiser.step()

    return {"by hand": lambda: step(by_hand()), "dl2c": lambda: step(rule(N=model, x=x, y=y).loss)}


def main() -> None:
    steps, size = (50, 128) if ON_GPU else (10, 32)
    small, wide = case(small_mlp(), [1, 8, 8], 600), case(wide_mlp(), [1, 28, 28], 200)
    cnn, resnet = case(paper_cnn(), [1, 28, 28], 30), case(resnet18(), [3, 32, 32], 15, size)
    races: dict[str, tuple[Case, dict[str, Any]]] = {
        f"CNN, {steps} steps": (cnn, {"steps": steps, "eps": 0.03}),
        f"CNN, L2 ball, {steps} steps": (cnn, {"steps": steps, "l2": True}),
        f"ResNet-18, 7 steps, batch {size}": (resnet, {"steps": 7, "eps": 0.03}),
        "MLP, 10 steps": (small, {"steps": 10}),
        "MLP, 50 steps": (small, {"steps": 50}),
        "wide MLP, 10 steps": (wide, {"steps": 10}),
    }
    ratios = RATIOS["Adversary"] = {}
    for name, (given, options) in races.items():
        rounds = 9 if "MLP" in name else 3
        ratios[name] = race(name, given, attacks(given, **options), rounds)["dl2c"]
    for name, given, count in ("MLP", small, 10), ("MLP", small, 50), ("wide MLP", wide, 10):
        race(f"regions, {name}, {count} steps", given, regions(given, count), 9)
    race(f"regions, CNN, {steps} steps", cnn, regions(cnn, steps), 3)

    name, jobs = f"training step, {steps} steps", training_steps(steps)
    warmed(jobs["dl2c"])
    with timing_tier(FASTEST, 0.8):
        ratios[name] = report(f"Adversary: {name}", jobs, rounds=3)["dl2c"]
