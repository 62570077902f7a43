"""Entity types and relations in CoNLL04, with the rule that a relation fixes its arguments' types.

The boundaries of the entities are given. Every ordered pair in a sentence is classified. Each
variant is scored on its likeliest labels, and again after `decode`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common import corpora, experiment, toy_text
from common.corpora import ENTITY_TYPES, RELATIONS, Linked, Splits
from common.experiment import DEVICE, Curve, Scores
from common.spans import after_decode, overlap_scores
from common.text_batches import by_length, drawn
from common.text_encoders import Pretrained, frozen, mean_over, present
from common.text_networks import BiLSTM, feed_forward


class Scale(NamedTuple):
    encoder: str | None
    width: int
    steps: int
    learning_rate: float
    weight: float = 0.1
    batch: int = 16
    dropout: float = 0.3


SCALES = {
    "smoke": Scale(None, 32, 16, 2e-2, dropout=0),
    "small": Scale("distilbert/distilbert-base-uncased", 96, 300, 1e-2),
    "published": Scale("google-bert/bert-base-cased", 256, 2000, 5e-5, dropout=0.1),
}
RULES = experiment.spec("relations")
# The rule once more, to count violations without dl2c.
ARGUMENTS = {
    "Live_In": ("Peop", "Loc"),
    "OrgBased_In": ("Org", "Loc"),
    "Located_In": ("Loc", "Loc"),
    "Work_For": ("Peop", "Org"),
    "Kill": ("Peop", "Peop"),
}


class Mentions(NamedTuple):
    """One argument of each pair."""

    sentence: Tensor  # the vectors of all the words
    start: Tensor
    stop: Tensor

    def vector(self) -> Tensor:
        places = torch.arange(self.sentence.shape[1], device=DEVICE)
        return mean_over(
            self.sentence, (self.start[:, None] <= places) & (places < self.stop[:, None])
        )


class RelationClassifier(nn.Module):
    def __init__(self, scale: Scale) -> None:
        super().__init__()
        self.judge = feed_forward(3 * scale.width + 2, scale.width, len(RELATIONS), scale.dropout)

    def forward(self, head: Mentions, tail: Mentions) -> Tensor:
        gap = Mentions(head.sentence, head.stop.minimum(tail.stop), head.start.maximum(tail.start))
        layout = torch.stack([(head.start - tail.start).sign(), (gap.stop - gap.start).log1p()], 1)
        return self.judge(torch.cat([head.vector(), tail.vector(), gap.vector(), layout], 1))


class Extractor(nn.Module):
    def __init__(self, encoder: nn.Module, scale: Scale) -> None:
        super().__init__()
        self.encoder, self.read = encoder, BiLSTM(encoder.width, scale.width, scale.dropout)
        self.types = feed_forward(scale.width, scale.width, len(ENTITY_TYPES), scale.dropout)
        self.relation = RelationClassifier(scale)

    def forward(self, batch: list[Linked]) -> tuple[Mentions, Mentions]:
        """The head and the tail of every pair."""
        words = [sentence.words for sentence in batch]
        pairs = [
            (index, head.start, head.stop, tail.start, tail.stop)
            for index, sentence in enumerate(batch)
            for head, tail in permutations(sentence.entities, 2)
        ]
        owner, *ends = torch.tensor(pairs, device=DEVICE).T
        vectors = self.read(self.encoder(words), present(words)).index_select(0, owner)
        return Mentions(vectors, *ends[:2]), Mentions(vectors, *ends[2:])

    def entity(self, mentions: Mentions) -> Tensor:
        return self.types(mentions.vector())


def gold(batch: list[Linked]) -> tuple[Tensor, Tensor, Tensor]:
    """For each pair: its head's type, its relation, and whether it is the first with that head."""
    rows = [
        (
            ENTITY_TYPES.index(sentence.entities[head].kind),
            RELATIONS.index(sentence.relations.get((head, tail), "")),
            tail == (1 if head == 0 else 0),
        )
        for sentence in batch
        for head, tail in permutations(range(len(sentence.entities)), 2)
    ]
    kind, relation, first = torch.tensor(rows, device=DEVICE).T
    return kind, relation, first.bool()


def length(sentence: Linked) -> int:
    return len(sentence.words)


