"""The first-order rules in examples/, each against its formula written as loops."""

from functools import cache
from itertools import product

import pytest
import torch

import dl2c
from dl2c_runtime.stages import torch_code
from helpers import EXAMPLES, identity, rule, tensor
from truths import T_NORMS, assert_same_loss

PRODUCT, MIXED = T_NORMS["product"], T_NORMS["godel(implies = product)"]


@cache
def load(name, backend):
    return dl2c.load(EXAMPLES / f"{name}.dl2", backend=backend)


def logits(*shape):
    return (torch.randn(shape) * 2).requires_grad_()


def check(out, logic, conjuncts, leaves):
    """`conjuncts` takes a sample's index and its probabilities for each leaf.

    With winners for probabilities, the same loops give the exact verdict.
    """

    def losses(convert):
        tables = [convert(leaf.double()) for leaf in leaves]
        samples = range(len(out.loss))
        return torch.stack(
            [logic.total(list(conjuncts(b, *(x[b] for x in tables)))).double() for b in samples]
        )

    assert_same_loss(out.loss, losses(lambda x: x.softmax(-1)), leaves)
    crisp = losses(lambda x: (x == x.amax(-1, keepdim=True)).double())
    assert torch.equal(out.satisfied, crisp == 0) and out.loss.any()


def test_nli(backend):
    pairs, calls = ["ph", "hz", "pz", "hp"], []
    scores = [logits(40, 3) for _ in pairs]

    def model(first, second):
        calls.append(first["name"] + second["name"])
        return scores[pairs.index(calls[-1])]

    def transitivity(_, ph, hz, pz):
        yield from (PRODUCT.implies(ph[0] * hz[0], pz[0]), PRODUCT.implies(ph[0] * hz[2], pz[2]))
        yield from (
            PRODUCT.implies(ph[1] * hz[0], 1 - pz[2]),
            PRODUCT.implies(ph[1] * hz[2], 1 - pz[0]),
        )

    def symmetry(_, ph, hp):
        return PRODUCT.implies(ph[2], hp[2]), PRODUCT.implies(hp[2], ph[2])

    given = {"NLI": model} | {name: {"name": name} for name in "phz"}
    check(load("nli", backend).transitivity(**given), PRODUCT, transitivity, scores[:3])
    assert sorted(calls) == ["hz", "ph", "pz"]
    check(load("nli", backend).symmetry(**given), PRODUCT, symmetry, [scores[0], scores[3]])


@pytest.mark.parametrize(("name", "operator"), [("Sum", int.__add__), ("Product", int.__mul__)])
def test_digits(name, operator, backend):
    x1, x2 = torch.rand(2, 3, 1, 28, 28)
    first, second, result = leaves = [logits(3, 10) for _ in range(3)]
    models = {"Digit": lambda x: first if torch.equal(x, x1) else second, name: lambda *_: result}
    out = load(f"digit_{name.lower()}", backend).coherent(x1=x1, x2=x2, **models)
    pairs = list(product(range(10), repeat=2))
    check(
        out,
        PRODUCT,
        lambda _, p, q, r: (PRODUCT.implies(p[a] * q[b], r[operator(a, b) % 10]) for a, b in pairs),
        leaves,
    )


def test_relations(backend):
    head, tail, relation = leaves = [logits(20, 4), logits(20, 4), logits(20, 6)]
    out = load("relations", backend).argument_types(
        Entity=identity, Relation=lambda *_: relation, head=head, tail=tail
    )
    types = [(1, 1, 2), (2, 3, 2), (3, 2, 2), (4, 1, 3), (5, 1, 1)]
    check(
        out,
        PRODUCT,
        lambda _, h, t, r: (PRODUCT.implies(r[k], h[a] * t[b]) for k, a, b in types),
        leaves,
    )


def lengths(*counts):
    return torch.arange(max(counts)) < torch.tensor(counts)[:, None]


def where(mask):
    return mask.nonzero()[:, 0].tolist()


def test_chunking(backend):
    scores, token, begin, inside = logits(9, 5, 5), lengths(*[5, 5, 3, 1] * 2, 4), [1, 3], [2, 4]

    scores.data[:, 0, 1] += 5
    scores.data[::2, 1, 4] += 5
    scores.data[3, 0, 2] += 9

    def conjuncts(b, p):
        yield from (1 - p[0, tag] for tag in inside)
        for t, x in product(where(token[b])[1:], range(2)):
            yield PRODUCT.implies(
                p[t, inside[x]], PRODUCT.either(p[t - 1, begin[x]], p[t - 1, inside[x]])
            )

    out = load("chunking", backend).transitions(
        Tagger=identity, words=scores, token=token, B=begin, I=inside
    )
    check(out, PRODUCT, conjuncts, [scores])


