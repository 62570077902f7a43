"""What each construct of the language means."""

import pytest
import torch
from torch import nn

import dl2c
from helpers import identity, rule, tensor

FLAGS = "input p, q, r: bool"
TABLE = dict(zip("pqr", torch.cartesian_prod(*[torch.tensor([False, True])] * 3).T, strict=True))


@pytest.mark.parametrize(
    ("formula", "meaning"),
    [
        ("p or q and r", "p or (q and r)"),
        ("not p and q", "(not p) and q"),
        ("p -> q -> r", "not p or not q or r"),
        ("p or q -> r", "not (p or q) or r"),
        ("p -> q <-> r", "(not p or q) == r"),
        ("p -> q, r", "(not p or q) and r"),
        ("p or (q, r)", "p or (q and r)"),
        ("p and forall i in range(0): q or r, not q", "p and not q"),
        ("p -> exists i in range(2): q and r", "not p or (q and r)"),
        ("NOT p Or FORALL i IN range(1) IF q: r AND True", "not p or not q or r"),
        ("¬p ∧ q ⟹ r ∨ false", "not (not p and q) or r"),
        ("∀ i ∈ range(2): ∃ j ∈ range(2): i ≠ j ∧ i ≤ 1 ∧ p", "p"),
        ("p = q, q != r", "p == q != r"),
        ("p + q + r >= 2", "p + q + r >= 2"),
        ("0 < p + q <= r + 1 < 2", "0 < p + q <= r + 1 < 2"),
        ("p + q in [1, 1 + r]", "1 <= p + q <= 1 + r"),
        ("-2 ** 2 + 2 * 3 % 4 + 7 / 2 = 1.5 * p", "p"),
    ],
)
def test_precedence_and_spelling(formula, meaning):
    samples = [{name: bool(column[i]) for name, column in TABLE.items()} for i in range(8)]
    expected = [bool(eval(meaning, sample)) for sample in samples]
    assert rule(FLAGS, formula)(**TABLE).satisfied.tolist() == expected


def test_a_declaration_shadows_a_builtin_a_type_or_a_statement_word():
    spec = (
        "INPUT logits: logits[2] Input input, sum, self, lambda, torch, batch: real def abs(t): t"
    )
    c = rule(spec, "abs(input) + sum + self + lambda + torch + batch + logits.p[0] <= -10")
    given = dict.fromkeys(["input", "sum", "self", "lambda", "torch", "batch"], tensor(-1))
    assert c(logits=tensor([0, 0]), **given).loss == 4.5


def test_definitions_take_terms_formulas_and_models_in_any_order():
    spec = """
        constraint c: when(x > 0, above(N, 2 * x)), gap <= LIMIT
        def when(given, then): given -> then
        def above(f, t): f(t) >= LIMIT
        def gap: x - dog
        const LIMIT = 2 * dog + 1
        labels cat, dog
        model N -> real  input x: real
    """
    assert dl2c.compile(spec).c(N=identity, x=tensor(-1, 1, 6)).loss.tolist() == [0, 1, 2]


def test_a_definition_does_not_capture_the_variable_of_its_caller(backend):
    spec = "input v: real[3] def top(t): forall i in range(3): v[i] <= t"
    c = rule(spec, "exists i in range(2): top(v[i])", backend)
    assert c(v=tensor([1, 3, 2], [1, 2, 4])).loss.tolist() == [0, 4 * 2]


@pytest.mark.parametrize(
    ("formula", "loss"),
    [
        ("forall i in range(3): v[0] <= 0", 3 * 4),
        ("forall i in range(1, 4, 2): v[i] <= 0", 1 + 2),
        ("forall i in range(3, 0, -1): v[i] <= 0", 1 + 3 + 2),
        ("forall i in range(4), j in range(i + 1, 4): v[i] <= v[j]", 3 + 1 + 2 + 1),
        ("forall i in range(4): sum(v[:i]) <= 4", 1 + 4),
        ("forall i in range(2): M[i, i] <= 0", 1 + 4),
        ("forall i in range(2), j in range(2): M[i][j] <= M[j, i]", 1),
        ("forall row in M: exists t in row: t <= 0", 1 * 2 + 3 * 4),
        ("forall t in v[v > 2]: t <= 0", 4 + 3),
        ("forall k in {0, 3}: v[k] <= k", 4),
        ("forall i in range(4): v[(i + 1) % 4] <= v[i - 1]", 1 + 1),
        ("forall i in range(2): class(M[i]) = i", 1),
        ("class(M) = [1, 0]", 1),
        ("class(M)[1] = 0", 1),
        ("class(M[0]) = class(v[:2])", 1),
        ("class(M[0]) != class(M[1])", 1),
        ("v[v > 2] <= 1", 3 + 2),
        ("v != v", 1),
        ("sigmoid(v[1] - 1)", 1),
    ],
)
def test_quantifiers_classes_and_masks(formula, loss, backend):
    c = rule("input v: real[4] input M: real[2, 2]", formula, backend)
    assert c(v=tensor([4, 1, 3, 2]), M=tensor([[1, 2], [3, 4]])).loss == loss


def test_a_class_must_be_strictly_the_largest(backend):
    v = tensor([1, 1], [2, 1])
    assert rule("input v: real[2]", "class(v) = 0", backend)(v=v).satisfied.tolist() == [
        False,
        True,
    ]
    assert rule("input v: real[2]", "class(v) = class(v)", backend)(v=v).satisfied.tolist() == [
        False,
        True,
    ]


