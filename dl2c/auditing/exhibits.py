"""Puts a counterexample in a reviewer's terms: what changed, and what the model then said."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c import images
from dl2c.auditing.as_written import spec_of
from dl2c.auditing.columns import LABELS
from dl2c.auditing.counterexample import Counterexample
from dl2c.auditing.model_views import ModelView
from dl2c.tables.name_matching import class_lists
from dl2c_runtime import Constraint, Record

_MOST_ELEMENTS, _MOST_CHANGES, _MOST_CHARACTERS, _MOST_IMAGES = 8, 12, 400, 8


class Change(NamedTuple):
    name: str
    before: str
    after: str


class ShownImage(NamedTuple):
    caption: str
    pixels: Tensor  # from 0 to 1


@dataclass(frozen=True)
class Glossary:
    """What a constraint's spec says about the tensors of its counterexamples."""

    records: Mapping[str, Record] = field(default_factory=dict)
    class_lists: Sequence[Sequence[str]] = ()
    anchors: Mapping[str, str] = field(default_factory=dict)  # the input that each variable is near
    arguments: Collection[str] = ()  # the variables that go to a model as they are

    @classmethod
    def of(cls, constraint: Constraint, models: Iterable[Any]) -> "Glossary":
        records, inputs = constraint.records, constraint.signature.inputs
        alike = {
            own.name: next((x for x in inputs if own.record and records.get(x) == own.record), None)
            for own in constraint.variables
        }
        anchors = {
            x.name: near for x in constraint.variables if (near := x.anchor or alike[x.name])
        }
        arguments = {own.name for own in constraint.variables if own.passed_to or own.record}
        return cls(records, class_lists(spec_of(constraint), models), anchors, arguments)


