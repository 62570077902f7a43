"""A sample on which a rule is broken, and what shows it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dl2c.auditing.model_views import ModelView


@dataclass(frozen=True, repr=False)
class Counterexample:
    index: int  # of the sample
    loss: float
    inputs: dict[str, Any]
    witness: dict[str, Tensor]
    origin: str | None = None  # its file, or its row in a table
    views: Sequence[ModelView] = ()  # what the models saw and said, before and after

    @property
    def rank(self) -> tuple[float, int]:
        """A sort key that puts the worst first, with a loss of NaN as the worst of all."""
        return -math.inf if math.isnan(self.loss) else -self.loss, self.index

    def __repr__(self) -> str:
        origin = f" ({self.origin})" if self.origin else ""
        witness = f", with a witness for {', '.join(self.witness)}" * bool(self.witness)
        return f"<counterexample: sample {self.index}{origin}, loss {self.loss:.4g}{witness}>"
