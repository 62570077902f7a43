"""Semantic role labelling with 3% of the labels, and four rules about roles.

The predicates are given. Each variant is scored on its likeliest valid BIO tags, as Viterbi's
algorithm would find them, and again after `decode` with all the rules. In training, the rules also
see sentences whose roles and senses are hidden.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common import corpora, experiment, toy_text
from common.corpora import Frames, Parsed, Splits
from common.experiment import DEVICE, Curve, Scores
from common.spans import TagSet, after_decode, overlap_scores
from common.text_batches import by_length, drawn
from common.text_encoders import Pretrained, frozen, padded, present
from common.text_networks import BiLSTM, feed_forward, without_dropout


class Scale(NamedTuple):
    encoder: str | None
    width: int
    steps: int
    learning_rate: float
    weights: dict[str, float]  # of the rules, under each logic
    labelled: int = 375
    sentences: int = 1500  # those that the rules see, the labelled ones among them
    largest: float = 150  # in words times verbs: the rules skip larger sentences in training
    batch: int = 8
    dropout: float = 0.4
    checks: int = 5


WEIGHTS = {"godel": 2.0, "semantic": 2.0}
SCALES = {
    "smoke": Scale(None, 32, 9, 2e-2, WEIGHTS, labelled=8, dropout=0, checks=1),
    "small": Scale("distilbert/distilbert-base-uncased", 128, 800, 3e-3, WEIGHTS),
    "published": Scale(
        "FacebookAI/roberta-base",
        768,
        1500,
        3e-5,
        dict.fromkeys(WEIGHTS, 1.0),
        sentences=375,
        largest=torch.inf,
        dropout=0.5,
    ),
}
RULES, UNIQUE = experiment.spec("srl"), experiment.spec("unique_roles")
IGNORED = -100  # by cross_entropy
CERTAIN = 20.0  # a gap between logits that leaves no doubt
CORE = [f"ARG{number}" for number in range(6)]
SENSES = [f"{number:02}" for number in range(1, 25)] + ["LV"]


class Labeller(nn.Module):
    def __init__(self, encoder: nn.Module, tags: int, scale: Scale) -> None:
        super().__init__()
        self.encoder = encoder
        self.project = nn.Sequential(
            nn.Dropout(scale.dropout), nn.Linear(encoder.width, 2 * scale.width)
        )
        self.offset = nn.Embedding(7, scale.width)
        self.read = BiLSTM(scale.width, scale.width, scale.dropout)
        self.tag = nn.Sequential(nn.Dropout(scale.dropout), nn.Linear(scale.width, tags))
        self.sense = feed_forward(scale.width, scale.width, len(SENSES), scale.dropout)

    def forward(self, batch: list[Parsed]) -> tuple[Tensor, Tensor]:
        """Logits of roles [batch, verbs, words, tags] and of senses [batch, verbs, senses]."""
        words = [sentence.words for sentence in batch]
        as_word, as_verb = self.project(self.encoder(words)).chunk(2, 2)
        verb = present([sentence.propositions for sentence in batch])
        owner = verb.nonzero()[:, 0]
        position = padded([p.position for p in s.propositions] for s in batch)[verb]
        offset = torch.arange(as_word.shape[1], device=DEVICE) - position[:, None]
        predicate = as_verb[owner, position]
        vectors = as_word[owner] + predicate[:, None] + self.offset(offset.clamp(-3, 3) + 3)
        token = present(words)[owner]
        roles, senses = self.tag(self.read(vectors, token)), self.sense(predicate)
        # The overlap rule wants every sentence to end with a token that is in no span.
        beyond = nn.functional.pad(~token, (0, 1), value=True)
        roles = nn.functional.pad(roles, (0, 0, 0, 1))
        roles = roles.masked_fill(beyond[..., None], -CERTAIN)
        roles[..., 0] += CERTAIN * beyond
        counts = verb.sum(1).tolist()
        return padded(roles.split(counts)), padded(senses.split(counts))


def size(sentence: Parsed) -> int:
    return len(sentence.words) * len(sentence.propositions)


def lengthened(roles: Tensor) -> Tensor:
    """Adds tokens that are in no span, up to a multiple of 16. Each length is compiled once."""
    tokens = roles.shape[-2]
    roles = nn.functional.pad(roles, (0, 0, 0, -tokens % 16), value=-torch.inf)
    roles[..., tokens:, 0] = 0
    return roles


class Knowledge:
    """Applies the rules to a batch's logits."""

    def __init__(self, tags: TagSet, frames: Frames) -> None:
        self.tags, self.frames = tags, frames
        role = {kind: index for index, kind in enumerate(tags.kinds)}
        references = [kind for kind in role if kind.startswith("R-") and kind[2:] in role]
        self.tables = {
            "B": tags.begin,
            "I": tags.inside,
            "core": [role[kind] for kind in CORE],
            "reference": [role[kind] for kind in references],
            "referent": [role[kind[2:]] for kind in references],
        }

    def allowed(self, batch: list[Parsed]) -> Tensor:
        """Whether the lexicon gives a core role to a sense: [batch, verbs, senses, roles]."""
        rolesets = [
            [[self.frames.get((p.lemma, sense), ()) for sense in SENSES] for p in s.propositions]
            for s in batch
        ]
        return padded([[[x in f for x in CORE] for f in p] for p in s] for s in rolesets)

    def barred(self, batch: list[Parsed], senses: Tensor) -> Tensor:
        """The core roles that each verb's likeliest sense lacks, if the lexicon lists it."""
        allowed = self.allowed(batch).take_along_dim(senses.argmax(2)[..., None, None], 2)[:, :, 0]
        return allowed.any(2, keepdim=True) & ~allowed

    def godel(self, batch: list[Parsed], roles: Tensor, senses: Tensor) -> dict[str, Any]:
        allowed = self.allowed(batch)
        token = present([(*sentence.words, "end") for sentence in batch])
        verb = present([sentence.propositions for sentence in batch])
        given = {"SRL": roles, "verb": verb, "token": token}
        core = [self.tags.begin[role] for role in self.tables["core"]]
        # Overlap costs the square of the number of roles, and only long spans can break it.
        predicted = roles.argmax(3).unique().tolist()
        long = [tag for tag in self.tags.inside if tag in predicted] or self.tags.inside[:1]
        return {
            "unique roles": UNIQUE.unique_roles(**given, core=core),
            "frames": RULES.frames(
                **given, **self.tables, Sense=senses, listed=allowed.any(3), allowed=allowed
            ),
            "references": RULES.references(**given, **self.tables),
            "overlap": RULES.overlap(**given, B=[tag - 1 for tag in long], I=long),
        }

    def semantic(self, batch: list[Parsed], roles: Tensor, senses: Tensor) -> dict[str, Any]:
        """The rules that are small enough to count exactly, with each verb as a sample."""
        verb = present([sentence.propositions for sentence in batch])
        given = {"SRL": lengthened(roles[verb]), "barred": self.barred(batch, senses)[verb]}
        given = {name: value[:, None] for name, value in given.items()} | self.tables
        return {
            "unique roles": RULES.unique(**given),
            "frames": RULES.framed(**given),
            "references": RULES.referred(**given),
        }

    def valid_tags(self, roles: Tensor) -> Tensor:
        """The likeliest BIO tags [verbs, tokens], from logits [verbs, tokens, tags]."""
        found = RULES.bio.decode(SRL=lengthened(roles)[:, None], **self.tables)
        return found.labels["SRL"][:, 0, : roles.shape[1]]

    def hold(self, chosen: Tensor, barred: Tensor) -> bool:
        """Whether one sentence's tags obey every rule."""
        certain = nn.functional.one_hot(chosen, len(self.tags.names)).float()
        return bool(
            RULES.every_rule(SRL=certain[None], barred=barred[None], **self.tables).satisfied
        )

    def obedient_tags(self, roles: Tensor, barred: Tensor) -> Tensor:
        """The likeliest tags of one sentence that obey every rule."""
        # A sentence with eight verbs can take longer than the default of a minute.
        found = RULES.every_rule.options(timeout=1800).decode(
            SRL=lengthened(roles)[None], barred=barred[None], **self.tables
        )
        return found.labels["SRL"][0, :, : roles.shape[1]]


