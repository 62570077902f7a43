"""Times a step of certified training beside interval bounds that are written by hand.

A step is a clean forward pass, the bounds, the backward pass and Adam. The code by hand makes no
allowance for rounding. It folds the last layer for each sample, as is usual, or for each pair of
classes, which is less work.
"""

from collections.abc import Callable
from functools import partial
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dl2c
from benchmarks.timing import DEVICE, EXAMPLES, RATIOS, Job, report

BATCH = 128
Bound = Callable[[nn.Sequential, Tensor, Tensor, float], Tensor]


def by_hand(model: nn.Sequential, x: Tensor, y: Tensor, eps: float, pairs: bool) -> Tensor:
    """The cross-entropy of the worst logits."""
    lower, upper = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    centre, radius = (upper + lower) / 2, (upper - lower) / 2
    *layers, last = model
    for layer in layers:
        if isinstance(layer, nn.Linear):
            centre, radius = layer(centre), F.linear(radius, layer.weight.abs())
        elif isinstance(layer, nn.Conv2d):
            sizes = layer.weight.abs()
            centre, radius = layer(centre), F.conv2d(radius, sizes, None, layer.stride, 1)
        elif isinstance(layer, nn.ReLU):
            lower, upper = (centre - radius).relu(), (centre + radius).relu()
            centre, radius = (upper + lower) / 2, (upper - lower) / 2
        else:
            centre, radius = layer(centre), layer(radius)
    weight = last.weight
    if pairs:
        table = F.linear(radius, (weight - weight[:, None]).abs().flatten(0, 1)).view(-1, 10, 10)
        spread = table.gather(1, y[:, None, None].expand(-1, 1, 10))[:, 0]
    else:
        spread = ((weight - weight[y, None]).abs() @ radius[..., None])[..., 0]
    return F.cross_entropy(last(centre) + spread, y)


def dense() -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def convolutional() -> nn.Sequential:
    strided = [nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 100), nn.ReLU(), nn.Linear(100, 10)]
    return nn.Sequential(*strided, *head)


CASES = {
    "the demo's MLP": (dense, (64,), "digits.dl2"),
    "two convolutions": (convolutional, (1, 28, 28), "robustness.dl2"),
}


def jobs(case: str) -> dict[str, Job]:
    network, shape, spec = CASES[case]
    rule = dl2c.load(EXAMPLES / spec, logic="product").robust.options(certify=1.0)
    x, y = torch.rand(BATCH, *shape, device=DEVICE), torch.randint(10, [BATCH], device=DEVICE)
    bounds: dict[str, Bound] = {
        "by hand": partial(by_hand, pairs=False),
        "by hand, with pairs": partial(by_hand, pairs=True),
        "dl2c": lambda model, x, y, eps: rule(N=model, x=x, y=y, eps=eps).loss.mean(),
    }
    model = network().to(DEVICE)
    losses = torch.stack([bound(model, x, y, 0.1) for bound in bounds.values()])
    assert losses.max() <= 1.05 * losses.min(), losses

    def job(bound: Bound) -> Job:
        model, steps = network().to(DEVICE), count()
        # So low a rate keeps the weights, and with them the work, alike in all the jobs.
        optimiser = torch.optim.Adam(model.parameters(), 1e-7, fused=True)

        def step() -> None:
            eps = 0.1 + 1e-7 * next(steps)  # as on a ramp
            loss = F.cross_entropy(model(x), y) + bound(model, x, y, eps)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

        return step

    return {name: job(bound) for name, bound in bounds.items()}


def main() -> None:
    for case in CASES:
        found = report(f"A step of certified training: {case}, batch {BATCH}", jobs(case), warm=2)
        RATIOS.setdefault("Certified training, beside code by hand", {})[case] = found["dl2c"]
