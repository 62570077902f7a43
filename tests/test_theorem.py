"""Theorem 1 in floating point, against an evaluator that shares no code with the compiler."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dl2c
import formulas as f
from dl2c import logics
from dl2c.ir import ops

seeds = st.integers(0, 2**16)


def build(formula, backend):
    return dl2c.compile(f"{f.DECLARATIONS} constraint c: {formula.text}", backend=backend).c


def check_theorem(rule, formula, data):
    expected, (out, gradients) = formula(data), rule.value_and_grad(**f.tensors(data))
    loss = out.loss.cpu().numpy()
    np.testing.assert_array_equal(out.satisfied.cpu(), expected.true)
    np.testing.assert_array_equal(loss == 0, expected.true)
    np.testing.assert_array_equal(np.isnan(loss), ~expected.true & ~expected.false)
    assert (loss[expected.false] > 0).all() and np.isfinite(loss[expected.false]).all()
    usual = expected.usual & expected.false
    np.testing.assert_allclose(loss[usual], expected.loss[usual], rtol=1e-5)
    for gradient in gradients.values():
        assert not gradient.isnan().any()
        assert not gradient[out.satisfied].any()
    return gradients


def check_formula(formula, seed, backend):
    rule = build(formula, backend)
    for pool in (None, f.EXTREMES, f.EXTREMES + f.NOT_FINITE):
        check_theorem(rule, formula, f.inputs(seed, pool))


def test_loss_is_zero_exactly_where_the_formula_holds(backend):
    @settings(max_examples=120 if backend == "torch" else 40)
    @given(f.formulas, seeds)
    def check(formula, seed):
        check_formula(formula, seed, backend)

    check()


@settings(max_examples=2)
@given(st.lists(f.formulas, min_size=2, max_size=2), seeds)
def test_the_theorem_holds_under_torch_compile(parts, seed):
    check_formula(f.equivalence(*parts), seed, "compile")


def test_gradients_of_finite_terms_are_finite(backend):
    @settings(max_examples=60 if backend == "torch" else 25)
    @given(f.plain_formulas, seeds)
    def check(formula, seed):
        gradients = check_theorem(build(formula, backend), formula, f.inputs(seed, f.EXTREMES))
        assert all(gradient.isfinite().all() for gradient in gradients.values())

    check()


@settings(max_examples=40)
@given(f.formulas, seeds)
def test_backends_agree_on_gradients(formula, seed):
    pytest.importorskip("triton")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        data = f.tensors(f.inputs(seed))
    eager, fused = (build(formula, name).value_and_grad(**data) for name in ("torch", "triton"))
    torch.testing.assert_close(fused[0].loss, eager[0].loss, rtol=1e-5, atol=0, equal_nan=True)
    for name, expected in eager[1].items():
        scale = max(gradient.abs().max().item() for gradient in eager[1].values())
        torch.testing.assert_close(fused[1][name], expected, rtol=1e-4, atol=1e-5 * scale)


@pytest.mark.parametrize(
    "fault",
    [
        {"compare": lambda relation, a, b: ops.relu(ops.sub(a, b))},
        {"disjunction": logics.record.fold(ops.mul)},
        {"conjunction": logics.record.fold(ops.maximum)},
        {"forall": lambda body, guard, axes: ops.sum_(body, axes=axes)},
    ],
    ids=["hinge without ties", "bare product", "maximum for and", "guard ignored"],
)
def test_a_broken_lowering_is_caught(fault, monkeypatch):
    broken = dataclasses.replace(logics.dl2(), **fault)
    monkeypatch.setitem(logics.LOGICS, "dl2", lambda: broken)

    @settings(max_examples=200, report_multiple_bugs=False)
    @given(f.formulas, seeds)
    def check(formula, seed):
        check_formula(formula, seed, "torch")

    with pytest.raises(AssertionError):
        check()
