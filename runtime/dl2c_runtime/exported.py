"""Pickles what a generated module exports. A pickle holds the spec, and no generated code."""

from collections.abc import Callable, Mapping
from typing import Any, Self

# Returns a picklable function that compiles the module's spec again, and gives its exports.
Origin = Callable[[], Callable[..., dict[str, Any]]]


class Exported:
    """The base of constraints, augmentations and queries. Unpickling compiles the spec again."""

    name: str
    origin: Origin

    def adapted(self, bindings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the bindings, with each scikit-learn estimator as a model on tensors."""
        adapted = dict(bindings)
        for name, value in bindings.items():
            if hasattr(value, "predict") and not callable(value):
                built = self.origin()(extension=("tables.estimators", self.name))
                adapted[name] = built[self.name](name, value)
        return adapted

    def __getstate__(self) -> Any:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.origin(), self.name), self.__getstate__()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # it holds no state but caches


def restore(build: Callable[[], dict[str, Any]], name: str) -> Any:
    """Rebuilds a pickled object. Stored pickles name this function, so it must never move."""
    return build()[name]
