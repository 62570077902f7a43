"""A faulty spec gets a place, a cause and a hint. A doubtful one gets a warning."""

import pytest

import dl2c
from dl2c import compiler
from dl2c.diagnostics import Source

HEAD = "model N -> logits[3] input x: real[4] input y: int input text: any param eps = 0.1\n"


def faults(spec):
    with pytest.raises(dl2c.SpecError) as caught:
        dl2c.compile(spec)
    return caught.value


def test_a_fault_shows_its_place_a_caret_and_a_hint():
    assert str(faults(HEAD + "constraint c: x <= epz")) == (
        "<spec>:2:20: error: unknown name `epz`\n"
        "    constraint c: x <= epz\n"
        "                       ^^^\n"
        "    hint: did you mean `eps`?"
    )


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        ("constraint c: x <= N(x)", 15, "shapes [4] and [3] do not broadcast"),
        ("constraint c: x[4] <= 0", 15, "index 4 is out of range for size 4"),
        ("constraint c: forall i in range(4): x[i + 1] <= 0", 37, "exclude it with a guard"),
        ("constraint c: class(N(x)) = 3", 15, "class 3 is out of range"),
        ("constraint c: x[0, 1] <= 0", 15, "leave out the batch axis"),
        ("constraint c: x[eps] <= 0", 15, "an index must be an integer"),
        ("constraint c: [](x) > 0", 15, "cannot be called"),
        ("constraint c: class([]) = 0", 15, "no largest element"),
        ("constraint c: y = 0 or [][0] > 0", 24, "no element to index"),
        ("constraint c: x", 15, "expected a formula"),
        ("constraint c: text <= 0", 15, "can only be passed to a model"),
        ("constraint c: x.p <= 0", 15, "declare the model or input as `logits`"),
        ("constraint c: N(x).prob <= 0", 15, "write `.p`"),
        ("constraint c: N <= 0", 15, "`N` must be called"),
        ("constraint c: x(0) <= 0", 15, "index with square brackets"),
        ("constraint c: norminf(x) <= 0", 15, "did you mean `normInf`?"),
        ("constraint c: clamp(x) <= 0", 15, "write `clamp(x, low, high)`"),
        ("constraint c: sum(x, 1) <= 0", 15, "there is no axis 1"),
        ("constraint c: kl(N(x), N(x).p) <= 0", 15, "add `.p`"),
        ("constraint c: reshape(x, 3) <= 0", 15, "cannot reshape [4] to [3]"),
        ("constraint c: x @ N(x) <= 0", 15, "cannot multiply shapes [4] and [3]"),
        ("constraint c: y in [x, x, x]", 20, "exists row in TABLE"),
        ("constraint c: x[x > 0] <= x", 15, "select different elements"),
        ("constraint c: N(x[x > 0]) <= 0", 15, "depends on the data"),
        ("constraint c: forall i in range(y): x <= i", 22, "use a guard"),
        ("constraint c: exists z[4]: z <= x", 15, "only look for a counterexample"),
        ("constraint c: (forall z[4]: z <= x) -> y = 1", 16, "the left side of `->`"),
        ("constraint c: forall i in range(2): forall t[]: t <= i", 44, "move `forall t[]` outside"),
        ("constraint c: real(forall t[]: t <= 1) <= 0", 20, "as a number, a mask or a guard"),
        ("constraint c: forall z: z <= 1", 23, "or a shape"),
        ("constraint c using dl3: x <= 0", 20, "did you mean `dl2`?"),
        ("constraint c using dl2(xi = 0): x <= 0", 20, "`xi` must be a number"),
        ("constraint c: x <= 0 && y = 1", 22, "write `and`"),
        ("constraint c: y = 1 => x <= 0", 22, "write `->`"),
        ("constraint c: (x <= 0", 22, "expected `)`"),
        ("constraint c x <= 0", 14, "expected `:`"),
        ("constrant c: x <= 0", 1, "did you mean `constraint`?"),
        ("constraint lambda: x <= 0", 12, "choose another name"),
        ("constraint torch: x <= 0", 12, "choose another name"),
        ("constraint c: x <= 0 constraint c: x >= 0", 33, "two constraints"),
        ("input x: int constraint c: true", 7, "first declared on line 1"),
        ("input w: text constraint c: true", 10, "choose from"),
        ("param k: int = 0.5 constraint c: true", 16, "its default is real"),
        ("const C = [[1], [2, 3]] constraint c: true", 11, "pad the short rows"),
        ("const C = eps constraint c: true", 11, "name any other term with `def`"),
        ("const C = C constraint c: true", 11, "in terms of itself"),
        ("def f(t): f(t) constraint c: f(x)", 11, "in terms of itself"),
        ("def f(t): t > 0 constraint c: f(x, x)", 31, "takes 1 arguments, not 2"),
        ("def unused: nothing > 0 constraint c: true", 13, "unknown name `nothing`"),
    ],
)
def test_each_kind_of_fault(text, column, words):
    error = faults(HEAD + text)
    assert [d.span[:2] for d in error.diagnostics] == [(2, column)]
    assert words in str(error)


