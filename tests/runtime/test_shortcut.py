"""A repeated call skips the checks that its form has passed, and gives what the first one would."""

from types import SimpleNamespace

import pytest
import torch

from dl2c_runtime.signature import Signature
from helpers import rule

X = "input x: real[2]"
# Each rule says that the first element of `x` is at most 0, given the bindings beside it.
CASES = {
    "a column": (f"model N -> real {X}", "N(x) <= 0", lambda x: {"N": first_column, "x": x}),
    "a column that another model takes": (
        f"model M -> real model N -> real {X}",
        "N(M(x)) <= 0",
        lambda x: {"M": first_column, "N": same_vector, "x": x},
    ),
    "a bound column": (f"model N -> real {X}", "N(x) <= 0", lambda x: {"N": x[:, :1]}),
    "bound logits": (
        f"model N -> real[2] {X}",
        "N(x)[0] <= 0",
        lambda x: {"N": SimpleNamespace(logits=x)},
    ),
    "bound results": (
        f"model N -> (policy: real[2], value: real) {X}",
        "N(x).value <= 0",
        lambda x: {"N": (-x, x[:, 0])},
    ),
    "a dict of outputs": (
        f"model N -> real[2] {X} input w: real[2]",
        "N(x)[0] <= N(w)[0]",
        lambda x: {"N": {"N(w)": -x / 2, "N(x)": {"logits": x / 2}}},
    ),
}


def first_column(x):
    return x[:, :1]


def same_vector(x):
    assert x.ndim == 1
    return x


@pytest.mark.parametrize("name", CASES)
def test_a_repeated_call_binds_nothing_again_and_is_right(name, monkeypatch):
    declared, formula, bindings = CASES[name]
    constraint, bound, bind = rule(declared, formula, "auto"), [], Signature.bind
    monkeypatch.setattr(Signature, "bind", lambda *given: bound.append(1) or bind(*given))
    for batch in (5, 5, 5, 1, 1):
        x = torch.randn(batch, 2, requires_grad=True)
        result = constraint(**bindings(x))
        (slopes,) = torch.autograd.grad(result.loss.sum(), x)
        assert torch.equal(result.loss, x[:, 0].relu())
        assert torch.equal(result.rules.satisfied[:, 0], x[:, 0] <= 0)
        assert torch.equal(slopes[:, 0], (x[:, 0] > 0).float())
    assert len(bound) == 2


def test_outputs_in_a_dict_are_still_checked_on_a_repeated_call():
    constraint, x = rule(*CASES["a dict of outputs"][:2], "auto"), torch.randn(4, 2)
    for _ in range(2):
        constraint(N={"N(x)": x, "N(w)": x})
    for outputs, error, message in (
        ({"N(x)": x}, TypeError, "each of its calls"),
        ({"N(x)": x, "N(w)": x[:1]}, ValueError, "must have shape"),
        ({"N(x)": x, "N(w)": x.long()}, TypeError, "must be a float tensor"),
    ):
        with pytest.raises(error, match=message):
            constraint(N=outputs)
