"""A default search follows a curved antecedent to the counterexamples along it."""

import pytest
import torch

from helpers import rule


@pytest.mark.parametrize(
    ("size", "formula"),
    [
        (2, "z[0] * z[1] <= 0.05 -> sum(z) <= 1.02"),  # the most is 1.05
        (3, "z[0] + 2 * z[1] + 3 * z[2] <= 1.5 -> z[0] + 1.9 * z[1] + 2 * z[2] <= 1.46"),  # 1.475
        (8, "sum(z * z * z) <= 1 -> sum(z) <= 3.98"),  # 4
    ],
)
def test_most_starts_reach_a_counterexample(size, formula):
    curved = rule("input t: real", f"forall z[{size}] in [0, 1]: {formula} + t").options(seed=0)
    assert curved(t=torch.zeros(100)).satisfied.sum() <= 30
    assert curved(t=torch.full([100], 0.04)).satisfied.all()