def broken_rules(tags: TagSet, rows: list[list[int]], barred: list[list[bool]]) -> dict[str, bool]:
    """Judges the tags of one sentence without dl2c."""
    spans = [tags.spans(row) for row in rows]
    counts = [Counter(span.kind for span in own) for own in spans]
    return {
        "tags": not all(map(tags.valid, rows)),
        "unique roles": any(count[role] > 1 for count in counts for role in CORE),
        "frames": any(
            count[role] and lacks
            for count, own in zip(counts, barred, strict=True)
            for role, lacks in zip(CORE, own, strict=True)
        ),
        "references": any(
            role.startswith("R-") and role[2:] in tags.kinds and not count[role[2:]]
            for count in counts
            for role in count
        ),
        "overlap": any(
            a.start < b.start < a.stop < b.stop
            for a, b in combinations(sorted(span for own in spans for span in own), 2)
        ),
    }


@torch.no_grad()
def evaluate(
    model: Labeller, knowledge: Knowledge, sentences: list[Parsed], decode: bool = False
) -> Scores:
    tags, found, wanted, shares = knowledge.tags, set(), set(), Counter()
    for batch in by_length(sentences, 16, size):
        roles, senses = model(batch)
        verb = present([sentence.propositions for sentence in batch])
        roles, counts = roles[verb], verb.sum(1).tolist()
        columns = roles, knowledge.valid_tags(roles), knowledge.barred(batch, senses)[verb]
        for sentence, logits, chosen, barred in zip(
            batch, *(column.split(counts) for column in columns), strict=True
        ):
            logits, chosen = logits[:, : len(sentence.words)], chosen[:, : len(sentence.words)]
            # The solver is slow, and valid tags that happen to obey the rest are its answer too.
            if decode and not knowledge.hold(chosen, barred):
                chosen = knowledge.obedient_tags(logits, barred)
            for proposition, row in zip(sentence.propositions, chosen.tolist(), strict=True):
                found |= {(id(proposition), span) for span in tags.spans(row)}
                wanted |= {(id(proposition), span) for span in proposition.arguments}
            broken = broken_rules(tags, chosen.tolist(), barred.tolist())
            shares.update({f"{name} violated": flag for name, flag in broken.items()})
            shares.update(violated=any(broken.values()), satisfied=knowledge.hold(chosen, barred))
    return overlap_scores(found, wanted) | {x: n / len(sentences) for x, n in shares.items()}


