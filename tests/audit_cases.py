"""Random rules, regions, names and models, each with the truth on a dense grid.

python tests/audit_cases.py 1000    # the share of violated samples that audits miss
"""

import itertools
import random
import sys
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

import dl2c

SAMPLES = 24
# Names that the search has a use for too.
NAMES = "score rate last stride left bounded margin softness slack loss satisfied batch device dtype backend runner open fixed best noise lower upper holds fires argument"


def line(low, high, count):
    return torch.linspace(low, high, count)


def grid(*axes):
    return torch.cartesian_prod(*(torch.as_tensor(axis, dtype=torch.float32) for axis in axes))


def around(offsets):
    return lambda x: x[:, None] + offsets


def placed(columns, values):
    def points(x):
        z = x[:, None].repeat(1, len(values), 1)
        z[:, :, columns] = values
        return z

    return points


def where(points, condition):
    return points[condition(*points.T)]


CUBE, SQUARE, UNIT = (
    grid(*[line(-0.999, 0.999, 21)] * 3),
    grid(*[line(-1, 1, 61)] * 2),
    line(0, 1, 21),
)
FAR = torch.cat([line(0, 4, 400), torch.logspace(0.6, 3, 300)])
# Each has the variable, its region, and points of that region for each sample.
REGIONS = {
    "box": ("z[3]", "normInf(z - x) <= 0.4", around(0.4 * CUBE)),
    "square": ("z[3]", "z[:2] in [-1, 1] and z[2] = x[2]", placed([0, 1], SQUARE)),
    "l2": ("z[3]", "norm2(z - x) <= 0.6", around(0.6 * CUBE[CUBE.norm(dim=1) < 1])),
    "l1": ("z[3]", "norm1(z - x) <= 0.8", around(0.8 * CUBE[CUBE.norm(1, dim=1) < 1])),
    "rising": ("z[3]", "z[0] >= x[0] and z[1:] = x[1:]", around(grid(FAR, [0], [0]))),
    "open": ("z[3]", "z[:2] = x[:2]", placed([2], torch.cat([FAR, -FAR])[:, None])),
    "binary": ("z[3]", "z[0] = x[0] and z[1] in [-1, 1] and (z[2] = 0 or z[2] = 1)", placed([1, 2], grid(line(-1, 1, 401), [0, 1]))),
    "integers": ("int z[3]", "z in [-2, 2]", placed([0, 1, 2], grid(*[range(-2, 3)] * 3))),
    "many integers": ("int z[3]", "z[:2] in [-40, 40] and z[2] = 0", placed([0, 1, 2], grid(range(-40, 41), range(-40, 41), [0]))),
    "one-hot": ("z[3]", "z in {0, 1} and sum(z) = 1", placed([0, 1, 2], torch.eye(3))),
    "shares": ("z[3]", "z >= 0 and sum(z) = 1", placed([0, 1, 2], where(grid(*[line(0, 1, 33)] * 3), lambda a, b, c: a + b + c == 1))),
    "order": ("z[3]", "z in [0, 1] and z[:-1] < z[1:]", placed([0, 1, 2], where(grid(UNIT, UNIT, UNIT), lambda a, b, c: (a < b) & (b < c)))),
    "union": ("z[3]", "(all(z[:2] in [-1, -0.6]) or all(z[:2] in [0.5, 1])) and z[2] = x[2]", placed([0, 1], where(SQUARE, lambda a, b: (a.maximum(b) <= -0.6) | (a.minimum(b) >= 0.5)))),
    "sparse": ("z[3]", "z in [-1, 1] and sum(z != x) <= 1", lambda x: torch.cat([placed([i], line(-1, 1, 201)[:, None])(x) for i in range(3)], 1)),
    "slanted": ("z[3]", "z[:2] in [-1, 1] and z[2] = x[2] and z[0] + 2 * z[1] <= -1.5", placed([0, 1], where(SQUARE, lambda a, b: a + 2 * b < -1.501))),
    "ring": ("z[3]", "z[2] = x[2] and norm2(z[:2]) in [0.8, 0.9]", placed([0, 1], where(SQUARE, lambda a, b: (a.hypot(b) - 0.85).abs() < 0.049))),
}  # fmt: skip
# Each has its text, and by how much the model's outputs at z and at x exceed the bound `t`.
RULES = {
    "cap": ("N(z)[0] <= t", lambda z, x: z[..., 0]),
    "monotone": ("N(z)[0] >= N(x)[0] - t", lambda z, x: x[..., 0] - z[..., 0]),
    "alike": ("abs(N(z) - N(x)) <= t", lambda z, x: (z - x).abs().amax(-1)),
    "either": ("N(z)[0] <= t or N(z)[1] <= t", lambda z, x: z.amin(-1)),
    "implied": ("N(z)[1] >= N(x)[1] -> N(z)[0] <= t", lambda z, x: z[..., 0].where(z[..., 1] > x[..., 1] + 1e-4, -9)),
}  # fmt: skip


