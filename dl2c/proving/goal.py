"""A claim about one batch of samples, in the form that bounds work on."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.nominal_work import Work
from dl2c.proving.bounding.aten_table import in_common_dtype
from dl2c.proving.bounding.exact_values import Level
from dl2c.proving.bounding.relaxation import Computation, Relaxation
from dl2c.proving.bounding.rounding_errors import Arithmetic, Unbounded, halves, shortening
from dl2c.proving.bounding.tensors import Bounded, bounded, concatenated, difference
from dl2c.proving.bounding.translation import Operand
from dl2c.proving.claims import Claim
from dl2c.proving.gates import Gap, Gates
from dl2c.proving.narrowing import bound_in_turn, untuned_bound
from dl2c.proving.outer_bounds import DomainBuilder
from dl2c.proving.tracing import CHECKED_POINTS, UNLIKE_ITS_TRACE, Tracer, computed
from dl2c.sample_picking import env_of_samples
from dl2c_runtime.env import Env
from dl2c_runtime.regions.box import Box

# A computation that costs less than this is no faster in float32. One with a larger tensor would
# lose too much to the prover's own rounding there.
_LEAST_COST_IN_FLOAT32, _MOST_ELEMENTS_IN_FLOAT32 = 20_000, 2**15


class Goal:
    """A claim with its domain and, once it is traced, with its `gaps` and `gates`.

    The claim holds at a point where the gates give at most 0 for the gaps. `moves` flags the gaps
    that a searched variable changes.
    """

    def __init__(self, claim: Claim, env: Env, likes: Mapping[str, Tensor]) -> None:
        """Works out the domain, which needs no bounds on the models.

        `likes` has any point of each variable, to give its shape and precision.
        """
        self.claim, self.env = claim, env.updated(likes)
        keys = [variable.node["key"] for variable in claim.variables]
        self._tracer = Tracer(self.env)
        builder = DomainBuilder(self._tracer, {key: likes[key] for key in keys})
        guards = _guards(claim.formula)
        for outer in claim.regions:
            builder.add(outer, outer.variable.inhabited_key in guards or not outer.parts)
        self.env.dtype = likes[keys[0]].dtype
        self.domain, self._source = builder.domain(), builder.source

    def trace(self) -> None:
        """Records the models and builds the gaps. Raises `Unbounded` if they cannot be bounded."""
        tracer, claim, env = self._tracer, self.claim, self.env
        if torch.is_autocast_enabled(env.device.type):
            raise Unbounded("the models run under autocast, which rounds too coarsely")
        results = tracer.results(claim.sides)
        self._sides, found = [bounded(x) for x in results], iter(results)
        followers = (x.key for x in self.domain.members if x.follows)
        self._followers = {key: bounded(tracer.arguments[key]) for key in followers}
        sides = {x: [next(found) for _ in range(1 + (x.op is ops.compare))] for x in claim.atoms}
        self.gates = Gates(claim.formula, lambda shape: sized(shape, env), env.device)
        pairs = [ends_of(gap, sides[gap.atom]) for gap in self.gates.gaps]
        none = bounded([], torch.float32)
        left, right = (concatenated([x[side] for x in pairs] or [none]) for side in (0, 1))
        self.gaps = difference(left, right).quantity
        self.computation = Computation(
            [self.gaps, *(x.quantity for x in self._followers.values())], self._source
        )
        self.arithmetic = self._arithmetic()

        def for_each_gap(flags: list[bool]) -> Tensor:
            counts = torch.tensor([a.size for a, _ in pairs], dtype=torch.int64, device="cpu")
            return (
                torch.tensor(flags, dtype=torch.bool, device="cpu")
                .repeat_interleave(counts)
                .to(env.device)
            )

        self.moves = for_each_gap([max(a.level, b.level) is Level.SEARCHED for a, b in pairs])
        is_strict = for_each_gap([gap.is_strict for gap in self.gates.gaps])
        self._strictness = is_strict.to(self.arithmetic.dtype) * self.arithmetic.floor

    def tested(self, upper: Tensor, places: Tensor | None = None) -> Tensor:
        """Turns upper bounds on the gaps, or on those at `places`, into values for the gates.

        A strict gap is raised a little, so that 0 fails. NaN becomes infinity, which proves
        nothing.
        """
        strictness = self._strictness if places is None else self._strictness[places]
        return (upper + strictness).nan_to_num(torch.inf, torch.inf, -torch.inf)

    def samples(self, dtype: torch.dtype) -> Work[Relaxation]:
        """Returns bounds in that precision on every quantity that no searched variable changes."""
        exacts = self.computation.recipes(self._tracer.supplied, self.env.device)
        arithmetic = replace(self.arithmetic, dtype=dtype)
        samples = Relaxation(self.computation, arithmetic, exacts).with_intervals().child()
        yield from bound_in_turn(samples, {}, untuned_bound)
        return samples

    def check(self, samples: Relaxation) -> None:
        """Raises `Unbounded` unless the bounds at a few points contain what the models give there.

        The trace saw only one sample, so the models run on all the points as one batch.
        """
        env, generator = self.env, torch.Generator().manual_seed(0)
        lanes = torch.arange(CHECKED_POINTS, device=env.device) % samples.lanes
        lower, upper = (end[lanes].nan_to_num(0.0, 0.0, 0.0) for end in self.domain.box)
        shares = torch.rand(lower.shape, generator=generator, dtype=lower.dtype, device="cpu").to(
            env.device
        )
        points = torch.lerp(lower, upper, shares)
        for member in self.domain.members:
            points[:, member.places] = points[:, member.places].to(member.dtype)
        at = samples.child(lanes)
        at.bounds[self._source] = Box(*[points.to(self.arithmetic.dtype)] * 2)
        at.with_intervals()
        own = env_of_samples(env, self.claim.sides.reads, lanes)
        own.update(self.domain.points(points))
        for key, variable in self._followers.items():
            middle = halves(at[variable.quantity])[0].to(variable.dtype)
            own[key] = middle.expand(len(lanes), -1).reshape(-1, *variable.shape[1:])
        for side, value in zip(self._sides, computed(self.claim.sides, own), strict=True):
            if side.level is not Level.CONSTANT and side.base in self.computation.readers:
                lower, upper = (end[:, side.all_places.flatten()] for end in at[side.base])
                value = value.reshape(len(lanes), -1).to(lower.dtype)
                if ((value < lower) | (value > upper)).any():
                    raise Unbounded(UNLIKE_ITS_TRACE)

    def holds_at(self, samples: Tensor, points: Tensor) -> Tensor:
        """Returns the claim's own verdict at these points, on the models as they run."""
        env = env_of_samples(self.env, self.claim.verdict.reads, samples)
        env.update(self.domain.points(points))
        return computed(self.claim.verdict, env)[0]

    def _arithmetic(self) -> Arithmetic:
        """Chooses the prover's own floats: float32 where it is safe and faster, else float64."""
        own, device = self.computation.order, self.env.device
        is_single = (
            self._tracer.coarsest is torch.float32
            and all(member.dtype is torch.float32 for member in self.domain.members)
            and sum(x.cost for x in own if x.level) >= _LEAST_COST_IN_FLOAT32
            and max(x.size for x in own if x.level) <= _MOST_ELEMENTS_IN_FLOAT32
            # Elsewhere a float32 convolution may not be a plain sum of products.
            and device.type == "cpu"
            and torch.backends.mkldnn.is_available()
            and not any(shortening(x, device) for x in ("matmul", "conv"))
        )
        dtype = torch.float32 if is_single else torch.float64
        return Arithmetic(dtype, device, self._tracer.coarsest, 3 * len(own))


