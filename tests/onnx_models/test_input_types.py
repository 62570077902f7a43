"""A search uses the type that an ONNX input has, and VNN-LIB's numbers are exact."""

import random
import re
from fractions import Fraction

import onnx.parser
import pytest
import torch

import dl2c
from dl2c import compiler
from dl2c.cli import querying
from dl2c.frontend import vnnlib
from helpers import identity


@pytest.fixture
def net(tmp_path):
    def load(graph):
        header = '<ir_version: 8, opset_import: ["" : 13, "ai.onnx.ml" : 1]> '
        onnx.save(onnx.parser.parse_model(header + graph), tmp_path / "net.onnx")
        return dl2c.load_onnx(tmp_path / "net.onnx")

    return load


def copier(kind):
    return f"n ({kind}[1, 2] x) => (double[1, 2] y) {{ y = Cast<to = 11>(x) }}"


def asserted(*formulas):
    names = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
    return names + "".join(f"(assert {formula})" for formula in formulas)


def ask(text, model, timeout=10):
    return dl2c.query(text, {"N": model}, timeout=timeout, seed=0)


def written(text, answer):
    result = vnnlib.result_file(compiler.Source(text), answer)
    return result.split()[0], {k: Fraction(x) for k, x in re.findall(r"(\w+) ([-\d.]+)", result)}


@pytest.mark.parametrize(
    ("kind", "bounds", "largest"),
    [
        ("uint8", "(<= 10.5 X_0 20.5)", 20),
        ("uint8", "(<= 250 X_0 900)", 255),
        ("int8", "(< -900 X_0 -5)", -6),
        ("bool", "(<= -3 X_0 3)", 1),
        ("int64", "(<= 16777210 X_0 16777219)", 16777219),
        ("float16", "(<= 0 X_0 0.7)", 0.69970703125),
        ("float", "(<= 0 X_0 0.1)", 0.09999999403953552),
        ("double", "(<= 0 X_0 0.1)", 0.09999999999999999),
    ],
)
def test_a_property_reaches_the_last_value_of_the_type_and_no_other(net, kind, bounds, largest):
    model, exact = net(copier(kind)), Fraction(largest)
    number = f"(/ {exact.numerator} {exact.denominator})"
    text = asserted(bounds, "(<= 0 X_1 1)", f"(>= Y_0 {number})")
    verdict, values = written(text, ask(text, model))
    assert verdict == "sat" and values["X_0"] == values["Y_0"] == exact
    assert not ask(asserted(bounds, "(<= 0 X_1 1)", f"(> Y_0 {number})"), model, 0.1).found


def test_an_integer_input_is_never_given_a_fraction(net):
    model = net(copier("uint8"))
    answer = ask(asserted("(<= 1 X_0 9)", "(= X_1 (* 0.5 X_0))", "(>= Y_1 4)"), model)
    assert answer.values["X"].tolist() == [8, 4]
    assert not answer.holds_at(X=torch.tensor([9, 4.5]))
    assert ask(asserted("(<= 1.2 X_0 1.8)"), model).status == "unsatisfiable"


@pytest.mark.parametrize("region", ["normInf(z - x) <= 1.5", "norm2(z - x) <= 1.9"])
def test_a_spec_searches_whole_numbers_in_the_range_of_the_type(net, region):
    spec = f"""model N -> real[2] input x: real[2]
        constraint c: forall z[2]: {region} -> sum(N(z)) >= sum(x) - 1"""
    x, model = torch.tensor([[0.0, 7], [5, 7]]), net(copier("uint8"))
    result = dl2c.compile(spec, backend="torch").c.options(seed=0, restarts=8)(N=model, x=x)
    assert result.satisfied.tolist() == [True, False]
    assert result.witness["z"][1].tolist() == [4, 6]
    for binder in ("z[2]", "int z[2]"):
        answer = ask(f"find {binder} where z[0] >= 254.5, z[1] <= 0.5, N(z)[0] >= 0", model)
        assert answer.values["z"].tolist() == [255, 0]


@pytest.mark.parametrize("norm", [1, 2])
def test_whole_numbers_in_a_ball_match_an_enumeration(net, norm):
    spec = f"""model N -> real[2] input x: real[2]
        constraint c: forall z[2]: norm{norm}(z - x) <= 1.3 -> sum(N(z)) <= 6.5"""
    steps = torch.arange(0, 5, 0.5)
    x, grid = torch.cartesian_prod(steps, steps), torch.cartesian_prod(*[torch.arange(8.0)] * 2)
    broken = ((torch.cdist(x, grid, norm) <= 1.3) & (grid.sum(1) > 6.5)).any(1)
    c = dl2c.compile(spec, backend="torch").c.options(seed=0, restarts=8)
    assert c(N=net(copier("uint8")), x=x).satisfied.tolist() == (~broken).tolist()


