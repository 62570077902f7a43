"""Queries that differ only in their numbers share a compile, and mean what they say."""

import pytest
import torch

import dl2c
from dl2c import api
from dl2c.diagnostics import Source
from dl2c.query_forms import form_of


@pytest.mark.parametrize(
    ("formula", "lifted"),
    [
        ("i in [-0.5, 2], 3<sum(i)<=4.5 and -2 < i[0] # 7", ["-0.5", "2", "3", "4.5", "-2"]),
        (
            "class(N(i)) = 1, N(i).p[1] > .8, N(i)[0] > N(i)[2] - 1e-3",
            ["1", ".8", "0", "2", "1e-3"],
        ),
        ("i in [v - 0.1, v + 0.1] init i = 0.5", ["0.1", "0.1"]),
        ("i in [0, 1], sum(i) = 2, i[2] % 2 = 0, 2 * i[0] < 3 * 2, i in {2, 3}", []),
        ("abs(i - v)[2] < 0.1 + 0.2, class(N(i)) in [2, 3], i in [3, 2], 0.1 < 0.2", []),
        ('N(i).layer("a < 2 ")[0] < 1e-60, N(i).p < 0.9999999, class(N(i)) = 2 - 1', []),
    ],
)
def test_only_numbers_that_a_name_could_replace_are_lifted(formula, lifted):
    form = form_of(text := f"find i[3] where {formula}", {"N", "v"})
    assert list(form.literals.values()) == lifted
    assert form.restored(form.text) == text.partition(" #")[0]


def test_one_compile_gives_each_text_its_own_answer():
    api._late_query.cache_clear()
    for label, low, least in [(0, 0.25, 0.5), (2, -3.5, 0.9), (1, 0.1, 0.2)]:
        text = (
            f"find i[3] where i in [{low}, 2.5], class(N(i)) = {label}, N(i).p[{label}] > {least}"
        )
        i = dl2c.query(f"{text} # {label}", {"N": torch.nn.Identity()}, seed=0).values["i"]
        assert low <= i.min() <= i.max() <= 2.5 and i.argmax() == label
        assert i.softmax(0)[label] > least
    assert api._late_query.cache_info().misses == 1


def test_failures_and_errors_quote_the_text():
    given, text = {"N": torch.nn.Identity()}, "find i[3] where i in [0.1, 0.3], N(i).p[2] > 0.90"
    lifted, plain = (dl2c.query(x, given, timeout=0, seed=0) for x in (text, Source(text)))
    assert [x.conjunct for x in lifted.failures] == ["N(i).p[2] > 0.90"]
    assert lifted.failures[0].amount == pytest.approx(plain.failures[0].amount)
    with pytest.raises(dl2c.SpecError, match=r"1:\d+: error: class 7 is out of range"):
        dl2c.query("find i[3] where i < 0.5, class(N(i)) = 7", given)
    with pytest.raises(dl2c.SpecError, match="1:26: error: unknown name `w`"):
        dl2c.query("find i[3] where i < 0.5, w < 3", given)
