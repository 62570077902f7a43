"""L-BFGS-B against scipy's own evaluations, and on the objectives that searches have."""

import itertools

import numpy as np
import pytest
import torch
from scipy import optimize

from dl2c_runtime.strategies import curvature
from dl2c_runtime.strategies.lbfgsb import lbfgsb

both_modes = pytest.mark.parametrize("aimed", [False, True])


def rosenbrock(x):
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(1)


def waves(x):
    return (0.02 * x**2 + torch.sin(3 * x + x.roll(1, 1))).sum(1)


def shallow_waves(x):
    return waves(x) / 1000


def with_gradient(function, points):
    leaf = points.detach().requires_grad_()
    value = function(leaf)
    return value.detach(), torch.autograd.grad(value.sum(), leaf)[0]


def run(function, x, lower, upper, count, **options):
    """Returns the evaluated points, the iterates and their values, each with time first."""
    trials = []

    def evaluate(points):
        trials.append(points)
        return with_gradient(function, points)

    steps = itertools.islice(lbfgsb(evaluate, x, lower, upper, **options), count)
    iterates, values = zip(*steps, strict=True)
    assert len(trials) == count
    return torch.stack(trials), torch.stack(iterates), torch.stack(values)


def start_and_bounds(kind, batch=6, n=8, dtype=torch.float64):
    torch.manual_seed(0)
    x, lower, upper = torch.randn(batch, n), -2 * torch.rand(batch, n), 2 * torch.rand(batch, n)
    missing = {"none": 1.0, "some": 0.5}.get(kind, 0.0)
    lower[torch.rand(batch, n) < missing] = -torch.inf
    upper[torch.rand(batch, n) < missing] = torch.inf
    if kind == "pinned":
        upper[:, ::3] = lower[:, ::3]
    return x.to(dtype), lower.to(dtype), upper.to(dtype)


def scipys_trials(function, x, lower, upper, memory):
    trials = []

    def evaluate(point):
        trials.append(point.copy())
        value, gradient = with_gradient(function, torch.tensor(point)[None])
        return value.item(), gradient[0].numpy()

    optimize.minimize(
        evaluate,
        x.numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(lower.numpy(), upper.numpy()),
        options={"maxcor": memory, "maxfun": 25, "ftol": 1e-11, "gtol": 1e-8},
    )
    return torch.tensor(np.array(trials[:25]))


def assert_follows_scipy(function, problem, memory):
    trials, _, _ = run(function, *problem, 25, memory=memory)
    for row, parts in enumerate(zip(*problem, strict=True)):
        expected = scipys_trials(function, *parts, memory)
        # scipy's step can depart from the model after one that left no element free. The test
        # against dense matrices covers that case.
        at_corner = ((expected == parts[1]) | (expected == parts[2])).all(1)[2:].tolist()
        if True in at_corner:
            expected = expected[: at_corner.index(True) + 3]
        torch.testing.assert_close(trials[: len(expected), row], expected, rtol=0, atol=1e-7)


def dense_minimum(pairs, x, gradient, lower, upper):
    """The paper's two steps, with the whole Hessian and one breakpoint at a time."""
    step, change = pairs[-1]
    hessian = torch.eye(len(x), dtype=x.dtype) * (change @ change) / (step @ change)
    for step, change in pairs:
        image = hessian @ step
        hessian += change.outer(change) / (step @ change) - image.outer(image) / (step @ image)
    times, now = (x - torch.where(gradient > 0, lower, upper)) / gradient, 0
    for end in times[times > 0].unique():
        point, heading = (x - now * gradient).clamp(lower, upper), -gradient * (times > now)
        wait = -(gradient + hessian @ (point - x)) @ heading / (heading @ hessian @ heading)
        now = min(now + max(wait, 0), end)
        if now < end:
            break
    cauchy, free, newton = (x - now * gradient).clamp(lower, upper), times > now, x * 0
    pull = -(gradient + hessian @ (cauchy - x))
    newton[free] = torch.linalg.solve(hessian[free][:, free], pull[free])
    return (cauchy + newton).clamp(lower, upper)


def hinges(batch, n, dtype=torch.float32):
    """The distance of a ReLU network's outputs from those at a point of [-1, 1]^n."""
    torch.manual_seed(1)
    first, second = torch.randn(n, 24).to(dtype), torch.randn(24, 3).to(dtype) / n**0.5
    wanted = (2 * torch.rand(batch, n).to(dtype) - 1).matmul(first).relu() @ second
    return lambda x: (((x @ first).relu() @ second - wanted).abs() - 0.3).relu().sum(1) - 0.1


@pytest.mark.parametrize("kind", ["none", "some", "box", "pinned"])
@pytest.mark.parametrize(("function", "memory"), [(rosenbrock, 10), (waves, 3), (shallow_waves, 5)])
def test_each_row_evaluates_the_points_that_scipy_does(function, memory, kind):
    assert_follows_scipy(function, start_and_bounds(kind), memory)


@pytest.mark.parametrize("kind", ["some", "box"])
def test_breakpoints_in_many_blocks(kind, monkeypatch):
    monkeypatch.setattr(curvature, "_BLOCK", 7)
    assert_follows_scipy(waves, start_and_bounds(kind, batch=3, n=40), 5)


def test_steps_match_dense_matrices_even_after_a_corner():
    _, lower, upper = problem = start_and_bounds("box")
    trials, iterates, _ = run(waves, *problem, 11, memory=3)
    assert ((trials[2:] == lower) | (trials[2:] == upper)).all(2).any()
    checked = 0
    for row in range(len(lower)):
        points, pairs = iterates[:, row], []
        gradients = with_gradient(waves, points)[1]
        for time in range(1, len(points) - 1):
            step, change = points[time] - points[time - 1], gradients[time] - gradients[time - 1]
            if step @ change > 0:
                pairs = [*pairs[-2:], (step, change)]
            if pairs and step.any():
                parts = points[time], gradients[time], lower[row], upper[row]
                torch.testing.assert_close(trials[time + 1, row], dense_minimum(pairs, *parts))
                checked += 1
    assert checked > 30


