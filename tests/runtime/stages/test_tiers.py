"""Which code runs a stage: when a kernel takes over, and what happens if it is wrong or absent."""

import itertools
import time
import warnings
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dl2c
from dl2c_runtime.fast_path import FallbackWarning, FastPath
from dl2c_runtime.stages import kernel, loops, run, tiers
from dl2c_runtime.stages.simd import language, machine
from helpers import rule

SPEC = "input x: real[3] constraint c: exp(x) <= 2"
KINDS = {"simd": loops.Loops, "triton": kernel.Kernel}


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    """A kind of kernel, which `auto` takes from the first call."""
    on_gpu = request.param == "triton" and torch.cuda.is_available()
    if request.param == "triton":
        pytest.importorskip("triton")
        monkeypatch.setattr(tiers, "TRITON_PRICE", 0)
        if not on_gpu:
            monkeypatch.setattr(tiers, "_on_cpu", tiers._in_triton)
    with torch.device("cuda" if on_gpu else "cpu"):
        yield request.param


def check_calls(c):
    for _ in range(2):
        x = torch.randn(40, 3, requires_grad=True)
        out, over = c(x=x), x.exp() > 2
        out.loss.sum().backward()
        truth = (x.exp() - 2).relu().sum(1), ~over.any(1), x.exp() * over
        torch.testing.assert_close((out.loss, out.satisfied, x.grad), truth)
        torch.testing.assert_close(
            c(x=x.detach().double()).loss, truth[0].double(), rtol=1e-5, atol=1e-5
        )


def check_falls_back(kind, cause):
    c = dl2c.compile(SPEC).c
    with pytest.warns(FallbackWarning, match=cause) as caught:
        check_calls(c)
    tier = c.plan.stages[0].tier
    assert len(caught) == 1 and tier.name == "torch" and cause in tier.reason
    named = dl2c.compile(SPEC, backend=kind).c
    for _ in range(2):
        with pytest.raises(RuntimeError, match=cause):
            check_calls(named)


def test_a_right_kernel_is_compared_once_for_each_variant(kind, monkeypatch):
    compared, compare = [], run.disagreement
    monkeypatch.setattr(run, "disagreement", lambda *x: compared.append(1) or compare(*x))
    check_calls(c := dl2c.compile(SPEC).c)
    assert len(compared) == 2 and c.plan.stages[0].tier.name == kind


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("#loss", lambda outputs, _: outputs[0].mul_(1.01)),
        ("#loss differs for 1 of 40", lambda outputs, _: outputs[0][-1].fill_(torch.nan)),
        ("#satisfied", lambda outputs, _: outputs[1].fill_(True)),
        ("gradient of x", lambda _, gradients: gradients[0][:, 2].zero_()),
    ],
)
def test_a_wrong_kernel_is_caught(kind, cause, spoil, monkeypatch):
    def spoiled(*given):
        spoil(*(results := right(*given)))
        return results

    right = KINDS[kind].__call__
    monkeypatch.setattr(KINDS[kind], "__call__", spoiled)
    check_falls_back(kind, cause)


def test_wrong_machine_code_is_caught(monkeypatch):
    monkeypatch.setattr(language.Language, "exp", staticmethod(lambda x: 1 + x + x * x * 0.5))
    check_falls_back("simd", "disagrees")


def test_a_kernel_that_cannot_be_built_falls_back(kind, monkeypatch):
    def fail(*given):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(machine, "_compiled", fail)
    monkeypatch.setattr(kernel.Kernel, "launch", fail)
    check_falls_back(kind, "C compiler")


@pytest.mark.parametrize(
    "formula",
    [
        "sum(softmax(x)) = 1",
        "exp(log(abs(x))) <= abs(x)",
        "sum(x + 1000) = sum(x) + 300000",
        "max(log_softmax(x * 30)) >= 0",
    ],
)
def test_rounding_at_a_tie_is_no_fault(formula):
    c = dl2c.compile(f"input x: real[300] constraint c: {formula}", backend="simd").c
    for batch in [1] * 20 + [500]:
        c.plan.stages[0].loops.path.trusted.clear()
        x, state = torch.randn(batch, 300), torch.get_rng_state()
        c.value_and_grad(x=x)
        assert torch.equal(torch.get_rng_state(), state)


def test_a_first_launch_is_not_made_during_a_capture(monkeypatch):
    c, x = dl2c.compile(SPEC).c, torch.zeros(1, 3)
    for capturing, name in [(True, "torch"), (False, "simd"), (True, "simd")]:
        monkeypatch.setattr(run, "is_capturing", lambda device, now=capturing: now)
        assert c(x=x).satisfied and c.plan.stages[0].tier.name == name


def test_a_slow_build_waits_for_work_whatever_the_clock_says(kind, monkeypatch):
    for name, value in {"QUICK_BUILD": 0, "LOOPS_PRICE": 3, "TRITON_PRICE": 3}.items():
        monkeypatch.setattr(tiers, name, value)
    monkeypatch.setattr(time, "perf_counter", itertools.count(step=100).__next__)

    def tiers_of(batch):
        c, x = dl2c.compile(SPEC).c, torch.zeros(batch, 3)
        return [c(x=x) and c.plan.stages[0].tier.name for _ in range(4)]

    assert tiers_of(1) == ["torch", "torch", "torch", kind]
    for name in ("_CPU_CALL", "_DEVICE_CALL"):
        monkeypatch.setattr(tiers, name, 10)
    assert tiers_of(10) == ["torch", kind, kind, kind]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert tiers_of(10) == ["torch"] * 4


