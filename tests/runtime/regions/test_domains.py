"""Domains are what the formula says, rounded inward, and projections are exact."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dl2c_runtime import EmptyDomainWarning
from dl2c_runtime.regions.ball import Ball
from dl2c_runtime.regions.box import Box
from dl2c_runtime.regions.region import Region
from helpers import INF, NAN, rule, tensor
from reference_projections import reference_projection

DECLARATIONS = (
    "input x: real[3] input m: bool[3] param e = 0.1 param pick: int[2] = [2, 0] def cap(t): t <= 1"
)


def corners(assumptions, **given):
    """The least and the greatest point of a box, as the search finds them."""
    given = {"x": tensor([1, 2, 3]), "m": torch.tensor([[True, False, True]])} | given
    return [
        rule(DECLARATIONS, f"forall z[3]: {assumptions} -> {goal} or sum(x) < -1e30")(
            **given
        ).witness["z"]
        for goal in ("sum(z) > 1e9", "sum(z) < -1e9")
    ]


@pytest.mark.parametrize(
    ("assumptions", "lower", "upper"),
    [
        ("z <= 1 and z <= 5", [-9] * 3, [1] * 3),
        ("z[1] >= 3", [-9, 3, -9], [9] * 3),
        ("cap(z[:2])", [-9] * 3, [1, 1, 9]),
        ("cap(z + x) and 0 >= -z - 2", [-2] * 3, [0, -1, -2]),
        ("x - z <= 1 and 2 * z <= 7", [0, 1, 2], [3.5] * 3),
        ("abs(z / -2 - x) <= 1", [-4, -6, -8], [0, -2, -4]),
        ("max(z) <= 2 and min(z[1:]) >= 0", [-9, 0, 0], [2] * 3),
        ("z[m] in [0, 1] and z[not m] = x[not m]", [0, 2, 0], [1, 2, 1]),
        ("normInf((z - x)[m]) <= 1", [0, -9, 2], [2, 9, 4]),
        ("z[pick] <= [5, 6]", [-9] * 3, [6, 9, 5]),
        ("z[[0, 0]] <= [5, 4]", [-9] * 3, [4, 9, 9]),
        ("(forall i in range(3) if m[i]: x[i] <= z[i] <= 2 * x[i])", [1, -9, 3], [2, 9, 6]),
        ("(forall t in x: z <= t)", [-9] * 3, [1] * 3),
        ("z[:, None] >= x", [3] * 3, [9] * 3),
        ("not (z[0] > 2 or z[2] < 1)", [-9, -9, 1], [2, 9, 9]),
        ("z[0] in [2, 2]", [2, -9, -9], [2, 9, 9]),
    ],
)
def test_boxes(assumptions, lower, upper):
    assert [x[0].tolist() for x in corners(f"z in [-9, 9] and {assumptions}")] == [lower, upper]


@pytest.mark.parametrize(
    ("assumptions", "offset", "strict"),
    [
        ("normInf(z - x) <= e", lambda z, x: z - x, False),
        ("normInf(z - x) < e", lambda z, x: z - x, True),
        ("z in [x - e, x + e]", lambda z, x: z - x, False),
        ("x - e < z < x + e", lambda z, x: z - x, True),
        ("abs(3 * (x - z)) <= e", lambda z, x: 3 * (z - x), False),
        ("abs((z - x) / 7) < e", lambda z, x: (z - x) / 7, True),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_bounds_are_rounded_inward(assumptions, offset, strict, dtype):
    levels = torch.arange(255) / 255
    x = torch.cat([levels, levels * 1e-9, levels * -40]).view(-1, 3).to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    e = Fraction(torch.tensor(0.1, dtype=wide).item())
    as_computed = rule(DECLARATIONS + " input z: real[3]", assumptions)
    for z in corners(assumptions, x=x, m=x > 0):
        assert z.dtype == dtype and as_computed(z=z, x=x).satisfied.all()
        pairs = zip(z.flatten().tolist(), x.flatten().tolist(), strict=True)
        exact = [abs(offset(Fraction(a), Fraction(b))) for a, b in pairs]
        # Nothing is wider than float64, so there a scaled bound is exact only as computed.
        if dtype is not torch.float64 or not assumptions.startswith("abs"):
            assert max(exact) < e if strict else max(exact) <= e
        assert dtype is torch.bfloat16 or min(exact) > 0.999 * e


@pytest.mark.parametrize("norm", ["normInf", "norm2", "norm1"])
def test_a_ball_of_radius_zero_is_its_centre(norm):
    x = tensor([-2.1, 1e-30, 7e20])
    assert all(torch.equal(z, x) for z in corners(f"{norm}(z - x) <= 0", x=x))


def test_an_interval_with_no_float_uses_the_nearest():
    for assumptions in ("z - x in [1e-10, 2e-10]", "z in [x + 1e-10, x + 2e-10]"):
        assert all(z.tolist() == [[1, 2, 3]] for z in corners(assumptions))


def test_a_tolerance_admits_no_point_outside():
    c = rule("input x: real", "forall t[]: t in [0.00825913, 0.00825971] -> t < x")
    out = c(x=tensor(0.008319, 0.0082595))
    assert out.satisfied.tolist() == [True, False]
    assert (out.witness["t"] == tensor(0.00825971)).all()


@pytest.mark.parametrize(
    "assumptions",
    [
        "z >= 2 * x and z <= 1",
        "z > 1 and z < 1 + x - x",
        "normInf(z - x) < 0",
        "norm2(z - x) < 0",
        "norm2(z - x) <= 1 and z in [0, 1]",
        "norm1(z - x) <= 2.9 and z in [0, 1]",
    ],
)
def test_an_empty_domain_makes_forall_true_and_is_reported(assumptions):
    with pytest.warns(EmptyDomainWarning, match="bounds on z"):
        out = rule(DECLARATIONS, f"forall z[3]: {assumptions} -> z > 100")(x=tensor([1, 2, 3]))
    assert out.empty and out.satisfied and out.loss == 0


@pytest.mark.parametrize("norm", ["normInf", "norm2"])
def test_a_nan_bound_is_not_an_empty_domain(norm):
    out = rule(DECLARATIONS, f"forall z[3]: {norm}(z - x) <= e -> sum(z) < 9")(
        x=tensor([1, NAN, 3])
    )
    assert out.loss.isnan() and not out.satisfied and not out.empty


def ball_in_box(lower, upper, centre, radius, norm):
    return Region.of(Box(lower, upper), (Ball(centre, radius, norm),), None)


def test_projection_on_a_ball_within_a_box():
    domain = ball_in_box(torch.zeros(1, 2), torch.ones(1, 2), torch.zeros(1, 2), tensor([1.2]), 2)
    assert domain.project(tensor([4, 1]))[0].tolist() == pytest.approx([1, 0.44**0.5], abs=1e-5)


@settings(max_examples=225)
@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2, 7, 300]),
    st.sampled_from(["host", "device", "no float64"]),
)
def test_projections_are_exact_and_inside(seed, norm, size, place):
    rng = np.random.default_rng(seed)
    centre = rng.uniform(-0.2, 1.2, size) if seed % 2 else rng.integers(0, 3, size) / 2
    point = centre + rng.normal(size=size) * 10 ** rng.uniform(-2, 3) * (rng.random(size) < 0.9)
    lower, upper = (
        np.where(rng.random(size) < 0.8, end, open_) for end, open_ in ((0, -INF), (1, INF))
    )
    radius = 1.01 * np.linalg.norm(centre.clip(lower, upper) - centre, norm) + 10 ** rng.uniform(
        -2, 1
    )
    parts = [
        torch.tensor(x, dtype=torch.float32).reshape(1, -1)
        for x in (point, lower, upper, centre, radius)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dl2c_runtime.regions.ball.is_free_to_read", lambda _: place == "host")
        patch.setattr("dl2c_runtime.regions.ball.has_float64", lambda _: place != "no float64")
        found = ball_in_box(*parts[1:], norm).project(parts[0])

    _, lower, upper, centre, radius = parts
    assert (lower <= found).all() and (found <= upper).all()
    assert (found - centre).norm(norm) <= radius and (found.double() - centre).norm(norm) <= radius
    expected = reference_projection(*(x[0].double().numpy() for x in parts), norm)
    # In float32, a far point's offset has lost the digits that an L1 projection keeps.
    lost = 1e-6 * abs(point).max() if place == "no float64" and norm == 1 else 0
    np.testing.assert_allclose(found[0], expected, atol=5e-5 * radius.item() + 2e-7 + lost)
