"""L-BFGS-B for a batch of independent problems, on the device that holds them.

This is the algorithm of Byrd, Lu, Nocedal and Zhu, with the projection of Morales and Nocedal. A
row whose trial failed tries another while the rest go on, so no row holds up the batch.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, where

from dl2c_runtime.strategies.curvature import Curvature, dot, length, may_hold, time_in_box
from dl2c_runtime.strategies.line_search import DECREASE, LineSearch

Evaluate = Callable[[Tensor], tuple[Tensor, Tensor]]
Iterates = Iterator[tuple[Tensor, Tensor]]

_LONGEST_STEP = 1e10  # as a multiple of the model's step
# An aimed step is a multiple of Polyak's, which grows after a success and shrinks after a failure.
_GROWTH, _SHRINKAGE, _MOST_TRUST = 2.0, 0.4, 4.0


def lbfgsb(
    evaluate: Evaluate,
    x: Tensor,
    lower: Tensor,
    upper: Tensor,
    *,
    memory: int = 10,
    aimed: bool = False,
) -> Iterates:
    """Minimises each row, and yields the iterates and their values after each evaluation.

    `x` and its bounds have shape [batch, n], and `evaluate` returns the values and gradients of
    such points. The generator never ends. By default it evaluates the points that scipy would.
    With `aimed`, the values are distances to a target that is reached near 0. They then set the
    length of each step in place of a line search, so the scale of the problem does not matter.
    """
    x = x.clamp(lower, upper)
    value, gradient = evaluate(x)
    yield x, value
    while not x.numel():
        yield x, evaluate(x)[0]
    steps = _aimed_steps if aimed else _searched_steps
    yield from steps(evaluate, x, value[:, None], gradient, lower, upper, Curvature(x, memory))


def _searched_steps(
    evaluate: Evaluate,
    x: Tensor,
    value: Tensor,
    gradient: Tensor,
    lower: Tensor,
    upper: Tensor,
    curvature: Curvature,
) -> Iterates:
    has_bound = ((lower > -torch.inf) | (upper < torch.inf)).any(1, keepdim=True)
    is_open = (upper - lower).isinf().any(1, keepdim=True)
    search, step = LineSearch(value), torch.ones_like(value)
    is_first = is_over = torch.ones_like(has_bound)
    while True:
        # A row in the middle of a search has the same model as before, and so the same line.
        if may_hold(is_over):
            downhill, size, least_fall = _steepest_descent(x, gradient, lower, upper)
            reach = size.maximum(least_fall / dot(downhill, downhill))
            target = curvature.minimum(x, downhill, size, reach, lower, upper)
            direction = target - x
            fall = dot(direction, downhill)
            is_sound, unit = (fall > 0) & (fall < torch.inf), direction / fall
            limit = time_in_box(x, direction, lower, upper).clamp_(max=_LONGEST_STEP)
            step = step.masked_fill(is_over, 1)
            if may_hold(is_first):
                limit.masked_fill_(is_first & has_bound, 1)
                step = where(is_over & is_first & is_open, limit.fmin(1 / length(direction)), step)

        trial = where(is_sound, _along(x, target, step, lower, upper).nan_to_num_(), x)
        new_value, new_gradient = evaluate(trial)
        new_value, slope = new_value[:, None], dot(new_gradient, unit) / size
        decreased = new_value <= value - DECREASE * step * fall * size
        is_over = search.is_over(step, slope, decreased, limit) | ~is_sound
        moves = is_over & is_sound & (step > 0) & (new_value <= value)
        new_x, kept_value = where(moves, trial, x), where(moves, new_value, value)
        yield new_x, kept_value[:, 0]

        if may_hold(~is_over):
            rise = (new_value - value) / size / fall
            step = search.advance(step, rise, slope, decreased, limit)
        if may_hold(is_over):
            search.restart(is_over)
            is_curved = moves & (slope > torch.finfo(x.dtype).eps - 1)
            curvature.remember(is_curved, trial - x, new_gradient - gradient)
            curvature.forget(is_over & ~moves)
            is_first = where(is_over, ~moves, is_first)
            x, value, gradient = new_x, kept_value, where(moves, new_gradient, gradient)


def _aimed_steps(
    evaluate: Evaluate,
    x: Tensor,
    value: Tensor,
    gradient: Tensor,
    lower: Tensor,
    upper: Tensor,
    curvature: Curvature,
) -> Iterates:
    """Takes steps in the quadratic model's direction, as long as the distance that remains.

    On a sum of hinges, curvature says where the kinks are but little about how far to go. A trial
    that fails has usually crossed a kink, so its pair is kept too, and turns the next direction.
    """
    trust = torch.ones_like(value)
    while True:
        downhill, size, least_fall = _steepest_descent(x, gradient, lower, upper)
        wanted_fall = (trust * value.abs() / size).maximum(least_fall)
        reach = (wanted_fall / dot(downhill, downhill)).nan_to_num_()
        trial = curvature.minimum(x, downhill, size, reach, lower, upper)
        if not curvature.is_empty:
            stretch = where(curvature.has_pairs, wanted_fall / dot(trial - x, downhill), 1)
            trial = _along(x, trial, stretch, lower, upper)
        step = trial - x
        fall = dot(step, downhill)
        is_sound = (fall > 0) & (fall < torch.inf)

        new_value, new_gradient = evaluate(where(is_sound, trial, x))
        new_value = new_value[:, None]
        # A step too short to change the value passes by rounding, so that the next is longer.
        moves = is_sound & (new_value <= value.addcmul(fall, size, value=-DECREASE))
        x, value = where(moves, trial, x), where(moves, new_value, value)
        yield x, value[:, 0]

        change = new_gradient - gradient
        curvature.remember(is_sound & (dot(change, step / fall) > DECREASE * size), step, change)
        curvature.forget(~is_sound)
        gradient = where(moves, new_gradient, gradient)
        trust = where(moves, trust * _GROWTH, (trust * _SHRINKAGE).clamp_(max=1))
        trust.clamp_(torch.finfo(x.dtype).eps, _MOST_TRUST)


def _steepest_descent(
    x: Tensor, gradient: Tensor, lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits minus the projected gradient into a direction whose largest element is 1, and a size.

    A step's fall is its product with that direction. The third result is the least fall that
    rounding cannot undo. A row with no gradient gets NaN, which no test for descent passes.
    """
    downhill = where(where(gradient > 0, x > lower, x < upper), -gradient, 0)
    size = downhill.abs().amax(1, keepdim=True)
    downhill /= size
    return downhill, size, (x * downhill).abs_().sum(1, keepdim=True) * torch.finfo(x.dtype).eps


def _along(x: Tensor, target: Tensor, step: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    return torch.lerp(x, target, step).clamp_(lower, upper)