@torch.no_grad()
def by_sentence(
    model: Extractor, sentences: list[Linked]
) -> Iterator[tuple[Linked, Tensor, Tensor]]:
    """Each sentence, with logits of its types [entities, 4] and links [entities, entities, 6]."""
    for batch in by_length(sentences, 32, length):
        head, tail = model(batch)
        counts = [len(sentence.entities) for sentence in batch]
        pairs = [count * (count - 1) for count in counts]
        logits = model.entity(head).split(pairs), model.relation(head, tail).split(pairs)
        for sentence, count, of_heads, of_pairs in zip(batch, counts, *logits, strict=True):
            links = of_pairs.new_zeros(count, count, len(RELATIONS))
            links[~torch.eye(count, dtype=torch.bool, device=DEVICE)] = of_pairs
            yield sentence, of_heads[:: count - 1], links


def evaluate(model: Extractor, sentences: list[Linked], decode: bool = False) -> Scores:
    found, wanted, typed, satisfied, wrong = set(), set(), [], [], 0
    for index, (sentence, types, links) in enumerate(by_sentence(model, sentences)):
        logits = {"types": types[None], "links": links[None]}
        chosen = {name: own.argmax(-1) for name, own in logits.items()}
        if decode:
            chosen = RULES.sentence.decode(**logits).labels
        certain = {x: nn.functional.one_hot(chosen[x], logits[x].shape[-1]).float() for x in logits}
        satisfied += RULES.sentence(**certain).satisfied.tolist()
        kinds = [ENTITY_TYPES[kind] for kind in chosen["types"][0].tolist()]
        typed += [kind == span.kind for kind, span in zip(kinds, sentence.entities, strict=True)]
        wanted |= {(index, pair, name) for pair, name in sentence.relations.items()}
        table = chosen["links"][0].tolist()
        for head, tail in permutations(range(len(kinds)), 2):
            if name := RELATIONS[table[head][tail]]:
                found.add((index, (head, tail), name))
                wrong += (kinds[head], kinds[tail]) != ARGUMENTS[name]
    return {
        **overlap_scores(found, wanted),
        "entity accuracy": fmean(typed),
        "satisfied": fmean(satisfied),
        "violated": wrong / max(1, len(found)),  # a share of the relations that were found
    }


def train(
    data: Splits[Linked], stored: nn.Module | None, scale: Scale, variant: str
) -> tuple[Scores, Curve]:
    model = Extractor(stored or Pretrained(scale.encoder), scale).to(DEVICE)
    rule = partial(RULES.argument_types, Entity=model.entity, Relation=model.relation)
    if variant == "augment":
        RULES.argument_types_layer.attach(model.relation, Entity=model.entity)
    labelled = drawn(data.train, scale.batch, length)

    def loss(step: int) -> Tensor:
        batch = next(labelled)
        (head, tail), (kind, relation, first) = model(batch), gold(batch)
        total = nn.functional.cross_entropy(model.entity(head)[first], kind[first])
        total += nn.functional.cross_entropy(model.relation(head, tail), relation)
        # While the types are unsure, the rule is cheapest to meet by finding no relations.
        if variant == "loss" and step >= scale.steps / 2:
            total += scale.weight * rule(head=head, tail=tail).loss.mean()
        return total

    optimiser = torch.optim.AdamW(model.parameters(), scale.learning_rate, fused=True)
    validate = partial(evaluate, model, data.validation)
    curve = experiment.fit(model, optimiser, scale.steps, loss, validate, keep_best="f1")
    test = partial(evaluate, model, data.test)
    return test() | after_decode(test(decode=True)), curve


def main(argv: Sequence[str] | None = None) -> None:
    arguments = experiment.parser(__doc__, seeds=3).parse_args(argv)
    scale, stored = SCALES[arguments.scale], None
    data = toy_text.links() if arguments.scale == "smoke" else corpora.conll04(arguments.data)
    if arguments.scale != "published":
        words = (sentence.words for sentence in data.together())
        stored = frozen(scale.encoder, words, num_hidden_layers=4)
    variants = ["baseline", "loss", "augment"]
    experiment.compare(arguments, {x: partial(train, data, stored, scale, x) for x in variants})


if __name__ == "__main__":
    main()
