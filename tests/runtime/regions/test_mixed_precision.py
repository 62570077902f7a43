"""A region keeps its points, whatever the precisions of the inputs and the models."""

import pytest
import torch
from torch import nn

import dl2c

pytestmark = pytest.mark.filterwarnings("ignore::dl2c.SpecWarning")

HEAD = "record Row { b: real in [0.1, 0.7] \n a: real in {0.1, 0.7} } model N -> real"
# In each, the largest value of z[1] is 0.7.
DOMAINS = {
    "levels": "z[2]: z[0] = x[0] and z[1] in {0.1, 0.7} ->",
    "computed levels": "z[2]: z[0] in [0, 1] and z[1] in {x[0] - 0.3, x[0] + 0.2} ->",
    "record": "Row z:",
    "union": "z[2]: (z[0] = 0.1 and z[1] = 0.7) or (z[0] = 0.7 and z[1] = 0.3) ->",
    "equality": "z[2]: z[0] in [0, 1] and 3 * z[1] = 2.1 ->",
    "total": "z[2]: z in [0, 1] and sum(z) = 0.7 ->",
    "computed total": "z[2]: z in [0, 1] and sum(z) = x[0] + 0.2 ->",
    "ellipsoid": "z[2]: sum(((z - 0.7) / [0.0001, 0.0002]) ** 2) <= 1 ->",
    "sparse": "z[2]: z in [0, 0.75] and count(z != 0.7) <= 1 and z[0] <= 0.1 ->",
    "two balls": "z[2]: norm2(z - 0.7) <= 0.0001 and norm1(z - 0.7) <= 0.0001 ->",
    "order": "z[2]: z in [0.7, 0.7001] and z[0] < z[1] ->",
}
HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
# Of the input, and of the model.
PAIRS = (HALF, HALF), (BRAIN, BRAIN), (SINGLE, HALF), (DOUBLE, SINGLE), (SINGLE, DOUBLE)


def second(dtype):
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[0.0, 1.0]])
    return model.to(dtype)


def compiled(name):
    text = f"{HEAD} input x: real[3] constraint c: forall {DOMAINS[name]} N(z) <= x[1]"
    return dl2c.compile(text, backend="torch").c.options(seed=0)


@pytest.mark.parametrize("name", DOMAINS)
def test_a_broken_rule_is_refuted_in_every_precision(name):
    c = compiled(name)
    for data, weights in PAIRS:
        x = torch.tensor([[0.5, 0.6, 0], [0.5, 0.8, 0]], dtype=data)
        out = c(N=second(weights), x=x)
        assert out.satisfied.tolist() == [False, True], (data, weights)
        assert 0.6 < out.witness["z"][0, 1] < 0.71


@pytest.mark.parametrize(("data", "weights"), PAIRS, ids=str)
def test_audits_proofs_and_queries_agree(data, weights):
    c, model = compiled("levels"), second(weights)
    x = torch.tensor([[0.5, 0.6, 0], [0.5, 0.8, 0]], dtype=data)
    found = dl2c.audit(c, {"x": x}, N=model)["c"]
    assert found.satisfied == 0.5 and found.worst[0].views
    proof = c.options(timeout=5).prove(N=model, x=x)
    assert proof.refuted.tolist() == [True, False] and not proof.proved[0]
    text = "find z[2] where z[0] in [0, 1], z[1] in {0.1, 0.7}, N(z)[0] >= 0.6"
    assert dl2c.query(text, {"N": model}, timeout=2, seed=0).found


@pytest.mark.parametrize("dtype", [HALF, BRAIN], ids=str)
def test_an_equality_that_is_no_region_can_be_met(dtype):
    body = "z in [0, 1] and z[1] = z[0] + 0.3 -> N(z) <= x[1]"
    c = dl2c.compile(f"model N -> real input x: real[3] constraint c: forall z[2]: {body}").c
    x = torch.tensor([[0, 0.1, 0]] * 8, dtype=dtype)
    assert not c.options(seed=0)(N=second(dtype), x=x).satisfied.any()


def test_a_function_gets_the_precision_of_the_data():
    model, x = second(HALF), torch.tensor([[0.5, 0.6, 0]], dtype=HALF)
    assert not compiled("levels")(N=lambda z: model(z), x=x).satisfied