def test_a_size_changes_between_calls(backend):
    c = rule(
        "input v: real[T]", "forall i in range(T - 1): v[i + 1] <= v[i], v[1:][1:] = v[2:]", backend
    )
    assert [c(v=torch.arange(float(n))[None]).loss.item() for n in (1, 2, 700)] == [0, 1, 699]


def test_a_param_with_an_integer_default_is_real_until_it_is_an_index():
    declarations, v = "input v: real[3] param k = 1", tensor([1, 2, 3])
    assert rule(declarations, "v <= k")(v=v, k=2.5).loss == 0.5
    assert rule(declarations, "v[k + 1] <= 0")(v=v).loss == 3
    with pytest.raises(TypeError, match="param k must be int"):
        rule(declarations, "class(v) = k")(v=v, k=0.5)


def test_equal_calls_are_one_evaluation():
    calls = []

    def model(*arguments):
        calls.append(len(arguments))
        return nn.functional.dropout(arguments[0])

    declarations = "model N -> real[64] input x: real[64] input text: any def f(t): N(2 * t)"
    c = rule(declarations, "N(2 * x) = f(x), forall i in range(3): N(x, text)[i] = N(x, text)[i]")
    assert c(N=model, x=torch.ones(2, 64), text=["a", "b"]).satisfied.all()
    assert sorted(calls) == [1, 2]


def test_a_call_under_a_quantifier_is_one_larger_batch(backend):
    shapes = []

    def model(x, scale):
        shapes.append(x.shape)
        return x.sum(1) * scale

    c = rule(
        "model N -> real input x: real[2]", "forall i in range(3): N(x + i, 2.0) <= 0", backend
    )
    out, gradients = c.value_and_grad(N=model, x=tensor([0, 0], [1, 0]))
    assert shapes == [(6, 2)] and out.loss.tolist() == [12, 18]
    assert gradients["x"].tolist() == [[4, 4], [6, 6]]


@pytest.mark.parametrize("kind", ["logits", "logprob", "prob"])
def test_probabilities_of_each_kind_of_output(kind):
    convert = {"logits": identity, "logprob": nn.LogSoftmax(1), "prob": nn.Softmax(1)}[kind]
    c = rule(f"model N -> {kind}[3] input x: real[3]", "N(x).p[0] <= 0, N(x).logp[1] >= 0")
    x = torch.randn(4, 3)
    torch.testing.assert_close(c(N=convert, x=x).loss, x.softmax(1)[:, 0] - x.log_softmax(1)[:, 1])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.l1, self.fc = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.l1(x).relu_())


@pytest.mark.parametrize(
    ("term", "value"),
    [
        ("N(x).l1[1]", lambda net, x: net.l1(x)[:, 1]),
        ('N(x).layer("fc")[1] + N(x)[0]', lambda net, x: net(x).sum(1)),
        ('sum(N(x).layer("fc"))', lambda net, x: net(x).sum(1)),
        ('N.weight("fc.weight")[1, 2] * x[0]', lambda net, x: net.fc.weight[1, 2] * x[:, 0]),
        ('norm2(N.weight("fc.weight")) + x[0]', lambda net, x: net.fc.weight.norm() + x[:, 0]),
        ('sum(N.weight("l1.weight") @ x)', lambda net, x: (x @ net.l1.weight.T).sum(1)),
        ('norm1(N.weight("fc.bias"))', lambda net, x: net.fc.bias.norm(1).expand(5)),
    ],
)
def test_layers_and_weights(term, value, backend):
    net, x = Net(), torch.randn(5, 3)
    declarations = 'model N -> logits[2], l1[4], weight "l1.weight"[4, 3] input x: real[3]'
    loss = rule(declarations, f"{term} <= -10, x < inf", backend)(N=net, x=x).loss
    expected = value(net, x) + 10
    torch.testing.assert_close(loss, expected)
    found, wanted = (
        torch.autograd.grad(total.sum(), list(net.parameters()), materialize_grads=True)
        for total in (loss, expected)
    )
    torch.testing.assert_close(found, wanted)
    assert not net.l1._forward_hooks


@pytest.mark.parametrize(
    ("formula", "loss"),
    [
        ("forall i in range(m[0]): v[i] <= 0", 4),
        ("forall top 1 i in range(2): m[0] -> v[0] <= 0", 4),
        ("forall i in range(2): e in [0, v[i]] and T ** e > 0", 1),
        ("v[0] <= 0, forall i in range(0): v[1] / v[0] <= 0", 4),
        ("forall t in v: class(v) = m", 2 * 3),
    ],
)
def test_terms_that_ignore_a_quantifier_or_the_batch(formula, loss, backend):
    c = rule("input v: real[T] input m: bool[T] param e = 2.0", formula, backend)
    assert c(v=tensor([4, 1]), m=torch.tensor([[True, False]])).loss == loss


def test_a_gradient_through_many_labels(backend):
    c = rule("input v: logits[3] input y: int[T]", "class(v) = y", backend, "product")
    v, y = torch.randn(2, 3), torch.randint(0, 3, [2, 5])
    expected = 5 * v.softmax(1) - nn.functional.one_hot(y, 3).sum(1)
    torch.testing.assert_close(c.value_and_grad(v=v, y=y)[1]["v"], expected)


def test_an_empty_part_of_a_table_keeps_its_shape(backend):
    c = rule(
        "const C = [[0, 1], [2, 0]] input k: int[2]", "forall i in range(0): C[i] != k", backend
    )
    assert c(k=torch.tensor([[0, 1]])).satisfied
