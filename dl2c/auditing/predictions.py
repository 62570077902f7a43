"""What a model says on the data itself: its accuracy, and whether it has collapsed."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c.auditing.probes import ModelProbe, Observation
from dl2c.auditing.request import Key

_FEWEST = 10  # with fewer samples, it means nothing that they all get one class
_RARE = 0.1  # a model may miss classes that hold less than this share of the labels between them
_MANY = 20  # a model that gives one class has collapsed if this many samples have another
_THRESHOLDS = {"prob": 0.5, "logprob": math.log(0.5)}
_BUCKETS = 4093  # sets of labels are hashed into this many counts, so that memory stays bounded
_CHOOSE = (
    "Name their field with --labels KEY or labels=KEY, or say that there are none with "
    "--no-labels or labels=False"
)


class Spread(NamedTuple):
    """The least and the greatest value of each element, over the samples."""

    lowest: Tensor
    highest: Tensor

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Spread":
        """Measures batches side by side. A value that is not numbers is taken to vary."""
        tensors = [x for x in values if isinstance(x, Tensor) and x.ndim and x.numel()]
        if len(tensors) < len(values) or not tensors:
            return cls(torch.zeros(1, device="cpu"), torch.ones(1, device="cpu"))
        ends = [x.reshape(len(x), -1).float().aminmax(dim=0) for x in tensors]
        return cls(*(torch.cat(side).cpu() for side in zip(*ends, strict=True)))

    def joined(self, other: "Spread") -> "Spread":
        size = min(len(self.lowest), len(other.lowest))  # batches may be padded to other lengths
        return Spread(
            torch.minimum(self.lowest[:size], other.lowest[:size]),
            torch.maximum(self.highest[:size], other.highest[:size]),
        )

    @property
    def is_flat(self) -> bool:
        return bool((self.highest - self.lowest <= 1e-5 * self.highest.abs()).all())


@dataclass(frozen=True)
class Answers:
    """Counts a model's answers and the true ones. An answer is a class or a set of labels."""

    predicted: Counter[Any] = field(default_factory=Counter)
    labelled: Counter[Any] = field(default_factory=Counter)
    correct: int = 0
    unlabelled: int = 0  # negative labels, which mark padding

    @classmethod
    def of(cls, predicted: Tensor, due: Tensor | None, is_correct: Tensor) -> "Answers":
        if due is None:
            return cls(Counter(predicted.tolist()))
        counted = due >= 0
        return cls(
            Counter(predicted[counted].tolist()),
            Counter(due[counted].tolist()),
            int(is_correct[counted].sum()),
            int((~counted).sum()),
        )

    def __add__(self, other: "Answers") -> "Answers":
        return Answers(
            self.predicted + other.predicted,
            self.labelled + other.labelled,
            self.correct + other.correct,
            self.unlabelled + other.unlabelled,
        )


