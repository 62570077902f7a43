"""An audit finds what a dense grid finds, whatever the rule, the region, the names or the model."""

import re

import pytest
import torch
from torch import nn

import audit_cases
import dl2c


def test_audits_find_what_a_grid_finds():
    cases = [audit_cases.draw(seed) for seed in range(40)]
    violated = sum(int(case.is_violated.sum()) for case in cases)
    assert violated > 500 and sum(map(audit_cases.misses, cases)) <= 0.01 * violated


SPEC = """
    model net -> logits[3]  input data: real[size]  input label: int  param radius = 0.3
    def shifted(point): point * 2 + data
    def reference: net(data).p[label]
    def width: radius * (1 + mean(data))
    constraint rule: forall offset[size], amount[] in [0, 1]: abs(offset) <= width * amount
        and offset[0] + offset[1] <= 0 -> net(shifted(offset)).p[label] >= reference - 0.01
"""
OWN = [
    "net",
    "data",
    "size",
    "label",
    "radius",
    "shifted",
    "point",
    "reference",
    "width",
    "offset",
    "amount",
]


@pytest.mark.parametrize("first", range(0, len(audit_cases.NAMES.split()), 3))
def test_renaming_everything_changes_nothing(first):
    given = {"net": nn.Linear(4, 3), "data": torch.rand(16, 4), "label": torch.randint(3, [16])}

    def outcome(names):
        text = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), SPEC)
        rule = dl2c.compile(text, backend="torch").rule.options(seed=0)
        out = rule(**{names[name]: value for name, value in given.items()})
        return out.loss, out.rules.fired, out.witness[names["offset"]], out.witness[names["amount"]]

    renamed = outcome(dict(zip(OWN, (audit_cases.NAMES.split() * 2)[first:], strict=False)))
    torch.testing.assert_close(renamed, outcome({name: name for name in OWN}), rtol=0, atol=0)
    assert renamed[0].any()
