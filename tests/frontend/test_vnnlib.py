"""VNN-LIB properties, on files and models that the tests write."""

# ruff: noqa: E501

import gzip
import json
import random
import runpy
from fractions import Fraction

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import dl2c
from dl2c import compiler
from dl2c.cli import app
from dl2c.frontend import vnnlib
from dl2c.onnx_models.operators import OPERATORS
from helpers import identity
from onnx_graphs import Graph, run_onnxruntime


def version_1(assertions, inputs=2, outputs=2):
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    return "".join(f"(declare-const {name} Real)\n" for name in names) + assertions


def within(name, low, high):
    return f"(assert (>= {name} {low}))(assert (<= {name} {high}))\n"


SQUARE = within("X_0", -1, 1) + within("X_1", -1, 1)
NETWORK = "(vnnlib-version <2.0>) (declare-network f (declare-input X float32 [1, 2]) (declare-output Y float32 [1,2]))\n"  # fmt: skip


def ask(text, model=identity, timeout=10, **models):
    return dl2c.query(text, models or {"N": model}, timeout=timeout, seed=0)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def net(tmp_path):
    """It doubles its input, and has the fixed shapes of an ACAS Xu network."""
    g = Graph([1, 1, 1, 2], opset=8)
    return g.save(tmp_path / "my net.onnx", g.MatMul(g.Reshape("x0", [1, 2]), 2 * np.eye(2)))


CONDITIONS = [
    ("(assert(or(and(>= Y_0 0.9))(and(<= Y_0 -5))))(assert(<= Y_1(- 0.5)))", lambda a, b: a >= 0.9 and b <= -0.5),
    ("(assert (> (+ (* 2 Y_0) (* -3.0 X_1) 1e-1) 5))", lambda a, b: 2 * a - 3 * b > 4.9),
    ("(assert (<= (* X_0 Y_1 Y_1) -.9))(assert (< (/ Y_0 Y_1 2) 0))", lambda a, b: a * b * b <= -0.9 and b > 0),
    ("(assert (<= 0.5 (- Y_0 Y_1 0.25) 0.501))", lambda a, b: 0.75 <= a - b <= 0.7511),
    ("(assert (= X_0 0.25))(assert (== X_1 X_0))", lambda a, b: a == b == 0.25),
    ("(assert (<= X_0 X_1))(assert (>= X_0 X_1))(assert (> Y_0 0.99))", lambda a, b: a == b > 0.99),
    ("(assert (= X_1 (* 4 X_0)))(assert (> Y_0 0.24))", lambda a, b: 0.96 < b == 4 * a <= 1),
    ("(assert (not (=> (> Y_0 0.9) (or false (<= -0.9 Y_1 1)))))", lambda a, b: a > 0.9 and b < -0.9),
    ("(assert (< X_0 X_1))(assert (> Y_0 0.999))(assert (!= Y_1 1))", lambda a, b: 0.999 < a < b < 1),
    ("(set-logic QF_NRA)(assert (and true (< 1 2)))(check-sat)", lambda a, b: max(abs(a), abs(b)) <= 1),
]  # fmt: skip


@pytest.mark.parametrize(("assertions", "check"), CONDITIONS, ids=range(len(CONDITIONS)))
def test_the_query_and_the_constraint_find_a_counterexample(assertions, check):
    module = dl2c.compile(version_1(SQUARE + assertions), backend="torch")
    answer = module.query(N=identity, seed=0, timeout=10)
    assert answer.found and check(*answer.values["X"].tolist())
    result = module.safe.options(seed=0, steps=30, restarts=8)(N=identity)
    assert bool(result.satisfied) != bool(result.loss > 0)
    assert bool(result.satisfied) != check(*result.witness["X"][0].tolist())


