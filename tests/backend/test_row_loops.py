"""Loops along a sample's rows give the true values, whatever is left after the last vector."""

import pytest
import torch

import dl2c

DECLARED = "input a: real[H, W]  input b: real[H, W]  input on: bool[H, W]  input t: real\n"
RULES = {
    "sum(a) <= t + sum(b * b)": lambda a, b, on, t: a.sum(1) - t - (b * b).sum(1),
    "max(a * t) + 9 <= min(b)": lambda a, b, on, t: (a * t[:, None]).amax(1) + 9 - b.amin(1),
    "sum(where(on, exp(a), b)) <= -t": lambda a, b, on, t: a.exp().where(on, b).sum(1) + t,
}


def given(batch, height, width, dtype=torch.float32):
    generator = torch.Generator().manual_seed(batch)
    a, b, on = torch.randn(3, batch, height, width, generator=generator, dtype=dtype)
    return {"a": a, "b": b / 9, "on": on > 0, "t": torch.rand(batch, generator=generator).to(dtype)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("text", RULES)
def test_losses_and_gradients_match_a_closed_form(text, dtype):
    rule = dl2c.compile(f"{DECLARED}constraint c: {text}", backend="simd").c
    assert rule.plan.stages[-1].loops.goes_along_rows
    for sizes in ((1, 1, 1), (3, 3, 5), (17, 4, 4), (35, 7, 19)):
        inputs = given(*sizes, dtype)
        reals = [inputs[name].requires_grad_() for name in "abt"]
        flat = [x.flatten(1) if x.ndim > 1 else x for x in inputs.values()]
        expected, found = RULES[text](*flat).relu(), rule(**inputs).loss
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sum(), reals) for x in (found, expected))
        )


@pytest.mark.parametrize("place", [0, 16, 132])
def test_one_element_that_breaks_the_rule_is_seen_wherever_it_lies(place):
    rule = dl2c.compile("input a: real[133] constraint c: a <= 1", backend="simd").c
    assert rule.plan.stages[-1].loops.goes_along_rows
    a = torch.zeros(20, 133)
    a[3, place], a[18, place] = 1.0001, torch.nan
    assert (~rule(a=a).satisfied).nonzero()[:, 0].tolist() == [3, 18]


def test_a_loss_does_not_depend_on_the_batch():
    rule = dl2c.compile(f"{DECLARED}constraint c: sum(a * a) <= t", backend="simd").c
    inputs = given(40, 99, 101)
    few = rule(**{name: x[21:23] for name, x in inputs.items()})
    assert torch.equal(rule(**inputs).loss[21:23], few.loss)