def test_a_fast_path_is_trusted_for_a_variant_until_one_fails():
    path, one = FastPath("the step"), torch.ones(2)
    near = one + 1e-6
    assert path.attempt("a", lambda: near, lambda: one, required=False) is near
    assert path.trusted == {"a"}
    with pytest.warns(FallbackWarning, match="the step disagrees"):
        assert path.attempt("b", lambda: one * 2, lambda: one, required=False) is one
    with warnings.catch_warnings(action="error"):
        assert path.attempt("a", lambda: near, lambda: one, required=False) is one
    assert not path.trusted


def test_a_check_that_runs_out_of_memory_is_made_again(monkeypatch):
    def fail(*given):
        raise torch.OutOfMemoryError

    c, x = dl2c.compile(SPEC).c, torch.zeros(400_000, 3, requires_grad=True)
    with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(loops.Loops, "__call__", fail)
        assert c(x=x).satisfied.all() and c.plan.stages[0].tier.name == "torch"
    assert c(x=x).satisfied.all() and c.plan.stages[0].tier.name == "simd"


class RefusingFloat64(TorchDispatchMode):
    """As Apple's devices do. Only a copy from the host may read a float64 tensor."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) is torch.float64:
            raise TypeError(f"{op}: this device has no float64")
        return result


@pytest.mark.parametrize(
    "formula",
    ["norm2(x * [1, 2, 3]) <= r", "exists i in range(3): x[i] <= -r", "x <= huge, norm2(x) >= r"],
)
def test_a_loss_on_a_device_with_no_float64(formula):
    c = rule("input x: real[3] param r = 0.25 param huge = 1e300", formula, "auto")
    x = torch.randn(6, 3) * torch.tensor([1, 1, 1, 1e-2, 1e-25, 1e22])[:, None]
    with RefusingFloat64():
        out, gradients = c.value_and_grad(x=x)
    assert c.plan.stages[0].tier.name == "torch"
    whole, wanted = c.value_and_grad(x=x)
    torch.testing.assert_close((out.loss, gradients), (whole.loss, wanted), rtol=1e-4, atol=1e-6)
    assert torch.equal(out.satisfied, whole.satisfied)


def test_a_tiny_norm_is_not_zero_without_float64():
    c = rule("input x: real[2]", "norm2(x) <= 0", "auto")
    x = torch.tensor([[3e-25, 4e-25], [0, 0]])
    with RefusingFloat64():
        assert c(x=x).satisfied.tolist() == [False, True]


def test_a_repeated_call_follows_each_change_in_its_bindings():
    c = rule("input x: real[T] input p: prob param k = 1.0", "x * p <= k", "auto")
    forms = itertools.product([3, 20], [2, 17], [torch.float32, torch.float64], [False, True])
    for batch, length, dtype, is_tracked in [*forms] * 3:
        x = torch.randn(length, batch, dtype=dtype).T.requires_grad_(is_tracked)
        p, k, weights = torch.rand(batch, dtype=dtype), torch.rand(1).item(), torch.randn(batch)
        loss, truth = c(x=x, p=p, k=k).loss, (x * p[:, None] - k).relu().sum(1)
        torch.testing.assert_close(loss, truth)
        for total in [torch.sum, torch.mean, weights.to(dtype).dot] * is_tracked:
            found = [c(x=x, p=p, k=k).loss, loss, truth]
            found = [torch.autograd.grad(total(own), x, retain_graph=True) for own in found]
            torch.testing.assert_close(found[:2], found[2:] * 2)
    with pytest.raises(ValueError, match="declared `prob`"):
        c(x=x, p=p + 2, k=k)
    assert c(x=x, p=p, k=k) and c.plan.stages[0].tier.name == "simd"


def test_a_shortcut_keeps_the_checks_of_values_and_frees_its_tensors():
    head = "model N -> logits[3] input x: any input y: int param k = 0.0"
    c, y = rule(head, "N(x)[y] >= k, N(x)[0] <= 1", "auto"), torch.arange(3)
    for k in (0.5, -0.5, 0.1):
        logits = torch.randn(3, 3, requires_grad=True)
        out, parts = c(N=logits, y=y, k=k), torch.stack([k - logits.diag(), logits[:, 0] - 1], 1)
        found = out.loss, out.rules.satisfied, torch.autograd.grad(out.loss.mean(), logits)
        truth = parts.relu().sum(1)
        torch.testing.assert_close(
            found, (truth, parts <= 0, torch.autograd.grad(truth.mean(), logits))
        )
        held = weakref.ref(logits)
        del logits, out, parts, found, truth
        assert held() is None
    assert c._shortcuts.run({"N": torch.zeros(3, 3, requires_grad=True), "y": y, "k": 0.0})
    with pytest.raises(ValueError, match="from 0 to 2"):
        c(N=torch.zeros(3, 3, requires_grad=True), y=y + 1, k=0.0)
