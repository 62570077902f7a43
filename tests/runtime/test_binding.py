"""A wrong binding is named, with what was expected and what came."""

import types

import pytest
import torch
from torch import nn

from helpers import identity, rule

DECLARATIONS = """
model N -> logits[3]  input x: real[3]  input y: int  input m: bool[T]  input w: real[T]
input spare: real  param eps = 0.1  param core: int[2]
"""
FORMULA = "class(N(x)) = y, N(x).p[core] <= eps, w[m] <= w[1]"


def call(without=None, **changes):
    given = {"N": identity, "x": torch.randn(2, 3), "y": torch.tensor([0, 2]), "core": [0, 1]}
    given |= {"m": torch.ones(2, 4, dtype=torch.int32), "w": torch.ones(2, 4)} | changes
    given.pop(without, None)
    return rule(DECLARATIONS, FORMULA).options()(**given)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"without": "y"}, TypeError, "c is missing y; it takes N, x, y, m, w, eps=0.1, core"),
        ({"epz": 1}, TypeError, "no binding named epz; did you mean eps"),
        ({"N": 3}, TypeError, "model N must be callable, not int"),
        ({"x": [1.0]}, TypeError, "input x must be a tensor with a batch axis, not list"),
        ({"x": torch.ones(3)}, ValueError, r"input x must have shape \[batch, 3\], not \[3\]"),
        ({"y": torch.ones(2)}, TypeError, "input y must be int, not torch.float32"),
        ({"y": torch.tensor([1])}, ValueError, r"input y .* with batch = 2, not \[1\]"),
        ({"y": torch.tensor([0, 3])}, ValueError, "input y must be from 0 to 2, but it holds 3"),
        ({"y": torch.tensor([0, -1])}, ValueError, "input y must be from 0 to 2, but it holds -1"),
        ({"w": torch.ones(2, 5)}, ValueError, r"input w .* T = 4, not \[2, 5\]"),
        ({"w": torch.ones(2, 4, device="meta")}, ValueError, "input w is on meta"),
        (
            {"m": torch.ones(2, 1).bool(), "w": torch.ones(2, 1)},
            ValueError,
            "T, so it must be at least 2",
        ),
        ({"eps": "big"}, TypeError, "param eps must be a number or a tensor, not str"),
        ({"eps": torch.ones(2)}, ValueError, r"param eps must have shape \[\], not \[2\]"),
        ({"core": [0.5, 1]}, TypeError, "param core must be int"),
        ({"core": [0, 7]}, ValueError, "core must be from 0 to 2, but it holds 7"),
        (
            {"N": nn.Linear(3, 5)},
            ValueError,
            r"output of model N must have shape \[batch, 3\].*\[2, 5\]",
        ),
        ({"N": lambda x: None}, TypeError, "output of model N must be a tensor"),
        ({"N": lambda x: x.long()}, TypeError, "output of model N must be a float tensor"),
    ],
)
def test_a_wrong_binding(changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


def test_a_declared_binding_that_the_rule_does_not_use_is_ignored():
    assert call(spare="anything").loss.shape == (2,)


def test_a_result_may_carry_its_logits():
    x = torch.randn(2, 3)
    for wrap in (
        lambda t: types.SimpleNamespace(logits=t),
        lambda t: {"logits": t},
        lambda t: (t, 0),
    ):
        assert torch.equal(call(N=wrap, x=x).loss, call(x=x).loss)


def test_probabilities_declared_as_logits_are_refused():
    c = rule("model N -> logits[3] input x: real[3]", "N(x).p[0] <= 0.1")
    c(N=nn.Identity(), x=torch.randn(2, 3))
    with pytest.raises(ValueError, match=r"declare it as `model N -> prob"):
        c(N=nn.Softmax(1), x=torch.randn(2, 3))


@pytest.mark.parametrize(
    ("term", "message"),
    [('N(x).layer("fc")', "its layers are 0"), ('N.weight("w")', "it has 0.weight, 0.bias")],
)
def test_an_unknown_layer_or_weight_lists_those_that_exist(term, message):
    c = rule("model N -> real[3] input x: real[3]", f"{term} <= 0")
    with pytest.raises(ValueError, match=message):
        c(N=nn.Sequential(nn.Linear(3, 3)), x=torch.ones(1, 3))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"step": 3}, TypeError),
        ({"steps": 1.5}, ValueError),
        ({"restarts": 0}, ValueError),
        ({"step_size": -1}, ValueError),
    ],
)
def test_a_wrong_option(options, error):
    with pytest.raises(error, match=next(iter(options))):
        rule(DECLARATIONS, FORMULA).options(**options)


@pytest.mark.parametrize(
    ("formula", "model", "error"),
    [
        ("U(t) <= 0", nn.Linear(1, 1), RuntimeError),
        ("U(t) <= 0", lambda t: t[:, 0], IndexError),
        ("grad(U(t), t) <= 0", nn.Linear(1, 1), RuntimeError),
        ("forall s[] in [0, 1]: U(s) <= t", nn.Linear(1, 1), RuntimeError),
    ],
)
def test_a_scalar_for_a_model_that_needs_a_vector(formula, model, error):
    declared, given = "model U -> real input t: real", {"U": model, "t": torch.rand(5)}
    with pytest.raises(error, match=r"model U fails on .* shape \[5\].*`U\(\[t\]\)`") as caught:
        rule(declared, formula)(**given)
    assert type(caught.value.__cause__) is error
    assert str(caught.value.__cause__) in str(caught.value)
    mended = formula.replace("U(t)", "U([t])").replace("U(s)", "U([s])")
    assert rule(declared, mended)(**given).loss.shape == (5,)


def test_any_other_fault_of_a_model_is_raised_as_it_is():
    fault = RuntimeError("the model's own")

    def model(t):
        raise fault

    with pytest.raises(RuntimeError) as caught:
        rule("model U -> real input t: real", "U(t) <= 0")(U=model, t=torch.rand(5))
    assert caught.value is fault
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2"):
        call(N=nn.Linear(4, 3))
