"""Runs a scikit-learn estimator or pipeline as the model that a spec declares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dl2c.diagnostics import Source
from dl2c.frontend import Reader, parse, vnnlib
from dl2c.frontend.declarations import Declarations
from dl2c.ir.record_types import RecordType
from dl2c.ir.rule import Declaration
from dl2c.tables.name_matching import NameMatcher, as_text, class_lists, is_numeral, listed
from dl2c.tables.record_columns import FieldColumns
from dl2c_runtime import Field, Record
from dl2c_runtime.extras import require

_LEAST_PROBABILITY = np.finfo(np.float32).tiny  # so that a logarithm stays finite
_DEPTH = 12  # how deep to look into a pipeline for its encoders


@dataclass(frozen=True)
class _Declared:
    """What a spec says that an estimator needs to know."""

    bindings: Mapping[str, Declaration]
    records: Sequence[Record]
    class_lists: Sequence[Sequence[str]]


def build(source: Source, name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """Returns a function from a model's name and an estimator to a model on tensors."""
    return partial(EstimatorModel, _declared(source, options["edition"]))


@lru_cache(maxsize=16)
def _declared(source: Source, edition: int) -> _Declared:
    if vnnlib.is_vnnlib(source):
        return _Declared({}, [], [])
    declarations = Declarations(parse(source), [], Reader(source, edition, []))
    types = [x for x in declarations.resolve_all() if isinstance(x, RecordType)]
    records = [Record(x.name, [Field(**vars(field)) for field in x.fields]) for x in types]
    return _Declared(declarations.bindings, records, class_lists(source.text))


class EstimatorModel:
    """Calls an estimator on a tensor, and returns the kind of output that the spec declares."""

    def __init__(self, declared: _Declared, name: str, estimator: Any) -> None:
        self.estimator, self._name, self._records = estimator, name, declared.records
        declaration = declared.bindings.get(name)
        self._kind = declaration.kind if declaration else "real"
        self._is_one_number = declaration is not None and declaration.type.shape in ((), (1,))
        self._frames: dict[int, _Frames] = {}  # by the width of the rows
        classes = getattr(estimator, "classes_", None)
        self._is_classifier, self._order = classes is not None, None
        if isinstance(classes, np.ndarray) and self._kind != "multilabel":
            names = [as_text(x) for x in classes]
            self._order = _order(names, declared.class_lists)
            self.classes_ = [names[place] for place in self._order]  # as the outputs list them

    def __call__(self, rows: Tensor) -> Tensor:
        values = rows.detach().cpu().double().numpy()
        if not hasattr(self.estimator, "feature_names_in_"):
            outputs = self._outputs(values)
        else:
            values = values.reshape(len(values), -1)
            if (width := values.shape[1]) not in self._frames:
                self._frames[width] = _Frames(self._name, self.estimator, self._records, width)
            outputs = self._frames[width].passed(values, self._outputs)
        dtype = rows.dtype if rows.is_floating_point() else torch.float32
        return torch.tensor(np.asarray(outputs, np.float64), dtype=dtype, device=rows.device)

    def _outputs(self, rows: Any) -> np.ndarray:
        if not self._is_classifier:
            return self.estimator.predict(rows)
        if self._kind == "real" and self._is_one_number:
            raise TypeError(
                f"model {self._name} is a classifier, so `real` could be its class, a score or a "
                "probability; declare it as `prob` or `logits`"
            )
        if hasattr(self.estimator, "predict_proba"):
            return self._from_probabilities(self.estimator.predict_proba(rows))
        if self._kind in ("prob", "logprob") or not hasattr(self.estimator, "decision_function"):
            raise TypeError(
                f"model {self._name} has no predict_proba; with a decision_function, "
                "declare it as `logits` and use only its class or its scores"
            )
        scores = np.asarray(self.estimator.decision_function(rows))
        scores = np.stack([0 * scores, scores], 1) if scores.ndim == 1 else scores
        return self._as_logits(self._ordered(scores))

    def _from_probabilities(self, found: Any) -> np.ndarray:
        shares = found
        if isinstance(found, list):  # of each label's classes, as a forest with several gives it
            pairs = zip(found, self.estimator.classes_, strict=True)
            # A label that was never on in training has only one class, and that one means "off".
            shares = np.stack([x[:, -1] * (len(seen) > 1 or seen[0] == 1) for x, seen in pairs], 1)
        shares = self._ordered(np.asarray(shares, np.float64))
        logs = np.log(shares.clip(_LEAST_PROBABILITY))
        if self._kind == "multilabel":
            return logs - np.log((1 - shares).clip(_LEAST_PROBABILITY))
        if self._kind == "logits":
            return self._as_logits(logs)
        chosen = logs if self._kind == "logprob" else shares
        return chosen[:, 1:] if self._is_one_number else chosen

    def _as_logits(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 1:] - scores[:, :1] if self._is_one_number else scores

    def _ordered(self, scores: np.ndarray) -> np.ndarray:
        return scores if self._order is None else scores[:, self._order]


