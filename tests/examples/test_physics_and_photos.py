"""The examples with derivatives and image terms, against closed forms and dense grids."""

import pytest
import torch
from PIL import Image

import dl2c
from examples import heat, pendulum
from helpers import EXAMPLES, rule


def test_the_heat_rules_hold_for_the_solution_alone():
    def solution(rate):
        return lambda p: (torch.pi * p[:, 0]).sin() * (-rate * torch.pi**2 * p[:, 1]).exp()

    assert heat.loss(solution(0.4)) < 1e-5 < 0.1 < heat.loss(solution(0.3))


def test_a_network_learns_the_heat_equation_from_its_rules():
    assert heat.error(heat.train(steps=600)) < 0.05


def test_a_learned_lyapunov_function_holds_on_a_dense_grid_and_is_proved():
    z = torch.cartesian_prod(*[torch.linspace(-2, 2, 201)] * 2)
    z = z[z.norm(dim=1) >= 0.1].requires_grad_()

    def holds(model):
        value = model(z).square().sum(1)
        (slope,) = torch.autograd.grad(value.sum(), z)
        change = slope[:, 0] * z[:, 1] - slope[:, 1] * (z[:, 0].sin() + 0.5 * z[:, 1])
        return bool((value > 0).all() and (change < 0).all())

    untrained, trained = pendulum.train(steps=0), pendulum.train()
    assert holds(trained) and not holds(untrained)
    prove = pendulum.stable.options(timeout=60).prove
    assert prove(N=trained).proved and prove(N=untrained).refuted
    found = [dl2c.audit(pendulum.stable, N=x)["stable"] for x in (trained, untrained)]
    assert [(x.satisfied, x.proved) for x in found] == [(1, 1), (0, 0)]


def test_photos_in_a_folder_get_the_verdicts_of_a_grid_for_fewer_evaluations(tmp_path):
    """Each photo is a dot to the right of the centre, and its class is whether that is high up."""
    heights, evaluations = [0, 20, 40], []
    for height in heights:
        image = Image.new("RGB", (128, 128))
        image.paste("white", (100, 60 - height, 108, 68 - height))
        image.save(tmp_path / f"{height:02}.png")

    def model(x):
        evaluations.append(len(x))
        mass = (x[:, 0] - x[:, 0].amin((1, 2), keepdim=True)).sum(2)
        height = 63.5 - (mass * torch.arange(128)).sum(1) / mass.sum(1)
        return (
            torch.nn.functional.pad(height[:, None] - 25, (1, 998), value=0)
            - torch.arange(1000).gt(1) * 99
        )

    report = dl2c.audit(EXAMPLES / "photos.dl2", tmp_path, N=model, pixel_max=1)
    broken = {name: {x.index for x in own.worst} for name, own in report.constraints.items()}
    assert broken == {"turned": {1, 2}, "moved": {1}, "lit": set()}
    assert sum(evaluations) < (61 + 17**2 + 41) * len(heights) / 2


@pytest.mark.parametrize("size", [1, 2])
def test_a_refined_grid_finds_a_peak_between_its_first_points(size):
    c = rule("model N -> real input x: real[9000]", f"forall a[{size}] in [0, 1]: N(x, a) <= 0")
    x, width = torch.rand(12, 9000), 0.005 if size == 1 else 0.03
    x[:, 2] = torch.tensor([width, -width]).repeat(6)
    found = c.options(adaptive=True)(N=lambda x, a: x[:, 2] - (a - x[:, :size]).norm(dim=1), x=x)
    assert found.satisfied.tolist() == [False, True] * 6