@pytest.mark.parametrize("tokens", [(4, 1, 3), (2, 6, 5)])
def test_unique_roles(tokens, backend):
    scores, verb, token, core = (
        logits(3, 2, max(tokens), 7),
        lengths(2, 1, 0),
        lengths(*tokens),
        [6, 1, 2, 3, 4, 5],
    )

    def conjuncts(b, p):
        for u, i, role in product(where(verb[b]), where(token[b]), core):
            yield MIXED.implies(
                p[u, i, role], MIXED.all(1 - p[u, j, role] for j in where(token[b]) if j != i)
            )

    out = load("unique_roles", backend).unique_roles(
        SRL=identity, sentence=scores, verb=verb, token=token, core=core
    )
    check(out, MIXED, conjuncts, [scores])


BEGIN, INSIDE = [1, 3, 5], [2, 4, 6]


def srl(backend, name, scores, verb, token, **more):
    given = {
        "SRL": identity,
        "sentence": scores,
        "verb": verb,
        "token": token,
        "B": BEGIN,
        "I": INSIDE,
    }
    return getattr(load("srl", backend), name)(**given, **more)


def test_frames(backend):
    scores, senses, verb, token = (
        logits(3, 2, 4, 7),
        logits(3, 2, 2),
        lengths(2, 1, 2),
        lengths(4, 2, 3),
    )
    listed, allowed, core = torch.rand(3, 2, 2) < 0.8, torch.rand(3, 2, 2, 2) < 0.5, [2, 0]

    def conjuncts(b, p, sense):
        for u, k in product(where(verb[b]), range(2)):
            outside = [core[c] for c in where(~allowed[b, u, k])]
            absent = (
                1 - MIXED.either(p[u, i, BEGIN[x]], p[u, i, INSIDE[x]])
                for i in where(token[b])
                for x in outside
            )
            yield from [MIXED.implies(sense[u, k], MIXED.all(absent))] * bool(listed[b, u, k])

    out = srl(
        backend,
        "frames",
        scores,
        verb,
        token,
        Sense=lambda _: senses,
        listed=listed,
        allowed=allowed,
        core=core,
    )
    check(out, MIXED, conjuncts, [scores, senses])


def test_references(backend):
    scores, verb, token = logits(4, 2, 4, 7), lengths(2, 1, 2, 1), lengths(4, 2, 3, 1)

    def conjuncts(b, p):
        for u, i in product(where(verb[b]), where(token[b])):
            yield MIXED.implies(
                p[u, i, BEGIN[2]], MIXED.any(p[u, j, BEGIN[0]] for j in where(token[b]))
            )

    check(
        srl(backend, "references", scores, verb, token, reference=[2], referent=[0]),
        MIXED,
        conjuncts,
        [scores],
    )


def overlap_parts(p, verbs, tokens, u, x):
    """The antecedent and the conclusion of every span of one verb and role."""
    begins, inside = p[..., BEGIN], p[..., INSIDE]
    for i, j in product(tokens[:-1], repeat=2):
        if i < j:
            others = [(v, y) for v in verbs for y in range(3) if (v, y) != (u, x)]
            q1 = [1 - MIXED.both(begins[v, j, y], inside[v, j + 1, y]) for v, y in others]
            q2 = [
                MIXED.any(
                    [begins[v, i, y], inside[v, i, y], 1 - inside[v, j, y], 1 - inside[v, j + 1, y]]
                )
                for v, y in others
            ]
            yield (
                MIXED.all([begins[u, i, x], inside[u, j, x], 1 - inside[u, j + 1, x]]),
                MIXED.all(q1 + q2),
            )


def test_overlap_keeps_the_four_likeliest_spans(backend):
    verb, token = lengths(2, 1, 2), lengths(4, 4, 3)  # at most three spans, so no tie decides
    scores = logits(3, 2, 4, 7)

    def conjuncts(b, p):
        for u, x in product(where(verb[b]), range(3)):
            yield from (
                MIXED.implies(*pair)
                for pair in overlap_parts(p, where(verb[b]), where(token[b]), u, x)
            )

    scores.data[:, :, 0, 1] += 6
    scores.data[:, 0, 1, 2] += 6
    scores.data[:, 1, 1:3, 4] += 6
    check(srl(backend, "overlap", scores, verb, token), MIXED, conjuncts, [scores])


