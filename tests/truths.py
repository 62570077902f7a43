"""The t-norm logics as their tables define them, on plain truths, for brute-force references."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch


class TNorm(NamedTuple):
    both: Callable
    either: Callable
    implies: Callable
    loss: Callable
    sums_outermost: bool = False

    def all(self, parts):
        return reduce(self.both, parts, torch.ones((), dtype=torch.float64))

    def any(self, parts):
        return reduce(self.either, parts, torch.zeros((), dtype=torch.float64))

    def total(self, conjuncts):
        if self.sums_outermost:
            return sum((self.loss(part) for part in conjuncts), torch.zeros(()))
        return self.loss(self.all(conjuncts))


def _sum(a, b):
    return a + b - a * b


def _quotient(a, b):
    return torch.where(a <= b, 1, b / a.clamp(min=1e-300))


def _surprise(truth):
    return -truth.log()


def _falsity(truth):
    return 1 - truth


MIN, MAX = torch.minimum, torch.maximum
T_NORMS = {
    "product": TNorm(torch.mul, _sum, _quotient, _surprise),
    "s_product": TNorm(torch.mul, _sum, lambda a, b: 1 - a + a * b, _surprise),
    "godel": TNorm(MIN, MAX, lambda a, b: torch.where(a <= b, 1, b), _falsity),
    "s_godel": TNorm(MIN, MAX, lambda a, b: MAX(1 - a, b), _falsity),
    "lukasiewicz": TNorm(
        lambda a, b: (a + b - 1).relu(),
        lambda a, b: (a + b).clamp(max=1),
        lambda a, b: (1 - a + b).clamp(max=1),
        _falsity,
        sums_outermost=True,
    ),
    "godel(implies = product)": TNorm(MIN, MAX, _quotient, _surprise, sums_outermost=True),
}
LOGICS = [*T_NORMS, "dl2(or = min)", "qll"]


def assert_same_loss(loss, expected, leaves):
    """`expected` is in float64, computed from the same float32 leaves."""
    torch.testing.assert_close(loss.double(), expected, rtol=1e-4, atol=1e-5)
    weights = torch.rand_like(loss)
    found, wanted = (
        torch.autograd.grad(
            (x * weights).sum() + 0 * sum(leaf.sum() for leaf in leaves), leaves, retain_graph=True
        )
        for x in (loss, expected)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)
