"""The adversary beside torchattacks' PGD at equal steps, alone and in a training step."""

from itertools import pairwise

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn

import dl2c
from benchmarks.search_tiers import FASTEST, timing_tier, warmed
from benchmarks.timing import DEVICE, ON_GPU, RATIOS, Job, report
from dl2c_runtime import Constraint
from examples.common.networks import resnet18

DECLARED = "model N -> logits[10]  input x: real[C, H, W]  input y: int  param eps = 0.1\n"
SPEC = f"""{DECLARED}
def near(z): normInf(z - x) <= eps and z in [0, 1]
constraint robust: forall z[C, H, W]: near(z) -> class(N(z)) = y
constraint robust_l2: forall z[C, H, W]: norm2(z - x) <= 1 and z in [0, 1] -> class(N(z)) = y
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


def _batch(shape: list[int], size: int) -> tuple[Tensor, Tensor]:
    return torch.rand(size, *shape, device=DEVICE), torch.randint(10, [size], device=DEVICE)


def attacks(
    model: nn.Module, shape: list[int], steps: int, size: int = 128, l2: bool = False
) -> dict[str, Job]:
    """dl2c also keeps each sample's best point, and gives the loss and the verdict there."""
    model, (x, y) = model.to(DEVICE).eval(), _batch(shape, size)
    peer = (
        torchattacks.PGDL2(model, 1, 0.25, steps)
        if l2
        else torchattacks.PGD(model, 0.1, 0.025, steps)
    )
    rule = new_rule("robust_l2" if l2 else "robust").options(steps=steps)
    return {
        "torchattacks": lambda: peer(x, y),
        "dl2c": torch.no_grad()(lambda: rule(N=model, x=x, y=y)),
    }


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
    races = {
        f"CNN, {steps} steps": lambda: attacks(paper_cnn(), [1, 28, 28], steps),
        f"CNN, L2 ball, {steps} steps": lambda: attacks(paper_cnn(), [1, 28, 28], steps, l2=True),
        f"ResNet-18, 7 steps, batch {size}": lambda: attacks(resnet18(), [3, 32, 32], 7, size),
        "MLP, 10 steps": lambda: attacks(small_mlp(), [1, 8, 8], 10),
        "MLP, 50 steps": lambda: attacks(small_mlp(), [1, 8, 8], 50),
        f"training step, {steps} steps": lambda: training_steps(steps),
    }
    ratios = RATIOS["Adversary"] = {}
    for name, build in races.items():
        warmed((jobs := build())["dl2c"])
        with timing_tier(FASTEST, 0.8):  # each search's first step is eager
            ratios[name] = report(f"Adversary: {name}", jobs, rounds=5)["dl2c"]