@both_modes
def test_skipping_work_on_a_cpu_changes_nothing(aimed, monkeypatch):
    problem = start_and_bounds("some", batch=1)
    skipping, _, _ = run(waves, *problem, 15, aimed=aimed)
    monkeypatch.setattr(curvature, "is_free_to_read", lambda _: False)
    torch.testing.assert_close(run(waves, *problem, 15, aimed=aimed)[0], skipping)


@both_modes
def test_it_never_reads_from_a_device(aimed):
    x = torch.empty(4, 6, device="meta")
    _, iterates, values = run(waves, x, x - 1, x + 1, 4, memory=2, aimed=aimed)
    assert (iterates.dtype, values.shape) == (torch.float32, (4, 4))


@both_modes
@pytest.mark.parametrize("kind", ["none", "box"])
def test_a_quadratic_ends_at_its_minimum_in_float32(kind, aimed):
    x, lower, upper = start_and_bounds(kind, dtype=torch.float32)
    weights, centre = torch.logspace(0, 1.5, 8), torch.linspace(-2, 2, 8)
    _, iterates, _ = run(
        lambda x: ((x - centre) ** 2 * weights).sum(1) + 1, x, lower, upper, 80, aimed=aimed
    )
    torch.testing.assert_close(iterates[-1], centre.clamp(lower, upper), rtol=0, atol=1e-2)


@both_modes
@pytest.mark.parametrize("kind", ["none", "some", "pinned"])
@pytest.mark.parametrize(("scale", "width"), [(1e27, 1), (1e-30, 1), (1e-6, 1), (1, 1e-6), (0, 1)])
def test_hinges_of_any_scale_stay_finite_and_within_bounds(scale, width, kind, aimed):
    x, lower, upper = (width * part for part in start_and_bounds(kind, dtype=torch.float32))
    distance = hinges(*x.shape)
    trials, iterates, values = run(
        lambda x: scale * distance(x / width), x, lower, upper, 40, aimed=aimed
    )
    assert trials.isfinite().all() and ((lower <= trials) & (trials <= upper)).all()
    assert torch.equal(values[-1], scale * distance(iterates[-1] / width))
    assert (values.diff(dim=0) <= 0).all()
    if scale == 0:
        assert (trials == trials[0]).all()
    elif aimed or scale >= 1:
        assert (values[-1] < values[0]).all()


@both_modes
@pytest.mark.parametrize("beyond", [torch.nan, torch.inf])
def test_it_backs_away_from_values_that_are_not_finite(beyond, aimed):
    def function(x):
        return torch.where(x.abs() < 0.1, (x - 0.05) ** 2 + 0.1, beyond).sum(1)

    x = torch.zeros(1, 2)
    _, iterates, _ = run(function, x, x - torch.inf, x + torch.inf, 40, aimed=aimed)
    torch.testing.assert_close(iterates[-1], x + 0.05, rtol=0, atol=1e-3)


@both_modes
@pytest.mark.parametrize("n", [0, 3])
def test_a_row_that_cannot_move_stays(n, aimed):
    x = torch.ones(2, n)
    assert (run(lambda x: x.sum(1), x, x, x + 1, 4, aimed=aimed)[0] == x).all()


def test_a_failed_search_starts_again_from_steepest_descent():
    x, lower, upper = start_and_bounds("none", batch=1)
    trials, penalty = [], 0.0

    def evaluate(points):
        trials.append(points)
        value, gradient = with_gradient(rosenbrock, points)
        return value + penalty, gradient

    steps = lbfgsb(evaluate, x, lower, upper)
    *_, (x, _) = itertools.islice(steps, 8)
    penalty = torch.inf
    assert all(torch.equal(point, x) for point, _ in itertools.islice(steps, 21))
    gradient = with_gradient(rosenbrock, x)[1]
    assert any(torch.allclose(trial, x - gradient / gradient.norm()) for trial in trials[8:])


def test_an_aimed_step_reaches_a_linear_target_at_once():
    x, slopes = torch.zeros(1, 3), torch.tensor([1e-6, -2e-6, 5.0])
    lower, upper = torch.tensor([[-torch.inf, -torch.inf, 0]]), x + torch.inf
    _, iterates, _ = run(lambda x: x @ slopes + 5, x, lower, upper, 2, aimed=True)
    torch.testing.assert_close(iterates[1], torch.tensor([[-1e6, 2e6, 0]]))


@pytest.mark.parametrize(("scale", "width"), [(2.0**80, 1), (2.0**-80, 1), (1, 2.0**-20)])
def test_aimed_steps_do_not_depend_on_scale(scale, width):
    problem, distance = start_and_bounds("some", dtype=torch.float32), hinges(6, 8)
    expected, _, _ = run(distance, *problem, 15, aimed=True)
    scaled = (width * part for part in problem)
    trials, _, _ = run(lambda x: scale * distance(x / width), *scaled, 15, aimed=True)
    torch.testing.assert_close(trials / width, expected)


def test_aimed_steps_reach_the_target_of_hinges_sooner():
    distance, bound = hinges(128, 5), torch.ones(1, 1).expand(128, 5)
    problem = 2 * torch.rand(128, 5) - 1, -bound, bound
    searched, aimed = (run(distance, *problem, 40, aimed=mode)[2] > 0 for mode in (False, True))
    assert aimed.sum() < searched.sum()
    assert aimed[-1].float().mean() < 0.25
