"""What a constraint returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dl2c_runtime.env import Env
from dl2c_runtime.plan import Plan
from dl2c_runtime.summaries import is_readable, shapes, summary, tally
from dl2c_runtime.torch_internals import writes_to


class Verdicts(NamedTuple):
    """The verdicts of a constraint's comma-separated rules, with a column for each rule."""

    satisfied: Tensor
    fired: Tensor  # some antecedent holds; always true for a rule that has none


@dataclass(slots=True, repr=False)
class Result:
    """What a call of a constraint returns. Each tensor has one entry for each sample."""

    loss: Tensor
    satisfied: Tensor
    witness: dict[str, Tensor]  # the worst point found, for each searched variable
    _empty: Tensor | None = None
    _verdicts: "Callable[[], Verdicts] | Verdicts | None" = None
    points: "Result | None" = None  # for a searched rule with no input: the result at each point
    proved: Tensor | None = None  # where a bound proves the rule, if `certify` is above 0

    @classmethod
    def of_points(cls, points: "Result") -> "Result":
        """Returns the one sample of a rule with no input, whose witness is the worst point.

        Its loss is the mean over the points that break the rule, so it is no smaller where they are
        rare. If none does, it is the mean over all of them.
        """
        holds = points.satisfied.all(0, keepdim=True)
        counts = points.satisfied == holds
        severity = points.loss.detach().nan_to_num(0.0).masked_fill_(points.satisfied, -torch.inf)
        worst = severity.argmax(0, keepdim=True)

        def verdicts() -> Verdicts:
            satisfied, fired = points.rules
            return Verdicts(satisfied.all(0, keepdim=True), fired.any(0, keepdim=True))

        return cls(
            points.loss.where(counts, 0).sum(0, keepdim=True) / counts.sum(),
            holds,
            {name: x[worst] for name, x in points.witness.items()},
            points.empty[:1],  # they share one domain
            verdicts,
            points,
        )

    @property
    def empty(self) -> Tensor:
        """True for the samples where the domain of a searched variable holds no point."""
        return torch.zeros_like(self.satisfied) if self._empty is None else self._empty

    @property
    def rules(self) -> Verdicts:
        """Each rule's verdicts. They are computed on first use, from the loss's model outputs."""
        if self._verdicts is None:
            return Verdicts(self.satisfied[:, None], torch.ones_like(self.satisfied)[:, None])
        return self._verdicts if isinstance(self._verdicts, Verdicts) else self._verdicts()

    def __repr__(self) -> str:
        loss, parts = self.loss.detach(), [tally(self.satisfied, "satisfied")]
        parts += [] if self.proved is None else [tally(self.proved, "proved")]
        if is_readable(loss) and loss.numel():
            parts.append(f"mean loss {loss.float().mean():.4g}, largest {loss.max():.4g}")
            parts += [tally(self.empty, "with an empty domain")] * bool(self.empty.any())
        return summary(self, *parts, shapes("witness", self.witness))

    def __reduce__(self) -> tuple[Any, ...]:
        """Computes the verdicts before pickling, since the code that gives them does not pickle."""
        fields = self.loss, self.satisfied, self.witness, self._empty, self.rules, self.points
        return Result, (*fields, self.proved)


class LazyVerdicts:
    """Computes each rule's verdicts when they are first read, since training seldom reads them."""

    def __init__(self, plan: Plan, env: Env) -> None:
        self._plan, self._env, self._versions = plan, env, _versions(plan, env)

    def __call__(self) -> Verdicts:
        env = self._env
        if "#holds" not in env:
            if _versions(self._plan, env) != self._versions:
                raise RuntimeError(
                    "a tensor that the rule reads has been changed in place since the call; "
                    "read `rules`, or update the tally, before changing it"
                )
            with torch.no_grad():
                self._plan(env)
        # Rounding may part two computations of a tie. The loss's own verdict then counts.
        holds, whole = env["#holds"], env["#satisfied"][:, None]
        return Verdicts(whole if holds.shape[1] == 1 else holds | whole, env["#fires"])


def _versions(plan: Plan, env: Env) -> list[int]:
    stage = plan.stages[-1]
    values = [env.get(key) for key in (*stage.inputs, *(key for key, _ in stage.params))]
    return [writes_to(x) for x in values if isinstance(x, Tensor) and not x.is_inference()]