def _order(classes: Sequence[str], class_lists: Sequence[Sequence[str]]) -> list[int]:
    """Returns the estimator's class for each output of the model.

    scikit-learn sorts its classes. Where the spec lists the same names, the spec's order counts.
    """
    lookup = NameMatcher(classes)
    for names in class_lists:
        places = [place for name in names for place in lookup.places(name)]
        if sorted(places) == list(range(len(classes))) and len(names) == len(classes):
            return places
        if places and not all(is_numeral(name) for name in classes):
            if all(lookup.places(name) == [i] for i, name in enumerate(names)):
                continue  # they are its first classes
            if len(names) == len(classes) or len(places) in (len(names), len(classes)):
                raise ValueError(
                    f"the spec has the labels {listed(names)}, but the estimator has the classes "
                    f"{listed(classes)}; list the same ones"
                )
    return list(range(len(classes)))


class _Frames:
    """Makes DataFrames like the one that an estimator was fitted on."""

    def __init__(self, model: str, estimator: Any, records: Sequence[Record], width: int) -> None:
        self._model, self._names = model, list(estimator.feature_names_in_)
        columns = NameMatcher(map(str, self._names))
        self._fields: list[FieldColumns] = []
        fitting = [record for record in records if record.width == width]
        for record in fitting:
            found = [x for own in record.fields if (x := FieldColumns.find(own, own.name, columns))]
            self._fields = max(self._fields, found, key=len)
        if not self._fields and (fitting or width != len(self._names)):
            raise ValueError(
                f"model {model} was fitted on the columns {listed(self._names)}, but it gets rows "
                f"of {width} numbers without these names; declare a `record` with such fields"
            )
        vocabularies = list(_vocabularies(estimator, _DEPTH))
        self._spellings = {x.field.name: _spellings(x.field, vocabularies) for x in self._fields}
        self._takes_categoricals = False

    def passed(self, rows: np.ndarray, predict: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Returns `predict` of the rows as a DataFrame. If that fails, it tries categoricals."""
        try:
            return predict(self._frame(rows))
        except (ValueError, KeyError) as error:
            given = {place for own in self._fields for place in own.places}
            if absent := [x for i, x in enumerate(self._names) if self._fields and i not in given]:
                raise ValueError(
                    f"model {self._model} was fitted on columns that are no field of the record: "
                    f"{listed(absent)}"
                ) from error
            if self._takes_categoricals or not any(x.field.categories for x in self._fields):
                raise
        # It may want the categorical dtype of pandas, as LightGBM and XGBoost do.
        self._takes_categoricals = True
        return predict(self._frame(rows))

    def _frame(self, rows: np.ndarray) -> Any:
        pandas = require("pandas", "tables")
        if not self._fields:
            return pandas.DataFrame(rows, columns=self._names)
        columns: dict[int, Any] = {}
        for own in self._fields:
            field = own.field
            elements = rows[:, field.start : field.start + field.width]
            if not field.categories:
                is_whole = field.kind != "real" and not (elements % 1).any()
                columns[own.places[0]] = elements[:, 0].astype(np.int64 if is_whole else np.float64)
                continue
            indices = elements.argmax(1) if field.kind == "onehot" else elements[:, 0].round()
            indices = indices.astype(np.int64).clip(0, len(field.categories) - 1)
            if own.place is None:
                columns |= {place: 1 * (indices == index) for index, place in own.flags.items()}
            elif spellings := self._spellings[field.name]:
                names = pandas.Categorical.from_codes(indices, spellings)
                columns[own.place] = names if self._takes_categoricals else names.astype(object)
            elif self._takes_categoricals and not any(self._spellings.values()):
                columns[own.place] = pandas.Categorical.from_codes(indices, list(field.categories))
            else:
                columns[own.place] = indices
        return pandas.DataFrame({self._names[place]: columns[place] for place in sorted(columns)})


def _vocabularies(part: Any, depth: int) -> Iterator[np.ndarray]:
    """Yields the categories of each column that an encoder inside the estimator has seen."""
    if isinstance(part, list | tuple):
        inner = list(part)
    elif hasattr(part, "get_params") and not isinstance(part, type):
        yield from getattr(part, "categories_", ())
        # LightGBM takes a category that it has not seen for a missing value.
        yield from getattr(getattr(part, "booster_", None), "pandas_categorical", None) or ()
        inner = list(vars(part).values())
    else:
        return
    for item in inner if depth else ():
        yield from _vocabularies(item, depth - 1)


def _spellings(field: Field, vocabularies: Sequence[np.ndarray]) -> list[Any]:
    """Returns the field's categories as the estimator saw them, or nothing if it saw indices."""
    best: list[Any] = []
    most = 0, 0
    for vocabulary in vocabularies:
        lookup = NameMatcher(map(as_text, vocabulary))
        places = [lookup.place(name) for name in field.categories]
        merit = sum(place is not None for place in places), -len(vocabulary)
        if merit[0] and merit > most:
            pairs = zip(field.categories, places, strict=True)
            best, most = [x if place is None else vocabulary[place] for x, place in pairs], merit
    return best
