"""Natural language inference on SNLI, with rules that make a model's judgements consistent.

Symmetry is asked of pairs, and transitivity of a premise with two of its hypotheses. Neither
reads a label.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby, permutations
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common import corpora, experiment, toy_text
from common.corpora import Pair, Splits
from common.experiment import DEVICE, Curve, Scores
from common.text_batches import by_length, drawn
from common.text_encoders import Pretrained, Words, frozen
from common.text_networks import feed_forward


class Scale(NamedTuple):
    encoder: str | None
    steps: int
    learning_rate: float
    symmetry: float
    transitivity: float
    batch: int = 64
    dropout: float = 0.2


# Under `product`, unsure judgements can meet the rules while their winners break them.
LOGICS = ["s_product", "semantic"]
SCALES = {
    "smoke": Scale(None, 24, 1e-2, symmetry=0.3, transitivity=0.5),
    "small": Scale("sentence-transformers/all-MiniLM-L6-v2", 800, 1e-3, 0.3, 1.2),
    "published": Scale("google-bert/bert-base-uncased", 34_000, 3e-5, 0.1, 0.01, 48, 0.1),
}
RULES = experiment.spec("nli")


class CrossEncoder(nn.Module):
    """Fine-tunes a transformer that reads both sentences together."""

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        self.encoder = Pretrained(scale.encoder)
        self.judge = nn.Sequential(nn.Dropout(scale.dropout), nn.Linear(self.encoder.width, 3))

    def forward(self, first: Sequence[Words], second: Sequence[Words]) -> Tensor:
        texts = ([" ".join(words) for words in side] for side in (first, second))
        pieces = self.encoder.tokenizer(*texts, padding=True, return_tensors="pt").to(DEVICE)
        return self.judge(self.encoder.network(**pieces).pooler_output)


class BiEncoder(nn.Module):
    """Compares the vectors that a frozen encoder gave the two sentences."""

    def __init__(self, vectors: dict[Words, Tensor], scale: Scale) -> None:
        super().__init__()
        self.vectors = vectors
        self.judge = feed_forward(4 * len(next(iter(vectors.values()))), 128, 3, scale.dropout)

    def forward(self, first: Sequence[Words], second: Sequence[Words]) -> Tensor:
        a, b = (torch.stack([self.vectors[words] for words in side]) for side in (first, second))
        return self.judge(torch.cat([a, b, (a - b).abs(), a * b], 1).to(DEVICE))


def sentence_vectors(data: Splits[Pair], scale: Scale) -> dict[Words, Tensor]:
    stored = frozen(scale.encoder, (words for pair in data.together() for words in pair[:2]))
    return {
        words: nn.functional.layer_norm(vectors.mean(0), [stored.width])
        for words, vectors in stored.vectors.items()
    }


def siblings(pairs: list[Pair]) -> list[tuple[Words, Words, Words, int]]:
    """Each pair with each other hypothesis of its premise: (p, h, z, the label of p and h)."""
    return [
        (premise, first.hypothesis, second.hypothesis, first.label)
        for premise, group in groupby(pairs, lambda pair: pair.premise)
        for first, second in permutations(group, 2)
    ]


@torch.no_grad()
def evaluate(model: nn.Module, pairs: list[Pair]) -> Scores:
    symmetry, transitivity, right = RULES.symmetry.violations(), RULES.transitivity.violations(), 0
    for batch in by_length(pairs, 256, lambda pair: len(pair.premise)):
        p, h, labels = zip(*batch, strict=True)
        right += (model(p, h).argmax(1).cpu() == torch.tensor(labels)).sum().item()
        symmetry.update(RULES.symmetry(NLI=model, p=p, h=h))
    for batch in by_length(siblings(pairs), 256, lambda triple: len(triple[0])):
        p, h, z, _ = zip(*batch, strict=True)
        transitivity.update(RULES.transitivity(NLI=model, p=p, h=h, z=z))
    on_pairs, on_triples = symmetry.compute().whole, transitivity.compute().whole
    return {
        "accuracy": right / len(pairs),
        "satisfied": 1 - (on_pairs.global_violation + on_triples.global_violation) / 2,
        "symmetry violated": on_pairs.global_violation,
        "symmetry violated where it applies": on_pairs.conditional_violation,
        "transitivity violated": on_triples.global_violation,
        "transitivity violated where it applies": on_triples.conditional_violation,
    }


def train(
    data: Splits[Pair], vectors: dict[Words, Tensor] | None, scale: Scale, variant: str
) -> tuple[Scores, Curve]:
    model = (BiEncoder(vectors, scale) if vectors else CrossEncoder(scale)).to(DEVICE)
    examples = drawn(siblings(data.train), scale.batch)
    if variant in LOGICS:
        symmetry, transitivity = RULES.symmetry.using(variant), RULES.transitivity.using(variant)

    def loss(_: int) -> Tensor:
        p, h, z, labels = zip(*next(examples), strict=True)
        judge = cache(model)  # all three losses read (p, h)
        total = nn.functional.cross_entropy(judge(p, h), torch.tensor(labels, device=DEVICE))
        if variant in LOGICS:
            total += scale.symmetry * symmetry(NLI=judge, p=p, h=h).loss.mean()
            total += scale.transitivity * transitivity(NLI=judge, p=p, h=h, z=z).loss.mean()
        return total

    optimiser = torch.optim.AdamW(model.parameters(), scale.learning_rate, fused=True)
    validate = partial(evaluate, model, data.validation)
    curve = experiment.fit(model, optimiser, scale.steps, loss, validate, keep_best="accuracy")
    return evaluate(model, data.test), curve


def main(argv: Sequence[str] | None = None) -> None:
    parser = experiment.parser(__doc__, seeds=3)
    parser.add_argument(
        "--tune",
        nargs="+",
        type=float,
        metavar="WEIGHT",
        help="compare these weights of transitivity under s_product, on validation data",
    )
    arguments = parser.parse_args(argv)
    scale, published = SCALES[arguments.scale], arguments.scale == "published"
    smoke = arguments.scale == "smoke"
    data = toy_text.pairs() if smoke else corpora.snli(arguments.data, full=published)
    variants = {logic: (scale, logic) for logic in LOGICS}
    if arguments.tune:
        data = Splits(data.train, data.validation, data.validation)
        variants = {str(x): (scale._replace(transitivity=x), "s_product") for x in arguments.tune}
    run = partial(train, data, None if published else sentence_vectors(data, scale))
    variants = {"baseline": (scale, "baseline"), **variants}
    experiment.compare(arguments, {name: partial(run, *own) for name, own in variants.items()})


if __name__ == "__main__":
    main()
