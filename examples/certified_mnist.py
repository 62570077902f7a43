"""Trains on interval bounds, so that most MNIST images are proved robust at radius 0.1 or 0.3."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import experiment, images, networks
from common.experiment import DEVICE, Curve, Scores
from common.images import Images
from common.jitter import jitter

RADII = {"radius-0.1": 0.1, "radius-0.3": 0.3}


@dataclass(frozen=True)
class Scale:
    steps: int = 11_000
    batch: int = 128
    rate: float = 0.08  # of a neuron with one input
    ramp: float = 0.1  # the share of the steps in which the radius grows
    extra: float = 0.04  # by how much the radius of training exceeds that of the proofs
    shift: int = 1  # in pixels
    channels: int = 16
    hidden: int = 200


SCALES = {
    "smoke": Scale(steps=60, batch=16, rate=0.1, ramp=0.8, shift=0, channels=4, hidden=32),
    "small": Scale(),
    "published": Scale(steps=60_000, rate=0.04, channels=64, hidden=512),
}


class Contrast(nn.Module):
    """Most pixels are nearly black or white, and come out of this with no uncertainty at all.

    A network learns such a threshold by itself, but slowly.
    """

    def forward(self, x: Tensor) -> Tensor:
        return (25 * x - 12).clamp(0, 1)


def network(channels: int, hidden: int) -> nn.Module:
    first, second = nn.Conv2d(1, channels, 4, 2, 1), nn.Conv2d(channels, 2 * channels, 4, 2, 1)
    head = networks.mlp(2 * channels * 7 * 7, hidden, 10)
    return nn.Sequential(Contrast(), first, nn.ReLU(), second, nn.ReLU(), head)


@torch.no_grad()
def thin_out(layer: nn.Linear | nn.Conv2d, kept: int = 4) -> None:
    """With a few large weights, a neuron passes on its signal and hardly widens an interval."""
    rows = layer.weight.flatten(1).zero_()
    places = torch.rand_like(rows).topk(kept).indices
    rows.scatter_(1, places, torch.randn_like(rows[:, :kept]) * (2 / kept) ** 0.5)


def main(argv: Sequence[str] | None = None) -> None:
    given = experiment.configure(experiment.parser(__doc__), SCALES, argv)
    train, validation, test = images.load("mnist", given, held_out=0.1 if given.tune else 0.02)
    # Under `product`, the loss is the cross-entropy of the worst logits that the bounds allow.
    rule = experiment.spec("robustness", logic="product").robust.options(certify=1.0)

    def run(radius: float) -> tuple[Scores, Curve]:
        model = network(given.channels, given.hidden).to(DEVICE)
        layers = [x for x in model.modules() if isinstance(x, nn.Linear | nn.Conv2d)]
        for layer in layers[:-1]:
            thin_out(layer)
        batches = experiment.batches(len(train), given.batch)

        def loss(step: int) -> Tensor:
            # Slowly at first, or the bounds would be tightened by switching every neuron off.
            grown = min(1, step / (given.ramp * given.steps))
            eps = (radius + given.extra) * grown**2 * (3 - 2 * grown)
            batch = train[next(batches)]
            x = jitter(batch.x, given.shift)
            bound = rule(N=model, x=x, y=batch.y, eps=eps).loss.mean()
            return bound if grown == 1 else F.cross_entropy(model(x), batch.y).lerp(bound, grown)

        def measure(batch: Images) -> dict[str, Tensor]:
            return {
                "accuracy": model(batch.x).argmax(1) == batch.y,
                "proved": rule(N=model, x=batch.x, y=batch.y, eps=radius).proved,
            }

        # Adam moves every weight alike, which would widen the intervals of a large layer.
        rates = [given.rate / x.weight[0].numel() ** 0.5 for x in layers]
        groups = [{"params": x.parameters(), "lr": lr} for x, lr in zip(layers, rates, strict=True)]
        optimiser = torch.optim.Adam(groups, fused=True)
        validate = partial(validation.average, measure)
        curve = experiment.fit(model, optimiser, given.steps, loss, validate)
        return test.average(measure), curve

    experiment.compare(given, {name: partial(run, radius) for name, radius in RADII.items()})


if __name__ == "__main__":
    main()