@dataclass(frozen=True)
class Predictions:
    """What one call of a model gave on the data.

    Its output is counted both as `classes` and as `sets` of labels, since only a late batch may
    show which it is.
    """

    model: str
    kind: str
    shape: tuple[int, ...]  # of one sample's output
    outputs: Spread
    arguments: Spread
    inputs: Spread
    classes: Answers = field(default_factory=Answers)
    sets: Answers = field(default_factory=Answers)
    is_multilabel: bool = False

    @classmethod
    def of(
        cls, probe: ModelProbe, seen: Observation, candidates: Mapping[Key, Any], are_named: bool
    ) -> "Predictions":
        """Summarises one batch.

        `candidates` are the fields that may hold labels. If `are_named`, the user chose the one.
        """
        kind, scores = probe.kind, seen.output.float().cpu()
        scores = scores[:, None] if scores.ndim == 1 else scores
        outputs, arguments, inputs = map(Spread.of, ([seen.output], seen.arguments, seen.inputs))
        own = cls(probe.call.model, kind, tuple(scores.shape[1:]), outputs, arguments, inputs)
        width = scores.shape[-1]
        if not (probe.has_labels and scores.numel()) or (kind == "real" and width == 1):
            return own
        labels = _labels(scores, kind, candidates, are_named)
        if kind == "real" and labels is None:
            return own
        return own._with_answers(scores.reshape(-1, width), labels)

    def _with_answers(self, rows: Tensor, labels: Tensor | None) -> "Predictions":
        """Counts each row of scores both as one class and as a set of labels."""
        kind, width = self.kind, rows.shape[1]
        are_on, is_known = rows > _THRESHOLDS.get(kind, 0), ~rows.isnan().any(1)
        chosen = are_on[:, 0].long() if width == 1 else rows.argmax(1)
        if labels is not None and labels.numel() == len(rows):
            due = labels.flatten()
            return replace(self, classes=Answers.of(chosen, due, (chosen == due) & is_known))

        totals = (rows.exp() if kind == "logprob" else rows).sum(1)
        are_independent = kind in _THRESHOLDS and bool(((totals - 1).abs() > 0.02).any())
        is_multilabel = width > 1 and (kind == "multilabel" or are_independent)
        if labels is None:
            classes, sets = (Answers.of(x, None, is_known) for x in (chosen, _buckets(are_on)))
        else:
            hot = labels.reshape(rows.shape)
            is_padding, due = (hot < 0).all(1), hot.argmax(1)
            is_multilabel |= bool(((hot > 0).sum(1) != 1)[~is_padding].any())
            classes = Answers.of(
                chosen, due.masked_fill(is_padding, -1), (chosen == due) & is_known
            )
            all_right = ((are_on == (hot > 0)) | (hot < 0)).all(1) & is_known
            due_sets = _buckets(hot > 0).masked_fill(is_padding, -1)
            sets = Answers.of(_buckets(are_on), due_sets, all_right)
        return replace(self, classes=classes, sets=sets, is_multilabel=is_multilabel)

    def __add__(self, other: "Predictions") -> "Predictions":
        return replace(
            self,
            outputs=self.outputs.joined(other.outputs),
            arguments=self.arguments.joined(other.arguments),
            inputs=self.inputs.joined(other.inputs),
            classes=self.classes + other.classes,
            sets=self.sets + other.sets,
            is_multilabel=self.is_multilabel or other.is_multilabel,
        )

    @property
    def answers(self) -> Answers:
        """The counts that apply. They are empty if the labels are not this output's classes."""
        has_others = self.kind == "real" and max(self.classes.labelled, default=0) >= self.shape[-1]
        if has_others or self.has_signed_labels:
            return Answers()
        return self.sets if self.is_multilabel else self.classes

    @property
    def has_signed_labels(self) -> bool:
        """Whether the labels may be -1 and 1, where a negative one would otherwise be padding."""
        is_binary = self.shape in ((1,), (2,)) and not self.is_multilabel
        return is_binary and bool(self.classes.unlabelled) and self.classes.labelled.keys() == {1}

    @property
    def sees_the_data(self) -> bool:
        """Whether the model's arguments vary with the inputs, unlike those of `N(0 * x)`."""
        return self.inputs.is_flat or not self.arguments.is_flat

    @property
    def accuracy(self) -> float | None:
        total = self.answers.labelled.total()
        return self.answers.correct / total if total and self.sees_the_data else None

    @property
    def is_constant(self) -> bool:
        return self.outputs.is_flat and not self.arguments.is_flat

    def collapse(self) -> str | None:
        """Says in words how the model fails to tell its inputs apart, or returns None."""
        accuracy = "" if self.accuracy is None else f", for an accuracy of {self.accuracy:.1%}"
        if self.is_constant:
            return f"gives the same output for every sample{accuracy}"
        predicted, labelled = self.answers.predicted, self.answers.labelled
        if predicted.total() < _FEWEST or self.arguments.is_flat:
            return None
        if labelled:  # they say how varied the answers should be
            lacking = (labelled - predicted).total()
            is_narrow = _entropy(predicted) < 0.4 * _entropy(labelled)
            is_collapsed = is_narrow and (
                lacking > _RARE * labelled.total() or (len(predicted) == 1 and lacking >= _MANY)
            )
        else:
            is_collapsed = len(predicted) == 1
        if not is_collapsed:
            return None
        ((commonest, count),) = predicted.most_common(1)
        answer = "one set of labels" if self.is_multilabel else f"class {commonest}"
        return f"predicts {answer} {count / predicted.total():.1%} of the time{accuracy}"


def _labels(
    scores: Tensor, kind: str, candidates: Mapping[Key, Any], are_named: bool
) -> Tensor | None:
    """Returns the one field that has a class for each row of scores, or 0 or 1 for each score."""
    width, fitting = scores.shape[-1], {}
    for key, value in candidates.items():
        if not isinstance(value, Tensor) or (value.is_floating_point() and value.frac().any()):
            continue
        whole = value.long().cpu()
        is_class = whole.numel() * width == scores.numel()
        is_hot = whole.shape == scores.shape and bool((whole <= 1).all())
        is_plain = is_class and not value.is_floating_point()  # reals may be a regression's targets
        if (is_class or is_hot) and (kind != "real" or are_named or is_plain):
            fitting[key] = whole
    if len(fitting) > 1:
        raise ValueError(f"the labels could be field {' or '.join(map(str, fitting))}. {_CHOOSE}")
    if are_named and not fitting and kind != "real":
        raise ValueError(
            f"field {next(iter(candidates))} holds no labels for outputs of shape "
            f"{list(scores.shape[1:])}: they must be whole classes, or a 0 or 1 for each class"
        )
    for key, labels in fitting.items() if not are_named and kind != "real" else ():
        if (top := int(labels.max())) >= max(2, width):
            raise ValueError(
                f"field {key} would be the labels, but it holds {top}, and the model has "
                f"{max(2, width)} classes. {_CHOOSE}"
            )
    return next(iter(fitting.values()), None)


def _buckets(are_on: Tensor) -> Tensor:
    """Returns a hash of each row's set of labels."""
    weights = [pow(2, place, _BUCKETS) for place in range(are_on.shape[1])]
    return (are_on * torch.tensor(weights, device="cpu")).sum(1) % _BUCKETS


def _entropy(counts: Counter[Any]) -> float:
    total = counts.total()
    return -sum(n / total * math.log(n / total) for n in counts.values())
