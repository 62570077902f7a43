"""What an audit found. Findings add up over batches and over ranks."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c.auditing.counterexample import Counterexample
from dl2c.auditing.documents import percent, without_nan
from dl2c.auditing.exhibits import Exhibit, Glossary
from dl2c.auditing.predictions import Predictions
from dl2c_runtime.violations import Rates, Report, report

# Goes up when the JSON report has other keys, or one changes its meaning.
REPORT_FORMAT = 2
_Z = NormalDist().inv_cdf(0.975)
_RARELY = 0.01  # a rule is nearly vacuous if a smaller share of the samples meets its antecedent


class Shares(NamedTuple):
    """The share of the samples that has each verdict. The shares add up to 1."""

    refuted: float
    proved: float
    undecided: float


@dataclass(frozen=True, repr=False)
class Findings:
    """What an audit found out about one constraint."""

    texts: Sequence[str]  # of its comma-separated rules
    counts: Tensor  # as `dl2c_runtime.violations.counts` gives them
    calls: Sequence[Predictions] = ()  # the first is of the model whose accuracy is reported
    empty: int = 0  # samples on which a searched variable's domain holds no point
    unknown: int = 0  # samples whose loss is NaN
    worst: Sequence[Counterexample] = ()
    # By the place of a searched rule: the samples on which no point tried met its antecedent.
    unmet: Counter[int] = field(default_factory=Counter)
    unsearched: Collection[str] = ()  # the texts that are proved where they are satisfied
    proofs: int = 0  # samples on which a proof rules out every counterexample
    obstacle: str | None = None  # the first reason for which a sample was not proved

    @classmethod
    def nothing(cls, texts: Sequence[str], unsearched: Collection[str]) -> "Findings":
        counts = torch.zeros(1 + len(texts), 3, dtype=torch.int64, device="cpu")
        return cls(texts, counts, unsearched=unsearched)

    def joined(self, other: "Findings", most: int) -> "Findings":
        """Returns the findings on the samples of both, with at most `most` counterexamples."""
        calls = [own + new for own, new in zip(self.calls, other.calls, strict=False)]
        return replace(
            self,
            counts=self.counts + other.counts,
            calls=calls or self.calls or other.calls,
            unmet=self.unmet + other.unmet,
            empty=self.empty + other.empty,
            unknown=self.unknown + other.unknown,
            proofs=self.proofs + other.proofs,
            obstacle=self.obstacle or other.obstacle,
            worst=sorted([*self.worst, *other.worst], key=lambda x: x.rank)[:most],
        )

    @property
    def violations(self) -> Report:
        return report(self.texts, self.counts)

    @property
    def satisfied(self) -> float:
        """The share of the samples on which no counterexample was found."""
        return satisfied(self.violations.whole)

    @property
    def proved(self) -> float:
        return self.verdicts(self.violations.whole).proved

    @property
    def refuted(self) -> float:
        return self.verdicts(self.violations.whole).refuted

    @property
    def undecided(self) -> float:
        return self.verdicts(self.violations.whole).undecided

    @property
    def reason(self) -> str | None:
        """Why some samples are undecided, if any are."""
        return self.obstacle if self.undecided > 0 else None

    def verdicts(self, rates: Rates) -> Shares:
        """Returns the shares for the whole constraint, or for one of its rules.

        A searched rule counts as proved only where the whole constraint is.
        """
        standing = rates.examples - rates.violated
        texts = [rates.text] if rates.text in self.texts else self.texts
        proved = standing if all(text in self.unsearched for text in texts) else self.proofs
        counts = rates.violated, proved, standing - proved
        return Shares(*(x / rates.examples if rates.examples else math.nan for x in counts))

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval for `satisfied`."""
        return interval(self.violations.whole)

    @property
    def model(self) -> str | None:
        """The name of the model that `accuracy` is about."""
        return self.calls[0].model if self.calls else None

    @property
    def accuracy(self) -> float | None:
        """The accuracy of `model`, or None if there are no labels or its calls disagree."""
        return self._accuracies[0] if len(self._accuracies) == 1 else None

    @property
    def _accuracies(self) -> list[float]:
        """The model's distinct accuracies. Calls on other forms of the data may give several."""
        found = {own.accuracy for own in self.calls if own.model == self.model}
        return sorted(share for share in found if share is not None)

    @property
    def collapsed(self) -> bool:
        """Whether some model fails to tell its inputs apart. See `Predictions.collapse`."""
        return bool(self._collapses)

    @property
    def _collapses(self) -> list[Predictions]:
        """One call of each model that has collapsed in all of its calls."""
        working = {own.model for own in self.calls if own.sees_the_data and not own.collapse()}
        found = (own for own in self.calls if own.model not in working and own.collapse())
        return list({own.model: own for own in found}.values())

    @property
    def objections(self) -> list[str]:
        """The reasons why `satisfied` says nothing good about the models, however high it is."""
        whole, rules = self.violations
        found = [
            f"model {own.model} {own.collapse()}"
            for own in self._collapses
            # Without labels one class may be right, and a `real` output may be no classifier's.
            if own.is_constant or (own.answers.labelled and own.kind != "real")
        ]
        idle = [f"`{rates.text}`" for rates in rules if self.is_vacuous(rates)]
        only_empty = self.empty and self.empty + whole.violated >= whole.examples
        if self.vacuous or (only_empty and len(rules) == 1):
            found.append("it holds only vacuously")
        elif idle:
            found.append(f"{', '.join(idle)} holds only vacuously")
        elif whole.fired == whole.violated < whole.examples:
            found.append("it holds only vacuously, and is violated wherever an antecedent holds")
        return found

    @property
    def vacuous(self) -> bool:
        """Whether no sample meets an antecedent, or every sample's domain is empty."""
        return self.is_vacuous(self.violations.whole)

    def is_vacuous(self, rates: Rates) -> bool:
        is_everywhere_empty = self.empty == rates.examples and len(self.texts) == 1
        return bool(rates.examples) and (not rates.fired or is_everywhere_empty)

    @property
    def warnings(self) -> list[str]:
        whole, rules = self.violations
        found = [f"collapsed: model {own.model} {own.collapse()}" for own in self._collapses]
        if len(self._accuracies) > 1:
            shares = " and ".join(f"{share:.1%}" for share in self._accuracies)
            found.append(f"no one accuracy: the calls of model {self.model} give {shares}")
        if any(own.has_signed_labels for own in self.calls):
            found.append(
                "no accuracy: a negative label marks padding, so write -1 and 1 as 0 and 1"
            )
        for place, rates in enumerate(rules):
            text = rates.text
            if self.unmet[place]:
                found.append(
                    f"on {self.unmet[place]} of {rates.examples} samples, the search found no "
                    f"point that meets the antecedent of `{text}`"
                )
            if self.is_vacuous(rates):
                found.append(f"vacuous: the antecedent never holds in `{text}`")
            elif rates.fired < _RARELY * rates.examples:
                found.append(
                    f"nearly vacuous: only {rates.fired} samples meet the antecedent of `{text}`"
                )
        if self.empty:
            found.append(
                f"vacuous on {self.empty} of {whole.examples} samples: the domain is empty"
            )
        if self.unknown:
            found.append(f"the loss is NaN on {self.unknown} samples, which count as violated")
        return found

    def to_dict(self) -> dict[str, Any]:
        whole, rules = self.violations
        return self._measures(whole) | {
            "accuracy": self.accuracy,
            "reason": self.reason,
            "collapsed": self.collapsed,
            "empty_domains": self.empty,
            "objections": self.objections,
            "warnings": self.warnings,
            "rules": [
                {"text": rates.text, **self._measures(rates), "antecedent_unmet": self.unmet[place]}
                for place, rates in enumerate(rules)
            ],
        }

    def __repr__(self) -> str:
        whole = self.violations.whole
        shares = ", ".join(
            f"{percent(x)} {name}" for name, x in self.verdicts(whole)._asdict().items()
        )
        accuracy = f"; accuracy {percent(self.accuracy)}" * (self.accuracy is not None)
        return f"<findings on {whole.examples} samples: {shares}{accuracy}>"

    def _measures(self, rates: Rates) -> dict[str, Any]:
        return {
            "samples": rates.examples,
            "fired": rates.fired,
            "violated": rates.violated,
            "satisfied": satisfied(rates),
            **self.verdicts(rates)._asdict(),
            "interval": list(interval(rates)),
            "global_violation": rates.global_violation,
            "conditional_violation": rates.conditional_violation,
            "vacuous": self.is_vacuous(rates),
        }


