"""One differentiable pass of intervals through a translated recording, which every step repeats."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dl2c.ir.graph import operands_first
from dl2c.ir.rule import SearchedVariable
from dl2c.proving.bounding.activations import Activation, Curved, Relu
from dl2c.proving.bounding.exact_values import Exact, Level, Recipes
from dl2c.proving.bounding.linear_maps import Convolution
from dl2c.proving.bounding.quantities import Affine, Enclosed, Quantity, SearchedElements
from dl2c.proving.bounding.relaxation import Computation, Relaxation, needed_by
from dl2c.proving.bounding.rounding_errors import Arithmetic, shortening, unit
from dl2c.proving.bounding.tensors import Bounded, bounded, difference
from dl2c.proving.certifying.interval_layers import (
    IntervalLayer,
    OutputDifferences,
    Reach,
    unless_overflowing,
)
from dl2c.proving.certifying.worst_case import WorstCase, sides_of
from dl2c.proving.claims import OuterRegion
from dl2c.proving.domain import Member
from dl2c.proving.goal import ends_of, sized
from dl2c.proving.outer_bounds import DomainBuilder, on_floats
from dl2c.proving.tracing import Tracer
from dl2c_runtime.env import Env
from dl2c_runtime.network.recording import Recording
from dl2c_runtime.regions.ball import Ball
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region

_MOST_COEFFICIENTS = 2**18  # a gap whose rows would hold more for one sample gets only an interval


@dataclass(frozen=True)
class _TrainingArithmetic(Arithmetic):
    """Adds the error of shortened products, as under TF32, since training's bounds use them too."""

    shortened: float = 0.0

    def error(self, terms: int) -> float:
        return super().error(terms) + self.shortened * bool(terms)


class _Searched(SearchedElements):
    """One variable. Its operands are the parts of its region, unless that is a plain box."""

    def __init__(self, variable: SearchedVariable, like: Tensor) -> None:
        super().__init__(like.shape[1:].numel())
        self.variable, key = variable, variable.node["key"]
        self.member = Member(key, slice(self.size), tuple(like.shape[1:]), like.dtype)
        self.outer: OuterRegion | None = None
        self.parts: dict[str, Bounded] = {}


@dataclass
class _Bound:
    """How one gap is bounded: by `differences` if given, and else by its interval.

    If it `folds`, a shallow linear bound through the last linear layers tightens the interval.
    """

    sides: tuple[Bounded, Bounded]
    quantity: Quantity
    differences: OutputDifferences | None = None
    folds: bool = False


