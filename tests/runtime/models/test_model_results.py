"""How a spec calls a model, and how it reads what comes back."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dl2c
from helpers import NAN, identity, rule, tensor


class Masked(nn.Module):
    def forward(self, x, scale=None, mask=None):
        return x * mask


@pytest.mark.parametrize(
    ("call", "passed"),
    [
        ("N(b=x, a=2 * x)", {"a": 6, "b": 3}),
        ("N(x, b=x > 4 or x = 3)", {"a": 3, "b": True}),
        ("N((x = 3), x == 4)", {"a": True, "b": False}),
        ("f(x)", {"a": 3, "b": 4}),
    ],
)
def test_keyword_arguments(call, passed):
    seen = []

    def model(a, b):
        seen.append({"a": a.item(), "b": b.item()})
        return torch.zeros(1)

    rule("model N -> real input x: real def f(t): N(b=t + 1, a=t)", f"{call} <= 0")(
        N=model, x=tensor(3)
    )
    assert seen == [passed]


def test_the_order_of_keywords_does_not_make_a_second_call():
    c = rule("model N -> real input x: real", "N(a=x, b=1.0) = N(b=1.0, a=x)")
    assert c(N=lambda a, b: torch.rand(1), x=tensor(0)).satisfied


@pytest.mark.parametrize("call", ["N(a=x, x)", "N(a=x, a=x)"])
def test_faulty_keywords_are_refused(call):
    with pytest.raises(dl2c.SpecError, match=r"no name|twice"):
        rule("model N -> real input x: real", f"{call} <= 0")


def test_keywords_in_a_search_and_in_a_query():
    c = rule("model N -> real[2] input m: real[2]", "forall z[2] in [0, 1]: N(z, mask=m) <= 1")
    assert c(N=Masked(), m=tensor([0, 3])).loss == 2
    bindings = {"N": Masked(), "count": tensor(2, 4)}
    answer = dl2c.query("find z[2] in [0, 1] where N(mask=count, x=z) >= 1.9", bindings)
    assert answer.found and answer.values["z"][0] >= 0.95


def test_keywords_in_an_augment():
    spec = dl2c.compile("""
        model N -> logits[2] input x: any input m: bool[2]
        augment a strength 4: m[1] -> class(N(x, mask=m)) = 0
    """)
    model, x, m = Masked(), torch.ones(2, 2), torch.tensor([[True, True], [True, False]])
    with spec.a.attach(model):
        for out in (model(x, mask=m), model(x, None, m), model(mask=m, x=x)):
            assert out.tolist() == [[5, 1], [1, 0]]


RESULTS = "model A -> (policy: logits[2], value: real) input x: real[2]"
Swapped = namedtuple("Swapped", ["value", "policy"])
CONTAINERS = [
    lambda policy, value: (policy, value),
    lambda policy, value: [policy, value],
    lambda policy, value: Swapped(value, policy),
    lambda policy, value: {"value": value, "policy": policy},
    lambda policy, value: SimpleNamespace(value=value, policy=policy),
]


class Agent(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.value, self.container = nn.Identity(), container

    def forward(self, x):
        return self.container(x, 10 * self.value(x)[:, :1])


@pytest.mark.parametrize("container", CONTAINERS)
def test_several_results(container):
    agent, x = Agent(container), tensor([1, 3], [0, -1])
    c = rule(RESULTS, "forall i in range(2): A(x + i).value <= 10, class(A(x).policy) = 0")
    assert c(A=agent, x=x).loss.tolist() == [10 + 2, 0]
    searched = rule(RESULTS, "forall z[2] in [0, 2]: A(z).value <= 15 + x[0]")
    assert searched(A=agent, x=x).loss.tolist() == [4, 5]
    spec = dl2c.compile(f"{RESULTS} augment a strength 4: A(x).value > 5 -> A(x).policy.p[1]")
    with spec.a.attach(agent):
        assert rule(RESULTS, "A(x).policy <= 0")(A=agent, x=x).loss.tolist() == [1 + 7, 0]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (identity, "declares 2 results, but it gives 1"),
        (lambda x: {"logits": x}, "no result named policy; it gives logits"),
        (lambda x: (x[:, 0], x), "result policy of model A must have shape"),
        (lambda x: (x.softmax(1), x), "gives probabilities"),
    ],
)
def test_results_that_do_not_fit(model, words):
    with pytest.raises(ValueError, match=words):
        rule(RESULTS, "A(x).policy.p[0] <= 0.5")(A=model, x=tensor([1, 2]))


@pytest.mark.parametrize(
    "formula", ["A(x) <= 0", "A(x).p[0]", "[A(x), 1] > 0", "A(x)[0] > 0", "A(A(x)).value > 0"]
)
def test_a_result_must_be_chosen(formula):
    with pytest.raises(dl2c.SpecError, match="several results"):
        rule(RESULTS, formula)


def test_a_name_that_is_both_a_submodule_and_a_field():
    head = "model A -> logits[2], value[2] input x: real[2]"
    agent, x = Agent(lambda logits, value: {"logits": logits, "value": value}), tensor([1, 2])
    with pytest.raises(ValueError, match=r'\.layer\("value"\).*declare the results'):
        rule(head, "A(x).value <= 5")(A=agent, x=x)
    augment = dl2c.compile(f"{head} augment a strength 1: A(x).value[0] > 0").a
    with augment.attach(agent), pytest.raises(ValueError, match="two readings"):
        agent(x)
    assert rule(head, 'A(x).layer("value") <= 1')(A=agent, x=x).loss == 1
    same = Agent(lambda logits, _: {"logits": logits, "value": logits})
    assert rule(head, "A(x).value <= 1")(A=same, x=x).loss == 1


@pytest.mark.parametrize("kind", ["logits[1]", "logits", "prob[1]", "logprob[1]"])
def test_a_binary_classifier(kind, backend):
    c = rule(
        f"model N -> {kind} input x: real[1] input y: int", "class(N(x)) = y", backend, "product"
    )
    convert = {"prob[1]": torch.sigmoid, "logprob[1]": nn.LogSigmoid()}.get(kind, identity)
    x, y = tensor([-2], [0], [0], [3], grad=True), torch.tensor([1, 0, 1, 1])
    out = c(N=convert, x=x, y=y)
    expected = nn.functional.binary_cross_entropy_with_logits(x[:, 0], y.float(), reduction="none")
    assert out.satisfied.tolist() == [False, True, False, True]
    torch.testing.assert_close(out.loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), x) for t in (out.loss, expected)))


@pytest.mark.parametrize(
    ("kind", "conclusion", "expected"),
    [
        ("logits[1]", "class(N(x)) = y", [[-4], [4]]),
        ("logits[1]", "not class(N(x)) = 1", [[-4], [-4]]),
        ("multilabel[1]", "y = 1 -> N(x)[0]", [[0], [4]]),
    ],
)
def test_augmenting_a_sigmoid(kind, conclusion, expected):
    head, model = f"model N -> {kind} input x: any input y: int", nn.Identity()
    with dl2c.compile(f"{head} augment a strength 4: {conclusion}").a.attach(
        model, y=torch.arange(2)
    ):
        assert model(torch.zeros(2, 1)).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "good", "bad"), [("prob", 1, 1.5), ("prob", 0, -1), ("logprob", -99, 0.5)]
)
@pytest.mark.parametrize("declared", ["model", "input", "param"])
def test_probabilities_out_of_range_are_refused_on_every_call(kind, good, bad, declared):
    head = (
        f"model v -> {kind}[2] input x: real[2]"
        if declared == "model"
        else f"{declared} v: {kind}[2]"
    )
    c = rule(head, f"v{'(x)' * (declared == 'model')}[1] <= -0.5")

    def run(*values):
        given = tensor(*values) if declared == "param" else tensor(values)
        return c(v=identity, x=given) if declared == "model" else c(v=given)

    assert run(NAN, good).satisfied == (good < 0)
    for values in ([good, bad], [NAN, bad]):
        with pytest.raises(ValueError, match=f"declared `{kind}`.* holds {bad}"):
            run(*values)


def test_the_final_point_of_a_search_is_checked_for_probabilities():
    c = rule("model N -> prob input x: real", "forall t[] in [2, 3]: N(t) >= x")
    with pytest.raises(ValueError, match="declared `prob`"):
        c(N=identity, x=tensor(0.5))


def test_on_a_device_probabilities_are_read_once(monkeypatch):
    monkeypatch.setattr("dl2c_runtime.probabilities.is_free_to_read", lambda _: False)
    c = dl2c.compile("input p: prob constraint c: p <= 0.5").c
    with pytest.raises(ValueError, match="declared `prob`"):
        c(p=tensor(2))
    assert c(p=tensor(1)).loss == 0.5 and c(p=tensor(2)).loss == 1.5
