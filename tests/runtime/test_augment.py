"""Augmented layers against y' = g(s + strength * d(Z)) written by hand."""

import copy
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dl2c
from helpers import EXAMPLES

HEAD = "model N -> logits[3], a[4], b[4] input x: real[2] input z: prob[2] input flag: bool\n"
HEAD += "def A(k): sigmoid(N(x).a[k]) def B(k): sigmoid(N(x).b[k])\n"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.gate, self.b, self.c = (
            nn.Linear(2, 4),
            nn.Sigmoid(),
            nn.Linear(4, 4),
            nn.Linear(4, 3),
        )

    def forward(self, x):
        return self.c(self.b(self.gate(self.a(x))).relu_())


def augment(text, backend="torch", strength=2):
    return dl2c.compile(f"{HEAD}augment r strength {strength}: {text}", backend=backend).r


def assert_same(found, expected, leaves):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    weights = torch.randn_like(found)
    gradients = [
        torch.autograd.grad((y * weights).sum(), leaves, materialize_grads=True)
        for y in (found, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def at(size, *pairs):
    return sum(amount[:, None] * torch.eye(size)[place] for place, amount in pairs)


@pytest.mark.parametrize(
    ("text", "to_b"),
    [
        ("A(0) and z[1] -> B(2)", lambda a, b, z, flag: at(4, (2, (a[:, 0] + z[:, 1] - 1).relu()))),
        ("A(0) or not A(1) -> not B(0)", lambda a, b, z, flag: at(4, (0, -(a[:, 0] + 1 - a[:, 1]).clamp(max=1)))),
        ("flag -> B(0) and not N(x).b[1] > 0", lambda a, b, z, flag: at(4, (0, flag), (1, -flag))),
        ("z[0] -> B(1), z[1] -> B(1)", lambda a, b, z, flag: at(4, (1, z.sum(1)))),
        ("(z[0] or z[1]) and A(3) -> B(3)", lambda a, b, z, flag: at(4, (3, (z.sum(1).clamp(max=1) + a[:, 3] - 1).relu()))),
        ("B(0) <-> B(1)", lambda a, b, z, flag: at(4, (1, b[:, 0]), (0, b[:, 1]))),
        ("forall k in range(4) if k != 2: A(k) -> B((k * 2) % 4)", lambda a, b, z, flag: at(4, (0, a[:, 0]), (2, a[:, 1] + a[:, 3]))),
        ("(forall t in z: t) -> sigmoid(N(x).b)", lambda a, b, z, flag: (z.sum(1, keepdim=True) - 1).relu()),
        ("x[0] > 9 or z[0] -> B(0)", lambda a, b, z, flag: at(4, (0, z[:, 0]))),
    ],
)  # fmt: skip
def test_a_rule_adds_its_distance_to_the_pre_activation(text, to_b, backend):
    net, x, z, flag = (
        Net(),
        torch.randn(9, 2),
        torch.rand(9, 2, requires_grad=True),
        torch.rand(9) < 0.5,
    )
    a = net.a(x).sigmoid()
    expected = net.c((net.b(a) + 2 * to_b(a, net.b(a).sigmoid(), z, flag.float())).relu())
    with augment(text, backend).attach(net, z=z, flag=flag):
        assert_same(net(x), expected, [z, *net.parameters()])


def test_it_attaches_and_comes_off_and_adds_nothing_to_the_state():
    net, x = Net().eval(), torch.randn(3, 2)
    plain, keys = net(x), list(net.state_dict())
    attachment = augment("flag -> class(N(x)) = 1").attach(N=net, flag=torch.ones(3).bool())
    assert list(net.state_dict()) == keys and len(list(net.parameters())) == 6
    with torch.inference_mode():
        torch.testing.assert_close(net(x=x), plain + torch.tensor([0, 2, 0]))
    attachment.update(flag=torch.zeros(3).bool())
    assert torch.equal(net(x), plain)
    attachment.update(flag=torch.ones(3).bool())
    attachment.remove()
    assert torch.equal(net(x), plain)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in net.modules())


def test_rules_attached_separately_add_and_later_layers_see_the_result():
    net, x = Net(), torch.randn(5, 2)
    s = net.a(x)
    a = (s + 2 * at(4, (1, s[:, 0].sigmoid()), (0, s[:, 1].sigmoid()))).sigmoid()
    expected = net.c((net.b(a) + 2 * at(4, (0, a[:, 1]))).relu())
    with (
        augment("A(1) -> B(0)").attach(net),
        augment("A(0) -> A(1)").attach(net),
        augment("A(1) -> A(0)").attach(net),
    ):
        torch.testing.assert_close(net(x), expected)
        torch.testing.assert_close(copy.deepcopy(net)(x), expected)


def test_a_cyclic_rule_is_refused():
    with pytest.raises(dl2c.SpecError, match="cyclic: it changes `a`, which feeds the result"):
        augment("class(N(x)) = 0 -> A(0)")
    net = Net()
    with (
        augment("B(0) -> A(0)").attach(net),
        pytest.raises(ValueError, match="cyclic: it changes layer a, but reads layer b"),
    ):
        net(torch.randn(2, 2))
    assert net(torch.randn(2, 2)).shape == (2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flag -> A(0) or A(1)", "must conclude that neurons are on or off"),
        ("flag -> z[0]", "must conclude that neurons are on or off"),
        ("flag -> sum(N(x).a) > 0", "no neuron stands for it"),
        ("flag -> class(N(2 * x)) = 0", "on inputs alone"),
        ("class(N(z)) = 0 -> A(0)", "one call of `N`"),
        ("forall t[]: t > 0 -> A(0)", "only plain, finite quantifiers"),
    ],
)
def test_what_cannot_be_a_layer_is_refused(text, message):
    with pytest.raises(dl2c.SpecError, match=message):
        augment(text)