def test_declared_integers_beside_floats_and_initializers(net):
    model = net("""n (float[1, 2] x, float[2] w = {2, 3}, int64[1, 2] k, float[2] b = {9, 9})
        => (float[1, 2] y) { c = Cast<to = 1>(k)  s = Add(x, c)  p = Mul(s, w)  y = Add(p, b) }""")
    text = """(vnnlib-version <2.1>) (declare-network f (declare-input X float32 [1,2])
        (declare-input W float32 [2] initialized) (declare-input K int64 [1,2])
        (declare-input B float32 [2]) (declare-output Y float32 [1,2]))
        (assert (== X[0,0] 0.3)) (assert (== X[0,1] 0.1)) (assert (== B[0] 0)) (assert (== B[1] 0))
        (assert (<= 0 K[0,0] 9)) (assert (<= 0 K[0,1] 9))
        (assert (<= 8 Y[0,0] 10)) (assert (<= 8 Y[0,1] 10))"""
    answer = ask(text, model)
    assert answer.found and list(answer.values) == ["X", "K", "B"]
    assert "K int64 [1,2]\n4\n3\nB" in vnnlib.result_file(compiler.Source(text), answer)
    with pytest.raises(dl2c.SpecError, match="only the model knows"):
        dl2c.compile(text + "(assert (<= W[0] 1))")


@pytest.mark.parametrize("kind", ["float", "int64"])
def test_an_output_is_compared_with_the_decimal(net, kind):
    model = net(f"""n ({kind}[1, 2] x) => (float[1, 2] y) <float z = {{0}}, float b = {{0.7}}>
        {{ c = Cast<to = 1>(x)  p = Mul(c, z)  y = Add(p, b) }}""")
    for relation, truth in {"<": True, "<=": True, ">=": False, ">": False, "=": False}.items():
        text = asserted("(= X_0 0)", "(= X_1 0)", f"({relation} Y_0 0.7)")
        assert ask(text, model, 0).found == truth, relation


def test_unsat_is_written_exactly_when_the_bounds_are_empty():
    rng = random.Random(0)
    spellings = {
        "0.7": "7/10", "(- 0.8 0.1)": "7/10", "(* 7 0.1)": "7/10", "(/ 2.1 3)": "7/10",
        "0.70000000000000000001": "0.70000000000000000001", "(- (- 0.75))": "3/4", "(/ 3 4)": "3/4",
    }  # fmt: skip
    for _ in range(25):
        low, high = rng.choices(list(spellings), k=2)
        first, second = rng.choices(["<", "<="], k=2)
        a, b = Fraction(spellings[low]), Fraction(spellings[high])
        text = asserted(f"({first} {low} X_0)", f"({second} X_0 {high})", "(= X_1 0)")
        verdict, values = written(text, ask(text, identity, 0))
        assert (verdict == "unsat") == (a > b or (a == b and "<" in (first, second))), text
        if b - a > 0.01:
            assert eval(f"a {first} x {second} b", {"a": a, "b": b, "x": values["X_0"]}), text


@pytest.mark.parametrize(("boxes", "is_region"), [(3, True), (9000, False)])
def test_each_box_of_a_union_keeps_its_own_condition(boxes, is_region):
    cases = (
        f"(and (<= {i} X_0 {i}.1) (<= 0 X_1 0.{i % 3 + 1}) (>= Y_1 {0.19 if i == 1 else 0.31}))"
        for i in range(boxes)
    )
    text = asserted(f"(or {' '.join(cases)})")
    if is_region:
        assert 'rt.Within("union"' in "".join(compiler.to_python(compiler.Source(text)).split())
    verdict, x = written(text, ask(text, identity, 30))
    assert verdict == "sat" and 1 <= x["X_0"] <= Fraction("1.1")
    assert Fraction("0.19") <= x["X_1"] <= Fraction("0.2")


CLASSIFIER = """n (float[b, 2] x) => (int64[b] label, float[b, 2] p) {
    label, p = ai.onnx.ml.LinearClassifier<classlabels_ints = [3, 7], post_transform = "SOFTMAX",
        coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.0]>(x) }"""


def test_a_classifier_gives_a_spec_its_scores_and_a_property_its_outputs_in_order(net):
    model, x = net(CLASSIFIER), torch.tensor([[2.0, 0], [0, 2], [0, 3], [0, 4]])
    spec = dl2c.compile("model N -> prob[2] input x: real[2] constraint c: N(x)[1] >= 0.5")
    assert spec.c(N=model, x=x).satisfied.tolist() == [False, True, True, True]
    assert dl2c.audit(spec, {"x": x}, N=model)["c"].satisfied == 0.75
    answer = ask("find z[2] in [0, 3] where N(z)[0] >= 0.9 return N(z).label", model)
    assert answer.found and answer.returned[0].item() == 3
    text = """(declare-network f (declare-input X float32 [1,2]) (declare-output L int64 [1])
        (declare-output P float32 [1,2])) (assert (== L[0] 7)) (assert (>= P[0,1] 0.9))"""
    label, scores = ask(text, model).returned
    assert label.item() == 7 and scores[0, 1] >= 0.9
    lone = "(declare-const X_1 Real)(declare-const Y_0 Real)(assert (>= Y_0 5))"
    assert ask(lone, model).returned[0].item() == 7


@pytest.mark.parametrize(
    ("query", "white"),
    [
        ("i[8, 8] in [0, 255] where true", 255),
        ("i[3, 8, 8] where i[0] in [0, 255]", 255),
        ("i[8, 8] where 0 <= i <= 255", 255),
        ("i[8, 8] in [0, 1], k[3] in [0, 255] where true", 1),
        ("i[8, 8] in [0, 1], k[2, 3] where k in [0, 255]", 1),
        ("i[8, 8] in [0, 1] where sum(i) in [0, 255], 255 * i in [0, 255]", 1),
    ],
)
def test_only_a_bound_on_an_image_makes_255_white(query, white):
    assert querying._white_level(compiler.query_outline(compiler.Source(f"find {query}"))) == white
