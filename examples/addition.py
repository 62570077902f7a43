"""A network learns to read MNIST digits from the sums of two numbers, with no digit labels."""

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

SMALL_NETWORK = partial(networks.small_pooled, channels=1, side=28)


@dataclass(frozen=True)
class Scale:
    network: Callable[[int], nn.Module] = SMALL_NETWORK
    digits: int = 1  # in each of the two numbers
    steps: int = 500
    batch: int = 128  # images, so that a step costs the same for any number of digits
    rate: float = 3e-3
    attempts: int = 4


SCALES = {
    "smoke": Scale(partial(networks.mlp, 784), steps=100, attempts=12),
    "small": Scale(),
    "published": Scale(networks.six_convolutions, steps=10_000, rate=1e-3),
}


def problems(single: Images, digits: int) -> Images:
    """Row i holds two numbers. No image is in two rows, since that would reveal more about it."""
    rows = len(single) // (2 * digits)
    return single[torch.arange(rows * 2 * digits).view(rows, 2, digits)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = experiment.parser(__doc__, seeds=3)
    given = experiment.configure(parser, SCALES, argv)
    if not 1 <= given.digits <= 15:
        parser.error("--digits must be from 1 to 15")
    train, validation, test = (problems(s, given.digits) for s in images.load("mnist", given))
    place = 10 ** torch.arange(given.digits, device=DEVICE).flip(0)
    rule = experiment.spec("addition").adds_up

    def total(digits: Tensor) -> Tensor:
        return (digits * place).sum((1, 2))

    def run(teacher: str) -> tuple[Scores, Curve]:
        model = given.network(10).to(DEVICE)
        chosen = experiment.batches(len(train), max(1, given.batch // (2 * given.digits)))

        def read(x: Tensor) -> Tensor:
            flat = x.flatten(0, -4)
            return model(jitter(flat, 2) if model.training else flat).unflatten(0, x.shape[:-3])

        def loss(_: int) -> Tensor:
            batch = train[next(chosen)]
            if teacher == "labels":
                return F.cross_entropy(read(batch.x).flatten(0, 2), batch.y.flatten())
            a, b = batch.x.unbind(1)
            return rule(Digit=read, a=a, b=b, total=total(batch.y), place=place).loss.mean()

        def measure(batch: Images) -> dict[str, Tensor]:
            digits = read(batch.x).argmax(-1)
            return {
                "digit_accuracy": digits == batch.y,
                "sum_accuracy": total(digits) == total(batch.y),
            }

        curve: Curve = []
        if teacher != "nothing":
            optimiser = torch.optim.Adam(model.parameters(), given.rate, fused=True)
            validate = partial(validation.average, measure)
            curve = experiment.fit(model, optimiser, given.steps, loss, validate)
        model.eval()
        return test.average(measure), curve

    def run_until_sums_fit() -> tuple[Scores, Curve]:
        """Some starts settle on reading even digits one too high, and odd digits one too low.

        Half of the columns then add up, so the validation sums reveal it with no digit label.
        """
        attempts, fits = 0, False
        while not fits and attempts < max(1, given.attempts):
            scores, curve = run("sums")
            attempts += 1
            fits = curve[-1]["sum_accuracy"] > 0.8**given.digits
        return {**scores, "attempts": attempts}, curve

    variants = {
        "baseline": partial(run, "nothing"),
        "rule": run_until_sums_fit,
        "supervised": partial(run, "labels"),
    }
    experiment.compare(given, variants)


if __name__ == "__main__":
    main()