def test_random_formulas_mean_what_python_makes_of_them():
    rng = random.Random(0)

    def term(depth):
        if not depth or rng.random() < 0.4:
            word = rng.choice(["X_0", "X_1", "Y_0", "Y_1", "1", "-0.5", "0"])
            return word, word
        head, (texts, codes) = rng.choice("+-*"), several(term, depth, 1)
        code = f"-{codes[0]}" if head == "-" and len(codes) == 1 else f" {head} ".join(codes)
        return f"({head} {' '.join(texts)})", f"({code})"

    def formula(depth):
        if not depth or rng.random() < 0.2:
            head, ((a, x), (b, y)) = rng.choice(["<", "<=", ">", ">=", "!="]), (term(1), term(0))
            return f"({head} {a} {b})", f"({x} {head} {y})"
        head, (texts, codes) = rng.choice(["and", "or", "or", "not"]), several(formula, depth, 2)
        if head == "not":
            return f"(not {texts[0]})", f"(not {codes[0]})"
        return f"({head} {' '.join(texts)})", f"({f' {head} '.join(codes)})"

    def several(make, depth, least):
        return zip(*(make(depth - 1) for _ in range(rng.randint(least, 3))), strict=True)

    grid = [(a, b) for a in (-1, -0.5, 0, 1) for b in (-0.5, 0, 0.5, 1)]
    for _ in range(15):
        texts, codes = several(formula, 3, 1)
        text = version_1(SQUARE + "".join(f"(assert {text})" for text in texts))
        answer = ask(text, lambda x: -2 * x.flip(1), timeout=0)
        for a, b in grid:
            truth = eval(" and ".join(codes), {"X_0": a, "X_1": b, "Y_0": -2 * b, "Y_1": -2 * a})
            assert answer.holds_at(X=torch.tensor([a, b]).float()) == truth, (text, a, b)


@pytest.mark.parametrize(
    ("negated", "plain"),
    [
        ("(not (or (> X_0 0.1) (<= X_1 0.7) false))", "(and (<= X_0 0.1) (> X_1 0.7))"),
        ("(=> (> X_0 0.1) (not (< X_1 0.7)) (< Y_0 0.3))", "(or (<= X_0 0.1) (< X_1 0.7) (< Y_0 0.3))"),
        ("(and (not (=> (< X_0 0.1) (not true))) (not (!= X_1 X_0)))", "(and (< X_0 0.1) (= X_1 X_0))"),
    ],
)  # fmt: skip
def test_a_negated_assertion_gives_the_same_boxes_and_rounding(negated, plain):
    sources = (compiler.Source(version_1(f"{SQUARE}(assert {x})")) for x in (negated, plain))
    first, second = (compiler.to_ir(source, until="frontend") for source in sources)
    assert first == second


def test_clauses_are_alike_whatever_the_order_of_their_operands():
    def clauses(count):
        rng, atoms = random.Random(0), ["(< Y_0 {})", "(> Y_1 {})", "(> Y_0 {})", "(< X_0 Y_1)"]
        rows = (" ".join(x.format(i) for x in rng.sample(atoms, 4)) for i in range(count))
        return compiler.Source(version_1("".join(f"(assert (or {row}))" for row in rows)))

    few, many = (compiler.to_ir(clauses(count), until="frontend") for count in (3, 60))
    assert few.count("%") == many.count("%")


def test_a_bound_on_a_copy_narrows_its_original():
    answer = ask(version_1(within("X_0", 0, 1) + "(assert (= X_0 X_1))" + within("X_1", 0.3, 0.3)))
    assert answer.found and answer.values["X"].flatten().tolist() == pytest.approx([0.3, 0.3])


def test_inputs_that_equalities_fix_need_no_bounds_for_a_proof():
    tied = within("X_0", 0, 1) + "(assert (= X_1 (* 2 X_0)))(assert (>= Y_1 2.5))"
    assert ask(version_1(tied)).proved


def test_a_text_is_read_once_whatever_its_name():
    text = version_1(SQUARE)
    assert vnnlib.read_property(compiler.Source(text, "a.vnnlib")) is vnnlib.read_property(
        compiler.Source(text)
    )


def test_a_region_that_leaves_an_input_out_keeps_its_outer_bounds():
    union = "(assert (or (and (<= X_0 -0.9) (<= X_1 -0.9)) (and (>= X_0 0.9)) (and (>= X_0 2))))"
    x = ask(version_1(SQUARE + union + "(assert (>= Y_1 0.99))")).values["X"]
    assert 0.9 <= x[0] <= 1 and 0.99 <= x[1] <= 1
    for outside in ("(> Y_1 1)", "(< -0.89 Y_0 0.89)"):
        assert not ask(version_1(f"{SQUARE}{union}(assert {outside})"), timeout=0.2).found


