"""Predicts how a digit's ink is spread over its pixels, from the ink in each row and column.

The outputs are eight quantile bands, which must rise and add up to the known total. The data are
the 8x8 digits that scikit-learn ships.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor

from common import experiment, networks
from common.experiment import DEVICE, Curve, Scores


@dataclass(frozen=True)
class Scale:
    steps: int = 1200
    batch: int = 64
    width: int = 64
    rate: float = 3e-3


SCALES = {
    "smoke": Scale(steps=24, batch=16),
    "small": Scale(),
    "published": Scale(steps=10_000, width=256, rate=1e-3),  # no paper has this experiment
}


def main(argv: Sequence[str] | None = None) -> None:
    given = experiment.configure(experiment.parser(__doc__, seeds=5), SCALES, argv)
    pixels = torch.tensor(load_digits().images / 16, dtype=torch.float32, device=DEVICE)
    margins = torch.cat([pixels.sum(1), pixels.sum(2)], 1)
    bands = pixels.flatten(1).sort().values.view(-1, 8, 8).sum(2)
    totals = bands.sum(1)
    order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0))
    train, validation, test = order.split([1000, 297, 500])
    features = (margins - margins[train].mean(0)) / margins[train].std()
    rule = experiment.spec("quantiles").coherent

    def run(in_training: bool, in_testing: bool) -> tuple[Scores, Curve]:
        network = networks.mlp(16, given.width, given.width, 8).to(DEVICE)
        batches, typical = experiment.batches(len(train), given.batch), bands[train].mean(0)

        def predict(chosen: Tensor, projected: bool) -> Tensor:
            made = typical + network(features[chosen])
            return rule.project(Q=made, total=totals[chosen]).values["Q"] if projected else made

        def loss(step: int) -> Tensor:
            chosen = train[next(batches)]
            return F.mse_loss(predict(chosen, in_training), bands[chosen])

        @torch.no_grad()
        def score(chosen: Tensor) -> Scores:
            made = predict(chosen, in_testing)
            ordered, bounded, _ = rule(Q=made, total=totals[chosen]).rules.satisfied.unbind(1)
            return {
                "mse": F.mse_loss(made, bands[chosen]).item(),
                "ordered_and_bounded": (ordered & bounded).float().mean().item(),
                "total_error": (made.sum(1) / totals[chosen] - 1).abs().max().item(),
            }

        optimiser = torch.optim.Adam(network.parameters(), given.rate, fused=True)
        curve = experiment.fit(network, optimiser, given.steps, loss, partial(score, validation))
        return score(validation if given.tune else test), curve

    variants = {
        "baseline": partial(run, False, False),
        "projected_afterwards": partial(run, False, True),
        "trained_through": partial(run, True, True),
    }
    experiment.compare(given, variants)


if __name__ == "__main__":
    main()