def test_wrong_use_is_named():
    net = Net()
    with pytest.raises(ValueError, match="no layer a; its layers are 0"):
        augment("A(0)").attach(nn.Sequential(net.a))
    with pytest.raises(ValueError, match="name the layer before it"):
        augment('N(x).layer("gate")[0] > 0').attach(net)
    with augment("flag -> A(0)").attach(net):
        with pytest.raises(TypeError, match="r is missing flag"):
            net(torch.randn(2, 2))
        with pytest.raises(RuntimeError, match="needs a call of the whole model"):
            net.forward(torch.randn(2, 2))


class Attends(nn.Module):
    """One attention, computed in each of the usual ways."""

    def __init__(self, style):
        super().__init__()
        self.style, self.softmax = style, nn.Softmax(-1)
        self.multi = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, first, second, addend=0):
        if self.style == "multi-head":
            return self.multi(first, second, second, need_weights=False)[0]
        parts = zip((first, second, second), self.multi.in_proj_weight.chunk(3), strict=True)
        q, k, v = ((x @ w.T).unflatten(2, (2, 2)).transpose(1, 2) for x, w in parts)
        self.scores = q @ k.mT / 2**0.5
        if self.style == "fused":
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            normalise = {"module": self.softmax, "method": lambda s: s.softmax(-1)}[self.style]
            mixed = normalise(self.scores + addend) @ v
        return self.multi.out_proj(mixed.transpose(1, 2).flatten(2))


class Reader(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, first, second):
        return {"logits": self.attend(first, second).mean(1)[:, :3]}