class IntervalPass:
    """Bounds a recording's gaps. Each call supplies the weights, so it keeps none of them."""

    def __init__(
        self, worst: WorstCase, env: Env, recording: Recording, constants: Sequence[Tensor]
    ) -> None:
        """The env holds a point of each variable, and the sizes that the recording found."""
        tracer, self._variables = Tracer(env), dict[str, _Searched]()
        for variable in (*worst.boxes, *(x.variable for x in worst.regions)):
            like = env[key := variable.node["key"]]
            own = self._variables[key] = _Searched(variable, like)
            tracer.arguments[key] = Bounded(own, (1, *like.shape[1:]), like.dtype)
        found = iter(tracer.translated(worst.traced, recording, constants))
        for outer in worst.regions:
            own = self._variables[outer.variable.node["key"]]
            own.outer, own.parts = outer, {name: bounded(next(found)) for name in outer.parts}
            own.operands = tuple(x.quantity for x in own.parts.values())
        self.bounds: dict[str, _Bound] = {}
        for key, gap in worst.gaps.items():
            gap = gap._replace(shape=sized(gap.atom.shape, env))
            sides = ends_of(gap, [next(found) for _ in sides_of(gap)])
            self.bounds[key] = _Bound(sides, difference(*sides).quantity)
        self._constants = [x for x in tracer.supplied if x.level is Level.CONSTANT]
        self._inputs = {x: key for key, x in tracer.arguments.items() if isinstance(x, Exact)}

        roots = [*self._variables.values(), *(x.quantity for x in self.bounds.values())]
        self._computation = Computation(roots)
        dtypes = [tracer.coarsest, *(x.member.dtype for x in self._variables.values())]
        self._arithmetic = self._arithmetic_for(max(dtypes, key=unit), env.device)
        self._arrange(Relaxation(self._computation, self._arithmetic, {}))

    def _arithmetic_for(self, dtype: torch.dtype, device: torch.device) -> Arithmetic:
        order = self._computation.order
        maps = (x.linear for own in order if isinstance(own, Affine) for x in own.addends)
        kinds = ["matmul"] + ["conv"] * any(isinstance(x, Convolution) for x in maps)
        shortened = max(shortening(x, device) for x in kinds) * (dtype is torch.float32)
        return _TrainingArithmetic(dtype, device, dtype, 3 * len(order), shortened)

    def _arrange(self, at: Relaxation) -> None:
        """Chooses how to bound each gap and each layer, and lists the quantities that they need."""
        layers = {x: own for x in self._computation.order if (own := IntervalLayer.of(x, at))}
        roots: list[Quantity] = [*self._variables.values()]
        folded: set[Quantity] = set()
        for bound in self.bounds.values():
            layer = layers.get(bound.sides[0].base)
            if (
                layer
                and OutputDifferences.suits(layer, *bound.sides)
                and not _has_limits(layer.operand)
            ):
                bound.differences = OutputDifferences(layer, *bound.sides, self._arithmetic)
                roots.append(layer.operand)
                continue
            path = _linear_tail(bound.quantity)
            size = bound.quantity.size * max(x.size for x in path)
            bound.folds = _loses_by_intervals(path) and 0 < size <= _MOST_COEFFICIENTS
            folded.update(path if bound.folds else ())
            roots.append(bound.quantity)

        def needs(x: Quantity) -> Sequence[Quantity]:
            return [layers[x].operand] if x in layers and x not in folded else needed_by(x)

        self._order: list[Quantity] = operands_first(roots, needs)
        self._layers = {x: layers[x] for x in self._order if x in layers}
        self._recipes = Recipes(x.exact for x in self._order if x.exact)
        self._reads_exacts = any(x.exact for x in self._order)
        readers: dict[Quantity, list[Quantity | None]] = {x: [] for x in self._order}
        for quantity in self._order:
            for operand in needs(quantity):
                readers[operand].append(quantity)
        for root in roots:
            readers[root].append(None)
        # A layer whose only reader is a ReLU does that ReLU's work too.
        self._rectified = {
            x for x in self._layers if len(readers[x]) == 1 and isinstance(readers[x][0], Relu)
        }
        # What only layers read keeps its shape, and so its layout in memory.
        self._shaped = {
            x for x in self._order if all(own in self._layers for own in readers[x])
        } - {layers[x].operand for x in folded if x in layers}

    def __call__(
        self, env: Env, constants: Sequence[Tensor], boxes: Mapping[str, Box]
    ) -> dict[str, Box]:
        """Adds each gap's upper bound to the env, and returns the boxes of all the variables.

        `boxes` has those of the variables whose region is a plain box.
        """
        supplied, lanes = dict(zip(self._constants, constants, strict=True)), env.batch
        exacts = {}
        if self._reads_exacts:
            supplied |= {x: env[key][:, None] for x, key in self._inputs.items()}
            exacts = self._recipes(supplied, env.device)
        at = Relaxation(self._computation, self._arithmetic, exacts)
        found, balls, radii = at.bounds, dict[Quantity, Reach](), list[Tensor]()
        for x in self._order:
            if layer := self._layers.get(x):
                operand = layer.operand
                box = _of_each_lane(found[operand], lanes, operand.size)
                box, radius = layer.bounds(box, supplied, x in self._rectified, balls.get(operand))
                radii.append(radius)
                if x in self._rectified:
                    found[x] = box
                    continue
            elif isinstance(x, _Searched):
                box = boxes.get(x.member.key) or self._region(x, at, env, balls)
                box = self._own_floats(box, x.member.dtype)
            elif isinstance(x, Relu) and x.operands[0] in self._rectified:
                box = found.pop(x.operands[0])
            else:
                found[x] = _with_finite_slopes(x, at) if isinstance(x, Curved) else x.bounds(at)
                continue
            found[x] = box if x in self._shaped else Box(*(_rows(end, lanes) for end in box))

        uppers = [self._upper(x, at, supplied, radii, lanes) for x in self.bounds.values()]
        doubt = unless_overflowing(radii, lanes) if radii else None
        for (key, bound), upper in zip(self.bounds.items(), uppers, strict=True):
            upper = upper.expand(lanes, -1).contiguous() if doubt is None else upper + doubt
            env[key] = upper.view(lanes, *bound.sides[0].shape[1:])
        for own in self._variables.values():
            if own.outer and doubt is not None and own.member.key not in boxes:
                env[own.variable.inhabited_key] |= doubt[:, 0].isnan()
        return {key: found[x] for key, x in self._variables.items()}

    def _upper(
        self,
        bound: _Bound,
        at: Relaxation,
        supplied: Mapping[Exact, Tensor],
        radii: list[Tensor],
        lanes: int,
    ) -> Tensor:
        if bound.differences:
            operand = bound.differences.layer.operand
            box = _of_each_lane(at[operand], lanes, operand.size)
            upper, radius = bound.differences.upper(box, supplied)
            radii.append(radius)
            return upper
        upper = at[bound.quantity].upper
        if not bound.folds:
            return upper
        rows = torch.eye(upper.shape[1], dtype=upper.dtype, device=upper.device)
        at.level = bound.quantity.level
        folded = at.linear_bound(bound.quantity, rows.expand(lanes, -1, -1), is_shallow=True)
        return torch.minimum(upper, folded.value)

    def _own_floats(self, box: Box, dtype: torch.dtype) -> Box:
        """Returns the box in the pass's own dtype, rounded outward."""
        own = self._arithmetic.dtype
        if box.lower.dtype is box.upper.dtype is own:
            return box
        return Box(*(end.to(own) for end in on_floats(on_floats(box, dtype), own)))

    def _region(
        self, own: _Searched, at: Relaxation, env: Env, balls: dict[Quantity, Reach]
    ) -> Box:
        """Returns the box of a variable that is no plain box, and adds its ball to `balls`."""
        assert own.outer
        parts = {
            name: (Box(*(end.double() for end in at[x.quantity])), x)
            for name, x in own.parts.items()
        }
        box, member = DomainBuilder(Tracer(env), {}).region(own.outer, own.member, parts, True)
        is_inhabited = Region.of(box, member.restrictions, None).inhabited()
        env[own.variable.inhabited_key], dtype = is_inhabited, self._arithmetic.dtype
        for ball in (x for x in member.restrictions if type(x) is Ball):
            centre = self._own_floats(Box(ball.centre, ball.centre), dtype)
            radius = self._own_floats(Box(ball.radius, ball.radius), dtype).upper
            balls[own] = Reach(centre, radius.clamp(min=0), ball.norm)
        return Box(*(end.where(is_inhabited[:, None], 0) for end in box))


