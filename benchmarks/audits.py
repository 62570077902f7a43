"""An audit beside torchattacks' PGD-100: the time, and the counterexamples that each finds."""

from functools import partial

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn

import dl2c
from benchmarks.adversary import new_rule, small_mlp
from benchmarks.search_tiers import FASTEST, timing_tier, warmed
from benchmarks.timing import DEVICE, RATIOS, Job, report
from examples.common.small_digits import digit_sets


def small_cnn() -> nn.Module:
    convolutions = [nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    convolutions += [nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 10))


def trained(model: nn.Module, x: Tensor, y: Tensor, weight: float) -> nn.Module:
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    rule = new_rule("robust").options(steps=3)
    for rows in torch.randint(len(x), [400, 64]):
        loss = F.cross_entropy(model(x[rows]), y[rows])
        if weight:
            loss = loss + weight * rule(N=model, x=x[rows], y=y[rows]).loss.mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model.eval()


def compare(name: str, model: nn.Module, x: Tensor, y: Tensor) -> float:
    attack, found = torchattacks.PGD(model, 0.1, 0.01, 100), {}
    rule = new_rule("robust")

    def theirs() -> None:
        points = torch.cat([attack(*own) for own in zip(x.split(256), y.split(256), strict=True)])
        found["torchattacks"] = int((model(points).argmax(1) != y).sum())

    def ours(label: str, **options: float) -> None:
        audit = dl2c.audit(rule, (x, y), N=model, progress=False, **options)
        found[label] = audit["robust"].violations.whole.violated

    settings: dict[str, dict[str, float]] = {"dl2c": {}, "dl2c, prove=0": {"prove": 0}}
    jobs: dict[str, Job] = {"torchattacks": theirs}
    jobs |= {label: warmed(partial(ours, label, **own)) for label, own in settings.items()}
    with timing_tier(FASTEST, 0.5):
        ratio = report(f"Audit: {name}", jobs, 3)["dl2c"]
    print(f"  counterexamples among {len(x)}: {found}")
    return ratio


def main() -> None:
    train, test = (
        (x.view(-1, 1, 8, 8).to(DEVICE), y.to(DEVICE))
        for x, y in (own.tensors for own in digit_sets())
    )
    ratios = RATIOS["Audit"] = {}
    for kind, build in (("CNN", small_cnn), ("MLP", small_mlp)):
        for training, weight in (("plain", 0.0), ("robust", 1.0)):
            name = f"{training} {kind}"
            ratios[name] = compare(name, trained(build().to(DEVICE), *train, weight), *test)
