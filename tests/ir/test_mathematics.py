"""Trigonometry, rounding and the image terms, at their edges and in searches."""

import math

import pytest
import torch
from torchvision.transforms.v2 import functional as vision

import dl2c
from helpers import INF, NAN, identity, rule, tensor

BILINEAR = vision.InterpolationMode.BILINEAR


def value(declarations, text, backend="torch", **data):
    seen = []

    def probe(x):
        seen.append(x)
        return x.new_zeros(len(x), dtype=torch.float32)

    rule(f"{declarations} model Probe -> real", f"Probe({text}) <= 0", backend)(Probe=probe, **data)
    return seen[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_special_values_are_those_of_torch(backend, dtype):
    special = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, -1e-30, 0.49999997, 1, -1, 8388609, 1e20]
    numbers = torch.tensor([*special, INF, -INF, NAN], dtype=dtype)
    a, b = torch.cartesian_prod(numbers, numbers).T.contiguous()
    text = "[atan2(a, b), round(a), floor(a), sign(a), sin(a), cos(a), tan(a)]"
    signs = a.sign().where(a == a, NAN)
    expected = torch.stack([a.atan2(b), a.round(), a.floor(), signs, a.sin(), a.cos(), a.tan()], 1)
    found = value("input a, b: real", text, backend, a=a, b=b)
    tolerance = 6 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, equal_nan=True)
    torch.testing.assert_close(found[:, 1:4], expected[:, 1:4], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("rotate(x, a * 10)", {"angle": -25.0}),  # `affine` turns clockwise
        ("translate(x, a, -1)", {"translate": [2.5, -1]}),
        ("zoom(x, a)", {"scale": 2.5}),
        ("zoom(x, 0.6)", {"scale": 0.6}),
    ],
)
def test_images_move_as_in_torchvision(text, settings):
    x, a = torch.rand(2, 3, 7, 10), tensor(2.5, 2.5)
    still = {"angle": 0.0, "translate": [0, 0], "scale": 1.0, "shear": [0.0]}
    expected = vision.affine(x, **still | settings, interpolation=BILINEAR)
    found = value("input x: real[3, H, W] input a: real", text, x=x, a=a)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_rotation_is_anticlockwise_and_has_slopes():
    x, a = torch.rand(2, 5, 8, dtype=torch.float64), torch.tensor([17.0, 17.0]).double()

    def rotated(x, a):
        return value("input x: real[5, 8] input a: real", "rotate(x, a)", x=x, a=a)

    torch.testing.assert_close(rotated(x, a), vision.rotate(x, 17, BILINEAR))
    assert torch.autograd.gradcheck(
        rotated, [x.requires_grad_(), a.requires_grad_()], fast_mode=True
    )


def test_a_search_finds_the_angle_and_a_quantifier_lists_shifts():
    x = torch.rand(3, 4, 4)
    turned = rule(
        "input x, goal: real[4, 4]", "forall a[] in [0, 40]: norm2(rotate(x, a) - goal) >= 0.05"
    )
    found = turned.options(steps=30)(x=x, goal=vision.rotate(x, 25, BILINEAR))
    assert not found.satisfied.any() and (found.witness["a"] - 25).abs().max() < 2
    listed = rule("input x: real[4, 4]", "forall s in {1, 2}: translate(x, s, 0)[0, 2] <= 0")
    torch.testing.assert_close(listed(x=x).loss, x[:, 0, :2].sum(1))


def test_a_search_climbs_through_rounding():
    c = rule("input x: real[30]", "forall z[30] in [0, 9.4]: sum(round(z) - x) < 260")
    assert not c(x=torch.zeros(4, 30)).satisfied.any()


def test_what_has_no_value_is_unknown_only_where_it_is_read():
    declarations, x = "input x: real[3] input k: int", tensor([1, 2, 3], [1, 2, NAN])
    k = torch.tensor([1, 3])
    for text in ("sort(x)[0] = 1", "sum(one_hot(k, 3)) <= 1", "sum(sign(x)) >= 0"):
        assert rule(declarations, text)(x=x, k=k).satisfied.tolist() == [True, False]
    assert rule(declarations, "where(k < 3, x[k], 1) >= 1")(x=x, k=k).satisfied.all()


def test_the_names_of_a_spec_or_of_bindings_come_first():
    spec = dl2c.compile(
        "input pi: real[round] model sin -> real, T[1] def sign(v): 2 * v\n"
        "constraint c: sin(sign(pi[0])) <= round, sin(pi[0]).T[0] <= 9"
    )

    def model(v):
        return {"logits": v, "T": v[:, None] + 7}

    assert spec.c(pi=tensor([3, 0]), sin=model).loss.tolist() == [4 + 1]
    answer = dl2c.query("eval rotate(pi)", {"rotate": identity, "pi": tensor(1, 2)})
    assert answer.returned[0].tolist() == [1, 2]
    answer = dl2c.query("find a[] in [2, 4] where where(a > 0, sin(a), 1) >= 0.9, a < pi")
    assert math.sin(answer.values["a"]) >= 0.9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rotate(x, 3)", "takes an image"),
        ("rotate(last, 3)", "put channels first"),
        ("translate(M, x, 0)", "by scalars"),
        ("zoom(M, 0)", "must be positive"),
        ("dot(M, x)", "two vectors"),
        ("last.T", "name the two axes"),
        ("where(x, 1, 0)", "a condition first"),
        ("one_hot(3, 3)", "no label 3"),
        ("one_hot(x, 3)", "must be an integer"),
    ],
)
def test_misuse_is_explained(text, message):
    with pytest.raises(dl2c.SpecError, match=message):
        rule("input x: real[3] input M: real[3, 3] input last: real[8, 8, 3]", f"{text} > 0")


def test_running_sums_can_be_projected_on():
    c = rule("model N -> real[3] input x: any", "cumsum(N(x)) <= [9, 2, 9]")
    torch.testing.assert_close(c.project(N=tensor([2, 2, 2])).values["N"], tensor([1, 1, 2]))
