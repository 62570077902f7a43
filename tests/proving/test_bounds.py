"""Every operation's intervals and linear bounds hold what it computes, in float32 and float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dl2c.proving.bounding import activations
from dl2c.proving.bounding.aten_arithmetic import CURVES, SOFTPLUS
from dl2c.proving.bounding.exact_values import Exact, Level
from dl2c.proving.bounding.quantities import SearchedElements
from dl2c.proving.bounding.relaxation import Computation, Relaxation
from dl2c.proving.bounding.rounding_errors import Arithmetic
from dl2c.proving.bounding.tensors import Bounded, bounded
from dl2c.proving.bounding.translation import translated
from dl2c.proving.narrowing import bound_in_turn, untuned_bound
from dl2c.proving.tuning import Tuning
from dl2c_runtime.network.recording import record
from dl2c_runtime.regions.box import Box

SIZE, CPU = 16, torch.device("cpu")
ORDER = torch.tensor([3, 3, 0, 15, 7])


class Image(nn.Sequential):
    def forward(self, x):
        return super().forward(x.view(-1, 1, 4, 4))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)

    def forward(self, x):
        return self.layer(x.view(-1, 4, 4))


class Slope(nn.Module):
    def __init__(self, *layers, width=6):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(SIZE, width), *layers, nn.LazyLinear(1))
        self.net.eval()(torch.zeros(1, SIZE))

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.net(x).sum(), x)[0]


def mlp(*middle):
    return nn.Sequential(nn.Linear(SIZE, 12), *middle, nn.Linear(12, 12), *middle, nn.Linear(12, 3))


def rotated(x):
    image = torch.linspace(-3, 3, 25).sin().to(x).view(1, 1, 5, 5).expand(len(x), -1, -1, -1)
    return F.grid_sample(image, x.view(-1, 2, 4, 2) / 3, align_corners=False)


UNARY = "abs neg exp expm1 sigmoid tanh erf atan sin cos square relu floor ceil round trunc sign"
CASES = {name: getattr(torch, name) for name in UNARY.split()}
CASES |= {
    name: lambda x, name=name: getattr(torch, name)(x.abs() + 0.01)
    for name in ["log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal"]
}
ACTIVATIONS = (
    "gelu silu mish elu selu celu softplus leaky_relu relu6 hardswish hardsigmoid logsigmoid"
)
CASES |= {name: getattr(F, name) for name in ACTIVATIONS.split()}
CASES |= {
    "tan": lambda x: (x / 40).tan(),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "steep softplus": lambda x: F.softplus(x, 3, 2),
    "powers": lambda x: x**3 - x**4 + (x.abs() + 1) ** -1.5 + 2**x + (x.abs() + 1) ** x.sin(),
    "arithmetic": lambda x: (1 - x[:, :8]) * x[:, 8:] / (x[:, :8] ** 2 + 0.5) - 0.1 * x[:, 4:12],
    "sums": lambda x: x.view(-1, 4, 4).sum(1) + x.view(-1, 4, 4).mean(2) + x.cumsum(1)[:, -4:],
    "extremes": lambda x: x[:, :7].amax(1) - x.min(1).values + torch.maximum(x[:, 0], x[:, 1]),
    "clamp": lambda x: x.clamp(-0.3, 0.7) + x.clamp(max=0.1) + x.clamp(min=x.flip(1)),
    "norms": lambda x: x.norm(2, 1) + x.norm(1, 1) - x.norm(torch.inf, 1),
    "where": lambda x: x.where((x > 0.2) & ~(x.flip(1) <= x), 1 - x) + (x >= 0).any(1, True),
    "masks": lambda x: x.masked_fill(torch.arange(SIZE) % 3 == 0, 2.0) * (x.floor() != 1),
    "integers": lambda x: (x.long() * 3 + 1) % 4 + x.round().long() // 2,
    "remainder": lambda x: x % 0.7,
    "atan2": lambda x: torch.atan2(x[:, :8], x[:, 8:]),
    "sort": lambda x: x.view(-1, 4, 4).sort(1, descending=True).values,
    "lookup": lambda x: x.gather(1, x[:, :5].argmax(1, True)) + x.argmin(1, True),
    "embedding": lambda x: F.embedding(x.clamp(0, 3).long(), torch.eye(4).to(x)),
    "moves": lambda x: torch.cat(
        [x[:, ORDER], F.pad(x.roll(2, 1), (1, 2), value=3.0), x.relu()], 1
    ),
    "scatter": lambda x: x[:, :4].scatter_add(1, (ORDER % 4).expand(len(x), -1), x[:, 5:10]),
    "matrices": lambda x: (
        x.view(-1, 4, 4) @ x.view(-1, 4, 4).mT + torch.ones(4, 4).to(x).triu() @ x.view(-1, 4, 4)
    ),
    "softmax": lambda x: x[:, :5].softmax(1),
    "softmax of two": lambda x: x.view(-1, 2, 8).softmax(1),
    "log softmax": lambda x: x[:, :7].log_softmax(1) + x.logsumexp(1, True),
    "grid": rotated,
    "dense": mlp(nn.ReLU()),
    "smooth": mlp(nn.Tanh()),
    "normed": mlp(nn.LayerNorm(12), nn.PReLU(), nn.BatchNorm1d(12)),
    "weight norm": nn.utils.parametrizations.weight_norm(nn.Linear(SIZE, 4)),
    "convolutions": Image(
        nn.Conv2d(1, 1, (2, 3), (1, 2), (1, 2)),
        nn.Conv2d(1, 4, 3, 1, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.Conv2d(4, 2, 2, 2, groups=2),
        nn.ConvTranspose2d(2, 1, 3, 2),
    ),
    "strides": Image(nn.Conv2d(1, 2, 1, 3, 2), nn.Conv2d(2, 2, 2, 2)),
    "pooling": Image(
        nn.Conv2d(1, 2, 1),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 1),
        nn.AdaptiveAvgPool2d(1),
    ),
    "resizing": Image(
        nn.ReflectionPad2d(1),
        nn.Upsample((7, 7)),
        nn.Upsample((9, 9), mode="bilinear"),
        nn.AdaptiveMaxPool2d(3),
    ),
    "groups": Image(nn.Conv2d(1, 4, 1), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)),
    "even attention": lambda x: F.scaled_dot_product_attention(*[x.view(-1, 1, 4, 4)] * 3, scale=0),
    "attention": Attention(),
}
CASES |= {
    f"slope of {kind.__name__}": Slope(kind())
    for kind in (nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.Softplus, nn.SiLU, nn.GELU)
}
CASES |= {
    "slope of ELU": Slope(nn.ELU()),
    "slope of SELU": Slope(nn.SELU()),
    "slope of ELU in place": Slope(nn.ELU(0.5, inplace=True)),
    "slope of CELU": Slope(nn.CELU(2.0)),
    "slope of Hardtanh": Slope(nn.Hardtanh(-0.5, 2)),
    "slope of Softmax": Slope(nn.Softmax(1)),
    "slope of LogSoftmax": Slope(nn.LogSoftmax(1)),
    "slope of BatchNorm": Slope(nn.BatchNorm1d(6), nn.Tanh(), nn.BatchNorm1d(6, affine=False)),
    "slope of convolutions": Slope(
        Image(nn.Conv2d(1, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Tanh()),
        *(nn.ConvTranspose2d(4, 2, 2, 2, groups=2), nn.Tanh(), nn.Flatten()),
        width=SIZE,
    ),
    "slope of pooling": Slope(
        Image(nn.AvgPool2d(2, 1, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Tanh(), nn.Flatten()),
        width=SIZE,
    ),
}


def finished(work):
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value


def check(name, dtype):
    """Returns the widths of the bounds at a single point, which only rounding leaves."""
    torch.manual_seed(0)
    function = copy.deepcopy(CASES[name])
    for part in function.eval().modules() if isinstance(function, nn.Module) else ():
        for tensor in (*part.parameters(False), *part.buffers(False)):
            if tensor.is_floating_point():
                tensor.data = torch.rand_like(tensor) + (0.2 if tensor.ndim == 1 else -0.5)
    with torch.enable_grad():
        recording, constants = record(lambda xs: [function(*xs)], [torch.zeros(1, SIZE)])
    source = SearchedElements(SIZE)
    given = [Exact(tuple(x.shape), x.dtype, Level.CONSTANT) for x in constants]
    (result,), _ = translated(recording, [Bounded(source, (1, SIZE), torch.float32)], given, CPU)
    target = bounded(result).quantity
    computation = Computation([target], source)
    exacts = computation.recipes(dict(zip(given, constants, strict=True)), CPU)
    fixed = Relaxation(computation, Arithmetic(dtype, CPU, torch.float32, 1000), exacts)

    radii = torch.tensor([0, 1e-6, 1e-3, 0.02, 0.2, 0.2, 1, 1, 3, 10])[:, None]
    centres = torch.randn(len(radii), SIZE) * 1.5
    lower, upper = (centres + side * radii * torch.rand_like(centres) for side in (-1, 1))
    at = fixed.with_intervals().child().with_intervals().child(torch.zeros(len(radii)).long())
    at.bounds[source] = Box(lower.to(dtype), upper.to(dtype))
    finished(bound_in_turn(at, {}, untuned_bound))
    rows = torch.randn(len(radii), 4, target.size, dtype=dtype)
    linear = at.linear_bound(target, rows)
    tuned = finished(Tuning(at, target, rows, {}).improve(3, 0.3)).value

    shares = torch.rand(len(radii), 300, SIZE)
    shares[:, ::3] = shares[:, ::3].round()
    points = torch.lerp(lower[:, None], upper[:, None], shares)
    if linear.slopes is not None:
        points = torch.cat([points, at.top(linear).nan_to_num(0.0).float()], 1)
    points = points.clamp(lower[:, None], upper[:, None])
    precise = copy.deepcopy(function).double() if isinstance(function, nn.Module) else function
    for values in (function(points.flatten(0, 1)), precise(points.flatten(0, 1).double())):
        values = values.reshape(*points.shape[:2], -1).double()
        assert not (values < at[target].lower[:, None]).any()
        assert not (values > at[target].upper[:, None]).any()
        reached = (rows.double() @ values.mT).amax(2)
        assert not (reached > linear.value).any() and not (reached > tuned).any()
    assert linear.value[:5].isfinite().all()
    return (at[target].upper - at[target].lower)[0] / (1 + values[0, 0].abs())


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_bounds_hold_every_point_and_are_tight_at_one(name):
    for dtype in (torch.float32, torch.float64):
        assert check(name, dtype).max() < (
            0.2 if name in ("attention", "groups", "normed", "steep softplus") else 5e-3
        )


@pytest.mark.parametrize("name", ["dense", "tanh"])
@torch.no_grad()
def test_a_bound_that_is_broken_on_purpose_is_noticed(name, monkeypatch):
    kind = activations.Relu if name == "dense" else activations.Curved
    right = kind.lines

    def wrong(self, at):
        lines = right(self, at)
        return lines._replace(added_offset=lines.added_offset * 0.3)

    monkeypatch.setattr(kind, "lines", wrong)
    with pytest.raises(AssertionError):
        check(name, torch.float64)


RISING = {name: x for name, x in (CURVES | {"softplus": SOFTPLUS}).items() if x.rises}


@pytest.mark.parametrize("name", RISING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_ends_of_an_interval_bound_a_rising_curve(name, dtype):
    sizes = torch.cat([torch.logspace(-40, 29, 24), torch.arange(0.0, 20)])
    ends = torch.combinations(torch.cat([sizes, -sizes]).sort()[0], with_replacement=True)
    lower, upper = ends.T[:, None]
    source = SearchedElements(len(ends))
    curved = Bounded(source, (source.size,), torch.float32).curved(RISING[name]).quantity
    at = Relaxation(Computation([curved], source), Arithmetic(dtype, CPU, torch.float32), {})
    at.bounds[source] = Box(lower.to(dtype), upper.to(dtype))
    least, most = curved.bounds(at)
    points = torch.lerp(lower, upper, torch.linspace(0, 1, 201)[:, None]).clamp(lower, upper)
    function = getattr(torch, name, F.softplus)
    for values in (function(points), function(points.double())):
        assert ((least <= values) & (values <= most)).all()
    at.bounds[source] = Box(lower.to(dtype) * torch.nan, upper.to(dtype))
    assert all(end.isnan().all() for end in curved.bounds(at))
