"""Labelled spans: their B-X and I-X tags, and their scores."""

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from common.experiment import Scores


class Span(NamedTuple):
    start: int
    stop: int
    kind: str


class TagSet:
    """Tag 0 is outside every span. `begin[k]` and `inside[k]` are the tags of `kinds[k]`."""

    def __init__(self, kinds: Iterable[str]) -> None:
        self.kinds = sorted(set(kinds))
        self.names = ["O", *(f"{edge}-{kind}" for kind in self.kinds for edge in "BI")]
        self.begin = list(range(1, len(self.names), 2))
        self.inside = list(range(2, len(self.names), 2))

    def tags(self, spans: Iterable[Span], length: int) -> list[int]:
        tags = [0] * length
        for start, stop, kind in spans:
            if kind in self.kinds:
                k = self.kinds.index(kind)
                tags[start:stop] = [self.begin[k]] + [self.inside[k]] * (stop - start - 1)
        return tags

    def spans(self, tags: Sequence[int]) -> list[Span]:
        """An I-X that continues no X begins one, as in the CoNLL scorer."""
        spans: list[Span] = []
        for index, tag in enumerate(tags):
            edge, _, kind = self.names[tag].partition("-")
            if edge == "I" and spans and spans[-1][1:] == (index, kind):
                spans[-1] = spans[-1]._replace(stop=index + 1)
            elif kind:
                spans.append(Span(index, index + 1, kind))
        return spans

    def valid(self, tags: Sequence[int]) -> bool:
        """Whether every I-X follows B-X or I-X."""
        return self.tags(self.spans(tags), len(tags)) == list(tags)


def after_decode(scores: Scores) -> Scores:
    return {f"decoded {name}": value for name, value in scores.items()}


def overlap_scores(found: Set[object], gold: Set[object]) -> Scores:
    right = len(found & gold)
    return {
        "f1": 2 * right / max(1, len(found) + len(gold)),
        "precision": right / max(1, len(found)),
        "recall": right / max(1, len(gold)),
    }