def test_overlap_is_judged_on_every_span(backend):
    scores, verb, token = logits(12, 2, 9, 7), lengths(*[2] * 12), lengths(*[9] * 11, 5)
    scores.data[..., 1:3] += 1.5
    winners = (scores == scores.amax(-1, keepdim=True)).double()
    expected = [
        all(
            a <= c
            for u, x in product(range(2), range(3))
            for a, c in overlap_parts(p, [0, 1], where(mask), u, x)
        )
        for p, mask in zip(winners, token, strict=True)
    ]
    assert srl(backend, "overlap", scores, verb, token).satisfied.tolist() == expected
    assert len(set(expected)) == 2


SHORTLIST = "forall top 2 i in range(T), j in range(i) if m[i]: p[i, j] -> q[i, j]"
PAIRS = "input p, q: prob[T, T] input m: bool[T]"


def test_top_keeps_the_truest_antecedents(backend):
    p, q = ((torch.rand(6, 5, 5) * 0.9 + 0.05).requires_grad_() for _ in range(2))
    m = torch.rand(6, 5) < 0.6
    out = rule(PAIRS, SHORTLIST, backend, "product")(p=p, q=q, m=m)
    admitted = torch.ones(5, 5).tril(-1).bool() & m[:, :, None]
    chosen = torch.where(admitted, p, 0).flatten(1).topk(2).indices
    expected = ((p.double().log() - q.log()).relu() * admitted).flatten(1).gather(1, chosen).sum(1)
    assert_same_loss(out.loss, expected, [p, q])
    assert torch.equal(out.satisfied, ~(admitted & (p > 0.5) & (q <= 0.5)).flatten(1).any(1))


def test_top_keeps_theorem_1(backend):
    q = torch.ones(17, 4, 4)
    q.view(17, 16).fill_diagonal_(0)
    out = rule(PAIRS, SHORTLIST, backend)(
        p=torch.ones(17, 4, 4), q=q, m=torch.ones(17, 4, dtype=torch.bool)
    )
    assert torch.equal(out.loss == 0, out.satisfied) and (~out.satisfied).sum() == 6


def test_a_batch_taken_in_slices_gives_the_same(monkeypatch):
    c = rule("input v: logits[9] param w: real[9]", "forall i in range(9): v.p[i] <= w[i]")
    v, w = logits(11, 9), (torch.rand(9) / 5).requires_grad_()
    whole = c(v=v, w=w).loss
    wanted = torch.autograd.grad(whole @ torch.arange(11.0), (v, w))
    monkeypatch.setattr(torch_code, "CPU_SLICE", 30)
    sliced = c(v=v, w=w).loss
    torch.testing.assert_close(
        (sliced, *torch.autograd.grad(sliced @ torch.arange(11.0), (v, w))), (whole, *wanted)
    )


def test_violations_accumulate_for_each_rule_and_for_the_whole():
    c = rule(
        "input a, b: real input v: real[2]",
        "a > 0 -> b > 0, # why\n a > 5 <-> b > 5, forall t in v: t > 0 -> t > 1",
    )
    tally = c.violations()
    tally.update(c(a=tensor(1, 1, -1), b=tensor(1, -1, 9), v=tensor([0, 0], [0, 0], [2, 0])))
    tally.update(c(a=tensor(-1), b=tensor(-1), v=tensor([0, 0])))
    whole, rules = tally.compute()
    assert (whole.global_violation, whole.conditional_violation) == (2 / 4, 2 / 3)
    assert rules == [
        ("a > 0 -> b > 0", 4, 2, 1),
        ("a > 5 <-> b > 5", 4, 1, 1),
        ("forall t in v: t > 0 -> t > 1", 4, 1, 0),
    ]
    assert " 25.0%        50.0%  a > 0 -> b > 0" in str(tally.compute())
    tally.reset()
    assert tally.compute().whole.examples == 0


def test_violations_call_no_model_again_and_judge_a_search_at_its_witness():
    calls = []
    formula = "N(x) <= 2, forall t[], u[]: x > 0 and t in [0, 1] and u = t + x -> N(u) <= 2"
    c = rule("model N -> real input x: real", formula)
    out = c(N=lambda x: calls.append(1) or x, x=tensor(-1, 0.5, 1.5, 3))
    before, (satisfied, fired) = len(calls), out.rules
    assert satisfied.T.tolist() == [[True, True, True, False], [True, True, False, False]]
    assert fired[:, 1].tolist() == [False, True, True, True] and len(calls) == before


def test_verdicts_of_rules_are_never_read_from_changed_tensors():
    a = tensor(1)
    out = rule("input a: real", "a > 0, a > 2")(a=a)
    a += 5
    with pytest.raises(RuntimeError, match="changed in place"):
        _ = out.rules