def supervised_loss(model: Labeller, tags: TagSet, batch: list[Parsed]) -> Tensor:
    roles, senses = (logits[present([s.propositions for s in batch])] for logits in model(batch))
    verbs = [(p, len(s.words) + 1) for s in batch for p in s.propositions]
    gold_roles = padded((tags.tags(p.arguments, length) for p, length in verbs), fill=IGNORED)
    gold_senses = [SENSES.index(p.sense) if p.sense in SENSES else IGNORED for p, _ in verbs]
    on_senses = nn.functional.cross_entropy(senses, torch.tensor(gold_senses, device=DEVICE))
    return nn.functional.cross_entropy(roles.mT, gold_roles) + 0.1 * on_senses


def train(
    data: Splits[Parsed], frames: Frames, stored: nn.Module | None, scale: Scale, variant: str
) -> tuple[Scores, Curve]:
    examples = data.train[: scale.labelled]
    seen = (span.kind for s in examples for p in s.propositions for span in p.arguments)
    tags = TagSet([*CORE, *seen])
    knowledge = Knowledge(tags, frames)
    model = Labeller(stored or Pretrained(scale.encoder), len(tags.names), scale).to(DEVICE)
    labelled = drawn(examples, scale.batch, size)
    unlabelled = drawn([s for s in data.train if size(s) <= scale.largest], scale.batch, size)

    def loss(step: int) -> Tensor:
        total = supervised_loss(model, tags, next(labelled))
        # The rules join in once the model has learnt to find roles at all.
        if variant != "baseline" and step >= 0.65 * scale.steps:
            batch = next(unlabelled)
            with without_dropout(model):
                roles, senses = model(batch)
            # Senses stay fixed, since one that the lexicon lacks would escape the frames.
            rules = knowledge.semantic if variant == "semantic" else knowledge.godel
            losses = sum(x.loss.sum() for x in rules(batch, roles, senses.detach()).values())
            total += scale.weights[variant] * losses / sum(map(size, batch))
        return total

    optimiser = torch.optim.AdamW(model.parameters(), scale.learning_rate, fused=True)
    validate = partial(evaluate, model, knowledge, data.validation)
    curve = experiment.fit(model, optimiser, scale.steps, loss, validate, checks=scale.checks)
    test = partial(evaluate, model, knowledge, data.test)
    return test() | after_decode(test(decode=True)), curve


def main(argv: Sequence[str] | None = None) -> None:
    arguments = experiment.parser(__doc__).parse_args(argv)
    scale, stored, smoke = SCALES[arguments.scale], None, arguments.scale == "smoke"
    data, frames = toy_text.propositions() if smoke else corpora.propbank(arguments.data)
    data = Splits(data.train[: scale.sentences], data.validation[:500], data.test)
    if arguments.scale != "published":
        words = (sentence.words for sentence in data.together())
        stored = frozen(scale.encoder, words, num_hidden_layers=4)
    run = partial(train, data, frames, stored, scale)
    experiment.compare(arguments, {x: partial(run, x) for x in ("baseline", *WEIGHTS)})


if __name__ == "__main__":
    main()
