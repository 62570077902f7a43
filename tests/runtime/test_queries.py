"""Queries find answers, and every answer is checked here by code of its own."""

import copy
import time
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import dl2c
from benchmarks.templates import TEMPLATES, instance, rising
from helpers import EXAMPLES, mlp


@cache
def world():
    """Small networks on digits, enlarged to 28x28."""
    torch.manual_seed(0)
    digits = load_digits()
    x = F.interpolate(torch.tensor(digits.images[:, None] / 16).float(), 28, mode="bilinear")
    y, models = torch.tensor(digits.target), {"N": mlp(784, 10, 48), "M": mlp(784, 10, 32)}
    for model in models.values():
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(60):
            optimiser.zero_grad()
            F.cross_entropy(model(x[:600]), y[:600]).backward()
            optimiser.step()
    generator = nn.Sequential(nn.Linear(100, 784), nn.Sigmoid(), nn.Unflatten(1, (1, 28, 28)))
    critic = nn.Sequential(nn.Flatten(), nn.Linear(784, 1), nn.Sigmoid())
    generator[0].weight.data *= 20
    return models | {"G": generator, "D": critic}, x


def ask(text, bindings=None, **options):
    return dl2c.query(text, bindings, **{"timeout": 20, "seed": 0} | options)


@pytest.mark.parametrize("solver", ["auto", "lbfgsb", "scipy"])
@pytest.mark.parametrize("number", TEMPLATES)
def test_the_templates_of_the_paper(number, solver):
    models, images = world()
    template, bindings = TEMPLATES[number], instance(models, images[9], cv=9, c=3, c2=5, dist=0.3)
    if number in (8, 16):
        bindings["mask"][:, 8:24] = True
        bindings["rest"] = ~bindings["mask"]
    answer = ask(template.text([1, 28, 28]), bindings, solver=solver)
    assert answer.found and template.holds(answer.values["i"], bindings)
    assert torch.equal(answer.returned[0], answer.values["i"]) and not answer.failures


def test_eval():
    models, images = world()
    answer = ask("eval N(v), class(N(v)), 2 * k", models | {"v": images[4].numpy(), "k": 3})
    torch.testing.assert_close(answer.returned[0], models["N"](images[4:5])[0])
    assert answer.found and [x.item() for x in answer.returned[1:]] == [4, 6]


def test_figure_1a():
    models, images = world()
    deer = (images[4] * 255).round()
    text = (
        "find i[1, 28, 28] where i in [0, 255], class(NN(i)) = 9, ‖i - deer‖∞ < 80, ‖i - deer‖∞ > 5"
    )
    i = ask(text, {"NN": lambda x: models["N"](x / 255), "deer": deer}).values["i"]
    assert models["N"](i[None] / 255).argmax() == 9 and 5 < (i - deer).abs().max() < 80
    assert i.min() >= 0 and i.max() <= 255


def test_figure_1b():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.l1, self.rest = (
                nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU()),
                world()[0]["N"],
            )

        def forward(self, x):
            return self.rest(x + 0 * self.l1(x)[:, :1])

    net, deer = Net(), world()[1][4]
    net.l1[0].bias.data.fill_(0.05)
    text = "find i[1, 28, 28] where i in [0, 1], class(NN(i)) = 4, ‖i - deer‖∞ < 0.5, NN(i).l1[3, 9, 9] = 0"
    i = ask(text, {"NN": net, "deer": deer}).values["i"]
    assert net(i[None]).argmax() == 4 and net.l1(i)[3, 9, 9] == 0 and (i - deer).abs().max() < 0.5


def test_figure_1c_from_a_generated_module():
    models, images = world()
    query, nine = dl2c.load(EXAMPLES / "diffing.dl2").query, images[9, 0]
    i = query(NN1=models["N"], NN2=models["M"], nine=nine, seed=0).values["i"]
    assert models["N"](i[None]).argmax() == 8 and models["M"](i[None]).argmax() == 9
    assert torch.equal(i[:9], nine[:9])


def test_a_conditional_generator_and_several_variables():
    models, table = world()[0], nn.Embedding(10, 100)
    bindings = models | {"AC": lambda n, label: models["G"](n + table(label))}
    text = "find n[100], s[] where n in [-1, 1], s in [1, 2], class(N(s * AC(n, 1))) = 7 return AC(n, 1) * s"
    (image,) = ask(text, bindings).returned
    assert models["N"](image[None]).argmax() == 7


def test_the_original_syntax():
    models, images = world()
    v, mask = images[9:10], torch.zeros(1, 1, 28, 28, dtype=torch.uint8)
    mask[:, :, 5:25] = 1
    bindings = models | {"v": v, "mask": mask, "rest": 1 - mask, "v_rest": v[mask == 0]}
    for such_that in ("S.T.", "ST", "SUCH THAT"):
        text = f"""FIND i[1, 1, 28, 28] {such_that} class(N(i), 3), N(i).p[0, 3] > 0.8,
            i[mask] in [0, 1], i[rest] = v_rest INITIALIZE i = v RETURN i, N(i)"""
        i, logits = ask(text, bindings, dialect="dl2lib").returned
        assert logits.shape == (1, 10) and models["N"](i).softmax(1)[0, 3] > 0.8
        assert torch.equal(i[mask == 0], v[mask == 0])


