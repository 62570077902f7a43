"""The quadratic model of L-BFGS-B, and the two steps that minimise it within a box.

The model's Hessian is θ (I - Wᵀ M W), the compact form of Byrd, Nocedal and Schnabel. The rows of
W are past steps and changes of the gradient. They are kept at length 1, and the model is divided
by θ, so that no product overflows whatever the scale of the problem.
"""

import torch
from torch import Tensor, where

from dl2c_runtime.env import is_free_to_read

_BLOCK = 2**16  # breakpoints at a time, which bounds the memory that their running sums take


class Curvature:
    """The memory of L-BFGS: each row's latest steps, and how the gradient changed over them."""

    def __init__(self, x: Tensor, memory: int) -> None:
        self._memory = memory
        self._pairs = x.new_zeros(len(x), 0, 2, x.shape[1])
        # For each slot: when it was filled (0 if it is empty), and |step| / |change|.
        self._stamps = x.new_zeros(len(x), 0, dtype=torch.int64)
        self._ratios = x.new_zeros(len(x), 0)
        self._clock = 0
        self._inverse_theta = x.new_zeros(len(x), 1)  # 0 for a row that has no pairs

    @property
    def is_empty(self) -> bool:
        return self._stamps.shape[1] == 0

    @property
    def has_pairs(self) -> Tensor:
        return self._inverse_theta > 0

    def remember(self, rows: Tensor, step: Tensor, change: Tensor) -> None:
        """Stores a step and its change of gradient in the given rows, over the oldest pair."""
        if not may_hold(rows):
            return
        pair = torch.stack([change, step], 1)
        lengths = length(pair)
        pair = pair / lengths
        ratio = lengths[:, 1] / lengths[:, 0]
        inverse_theta = ratio * dot(*pair.unbind(1))
        rows = rows & (inverse_theta > 0) & (ratio < torch.inf)
        self._clock += 1
        if self._stamps.shape[1] < self._memory:
            self._pairs = torch.cat([self._pairs, torch.zeros_like(pair)[:, None]], 1)
            self._stamps = torch.nn.functional.pad(self._stamps, (0, 1))
            self._ratios = torch.nn.functional.pad(self._ratios, (0, 1))
        stamp, slot = self._stamps.min(1, keepdim=True)
        self._stamps.scatter_(1, slot, stamp.masked_fill_(rows, self._clock))
        self._ratios.scatter_(1, slot, where(rows, ratio, self._ratios.gather(1, slot)))
        slot, pair = slot[..., None, None].expand(-1, 1, *pair.shape[1:]), pair[:, None]
        pair = where(rows[..., None, None], pair, self._pairs.gather(1, slot))
        self._pairs.scatter_(1, slot, pair)
        self._inverse_theta = where(rows, inverse_theta, self._inverse_theta)

    def forget(self, rows: Tensor) -> None:
        """Drops all the pairs of the given rows."""
        if not may_hold(rows):
            return
        self._pairs.masked_fill_(rows[..., None, None], 0)
        self._stamps.masked_fill_(rows, 0)
        self._inverse_theta = self._inverse_theta.masked_fill(rows, 0)

    def minimum(
        self, x: Tensor, downhill: Tensor, size: Tensor, reach: Tensor, lower: Tensor, upper: Tensor
    ) -> Tensor:
        """Returns the point to search toward, where the projected gradient is -size * downhill.

        For a row with no pairs, it is the projection of x + reach * downhill.
        """
        if self.is_empty:
            return torch.addcmul(x, downhill, reach).clamp_(lower, upper)
        reach = where(self.has_pairs, size * self._inverse_theta, reach)
        w = self._pairs.flatten(1, 2)
        inverse_m = self._inverse_m(w)
        m = torch.linalg.inv_ex(inverse_m).inverse
        times = _time_to_bound(x, downhill, lower, upper).nan_to_num_(0.0, torch.inf)
        # With no bound ahead, Newton's step leads to the same point from anywhere on the path.
        bends = may_hold(times < torch.inf)
        time = _cauchy_time(w, m, downhill, reach, times) if bends else torch.zeros_like(reach)
        is_free = times > time
        # The other elements overshoot, so that the clamp leaves them exactly on their bounds.
        time = where(is_free, time, torch.finfo(x.dtype).max)
        cauchy = torch.addcmul(x, downhill, time).clamp_(lower, upper)

        # Newton's step in the free elements, by the Sherman-Morrison-Woodbury formula.
        moved, free_w = (cauchy - x)[:, None], w * is_free[:, None]
        pull = (downhill * reach)[:, None] - moved + moved.bmm(w.mT).bmm(m).bmm(w)
        weights = torch.linalg.solve_ex(inverse_m - free_w @ w.mT, free_w @ pull.mT).result
        newton = where(is_free, torch.baddbmm(pull, weights.mT, w)[:, 0], 0)

        # Morales and Nocedal project the step, and cut it short only if that leads uphill.
        projected = (cauchy + newton).clamp_(lower, upper)
        is_uphill = dot(projected - x, downhill) < 0
        if not may_hold(is_uphill):
            return projected
        share = time_in_box(cauchy, newton, lower, upper).clamp_(max=1)
        return where(is_uphill, cauchy.addcmul(newton, share).clamp_(lower, upper), projected)

    def _inverse_m(self, w: Tensor) -> Tensor:
        """Returns the matrix [[-D, Lᵀ], [L, SᵀS]] of L-BFGS-B, with each pair's rows adjacent."""
        slots = self._stamps.shape[1]
        blocks = (w @ w.mT).view(-1, slots, 2, slots, 2)
        products, is_used = blocks[:, :, 1, :, 0], self._stamps > 0
        d = products.diagonal(0, 1, 2) * self._ratios / self._inverse_theta
        blocks[:, :, 0, :, 0] = where(is_used, -d, -1).diag_embed()
        products.mul_(self._stamps[:, :, None] > self._stamps[:, None])
        blocks[:, :, 0, :, 1] = products.mT
        blocks[:, :, 1, :, 1].diagonal(0, 1, 2).fill_(1)  # in empty slots too
        return blocks.view(-1, 2 * slots, 2 * slots)