def test_every_fault_is_listed_once():
    spec = "input w: rael\ndef f: oops > 0\nconstraint a: f, p > q\nconstraint b: f, w > 0, r"
    assert [d.span[:2] for d in faults(spec).diagnostics] == [
        (1, 10),
        (2, 8),
        (3, 18),
        (3, 22),
        (4, 25),
    ]


def test_parsing_resumes_after_a_syntax_error():
    spec = "input x real\nconstraint a: x <=\nconstraint b: x > 0\nconstraint c: x > > 0"
    assert [d.span[:2] for d in faults(spec).diagnostics] == [(1, 9), (3, 1), (4, 19)]


def test_an_empty_spec_is_refused():
    assert "has no constraint" in str(faults("# nothing yet\n"))


def test_limits_are_refused_with_a_message():
    assert "nested more than" in str(faults(HEAD + "constraint c: " + "-" * 5000 + "x <= 0"))
    assert "elements" in str(faults("input w: real[100000] constraint c: w[:, None] * w <= 0"))


def test_definitions_that_double_are_refused():
    doubling = "".join(f"def f{n + 1}(t): f{n}(t + 1) + f{n}(t + 2)\n" for n in range(40))
    spec = f"input x: real def f0(t): t\n{doubling} constraint c: f40(x) <= 0"
    assert "inlines definitions more than" in str(faults(spec))


def test_shared_definitions_do_not_blow_up():
    doubling = "".join(f"def f{n + 1}(t): f{n}(t) and f{n}(t)\n" for n in range(40))
    assert dl2c.compile(f"input x: real def f0(t): t <= 0\n{doubling} constraint c: f40(x)").c


@pytest.mark.parametrize(
    ("formula", "warning"),
    [
        ("x[0] < 0 and x[0] > 1 -> N(x)[0] <= 0", "can never be violated"),
        ("norm2(x) < 0 -> N(x)[0] <= 0", "can never be violated"),
        ("N(x).p[0] <= 1.5", "can never be violated"),
        ("forall i in range(0): N(x)[i] <= 0", "can never be violated"),
        ("N(x).p[0] > 2", "can never be satisfied"),
        ("forall z[4]: z in [1, 0] -> N(z)[0] <= 0", "no point meets the bounds on `z`"),
        ("argmax(N(x)) = y", "gives no gradient"),
        ("detach(N(x)) <= x[0]", "gives no gradient"),
        ("class(N(x)) = y", None),
        ("x[0] <= 1 and x[0] >= 1 -> N(x).p[0] <= 0.5", None),
        ("forall z[4]: z in [1, 1] -> N(z)[0] <= 0", None),
    ],
)
def test_warnings(formula, warning):
    found = compiler.check(Source(f"{HEAD}constraint c: {formula}"))
    assert [warning in d.message for d in found] == [True] * bool(warning)
