"""What an audit asks of its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from dl2c.auditing.as_written import spec_of
from dl2c.auditing.image_fields import ImageReader
from dl2c.tables.name_matching import class_lists
from dl2c_runtime import Call, Constraint, Input, Model, Output

Key = str | int


@dataclass
class Request:
    """The spec's inputs and the user's choices, as the readers of data need them."""

    constraints: Sequence[Constraint]
    inputs: Mapping[str, Input]  # only those that some rule reads
    models: Sequence[Any]
    batch_size: int | None
    fields: Mapping[str, Any]
    labels: Key | Literal[False] | None
    resize: str
    decimal: str | None
    notes: dict[str, None]  # on how the data was read, each once and in order

    @cached_property
    def images(self) -> ImageReader:
        return ImageReader(self.inputs.values(), self.resize, self.notes)

    @cached_property
    def class_lists(self) -> list[list[str]]:
        """Lists of class names in the order of their indices, with the spec's own first."""
        specs = dict.fromkeys(spec_of(own) for own in self.constraints)
        return [names for spec in specs for names in class_lists(spec, self.models)]

    @property
    def has_classifier(self) -> bool:
        """Whether some model's output could be scores for classes."""
        declared = (x for own in self.constraints for x in own.signature.bindings)
        kinds = {x.kind for x in declared if isinstance(x, Model)}
        return bool(kinds - {"real"}) or any([*x.shape] not in ([], [1]) for x in self._outputs)

    @property
    def class_counts(self) -> set[int]:
        """The numbers of classes that the models' declared outputs could stand for."""
        sizes = ((1, *output.shape)[-1] for output in self._outputs)
        return {max(2, size) for size in sizes if isinstance(size, int)}

    @property
    def _outputs(self) -> list[Output]:
        calls = (x for own in self.constraints for x in own.plan.steps if isinstance(x, Call))
        return [output for call in calls for output in call.outputs if output.layer is None]
