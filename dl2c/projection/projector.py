"""Runs one projection: it asks the methods for points until the rule itself accepts them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from dl2c.ir import sizes
from dl2c.ir.node import Node
from dl2c.projection import general
from dl2c.projection.affine import Slope, spread
from dl2c.projection.closed_forms import Groups, is_ball, on_ball
from dl2c.projection.projection_plans import FLOOR, TOLERANCE, CompiledRule, FixedTerms
from dl2c.projection.rows import Conditions, Proposal, Rows
from dl2c_runtime.env import Env, rows, widened
from dl2c_runtime.stages.constants import scalar
from dl2c_runtime.summaries import shapes, summary, tally

# An equality may miss by this share of the magnitudes that it adds up.
_TOLERANCES = {torch.float32: 2.0**-20, torch.float64: 1e-10}


@dataclass(slots=True, repr=False)
class Projection:
    """What `project` found. `values` has the outputs by key.

    A sample that is not `satisfied` keeps the model's own outputs.
    """

    values: dict[str, Tensor]
    satisfied: Tensor

    def __repr__(self) -> str:
        return summary(self, tally(self.satisfied, "satisfied"), shapes("values", self.values))


class Projector:
    def __init__(self, rule: CompiledRule) -> None:
        self._rule = rule
        self._keys = [key for key, _ in rule.outputs.values()]
        self._names = [name for _, name in rule.outputs.values()]
        self._has_equalities = FLOOR in rule.verdict.stages[-1].inputs
        self._slopes = _LastResult(rule.factors)
        self._conditions = _LastResult(rule.factors, rule.addends)

    def __call__(self, /, **bindings: Any) -> Projection:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(**bindings)
        if torch.compiler.is_exporting():
            raise RuntimeError(
                "`project` cannot be exported, since its steps depend on the data; "
                "export the model alone, and project its outputs afterwards"
            )
        rule = self._rule
        env = rule.signature.bind(rule.name, bindings)
        env.backend = rule.backend
        rule.calls(env)
        outputs = [env[key] for key in self._keys]
        points = widened(torch.cat([*map(rows, outputs)], 1) if outputs[1:] else rows(outputs[0]))
        env[TOLERANCE] = scalar(_TOLERANCES[points.dtype], points.dtype, points.device)

        def parts(points: Tensor) -> list[Tensor]:
            counts = [prod(x.shape[1:]) for x in outputs]
            pieces = points.split(counts, 1) if outputs[1:] else [points]
            pairs = zip(pieces, outputs, strict=True)
            return [x if x.shape == like.shape else x.reshape(like.shape) for x, like in pairs]

        def verdict(points: Tensor, error: Tensor | None = None) -> Tensor:
            if error is not None:
                env[FLOOR] = error / _TOLERANCES[points.dtype]
            elif self._has_equalities:
                env[FLOOR] = points.new_zeros(len(points))
            env.update(zip(self._keys, parts(points.detach()), strict=True))
            rule.verdict(env)
            return env["#satisfied"]

        if points.numel():
            context = points.dtype, points.device, len(points), *map(env.get, rule.sizes)
            conditions = self._conditions(env, context, partial(self._read, env, context, points))
            points, satisfied = self._nearest(conditions, points, verdict)
        else:
            satisfied = verdict(points)
        rule.signature.check_indices(env, satisfied)
        return Projection(dict(zip(self._names, parts(points), strict=True)), satisfied)

    def _nearest(
        self, conditions: Conditions, points: Tensor, verdict: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the first proposal that the rule accepts for each sample, and where one was."""
        if conditions.is_box and self._rule.compares_elements:  # then a clamp is exact
            clamped = conditions.box().clamp(points)
            satisfied = verdict(clamped)
            values = clamped if satisfied.all() else clamped.where(satisfied[:, None], points)
            return values, satisfied
        was_satisfied = verdict(points)[:, None]
        any_was = bool(was_satisfied.any())
        values, pending = points, points.new_ones(len(points), dtype=torch.bool)
        for smooth, rounded, error in _proposals(conditions, points, pending):
            if any_was:
                rounded = points.detach().where(was_satisfied, rounded.detach())
            found = smooth if rounded is smooth else _Rounded.apply(smooth, rounded.detach())
            accepted = verdict(rounded, error) & pending
            if accepted.all():
                return found, accepted
            values = found.where(accepted[:, None], values)
            pending &= ~accepted
            if not pending.any():
                break
        return values, ~pending | was_satisfied[:, 0]

    def _read(self, env: Env, context: tuple[Any, ...], points: Tensor) -> Conditions:
        """Evaluates the rule's conditions for this call."""
        rule, form = self._rule, self._rule.form

        def lengths(shape: sizes.Shape) -> list[int]:
            return [n if isinstance(n, int) else _length(n, env) for n in shape]

        def slopes() -> tuple[Any, ...]:
            factors, variables, count = _evaluated(rule.factors, env), {}, 0
            for node in (*rule.outputs, *form.extras):
                first, count = count, count + prod(shape := lengths(node.shape))
                variables[node] = torch.arange(first, count, device=points.device).view(1, *shape)
            found = [
                Slope(*(x.reshape(len(x), prod(x.shape[1:-1]), x.shape[-1]) for x in slope))
                for slope in rule.terms.slopes(variables, factors, lengths)
            ]
            return factors, found, count, {} if self._slopes.may_keep(env) else None

        factors, found, count, of_slopes = self._slopes(env, context, slopes)
        given = factors | _evaluated(rule.addends, env)
        offsets = rule.terms.offsets(given, lengths)
        magnitudes = cache(torch.no_grad()(partial(rule.terms.offsets, given, lengths, True)))

        def block(place: int, node: Node, relation: str, guard: Node | None) -> Rows:
            def laid_out(x: Tensor | None) -> Tensor:
                x = points.new_zeros(1, dtype=torch.float64) if x is None else x
                return rows(spread(x, lengths(node.shape)))

            flags = laid_out(given[guard]) if guard else None
            offset = laid_out(offsets[place])
            return Rows(
                relation, found[place], offset, flags, lambda: laid_out(magnitudes()[place])
            )

        linear, cones, tails = [], [], iter(range(len(form.conditions), len(found)))
        for place, condition in enumerate(form.conditions):
            own = block(place, condition.term, condition.relation, condition.guard)
            tail = condition.vector and block(next(tails), condition.vector, "", None)
            if own.offset.shape[1] and tail:
                cones.append((own, tail))
            elif own.offset.shape[1] and own.width:
                linear.append(own)
        return Conditions(linear, cones, points.shape[1], count, points.dtype, of_slopes)


