"""Chooses the neurons to split: a cheap score makes a short list, and a trial split ranks it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dl2c.nominal_work import SECONDS_A_STEP, Work
from dl2c.proving.bounding.activations import Activation, Relu
from dl2c.proving.bounding.relaxation import LinearBound
from dl2c.proving.tuning import Tuning

_CANDIDATES = 8
_WORSE_CHILD = 0.3  # how much the smaller of the two children's gains counts


def best_neurons(
    tuning: Tuning, bound: LinearBound, activations: Sequence[Activation], lower_line: float
) -> Work[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Chooses the neurons to split for each lane's one row, with the best first.

    Returns four tensors. The first has the neurons, as places among the elements of all the
    activations. The second has the size of the pull that a split would give each. The third says
    how far each one's coefficient is below 0, in units of that pull. The last has, for each lane,
    the most that the bound loses at one neuron. A neuron that is bounded by its lower line counts
    only `lower_line` times its loss.
    """
    at, lanes = tuning.at, len(tuning.rows)
    none = tuning.rows.new_zeros(lanes, 1, 1)
    weights = torch.cat([bound.rows.get(x, none)[:, 0].expand(-1, x.size) for x in activations], 1)
    gaps = torch.cat([at.note(x, x.lines).added_offset.expand(lanes, -1) for x in activations], 1)
    losses = torch.maximum(weights, -lower_line * weights).mul_(gaps).nan_to_num_(0.0, 0.0)
    losses, neurons = losses.topk(min(_CANDIDATES, losses.shape[1]))

    count = neurons.shape[1]
    yield at.computation.seconds(tuning.target, 2 * lanes * count) + 20 * SECONDS_A_STEP
    first, sides = 0, weights.new_tensor([1, -1]).repeat_interleave(count)
    is_relu = torch.zeros_like(neurons, dtype=torch.bool)
    for activation in activations:
        if isinstance(activation, Relu):
            tuning.force(activation, (neurons - first).repeat(1, 2), sides)
            is_relu |= (first <= neurons) & (neurons < first + activation.size)
        first += activation.size
    trials = at.linear_bound(tuning.target, tuning.rows.expand(-1, 2 * count, -1), tuning.steps)
    least, most = (
        (bound.value - trials.value).nan_to_num(0.0).unflatten(1, (2, count)).aminmax(dim=1)
    )
    gains = (most + _WORSE_CHILD * least).where(is_relu, losses).where(losses > 0, -torch.inf)
    neurons = neurons.gather(1, gains.argsort(dim=1, descending=True))
    own = weights.gather(1, neurons)
    scales = 1.2 * (own.abs() + weights.abs().mean(1, keepdim=True))
    return neurons, scales, (-own / scales).nan_to_num(0.0).relu(), losses[:, 0]