@pytest.mark.parametrize("style", ["module", "method", "fused", "multi-head"])
def test_attention_scores(style, backend):
    spec = """
        model N -> logits[3], attention "attend"[2, P, H]  input p, h: any  input related: bool[P, H]
        def aligned(k, i, j): N(p, h).attention("attend").p[k, i, j]
        augment r strength 3:
          forall k in range(2), i in range(P), j in range(H): related[i, j] and not aligned(k, i, 0) -> aligned(k, i, j)
    """
    net, first, second = Reader(Attends(style)), torch.randn(2, 3, 4), torch.randn(2, 5, 4)
    related = torch.rand(2, 3, 5) < 0.3
    with dl2c.compile(spec, backend=backend).r.attach(net, related=related):
        found = net(first, second)["logits"]
    net.attend.style = "method"
    net(first, second)
    addend = 3 * related[:, None] * (1 - net.attend.scores.softmax(-1)[..., :1])
    assert_same(
        found, net.attend(first, second, addend).mean(1)[:, :3], [net.attend.multi.in_proj_weight]
    )


def test_the_attention_example(backend):
    class Attend(nn.Module):
        def forward(self, first, second, addend=0):
            return (first @ second.mT + addend).softmax(-1) @ second

    rules, net = dl2c.load(EXAMPLES / "attention.dl2", backend=backend), Reader(Attend())
    first, second = torch.randn(4, 3, 4, requires_grad=True), torch.randn(4, 5, 4)
    given = {
        "related": torch.rand(4, 3, 5) < 0.4,
        "content": torch.rand(4, 3) < 0.5,
        "content2": torch.rand(4, 5) < 0.5,
    }
    both = given["content"][:, :, None] & given["content2"][:, None]
    addend = 4.0 * (given["related"] & both)
    aligned = ((first @ second.mT + addend).softmax(-1) * both).sum((1, 2)).clamp(max=1)
    expected = net.attend(first, second, addend).mean(1)[:, :3] - 4 * at(3, (0, 1 - aligned))
    with rules.related_words.attach(net, **given), rules.unaligned.attach(net, **given):
        assert_same(net(first, second)["logits"], expected, [first])


def test_the_chunking_example(backend):
    rules, net = dl2c.load(EXAMPLES / "chunking.dl2", backend=backend), nn.Linear(2, 7)
    words, begin, inside = torch.randn(2, 4, 2), [1, 3, 5], [2, 4, 6]
    token, noun = torch.arange(4) < torch.tensor([[4], [2]]), torch.rand(2, 4) < 0.5
    scores = net(words)
    p, expected = (
        scores.softmax(-1),
        scores - 16 * (noun & token)[..., None] * (torch.arange(7) > 2),
    )
    for t, x, y in product(range(3), repeat=3):
        distance = (p[:, t, begin[x]] + p[:, t, inside[x]]).clamp(max=1) * token[:, t + 1]
        expected[:, t + 1, inside[y]] -= 4 * distance * (x != y)
    given = {"token": token, "noun": noun, "B": begin, "I": inside, "not_for_nouns": [3, 4, 5, 6]}
    with rules.transitions_layer.attach(net, **given), rules.nouns.attach(net, **given):
        assert_same(net(words), expected, list(net.parameters()))


def test_a_constraint_reads_an_attention_as_an_augment_left_it():
    rules = dl2c.compile("""
        model N -> logits[3], attention "0"[P, H]  input x: any
        augment first strength 50: forall i in range(P): true -> N(x).attention("0").p[i, 0]
        constraint c: forall i in range(P): class(N(x).attention("0")[i]) = 0
    """)
    model, x = nn.Sequential(nn.Softmax(2)), torch.randn(4, 5, 3)
    assert not rules.c(N=model, x=x).satisfied.any()
    with rules.first.attach(model):
        assert rules.c(N=model, x=x).satisfied.all()


def test_a_later_edit_reads_a_layer_as_it_was_before_an_activation_in_place():
    model, x = Net(), torch.randn(9, 2)
    with augment("B(0) -> sigmoid(N(x)[1])").attach(model):
        found = model(x)
    expected = model(x) + 2 * at(3, (1, model.b(model.a(x).sigmoid())[:, 0].sigmoid()))
    assert_same(found, expected, list(model.parameters()))