def test_200_boxes_each_with_its_own_condition_share_one_batch_and_one_code():
    def union(count):
        cases = (
            f"(and (>= X_0 {i}) (<= X_0 {i}.5) (>= Y_{i % 2} {i}.{4 if i == 136 else 6}){' (< Y_1 9)' * (i % 3)})"
            for i in range(count)
        )
        return version_1(within("X_1", -1, 0) + f"(assert (or {' '.join(cases)}))")

    module = dl2c.compile(union(200), backend="torch")
    answer = module.query(N=nn.Identity(), seed=0, timeout=10)
    assert 136.4 <= answer.values["X"][0] <= 136.5 and answer.evaluations < 200
    result = module.safe.options(seed=0)(N=identity)
    assert not result.satisfied and result.witness["X"].shape == (1, 200, 2)
    assert dl2c.compile(union(20), backend="torch").safe(N=identity).satisfied
    few, many = (compiler.to_ir(compiler.Source(union(count))) for count in (20, 200))
    assert few.count("\n") == many.count("\n")


def test_bounds_and_disjuncts_are_arrays():
    def robustness(inputs, outputs):
        box = "".join(within(f"X_{i}", -i, i + 1) for i in range(inputs))
        rivals = "".join(f"(and (>= Y_{i} Y_0))" for i in range(1, outputs))
        return compiler.Source(version_1(f"{box}(assert (or {rivals}))", inputs, outputs))

    small, large = (compiler.to_ir(robustness(*sizes)) for sizes in ((9, 9), (3072, 200)))
    assert small.count("\n") == large.count("\n")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bounds_are_rounded_inward_from_the_decimals(dtype):
    model = nn.Linear(3, 1, bias=False, dtype=dtype)
    model.weight.data[:] = torch.tensor([1, -1, 0])
    box = within("X_0", 0, 0.1) + within("X_1", 0.7, 1) + within("X_2", 0.3, 0.3)
    x = ask(version_1(box + "(assert (> Y_0 5))", 3, 1), model, timeout=0.2).values["X"]
    high, low = map(Fraction, x[:2].tolist())
    assert 0.09999999 < high <= Fraction("0.1") and Fraction("0.7") <= low < 0.7000001
    assert x[2] == torch.tensor(0.3, dtype=dtype)
    # 0.7 in float32 is below 0.7.
    assert not ask(version_1("(assert (>= Y_0 0.7))", 1, 1), lambda x: x * 0 + 0.7, 0.05).found


def test_version_2_with_several_networks_inputs_and_outputs(tmp_path):
    text = """(vnnlib-version <2.0>)
    (declare-network lambda
        (declare-input A float32 [1, 2, 2]) (declare-input torch real [])
        (declare-hidden H float32 [1, 4] "sum \\"1\\"")
        (declare-output Y float32 [1, 4]) (declare-output Z float32 [1, 4]))
    (declare-network g (equal-to lambda)
        (declare-input B float32 [1, 2, 2]) (declare-input t real [])
        (declare-output V float32 [1, 4]) (declare-output W float32 [1, 4]))
    (declare-network h (declare-input C real [2]) (declare-output U real [2]))
    (assert (== A[0, 1, 0] B [0,1,0])) (assert (== t 1)) (assert (<= 2 torch 3)) ; \"\"\" \\
    (assert (>= H[0,2] 9)) (assert (<= Z[0,1] -4)) (assert (> (+ V[0,0] U[1]) W[0,2]))
    """
    g = Graph([1, 2, 2], [])
    total = g.Add(g.Flatten("x0"), "x1", name='sum "1"')
    path = g.save(tmp_path / "net.onnx", g.Relu(total), g.Neg(total))
    answer = ask(text, **{"lambda": dl2c.load_onnx(path), "h": identity})
    a, s, b, t, c = answer.values.values()
    assert answer.found and (a.shape, s.shape, t) == ((1, 2, 2), (), 1)
    assert a[0, 1, 0] == b[0, 1, 0] >= 9 - s and a[0, 0, 1] + s >= 4 and 2 <= s <= 3
    assert (b[0, 0, 0] + 1).relu() + c[1] > -(b[0, 1, 0] + 1)
    lines = vnnlib.result_file(compiler.Source(text), answer).splitlines()
    assert lines[:2] == ["sat", "A float32 [1,2,2]"] and lines[6] == "torch real []"
    assert list(map(float, lines[2:6])) == a.flatten().tolist()
    assert [line.split()[0] for line in lines if "[" in line] == ["A", "torch", *"HYZBtVWCU"]


