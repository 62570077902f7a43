"""One call of a constraint with `certify` above 0."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dl2c.proving.bounding.rounding_errors import Unbounded
from dl2c.proving.certifying.freshness import Translations
from dl2c.proving.certifying.interval_pass import IntervalPass
from dl2c.proving.certifying.worst_case import WorstCase, refusal, sides_of
from dl2c.proving.tracing import CHECKED_POINTS, UNLIKE_ITS_TRACE, computed
from dl2c.sample_picking import env_of_samples
from dl2c_runtime import Constraint
from dl2c_runtime.env import BATCH, Env, rows
from dl2c_runtime.network.recording import Recording
from dl2c_runtime.regions.box import Box
from dl2c_runtime.result import LazyVerdicts, Result

_Translation = tuple[IntervalPass, torch.dtype | None]  # with the precision of the variables


class Certifier:
    """Computes a rule's loss from interval bounds on its worst case, with gradients."""

    def __init__(self, worst: WorstCase) -> None:
        self._worst, self._translations = worst, Translations[_Translation](worst.traced)

    def __call__(self, constraint: Constraint, env: Env) -> Result:
        """Returns the bound's result. Only the samples that it proves count as satisfied."""
        env, worst = env.updated({BATCH: env.batch}), self._worst
        try:
            (intervals, dtype), constants = self._translations.current(constraint, env, self._built)
        except Unbounded as obstacle:
            raise refusal(constraint.name, obstacle) from None
        env.dtype = dtype
        intervals(env, constants, self._boxes(env))
        worst.loss(env)
        loss, proved = env["#loss"], env["#satisfied"]
        constraint.signature.check_indices(env, loss)
        verdicts = LazyVerdicts(worst.verdicts, env) if worst.verdicts else None
        return Result(loss, proved, {}, constraint.empty_samples(env), verdicts, proved=proved)

    def _boxes(self, env: Env) -> dict[str, Box]:
        if self._worst.ends:
            self._worst.ends(env)
        keys = (x.node["key"] for x in self._worst.boxes)
        return {key: Box(rows(env[f"{key}.lower"]), rows(env[f"{key}.upper"])) for key in keys}

    def _built(self, env: Env, recording: Recording, constants: Sequence[Tensor]) -> _Translation:
        intervals = IntervalPass(self._worst, env, recording, constants)
        self._check(intervals, env, constants)
        return intervals, env.dtype

    def _check(self, intervals: IntervalPass, env: Env, constants: Sequence[Tensor]) -> None:
        """Raises `Unbounded` unless the bounds at a few points contain what the models give."""
        worst, generator = self._worst, torch.Generator().manual_seed(0)
        whole = env.updated({})
        whole.backend = "torch"
        boxes = intervals(whole, constants, self._boxes(whole))
        lanes = torch.arange(CHECKED_POINTS, device=env.device) % env.batch
        few = env_of_samples(env, [key for key in worst.traced.reads if key not in boxes], lanes)
        for key, box in boxes.items():
            if box.lower.isinf().any() or box.upper.isinf().any():
                raise Unbounded(f"the region of {key.rstrip('*')} has an open side")
            lower, upper = (end[lanes].nan_to_num(0.0) for end in box)
            shares = torch.rand(lower.shape, generator=generator, dtype=lower.dtype, device="cpu")
            points = torch.lerp(lower, upper, shares.to(env.device)).to(env[key].dtype)
            few[key], boxes[key] = points.view(len(lanes), *env[key].shape[1:]), Box(points, points)
        intervals(few, constants, boxes)
        values = iter(computed(worst.traced, few)[sum(len(x.parts) for x in worst.regions) :])
        for key, gap in worst.gaps.items():
            sides = [next(values).double() for _ in sides_of(gap)]
            if len(sides) == 2 and (sides[0] - sides[1] > few[key]).any():
                raise Unbounded(UNLIKE_ITS_TRACE)
