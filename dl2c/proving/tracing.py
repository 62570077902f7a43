"""Records a plan on one sample, and translates the recording into bounded tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dl2c.proving.bounding.exact_values import Exact, Level
from dl2c.proving.bounding.rounding_errors import Unbounded
from dl2c.proving.bounding.translation import Operand, translated
from dl2c.proving.claims import Results
from dl2c_runtime.env import BATCH, Env
from dl2c_runtime.models.calls import Call
from dl2c_runtime.network.recording import Recording, Untraceable, record

# A trace is checked against the models at this many points, and fails with this message.
CHECKED_POINTS = 8
UNLIKE_ITS_TRACE = (
    "a model gives other values than its trace on one sample, so it depends "
    "on the rest of its batch, on chance or on code outside torch"
)


def computed(results: Results, env: Env) -> list[Tensor]:
    """Runs the plan as plain torch code on the models themselves."""
    env.backend, env.runner = "torch", Call.forward
    results.plan(env)
    return [env[key] for key in results.keys]


def recorded(results: Results, env: Env) -> tuple[Recording, list[Tensor]]:
    """Records the env's first sample, and adds to the env the sizes that only a model gives."""
    for key in results.reads:
        if not isinstance(env[key], Tensor):
            raise Unbounded(f"input {key} is not a tensor")

    def forward(arguments: Sequence[Tensor]) -> list[Tensor]:
        own = env.updated(dict(zip(results.reads, arguments, strict=True)) | {BATCH: 1})
        found = computed(results, own)
        env.update({key: x for key, x in own.items() if type(x) is int and key != BATCH})
        return found

    try:
        return record(forward, [env[key][:1].detach().clone() for key in results.reads])
    except Untraceable as obstacle:
        raise Unbounded(f"a model cannot be traced, since {obstacle}") from None


class Tracer:
    """Translates several plans of one claim, so that they share their arguments.

    `supplied` collects the tensors that the plans read, and `coarsest` is the coarsest float type
    in which any of them rounds.
    """

    def __init__(self, env: Env) -> None:
        self.env, self.coarsest = env, torch.float64
        self.arguments: dict[str, Operand] = {}
        self.supplied: dict[Exact, Tensor] = {}

    def results(self, results: Results) -> list[Operand]:
        """Records the plan, and returns its results as operands that can be bounded."""
        return self.translated(results, *recorded(results, self.env))

    def translated(
        self, results: Results, recording: Recording, constants: Sequence[Tensor]
    ) -> list[Operand]:
        for key in results.reads:
            if key not in self.arguments:
                self.arguments[key] = self.of_samples(self.env[key])
        own = [Exact(tuple(x.shape), x.dtype, Level.CONSTANT) for x in constants]
        self.supplied |= zip(own, constants, strict=True)
        arguments = [self.arguments[key] for key in results.reads]
        try:
            found, coarsest = translated(recording, arguments, own, self.env.device)
        except Untraceable as obstacle:
            raise Unbounded(f"a model cannot be traced, since {obstacle}") from None
        self.coarsest = torch.float32 if coarsest is torch.float32 else self.coarsest
        return found

    def of_samples(self, values: Tensor) -> Exact:
        """Returns an exact operand of one sample, which stands for each row of `values`."""
        exact = Exact((1, *values.shape[1:]), values.dtype, Level.SAMPLE)
        self.supplied[exact] = values[:, None]
        return exact
