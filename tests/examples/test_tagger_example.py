"""The tagger example, with a tiny random model, beside a list of every labelling."""

import itertools

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from helpers import EXAMPLES, rule

NAMES = ["I-PER", "O", "B-LOC", "B-PER", "I-LOC"]


def is_well_formed(tags):
    pairs = itertools.pairwise(["O", *(NAMES[tag] for tag in tags)])
    return all(tag[0] != "I" or before[1:] == tag[1:] for before, tag in pairs)


def test_the_tagger_is_repaired(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES)
    import tagger

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "##a", "##b"]
    tokenizer = transformers.BertTokenizerFast(vocab={x: i for i, x in enumerate(pieces)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=len(pieces), num_hidden_layers=1, id2label=dict(enumerate(NAMES)), **sizes
    )
    torch.manual_seed(2)
    model = transformers.BertForTokenClassification(config).eval()
    words = ["a", "ba", "abb"]
    sentences = [list(x) for n in (1, 2, 3) for x in itertools.product(words, repeat=n)]

    broken = changed = 0
    for sentence in sentences:
        alone = tokenizer(sentence, is_split_into_words=True, return_tensors="pt")
        first = list(itertools.accumulate(map(len, sentence[:-1]), initial=1))
        scores = model(**alone).logits[0, first].tolist()
        every = itertools.product(range(len(NAMES)), repeat=len(sentence))
        ranked = sorted(every, key=lambda tags: -sum(map(list.__getitem__, scores, tags)))
        broken += not is_well_formed(ranked[0])
        changed += sum(map(int.__ne__, ranked[0], next(filter(is_well_formed, ranked))))
    counts = tagger.repair(model, tokenizer, sentences)
    assert 0 < broken < len(sentences)
    assert list(counts.values()) == [len(sentences), broken, 0, changed]


@pytest.mark.parametrize(
    "formula",
    [
        """forall w in range(W) if first[w] >= 0:
            class(v[first[w]]) = 2 -> w > 0 and class(v[first[w - 1]]) != 0""",
        """forall t in range(T) if head[t]: class(v[t]) = 2 ->
            exists s in range(t) if head[s] and count(head[s + 1 : t]) = 0: class(v[s]) != 0""",
    ],
)
def test_the_semantic_loss_skips_the_pieces_of_words(formula, monkeypatch):
    monkeypatch.setattr("dl2c.decoding.loss._WORK", 100_000)
    declarations = "input v: logits[T, 3]  input head: bool[T]  input first: int[W]"
    torch.manual_seed(0)
    v, head = torch.randn(2, 24, 3), torch.rand(2, 24) < 0.6
    first = pad_sequence([x.nonzero()[:, 0] for x in head], batch_first=True, padding_value=-1)
    out = rule(declarations, formula, logic="semantic")(v=v, head=head, first=first)
    for rows, flags, loss in zip(v.softmax(2), head, out.loss, strict=True):
        outside, within = 1, 0  # the probability of a well-formed start that ends so
        for p in rows[flags]:
            outside, within = (outside + within) * p[0], (outside + within) * p[1] + within * p[2]
        torch.testing.assert_close(loss, -(outside + within).log())