@dataclass(frozen=True, repr=False)
class Audit:
    """The report of an audit. Index it by the name of a constraint for its `Findings`.

    Printing it gives a table, and a notebook shows the HTML page.
    """

    constraints: dict[str, Findings]
    notes: Sequence[str] = ()  # how the data was read
    seconds: float = 0.0
    complete: bool = True  # false if it was interrupted
    provenance: Mapping[str, Any] | None = None  # the spec, the seed, the version and the hashes
    glossaries: Mapping[str, Glossary] | None = None  # by constraint

    def __getitem__(self, name: str) -> Findings:
        return self.constraints[name]

    def exhibits(self, name: str) -> list[Exhibit]:
        """Returns a constraint's worst counterexamples, as the page and the JSON show them."""
        glossary = self.glossaries[name] if self.glossaries else Glossary()
        return [Exhibit(example, glossary) for example in self[name].worst]

    def to_dict(self) -> dict[str, Any]:
        constraints = {
            name: own.to_dict() | {"worst": [x.to_dict() for x in self.exhibits(name)]}
            for name, own in self.constraints.items()
        }
        document = {
            "format": REPORT_FORMAT,
            "complete": self.complete,
            "seconds": self.seconds,
            "notes": list(self.notes),
            "constraints": constraints,
            **(self.provenance or {}),
        }
        return without_nan(document)

    def html(self) -> str:
        """Returns the report as one page that needs no other file."""
        from dl2c.auditing import page

        return page.document(self)

    def _repr_html_(self) -> str:
        from dl2c.auditing import page

        return page.fragment(self)

    def picture(self) -> bytes:
        """Returns the worst counterexamples as a PNG."""
        from dl2c.auditing.picture import draw

        return draw({name: self.exhibits(name) for name in self.constraints})

    def __repr__(self) -> str:
        head = f"{'samples':>8}{'satisfied':>11}{'95% interval':>17}{'proved':>8}"
        lines = [f"{head}{'global':>8}{'conditional':>13}{'accuracy':>10}"]
        for name, own in self.constraints.items():
            whole, rules = own.violations
            lines.append(_row(whole, own.proved, own.accuracy, name))
            lines += [
                _row(x, own.verdicts(x).proved, None, f"  {x.text[:60]}")
                for x in rules
                if len(rules) > 1
            ]
        lines += [f"{name}: {x}" for name, own in self.constraints.items() for x in own.warnings]
        lines += [
            f"{name}: {percent(own.undecided)} undecided: {own.reason}"
            for name, own in self.constraints.items()
            if own.reason
        ]
        return "\n".join(
            [
                *lines,
                *self.notes,
                *["it was stopped, so this may cover only part of the data"] * (not self.complete),
            ]
        )


def satisfied(rates: Rates) -> float:
    return (rates.examples - rates.violated) / rates.examples if rates.examples else math.nan


def interval(rates: Rates) -> tuple[float, float]:
    """Returns Wilson's 95% interval for the share satisfied, which stays useful near 0 and 1."""
    count, share = rates.examples, satisfied(rates)
    if not count:
        return 0.0, 1.0
    centre = share + _Z**2 / (2 * count)
    half = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    low, high = ((centre + side) / (1 + _Z**2 / count) for side in (-half, half))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def _row(rates: Rates, proved: float, accuracy: float | None, label: str) -> str:
    low, high = interval(rates)
    return (
        f"{rates.examples:>8}{percent(satisfied(rates)):>11}{f'{low:.1%} to {high:.1%}':>17}"
        f"{percent(proved):>8}"
        f"{percent(rates.global_violation):>8}{percent(rates.conditional_violation):>13}"
        f"{percent(accuracy):>10}  {label}"
    )