def test_a_declared_query_runs_without_the_compiler():
    text = "model N -> prob[3] input v: real[2] param r = 2.0 find z[2] where norm2(z - v) <= r, N(z)[0] > 0.5"
    module = dl2c.compile(text)
    assert type(module.query).__name__ == "Query"
    net = nn.Sequential(nn.Linear(2, 3), nn.Softmax(1))
    z = module.query({"N": net, "v": torch.zeros(2)}, r=30, seed=0).values["z"]
    assert net(z[None])[0, 0] > 0.5 and z.norm() <= 30


@pytest.mark.parametrize("solver", ["auto", "lbfgsb", "scipy"])
@pytest.mark.parametrize(
    ("text", "check"),
    [
        ("x[] where x < 0 init x = 0", lambda x: x < 0),
        ("x[] where x in [0, 1], x != 0 init x = 0", lambda x: 0 < x <= 1),
        ("x[3] where norm2(x) >= 0.5 init x = 0", lambda x: x.norm() >= 0.5),
        ("x[2] where x <= 1, x <= 5, x[0] * x[1] > 4", lambda x: x.max() <= 1 and x.prod() > 4),
        ("x[2] where x[1] >= 3, x[0] in [2, 2]", lambda x: x[1] >= 3 and x[0] == 2),
        ("x[] where x in [0.00825913, 0.00825971]", lambda x: 0.00825913 <= x <= 0.00825971),
        ("x[] where 0.25 < x * x < 0.2501", lambda x: 0.25 < x * x < 0.2501),
        ("x[2] where sum(x) = 3", lambda x: x.sum() == 3),
        ("x[1] where x[0] < -131072 or 131072 < x[0]", lambda x: x.abs() > 131072),
        ("x[70000] where 1000 < sum(x), sum(x) < 1001", lambda x: 1000 < x.sum() < 1001),
        ("x[1000] where class(x) != 5 init x[5] = 9", lambda x: x[5] <= x[:5].max() or x[5] <= x[6:].max()),
        ("x[2] where norm1(x) <= 1, x[0] * x[1] > 0.24", lambda x: x.norm(1) <= 1 and x.prod() > 0.24),
        ("x[9] where x in [0, 1], x[:-1] < x[1:], sum(x) > 8.9", lambda x: (x.diff() > 0).all() and x[-1] <= 1),
        ("x[], y[] where y = x + 1, abs(x) < 1, y * y > 3.9", lambda x, y: y == x + 1 and y * y > 3.9),
        ("x[], y[] where x in [0, 1], abs(y - x) <= 1, y * x > 1.9", lambda x, y: y - x <= 1 and x * y > 1.9),
        ("x[], y[] where x in [0, 1], y >= x, y * y < 0.01", lambda x, y: 0 <= x <= y < 0.1),
        ("x[2], y[2] where x in [0, 1], norm2(y - x) <= 1, sum(y) > 3.3", lambda x, y: (y - x).norm() <= 1 and y.sum() > 3.3),
        ("x[40] where x in [0, 1e-6], sum(x) >= 3.6e-5", lambda x: x.sum() >= 3.59e-5),
        ("x[40] where x in [0, 1], sum(1e-6 * x) >= 3.6e-5", lambda x: x.sum() >= 35.9),
        ("x[2] where x = [1, 2]", lambda x: x.tolist() == [1, 2]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_queries_with_no_model(text, check, solver):
    answer = ask(f"find {text}", solver=solver)
    assert answer.found and check(**answer.values)


def test_a_start_that_is_an_answer_is_returned_as_it_is():
    answer = ask("find x[3] where sum(x) > 1 init x[0] = 7, x[1:] = v", {"v": [1.5, 2.5]})
    assert answer.values["x"].tolist() == answer.start["x"].tolist() == [7, 1.5, 2.5]


def test_an_ordering_of_single_comparisons_is_a_domain():
    models, images = world()
    for c in (0, 4):
        p = ask(rising(28), {"N": models["N"], "nine": images[9], "c": c}).values["p"]
        assert (p.diff(dim=1) > 0).all() and (p.diff(dim=2) > 0).all()
        assert models["N"]((p + images[9]).clamp(0, 1)[None]).argmax() == c


def test_nothing_found_gives_the_closest_point_and_what_fails_there():
    began = time.perf_counter()
    answer = ask("find x[] where x * x >= 0.75, x in [-0.5, 0.5]", timeout=0.3, solver="lbfgsb")
    assert time.perf_counter() - began < 10 and answer.seconds >= 0.3
    assert (answer.status, answer.values["x"].abs()) == ("not_found", 0.5)
    assert answer.failures == [("x * x >= 0.75", 0.5)]


def test_a_rolled_up_comparison_is_still_reported_alone():
    bounds = (
        ", ".join(f"x[{i}] * 1 <= 9" for i in range(2))
        + ", "
        + ", ".join(f"y[{i}] >= {i}" for i in range(7))
    )
    answer = ask(f"def y: tanh(x) * 5.5 find x[7] where {bounds}", timeout=0.3)
    assert [failure.conjunct for failure in answer.failures] == ["y[6] >= 6"]


def test_contradictory_bounds_are_unsatisfiable():
    assert ask("find x[2] where x[0] > 1, x < 0").status == "unsatisfiable"
    assert ask("find x[] where x >= 1 or x <= -1, x in [-0.5, 0.5]").status == "unsatisfiable"


def test_an_answer_must_hold_for_one_sample_alone():
    answer = ask("find x[] where N(x) > 1", {"N": lambda x: x.tanh() + (len(x) > 1)}, timeout=0.3)
    assert not answer.found


def test_a_seed_repeats_a_run_and_nothing_is_changed():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    before, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        first, again, other = (
            ask("find z[4] where N(z).p[1] > 0.9", {"N": net}, seed=s) for s in (1, 1, 2)
        )
    assert torch.equal(first.values["z"], again.values["z"])
    assert not torch.equal(first.values["z"], other.values["z"])
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert (
        net.training
        and net[0].weight.grad is None
        and torch.equal(torch.get_rng_state(), random_state)
    )


def test_one_text_serves_bindings_of_other_types():
    for size, net in ((2, nn.Linear(2, 3)), (2, nn.Linear(2, 5).double()), (4, nn.Linear(4, 3))):
        answer = ask(
            'find z[n] where N(z)[0] > norm2(N.weight("bias")) return N(z)', {"N": net, "n": size}
        )
        assert (
            answer.returned[0].shape == net.bias.shape and answer.returned[0][0] > net.bias.norm()
        )


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("find z[4] where Net2(z) > 0", dl2c.SpecError, "unknown name `Net2`"),
        ("find z[4] where z > missing", dl2c.SpecError, "what is bound is N, P, c, name, v"),
        ("find z[5] where N(z) > 0", dl2c.SpecError, r"model N fails on a batch of shape \[5\]"),
        ("find z[4] where z > v", dl2c.SpecError, r"shapes \[2\] and \[4\] do not broadcast"),
        ("find z[4] where N(z).l9 > 0", dl2c.SpecError, "no layer l9; its layers are 0, 1, 2, 3"),
        (
            "find z[4] where z > name",
            dl2c.SpecError,
            "must be a model, a tensor or a number, not str",
        ),
        ("find z[4] where z > 0 init z > 1", dl2c.SpecError, "a start has the form"),
        ("find z[4] where forall t[]: z > t", dl2c.SpecError, "holds at every point"),
        ("eval v eval v", dl2c.SpecError, "only one query"),
        ("input x: real constraint c: x > 0", dl2c.SpecError, "has no query"),
        ("find z[4] where class(N(z)) = c", ValueError, "c must be from 0 to 2, but it holds 7"),
        ("find z[4] where P(z).p[0] > 0.5", ValueError, "declare it as `model P -> prob"),
        ("input w: real find z[] where z > w", TypeError, "the query is missing w"),
    ],
)
def test_faults_are_named(text, error, message):
    bindings = {"N": mlp(4, 3), "P": nn.Softmax(1), "v": torch.ones(2), "c": 7, "name": "text"}
    with pytest.raises(error, match=message):
        ask(text, bindings)


def test_an_interrupted_query_carries_its_closest_point():
    def progress(count):
        if count == 30:
            raise KeyboardInterrupt

    net = nn.Tanh()
    with pytest.raises(KeyboardInterrupt) as caught:
        ask("find x[] where x in [0, 2], N(x) > 1", {"N": net}, progress=progress)
    partial = caught.value.partial
    assert (partial.status, partial.evaluations, partial.values["x"]) == ("not_found", 30, 2)
    assert [failure.conjunct for failure in partial.failures] == ["N(x) > 1"] and net.training


def test_a_plateau_whose_slope_leads_away_from_the_answer():
    def saturated(x):
        level = x.mean(1)
        return torch.stack([0 * level, 1 + 0.01 * level - 9 * (level - 0.7).relu()], 1)

    assert ask("find x[200] where x in [0, 1], N(x)[0] >= N(x)[1]", {"N": saturated}).found


def test_a_narrow_well_among_outputs_of_a_small_scale():
    class Well(nn.Module):
        def forward(self, x):
            return 1e-4 * (1 + x.mean(1) - 40 * (0.1 - (x - 0.8).norm(dim=1)).relu())

    answer = ask("find x[4] where x in [0, 1], N(x) < 0", {"N": Well()})
    assert answer.found and answer.evaluations < 200


def test_another_value_for_an_unknown_that_an_equality_fixes_does_not_hold():
    answer = ask("find x[], y[] where x in [0, 1], y = x + 1")
    assert answer.holds_at(x=torch.tensor(0.5), y=torch.tensor(1.5))
    assert not answer.holds_at(y=torch.tensor(7.0))
