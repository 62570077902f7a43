"""The record of one search, and how it becomes a problem for the strategies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dl2c_runtime.env import BATCH, CPU, Env
from dl2c_runtime.models.calls import Call
from dl2c_runtime.models.placement import placement
from dl2c_runtime.models.pullbacks import TapedCall
from dl2c_runtime.network.runners import Networks, Traces
from dl2c_runtime.plan import Plan
from dl2c_runtime.searching.history import History
from dl2c_runtime.searching.problem import Problem, SearchState
from dl2c_runtime.searching.space import Space
from dl2c_runtime.searching.variable import Variable
from dl2c_runtime.signature import Signature

if TYPE_CHECKING:
    from dl2c_runtime.replaying.replays import Replays

# The keys by which a strategy tunes a margin. See the compiler's `logics/margin.py`.
SOFTNESS, SLACK = "#softness", "#slack"


@dataclass
class Search:
    """Variables that are searched together, for a point with a positive margin."""

    variables: Sequence[Variable]
    setup: Plan  # computes all that no variable can change
    margin: Plan
    reads: Sequence[str]  # the values that each evaluation needs
    shared: Sequence[str] = ()  # those of them with no batch axis
    condition: Plan | None = None  # the margin of what stays in the antecedent
    ranked: Sequence[str] = ()  # the outputs whose elements are only compared with each other
    open: str | None = None  # the key of a flag that is false where no point can break the rule
    is_divisible: bool = True  # false if it reads an opaque input, which cannot be split by sample
    _traces: Traces = field(default_factory=Traces, repr=False)
    history: History = field(default_factory=History, repr=False)
    # For a rule with no input whose box never changes: the last call's form, and what draws points.
    constant_box: tuple[object, Any] | None = field(default=None, repr=False)

    @cached_property
    def checked_keys(self) -> set[str]:
        """The keys of the variables whose points must also pass a check in the formula.

        In a narrow type every point might fail that check, so `widening.py` widens them.
        """
        steps = self.condition.steps if self.condition else ()
        has_condition = bool(steps) and not any(isinstance(step, Call) for step in steps)
        return {
            variable.key
            for variable in self.variables
            if has_condition or [own.kind for own in variable.within] not in ([], ["ball"])
        }

    def problem(
        self,
        given: Env,
        models: Mapping[str, Any],
        dtypes: Sequence[torch.dtype],
        generator: torch.Generator | None,
        folds: bool,
    ) -> tuple[Problem, Tensor | None]:
        """Returns the problem, with a lane for each sample, and which samples can break the rule.

        The second result is None if any sample might. `folds` is false for a query, whose
        evaluations are replayed one at a time on a GPU.
        """
        full = given.holding({key: detached(value) for key, value in given.items()} | dict(models))
        full.dtype = dtypes[0]
        self.setup(full)
        sizes = {key: value for key, value in full.items() if type(value) is int}
        env = full.holding(sizes | {key: full[key] for key in self.reads} | dict(models))
        lanes = env[BATCH] = full.batch
        wide = torch.promote_types(dtypes[0], torch.float32)
        env[SOFTNESS] = env[SLACK] = torch.zeros(lanes, dtype=wide, device=env.device)
        networks = Networks(self._traces, folds and env.device == CPU, self.ranked)
        replays = self._replays(env, is_query=not folds) if has_graphs(env.device) else None
        self.history.calls += 1
        plans = self.margin, self.condition
        state = SearchState(
            *plans, networks, generator, lanes, self.is_divisible, self.history, replays
        )
        space = Space.of(self.variables, dtypes, env, self.shared, full)
        return Problem(space, state), full[self.open] if self.open else None

    def _replays(self, env: Env, is_query: bool) -> "Replays | None":
        from dl2c_runtime.replaying.replays import Replays

        # A graph holds a model's recording, and `grad` needs the model itself.
        steps = *self.margin.steps, *(self.condition.steps if self.condition else ())
        if any(isinstance(step, TapedCall) for step in steps):
            return None
        # A query's stages are torch code under every backend but `compile`.
        is_wanted = env.backend in (("torch",) if is_query else ("auto", "triton"))
        return Replays(self.history, env.backend, is_query) if is_wanted else None

    def precisions(self, env: Env, signature: Signature) -> list[torch.dtype]:
        """Returns the type in which each variable is held."""
        pairs = zip(self.variables, self.model_precisions(env, signature), strict=True)
        return [env.widest if x.key in env.model_dtypes else dtype for x, dtype in pairs]

    def model_precisions(self, env: Env, signature: Signature) -> list[torch.dtype]:
        """Returns the type in which the models take each variable.

        Where they do not say, it is that of an input of the same shape, of the models' weights, or
        of any real input, in that order.
        """
        inputs = ((name, env[name]) for name in signature.inputs)
        reals = [
            (env.model_dtypes.get(name, x.dtype), list(x.shape[1:]))
            for name, x in inputs
            if isinstance(x, Tensor) and x.is_floating_point()
        ]

        def precision(variable: Variable) -> torch.dtype:
            alike = [dtype for dtype, shape in reals if shape == variable.sample_shape(env)]
            dtype = alike[0] if alike else placement(env[x] for x in signature.models)[1]
            return dtype or (reals[0][0] if reals else torch.float32)

        return [variable.precision(precision(variable), env) for variable in self.variables]


def has_graphs(device: torch.device) -> bool:
    """Whether the device can replay CUDA graphs."""
    return device != CPU and device.type == "cuda"


def search_device(env: Env, signature: Signature) -> torch.device:
    """Returns the device to search on when no typed input decides it."""
    given = next((x.device for x in env.opaque if isinstance(x, Tensor)), None)
    return given or placement(env[name] for name in signature.models)[0] or CPU


def detached(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.clone() if value.is_inference() else value.detach()