def _proposals(conditions: Conditions, points: Tensor, pending: Tensor) -> Iterator[Proposal]:
    """Yields candidates from ever costlier methods."""
    if conditions.is_box:
        for room in (0, 0.25, 1, 16):
            yield Proposal(clamped := conditions.box(room).clamp(points), clamped)
        return
    is_fixed, found = conditions.of_slopes is not None, None
    if is_fixed and (groups := conditions.remembered("groups", lambda: Groups.of(conditions))):
        is_strict = any(conditions.linear[place].relation == "<" for place in groups.orders)
        for strictly in (False, True)[: 1 + is_strict]:
            if (found := groups.project(conditions, points, strictly)) is not None:
                yield Proposal(found, found)
    elif is_fixed and conditions.remembered("ball", lambda: is_ball(conditions)):
        for room in (2, 32):
            yield Proposal(found := on_ball(conditions, points, room), found)
    if general.fits(conditions):
        yield from general.GeneralProjection(conditions).proposals(points, pending)
    elif found is None:
        raise ValueError(
            f"this rule is too large to project on: past {general.MOST_VARIABLES:,} variables or "
            f"{general.MOST_COEFFICIENTS:,} coefficients, it must be a ball, or "
            "orderings and totals within a box"
        )


class _Rounded(torch.autograd.Function):
    """Has the value of its second operand and the gradient of its first."""

    @staticmethod
    def forward(ctx: Any, smooth: Tensor, rounded: Tensor) -> Tensor:
        return rounded.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _LastResult:
    """Keeps the work on some terms for as long as the params in them keep their values."""

    def __init__(self, *terms: FixedTerms) -> None:
        self._reads_data = any(x.params is None for x in terms)
        self._params = sorted({name for x in terms for name in x.params or ()})
        self._last: tuple[Any, list[Any], Any] = None, [], None

    def may_keep(self, env: Env) -> bool:
        is_learned = any(getattr(env[name], "requires_grad", False) for name in self._params)
        return not (self._reads_data or (is_learned and torch.is_grad_enabled()))

    def __call__(self, env: Env, context: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
        if not self.may_keep(env):
            return compute()
        # Autograd cannot use what was made in inference mode.
        context, values = (
            (*context, torch.is_inference_mode_enabled()),
            [env[x] for x in self._params],
        )
        last_context, last_values, result = self._last
        if context != last_context or not all(map(_is_same, values, last_values)):
            result = compute()
            copies = [x.detach().clone() if isinstance(x, Tensor) else x for x in values]
            self._last = context, copies, result
        return result


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.device == b.device and torch.equal(a, b)
    return type(a) is type(b) and a == b


def _evaluated(terms: FixedTerms, env: Env) -> Mapping[Node, Tensor]:
    """Computes the terms as the rule does. Each gets a batch axis, and a real becomes float64."""
    if terms.keys:
        terms.plan(env)
    found = {}
    for node, key in terms.keys.items():
        value = env[key] if node.batched else env[key][None]
        # A copy, since the caller may write to a param whose terms are kept.
        found[node] = value.to(torch.float64 if node.dtype.is_float else value.dtype, copy=True)
        if found[node].requires_grad:  # NaN under a false guard must reach no gradient
            found[node].register_hook(lambda x: x if x is None else x.nan_to_num(0.0))
    return found


def _length(size: sizes.Size, env: Env) -> int:
    return eval(_formula(size), {"sizes": env})


@cache
def _formula(size: sizes.Size) -> Any:
    return compile(sizes.text(size, lambda name: f"sizes[{name!r}]"), "<size>", "eval")
