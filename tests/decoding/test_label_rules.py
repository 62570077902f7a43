"""The semantic loss and `decode` on the kinds of rule that people write."""

# ruff: noqa: E501
import itertools
import math
import pickle

import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid

import dl2c
from benchmarks import labels as benchmarks
from helpers import EXAMPLES

BIO = benchmarks.BIO.format(tags=5, types=2)
BACKENDS = pytest.mark.parametrize("backend", ["auto", "torch"])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rule(declarations, formula, **options):
    return dl2c.compile(f"{declarations}\nconstraint c using semantic: {formula}", **options).c


def scores(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def chain(logits, token, total=torch.logsumexp):
    """The forward algorithm for BIO with 5 tags."""
    steps = torch.zeros(5, 5, dtype=torch.float64)
    steps[[0, 3, 4], 2] = steps[[0, 1, 2], 4] = -math.inf
    logp = logits.log_softmax(-1)
    alpha = steps[0] + logp[:, 0]
    for t in range(1, logp.shape[1]):
        alpha = torch.where(
            token[:, t, None], total(alpha[..., None] + steps, 1) + logp[:, t], alpha
        )
    return total(alpha, 1)


@BACKENDS
def test_chains_of_any_length_with_padding_and_confident_logits(backend):
    bio = dl2c.compile(BIO, backend=backend).rule
    for length, scale in [(1, 1), (7, 1), (12, 1000), (300, 30)]:
        x = (scale * scores(9, length, 5)).detach().requires_grad_()
        token = torch.arange(length) <= torch.randint(length, (9, 1))
        padded = x.masked_fill(~token[..., None], math.nan if length == 7 else 0)
        loss, expected = bio(Tagger=padded, token=token).loss, -chain(x, token)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (loss, expected)))
        tags = bio.decode(Tagger=padded, token=token).labels["Tagger"]
        logp = x.log_softmax(-1).gather(2, tags[..., None])[..., 0]
        torch.testing.assert_close((logp * token).sum(1), chain(x, token, torch.amax))
        assert bio(Tagger=torch.eye(5)[tags] * 9, token=token).satisfied.all()


def test_a_temperature_after_the_index_still_names_one_label():
    bio = dl2c.compile(BIO.replace("(words)[t]", "(words)[t] / 2 + 1"), backend="torch").rule
    x, token = scores(3, 6, 5), torch.ones(3, 6, dtype=torch.bool)
    torch.testing.assert_close(bio(Tagger=x, token=token).loss, -chain(x / 2, token))
    assert {k: v.shape for k, v in bio.decode(Tagger=x, token=token).labels.items()} == {
        "Tagger": (3, 6)
    }


def test_a_chain_grows_linearly():
    bio, edges = dl2c.compile(BIO, backend="torch").rule, []
    for length in (50, 100, 150):
        bio.decode(Tagger=scores(1, length, 5), token=torch.ones(1, length, dtype=torch.bool))
        problem = list(bio.extension("decoding").problems._problems.values())[-1]
        edges.append(len(problem.circuit.tables.edge_sets))
    assert edges[2] - edges[1] == edges[1] - edges[0] < 50 * 25


def test_a_nan_that_counts_gives_a_nan_loss():
    x, token = scores(2, 3, 5).detach(), torch.ones(2, 3, dtype=torch.bool)
    x[0, 1, 0] = math.nan
    assert dl2c.compile(BIO).rule(Tagger=x, token=token).loss.isnan().tolist() == [True, False]
    c = rule("input m: multilabel[1]\ninput r: real", "m[0] and r > 0")
    loss = c(m=torch.zeros(3, 1), r=torch.tensor([math.nan, 1, -1])).loss
    torch.testing.assert_close(loss, torch.tensor([math.nan, math.log(2), 1e27]), equal_nan=True)
    c = rule("input v: logits[2, 2]\ninput y: int[2]", "all(y >= 0 -> class(v) = y)")
    assert c(v=torch.zeros(1, 2, 2), y=torch.tensor([[1, -100]])).loss == pytest.approx(math.log(2))


@pytest.mark.parametrize("digits", [4, 15])
def test_long_addition_agrees_with_a_recurrence(digits):
    (jobs,) = benchmarks.addition(digits).values()
    torch.testing.assert_close(*(job() for job in jobs.values()), rtol=1e-3, atol=1e-4)


def test_sums_out_of_range_are_impossible():
    c = rule("input a: logits[2, 10]\ninput s: int", "10 * class(a[0]) + class(a[1]) = s")
    given = {"a": scores(6, 2, 10), "s": torch.tensor([-(2**63), -1, 0, 99, 100, 2**63 - 1])}
    found = c.decode(**given)
    assert found.satisfied.tolist() == (c(**given).loss < 1e27).tolist() == [0, 0, 1, 1, 0, 0]
    assert found.labels["a"][2:4].tolist() == [[0, 0], [9, 9]]
    assert torch.equal(found.labels["a"][4], given["a"][4].argmax(-1))


