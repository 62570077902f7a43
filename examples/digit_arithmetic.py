"""A network learns the sum or product of two MNIST digits, modulo 10, with no labels for it.

The baseline trains the same network on random pairs of the labelled digits, which are all the
labels that the rule's teacher has. `arithmetic` is the accuracy of computing the answer from the
two predicted digits, with no second network.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import experiment, images, networks
from common.experiment import DEVICE, Curve, Scores
from common.images import Images
from common.jitter import jitter

OPERATIONS = {"sum": torch.add, "product": torch.mul}
SMALL_NETWORK = partial(networks.small_pooled, channels=1, side=28)


@dataclass(frozen=True)
class Scale:
    network: Callable[[int], nn.Module] = SMALL_NETWORK
    labels: int = 1000
    pairs: int = 5000
    digit_steps: int = 600
    steps: int = 600
    batch: int = 32
    rate: float = 3e-3


SCALES = {
    "smoke": Scale(partial(networks.mlp, 784), labels=40, digit_steps=30, steps=80, rate=1e-2),
    "small": Scale(),
    "published": Scale(networks.six_convolutions, digit_steps=2000, steps=20_000, rate=1e-3),
}


class Operator(nn.Module):
    """A sum modulo 10 says nothing of either digit, so an untrained encoder gets no signal."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encode, self.combine = encoder, networks.mlp(20, 256, 10)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.combine(torch.cat(self.encode(torch.cat([x1, x2])).chunk(2), 1))


def paired(single: Images) -> Images:
    """Row i holds two images and their two digits."""
    return single[torch.arange(len(single) // 2 * 2).view(-1, 2)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = experiment.parser(__doc__, seeds=3)
    parser.add_argument("--operation", choices=OPERATIONS, default="sum")
    given = experiment.configure(parser, SCALES, argv)
    train, validation, test = images.load("mnist", given)
    labelled, pairs = train[: given.labels], paired(train[given.labels :][: 2 * given.pairs])
    rule = experiment.spec(f"digit_{given.operation}").coherent

    def answers(digits: Tensor) -> Tensor:
        return OPERATIONS[given.operation](*digits.unbind(1)) % 10

    def run(teacher: str) -> tuple[Scores, Curve]:
        digit = given.network(10).to(DEVICE)
        operator = Operator(given.network(10)).to(DEVICE).eval()
        coherent = partial(rule, Digit=digit, **{given.operation.title(): operator})
        singles, doubles = (experiment.batches(len(s), given.batch) for s in (labelled, pairs))

        def digit_loss(_: int) -> Tensor:
            batch = labelled[next(singles)]
            return F.cross_entropy(digit(jitter(batch.x, 2)), batch.y)

        def operator_loss(_: int) -> Tensor:
            if teacher == "labelled digits":
                batch = labelled[torch.stack([next(singles), next(singles)], 1)]
            else:
                batch = pairs[next(doubles)]
            x1, x2 = (jitter(x, 2) for x in batch.x.unbind(1))
            if teacher != "rule":
                return F.cross_entropy(operator(x1, x2), answers(batch.y))
            return coherent(x1=x1, x2=x2).loss.mean()

        def measure(batch: Images) -> dict[str, Tensor]:
            x1, x2 = batch.x.unbind(1)
            read = torch.stack([digit(x1).argmax(1), digit(x2).argmax(1)], 1)
            return {
                "accuracy": operator(x1, x2).argmax(1) == answers(batch.y),
                "satisfied": coherent(x1=x1, x2=x2).satisfied,
                "digit_accuracy": read[:, 0] == batch.y[:, 0],
                "arithmetic": answers(read) == answers(batch.y),
            }

        def fit(model: nn.Module, steps: int, loss: Callable[[int], Tensor]) -> Curve:
            optimiser = torch.optim.Adam(model.parameters(), given.rate, fused=True)
            validate = partial(paired(validation[:500]).average, measure)
            return experiment.fit(model, optimiser, steps, loss, validate)

        fit(digit, given.digit_steps, digit_loss)
        operator.encode.load_state_dict(digit.state_dict())
        digit.requires_grad_(False)  # else it could meet the rule by becoming unsure
        curve = fit(operator, given.steps, operator_loss)
        return paired(test).average(measure), curve

    teachers = {"baseline": "labelled digits", "rule": "rule", "supervised": "labelled pairs"}
    experiment.compare(given, {name: partial(run, teacher) for name, teacher in teachers.items()})


if __name__ == "__main__":
    main()