@dataclass(frozen=True)
class Exhibit:
    """One counterexample, as the page, the picture and the JSON report show it."""

    example: Counterexample
    glossary: Glossary

    @property
    def has_moved(self) -> bool:
        """Whether its models ran on anything but the sample itself."""
        return len({view.is_moved for view in self.example.views}) > 1

    @property
    def title(self) -> str:
        origin = self.example.origin
        return f"sample {self.example.index}" if origin is None else origin

    @property
    def values(self) -> dict[str, str]:
        """The sample's inputs, field by field, except its images."""
        return dict(self._described(self.example.inputs))

    @property
    def searched(self) -> dict[str, str]:
        """The searched variables that are not a changed copy of an input, such as an angle."""
        free = {k: x for k, x in self.example.witness.items() if self._original(k) is None}
        return dict(self._described(free))

    @property
    def changes(self) -> list[Change]:
        """The fields or elements in which a searched variable differs from its input."""
        found: list[Change] = []
        for name, after in self.example.witness.items():
            before = self._original(name)
            if before is None or self._as_image(name, after) is not None:
                continue
            if record := self.glossary.records.get(name):
                old, new = record.read(before.to(after)), record.read(after)
                found += [_change(f"{name}.{x}", old[x], new[x]) for x in old if old[x] != new[x]]
                continue
            gaps = (after.double() - before.double()).abs().flatten()
            places = gaps.argsort(descending=True, stable=True)[: int((gaps != 0).sum())]
            for place in places[:_MOST_CHANGES].sort().values:
                index = [int(x) for x in torch.unravel_index(place, after.shape)]
                old_value, new_value = (x.flatten()[place].item() for x in (before, after))
                found.append(_change(f"{name}{index or ''}", old_value, new_value))
            if len(places) > _MOST_CHANGES:
                found.append(Change(f"{len(places) - _MOST_CHANGES} more of {name}", "…", "…"))
        return found

    @property
    def outputs(self) -> list[tuple[ModelView, str]]:
        """Each call of a model, with its answer in words."""
        return [(view, self._answer(view)) for view in self.example.views]

    @property
    def images(self) -> list[ShownImage]:
        """The images as the models saw them, or else the inputs and the searched variables."""
        views, widths = (
            self.example.views,
            {record.width for record in self.glossary.records.values()},
        )
        found = [
            (
                f"what {view.model} saw"
                + f" {'after' if view.is_moved else 'before'}" * self.has_moved,
                image,
            )
            for view in views
            for x in view.arguments
            if x.numel() not in widths and (image := self._as_image("", x)) is not None
        ]
        if not found:
            named = (self.example.inputs | self.example.witness).items()
            found = [(k, image) for k, x in named if (image := self._as_image(k, x)) is not None]
        found = found[:_MOST_IMAGES]
        shown = [ShownImage(name, _visible(x, [own for _, own in found])) for name, x in found]
        if len(found) == 2 and found[0][1].shape == found[1][1].shape:
            change = found[1][1] - found[0][1]
            if largest := float(change.abs().max()):
                caption = f"change, up to {largest:.3g}"
                shown.append(ShownImage(caption, (change / largest + 1) / 2))
        return shown

    def to_dict(self) -> dict[str, Any]:
        outputs = [
            {"call": view.call, "when": "after" if view.is_moved else "before", "output": text}
            for view, text in self.outputs
        ]
        return {
            "index": self.example.index,
            "loss": self.example.loss,
            "origin": self.example.origin,
            "changes": [change._asdict() for change in self.changes],
            "searched": self.searched,
            "outputs": outputs,
        }

    def _original(self, name: str) -> Tensor | None:
        """Returns the input of which a searched variable is a changed copy, or None."""
        point = self.example.witness[name]
        near = self.example.inputs.get(self.glossary.anchors.get(name, ""))
        if not isinstance(near, Tensor) or near.shape != point.shape:
            return None
        # In `x + d in [0, 1]`, the anchor of `d` is `x` too, but its points lie around 0.
        is_nearer = (point.double() - near.double()).abs().sum() < point.double().abs().sum()
        return near if is_nearer or name in self.glossary.arguments else None

    def _as_image(self, name: str, value: Any) -> Tensor | None:
        if (
            not isinstance(value, Tensor)
            or name in self.glossary.records
            or not value.is_floating_point()
        ):
            return None
        side = math.isqrt(value.numel())
        is_flat_square = value.ndim == 1 and side >= 8 and side**2 == len(value)
        pixels = (value.view(side, side) if is_flat_square else value).float().nan_to_num(0, 0, 0)
        return pixels if images.is_image(pixels) else None

    def _described(self, values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in values.items():
            if record := self.glossary.records.get(name):
                yield from ((f"{name}.{k}", _text(x)) for k, x in record.read(value).items())
            elif name in LABELS and isinstance(value, Tensor) and _is_index(value):
                yield name, self._class(int(value))
            elif self._as_image(name, value) is None:
                yield name, _text(value)

    def _class(self, index: int, count: int | None = None) -> str:
        """Returns the name of a class, if the lists of names agree on it."""
        fitting = (
            x for x in self.glossary.class_lists if count in (None, len(x)) and 0 <= index < len(x)
        )
        lists = list(fitting)
        rivals = [x for x in lists[1:] if count is None and len(x) != len(lists[0])]
        return lists[0][index] if lists and not rivals else f"class {index}"

    def _answer(self, view: ModelView) -> str:
        scores, kind = view.output.double(), view.kind
        if kind == "real" or not scores.numel() or scores.isnan().any():
            return _text(view.output)
        is_one = scores.numel() == 1
        if kind == "multilabel" or (kind == "logits" and is_one):
            shares = scores.sigmoid()
        else:
            shares = {"logits": scores.softmax(-1), "logprob": scores.exp()}.get(kind, scores)
        if is_one:
            share = shares.item()
            return f"probability {share:.6g}, so {self._class(int(share > 0.5), 2)}"
        if shares.ndim > 1:
            is_each = kind == "multilabel"
            return _text(shares) if is_each else f"the classes {_text(shares.argmax(-1))}"
        best = shares.argsort(descending=True, stable=True)[:3].tolist()
        return ", ".join(f"{self._class(i, len(shares))} ({float(shares[i]):.4g})" for i in best)


def _is_index(value: Tensor) -> bool:
    return not value.ndim and value.dtype is torch.int64


def _visible(image: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Scales an image to [0, 1] as all others of its shape, so that brightness can be compared."""
    alike = torch.stack([x for x in others if x.shape == image.shape])
    low, high = float(alike.min()), float(alike.max())
    for least, white_level in ((0, 1), (32, 255)):
        if low >= -0.1 * white_level and least <= high <= 1.3 * white_level:
            return (image / white_level).clamp(0, 1)
    return (image - low) / (high - low or 1)


def _change(name: str, before: Any, after: Any) -> Change:
    """Describes a change, with as many digits as it takes to tell the two values apart."""
    digits = next((n for n in range(6, 17) if _text(before, n) != _text(after, n)), 17)
    return Change(name, _text(before, digits), _text(after, digits))


def _text(value: Any, digits: int = 6) -> str:
    if isinstance(value, Tensor) and value.ndim:
        shown = ", ".join(map(_text, value.flatten()[:_MOST_ELEMENTS].tolist()))
        return (
            f"[{shown}, …] of shape {list(value.shape)}"
            if value.numel() > _MOST_ELEMENTS
            else f"[{shown}]"
        )
    value = value.item() if isinstance(value, Tensor) else value
    text = f"{value:.{digits}g}" if isinstance(value, float) else str(value)
    return text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS)