def test_sudoku_is_decoded_by_the_solver_and_is_too_large_to_count(monkeypatch):
    monkeypatch.setattr(benchmarks, "PUZZLES", 2)
    (jobs,) = benchmarks.sudoku().values()
    assert torch.equal(jobs["dl2c"]().labels["N"], jobs["milp"]())
    monkeypatch.setattr(dl2c.decoding.loss, "_WORK", 100_000)
    monkeypatch.setattr(dl2c.decoding.decoder, "_WORK", 1000)
    semantic = dl2c.compile(benchmarks.SUDOKU, logic="semantic", backend="torch").rule
    with pytest.raises(TimeoutError, match="ran out of time"):
        blank = torch.zeros(1, 9, 9, dtype=torch.int64)
        semantic.options(timeout=1e-9).decode(N=scores(1, 9, 9, 9), given=blank)
    with pytest.raises(ValueError, match=r"too large to count exactly.*using product"):
        semantic(N=scores(1, 9, 9, 9), given=torch.zeros(1, 9, 9, dtype=torch.int64))


def best_by_trial(constraint, logits, **given):
    """Tries every labelling of one sample against the rule's own verdict."""
    *shape, tags = logits.shape[1:]
    every = torch.tensor(list(itertools.product(range(tags), repeat=math.prod(shape))))
    hot = torch.eye(tags, dtype=torch.float64)[every.view(-1, *shape)]
    given = {k: x.expand(len(hot), -1) if torch.is_tensor(x) else x for k, x in given.items()}
    valid = constraint(SRL=hot * 9, **given).satisfied
    logp = (hot * logits.log_softmax(-1)).flatten(1).sum(1)[valid]
    return every[valid][logp.argmax()].view(shape), -logp.logsumexp(0)


def test_unique_roles():
    unique = dl2c.load(EXAMPLES / "unique_roles.dl2", backend="torch").unique_roles
    given = {"verb": torch.tensor([[True, True]]), "token": torch.arange(5)[None] != 2}
    given["core"] = [1, 2] * 3
    x = scores(1, 2, 5, 3)
    labels, loss = best_by_trial(unique, x, **given)
    assert torch.equal(unique.decode(SRL=x, **given).labels["SRL"][0], labels)
    torch.testing.assert_close(unique.using("semantic")(SRL=x, **given).loss[0], loss)


def test_decode_covers_the_bindings_that_top_leaves_out():
    overlap = dl2c.load(EXAMPLES / "srl.dl2", backend="torch").overlap
    given = {"verb": torch.ones(1, 2) > 0, "token": torch.ones(1, 4) > 0, "B": [1], "I": [2]}
    for _ in range(3):
        x = scores(1, 2, 4, 3) + 4 * torch.eye(3)[torch.tensor([[1, 2, 0, 0], [0, 1, 2, 0]])]
        assert not overlap(SRL=x, **given).satisfied
        found = overlap.decode(SRL=x, **given).labels["SRL"][0]
        assert torch.equal(found, best_by_trial(overlap, x, **given)[0])
    with pytest.raises(dl2c.SpecError, match="drop `top`"):
        overlap.using("semantic")


def test_calls_are_named_and_every_output_has_labels():
    def model(*inputs):
        return sum(inputs)

    p, h, z = torch.randn(3, 50, 3)
    found = dl2c.load(EXAMPLES / "nli.dl2").transitivity.decode(NLI=model, p=p, h=h, z=z)
    assert set(found.labels) == {"NLI(p, h)", "NLI(h, z)", "NLI(p, z)"}
    c = rule(
        "model D -> logits[3]\ninput x: real[2, 3]\ndef d(v): class(D(v))",
        "d(x[0]) < d(x[1]), class(D(2 * x[0])) = 0",
    )
    assert set(c.decode(D=model, x=torch.randn(1, 2, 3)).labels) == {
        "D(x[0])",
        "D(x[1])",
        "D(2 * x[0])",
    }
    groups, x = dl2c.load(EXAMPLES / "groups.dl2").one_group, torch.randn(2, 100)
    x[0, 4] = 30
    found = groups.decode(N=x)
    assert found.satisfied.tolist() == [True, False]
    assert torch.equal(found.labels["N"], x.argmax(1))