def _cauchy_time(w: Tensor, m: Tensor, downhill: Tensor, reach: Tensor, times: Tensor) -> Tensor:
    """Returns the time of the Cauchy point: the first minimum on the projected gradient path.

    On the segment that ends at a breakpoint, the path is a + t d, where a holds the elements that
    have stopped and d the rest. The model's slope is (t - reach) dᵀd - (W d)ᵀ M (W a + t W d).
    """
    ends, order = times.sort()
    starts = torch.nn.functional.pad(ends, (1, -1))
    later, stopped, found = downhill, w.new_zeros(*w.shape[:2], 1), []
    for first in range(0, times.shape[1], _BLOCK):
        start, end, index = (
            part[:, None, first : first + _BLOCK] for part in (starts, ends, order)
        )
        speeds = downhill[:, None].gather(2, index)
        terms = w.gather(2, index.expand(-1, w.shape[1], -1)).mul_(speeds)
        wa = torch.cat([stopped, terms * end], 2).cumsum_(2)
        wa, stopped = wa[..., :-1], wa[..., -1:]
        # These sums run from the far end, since a difference from the total would cancel.
        wd, dd = (part.flip(2).cumsum_(2).flip(2) for part in (terms, speeds * speeds))
        if first + _BLOCK < times.shape[1]:
            later = later.scatter(1, index[:, 0], 0)
            wd, dd = wd + w @ later[..., None], dd + dot(later, later)[..., None]
        mwd = m.bmm(wd)
        bend = (dd - (mwd * wd).sum(1, True)).maximum(dd * torch.finfo(dd.dtype).eps)
        time = ((mwd * wa).sum(1, True).addcmul_(dd, reach[..., None]) / bend).fmax(start)
        found.append(where(time < end, time, torch.inf))
    return torch.cat(found, 2).amin(2)


def _time_to_bound(x: Tensor, direction: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Returns when each element reaches its bound, or NaN for one that rests on it."""
    return torch.maximum((lower - x) / direction, (upper - x) / direction)


def time_in_box(x: Tensor, direction: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Returns, for each row, the largest multiple of `direction` that stays within the bounds."""
    return _time_to_bound(x, direction, lower, upper).nan_to_num_(torch.inf).amin(1, keepdim=True)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def length(vectors: Tensor) -> Tensor:
    """Returns the Euclidean norm along the last axis, with no overflow or underflow of squares."""
    largest = vectors.abs().amax(-1, keepdim=True)
    return largest * torch.linalg.vector_norm(vectors / largest, dim=-1, keepdim=True)


def may_hold(rows: Tensor) -> bool:
    """Whether any of the flags may be true. It says yes rather than wait for a device."""
    return not is_free_to_read(rows) or bool(rows.any())