def network(activation):
    net = nn.Sequential(
        nn.Linear(3, 12), activation, nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 2)
    )
    for weight in net.parameters():
        weight.data *= 2.5
    return net


def stumps():
    """Sums of boxes, in NumPy, as a tree ensemble is."""
    cuts, signs, values = (
        x.numpy() for x in (2 * torch.rand(20, 3) - 1, torch.randn(20, 3), torch.randn(20, 2))
    )
    return lambda z: torch.tensor(((z.numpy()[:, None] - cuts) * signs > -0.2).all(2) @ values)


def wrapped(wrapper):
    net = network(nn.ReLU())
    return lambda z: wrapper(net, z)


MODELS = {
    "smooth": lambda: network(nn.Tanh()),
    "kinked": lambda: network(nn.ReLU()),
    "flat": lambda: wrapped(lambda net, z: (net(z) - 0.3).relu()),
    "saturated": lambda: wrapped(lambda net, z: (30 * net(z)).softmax(1)),
    "stepped": lambda: wrapped(lambda net, z: net((4 * z).round() / 4)),
    "no_grad": lambda: wrapped(torch.no_grad()(lambda net, z: net(z))),
    "untraceable": lambda: wrapped(lambda net, z: net(torch.tensor(z.tolist())).detach()),
    "trees": stumps,
}


class Case(NamedTuple):
    kinds: tuple[str, ...]
    text: str
    model: object
    x: torch.Tensor
    t: torch.Tensor
    is_violated: torch.Tensor  # at some point of the grid


def draw(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kinds = tuple(rng.choice(list(table)) for table in (REGIONS, RULES, MODELS))
    (variable, region, points), (formula, excess) = REGIONS[kinds[0]], RULES[kinds[1]]
    model, x = MODELS[kinds[2]](), 2 * torch.rand(SAMPLES, 3) - 1
    with torch.no_grad():
        z = points(x)
        values = excess(model(z.flatten(0, 1)).view(SAMPLES, -1, 2), model(x)[:, None])
    # Most bounds lie just under the worst value, so that few points break them.
    worst, usual = values.amax(1), values.where(values > -9, torch.nan).nanmedian(1).values
    t = (worst - (worst - usual) * (0.3 * torch.rand(SAMPLES) - 0.05) - 1e-4).nan_to_num()
    first, second, third = rng.sample(NAMES.split(), 3)
    text = f"""
        model N -> real[2]  input x: real[3]  input t: real
        def {first}(v): N(real(v))  def {second}: t + 0  def {third}(z): {region}
        constraint c: forall {variable}: {third}(z) -> {formula.replace("N(", f"{first}(").replace(" t", f" {second}")}
    """
    return Case(kinds, text, model, x, t, worst > t + 5e-5)


def misses(case):
    """How many violated samples an audit calls satisfied. Each of its witnesses is checked too."""
    rule = dl2c.compile(case.text, backend="torch").c
    found = dl2c.audit(rule, {"x": case.x, "t": case.t}, N=case.model, worst=SAMPLES)["c"]
    (_, region, _), (formula, _) = REGIONS[case.kinds[0]], RULES[case.kinds[1]]
    plain = f"model N -> real[2] input x, z: real[3] input t: real constraint c: {region} -> all({formula})"
    refuted = [own.index for own in found.worst]
    if refuted:
        z = torch.stack([own.witness["z"].float() for own in found.worst])
        # The model's own rounding may change with the batch.
        given = {"x": case.x[refuted], "t": case.t[refuted] - 1e-4, "z": z}
        assert dl2c.compile(plain, backend="torch").c(
            N=case.model, **given
        ).satisfied.float().mean() <= 0.1 * ("->" in formula), case.kinds
    return int(case.is_violated.sum() - case.is_violated[refuted].sum())


if __name__ == "__main__":
    violated, missed = Counter(), Counter()
    for case in map(draw, range(int(sys.argv[1]))):
        count = misses(case)
        for kind in ("all", *case.kinds):
            violated[kind] += int(case.is_violated.sum())
            missed[kind] += count
    for kind in filter(violated.get, itertools.chain(REGIONS, RULES, MODELS, ["all"])):
        print(
            f"{kind:<14}{missed[kind]:>6} of {violated[kind]:>6}{missed[kind] / violated[kind]:>8.2%}"
        )