@pytest.mark.parametrize(
    ("kind", "of_logits", "formula", "expected"),
    [
        ("logits[2]", lambda x: x, "class(v) = 0 or class(v.logp) = 1", lambda x: 0 * x[:, 0]),
        ("prob[2]", lambda x: x.softmax(1), "class(v) = 1", lambda x: -x.log_softmax(1)[:, 1]),
        ("prob[2]", lambda x: x.softmax(1), "class(v) = 1, v[1]", lambda x: -x.log_softmax(1)[:, 1]),
        ("logprob[2]", lambda x: x.log_softmax(1), "class(v) > 0", lambda x: -x.log_softmax(1)[:, 1]),
        ("prob[2]", torch.sigmoid, "v[0], v[1] < 0.5", lambda x: -logsigmoid(x[:, 0]) - logsigmoid(-x[:, 1])),
        ("multilabel[2]", lambda x: x, "sum(v.p > 0.5) = 2", lambda x: -logsigmoid(x).sum(1)),
        ("logits[1]", lambda x: x[:, :1], "class(v) = 1, v.p[0] > 0.5", lambda x: -logsigmoid(x[:, 0])),
        ("prob", lambda x: x[:, 0].sigmoid(), "class(v) = 0, not v", lambda x: -logsigmoid(-x[:, 0])),
        ("logits[2]", lambda x: x, "class(reshape(v, [1, 2])[0]) = 0, class(v) != 1", lambda x: -x.log_softmax(1)[:, 0]),
    ],
)  # fmt: skip
def test_each_kind_of_score_names_one_draw(kind, of_logits, formula, expected):
    x = scores(4, 2)
    found = rule(f"input v: {kind}", formula, backend="torch")(v=of_logits(x)).loss, expected(x)
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in found))


@BACKENDS
def test_ties_change_no_label_and_a_masked_class_is_a_last_resort(backend):
    c = rule("input v: logits[2, 3]\ninput y: int", "sum(class(v)) != y", backend=backend)
    v = torch.tensor([[[0.0, 0, 0], [0, 1, 1]], [[0, -math.inf, -math.inf]] * 2])
    found = c.decode(v=v, y=torch.tensor([3, 0]))
    assert found.satisfied.all() and found.labels["v"][0].tolist() == [0, 1]
    assert found.labels["v"][1].count_nonzero() == 1
    assert c.decode(v=v[:0], y=torch.tensor([3])[:0]).labels["v"].shape == (0, 2)


def test_it_works_as_other_logics_do():
    head = "model N -> logits[3]\ninput x: real[2]\ninput y: int"
    model, x, y = torch.nn.Linear(2, 3), torch.randn(8, 2), torch.randint(3, (8,))
    plain = dl2c.compile(f"{head}\nconstraint c: class(N(x)) = y, x[0] > 0 -> class(N(x)) >= 0").c
    c = pickle.loads(pickle.dumps(plain.using("semantic")))
    out, gradients = c.value_and_grad(N=model, x=x, y=y)
    expected = cross_entropy(model(x.requires_grad_()), y, reduction="none")
    torch.testing.assert_close(out.loss, expected)
    torch.testing.assert_close(gradients["x"], torch.autograd.grad(expected.sum(), x)[0])
    torch.testing.assert_close(out.rules, plain(N=model, x=x, y=y).rules)
    assert c(N=model(x).bfloat16(), x=x, y=y).loss.dtype is torch.float32
    with pytest.raises(ValueError, match="input y must be from 0 to 2"):
        c(N=model, x=x, y=y + 3)

    text = f"{head}\nconstraint c using semantic: forall z[2]: normInf(z - x) <= 0.1 -> class(N(z)) = y"
    spec = dl2c.compile(text)
    out = spec.c(N=model, x=x, y=y)
    torch.testing.assert_close(
        out.loss, cross_entropy(model(out.witness["z"]), y, reduction="none")
    )
    audited = dl2c.audit(spec, {"x": x.detach(), "y": y}, N=model)["c"]
    assert audited.satisfied == pytest.approx(out.satisfied.float().mean().item())
    with pytest.raises(dl2c.SpecError, match="has a searched variable"):
        spec.c.decode(N=model, x=x, y=y)


def test_the_torch_code_never_waits_for_a_device():
    bio = dl2c.compile(BIO, backend="torch").rule
    x = torch.empty(4, 6, 5, device="meta", requires_grad=True)
    token = torch.empty(4, 6, dtype=torch.bool, device="meta")
    assert torch.autograd.grad(bio(Tagger=x, token=token).loss.sum(), x)[0].is_meta
    assert bio.decode(Tagger=x, token=token).labels["Tagger"].shape == (4, 6)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("class(N(x)[:2]) = 0, class(N(x)) = 1", "overlap but differ"),
        ("class(N(x)[:2] + x[:2]) = class(N(x)[1:] + x[1:])", "index the result"),
        ("class(N(x + class(N(x)))) = 0", "a label is passed to a model"),
        ("class(N(x)) = 0 and N(x).p[0] and sigmoid(N(x))[1]", "two different ways"),
    ],
)
def test_what_cannot_be_counted_is_refused(formula, message):
    with pytest.raises((dl2c.SpecError, ValueError), match=message):
        rule("model N -> logits[3]\ninput x: real[3]", formula)(N=torch.neg, x=torch.randn(2, 3))
