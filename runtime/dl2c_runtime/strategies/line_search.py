"""The line search of Moré and Thuente, for a batch in which each row is at its own stage.

Every tensor is a column, with one row for each search. The caller shifts and scales each
function so that its value is 0 and its slope is -1 at step 0.
"""

import torch
from torch import Tensor, where

DECREASE = 1e-3  # the share of the slope's promise that a step must keep
_FLATNESS = 0.9  # the steepest slope at which a search may end
_NARROWEST = 0.1  # of a bracket, as a share of its far end
_MOST_TRIALS = 20


class LineSearch:
    def __init__(self, column: Tensor) -> None:
        # The rows are the step, value and slope of the best trial, the same for the bracket's
        # other end, the bracket's last two widths, a flag and a count. `advance` names them.
        self._state = self._start = column.new_zeros(10, *column.shape)
        for row, start in (2, -1), (3, torch.inf), (6, 1), (7, 2):
            self._start[row].fill_(start)

    def restart(self, rows: Tensor) -> None:
        self._state = where(rows, self._start, self._state)

    def is_over(self, step: Tensor, slope: Tensor, decreased: Tensor, limit: Tensor) -> Tensor:
        """Whether a trial meets the strong Wolfe conditions, or no better one will be found."""
        is_enough = (slope.abs() <= _FLATNESS) | ((step >= limit) & (slope < 0))
        return (decreased & is_enough) | (step == self._state[0])

    def advance(
        self, step: Tensor, value: Tensor, slope: Tensor, decreased: Tensor, limit: Tensor
    ) -> Tensor:
        """Records a trial and returns the next step. A search gives up by repeating its best."""
        best, other, (width, old_width, has_turned, trials) = self._state.split([3, 3, 4])
        trial = torch.stack([step, value, slope])
        has_turned = has_turned + (decreased & (slope >= 0))
        # Until a good trial slopes upward, values are measured from the line of enough decrease.
        tilt = DECREASE * ((has_turned == 0) & (value <= best[1]) & ~decreased).to(step.dtype)
        points = torch.stack([best, trial, other])
        points[:, 1].addcmul_(points[:, 0], tilt)
        points[:, 2].add_(tilt)
        step, is_higher, is_past = _interpolated(*points)
        other = where(is_higher, trial, where(is_past, best, other))
        best = where(is_higher, best, trial)

        low, high = torch.minimum(best[0], other[0]), torch.maximum(best[0], other[0])
        is_bracketed, span = high < torch.inf, high - low
        is_slow = is_bracketed & (span >= 0.66 * old_width * limit)
        step = torch.minimum(where(is_slow, (low + high) / 2, step), limit)
        goes_on = (low < step) & (step < high) & (low < (1 - _NARROWEST) * high)
        trials = trials + 1
        widths = where(is_bracketed, torch.stack([span / limit, width]), self._state[6:8])
        self._state = torch.cat([best, other, widths, has_turned[None], trials[None]])
        return where(goes_on & (trials < _MOST_TRIALS - 1), step, best[0])


def _interpolated(best: Tensor, trial: Tensor, other: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the next step, and two flags.

    They say whether the trial is above the best, and whether their slopes have opposite signs.
    """
    (start, start_value, start_slope), (step, value, slope), end = best, trial, other[0]
    is_higher = ~(value <= start_value)  # which is true of NaN too
    is_past, is_flatter = slope * start_slope < 0, slope.abs() < start_slope.abs()
    is_bracketed, stride = end < torch.inf, step - start

    # Each guess is an offset from the lower of the two points.
    near = where(is_higher, best, trial)
    far = where(is_higher, trial, where(is_past | is_flatter, best, other))
    cubic, has_minimum = _cubic_minimum(near, far)
    secant = stride * slope / (start_slope - slope)
    parabola = stride / 2 * start_slope / ((start_value - value) / stride + start_slope)

    back = where(cubic.abs() < parabola.abs(), cubic, (cubic + parabola) / 2)
    back = where(back.abs() > 0, back, stride / 10)  # the trial overflowed
    is_ahead = has_minimum & (cubic * stride.sign() > 0)
    room = end - step
    ahead = where(is_ahead, cubic, room).abs()
    inside = ahead.minimum(secant.abs()).minimum(0.66 * room.abs()).copysign(stride)
    beyond = where(is_flatter, ahead.maximum(secant), room).clamp(1.1 * stride, 4 * stride)
    onward = where(is_bracketed, where(is_flatter, inside, cubic), beyond)
    between = where(cubic.abs() > secant.abs(), cubic, secant)
    return near[0] + where(is_higher, back, where(is_past, between, onward)), is_higher, is_past


def _cubic_minimum(near: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the offset from `near` of the minimum of the cubic through both points.

    It also returns whether that cubic has a minimum.
    """
    span, rise, _ = far - near
    slopes = torch.stack([near[2], far[2], near[2] + far[2] - 3 * rise / span])
    first, last, bend = slopes / slopes.abs().amax(0)
    square = bend * bend - first * last
    root = square.clamp(min=0).sqrt().copysign(span)
    return span * (root - first + bend) / (2 * root - first + last), square > 0
