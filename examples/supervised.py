"""The seven supervised constraints of the DL2 paper, on MNIST, Fashion-MNIST and CIFAR-10."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dl2c
from common import experiment, images, networks
from common.experiment import DEVICE, Curve, Scores
from common.images import Images
from common.jitter import jitter

COMPONENTS = 40  # segment_g interpolates between principal components, not pixels


@dataclass(frozen=True)
class Recipe:
    weight: float
    search_steps: int = 3
    epochs: float = 200
    step_size: float | None = None
    # A hinge stops pulling at the boundary, so training scales params to ask for more than the
    # judge does. Steps take these in turn.
    factors: Sequence[Mapping[str, float]] = ({},)


# Each cell of the paper's Table 3: its params, and the paper's recipe.
GREY = {
    "robustness_t": ({"eps1": 7.8, "eps2": 2.9}, Recipe(0.2)),
    "robustness_g": ({"eps": 0.3, "delta": 0.52}, Recipe(0.2, 50)),
    "lipschitz_t": ({"L": 1.0}, Recipe(0.1)),
    "segment_g": ({"reach": 100.0, "limit": 1.5}, Recipe(0.01, 5)),
}
CELLS = {
    "mnist": {**GREY, "lipschitz_g": ({"eps": 0.3, "L": 0.1}, Recipe(0.2, 50))},
    "fashion": {**GREY, "lipschitz_g": ({"eps": 0.3, "L": 0.3}, Recipe(0.2, 50))},
    # The paper lists 0.3 for eps here too. This is the spec's 0.03, about the usual 8/255.
    "cifar10": {
        "robustness_t": ({"eps1": 13.8, "eps2": 0.9}, Recipe(0.04)),
        "robustness_g": ({"eps": 0.03, "delta": 0.52}, Recipe(0.1, 7)),
        "lipschitz_t": ({"L": 1.0}, Recipe(0.1)),
        "lipschitz_g": ({"eps": 0.03, "L": 1.0}, Recipe(0.1, 5)),
        "similarity_t": ({"margin": 0.01}, Recipe(0.2)),
        "similarity_g": ({"eps": 0.03, "margin": 1.0}, Recipe(0.2, 10)),
    },
}
SMALL = {
    "robustness_t": Recipe(0.5, epochs=2, factors=[{"eps1": 1.15, "eps2": 0.5}]),
    "robustness_g": Recipe(5, epochs=4, factors=[{"delta": 1.8}]),
    "lipschitz_t": Recipe(0.1, epochs=3),
    # With only the full radius, the network learns to go flat on noisy images and on no others.
    "lipschitz_g": Recipe(
        1, epochs=2, step_size=0.15, factors=[{"L": 0.5}, {"L": 0.5, "eps": 0.15}]
    ),
    "similarity_t": Recipe(1, epochs=5, factors=[{"margin": 150}]),
    "similarity_g": Recipe(0.55, search_steps=2, epochs=10, factors=[{"margin": 1.25}]),
    "segment_g": Recipe(0.01, epochs=3),
}


@dataclass(frozen=True)
class Scale:
    grey: Callable[[], nn.Module] = networks.small_strided
    colour: Callable[[], nn.Module] = networks.small_pooled
    images: int = 18_000
    batch: int = 64
    rate: float = 3e-3
    warm_up: float = 0.3  # the share of the steps over which the rule's weight grows
    judged: int = 2000
    skipped: int = 0  # test images before the judged ones
    judge_steps: int = 30


SCALES = {
    "smoke": Scale(images=32, batch=8, judge_steps=2),
    "small": Scale(),
    "published": Scale(
        networks.six_convolutions,
        networks.resnet18,
        images=60_000,
        batch=128,
        rate=1e-4,
        warm_up=0,
        judged=10_000,
        judge_steps=100,
    ),
}


def constraint(name: str, shape: Sequence[int]) -> Any:
    """The spec is written for CIFAR-10; only the shape differs for other data."""
    text = Path(__file__).with_suffix(".dl2").read_text()
    return getattr(dl2c.compile(text.replace("[3, 32, 32]", str(list(shape)))), name)


def principal_components(splits: Sequence[Images]) -> list[Images]:
    train = splits[0].x.flatten(1)
    mean, axes = train.mean(0), torch.linalg.eigh(train.T.cov()).eigenvectors[:, -COMPONENTS:]
    return [Images((split.x.flatten(1) - mean) @ axes, split.y) for split in splits]


def main(argv: Sequence[str] | None = None) -> None:
    parser = experiment.parser(__doc__)
    parser.add_argument("dataset", choices=CELLS)
    parser.add_argument("constraint", choices=SMALL)
    parser.add_argument("--weight", type=float, help="in place of the recipe's")
    parser.add_argument("--epochs", type=float, help="in place of the recipe's")
    given = experiment.configure(parser, SCALES, argv)
    if given.constraint not in CELLS[given.dataset]:
        parser.error(f"{given.dataset} has only {', '.join(CELLS[given.dataset])}")
    params, published = CELLS[given.dataset][given.constraint]
    recipe = published if given.scale == "published" else SMALL[given.constraint]

    splits, is_colour = images.load(given.dataset, given), given.dataset == "cifar10"
    network = given.colour if is_colour else given.grey
    if given.constraint == "segment_g":
        splits = principal_components(splits)
        network = partial(networks.mlp, COMPONENTS, 256, 256, 10)
    train, validation, test = splits[0][: given.images], *splits[1:]
    steps = round((given.epochs or recipe.epochs) * len(train) / given.batch)
    compiled = constraint(given.constraint, train.x.shape[1:])
    rule = compiled.options(steps=recipe.search_steps, step_size=recipe.step_size)
    judge = compiled.options(steps=given.judge_steps, restarts=2, seed=0)

    def run(weight: float) -> tuple[Scores, Curve]:
        model, batches = network().to(DEVICE), experiment.batches(len(train), given.batch)

        def apply(search: Any, x: Tensor, y: Tensor, factors: Mapping[str, float]) -> Any:
            scaled = {name: value * factors.get(name, 1) for name, value in params.items()}
            return search(N=model, x=x, y=y, x2=x.roll(1, 0), y2=y.roll(1, 0), **scaled)

        def loss(step: int) -> Tensor:
            batch = train[next(batches)]
            x = jitter(batch.x, 4, flip=True) if is_colour else batch.x
            total = F.cross_entropy(model(x), batch.y)
            if not weight:
                return total
            out = apply(rule, x, batch.y, recipe.factors[step % len(recipe.factors)])
            ramp = min(1, (step + 1) / (given.warm_up * steps + 1))
            return total + ramp * weight * out.loss.mean()

        def measure(search: Any, batch: Images) -> dict[str, Tensor]:
            return {
                "accuracy": model(batch.x).argmax(1) == batch.y,
                "satisfied": apply(search, batch.x, batch.y, {}).satisfied,
            }

        optimiser = torch.optim.Adam(model.parameters(), given.rate, fused=True)
        validate = partial(validation[:250].average, partial(measure, rule))
        curve = experiment.fit(model, optimiser, steps, loss, validate)
        return test[given.skipped :][: given.judged].average(partial(measure, judge)), curve

    weight = given.weight or recipe.weight
    experiment.compare(given, {"baseline": partial(run, 0), "rule": partial(run, weight)})


if __name__ == "__main__":
    main()
