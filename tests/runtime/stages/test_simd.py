"""What is particular to loop kernels: lanes, threads, layouts, and their own exp and log."""

import gc

import pytest
import torch

import dl2c
from helpers import EXAMPLES, INF, NAN, identity, rule


def through_a_kernel(term, x):
    seen = []
    c = rule("model Probe -> real input x: real", f"Probe({term}) <= 0", "simd")
    c(Probe=lambda value: seen.append(value) or value, x=x)
    return seen[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["exp", "log"])
def test_exp_and_log_over_every_magnitude(name, dtype):
    limits = torch.finfo(dtype)
    span = torch.tensor([limits.tiny * limits.eps, limits.max], dtype=torch.float64).log()
    exponents = torch.linspace(span[0] - 2, span[1] + 2, 20_001, dtype=torch.float64)
    special = torch.tensor([0, -0.0, 1, -1, INF, -INF, NAN, limits.max, -limits.max], dtype=dtype)
    near = torch.randn(20_000, dtype=torch.float64) * torch.logspace(-9, 0, 20_000)
    x = torch.cat([exponents, near])
    x = torch.cat([(x if name == "exp" else x.exp()).to(dtype), special])
    found, expected = through_a_kernel(f"{name}(x)", x), getattr(x.double(), name)().to(dtype)
    tolerances = {"rtol": 2 * limits.eps, "atol": limits.tiny * limits.eps}
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sin_and_cos_over_every_magnitude(name):
    zeros = torch.arange(-9999, 9999, dtype=torch.float64) * 37 * torch.pi / 2
    x = torch.cat([torch.randn(40_000) * torch.logspace(-9, 9, 40_000), zeros.float()])
    found, expected = through_a_kernel(f"{name}(x)", x), getattr(x.double(), name)().float()
    torch.testing.assert_close(found, expected, rtol=2 * torch.finfo().eps, atol=0)
    assert found.abs().max() <= 1


@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 31])
def test_every_remainder_of_samples_and_elements(length):
    c = rule("input v: real[T] input m: bool[T] input k: int[T]", "v[m] * k[m] <= 0", "simd")
    for batch in (1, 7, 8, 9, 17, 33):
        v, k = torch.randint(-9, 9, [2, length, batch]).mT  # neither is contiguous
        m = torch.rand(batch, length) < 0.7
        out, gradients = c.value_and_grad(v=v.float(), m=m, k=k)
        assert torch.equal(out.loss, ((v * k).relu() * m).sum(1).float())
        assert torch.equal(gradients["v"], (k * (v * k > 0) * m).float())


def test_a_sample_has_one_result_whatever_the_batch_and_the_threads():
    c, x = dl2c.load(EXAMPLES / "groups.dl2", backend="simd").one_group, torch.randn(1003, 100) * 3
    alone = torch.cat([c.value_and_grad(N=identity, x=rows)[1]["x"] for rows in x.split(5)])
    torch.set_num_threads(3)
    try:
        assert torch.equal(c.value_and_grad(N=identity, x=x)[1]["x"], alone)
    finally:
        torch.set_num_threads(1)


def test_a_long_sum_is_as_precise_as_torchs():
    x = torch.full([8, 200_000], 0.1)
    loss = rule("input x: real[T]", "x <= 0", "simd")(x=x).loss
    torch.testing.assert_close(loss, x.sum(1), rtol=1e-6, atol=0)


def test_kernels_are_freed_safely():
    for bound in range(3):
        assert dl2c.compile(f"input x: real constraint c: x <= {bound}").c(x=torch.ones(1)).loss < 2
        gc.collect()


def test_a_transform_gets_torch_code():
    c, x = rule("input x: real[2]", "x <= 0", "auto"), torch.tensor([[[1.0, 2]], [[3, -4]]])
    assert torch.vmap(lambda own: c(x=own).loss)(x).tolist() == [[3], [3]]