def sized(shape: sizes.Shape, env: Env) -> tuple[int, ...]:
    """Returns the shape with the env's values for its named sizes."""

    def number(size: sizes.Size) -> int:
        return int(size.subs({x: env[x.name] for x in size.free_symbols}))

    return tuple(size if sizes.is_static(size) else number(size) for size in shape)


def ends_of(gap: Gap, sides: list[Operand]) -> tuple[Bounded, Bounded]:
    """Returns two tensors whose difference, the first minus the second, is the gap."""
    if gap.atom.op is ops.compare:
        a, b = in_common_dtype(*sides)
        a, b = (b, a) if gap.is_reversed else (a, b)
    else:
        flag = bounded(sides[0])
        a, b = (flag, bounded(0.0)) if gap.is_reversed else (bounded(1.0), flag)
    return a.expanded((1, *gap.shape)), b.expanded((1, *gap.shape))


def _guards(formula: Node) -> set[str]:
    """Returns the keys of the flags that make the whole formula true when they are false.

    A variable's flag says that its region holds a point.
    """
    if formula.op is ops.or_:
        return {key for part in formula.args for key in _guards(part)}
    if formula.op is not ops.all_ or formula["over"]:
        return set()
    found, pending = _guards(formula.args[0]), list(formula.args[1:])
    while pending:
        flag = pending.pop()
        pending += flag.args if flag.op is ops.both else ()
        found |= {flag["key"]} if flag.op is ops.local else set()
    return found
