"""Triton kernels for large samples: right in the interpreter, and laid out to fill a GPU."""

from unittest import mock

import pytest
import torch

import dl2c
import terms
from dl2c.backend import spread_text
from dl2c_runtime import torch_internals
from dl2c_runtime.stages import kernel, run
from helpers import rule
from large_samples import LARGE_SAMPLES

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def grids(monkeypatch):
    """The grid of each launch."""
    seen, launch = [], kernel.Kernel.launch
    monkeypatch.setattr(kernel.Kernel, "launch", lambda *x: seen.append(x[1]) or launch(*x))
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield seen


@pytest.fixture
def always_spread(monkeypatch):
    monkeypatch.setattr(spread_text, "LARGE", 0)
    monkeypatch.setattr(spread_text, "_MOST_PARTS", 4)  # the interpreter is slow
    monkeypatch.setattr(kernel, "FEW_TRIPS", -1)


def compiled(declarations, formula):
    return dl2c.compile(f"{declarations} constraint c: {formula}", backend="triton").c


def on_a_gpu(c, **shapes):
    """A call on tensors with no memory, laid out as for a GPU."""
    env = c.signature.bind("c", {k: torch.empty(s, device="meta") for k, s in shapes.items()})
    env.backend = "triton"
    with mock.patch.object(torch_internals, "are_plain", return_value=True):
        return run.Run(c.plan.stages[-1], env)


@pytest.mark.parametrize("text", list(terms.TERMS)[2::3])
def test_a_term_in_a_spread_kernel(text, always_spread, grids):
    data, shared = terms.inputs(batch=2)
    leaves = {name: x.requires_grad_() for name, x in data.items() if x.is_floating_point()}
    expected = (terms.reference(text, data, shared) - 0.01).abs().reshape(2, -1).sum(1)
    out, found = compiled(terms.DECLARATIONS, f"{text} = 0.01").value_and_grad(**data, **shared)
    wanted = torch.autograd.grad(expected.sum(), [leaves[k] for k in found], materialize_grads=True)
    torch.testing.assert_close(
        (out.loss, *found.values()), (expected, *wanted), rtol=1e-4, atol=1e-4
    )
    assert grids and all(programs > 1 for _, programs in grids)


@pytest.mark.parametrize("length", ["T", 4200])
def test_long_reductions_are_taken_in_parts(length, always_spread):
    seen, v = [], torch.randn(2, 3, 4200, dtype=torch.float64, requires_grad=True)
    term = "max(v, axis=1) * sum(v * v, 1) + min(v) + sum(max(v, axis=0))"
    term += " + real(forall t in v: t > -3.5)"
    c = compiled(f"model Probe -> real input v: real[3, {length}]", f"Probe({term}) <= 0")
    c(Probe=lambda x: seen.append(x) or x[:, 0], v=v)
    rest = v.amin((1, 2)) + v.amax(1).sum(1) + (v > -3.5).all((1, 2))
    expected, seed = v.amax(2) * (v * v).sum(2) + rest[:, None], torch.randn(2, 3).double()
    torch.testing.assert_close(seen[0], expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, v, seed) for x in (seen[0], expected)))
    assert c.plan.stages[0].tier.name == "triton"


@pytest.mark.parametrize("few_trips", [-1, 1000])
def test_a_batch_with_much_scratch_is_launched_in_slices(few_trips, monkeypatch, grids):
    monkeypatch.setattr(spread_text, "_MOST_PARTS", 1)
    monkeypatch.setattr(kernel, "FEW_TRIPS", few_trips)
    monkeypatch.setattr(kernel, "MOST_SCRATCH", 50)
    c = compiled("input v: real[T, 3] param w: real[3]", "sum(v, 1) * sum(v * w, 1) <= 0")
    v, w = torch.randn(7, 9, 3, requires_grad=True), torch.randn(3)
    expected = (v.sum(2) * (v @ w)).relu().sum(1)
    out, found = c.value_and_grad(v=v, w=w)
    torch.testing.assert_close(out.loss, expected)
    torch.testing.assert_close(found["v"], torch.autograd.grad(expected.sum(), v)[0])
    assert len(grids) >= 4


@pytest.mark.parametrize(("declaration", "formula", "shape"), LARGE_SAMPLES)
def test_no_program_walks_a_large_sample_alone(declaration, formula, shape):
    call = on_a_gpu(rule(declaration, formula, "triton"), v=shape)
    layout = call.kernel.layout(call)
    assert layout.wins and layout.programs * shape[0] >= 1024
    assert layout.trips <= 600 + 4 * call.footprint // (1024 * layout.programs)


def test_a_long_thin_reduction_is_not_expected_to_win():
    call = on_a_gpu(rule("input v: real[R, T]", "sum(v, 1) <= 0", "triton"), v=[1, 2, 10**7])
    assert not call.kernel.layout(call).wins


def test_a_large_matrix_product_is_left_to_torch():
    c = rule("input v: real[512, 768] input w: real[768, 768]", "v @ w <= 0", "triton")
    assert on_a_gpu(c, v=[2, 512, 768], w=[2, 768, 768]).kernel is None


@pytest.mark.parametrize(
    ("declaration", "lengths"),
    [("real[256] input w: real[50000]", "256 50000"), ("real[T] input w: real[K]", "T K")],
)
def test_a_loop_bound_past_32_bits_is_left_to_torch(declaration, lengths):
    short, long = lengths.split()
    over = f"i in range({short}), j in range({short}), k in range({long})"
    formula = f"forall {over}: v[i] <= w[k] or v[j] <= w[k]"
    c = rule(f"input v: {declaration}", formula, "triton")
    assert on_a_gpu(c, v=[1, 256], w=[1, 50000]).kernel is None
    assert "too large" in c.plan.stages[-1].tier.reason