def test_one_network_is_bound_by_its_name_or_as_n_and_indices_give_a_shape():
    text = NETWORK + "(assert (> Y[0,1] 3))"
    for name in "fNf":
        assert ask(text, **{name: nn.Linear(2, 2)}).values["X"].shape == (1, 2)
    text = "(declare-const X_1_2 Real)(declare-fun Y_5 () Real)(assert (> Y_5 X_1_2 7))"
    assert ask(text, lambda x: x.square()).values["X"][1, 2] > 7


def test_a_point_that_onnxruntime_refutes_is_passed_over(net, monkeypatch):
    model = dl2c.load_onnx(net)
    monkeypatch.setitem(OPERATORS, "MatMul", lambda a, b: a @ b + 0.5)  # a wrong conversion
    assert ask(version_1(SQUARE + "(assert (>= Y_0 1.99))"), model).values["X"][0] >= 0.995
    assert not ask(version_1(SQUARE + "(assert (>= Y_0 2.1))"), model, timeout=0.3).found


def test_training_on_a_property_removes_its_counterexamples(net):
    union = "(assert (or (>= X_0 0.5) (<= X_1 -0.5)))"
    module = dl2c.compile(version_1(SQUARE + union + "(assert (or (>= Y_0 1) (<= Y_1 -1)))"))
    model = dl2c.load_onnx(net)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    assert module.query(N=model, seed=0).found and not module.safe(N=model).satisfied
    for _ in range(40):
        optimiser.zero_grad()
        module.safe(N=model).loss.mean().backward()
        optimiser.step()
    assert module.safe(N=model).satisfied and not module.query(N=model, timeout=0.2).found


def test_the_command_and_the_result_file(net, tmp_path):
    path, result = tmp_path / "a prop.vnnlib.gz", tmp_path / "result.txt"
    packed = tmp_path / "net.onnx.gz"
    packed.write_bytes(gzip.compress(net.read_bytes()))

    def run(assertions, timeout):
        untidy = "\ufeff; é\n" + version_1(SQUARE + assertions).replace(" ", "\t")
        path.write_bytes(gzip.compress(untidy.replace("\n", "\r\n").encode()))
        options = ["--timeout", timeout, "--json", "--result", result, "-o", tmp_path / "out"]
        done = command("query", path, "--bind", f"N={packed}", *options)
        return done.exit_code, json.loads(done.stdout), result.read_text()

    code, answer, written = run("(assert (>= Y_0 1.9))", 20)
    x = answer["values"]["X"]
    y = run_onnxruntime(net, np.float32(x))[0][0].tolist()
    assert (code, answer["status"]) == (0, "found") and y[0] >= 1.9
    assert written == f"sat\n((X_0 {x[0]})\n(X_1 {x[1]})\n(Y_0 {y[0]})\n(Y_1 {y[1]}))\n"
    assert np.load(tmp_path / "out" / "X.npy").tolist() == x
    for given in (path, str(path)):
        assert dl2c.query(given, {"N": dl2c.load_onnx(net)}, seed=0).values["X"].tolist() == x
    for assertions, status, verdict in [
        ("(assert (>= Y_0 2.1))", "unsatisfiable", "unsat"),
        ("(assert (> Y_0 2))", "not_found", "timeout"),  # which only rounding decides
        ("(assert (or (> X_0 1) (< X_1 -2)))", "unsatisfiable", "unsat"),
        ("(assert (< 0.5 X_0 0.5000000001))", "unsatisfiable", "unknown"),
    ]:
        code, answer, written = run(assertions, 0.2 if status == "not_found" else 20)
        assert (code, answer["status"], written) == (1, status, f"{verdict}\n")


