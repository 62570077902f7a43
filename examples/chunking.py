"""Chunking CoNLL-2000 with 5% of its labels, and the rule that an I tag continues its own chunk.

The rule is tried as a loss, which also sees the words of the other 95%, and inside the tagger.
Each variant is scored on its likeliest tags, and again after `decode`.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import eq
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common import corpora, experiment, toy_text
from common.corpora import Chunked, Splits
from common.experiment import DEVICE, Curve, Scores
from common.spans import TagSet, after_decode, overlap_scores
from common.text_batches import by_length, drawn
from common.text_encoders import Words, context_free, padded, present
from common.text_networks import BiLSTM, without_dropout


class Scale(NamedTuple):
    embeddings: str | None
    width: int
    steps: int
    learning_rate: float
    weights: dict[str, float]  # of the rule, under each logic
    labelled: float = 0.05
    batch: int = 16
    dropout: float = 0.5


WEIGHTS = {"product": 0.05, "semantic": 0.2}
SCALES = {
    "smoke": Scale(None, 16, 12, 2e-2, dict.fromkeys(WEIGHTS, 1.0), labelled=0.5, dropout=0.1),
    "small": Scale("sentence-transformers/all-MiniLM-L6-v2", 128, 600, 1e-2, WEIGHTS),
    "published": Scale("google-bert/bert-base-cased", 200, 3000, 1e-3, WEIGHTS),
}
RULES = experiment.spec("chunking")
VARIANTS = ["baseline", *WEIGHTS, "augment"]


class Tagger(nn.Module):
    def __init__(self, encoder: nn.Module, tags: int, scale: Scale) -> None:
        super().__init__()
        self.encoder, self.read = encoder, BiLSTM(encoder.width, scale.width, scale.dropout)
        self.tag = nn.Sequential(nn.Dropout(scale.dropout), nn.Linear(scale.width, tags))

    def forward(self, words: Sequence[Words]) -> Tensor:
        return self.tag(self.read(self.encoder(words), present(words)))


def length(sentence: Chunked) -> int:
    return len(sentence.words)


def train(
    data: Splits[Chunked], encoder: nn.Module, scale: Scale, variant: str
) -> tuple[Scores, Curve]:
    tags = TagSet(tag[2:] for sentence in data.together() for tag in sentence.tags if tag != "O")
    model = Tagger(encoder, len(tags.names), scale).to(DEVICE)
    tables = {"B": tags.begin, "I": tags.inside}
    not_for_nouns = [tags.names.index(name) for name in ("B-VP", "I-VP", "B-PP", "I-PP")]
    layers = [RULES.transitions_layer, RULES.nouns] if variant == "augment" else []
    attached = [rule.attach(model, **tables, not_for_nouns=not_for_nouns) for rule in layers]
    transitions = RULES.transitions.using(variant) if variant in WEIGHTS else RULES.transitions

    def tag(batch: list[Chunked]) -> tuple[Tensor, Tensor]:
        """The logits, and which of them are not padding."""
        words, parts_of_speech, _ = zip(*batch, strict=True)
        token = present(words)
        noun = padded([part.startswith("NN") for part in parts] for parts in parts_of_speech)
        for rule in attached:
            rule.update(token=token, noun=noun)
        return model(words), token

    def gold(batch: list[Chunked]) -> Tensor:
        return padded([tags.names.index(name) for name in sentence.tags] for sentence in batch)

    labelled = drawn(data.train[: round(scale.labelled * len(data.train))], scale.batch, length)
    unlabelled = drawn(data.train, scale.batch, length)

    def loss(_: int) -> Tensor:
        batch = next(labelled)
        logits, token = tag(batch)
        total = nn.functional.cross_entropy(logits[token], gold(batch)[token])
        if variant in WEIGHTS:
            with without_dropout(model):
                logits, token = tag(next(unlabelled))
            losses = transitions(Tagger=logits, token=token, **tables).loss
            total += scale.weights[variant] * losses.sum() / token.sum()
        return total

    @torch.no_grad()
    def evaluate(sentences: list[Chunked], decode: bool = False) -> Scores:
        found, wanted, satisfied = [], [], []
        for batch in by_length(sentences, 64, length):
            logits, token = tag(batch)
            chosen = logits.argmax(2)
            if decode:
                chosen = transitions.decode(Tagger=logits, token=token, **tables).labels["Tagger"]
            certain = nn.functional.one_hot(chosen, len(tags.names)).float()
            satisfied += RULES.transitions(Tagger=certain, token=token, **tables).satisfied.tolist()
            for rows, values in ((found, chosen), (wanted, gold(batch))):
                rows += [row.tolist() for row in values[token].split(token.sum(1).tolist())]
        chunks = (
            {(index, span) for index, row in enumerate(rows) for span in tags.spans(row)}
            for rows in (found, wanted)
        )
        return {
            "accuracy": fmean(map(eq, chain(*found), chain(*wanted))),
            "f1": overlap_scores(*chunks)["f1"],
            "satisfied": fmean(satisfied),
            "violated": fmean(not tags.valid(row) for row in found),  # counted without dl2c
        }

    optimiser = torch.optim.AdamW(model.parameters(), scale.learning_rate, fused=True)
    validate = partial(evaluate, data.validation)
    curve = experiment.fit(model, optimiser, scale.steps, loss, validate, keep_best="accuracy")
    return evaluate(data.test) | after_decode(evaluate(data.test, decode=True)), curve


def main(argv: Sequence[str] | None = None) -> None:
    arguments = experiment.parser(__doc__, seeds=3).parse_args(argv)
    scale = SCALES[arguments.scale]
    data = toy_text.chunks() if arguments.scale == "smoke" else corpora.conll2000(arguments.data)
    encoder = context_free(scale.embeddings, (sentence.words for sentence in data.together()))
    experiment.compare(
        arguments, {name: partial(train, data, encoder, scale, name) for name in VARIANTS}
    )


if __name__ == "__main__":
    main()
