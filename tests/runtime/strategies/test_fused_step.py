"""The fused step is the eager one on a CPU and in Triton, and a wrong kernel is caught."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from dl2c_runtime.fast_path import FallbackWarning, FastPath
from dl2c_runtime.searching.history import TIERS
from dl2c_runtime.strategies import ascent, fused_step, step_loops
from helpers import INF, NAN, mlp, rule
from reference_projections import reference_projection

REGIONS = {
    "box": "normInf(z - x) <= e",
    "l1": "norm1(z - x) <= e",
    "l2": "norm2(z - x) <= e",
}
DECLARED = "model N -> real input x: real[n] input e: real"


@pytest.fixture(autouse=True)
def unproven(monkeypatch):
    for name, path in fused_step.PATHS.items():
        monkeypatch.setitem(fused_step.PATHS, name, FastPath(path.name))


def search(region, backend, model, x, e, goal="N(z) < 9", **options):
    formula = f"forall z[n]: {REGIONS[region]} and z in [0, 1] -> {goal}"
    c = rule(DECLARED, formula, backend).options(**{"steps": 5, "seed": 0} | options)
    return c(N=model, x=x, e=torch.as_tensor(e).to(x).expand(len(x))).witness["z"]


class Forgetful(set):
    def add(self, variant):
        """So that each launch is compared with the torch code, and raises if it differs."""


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize(
    ("backend", "size", "dtype"),
    [
        ("simd", 1, torch.float32),
        ("simd", 37, torch.float64),
        ("simd", 3000, torch.float32),
        ("triton", 530, torch.float32),
    ],
    indirect=["backend"],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_each_launch_agrees_with_the_torch_code(region, backend, size, dtype, monkeypatch):
    monkeypatch.setattr(fused_step, "TRITON_DEVICE", torch.empty(0).device.type)
    for path in fused_step.PATHS.values():
        path.trusted = Forgetful()
    lanes, before = 3 if backend == "triton" else 19, TIERS["torch"]
    net, x = mlp(size, 1).to(dtype), torch.rand(lanes, size, dtype=dtype).round(decimals=1)
    e, sloped = 10 ** torch.linspace(1, -3, lanes), torch.arange(lanes)[:, None] != 1
    if backend == "simd":
        e[2:5], x[5, 0], x[6, 0] = torch.tensor([0, INF, NAN]), NAN, 1.001
    search(region, backend, lambda z: net(z) * sloped, x, e, steps=5 if size != 530 else 4)
    assert TIERS["torch"] == before


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("step_size", [None, 0.03])
def test_a_fused_search_ends_where_an_eager_one_does(region, step_size):
    given, before = (mlp(9, 1).forward, torch.rand(11, 9), 0.4, "N(z) < -9"), TIERS["fused"]
    fused, eager = (search(region, x, *given, step_size=step_size) for x in ("simd", "torch"))
    assert TIERS["fused"] == before + 5
    torch.testing.assert_close(fused, eager)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("size", [1, 2, 7, 300])
def test_the_kernels_projection_is_exact_and_inside(norm, size):
    lanes = 64
    centre = torch.cat([torch.rand(32, size) * 1.4 - 0.2, torch.randint(3, [32, size]) / 2])
    points = centre + torch.randn(lanes, size) * 10 ** (5 * torch.rand(lanes, 1) - 2)
    lower, upper = (torch.where(torch.rand(lanes, size) < 0.8, *x) for x in ((0, -9.0), (1, 9.0)))
    radius = 1.01 * (centre.clamp(lower, upper) - centre).norm(norm, 1, keepdim=True)
    radius += 10 ** (3 * torch.rand(lanes, 1) - 2)
    inner, eps = fused_step.Ball(centre, radius, norm).inner_radius, torch.finfo().eps
    settings, sizes = (
        torch.tensor([1, 0, 1e38, eps / 2 * (1 + eps)]),
        torch.cat([inner, 0 * inner], 1),
    )
    step = fused_step.FusedStep("step_loops", norm, settings, lower, upper, centre, sizes)
    state = ascent.steering.State(*torch.ones(5, lanes))  # with no reach, it only projects
    found = step(points, torch.ones(lanes), points * 0 + 1, torch.rand(2, lanes, size), state, True)

    assert (lower <= found).all() and (found <= upper).all()
    for offsets in (found - centre, found.double() - centre):
        assert (offsets.norm(norm, 1, keepdim=True) <= radius).all()
    for point, *parts in zip(found, points, lower, upper, centre, radius, strict=True):
        expected = reference_projection(*(x.double().numpy() for x in parts), norm)
        np.testing.assert_allclose(point, expected, atol=5e-5 * parts[-1].item() + 2e-7)


@pytest.mark.parametrize("region", ["box", "l2"])
@pytest.mark.parametrize("fault", ["is wrong", "fails"])
def test_a_bad_kernel_is_caught(region, fault, monkeypatch):
    def bad(tensors, *rest, launch=step_loops.launch):
        if fault == "fails":
            raise OSError("no compiler")
        launch(tensors, *rest)
        tensors[0][2, 3] += 0.01

    monkeypatch.setattr(step_loops, "launch", bad)
    given = mlp(9, 1).forward, torch.rand(11, 9), 0.4
    with pytest.raises(RuntimeError, match="kernel for a search's step"):
        search(region, "simd", *given)
    with warnings.catch_warnings(record=True, action="always") as seen:
        found = [search(region, "auto", *given) for _ in range(2)]
    assert [x.category for x in seen] == [FallbackWarning]
    torch.testing.assert_close(found, [search(region, "torch", *given)] * 2)


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from dl2c_runtime.stages.kernel import OPTIONS
from dl2c_runtime.strategies.step_triton import kernel

for real, norm in (("fp32", 0), ("fp32", 1), ("fp32", 2), ("fp64", 2)):
    types = dict.fromkeys(kernel.arg_names, "*" + real)
    types |= {"count": "i32", "renews_noise": "i32", "norm": "constexpr"}
    source = triton.compiler.ASTSource(kernel, types, {"norm": norm})
    assert triton.compile(source, GPUTarget("cuda", 90, 32), OPTIONS).asm["cubin"]
"""


def test_the_kernel_compiles_for_sm_90():
    pytest.importorskip("triton")
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", COMPILE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


class Bytes(torch.nn.Module):
    def dl2c_input_dtypes(self, arguments):
        return [torch.uint8]

    def forward(self, z):
        return -z.to(torch.uint8).float().sum(1)


@pytest.mark.parametrize(("norm", "most"), [("norm1", 2), ("norm2", 4)])
def test_steps_in_a_ball_keep_to_whole_numbers_for_a_model_that_takes_them(norm, most):
    """A point with fractions would be truncated to one outside the ball."""
    formula = f"forall z[30]: {norm}(z - x) <= 2 -> N(z) <= {most} - sum(x)"
    constraint = rule("model N -> real input x: real[30]", formula, "auto").options(seed=0)
    result = constraint(N=Bytes(), x=torch.full((8, 30), 9.0))
    assert result.satisfied.all() and not result.witness["z"].frac().any()
