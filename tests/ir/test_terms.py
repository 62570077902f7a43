"""Every op, on each backend, against PyTorch and its autograd."""

import pytest
import torch

import terms
from dl2c import compiler
from dl2c.diagnostics import Source
from dl2c.ir import graph, ops
from dl2c.ir.node import Op
from helpers import rule

DECLARATIONS = terms.DECLARATIONS + "model Probe -> real"


def sloped(data, shared, with_shared):
    leaves = [x for x in data.values() if x.is_floating_point()]
    return [x.requires_grad_() for x in leaves + list(shared.values()) * with_shared]


def assert_same_gradients(actual, expected, leaves, tolerance):
    found = torch.autograd.grad(actual, leaves, allow_unused=True, materialize_grads=True)
    wanted = torch.autograd.grad(expected, leaves, allow_unused=True, materialize_grads=True)
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("text", terms.TERMS)
def test_a_term_given_to_a_model(text, dtype, backend):
    data, shared = terms.inputs(dtype=dtype)
    leaves = sloped(data, shared, with_shared=dtype is torch.float64)
    expected = terms.reference(text, data, shared)
    seen = []

    def probe(value):
        seen.append(value)
        return value.new_zeros(len(value))

    rule(DECLARATIONS, f"Probe({text}) <= 0", backend)(Probe=probe, **data, **shared)
    tolerance = 1e-4 if dtype is torch.float32 else 1e-9
    torch.testing.assert_close(seen[0], expected, rtol=tolerance, atol=tolerance)
    weights = torch.randn_like(expected)
    assert_same_gradients((seen[0] * weights).sum(), (expected * weights).sum(), leaves, tolerance)


@pytest.mark.parametrize("text", terms.TERMS)
def test_a_term_in_a_loss(text, backend):
    data, shared = terms.inputs()
    leaves = sloped(data, shared, with_shared=False)
    expected = (terms.reference(text, data, shared) - 0.01).abs().reshape(3, -1).sum(1)
    loss = rule(DECLARATIONS, f"{text} = 0.01", backend)(**data, **shared).loss
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)
    weights = torch.randn(3)
    assert_same_gradients(loss @ weights, expected @ weights, leaves, 1e-4)


def test_terms_under_torch_compile():
    texts = list(terms.TERMS)[1::9]  # Inductor needs minutes for all of them
    data, shared = terms.inputs()
    leaves = sloped(data, shared, with_shared=False)
    expected = sum(
        (terms.reference(text, data, shared) - 0.01).abs().reshape(3, -1).sum(1) for text in texts
    )
    loss = rule(DECLARATIONS, ", ".join(f"{text} = 0.01" for text in texts), "compile")(
        **data, **shared
    ).loss
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)
    assert_same_gradients(loss.sum(), expected.sum(), leaves, 1e-3)


def test_the_tables_cover_every_op_with_a_derivative():
    formula = ", ".join(f"{text} = 0.01" for text in terms.TERMS)
    spec = f"{DECLARATIONS} constraint c: {formula}, all(x < 0) or all(y < 0)"
    used = {node.op for node in graph.walk(compiler.optimise(Source(spec)).rules[0].roots)}
    table = {op for op in vars(ops).values() if isinstance(op, Op) and op.derivative}
    # No term has these. The tests of logics and of `augment` check their gradients.
    of_logics = {"expm1", "log1p", "log1m_exp"}
    assert {op.name for op in table - used} == {*of_logics, "pad", "scatter_add", "permuted"}
