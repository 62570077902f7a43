"""CIFAR-100 with a fine and a coarse label, which must agree. Most images lack the fine one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from common import experiment, features, images, networks
from common.experiment import DEVICE, Curve, Scores
from common.images import Images


@dataclass(frozen=True)
class Scale:
    pretrained: bool = True  # or else the network reads pixels
    fine_labels: int = 3000
    coarse_labels: int = 12_000
    steps: int = 1000
    batch: int = 128
    rate: float = 2e-3
    decay: float = 0.5
    dropout: float = 0.4
    weight: float = 1.0
    product_weight: float = 1.0
    label_weight: float = 3.0


SCALES = {
    "smoke": Scale(pretrained=False, fine_labels=4, steps=40, batch=16, dropout=0.0),
    "small": Scale(),
    "published": Scale(fine_labels=10_000, coarse_labels=40_000, steps=10_000),
}


def main(argv: Sequence[str] | None = None) -> None:
    given = experiment.configure(experiment.parser(__doc__, seeds=3), SCALES, argv)
    splits = images.load("cifar100", given, held_out=0.2)
    train, validation, test = features.pretrained(splits) if given.pretrained else splits
    parent = images.coarse_of_fine()
    with_fine, with_coarse = train[: given.fine_labels], train[: given.coarse_labels]

    def run(logic: str = "semantic", agree: float = 0, fit: float = 0) -> tuple[Scores, Curve]:
        model = networks.mlp(train.x[0].numel(), 256, 120, dropout=given.dropout).to(DEVICE)
        spec = experiment.spec("hierarchy", logic=logic)
        fine_rows, coarse_rows, rows = (
            experiment.batches(len(s), given.batch) for s in (with_fine, with_coarse, train)
        )

        def heads(x: Tensor) -> dict[str, Tensor]:
            fine, coarse = model(F.dropout(x, given.dropout, model.training)).split([100, 20], 1)
            return {"fine": fine, "coarse": coarse}

        def loss(step: int) -> Tensor:
            first, second = with_fine[next(fine_rows)], with_coarse[next(coarse_rows)]
            scores, label = heads(second.x), parent[second.y]
            total = F.cross_entropy(heads(first.x)["fine"], first.y)
            total = total + F.cross_entropy(scores["coarse"], label)
            if fit:
                out = spec.fits_label(
                    N=lambda _: scores, x=second.x, coarse_label=label, parent=parent
                )
                total = total + fit * out.loss.mean()
            if agree:
                out = spec.agree(N=heads, x=train.x[next(rows)], parent=parent)
                total = total + agree * step / given.steps * out.loss.mean()
            return total

        def judge(fine: Tensor, coarse: Tensor, y: Tensor) -> dict[str, Tensor]:
            return {
                "fine": fine == y,
                "coarse": coarse == parent[y],
                "violated": parent[fine] != coarse,
            }

        def measure(batch: Images) -> dict[str, Tensor]:
            fine, coarse = (logits.argmax(1) for logits in heads(batch.x).values())
            labels = spec.agree.decode(N=heads, x=batch.x, parent=parent).labels
            decoded = judge(labels["N.fine"], labels["N.coarse"], batch.y)
            return {
                **judge(fine, coarse, batch.y),
                **{f"decoded_{name}": score for name, score in decoded.items()},
                "looked_up_coarse": parent[fine] == parent[batch.y],  # the repair without dl2c
            }

        optimiser = torch.optim.AdamW(
            model.parameters(), given.rate, weight_decay=given.decay, fused=True
        )
        validate = partial(validation.average, measure)
        curve = experiment.fit(model, optimiser, given.steps, loss, validate)
        return test.average(measure), curve

    variants = {
        "baseline": run,
        "semantic": partial(run, agree=given.weight),
        "product": partial(run, "product", agree=given.product_weight),
        "semantic-label": partial(run, fit=given.label_weight),
    }
    experiment.compare(given, variants)


if __name__ == "__main__":
    main()
