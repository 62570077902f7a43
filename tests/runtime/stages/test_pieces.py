"""A sample whose values are too large is computed in pieces, with the same result."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dl2c_runtime.stages import torch_code
from helpers import rule

DECLARATIONS = """
input w: real[T]  input token: bool[T]  input y: int[T]  input S: real[T, 2]  input v: logits[T, 3]
param E: real[3, 3]  param gap = 0.1
"""
PAIRS = "forall i in range(T), j in range(T)"
RULES = [
    ("dl2", "forall i in range(T), j in range(i + 1, T) if token[j]: w[i] + gap <= w[j]"),
    ("dl2", "forall i in range(T): exists j in range(T) if j != i: abs(w[i] - w[j]) <= 0.01"),
    ("dl2", f"{PAIRS}: E[y[i], y[j]] * w[i] <= w[(i + j) % T]"),
    ("dl2", "S @ reshape(S, 2, T) <= 1, norm2(w[:, None] - w) <= 1"),
    ("dl2", "softmax(w[:, None] * w, 0) <= 0.03, sum(log_softmax(w[:, None] * w), 0) <= -150"),
    ("godel", f"{PAIRS} if i != j: class(v[i]) = 0 -> not class(v[j]) = 0"),
    ("product", f"{PAIRS} if token[i]: v[i].p[0] -> v[j].p[1] or v[j].p[2]"),
    ("dl2", f"{PAIRS}, k in range(T) if i < j and j < k: w[i] + w[k] <= 2 * w[j]"),
]


class Largest(TorchDispatchMode):
    """Records the most elements that any operation allocates."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            held = result.untyped_storage().nbytes() // result.itemsize
            self.elements = max(self.elements, held)
        return result


@pytest.mark.parametrize(("logic", "formula"), RULES)
def test_pieces_are_small_and_give_the_whole_result(logic, formula, monkeypatch):
    c, length = rule(DECLARATIONS, formula, "torch", logic), 11 if ", k in" in formula else 41
    shapes = {"w": [2, length], "S": [2, length, 2], "v": [2, length, 3], "E": [3, 3], "gap": []}
    reals = {k: torch.randn(s, dtype=torch.float64, requires_grad=True) for k, s in shapes.items()}
    given = {"token": torch.rand(2, length) < 0.7, "y": torch.randint(3, [2, length]), **reals}

    def results():
        with Largest() as largest:
            out = c(**given)
            gradients = torch.autograd.grad(out.loss.sum(), reals.values(), allow_unused=True)
            return (out.loss, out.satisfied, *out.rules, *gradients), largest.elements

    whole, held = results()
    monkeypatch.setattr(torch_code, "CPU_SLICE", 8 * 300)
    monkeypatch.setattr(torch_code, "OVERSIZE", 0.1)
    pieced, held_in_pieces = results()
    torch.testing.assert_close(pieced, whole)
    assert held > 2000 and held_in_pieces < 800


def test_the_longest_value_is_found_among_wider_ones():
    declarations = "input a: real[T, 900] input b: real[T, 800] input c: real[T, 700]"
    c = rule(declarations, f"a <= 0, b <= 0, c <= 0, {PAIRS}: a[i, 0] <= b[j, 0]")
    assert max(c.plan.stages[0].footprint(10**5)) == 10**10