def _has_limits(quantity: Quantity) -> bool:
    return isinstance(quantity, _Searched) and bool(quantity.variable.limits)


def _rows(values: Tensor, lanes: int) -> Tensor:
    return values if values.ndim == 2 and len(values) == lanes else values.reshape(lanes, -1)


def _of_each_lane(box: Box, lanes: int, size: int) -> Box:
    """Repeats the box of a value that all samples share, so that each lane has its own."""
    if box.lower.numel() == box.upper.numel() == lanes * size:
        return box
    return Box(*(end.expand(lanes, -1) for end in box))


def _linear_tail(target: Quantity) -> list[Quantity]:
    """Returns what a shallow linear bound on the target passes through."""
    return operands_first([target], _linear_operands)


def _linear_operands(x: Quantity) -> list[Quantity]:
    if x.is_opaque or isinstance(x, Activation):
        return []
    operands = x.operands[:1] if isinstance(x, Enclosed) else x.operands
    return [own for own in operands if own.level is x.level]


def _loses_by_intervals(path: Sequence[Quantity]) -> bool:
    """Returns whether an element may reach the gap in several ways, which can cancel."""
    uses = Counter(own for x in path for own in _linear_operands(x))
    sums = (x for x in path if isinstance(x, Affine) and x.addends[0].linear.fan_in > 1)
    return max(uses.values(), default=0) > 1 or len(list(sums)) > 1


def _with_finite_slopes(curve: Curved, at: Relaxation) -> Box:
    """Returns the curve's interval, with 0 for any gradient that is not finite.

    A root has an infinite slope at 0, where an interval often ends.
    """
    (operand,) = curve.operands
    box = at[operand]
    at.bounds[operand] = aliases = Box(*(end.view_as(end) for end in box))
    for end in (x for x in aliases if x.requires_grad):
        end.register_hook(lambda x: x if x is None else x.nan_to_num(0.0, 0.0, 0.0))
    found, at.bounds[operand] = curve.bounds(at), box
    return found
