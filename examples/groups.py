"""Semi-supervised CIFAR-100: on unlabelled images, one group of classes takes the probability."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import experiment, features, images, networks
from common.experiment import DEVICE, Curve, Scores
from common.images import Images
from common.jitter import jitter


@dataclass(frozen=True)
class Scale:
    network: Callable[[int], nn.Module] | None = None  # or else a head on pretrained features
    steps: int = 1000
    batch: int = 128
    rate: float = 2e-3
    decay: float = 0.5
    dropout: float = 0.4
    logic: str = "dl2(or = min)"
    weight: float = 2.0
    eps: float = 0.0  # in training only: at 1/20, equal shares for all groups cost nothing
    views: int = 2
    semantic_weight: float = 0.3


SCALES = {
    "smoke": Scale(partial(networks.mlp, 3 * 32 * 32), steps=30, batch=16),
    "small": Scale(),
    "published": Scale(
        networks.vgg16, 125_000, rate=1e-3, decay=0, logic="dl2", weight=0.6, eps=0.05, views=1
    ),
}


def main(argv: Sequence[str] | None = None) -> None:
    given = experiment.configure(experiment.parser(__doc__, seeds=3), SCALES, argv)
    splits = images.load("cifar100", given, held_out=0.2)
    if given.network:
        network, perturb = partial(given.network, 100), partial(jitter, shift=4, flip=True)
    else:
        splits = features.pretrained(splits)
        network = partial(networks.mlp, splits[0].x.shape[1], 256, 100, dropout=given.dropout)
        perturb = partial(F.dropout, p=given.dropout)
    train, validation, test = splits
    labelled, unlabelled = train[: len(train) // 4], train.x[len(train) // 4 :]
    rule = experiment.spec("groups", logic=given.logic).one_group
    same_group = partial(experiment.spec("same_group").same_group, group=images.coarse_of_fine())

    def one_group_loss(model: nn.Module, x: Tensor) -> Tensor:
        def mean_of_views(x: Tensor) -> Tensor:
            """The rule holds for this mean only if each view is sure of the same group."""
            views = [model(perturb(x)).log_softmax(1) for _ in range(given.views)]
            return torch.stack(views).logsumexp(0)

        return rule(N=mean_of_views, x=x, eps=given.eps).loss

    def same_group_loss(model: nn.Module, x: Tensor) -> Tensor:
        return same_group(N=model, a=perturb(x), b=perturb(x)).loss

    def run(penalty: Callable[[nn.Module, Tensor], Tensor], weight: float) -> tuple[Scores, Curve]:
        model = network().to(DEVICE)
        chosen, others = (experiment.batches(len(s), given.batch) for s in (labelled, unlabelled))

        def loss(step: int) -> Tensor:
            batch = labelled[next(chosen)]
            total = F.cross_entropy(model(perturb(batch.x)), batch.y)
            if not weight:
                return total
            cost = penalty(model, unlabelled[next(others)]).mean()
            return total + weight * step / given.steps * cost

        def measure(batch: Images) -> dict[str, Tensor]:
            logits = model(batch.x)
            return {
                "accuracy": logits.argmax(1) == batch.y,
                "satisfied": rule(N=lambda _: logits, x=batch.x).satisfied,
            }

        optimiser = torch.optim.AdamW(
            model.parameters(), given.rate, weight_decay=given.decay, fused=True
        )
        validate = partial(validation.average, measure)
        curve = experiment.fit(model, optimiser, given.steps, loss, validate)
        return test.average(measure), curve

    variants = {
        "baseline": partial(run, one_group_loss, 0),
        "rule": partial(run, one_group_loss, given.weight),
        "semantic": partial(run, same_group_loss, given.semantic_weight),
    }
    experiment.compare(given, variants)


if __name__ == "__main__":
    main()
