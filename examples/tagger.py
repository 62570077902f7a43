"""Repairs a Hugging Face tagger's output, so that each I tag continues an entity of its type."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification, AutoTokenizer

import dl2c
from common.corpora import conll2000

SPEC = """
labels {names}
const ENTITIES = {entities}
model Tagger -> logits[T, {count}]
input input_ids, attention_mask: int[T]
input first: int[W]  # where each word's first piece is, padded with -1

def tag: class(Tagger(input_ids, attention_mask=attention_mask)[first])

constraint bio: forall w in range(W), (begin, inside) in ENTITIES if first[w] >= 0:
  tag[w] = inside -> w > 0 and tag[w - 1] in {{begin, inside}}
"""


def repair(model: Any, tokenizer: Any, sentences: list[list[str]]) -> Counter[str]:
    names = [model.config.id2label[index] for index in range(model.config.num_labels)]
    entities = json.dumps([["B" + name[1:], name] for name in names if name.startswith("I-")])
    spec = SPEC.format(names=json.dumps(names)[1:-1], entities=entities, count=len(names))
    bio, counts = dl2c.compile(spec).bio, Counter(sentences=len(sentences))
    for words in (sentences[start : start + 32] for start in range(0, len(sentences), 32)):
        batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        pieces = [batch.word_ids(row) for row in range(len(words))]
        starts = [torch.tensor([x.index(w) for w in sorted({*x} - {None})]) for x in pieces]
        first = pad_sequence(starts, batch_first=True, padding_value=-1)
        with torch.no_grad():
            output = model(**batch)
        counts["broken before"] += int((~bio(Tagger=output, first=first, **batch).satisfied).sum())
        decoded = bio.decode(Tagger=output, first=first, **batch)
        counts["broken after"] += int((~decoded.satisfied).sum())
        counts["tags changed"] += int((decoded.labels["Tagger"] != output.logits.argmax(2)).sum())
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dslim/bert-base-NER")
    parser.add_argument("--data", type=Path, help="a folder with CoNLL-2000's train and test files")
    args = parser.parse_args()
    text = [list(sentence.words) for sentence in conll2000(args.data).test]
    tagger = AutoModelForTokenClassification.from_pretrained(args.model)
    print(dict(repair(tagger, AutoTokenizer.from_pretrained(args.model), text)))