def test_a_compiled_module_keeps_comments_as_text_and_recompiles(tmp_path, monkeypatch):
    path, module = tmp_path / "p.vnnlib", tmp_path / "p.py"
    comment = ' ; """\x0c\u2028raise SystemExit # {0} \\\n'
    text = NETWORK + f"(assert (> Y[0,1]{comment} 3)){comment}"
    path.write_text(text, encoding="utf-8")
    assert command("check", path).exit_code == command("compile", path, "-o", module).exit_code == 0
    for format in (dl2c.backend.module_text.FORMAT, -1):
        monkeypatch.setattr("dl2c.backend.module_text.FORMAT", format)
        assert command("compile", path, "-o", module).exit_code == 0
        monkeypatch.undo()
        scope = runpy.run_path(str(module))
        assert scope["SPEC"] == text and scope["query"](f=identity).values["X"][0, 1] > 3
        assert scope["safe"](f=torch.tanh).satisfied


FAULTS = [
    (version_1("(assert (<= X_0 1)"), "5:1", "never closed"),
    (version_1("(assert (<= X_0 1)))"), "5:20", "closes nothing"),
    (version_1("(assert (<=\n\tX_2 1))"), "6:2", "`X_2` is not declared"),
    (version_1("(assert (<= (sin X_0) 1))"), "5:14", "`sin` gives no supported term"),
    (version_1("(assert (xor true false))"), "5:10", "`xor` gives no supported formula"),
    (version_1("(assert (<= X_0 (/ 1 0)))"), "5:17", "not a finite number"),
    (version_1("(assert (<= X_0 1e999))"), "5:17", "not a finite number"),
    (version_1("(assert (<= X_0 (* 1e300 1e300)))"), "5:17", "not a finite number"),
    (version_1("(assert (<= X_0 1e-999999999))"), "5:17", "more than 2,000 digits"),
    (version_1(f"(assert (<= X_0 1e{'9' * 30}))"), "5:17", "more than 2,000 digits"),
    (version_1(f"(assert (<= X_0 (* {'1e-900 ' * 9000})))"), "5:17", "more than 2,000 digits"),
    (version_1("(assert X_0)"), "5:9", "expected a formula"),
    (version_1("(asert true)"), "5:2", "did you mean `assert`"),
    (version_1("(declare-const X_0 Real)"), "5:16", "declared twice"),
    ("(declare-const speed Real)", "1:16", "no input and no output"),
    ("(declare-const X_99999999999 Real)", "1:16", "16,777,216 elements"),
    ("(a " + '"\\' * 200_000, "1:1", "never closed"),
    ("; nothing", "1:1", "no input"),
    ("(assert " + "(not " * 50_000, "1:2504", "nested more than 500"),
    (NETWORK + "(assert (<= X[0,2] 1))", "2:13", r"no element of `X`, of shape \[1, 2\]"),
    (NETWORK + "(assert (<= X[-1,0] 1))", "2:13", "whole numbers"),
    (NETWORK.replace("X float32", "X string"), "1:60", "`string` are not supported"),
    (NETWORK.replace("[1, 2]", "[99999, 99999]"), "1:60", "16,777,216 elements"),
    (NETWORK.replace("2.0", "3.0"), "1:17", "only versions 1 and 2"),
    (NETWORK + "(declare-network g (equal-to h))", "2:30", "an earlier network"),
]


@pytest.mark.parametrize(("text", "place", "message"), FAULTS, ids=[x[2] for x in FAULTS])
def test_faults_have_a_place(text, place, message):
    with pytest.raises(dl2c.SpecError, match=f"(?s)<spec>:{place}: error: .*{message}"):
        dl2c.compile(text)


def test_archives_that_are_damaged_or_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(vnnlib, "MAX_CHARACTERS", 1000)
    path = tmp_path / "p.vnnlib.gz"
    for content, message in [
        (gzip.compress(b" " * 1001), "more than 1,000 bytes"),
        (gzip.compress(SQUARE.encode())[:-5], "not a whole gzip"),
        (gzip.compress(b"; \xe9"), "1:3: error: this is not UTF-8"),
    ]:
        path.write_bytes(content)
        with pytest.raises(dl2c.SpecError, match=message):
            dl2c.load(path)
